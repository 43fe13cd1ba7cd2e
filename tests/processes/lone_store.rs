//! A standalone store with no controller, its users, and what it shows of its clients.

use std::fs;

use shardwright_testkit::{Cluster, Connection, Process, bootstrap, dial_tcp, eventually, free_address};

use crate::support::{cluster, json, refused, until_logged, until_ready};

/// Gives a cluster whose commands go to the store, the store's nodes, and their Redis addresses.
async fn lone_store(count: usize, users: Option<&str>) -> (Cluster, Vec<Process>, Vec<String>) {
    let mut cluster = cluster(1).await;
    cluster.controllers.clear();
    cluster.addresses = (0..count).map(|_| free_address()).collect();
    let redis: Vec<_> = (0..count).map(|_| free_address()).collect();
    users.iter().for_each(|text| fs::write(cluster.path("users.acl"), text).unwrap());
    let flags = format!(
        "--bootstrap {} {}",
        bootstrap(&cluster.addresses),
        users.map_or("", |_| "--acl-file users.acl")
    );
    let start = |(id, redis)| {
        cluster.node(&format!("s{id}"), &format!("store --standalone --id {id} --redis {redis} {flags}"))
    };
    let nodes = (1..).zip(&redis).map(start).collect();
    for address in &cluster.addresses {
        until_ready(address).await;
    }
    (cluster, nodes, redis)
}

async fn connect(address: &str) -> Connection {
    eventually("it listens", async || dial_tcp()(address.to_owned()).await.ok()).await
}

#[tokio::test]
async fn three_processes_are_checked_repaired_backed_up_and_restored_with_no_controller() {
    let (cluster, mut nodes, redis) = lone_store(3, None).await;
    assert_eq!(connect(&redis[1]).await.run("SET k v").await, "+OK");
    let is_healthy = async |wanted: bool| (json(&cluster, "status").await["healthy"] == wanted).then_some(());
    eventually("it is healthy", async || is_healthy(true).await).await;
    assert!(cluster.run("check").await.contains("ok      store    replicas"));
    assert!(cluster.run("upgrade finish").await.starts_with("Finished"));

    nodes[2].kill();
    eventually("the loss shows", async || is_healthy(false).await).await;
    let (address, fourth) = (free_address(), free_address());
    let _new = cluster
        .node("s4", &format!("store --standalone --id 4 --learner --listen {address} --redis {fourth}"));
    cluster.run(&format!("member replace 3 4={address}")).await;
    assert_eq!(connect(&fourth).await.run("GET k").await, "$v");
    cluster.run("status --check").await;

    cluster.run("backup all.backup").await;
    cluster.run("restore all.backup --data-dir restored").await;
    let (address, restored) = (free_address(), free_address());
    let _restored =
        cluster.node("restored", &format!("store --standalone --listen {address} --redis {restored}"));
    assert_eq!(connect(&restored).await.run("APPEND k w").await, ":2");
    refused(&cluster, "store --data-dir neither", 1, "needs --standalone").await;
}

#[tokio::test]
async fn a_users_rules_hold_in_scripts_and_transactions_on_every_node_and_are_reloaded() {
    let admin = "user admin on >a ~* &* +@all\n";
    let (cluster, nodes, redis) =
        lone_store(3, Some(&format!("{admin}user app on >p ~app:* &news +@all -@dangerous"))).await;
    let mut connections = Vec::new();
    for address in &redis {
        let mut app = connect(address).await;
        for (command, reply) in [
            ("GET app:1", "NOAUTH"),
            ("AUTH p", "WRONGPASS"),
            ("AUTH app p", "OK"),
            ("SET app:1 v", "OK"),
            ("GET other", "NOPERM"),
            ("ONCE c 1 SET other v", "NOPERM"),
            ("FLUSHALL", "NOPERM"),
            ("SUBSCRIBE secrets", "NOPERM"),
            ("CLIENT TRACKING ON BCAST", "NOPERM"),
            ("EVAL return(redis.call('get','other')) 0", "ACL failure in script"),
            ("EVAL return(redis.call('flushall')) 0", "ACL failure in script"),
            ("EVAL return(tostring(redis.acl_check_cmd('get','other'))) 0", "false"),
            ("MULTI", "OK"),
            ("EVAL return(redis.call('set','other',1)) 0", "QUEUED"),
            ("EXEC", "ACL failure in script"),
            ("MULTI", "OK"),
            ("DEL other", "NOPERM"),
            ("EXEC", "EXECABORT"),
        ] {
            let got = format!("{:?}", app.run(command).await);
            assert!(got.contains(reply), "{command} gave {got}");
        }
        connections.push(app);
    }
    let mut operator = connect(&redis[0]).await;
    operator.run("AUTH admin a").await;
    assert_eq!(operator.run("DBSIZE").await, ":1");
    assert_eq!(operator.run("FLUSHALL").await, "+OK");
    until_logged(&nodes[0], "command=FLUSHALL database=0 user=\"admin\" client=127.", 1).await;

    fs::write(cluster.path("users.acl"), "user app on oops").unwrap();
    until_logged(&nodes[0], "keeping the old users", 1).await;
    assert_eq!(connections[0].run("SET app:1 v").await, "+OK");
    fs::write(cluster.path("users.acl"), format!("{admin}user app on >p %R~app:* +@all")).unwrap();
    for (mut old, address) in connections.into_iter().zip(&redis) {
        assert!(old.receive().await.is_err(), "a connection with the old rules is closed");
        let mut app = connect(address).await;
        app.run("AUTH app p").await;
        assert_eq!(app.run("GET app:1").await, "$v");
        assert!(app.run("DEL app:1").await.error().unwrap().starts_with("NOPERM"));
    }
    assert_eq!(operator.run("PING").await, "+PONG");
}

#[tokio::test]
async fn monitor_shows_every_nodes_commands_without_passwords_and_info_counts_them() {
    let (_cluster, _nodes, redis) = lone_store(3, None).await;
    let (mut monitor, mut client) = (connect(&redis[0]).await, connect(&redis[1]).await);
    client.run("SET gone v PX 1").await;
    let total = async |field: &str| {
        let mut total = 0;
        for address in &redis {
            let info = String::from_utf8(connect(address).await.run("INFO").await.bytes()?.into()).ok()?;
            total += info.lines().find_map(|line| line.strip_prefix(field)?.parse::<u64>().ok()).unwrap_or(0);
        }
        Some(total)
    };
    eventually("the key is swept", async || total("expired_keys:").await.filter(|&it| it == 1)).await;
    assert_eq!(monitor.run("MONITOR").await, "+OK");
    for (command, shown) in [
        (&["SET", "k", "a\r\n\"b"][..], r#"] "SET" "k" "a\r\n\"b""#),
        (&["AUTH", "secret"], r#"] "AUTH" "(redacted)""#),
        (&["MGET", "k", "gone", "never"], r#"] "MGET" "k" "gone" "never""#),
    ] {
        client.call(command).await.unwrap();
        let line = monitor.receive().await.unwrap();
        assert!(
            matches!(&line, shardwright_testkit::Value::Line(b'+', text) if text.ends_with(shown)),
            "{line:?}"
        );
    }
    for (field, count) in [("keyspace_hits:", 1), ("keyspace_misses:", 2), ("errorstat_ERR:count=", 1)] {
        assert_eq!(total(field).await, Some(count), "{field}");
    }
    assert_eq!(client.run("OBJECT ENCODING k").await, "$inline");
    assert!(client.run("OBJECT IDLETIME k").await.error().unwrap().contains("not supported"));
}
