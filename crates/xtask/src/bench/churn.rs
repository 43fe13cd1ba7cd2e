//! Data that is deleted as fast as it is added.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::{Result, ensure};
use shardwright_testkit::{Connection, dial_tcp};
use tokio::time::sleep;

use super::{
    latencies::{Latencies, compare},
    load::drive,
};
use crate::{
    reclaim::disk_bytes,
    systems::{Driver, ours},
};

const MINUTES: u32 = 10;
const LIVE_KEYS: u64 = 250_000;
const FIELDS: u32 = 1_000_000;

/// Each request adds a new key and deletes the oldest, as a queue does.
struct Queue {
    connection: Connection,
    added: Arc<AtomicU64>,
}

impl Driver for Queue {
    async fn request(&mut self, _: u32, value: &[u8]) -> Result<()> {
        let oldest = self.added.fetch_add(1, Ordering::Relaxed);
        let [new, old] = [oldest + LIVE_KEYS, oldest].map(|number| format!("job:{number}"));
        let commands: [&[&[u8]]; 2] = [&[b"SET", new.as_bytes(), value], &[b"DEL", old.as_bytes()]];
        self.connection.send(&commands).await?;
        ensure!(
            self.connection.receive().await?.is_ok() && self.connection.receive().await?.integer().is_some()
        );
        Ok(())
    }
}

pub async fn steady(binary: &Path) -> Result<()> {
    println!(
        "64 clients each add a key and delete the oldest, with {LIVE_KEYS} live; the leader, minute by minute"
    );
    let cluster = ours::store(binary, 1).await;
    let leader = cluster.store_leader("g0").await;
    let (node, address) = &cluster.stores["g0"][leader];
    let directory = cluster.path(&format!("g0-{}", leader + 1));
    let terms = ours::terms(&cluster).await;
    let added = Arc::<AtomicU64>::default();
    for minute in 1..=MINUTES {
        let connect =
            async |_| Ok(Queue { connection: dial_tcp()(address.clone()).await?, added: added.clone() });
        let mut peak_disk = 0;
        let watch_disk = async {
            loop {
                peak_disk = peak_disk.max(disk_bytes(&directory) >> 20);
                sleep(Duration::from_secs(2)).await;
            }
        };
        let measured = tokio::select! {
            measured = drive(connect, 64, 1, Duration::from_secs(60)) => measured?,
            never = watch_disk => never,
        };
        println!(
            "  {minute}: {measured}, memory {} MiB, peak disk {peak_disk} MiB",
            node.memory("VmRSS") >> 20
        );
    }
    ensure!(ours::terms(&cluster).await == terms, "there was an election");
    Ok(())
}

pub async fn tombstones(binary: &Path) -> Result<()> {
    println!("HGETALL of a new hash with one field, and of one that is left of {FIELDS}");
    let cluster = ours::store(binary, 1).await;
    let terms = ours::terms(&cluster).await;
    let address = ours::primaries(&cluster).await?.addresses.remove(0);
    let mut redis = dial_tcp()(address).await?;
    redis.run("HSET old kept 1").await;
    for (command, value) in [("HSET", " 1"), ("HDEL", "")] {
        for first in (0..FIELDS).step_by(1000) {
            let fields: String = (first..first + 1000).map(|field| format!(" {field}{value}")).collect();
            ensure!(redis.run(&format!("{command} old{fields}")).await == ":1000");
        }
    }
    redis.send(&[["HGETALL", "old"]; 50]).await?;
    for _ in 0..50 {
        ensure!(redis.receive().await? == "*[$kept, $1]");
    }
    sleep(Duration::from_secs(60)).await;
    redis.run("HSET new kept 1").await;
    let [mut new, mut old] = [(); 2].map(|()| Latencies::default());
    for _ in 0..20 {
        new.time(redis.run("HGETALL new")).await;
        old.time(redis.run("HGETALL old")).await;
    }
    compare("a minute later, median", new.quantile(0.5), old.quantile(0.5));
    ensure!(ours::terms(&cluster).await == terms, "there was an election");
    Ok(())
}
