//! Whole clusters under faults, in virtual time.

mod archive;
mod caching;
mod client_memory;
mod clocks;
mod controller;
mod engine;
mod fan_outs;
mod growth;
mod handoff;
mod health;
mod ingests;
mod limits;
mod liveness;
mod loads;
mod membership;
mod pubsub;
mod queues;
mod rollbacks;
mod rules;
mod scripts;
mod standalone;
mod standbys;
mod storage;
mod store;
mod storm;
mod upgrade;

use std::time::Duration;

use shardwright_sim::{Cluster, Hardware, World};
use shardwright_testkit::Connection;

async fn sleep_ms(millis: u64) {
    tokio::time::sleep(Duration::from_millis(millis)).await;
}

/// A standalone store of group `a`.
async fn without_controller(world: &World, nodes: u64, hardware: Hardware) -> Cluster {
    let cluster =
        Cluster::start_on(world, 1, Hardware { standalone: true, has_controller: false, ..hardware }).await;
    cluster.crash("c1");
    cluster.found("a", nodes).await;
    cluster
}

/// A connection that has sent a command, and has given it time to block.
async fn waiting(cluster: &Cluster, node: &str, words: &str) -> Connection {
    let mut connection = cluster.connect(node).unwrap();
    connection.send(&[words.split(' ').collect::<Vec<_>>()]).await.unwrap();
    sleep_ms(50).await;
    connection
}

/// Moves the store's shard 0.
async fn hand_off(cluster: &Cluster, group: &str) {
    cluster.client.map("kv").move_shard(0, group).await.unwrap();
    cluster.client.map("kv").settled().await.unwrap();
}
