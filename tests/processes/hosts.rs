//! What hosts do to a node: to its log, its open files, its clock, its name and its address.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use shardwright_testkit::{Cluster, ClusterClient, Process, bootstrap, dial_tcp, eventually, free_address};

use crate::support::{
    call, cluster, host_of, json, library, metric, refused, under_shell, until_logged, until_ready,
    with_store,
};

fn on_faulty_host(cluster: &Cluster, name: &str, words: &str) -> Process {
    let mut command = cluster.command(&format!("{words} --data-dir {name}"));
    command.env("LD_PRELOAD", library(cluster, "faulty_host"));
    cluster.spawn(name, command)
}

#[tokio::test]
async fn nothing_that_happens_to_the_log_stops_a_node() {
    let cluster = cluster(1).await;
    let destinations = [
        // A pipe whose reader has gone, and one that is never read.
        ("mkfifo gone; exec 3<>gone 4>gone 3<&-", "2>&4"),
        ("mkfifo stalled; exec 3<>stalled", "2>&3"),
        (":", "2>/dev/full"),
        // A file that has reached the limit on its size.
        ("truncate -s 1G large; ulimit -f 1000000", "2>>large"),
    ];
    for (number, (prepare, redirect)) in destinations.into_iter().enumerate() {
        let address = free_address();
        let node = format!("\"$0\" controller --listen {address} --data-dir n{number} --heartbeat 5ms");
        let mut node = under_shell(
            &cluster,
            &format!("{prepare}; export SHARDWRIGHT_LOG=trace; exec {node} {redirect}"),
        );
        until_ready(&address).await;
        let has_lost_lines =
            async || metric(&address, &[], "log_lines_lost_total").filter(|&lost| lost > 0.0);
        eventually("lines are lost", has_lost_lines).await;
        cluster.run(&format!("join g --endpoints {address}")).await;
        assert!(node.terminate().await.success(), "{redirect}");
    }
    let mut refused = under_shell(&cluster, "exec \"$0\" controller --heartbeat 1h 2>/dev/full");
    assert_eq!(refused.exited().await.code(), Some(1));
}

#[tokio::test]
async fn a_crowd_of_clients_leaves_a_node_its_files_its_peers_and_its_probes() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let cluster = cluster(1).await;
    let [crowded, other, redis_address] = [(); 3].map(|()| free_address());
    let store = format!("store --group a --bootstrap {}", bootstrap(&[crowded.clone(), other]));
    let mut node =
        under_shell(&cluster, &format!("ulimit -n 256; exec \"$0\" {store} --id 1 --redis {redis_address}"));
    until_logged(&node, "the store is listening", 1).await;
    assert!(node.log().contains("--max-connections is lowered to 96"), "{}", node.log());
    let mut first = dial_tcp()(redis_address.clone()).await.unwrap();
    let connect = |address| (0..300).map(move |_| TcpStream::connect(address).unwrap());
    let mut crowd: Vec<_> = connect(&crowded).chain(connect(&redis_address)).collect();

    let mut last = String::new();
    crowd.pop().unwrap().read_to_string(&mut last).unwrap();
    assert_eq!(last, "-ERR max number of clients reached\r\n");
    assert_eq!(call(&crowded, "GET /metrics", &[], "").0, 429);
    let _other = cluster.node("other", &format!("{store} --id 2 --redis {}", free_address()));
    until_ready(&crowded).await;
    cluster.run("join a --map kv --wait").await;
    assert_eq!(first.run("PING").await, "+PONG");

    drop(crowd);
    // A seat is free only once the node has read that its client has gone.
    let has_left = async || {
        let info = first.run("INFO clients").await;
        String::from_utf8_lossy(info.bytes()?).contains("connected_clients:1\r").then_some(())
    };
    eventually("the crowd has left", has_left).await;
    assert_eq!(ClusterClient::new(dial_tcp(), vec![redis_address]).run("SET k v").await, "+OK");
    let counted = async || metric(&crowded, &[], "connections_refused_total").filter(|&count| count > 200.0);
    eventually("the refusals are counted", counted).await;
    assert!(node.terminate().await.success());
}

#[tokio::test]
async fn a_port_has_the_systems_backlog_and_its_connections_have_keepalive() {
    let mut cluster = cluster(1).await;
    let address = cluster.addresses[0].parse::<std::net::SocketAddrV4>().unwrap();
    let backlog: usize = fs::read_to_string("/proc/sys/net/core/somaxconn").unwrap().trim().parse().unwrap();
    // A stopped node accepts nothing, so each of these waits in the backlog.
    cluster.controllers[0].pause();
    let connect =
        |_| TcpStream::connect_timeout(&address.into(), std::time::Duration::from_secs(30)).unwrap();
    let mut waiting: Vec<_> = (0..backlog.min(300)).map(connect).collect();
    cluster.controllers[0].resume();

    let client = &mut waiting[0];
    client.write_all(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
    client.read_exact(&mut [0; 12]).unwrap();
    let ends = format!(":{:04X} ", address.port());
    let theirs = format!(":{:04X} 01 ", client.local_addr().unwrap().port());
    // The sixth column starts with the kind of timer that is running, and 2 is keepalive.
    let has_keepalive = |line: &str| {
        line.contains(&ends)
            && line.contains(&theirs)
            && line.split_whitespace().nth(5).unwrap().starts_with("02:")
    };
    eventually("it has keepalive", async || {
        fs::read_to_string("/proc/net/tcp").unwrap().lines().any(has_keepalive).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_wrong_clock_shows_in_metrics_and_check_and_a_wrong_time_can_be_set_back() {
    let mut cluster = cluster(1).await;
    let addresses = [(); 3].map(|()| free_address());
    let words = |id| format!("controller --id {id} --bootstrap {}", bootstrap(&addresses));
    let _nodes = [
        on_faulty_host(&cluster, "n1", &words(1)),
        cluster.node("n2", &words(2)),
        cluster.node("n3", &words(3)),
    ];
    cluster.addresses = addresses.to_vec();
    cluster.run("map list").await;
    cluster.run("member transfer-leader 1").await;
    fs::write(cluster.path("ahead"), "").unwrap();
    cluster.run("join g").await;
    eventually("the metric shows it", async || {
        metric(&addresses[0], &[], "clock_skew_seconds").filter(|&it| it > 3e7)
    })
    .await;
    let checked = cluster.try_run("check").await;
    assert!(String::from_utf8_lossy(&checked.stdout).contains("node 1's clock is 11months"), "{checked:?}");
    assert!(cluster.run("member list").await.contains("ahead"));
    fs::remove_file(cluster.path("ahead")).unwrap();
    cluster.run("check").await;

    // A lone node that starts with a wrong clock has nothing to go by.
    let address = free_address();
    cluster.addresses = vec![address.clone()];
    fs::write(cluster.path("ahead"), "").unwrap();
    let mut lone = on_faulty_host(&cluster, "lone", &format!("controller --listen {address}"));
    cluster.run("join g").await;
    fs::remove_file(cluster.path("ahead")).unwrap();
    lone.restart();
    cluster.run("map list").await;
    let checked = cluster.try_run("check").await;
    assert!(String::from_utf8_lossy(&checked.stdout).contains("shardwright reset-clock"), "{checked:?}");
    assert!(cluster.run("reset-clock").await.contains("back by 11months"));
    cluster.run("check").await;
    assert_eq!(call(&address, "POST /v1/cluster/reset-clock", &[], "").1["time_ahead_ms"], 0);
}

#[tokio::test]
async fn a_node_waits_for_its_name_and_for_the_other_founders_and_says_so() {
    let cluster = cluster(1).await;
    let [address, other] = [(); 2].map(|()| free_address());
    let named = address.replace(host_of(&address), "node.test");
    let words = format!("controller --bootstrap 1={named},2={other}");
    let mut node = on_faulty_host(&cluster, "n1", &format!("{words} --id 1"));
    until_logged(&node, "waiting for the name node.test, which does not resolve", 1).await;
    assert!(node.terminate().await.success());

    // An address that is reserved for documentation, and so is not this host's. The node only tries to listen on it.
    fs::write(cluster.path("dns"), "192.0.2.1").unwrap();
    node.restart();
    until_logged(&node, "resolves to no address of this host", 1).await;
    fs::write(cluster.path("dns"), host_of(&address)).unwrap();
    until_logged(&node, &format!("waiting for node 2 at {other}"), 1).await;
    let _other = on_faulty_host(&cluster, "n2", &format!("{words} --id 2"));
    until_ready(&address).await;
}

#[tokio::test]
async fn members_that_all_restart_at_new_addresses_say_what_to_do_and_keep_their_data() {
    let mut cluster = cluster(3).await;
    cluster.run("join g").await;
    cluster.controllers.clear();
    let old = bootstrap(&cluster.addresses);
    cluster.addresses = (0..3).map(|_| free_address()).collect();
    let start = |flags: &dyn Fn(usize) -> String| {
        [1, 2, 3].map(|id| cluster.node(&format!("c{id}"), &format!("controller --id {id} {}", flags(id))))
    };

    let lost = start(&|id| format!("--listen {}", cluster.addresses[id - 1]));
    until_logged(&lost[0], "with a --bootstrap that lists all the new addresses", 1).await;
    drop(lost);
    let found = start(&|_| format!("--bootstrap {}", bootstrap(&cluster.addresses)));
    assert_eq!(json(&cluster, "query").await["version"], 1);
    let is_recorded = async || {
        let nodes = json(&cluster, "upgrade status").await.to_string();
        cluster.addresses.iter().all(|address| nodes.contains(address)).then_some(())
    };
    eventually("the new addresses are in the log", is_recorded).await;
    cluster.run("check").await;

    // A list that is out of date misleads nobody.
    drop(found);
    let _nodes = start(&|id| format!("--listen {} --bootstrap {old}", cluster.addresses[id - 1]));
    cluster.run("join h").await;
}

#[tokio::test]
async fn every_command_works_with_its_first_endpoint_down() {
    let mut cluster = with_store(3, &[("a", 1)]).await;
    cluster.run("member transfer-leader 1").await;
    let commands = [
        "backup b --store kv",
        "member list",
        "member list --group a",
        "reset-clock",
        "status --map kv",
        "history",
    ];
    cluster.controllers[0].pause();
    cluster.run(commands[0]).await;
    cluster.controllers[0].kill();
    cluster.until_whole("a").await;
    for words in commands.into_iter().chain(["join g", "upgrade status", "map list", "orders --map kv"]) {
        cluster.run(words).await;
    }
    refused(&cluster, "check", 1, "failed").await;
}

#[tokio::test]
async fn cluster_info_fails_on_a_node_that_has_no_quorum() {
    let mut cluster = with_store(1, &[("a", 3)]).await;
    let mut redis = dial_tcp()(cluster.redis_addresses().remove(0)).await.unwrap();
    let mut until = async |state: &str| {
        let has_it = async || format!("{:?}", redis.run("CLUSTER INFO").await).contains(state).then_some(());
        eventually(state, has_it).await;
    };
    until("cluster_state:ok").await;
    for place in [1, 2] {
        cluster.store_node("a", place).kill();
    }
    until("cluster_state:fail").await;
    cluster.store_node("a", 1).restart();
    until("cluster_state:ok").await;
}
