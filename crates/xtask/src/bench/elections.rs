//! How soon a dead leader is replaced, and that a busy one is not.

use std::{path::Path, time::Duration};

use anyhow::{Result, ensure};
use tokio::time::{sleep, timeout};

use super::{
    latencies::{Latencies, compare},
    load::{KEYS, drive},
};
use crate::systems::{Distance, Driver, VALUE_BYTES, Work, etcd::Etcd, ours};

const KILLS: usize = 9;
/// etcd holds a write that it forwarded to a dead leader for seconds, so its client gives up early and sends another.
const ETCD_ATTEMPT: Duration = Duration::from_millis(25);
const STEADY: Duration = Duration::from_secs(300);

pub async fn after_a_kill(binary: &Path) -> Result<()> {
    println!("From kill -9 of the leader to the next acknowledged write, {KILLS} times: etcd and the store");
    let mut cluster = ours::store(binary, 1).await;
    let mut etcd = Etcd::start(&cluster, Distance::Loopback).await;
    let mut theirs = Latencies::default();
    let mut own = Latencies::default();
    for _ in 0..KILLS {
        let leader = etcd.leader().await;
        let mut client = etcd.connect((leader + 1) % 3, Work::Write);
        etcd.nodes[leader].kill();
        let mut put = async || {
            timeout(ETCD_ATTEMPT, client.request(0, &[0; VALUE_BYTES])).await.is_ok_and(|it| it.is_ok())
        };
        theirs.time(async { while !put().await {} }).await;
        etcd.nodes[leader].restart();

        let leader = cluster.store_leader("g0").await;
        let mut client = cluster.redis();
        cluster.store_node("g0", leader).kill();
        ensure!(own.time(client.run("SET key value")).await.is_ok());
        cluster.store_node("g0", leader).restart();
        sleep(Duration::from_secs(2)).await;
        cluster.until_whole("g0").await;
    }
    compare("median", theirs.quantile(0.5), own.quantile(0.5));
    compare("longest", theirs.quantile(1.0), own.quantile(1.0));
    Ok(())
}

pub async fn under_load(binary: &Path) -> Result<()> {
    println!("Store SET, 256 clients, for {STEADY:?}");
    let cluster = ours::store(binary, 1).await;
    let store = ours::primaries(&cluster).await?;
    let before = ours::terms(&cluster).await;
    let measured = drive(async |_| store.connect(Work::Write).await, 256, KEYS, STEADY).await?;
    let after = ours::terms(&cluster).await;
    let peak = cluster.stores["g0"].iter().map(|(node, _)| node.memory("VmHWM") >> 20).max().unwrap_or(0);
    println!("  {measured}; peak memory {peak} MiB; elections: {}", after.0 - before.0 + after.1 - before.1);
    ensure!(after == before, "there was an election");
    Ok(())
}
