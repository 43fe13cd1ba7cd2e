//! More requests and replies at once than a node has memory for.

use futures::{future::join_all, join};
use shardwright_replica::Level;
use shardwright_sim::{Cluster, Hardware, World, simulate};
use shardwright_testkit::{Connection, Value};
use tokio::time::Instant;

use crate::{sleep_ms, without_controller};

const CLIENT_BYTES: usize = 64 << 20;
/// So many clients, each with a value of this size, are more than that.
const CROWDS: [(usize, usize); 2] = [(20, 4 << 20), (200, 500_000)];

fn small_machine() -> Hardware {
    Hardware { client_bytes: CLIENT_BYTES, log_bytes: 64 << 20, ..Hardware::default() }
}

/// A standalone store, whose key `k` has the value that is given too.
async fn store_with_value(world: &World, nodes: u64, bytes: usize) -> (Cluster, String) {
    let (cluster, value) = (without_controller(world, nodes, small_machine()).await, "x".repeat(bytes));
    assert_eq!(cluster.connect("a1").unwrap().call(&["SET", "k", &value]).await.unwrap(), "+OK");
    (cluster, value)
}

async fn follower(cluster: &Cluster) -> &'static str {
    if cluster.leader("a").await == "a1" { "a2" } else { "a1" }
}

/// `commands` are separated by commas.
async fn sent(cluster: &Cluster, node: &str, commands: &str) -> Connection {
    let mut connection = cluster.connect(node).unwrap();
    let commands = Vec::from_iter(commands.split(',').map(|it| Vec::from_iter(it.split(' '))));
    connection.send(&commands).await.unwrap();
    connection
}

/// Many clients send commands at once, and take a while to read the first reply, which ends with `value`.
async fn all_get(cluster: &Cluster, node: &str, clients: usize, command: &str, value: &str) {
    let client = async |_| {
        let mut connection = sent(cluster, node, command).await;
        sleep_ms(1500).await;
        let reply = connection.receive().await.unwrap();
        let last = reply.items().last().unwrap_or(&reply);
        assert!(last.bytes() == Some(value.as_bytes()), "{command}: {:?}", reply.error());
    };
    join_all((0..clients).map(client)).await;
}

async fn fill(cluster: &Cluster, list: &str, count: usize, value: &str) {
    let mut connection = cluster.connect("a1").unwrap();
    for _ in 0..count {
        assert!(connection.call(&["RPUSH", list, value]).await.unwrap().integer().is_some());
    }
}

#[test]
fn idle_connections_that_have_read_large_replies_leave_the_memory_to_others() {
    simulate(1, async |world| {
        let (cluster, value) = store_with_value(&world, 1, 4 << 20).await;
        let mut pool: Vec<_> = (0..20).map(|_| cluster.connect("a1").unwrap()).collect();
        for connection in &mut pool {
            assert!(connection.run("GET k").await.bytes() == Some(value.as_bytes()));
        }
    });
}

#[test]
fn large_requests_take_turns() {
    for (clients, bytes) in CROWDS {
        simulate(1, async |world| {
            let (cluster, value) = store_with_value(&world, 1, bytes).await;
            let client =
                async |_| cluster.connect("a1").unwrap().call(&["SETNX", "k", &value]).await.unwrap();
            assert!(join_all((0..clients).map(client)).await.iter().all(|reply| *reply == ":0"));
        });
    }
}

#[test]
fn the_replies_of_reads_take_turns_even_on_a_follower_across_a_change_of_leader() {
    for (clients, bytes) in CROWDS {
        simulate(1, async |world| {
            let (cluster, value) = store_with_value(&world, 3, bytes).await;
            let (leader, follower) = (cluster.leader("a").await, follower(&cluster).await);
            all_get(&cluster, &leader, clients, "GET k", &value).await;
            let crash = async {
                sleep_ms(1000).await;
                cluster.crash(&leader);
            };
            join!(all_get(&cluster, follower, clients, "GET k", &value), crash);
        });
    }
}

#[test]
fn the_replies_of_writes_take_turns_so_nothing_that_is_popped_is_lost() {
    for (clients, bytes) in CROWDS {
        simulate(1, async |world| {
            let (cluster, value) = store_with_value(&world, 1, bytes).await;
            for command in ["LPOP q", "BRPOP q 0", "LPOP q,PING", "LPOP q,EXISTS q"] {
                fill(&cluster, "q", clients, &value).await;
                all_get(&cluster, "a1", clients, command, &value).await;
            }
            fill(&cluster, "backlog", clients, &value).await;
            let wake = async {
                sleep_ms(200).await;
                assert_eq!(cluster.connect("a1").unwrap().run("RENAME backlog q").await, "+OK");
            };
            join!(all_get(&cluster, "a1", clients, "BRPOP q 0", &value), wake);
        });
    }
}

#[test]
fn a_pop_whose_reply_waits_for_room_on_a_follower_runs_once_across_a_change_of_leader() {
    simulate(1, async |world| {
        let (cluster, value) = store_with_value(&world, 3, 4 << 20).await;
        let (leader, follower) = (cluster.leader("a").await, follower(&cluster).await);
        fill(&cluster, "q", 21, &value).await;
        let crash = async {
            sleep_ms(1000).await;
            cluster.crash(&leader);
        };
        join!(all_get(&cluster, follower, 20, "LPOP q", &value), crash);
        assert_eq!(cluster.connect(follower).unwrap().run("LLEN q").await, ":1");
    });
}

#[test]
fn a_write_that_waits_for_room_holds_up_no_other() {
    for max_level in [Level::TWO, Level::LATEST] {
        simulate(1, async |world| {
            let hardware = Hardware { max_level, ..small_machine() };
            let (cluster, value) = (without_controller(&world, 1, hardware).await, "x".repeat(2 << 20));
            fill(&cluster, "q", 3, &value).await;
            // Each needs all the room to begin, and so waits for the one before it to count as slow.
            let _stalled = join_all((0..3).map(|_| sent(&cluster, "a1", "LRANGE q 0 -1"))).await;
            sleep_ms(100).await;
            let mut pops = join_all((0..3).map(|_| sent(&cluster, "a1", "INCR n,LPOP q"))).await;
            sleep_ms(100).await;
            let (mut other, started) = (cluster.connect("a1").unwrap(), Instant::now());
            assert_eq!(other.run("RPUSH q small").await, ":4");
            assert_eq!(other.call(&["SET", "k", &value]).await.unwrap(), "+OK");
            assert!(started.elapsed().as_secs() < 1);
            for pop in &mut pops {
                assert!(pop.receive().await.unwrap().integer().is_some());
                assert!(pop.receive().await.unwrap().bytes() == Some(value.as_bytes()));
            }
            assert_eq!(other.run("LRANGE q 0 -1").await, "*[$small]");
            assert_eq!(other.run("GET n").await, "$3");
        });
    }
}

#[test]
fn a_read_through_a_follower_gets_its_turn_beside_steady_ones_on_the_leader() {
    simulate(1, async |world| {
        let (cluster, value) = store_with_value(&world, 3, 4 << 20).await;
        let (leader, follower) = (cluster.leader("a").await, follower(&cluster).await);
        let steady = async |_| loop {
            all_get(&cluster, &leader, 1, "GET k", &value).await;
        };
        let passed_on = async {
            sleep_ms(100).await;
            all_get(&cluster, follower, 1, "GET k", &value).await;
        };
        tokio::select! {
            _ = join_all((0..3).map(steady)) => unreachable!(),
            () = passed_on => {}
        }
    });
}

#[test]
fn reads_that_a_follower_passes_on_together_do_not_wait_long_for_each_other() {
    simulate(1, async |world| {
        let (cluster, value) = store_with_value(&world, 3, 4 << 20).await;
        let _stalled = sent(&cluster, &cluster.leader("a").await, "GET k").await;
        sleep_ms(1000).await;
        let (follower, started) = (follower(&cluster).await, Instant::now());
        let get = async |_| cluster.connect(follower).unwrap().run("GET k").await;
        assert!(join_all([0; 2].map(get)).await.iter().all(|it| it.bytes() == Some(value.as_bytes())));
        assert!(started.elapsed().as_secs() < 2);
    });
}

#[test]
fn a_blocked_client_that_leaves_while_its_reply_waits_for_room_takes_nothing() {
    simulate(1, async |world| {
        let (cluster, value) = store_with_value(&world, 1, 4 << 20).await;
        let blocked = sent(&cluster, "a1", "BLPOP q 0").await;
        let _stalled = join_all((0..3).map(|_| sent(&cluster, "a1", "GET k"))).await;
        fill(&cluster, "q", 1, &value).await;
        sleep_ms(100).await;
        drop(blocked);
        sleep_ms(10_000).await;
        assert_eq!(cluster.connect("a1").unwrap().run("LLEN q").await, ":1");
    });
}

#[test]
fn replies_that_are_larger_than_a_client_may_leave_unread_take_turns_too() {
    simulate(1, async |world| {
        let (cluster, value) = store_with_value(&world, 1, 14 << 20).await;
        all_get(&cluster, "a1", 3, "MGET k k k k k", &value).await;
    });
}

#[test]
fn a_write_is_refused_while_stalled_clients_leave_no_memory_for_its_reply() {
    simulate(1, async |world| {
        let (cluster, value) = store_with_value(&world, 1, 4 << 20).await;
        let stalled = join_all((0..16).map(|_| sent(&cluster, "a1", "GET k"))).await;
        sleep_ms(10_000).await;
        let mut other = cluster.connect("a1").unwrap();
        assert!(other.run("GETDEL k").await.error().unwrap().contains("nothing was written"));
        assert_eq!(other.run("INCR n").await, ":1");
        drop(stalled);
        sleep_ms(100).await;
        assert!(other.run("GETDEL k").await.bytes() == Some(value.as_bytes()));
    });
}

#[test]
fn a_reply_that_is_larger_than_the_memory_for_clients_is_sent() {
    simulate(1, async |world| {
        let (cluster, value) = store_with_value(&world, 1, 15 << 20).await;
        let reply = cluster.connect("a1").unwrap().run("MGET k k k k k").await;
        assert!(reply.items().iter().map(Value::bytes).eq([Some(value.as_bytes()); 5]));
    });
}

#[test]
fn clients_that_stall_in_large_requests_delay_others_briefly_and_are_refused_past_the_limit() {
    simulate(1, async |world| {
        let (cluster, _) = store_with_value(&world, 1, 0).await;
        let stall = async |sent_bytes| {
            let mut connection = cluster.connect("a1").unwrap();
            connection.send_raw(b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$4000000\r\n").await.unwrap();
            connection.send_raw(&vec![0; sent_bytes]).await.map(|()| connection)
        };
        let _stalled = join_all([0; 2].map(stall)).await;
        let mut other = cluster.connect("a1").unwrap();
        for (bytes, seconds) in [(1_000_000, 0.0), (2_000_000, 2.0)] {
            let started = Instant::now();
            assert_eq!(other.call(&["SET", "k", &"x".repeat(bytes)]).await.unwrap(), "+OK");
            assert_eq!(started.elapsed().as_secs_f64().round(), seconds);
        }
        let _only_declared = join_all([0; 30].map(stall)).await;
        sleep_ms(40_000).await;
        assert_eq!(other.run("GETDEL k").await.bytes().map(<[u8]>::len), Some(2_000_000));
        let mut more = Vec::new();
        while let Ok(connection) = stall(3_900_000).await {
            more.push(connection);
            assert!(more.len() * 3_800_000 <= CLIENT_BYTES);
        }
        assert!((more.len() + 1) * 3_900_000 > CLIENT_BYTES);
        assert_eq!(other.run("INCR n").await, ":1");
    });
}

#[test]
fn clients_that_do_not_read_large_replies_delay_others_briefly() {
    simulate(1, async |world| {
        let (cluster, value) = store_with_value(&world, 1, 4 << 20).await;
        let _stalled = sent(&cluster, "a1", "GET k").await;
        let started = Instant::now();
        assert!(cluster.connect("a1").unwrap().run("GET k").await.bytes() == Some(value.as_bytes()));
        assert_eq!(started.elapsed().as_secs_f64().round(), 2.0);
    });
}

#[test]
fn pipelines_with_more_replies_than_fit_in_memory_go_at_the_pace_of_their_clients() {
    simulate(1, async |world| {
        let (cluster, value) = store_with_value(&world, 1, 500_000).await;
        let read = async |_| {
            let mut connection = cluster.connect("a1").unwrap();
            connection.send(&[["GET", "k"]; 30]).await.unwrap();
            for _ in 0..30 {
                sleep_ms(100).await;
                assert!(connection.receive().await.unwrap().bytes() == Some(value.as_bytes()));
            }
        };
        // It reads nothing until it has sent all, which is more than its connection holds.
        let send_first = async {
            sleep_ms(500).await;
            let (mut connection, padding) = (cluster.connect("a1").unwrap(), "p".repeat(10_000));
            connection.send(&[[["GET", "k"], ["EXISTS", &padding]]; 40].concat()).await.unwrap();
            for _ in 0..40 {
                assert!(connection.receive().await.unwrap().bytes() == Some(value.as_bytes()));
                assert_eq!(connection.receive().await.unwrap(), ":0");
            }
        };
        join!(join_all((0..8).map(read)), send_first);
    });
}
