//! What no client can do to a node, or to other clients.

use futures::future::{join, join_all};
use shardwright_testkit::{Cluster, Connection, Process, Value, dial_tcp, eventually, free_address};

use crate::support::{cluster, metric, under_shell};

const LARGEST: usize = 16 << 20;

/// A standalone store of one node, which may use 2 GiB.
async fn capped() -> (Cluster, Process, String) {
    let (cluster, address) = (cluster(1).await, free_address());
    let store =
        format!("store --group g --standalone --data-dir g --listen {} --redis {address}", free_address());
    let node = under_shell(&cluster, &format!("ulimit -d 2097152; exec $0 {store}"));
    until_serving(&address).await;
    (cluster, node, address)
}

async fn until_serving(address: &str) -> Connection {
    eventually("the store serves", async || {
        let mut connection = dial_tcp()(address.to_owned()).await.ok()?;
        connection.call(&["DEL", "none"]).await.ok()?.integer().map(|_| connection)
    })
    .await
}

async fn connect(address: &str) -> Connection {
    dial_tcp()(address.to_owned()).await.unwrap()
}

async fn transaction(redis: &mut Connection, commands: &[String]) -> Value {
    redis.run("MULTI").await;
    for command in commands {
        assert_eq!(redis.run(command).await, "+QUEUED");
    }
    redis.run("EXEC").await
}

fn assert_refused(reply: &Value, limit: &str) {
    assert!(reply.error().is_some_and(|error| error.contains(limit)), "{:.200}", format!("{reply:?}"));
}

/// Waits until the node has begun so many slow jobs.
async fn until_slow(redis: &mut Connection, count: usize) {
    let line = format!("slow_commands:{count}\r");
    let has_begun = async || {
        let info = redis.run("INFO stats").await;
        String::from_utf8_lossy(info.bytes()?).contains(&line).then_some(())
    };
    eventually("a slow job runs", has_begun).await;
}

#[tokio::test]
async fn the_default_cache_follows_the_limit_on_memory() {
    let (cluster, mut limits) = (cluster(1).await, Vec::new());
    for gib in [1, 2] {
        let (listen, redis) = (free_address(), free_address());
        let store = format!("store --standalone --data-dir {gib} --listen {listen} --redis {redis}");
        let _node = under_shell(&cluster, &format!("ulimit -d {}; exec $0 {store}", gib << 20));
        until_serving(&redis).await;
        let limit = async || metric(&listen, &[], "disk_cache_limit_bytes").filter(|bytes| *bytes > 0.0);
        limits.push(eventually("the cache is measured", limit).await as u64 >> 20);
    }
    assert!(limits[0] < limits[1] && limits[1] < 2048 / 8, "{limits:?} MiB");
}

#[tokio::test]
async fn a_reply_too_large_to_remember_is_refused_and_the_node_goes_on() {
    let (_cluster, mut node, address) = capped().await;
    let mut redis = connect(&address).await;
    assert_eq!(redis.run(&format!("SETRANGE k {} x", LARGEST - 1)).await.integer(), Some(LARGEST as i64));
    let set_and_get = |key, times| [format!("SET {key} 1"), format!("MGET{}", " k".repeat(times))];
    assert_refused(&transaction(&mut redis, &set_and_get("b", 16)).await.items()[1], "256 MiB");
    assert_refused(&transaction(&mut redis, &set_and_get("a", 5)).await, "64 MiB");
    assert_refused(&redis.run(&format!("ONCE c 1 MGET{} kx", " k".repeat(9))).await, "64 MiB");
    assert_eq!(redis.run("ONCE c 2 GET k").await.bytes().map(<[u8]>::len), Some(LARGEST));
    node.restart();
    assert_eq!(until_serving(&address).await.run("EXISTS a k").await, ":1");
}

#[tokio::test]
async fn clients_that_do_not_read_large_replies_do_not_take_the_nodes_memory() {
    let (_cluster, _node, address) = capped().await;
    let mut redis = connect(&address).await;
    redis.run(&format!("SETRANGE k {} x", LARGEST - 1)).await;
    let mut idle = join_all((0..150).map(|_| connect(&address))).await;
    for connection in &mut idle {
        connection.send(&[["GET", "k"]]).await.unwrap();
    }
    let all_ran = async || {
        let info = redis.run("INFO commandstats").await;
        String::from_utf8_lossy(info.bytes()?).contains("cmdstat_get:calls=150,").then_some(())
    };
    eventually("every GET has run", all_ran).await;
    assert_eq!(redis.run("STRLEN k").await.integer(), Some(LARGEST as i64));
}

#[tokio::test]
async fn a_pipeline_of_large_writes_and_a_script_that_reads_many_keys_take_little_memory() {
    const SCRIPT: &str =
        "local k = string.rep('k', 16000) for i = 1, 200000 do redis.call('exists', k .. i) end";
    let (_cluster, node, address) = capped().await;
    let mut redis = connect(&address).await;
    let reply = redis.call(&["EVAL", SCRIPT, "0"]).await.unwrap();
    assert!(
        reply == "$-1" || reply.error().is_some_and(|error| error.contains("limit of 5 seconds")),
        "{reply:?}"
    );
    redis.run(&format!("SETRANGE k {} x", LARGEST - 1)).await;
    redis.send(&[["BITOP", "NOT", "k", "k"]; 24]).await.unwrap();
    for _ in 0..24 {
        assert_eq!(redis.receive().await.unwrap().integer(), Some(LARGEST as i64));
    }
    assert!(node.memory("VmHWM") < 1 << 30);
}

#[tokio::test]
async fn what_a_command_reads_does_not_count_toward_its_transactions_reply() {
    let (_cluster, _node, address) = capped().await;
    let mut redis = connect(&address).await;
    for byte in 0..10 {
        assert_eq!(redis.call(&[&b"SADD"[..], b"s", &vec![byte; 1 << 20]]).await.unwrap(), ":1");
    }
    let replies = transaction(&mut redis, &vec!["SINTERCARD 1 s".to_owned(); 30]).await;
    assert!(replies.items().len() == 30 && replies.items().iter().all(|it| *it == ":10"), "{replies:?}");
}

#[tokio::test]
async fn a_slow_script_and_a_rival_never_both_get_a_lock() {
    const SLOW: &str = "for i = 1, 1e6 do end return redis.call('set', 'lock', 'A', 'NX', 'PX', 600000)";
    let (_cluster, _node, address) = capped().await;
    let (mut slow, mut rival) = join(connect(&address), connect(&address)).await;
    for (round, keys) in (1..).zip([&["1", "lock"][..], &["0"]].repeat(4)) {
        rival.run("DEL lock").await;
        slow.send(&[[&["EVAL", SLOW], keys].concat()]).await.unwrap();
        until_slow(&mut rival, round).await;
        rival.run("SET lock B NX PX 5").await;
        if slow.receive().await.unwrap().is_ok() {
            assert_eq!(rival.run("GET lock").await, "$A");
        }
    }
}

#[tokio::test]
async fn a_slow_script_delays_only_writes_to_the_keys_that_it_may_write() {
    const ENDLESS: &str = "redis.call('get', KEYS[1]) while true do end";
    let (_cluster, _node, address) = capped().await;
    let [mut reader, mut writer, mut waiter, mut other] =
        <[_; 4]>::try_from(join_all((0..4).map(|_| connect(&address))).await).ok().unwrap();
    reader.send(&[["EVAL_RO", ENDLESS, "1", "read"]]).await.unwrap();
    writer.send(&[["EVAL", ENDLESS, "1", "claimed"]]).await.unwrap();
    until_slow(&mut other, 2).await;
    waiter.send(&[["SET", "claimed", "1"]]).await.unwrap();
    for (command, reply) in
        [("SET read 1", "+OK"), ("SET unrelated 1", "+OK"), ("GET claimed", "$-1"), ("SCRIPT KILL", "+OK")]
    {
        assert_eq!(other.run(command).await, reply, "{command}");
    }
    for script in [&mut reader, &mut writer] {
        assert_refused(&script.receive().await.unwrap(), "killed");
    }
    assert_eq!(waiter.receive().await.unwrap(), "+OK");
}
