//! Moves one shard between two groups of three nodes, while a client writes to it without rest.

use std::{
    cell::Cell,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::future::try_join;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use shardwright_testkit::{Cluster, ClusterClient, dial_tcp};

use super::latencies::{Latencies, compare, compare_memory};

const VALUE_BYTES: usize = 4000;
const VALUES_PER_MSET: usize = 50;
/// A write that ends this close to the change of holder counts as held by the hand-off.
const AROUND_HAND_OFF: Duration = Duration::from_millis(100);

struct Measured {
    median: Duration,
    at_hand_off: Duration,
    longest: Duration,
    took: Duration,
    peak_memory: u64,
}

pub async fn pause(binary: &Path) -> Result<()> {
    println!("Moving a shard under writes, with --cache 64MiB: 10 MB and 1 GB");
    let (small, large) = (measure(binary, 10_000_000).await?, measure(binary, 1_000_000_000).await?);
    compare("the move", small.took, large.took);
    compare("a write meanwhile, median", small.median, large.median);
    compare("the longest write at the hand-off", small.at_hand_off, large.at_hand_off);
    compare("the longest write in the whole move", small.longest, large.longest);
    compare_memory("the highest peak memory of a node", small.peak_memory, large.peak_memory);
    Ok(())
}

async fn measure(binary: &Path, bytes: usize) -> Result<Measured> {
    let mut cluster = Cluster::start(binary, 1).await;
    cluster.run("map create kv --shards 1 --mode durable").await;
    for group in ["a", "b"] {
        cluster.add_store(group, 3, "--cache 64MiB").await;
    }
    cluster.join_stores(&["a", "b"]).await;
    let (mut redis, mut rng) =
        (ClusterClient::new(dial_tcp(), cluster.redis_addresses()), SmallRng::seed_from_u64(0));
    for batch in 0..bytes / VALUE_BYTES / VALUES_PER_MSET {
        let mut args = vec![b"MSET".to_vec()];
        for number in 0..VALUES_PER_MSET {
            let mut value = vec![0; VALUE_BYTES];
            rng.fill(&mut value[..]);
            args.extend([format!("{{{batch}}}{number}").into_bytes(), value]);
        }
        ensure!(redis.call(&args).await == "+OK");
    }

    let map = cluster.client.map("kv");
    let (mut router, is_over, mut latencies, mut writes) =
        (map.router().await?, Cell::new(false), Latencies::default(), Vec::new());
    let writer = async {
        while !is_over.get() {
            let (key, began) = (format!("hot{}", writes.len() % 1000), Instant::now());
            ensure!(latencies.time(redis.call(&["SET", &key, "value"])).await == "+OK");
            writes.push((Instant::now(), began.elapsed()));
        }
        Ok(())
    };
    let mover = async {
        let started = Instant::now();
        map.move_shard(0, "b").await?;
        while router.route_shard(0).holder.as_deref() != Some("b") {
            router.changed().await;
        }
        let changed = Instant::now();
        tokio::time::sleep(AROUND_HAND_OFF).await;
        is_over.set(true);
        anyhow::Ok((changed, changed - started))
    };
    let ((), (changed, took)) = try_join(writer, mover).await?;
    let around = writes.iter().filter(|(ended, _)| *ended + AROUND_HAND_OFF >= changed);
    Ok(Measured {
        median: latencies.quantile(0.5),
        at_hand_off: around.map(|(_, latency)| *latency).max().unwrap_or_default(),
        longest: latencies.quantile(1.0),
        took,
        peak_memory: cluster
            .stores
            .values()
            .flatten()
            .map(|(node, _)| node.memory("VmHWM"))
            .max()
            .unwrap_or(0),
    })
}
