//! Whole clusters under faults, in virtual time.

mod archive;
mod caching;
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

use shardwright_sim::Cluster;
use shardwright_testkit::Connection;

async fn sleep_ms(millis: u64) {
    tokio::time::sleep(Duration::from_millis(millis)).await;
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
