//! A standalone store, and scripts in real time.

use std::{cell::Cell, time::Duration};

use futures::future::{join, select_all};
use shardwright_testkit::{Cluster, Connection, dial_tcp, eventually, free_address};
use tokio::time::timeout;

use crate::support::{cluster, refused};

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
async fn a_follower_that_stops_while_it_is_sent_large_replies_holds_up_no_others() {
    let (mut cluster, mut writer) = standalone(3).await;
    assert_eq!(writer.call(&["SET", "k", &"v".repeat(16 << 20)]).await.unwrap(), "+OK");
    let leader = cluster.store_leader("g").await;
    let (follower, addresses) = ((leader + 1) % 3, cluster.redis_addresses());
    let get = async |_| {
        let mut connection = dial_tcp()(addresses[follower].clone()).await.unwrap();
        assert!(connection.run("GET k").await.bytes().is_some());
    };
    // The others are on their way when the first has arrived.
    let _waiting = select_all((0..8).map(|client| Box::pin(get(client)))).await;
    cluster.store_node("g", follower).pause();

    let mut other = dial_tcp()(addresses[leader].clone()).await.unwrap();
    let reply = timeout(Duration::from_secs(25), other.run("MGET k k k")).await.unwrap();
    assert_eq!(reply.items().len(), 3);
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
    // A count of deadlines that was slow to make is shown for a while.
    let keyspace = async || {
        Some(text(&mut operator, "INFO keyspace").await).filter(|it| it.contains("keys=2,expires=1"))
    };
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
    let addresses = [(); 2].map(|()| free_address());
    let mut node =
        cluster.node("g-1", &format!("store --group g --listen {} --redis {}", addresses[0], addresses[1]));
    assert!(!node.exited().await.success() && node.log().contains("Add --standalone"), "{}", node.log());
}

#[tokio::test]
async fn one_backup_holds_several_stores_and_each_is_restored_with_every_type() {
    let mut cluster = cluster(1).await;
    let start = async |cluster: &Cluster, directory: &str, map: &str| {
        let (listen, redis) = (free_address(), free_address());
        let words = format!("store --standalone --map {map} --group g --listen {listen} --redis {redis}");
        let node = cluster.node(directory, &words);
        let mut connection = eventually("it listens", async || dial_tcp()(redis.clone()).await.ok()).await;
        assert_eq!(connection.run("SELECT 3").await, "+OK");
        (node, connection)
    };
    let reads = ["LRANGE l 0 -1", "SMEMBERS s", "ZRANGE z 0 -1 WITHSCORES", "XRANGE x - +", "XPENDING x g"];
    let mut before = Vec::new();
    let mut nodes = Vec::new();
    for map in ["cache", "jobs"] {
        let (node, mut connection) = start(&cluster, map, map).await;
        for write in ["RPUSH l a", "SADD s", "ZADD z 1.5", "XADD x 1-1 map"] {
            assert_eq!(connection.run(&format!("{write} {map}")).await.error(), None);
        }
        assert_eq!(connection.run("XGROUP CREATE x g 0").await, "+OK");
        assert_eq!(connection.run("XREADGROUP GROUP g c STREAMS x >").await.items().len(), 1);
        for read in reads {
            before.push(format!("{:?}", connection.run(read).await));
        }
        nodes.push(node);
    }
    cluster.run("backup all --store cache,jobs,").await;
    nodes.clear();
    cluster.controllers[0].kill();

    refused(&cluster, "restore all --data-dir new --group g", 1, "choose with --map").await;
    cluster.run("restore all --data-dir new").await;
    let _controller = cluster.node("new", &format!("controller --listen {}", cluster.addresses[0]));
    let mut after = Vec::new();
    for map in ["cache", "jobs"] {
        cluster.run(&format!("restore all --data-dir new-{map} --group g --map {map}")).await;
        let (_node, mut connection) = start(&cluster, &format!("new-{map}"), map).await;
        for read in reads {
            after.push(format!("{:?}", connection.run(read).await));
        }
    }
    assert_eq!(after, before);
}

#[tokio::test]
async fn the_slow_log_has_the_command_that_was_slow_and_not_those_that_waited_for_it() {
    let (cluster, _) = standalone(3).await;
    let follower = (cluster.store_leader("g").await + 1) % 3;
    let connect = async |place: usize| dial_tcp()(cluster.redis_addresses().remove(place)).await.unwrap();
    let (mut slow, mut waiting) = (connect(follower).await, connect(follower).await);
    assert_eq!(slow.run("CONFIG SET slowlog-log-slower-than 900000").await, "+OK");
    // Finding the leader took commands too, under the usual threshold.
    assert_eq!(slow.run("SLOWLOG RESET").await, "+OK");
    // It looks at every key, so it holds all other writes back.
    let script = "redis.call('dbsize') local start = os.clock() while os.clock() < start + 1.5 do end";
    let is_over = Cell::new(false);
    let writer = async {
        while !is_over.get() {
            assert_eq!(waiting.run("SET k v").await, "+OK");
        }
    };
    join(writer, async { is_over.set(slow.call(&["EVAL", script, "0"]).await.is_ok()) }).await;
    let log = connect((follower + 1) % 3).await.run("SLOWLOG GET").await;
    let names: Vec<_> = log.items().iter().map(|entry| &entry.items()[3].items()[0]).collect();
    assert_eq!(format!("{names:?}"), "[$EVAL]");
}
