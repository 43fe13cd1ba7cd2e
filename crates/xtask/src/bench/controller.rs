//! What must not grow: a Move's cost with the map, and a node's memory and start-up with its history.

use std::{path::Path, time::Duration};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use shardwright_client::{Group, Map, Mode, NewMap};
use shardwright_testkit::Cluster;

use super::latencies::{Latencies, compare, compare_memory};

const MOVES: u32 = 3000;
const WRITERS: u32 = 100;
const RESTARTS: usize = 5;

/// All its shards start on `a`.
async fn new_map(cluster: &Cluster, shards: u32) -> Result<Map> {
    let map = cluster.client.map(
        cluster
            .client
            .create_map(NewMap::new(format!("m{shards}"), shards, Mode::Table))
            .await?
            .name
            .as_str(),
    );
    map.join([("a", Group::default()), ("b", Group::default().with_weight(0))]).await?;
    Ok(map)
}

async fn flip(map: &Map, shard: u32, turn: u32) -> Result<()> {
    ensure!(map.move_shard(shard, ["b", "a"][turn as usize % 2]).await?.changed, "a Move changed nothing");
    Ok(())
}

pub async fn move_cost(binary: &Path) -> Result<()> {
    println!("Move, one client, three nodes: 10 shards and 1,048,576");
    let cluster = Cluster::start(binary, 3).await;
    let mut cases = Vec::new();
    for shards in [10, 1 << 20] {
        cases.push((new_map(&cluster, shards).await?, shards, Latencies::default()));
    }
    for turn in 0..MOVES {
        for (map, shards, latencies) in &mut cases {
            latencies.time(flip(map, turn / 2 * 7919 % *shards, turn)).await?;
        }
    }
    compare("median", cases[0].2.quantile(0.5), cases[1].2.quantile(0.5));
    compare("p99", cases[0].2.quantile(0.99), cases[1].2.quantile(0.99));
    Ok(())
}

pub async fn history(binary: &Path) -> Result<()> {
    println!("History, one node: 100,000 versions and 1,000,000");
    let mut cluster = Cluster::start(binary, 1).await;
    let (map, mut results) = (new_map(&cluster, WRITERS).await?, Vec::<(u64, u64, Duration)>::new());
    for more in [100_000, 900_000] {
        let writer = async |shard| {
            for turn in 0..more / WRITERS {
                flip(&map, shard, turn).await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..WRITERS).map(writer)).await?;
        let (working, mut restarts) = (cluster.controllers[0].memory("VmRSS"), Latencies::default());
        for _ in 0..RESTARTS {
            cluster.controllers[0].restart();
            // Polled here, because the client's own backoff would blur the time.
            let listening = async {
                while tokio::net::TcpStream::connect(&cluster.addresses[0]).await.is_err() {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                map.query().await
            };
            restarts.time(listening).await?;
        }
        results.push((working, cluster.controllers[0].memory("VmRSS"), restarts.quantile(0.5)));
    }
    compare_memory("memory while writing", results[0].0, results[1].0);
    compare_memory("memory after a restart", results[0].1, results[1].1);
    compare("kill -9 to the first query, median", results[0].2, results[1].2);
    Ok(())
}
