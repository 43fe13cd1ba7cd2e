//! A shard that format 3 moved by an ingest must open in every later release.
//!
//! `tests/formats/3/ingest.tar.gz` has a controller and the shard's new holder, which was killed after the move. So the
//! rows are only in an ingested table, and the entry that asks for that table's receipt is still to be applied.

use std::path::Path;

use shardwright_testkit::{Cluster, ClusterClient, Process, dial_tcp, free_address};

use crate::{
    formats::{FOLDER, pack, start_controller, tar},
    support::{cluster, metric},
};

/// Enough of them to be worth a table.
fn rows() -> impl Iterator<Item = (String, String)> {
    (0..300).map(|number| (format!("key:{number}"), format!("{number:04}").repeat(1000)))
}

fn start_group(cluster: &Cluster, group: &str, address: &str) -> (Process, ClusterClient) {
    let redis = free_address();
    let node = cluster.node(group, &format!("store --group {group} --listen {address} --redis {redis}"));
    (node, ClusterClient::new(dial_tcp(), vec![redis]))
}

async fn write(sample: &Path) {
    let (mut cluster, target_address) = (cluster(1).await, free_address());
    let controller = start_controller(&mut cluster, "");
    cluster.run("map create kv --shards 1 --mode durable").await;
    let (_source, mut redis) = start_group(&cluster, "g1", &free_address());
    cluster.until_whole("g1").await;
    cluster.run("join g1 --map kv --wait").await;
    for (key, value) in rows() {
        assert_eq!(redis.run(&format!("SET {key} {value}")).await, "+OK");
    }
    let (target, _) = start_group(&cluster, "g2", &target_address);
    cluster.until_whole("g2").await;
    for words in ["join g2 --map kv --wait", "leave g1 --map kv --wait"] {
        cluster.run(words).await;
    }
    assert!(metric(&target_address, &[], "ingested_bytes_total") > Some(1e6));
    drop((controller, target));
    pack(sample, &["c", "g2"], &cluster);
}

#[tokio::test]
async fn a_shard_that_was_ingested_opens() {
    let sample = Path::new(FOLDER).join("3/ingest.tar.gz");
    if std::env::var_os("WRITE_FORMAT").is_some() && !sample.exists() {
        write(&sample).await;
    }
    let mut cluster = cluster(1).await;
    tar(&["-xzf", sample.to_str().unwrap()], &cluster.path(""));
    let _controller = start_controller(&mut cluster, "");
    let (_node, mut redis) = start_group(&cluster, "g2", &free_address());
    for (key, value) in rows() {
        assert_eq!(redis.run(&format!("GET {key}")).await.bytes(), Some(value.as_bytes()), "{key}");
    }
}
