//! A new cluster from an old copy of a node's directory.

use std::process::Command;

use shardwright_client::Code;
use shardwright_testkit::{ClusterClient, dial_tcp, eventually, free_address, history::using_keys};

use crate::support::{cluster, json, refused, with_store};

#[tokio::test]
async fn a_restored_controller_reissues_no_epoch_and_learns_where_the_data_went() {
    let mut cluster = cluster(1).await;
    cluster.run("map create kv --shards 4 --mode durable").await;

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
    let before = map.locate("foo").await.unwrap();
    let mut watch = map.watch(None).await.unwrap();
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
}

#[tokio::test]
async fn a_store_group_that_has_lost_its_quorum_is_restored_from_its_last_node() {
    let mut cluster = with_store(1, &[("g1", 3), ("g2", 1)]).await;
    let redis = cluster.redis();
    let procedure = async {
        let last = json(&cluster, "member list --group g1").await["leader"].as_u64().unwrap() as usize;
        let redis_address = cluster.stores.remove("g1").unwrap().remove(last - 1).1;
        cluster.controllers.clear();
        cluster.run("restore c1 --data-dir c").await;
        cluster.run(&format!("restore g1-{last} --data-dir g")).await;
        let store = cluster
            .node("g", &format!("store --group g1 --listen {} --redis {redis_address}", free_address()));
        let mut connection =
            eventually("the store listens", async || dial_tcp()(redis_address.clone()).await.ok()).await;
        assert!(connection.run("GET key1").await.error().unwrap().starts_with("CLUSTERDOWN"));
        let controller = cluster.node("c", &format!("controller --listen {}", cluster.addresses[0]));
        cluster.run("status --map kv --wait").await;
        [store, controller]
    };
    using_keys(redis, procedure).await;
}
