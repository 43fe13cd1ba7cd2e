//! The routine procedures of `docs/operations.md`, under load.

use shardwright_client::Client;
use shardwright_testkit::{
    Cluster, ClusterClient, Process, dial_tcp, eventually, free_address,
    history::{changing, using_keys},
};

use crate::support::{cluster, json, refused, until_logged, until_ready, with_store};

async fn restart_in_good_order(node: &mut Process, address: &str) {
    assert!(node.terminate().await.success());
    node.restart();
    until_ready(address).await;
}

async fn until_checked(cluster: &Cluster) {
    eventually("`check` passes", async || cluster.try_run("check").await.status.success().then_some(()))
        .await;
}

#[tokio::test]
async fn a_rolling_restart_and_a_drain() {
    let mut cluster = with_store(3, &[("g1", 3), ("g2", 1)]).await;
    let redis = cluster.redis();
    let map = cluster.client.map("default");
    let procedure = async {
        for (node, address) in cluster.controllers.iter_mut().zip(&cluster.addresses) {
            restart_in_good_order(node, address).await;
        }
        cluster.until_whole("g1").await;
        let members = json(&cluster, "member list --group g1").await;
        for place in 0..3 {
            let address = members["members"][place]["address"].as_str().unwrap();
            restart_in_good_order(cluster.store_node("g1", place), address).await;
        }
        assert!(cluster.run("drain g2 --map kv --wait").await.contains("safe to stop g2"));
        cluster.run("leave g2 --map kv --wait").await;
        assert!(cluster.store_node("g2", 0).terminate().await.success());
    };
    using_keys(redis, changing(map, procedure)).await;
    until_checked(&cluster).await;
}

/// Grows a cluster from `first` to three nodes, moves one, replaces one whose disk is lost, and removes one. Node
/// `id` is started by `words(id)`, and `spare` has four unused addresses. Gives the nodes that remain.
async fn change_every_member(
    cluster: &Cluster,
    mut first: Process,
    words: impl Fn(usize) -> String,
    (group, spare): (&str, &[String; 4]),
) -> [Process; 2] {
    let member = async |words: String| json(cluster, &format!("member {words} {group}")).await;
    let start = async |id: usize, address: &str| {
        let node =
            cluster.node(&format!("n{id}"), &format!("{} --id {id} --learner --listen {address}", words(id)));
        eventually("a node listens", async || tokio::net::TcpStream::connect(address).await.ok()).await;
        node
    };
    refused(cluster, &format!("member add 2={} {group}", spare[0]), 1, "Start it first").await;
    let mut second = start(2, &spare[0]).await;
    member(format!("add 2={}", spare[0])).await;
    let mut third = start(3, &spare[1]).await;
    member(format!("add 3={}", spare[1])).await;

    assert!(third.terminate().await.success());
    let third = start(3, &spare[2]).await;
    member(format!("set-address 3={}", spare[2])).await;
    until_checked(cluster).await;
    member("transfer-leader 2".to_owned()).await;

    first.kill();
    let is_down =
        async || (member("list".to_owned()).await["members"][0]["reachable"] == false).then_some(());
    eventually("node 1 shows as down", is_down).await;
    refused(cluster, &format!("member remove 3 {group}"), 1, "would lose the quorum").await;
    let fourth = start(4, &spare[3]).await;
    member(format!("replace 1 4={}", spare[3])).await;

    member("remove 2".to_owned()).await;
    assert!(second.terminate().await.success());
    until_checked(cluster).await;
    let members = member("list".to_owned()).await;
    let members = members["members"].as_array().unwrap().iter();
    assert!(
        members
            .map(|it| (it["id"].as_u64(), it["voter"].as_bool()))
            .eq([3, 4].map(|id| (Some(id), Some(true))))
    );
    [third, fourth]
}

#[tokio::test]
async fn the_controller_changes_every_member() {
    let mut cluster = cluster(1).await;
    let spare = [(); 4].map(|()| free_address());
    cluster.addresses.extend(spare.clone());
    let map =
        Client::builder(&cluster.addresses).timeout(std::time::Duration::from_secs(120)).build().unwrap();
    let first = cluster.controllers.remove(0);
    changing(
        map.map("default"),
        change_every_member(&cluster, first, |_| "controller".to_owned(), ("", &spare)),
    )
    .await;
}

#[tokio::test]
async fn a_store_group_changes_every_member() {
    let mut cluster = with_store(1, &[("g1", 1)]).await;
    let spare = [(); 4].map(|()| free_address());
    let (first, address) = cluster.stores.remove("g1").unwrap().remove(0);
    let redis_addresses = [address, free_address(), free_address(), free_address()];
    let words = |id: usize| format!("store --group g1 --redis {}", redis_addresses[id - 1]);
    let procedure = change_every_member(&cluster, first, words, ("--group g1", &spare));
    using_keys(ClusterClient::new(dial_tcp(), redis_addresses.to_vec()), procedure).await;
}

/// A group's report to the controller lags, so a command may start from a list of nodes that lacks the leader.
#[tokio::test]
async fn any_one_node_of_a_group_leads_a_client_to_its_leader() {
    let cluster = with_store(1, &[("g1", 3)]).await;
    cluster.until_whole("g1").await;
    for member in json(&cluster, "member list --group g1").await["members"].as_array().unwrap() {
        let client = Client::builder([member["address"].as_str().unwrap()]).build().unwrap();
        let from_leader = async || client.cluster().await.ok().filter(|group| group.leader == Some(group.id));
        assert_eq!(eventually("the leader answers", from_leader).await.members.len(), 3);
    }
}

#[tokio::test]
async fn abandoning_a_group_loses_only_its_own_shards() {
    let mut cluster = cluster(1).await;
    cluster.run("map create kv --shards 16 --mode durable --lease 2s").await;
    for group in ["g1", "g2"] {
        cluster.add_store(group, 1, "").await;
    }
    cluster.run("join g1 --map kv --wait").await;
    cluster.run("join g2 --map kv --weight 0").await;
    // The clients have no key in this shard.
    let shard = json(&cluster, "locate foo --map kv").await["shard"].clone();
    cluster.run(&format!("move {shard} g2 --map kv --wait")).await;
    assert_eq!(cluster.redis().run("SET foo doomed").await, "+OK");

    let redis = cluster.redis();
    let procedure = async {
        refused(&cluster, "abandon g2 --map kv --accept-data-loss", 1, "still hears from group g2").await;
        cluster.store_node("g2", 0).kill();
        let is_silent = async || {
            (json(&cluster, "status --map kv").await["groups"][1]["health"] == "silent").then_some(())
        };
        eventually("g2 shows as silent", is_silent).await;
        assert_eq!(json(&cluster, "abandon g2 --map kv --accept-data-loss").await["lost"][0], shard);
        assert_eq!(cluster.redis().run("GET foo").await, "$-1");
        cluster.store_node("g2", 0).restart();
        assert_eq!(cluster.store_node("g2", 0).exited().await.code(), Some(1));
    };
    using_keys(redis, procedure).await;
}

#[tokio::test]
async fn a_node_that_is_told_to_stop_waits_until_the_quorum_can_do_without_it() {
    let mut cluster = cluster(1).await;
    cluster.add_store("g", 3, "--standalone --quorum-wait 1h").await;
    cluster.join_stores(&[]).await;
    let mut redis = dial_tcp()(cluster.redis_addresses().remove(0)).await.unwrap();
    let [_, (down, _), (stopping, _)] = &mut cluster.stores.get_mut("g").unwrap()[..] else { unreachable!() };
    down.kill();
    stopping.ask_to_stop();
    until_logged(stopping, "no quorum without this node", 1).await;
    assert_eq!(redis.run("SET k v").await, "+OK");
    assert!(!stopping.has_exited());
    down.restart();
    assert!(stopping.exited().await.success());
}
