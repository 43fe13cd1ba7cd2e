//! A disk that fills up, and one whose fsync fails, under the real storage engines.

use std::{fs, process::Command, time::Duration};

use shardwright_client::{Client, Group};
use shardwright_testkit::free_address;

use crate::support::cluster;

#[tokio::test]
async fn a_node_acknowledges_nothing_that_its_disk_refuses_and_starts_again_once_that_is_over() {
    let cluster = cluster(1).await;
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/processes/faulty_disk.c");
    let library = cluster.path("f.so");
    let flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", source, "-o"];
    assert!(Command::new("cc").args(flags).arg(&library).status().unwrap().success());

    let address = free_address();
    let mut command = cluster.command(&format!("controller --listen {address} --data-dir faulty"));
    command.env("LD_PRELOAD", library);
    let mut node = cluster.spawn("faulty", command);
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
