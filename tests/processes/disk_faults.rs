//! Disks that fill up, fail, stall or rot, under the real storage engines.

use std::{fs, time::Duration};

use shardwright_client::{Client, Group};
use shardwright_testkit::{Cluster, ClusterClient, Process, bootstrap, dial_tcp, eventually, free_address};

use crate::support::{call, cluster, library, refused, until_ready, with_store};

/// A server whose disk misbehaves on demand: see `faulty_disk.c`.
fn faulty_node(cluster: &Cluster, words: &str) -> Process {
    let mut command = cluster.command(&format!("{words} --data-dir faulty"));
    command.env("LD_PRELOAD", library(cluster, "faulty_disk"));
    cluster.spawn("faulty", command)
}

#[tokio::test]
async fn a_node_acknowledges_nothing_that_its_disk_refuses_and_starts_again_once_that_is_over() {
    let cluster = cluster(1).await;
    let address = free_address();
    let mut node = faulty_node(&cluster, &format!("controller --listen {address}"));
    let map = |seconds| {
        Client::builder([&address]).timeout(Duration::from_secs(seconds)).build().unwrap().map("default")
    };
    let mut acknowledged = Vec::new();
    // With a signal, the first to meet the fault is the writing of the state, and otherwise that of the log.
    for (fault, by_signal) in [("full", false), ("broken", false), ("full", true), ("broken", true)] {
        acknowledged.push(format!("before-{fault}-{by_signal}"));
        map(120).join([(acknowledged.last().unwrap(), Group::default())]).await.unwrap();
        fs::write(cluster.path(fault), "").unwrap();
        let said = node.log().len();
        let status = if by_signal {
            node.terminate().await
        } else {
            assert!(map(1).join([(fault, Group::default())]).await.is_err());
            node.exited().await
        };
        assert!(
            status.code() == Some(1) && node.log()[said..].contains("storage failed"),
            "{fault}: {status}"
        );
        node.restart();
        assert_eq!(node.exited().await.code(), Some(1), "it started on a disk that is {fault}");

        fs::remove_file(cluster.path(fault)).unwrap();
        node.restart();
        let groups = map(120).query().await.unwrap().groups;
        assert!(acknowledged.iter().all(|group| groups.contains_key(group.as_str())));
    }
}

#[tokio::test]
async fn reads_and_writes_go_on_while_the_leaders_fsync_is_stuck() {
    let cluster = cluster(1).await;
    let addresses = [(); 3].map(|()| free_address());
    let words = |id| format!("controller --id {id} --bootstrap {}", bootstrap(&addresses));
    let _nodes =
        [faulty_node(&cluster, &words(1)), cluster.node("n2", &words(2)), cluster.node("n3", &words(3))];
    let client = Client::builder(&addresses).timeout(Duration::from_secs(60)).build().unwrap();
    let map = client.map("default");
    map.query().await.unwrap();
    cluster.run(&format!("member transfer-leader 1 --endpoints {}", addresses.join(","))).await;

    fs::write(cluster.path("stuck"), "").unwrap();
    for version in 1..=3 {
        map.join([(format!("g{version}"), Group::default())]).await.unwrap();
        assert_eq!(map.query().await.unwrap().version, version);
    }
    let fails = async || (call(&addresses[0], "GET /healthz", &[], "").0 == 503).then_some(());
    eventually("its health probe fails", fails).await;
    assert_eq!(call(&addresses[0], "GET /readyz", &[], "").0, 503);
    fs::remove_file(cluster.path("stuck")).unwrap();
    until_ready(&addresses[0]).await;
}

/// In one of the values of 4000 `x`, in the largest table of node 1 of group `a`. Gives that table.
fn flip_a_bit(cluster: &Cluster) -> std::path::PathBuf {
    let tables = fs::read_dir(cluster.path("a-1/state/1/keyspaces/1/tables")).unwrap();
    let table =
        tables.map(|entry| entry.unwrap().path()).max_by_key(|it| it.metadata().unwrap().len()).unwrap();
    let mut content = fs::read(&table).unwrap();
    let value = content.windows(4000).rposition(|bytes| bytes.iter().all(|&it| it == b'x')).unwrap();
    let middle = content[..value / 2].windows(4000).rposition(|bytes| bytes == &content[value..value + 4000]);
    content[middle.unwrap() + 2000] ^= 1;
    fs::write(&table, content).unwrap();
    table
}

#[tokio::test]
async fn a_flipped_bit_that_nobody_reads_is_found_and_repaired_with_no_operator() {
    let mut cluster = cluster(1).await;
    cluster.add_store("a", 3, "--scrub-every 2s").await;
    cluster.join_stores(&["a"]).await;
    let (mut redis, value) = (cluster.redis(), "x".repeat(4000));
    for key in 0..200 {
        redis.run(&format!("SET {key} {value}")).await;
    }
    cluster.run("check").await;
    assert!(cluster.store_node("a", 0).terminate().await.success());
    flip_a_bit(&cluster);
    let node = cluster.store_node("a", 0);
    node.restart();
    eventually("it is repaired", async || node.log().find("the state is whole again")).await;
    cluster.until_whole("a").await;
    eventually("status shows it", async || cluster.run("status --map kv").await.find("has repaired itself"))
        .await;
    cluster.run("member transfer-leader 1 --group a").await;
    for key in 0..200 {
        assert_eq!(redis.run(&format!("GET {key}")).await.bytes(), Some(value.as_bytes()));
    }
}

#[tokio::test]
async fn check_names_a_node_with_a_damaged_table_which_repairs_itself_if_it_has_peers() {
    for nodes in [1, 3] {
        let mut cluster = with_store(1, &[("a", nodes)]).await;
        let mut redis = cluster.redis();
        for key in 0..200 {
            redis.run(&format!("SET {key} {}", "x".repeat(4000))).await;
        }
        cluster.run("check").await;
        assert!(cluster.store_node("a", 0).terminate().await.success());
        let table = flip_a_bit(&cluster);
        cluster.store_node("a", 0).restart();
        cluster.until_whole("a").await;

        let checked = cluster.try_run("check --timeout 20s").await;
        let report = String::from_utf8_lossy(&checked.stdout);
        let names_it =
            |line: &str| ["FAILED", "group a", "replicas", "node 1"].iter().all(|it| line.contains(it));
        assert!(checked.status.code() == Some(1) && report.lines().any(names_it), "{report}");
        let node = cluster.store_node("a", 0);
        let damage = format!("{} is damaged", table.display());
        if nodes == 1 {
            assert_eq!(node.exited().await.code(), Some(1));
            assert!(node.log().contains(&format!("{damage}. Replace this node")), "{}", node.log());
            continue;
        }
        eventually("it is repaired", async || node.log().contains("the state is whole again").then_some(()))
            .await;
        assert!(node.log().contains(&damage), "{}", node.log());
        cluster.until_whole("a").await;
        cluster.run("check").await;
    }
}

#[tokio::test]
async fn a_nearly_full_disk_shows_everywhere_and_still_takes_reads_and_deletes() {
    let cluster = cluster(1).await;
    let [address, redis_address] = [(); 2].map(|()| free_address());
    let words = format!("store --group a --listen {address} --redis {redis_address}");
    let mut node = cluster.node("a", &words);
    cluster.until_whole("a").await;
    cluster.run("join a --map kv --wait").await;
    let mut redis = ClusterClient::new(dial_tcp(), vec![redis_address]);
    assert!(redis.run("SET k v").await.is_ok());
    assert!(node.terminate().await.success());

    let _node = cluster.node("a", &format!("{words} --disk-reserve 1000PB"));
    assert_eq!(redis.run("GET k").await, "$v");
    assert!(redis.run("SET k w").await.error().unwrap().starts_with("OOM the disk of node 1 is nearly full"));
    assert_eq!(redis.run("DEL k").await, ":1");
    assert!(
        call(&address, "GET /metrics", &[], "")
            .1
            .as_str()
            .unwrap()
            .contains("shardwright_disk_nearly_full 1")
    );
    let shows_it =
        async || cluster.run("status --map kv").await.contains("has a nearly full disk").then_some(());
    eventually("status shows it", shows_it).await;
    assert!(cluster.run("member list --group a").await.contains("disk nearly full"));
    refused(&cluster, "check", 1, "1 check failed").await;
}
