//! The store on real disks and sockets.

use std::{
    cell::Cell,
    io::{Read, Write},
    net::TcpStream,
};

use futures::future::join;
use shardwright_testkit::{ClusterClient, dial_tcp, eventually};

use crate::support::{cluster, refused, under_shell};

#[tokio::test]
async fn writes_survive_a_rate_limited_migration_and_kill_9_of_every_node() {
    let mut cluster = cluster(1).await;
    cluster.run("map create kv --shards 8 --mode durable").await;
    cluster.add_store("g1", 3, "").await;
    cluster.add_store("g2", 1, "--migration-rate 50KB").await;
    refused(&cluster, "join g1", 1, "registered with map kv").await;
    cluster.run("join g1 --map kv --wait").await;
    let mut redis = ClusterClient::new(dial_tcp(), cluster.redis_addresses());
    assert_eq!(redis.call(&["SET", "foo", &"v".repeat(300_000)]).await, "+OK");

    let written = Cell::new(0);
    let is_over = Cell::new(false);
    let writer = async {
        while !is_over.get() {
            let number = written.get();
            assert_eq!(
                redis.run(&format!("ONCE c {number} INCR key{}", number % 10)).await,
                &*format!(":{}", number / 10 + 1)
            );
            written.set(number + 1);
        }
    };
    let operator = async {
        cluster.run("join g2 --map kv").await;
        eventually("status shows a copy's progress", async || {
            cluster.run("status --map kv").await.contains("COPIED").then_some(())
        })
        .await;
        cluster.stores.values_mut().flatten().for_each(|(node, _)| node.restart());
        cluster.run("status --map kv --wait").await;
        let goal = written.get() + 20;
        eventually("writes go on", async || (written.get() > goal).then_some(())).await;
        is_over.set(true);
    };
    join(writer, operator).await;
    assert_eq!(redis.run("STRLEN foo").await, ":300000");
    cluster.until_whole("g1").await;
    cluster.run("check").await;
    assert!(cluster.run("backup saved").await.contains("store group g1"));
    assert!(!cluster.run("backup saved --controller-only").await.contains("store group"));
    assert!(
        String::from_utf8(cluster.try_run("join g22 --map kv").await.stderr)
            .unwrap()
            .contains("registered as g22")
    );
    assert!(cluster.run("member list --group g1").await.contains("leader"));
}

#[tokio::test]
async fn the_redis_port_enforces_its_limits() {
    let mut cluster = cluster(1).await;
    cluster.run("map create kv --shards 1 --mode durable").await;
    cluster.add_store("g1", 1, "--max-connections 2").await;
    cluster.join_stores(&["g1"]).await;
    let address = cluster.redis_addresses().remove(0);
    let mut redis = dial_tcp()(address.clone()).await.unwrap();
    let long_key = "k".repeat((16 << 10) + 1);
    let long_value = "v".repeat((16 << 20) + 1);
    for args in
        [["SET", &long_key, "v"], ["SET", "k", &long_value], ["HGET", "h", &long_value[..(4 << 20) + 1]]]
    {
        assert!(redis.call(&args).await.unwrap().error().unwrap().contains("limit"));
    }
    assert_eq!(redis.call(&["SET", "k", &long_value[..1 << 20]]).await.unwrap(), "+OK");

    // A client that asks for 2 GB and reads none of it holds up nobody else.
    let mut glutton = TcpStream::connect(&address).unwrap();
    glutton.write_all(&b"GET k\r\n".repeat(2000)).unwrap();
    glutton.read_exact(&mut [0; 10]).unwrap();
    assert_eq!(redis.run("STRLEN k").await, ":1048576");
    let mut third = String::new();
    TcpStream::connect(&address).unwrap().read_to_string(&mut third).unwrap();
    assert_eq!(third, "-ERR max number of clients reached\r\n");
}

#[tokio::test]
async fn dev_serves_the_commands_that_it_suggests() {
    let cluster = cluster(1).await;
    let base = 10_000 + (std::process::id() % 60) as u16 * 30;
    let ports = format!("--port {base} --redis-port {}", base + 15);
    let mut dev = under_shell(&cluster, &format!("ulimit -n 4096; exec \"$0\" dev {ports}"));
    eventually("dev is ready", async || dev.log().contains("status --map kv").then_some(())).await;
    assert!(!dev.log().contains("--max-connections"), "{}", dev.log());
    let mut redis = ClusterClient::new(dial_tcp(), vec![format!("127.0.0.1:{}", base + 15)]);
    assert_eq!(redis.run("SET foo hello").await, "+OK");
    for suggested in dev.log().lines().filter_map(|line| line.strip_prefix("  shardwright ")) {
        cluster.run(suggested).await;
    }
    assert_eq!(redis.run("GET foo").await, "$hello");
    let standalone = dev.log().split("redis://").nth(1).unwrap().split(' ').next().unwrap().to_owned();
    assert_eq!(dial_tcp()(standalone).await.unwrap().run("MSET a 1 b 2").await, "+OK");
    let keys_in_slot = async |redis: &mut ClusterClient, words: &[&str]| {
        redis.call_on(b"foo", &[&["CLUSTER"], words].concat()).await
    };
    assert_eq!(keys_in_slot(&mut redis, &["COUNTKEYSINSLOT", "12182"]).await, ":1");
    assert_eq!(keys_in_slot(&mut redis, &["GETKEYSINSLOT", "12182", "5"]).await, "*[$foo]");
    assert!(dev.terminate().await.success());
}
