//! A standalone store, and scripts in real time.

use std::cell::Cell;

use futures::future::join;
use shardwright_testkit::{Cluster, Connection, dial_tcp, eventually};

use crate::support::cluster;

async fn standalone(nodes: usize) -> (Cluster, Connection) {
    let mut cluster = cluster(1).await;
    cluster.add_store("g", nodes, "--standalone").await;
    cluster.join_stores(&[]).await;
    let connection = dial_tcp()(cluster.redis_addresses().remove(0)).await.unwrap();
    (cluster, connection)
}

async fn text(connection: &mut Connection, words: &str) -> String {
    String::from_utf8(connection.run(words).await.bytes().unwrap().into()).unwrap()
}

#[tokio::test]
async fn increments_through_a_follower_add_up_exactly_across_ten_kills_of_the_leader() {
    let (mut cluster, _) = standalone(3).await;
    let count = Cell::new(0);
    for _ in 0..10 {
        let leader = cluster.store_leader("g").await;
        let mut follower = dial_tcp()(cluster.stores["g"][(leader + 1) % 3].1.clone()).await.unwrap();
        let is_over = Cell::new(false);
        let counter = async {
            while !is_over.get() {
                assert_eq!(follower.run("INCR n").await.integer(), Some(count.get() + 1));
                count.set(count.get() + 1);
            }
        };
        let counts_on = async || {
            let goal = count.get() + 10;
            eventually("the count rises", async || (count.get() > goal).then_some(())).await;
        };
        let killer = async {
            counts_on().await;
            cluster.store_node("g", leader).kill();
            counts_on().await;
            is_over.set(true);
        };
        join(counter, killer).await;
        cluster.store_node("g", leader).restart();
        cluster.until_whole("g").await;
    }
    cluster.run("check").await;
}

#[tokio::test]
async fn a_script_that_never_ends_writes_nothing_and_holds_up_nobody() {
    let (cluster, mut other) = standalone(1).await;
    let endless = "redis.call('set', 'k', 'spoilt') while true do pcall(string.find, ('a'):rep(99), ('a*'):rep(30) .. 'b') end";
    let mut stuck = dial_tcp()(cluster.redis_addresses().remove(0)).await.unwrap();
    stuck.send(&[["EVAL", endless, "0"]]).await.unwrap();
    assert_eq!(other.call(&["EVAL", "return redis.call('incr', 'k')", "0"]).await.unwrap(), ":1");
    assert!(stuck.receive().await.unwrap().error().unwrap().contains("5 seconds, and wrote nothing"));
    stuck.send(&[["EVAL", endless, "0"]]).await.unwrap();
    eventually("the second is killed", async || other.run("SCRIPT KILL").await.is_ok().then_some(())).await;
    assert!(stuck.receive().await.unwrap().error().unwrap().contains("killed"));
    assert_eq!(other.run("INCR k").await, ":2");

    let deep = "local t = {} for i = 1, 999 do t = {t} end return #cjson.encode(t)";
    assert_eq!(other.call(&["EVAL", deep, "0"]).await.unwrap(), ":2000");
}

#[tokio::test]
async fn operators_commands_tell_the_truth() {
    let (cluster, mut operator) = standalone(3).await;
    for command in [
        "CONFIG SET slowlog-log-slower-than 0",
        "SELECT 2",
        "SET lasting v",
        "SET brief v EX 1000",
        "CLIENT SETNAME operator",
    ] {
        assert_eq!(operator.run(command).await, "+OK");
    }
    let keyspace =
        async || Some(text(&mut operator, "INFO keyspace").await).filter(|it| it.contains("keys=2"));
    let keyspace = eventually("this node has both keys", keyspace).await;
    let mean_ttl: u64 =
        keyspace.trim().strip_prefix("# Keyspace\r\ndb2:keys=2,expires=1,avg_ttl=").unwrap().parse().unwrap();
    assert!((500_000..=1_000_000).contains(&mean_ttl));
    assert!(format!("{:?}", operator.run("SLOWLOG GET -1").await).contains("*[$SET, $lasting, $v]"));
    assert_eq!(operator.run("ROLE").await.items()[0], "$master");
    assert_eq!(operator.run("WAITAOF 1 1 0").await, "*[:1, :1]");
    assert!(operator.run("XINFO HELP").await.items().len() > 2);

    let mut worker = dial_tcp()(cluster.redis_addresses().remove(0)).await.unwrap();
    let id = worker.run("CLIENT ID").await.integer().unwrap();
    worker.send(&[["BLPOP", "jobs", "0"]]).await.unwrap();
    let is_blocked = async || text(&mut operator, &format!("CLIENT LIST ID {id}")).await.find("flags=b");
    eventually("the worker is listed as blocked", is_blocked).await;
    assert!(text(&mut operator, "CLIENT INFO").await.contains("name=operator"));
    assert_eq!(operator.run(&format!("CLIENT KILL ID {id}")).await, ":1");
    assert!(worker.receive().await.is_err());
}

#[tokio::test]
async fn a_node_that_is_started_in_the_other_form_says_so() {
    let (mut cluster, _) = standalone(1).await;
    assert!(cluster.store_node("g", 0).terminate().await.success());
    let addresses = [(); 2].map(|()| shardwright_testkit::free_address());
    let mut node =
        cluster.node("g-1", &format!("store --group g --listen {} --redis {}", addresses[0], addresses[1]));
    assert!(!node.exited().await.success() && node.log().contains("Add --standalone"), "{}", node.log());
}
