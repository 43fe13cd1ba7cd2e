//! A new cluster from an old copy of a node's directory.

use std::process::Command;

use serde_json::json;
use shardwright_client::Code;
use shardwright_testkit::{ClusterClient, dial_tcp, eventually, free_address};

use crate::support::{call, cluster, refused};

#[tokio::test]
async fn a_restored_controller_reissues_no_epoch_and_learns_where_the_data_went() {
    let mut cluster = cluster(1).await;
    cluster.run("map create kv --shards 4 --mode durable").await;
    cluster.run("map create jobs --shards 1 --mode leased --lease 1h").await;
    for group in ["g1", "g2"] {
        cluster.add_store(group, 1, "").await;
    }
    cluster.run("join g1 --map kv --wait").await;
    cluster.controllers[0].kill();
    assert!(
        Command::new("cp")
            .arg("-R")
            .args([cluster.path("c1"), cluster.path("old")])
            .status()
            .unwrap()
            .success()
    );
    cluster.controllers[0].restart();

    // The history that the restore loses: the key's shard moves, and its new holder takes a write.
    cluster.run("join g2 --map kv --wait").await;
    let mut redis = ClusterClient::new(dial_tcp(), cluster.redis_addresses());
    assert_eq!(redis.run("SET foo new").await, "+OK");
    let map = cluster.client.map("kv");
    let (before, mut watch) = (map.locate("foo").await.unwrap(), map.watch(None).await.unwrap());
    assert_eq!(before.holder.as_deref(), Some("g2"));
    cluster.controllers[0].kill();
    refused(&cluster, "restore old --data-dir c1", 1, "not empty").await;
    cluster.run("restore old --data-dir new").await;
    let _controller = cluster.node("new", &format!("controller --listen {}", cluster.addresses[0]));

    assert_eq!(watch.next().await.unwrap_err().code, Code::VersionConflict);
    assert_eq!(map.settled().await.unwrap().map.version, 1);
    let after = map.locate("foo").await.unwrap();
    assert!(after.holder.as_deref() == Some("g1") && after.epoch > before.epoch);
    assert_eq!(redis.run("GET foo").await, "$new");
    call(&cluster.addresses[0], "POST /v1/maps/jobs/groups/w/attach", &[], "");
    assert!(cluster.run("status --map jobs").await.contains("leases from before the restore"));
    assert_eq!(call(&cluster.addresses[0], "GET /v1/maps/jobs/orders", &[], "").1["orders"], json!([]));
}

#[tokio::test]
async fn a_store_and_its_controller_are_restored_together() {
    let mut cluster = cluster(1).await;
    cluster.run("map create kv --shards 4 --mode durable").await;
    cluster.add_store("g1", 1, "").await;
    cluster.run("join g1 --map kv --wait").await;
    assert_eq!(ClusterClient::new(dial_tcp(), cluster.redis_addresses()).run("SET foo kept").await, "+OK");
    cluster.controllers.clear();
    cluster.stores.clear();

    cluster.run("restore c1 --data-dir c").await;
    cluster.run("restore g1-1 --data-dir g").await;
    let redis = free_address();
    let _store = cluster.node("g", &format!("store --group g1 --listen {} --redis {redis}", free_address()));
    let mut connection = eventually("the store listens", async || dial_tcp()(redis.clone()).await.ok()).await;
    assert!(connection.run("GET foo").await.error().unwrap().starts_with("CLUSTERDOWN"));
    let _controller = cluster.node("c", &format!("controller --listen {}", cluster.addresses[0]));
    assert_eq!(ClusterClient::new(dial_tcp(), vec![redis]).run("GET foo").await, "$kept");
}
