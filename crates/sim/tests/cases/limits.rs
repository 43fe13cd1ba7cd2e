//! Large members, strings and replies.

use std::time::Duration;

use futures::future::join_all;
use shardwright_replica::Level;
use shardwright_sim::{Cluster, Hardware, simulate};
use shardwright_testkit::Connection;
use tokio::time::{Instant, sleep};

use crate::hand_off;

#[test]
fn long_members_and_far_bits_work_as_in_redis_and_move_with_their_shard() {
    simulate(1, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("g1", 1), ("g2", 1)], 2).await;
        let mut redis = cluster.redis();
        let [a, b] = ["a", "b"].map(|end| "x".repeat(70_000) + end);
        for (command, reply) in [
            (format!("SADD s {a} {b} {a}"), ":2"),
            (format!("ZADD z 2 {a} 1 {b} 3 {a}"), ":2"),
            (format!("HSET h {a} 1 {b} 2 {a} 3"), ":2"),
            ("SETBIT bits 150000000 1".into(), ":0"),
            (format!("MSET {{t}}1 {}c {{t}}2 c{}", "ab".repeat(1050), "ba".repeat(1050)), "+OK"),
        ] {
            assert_eq!(redis.run(&command).await, reply);
        }
        hand_off(&cluster, "g2").await;
        for (command, reply) in [
            (format!("SISMEMBER s {b}"), ":1"),
            (format!("ZMSCORE z {a} {b}"), "*[$3, $1]"),
            (format!("HMGET h {a} {b}"), "*[$3, $2]"),
            (format!("ZREM z {b}"), ":1"),
            (format!("HDEL h {b}"), ":1"),
            ("BITPOS bits 1".into(), ":150000000"),
            ("BITCOUNT bits".into(), ":1"),
            ("SETBIT bits 4294967295 1".into(), ":0"),
            ("STRLEN bits".into(), ":536870912"),
            ("SETBIT bits 4294967296 1".into(), "-ERR bit offset is not an integer or out of range"),
            ("LCS {t}1 {t}2 LEN".into(), ":2099"),
        ] {
            assert_eq!(redis.run(&command).await, reply);
        }
        for scan in ["ZSCAN z 0", "HSCAN h 0"] {
            let page = redis.run(scan).await;
            assert!(
                matches!(page.items()[1].items(), [member, value] if member.bytes() == Some(a.as_bytes()) && *value == "$3")
            );
        }
    });
}

#[test]
fn below_level_3_the_old_limits_hold() {
    simulate(2, async |world| {
        let cluster =
            Cluster::start_on(&world, 1, Hardware { max_level: Level::TWO, ..Hardware::default() }).await;
        cluster.add_store(1, &[("g1", 1)], 1).await;
        for command in [format!("SADD s {}", "x".repeat(17_000)), "SETBIT bits 150000000 1".into()] {
            assert!(cluster.redis().run(&command).await.error().is_some());
        }
    });
}

#[test]
fn idle_connections_that_have_read_large_replies_leave_the_memory_to_others() {
    simulate(1, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("a", 1)], 1).await;
        let value = "x".repeat(15 << 20);
        assert_eq!(cluster.redis().run(&format!("SET k {value}")).await, "+OK");
        // Together they read more than the 512 MiB that a node has for its clients.
        let mut pool: Vec<_> = (0..40).map(|_| cluster.connect("a1").unwrap()).collect();
        for connection in &mut pool {
            assert!(connection.run("GET k").await.bytes() == Some(value.as_bytes()));
        }
    });
}

#[test]
fn more_large_requests_and_replies_than_fit_in_memory_take_turns() {
    simulate(1, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("a", 1)], 1).await;
        let value = "x".repeat(15 << 20);
        assert_eq!(cluster.redis().run(&format!("SET k {value}")).await, "+OK");
        let client = async |_| {
            let mut connection = cluster.connect("a1").unwrap();
            assert_eq!(connection.call(&["SETNX", "k", &value]).await.unwrap(), ":0");
            connection
        };
        let pool = join_all((0..40).map(client)).await;
        let read = async |mut connection: Connection| {
            connection.send(&[["GET", "k"]]).await.unwrap();
            sleep(Duration::from_millis(500)).await;
            assert!(connection.receive().await.unwrap().bytes() == Some(value.as_bytes()));
        };
        join_all(pool.into_iter().map(read)).await;
    });
}

#[test]
fn clients_that_stall_in_large_requests_delay_others_briefly_and_are_refused_past_the_limit() {
    simulate(1, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("a", 1)], 1).await;
        let stall = async |_| {
            let mut connection = cluster.connect("a1").unwrap();
            connection.send_raw(b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$16000000\r\n").await.unwrap();
            connection
        };
        let _stalled = join_all((0..4).map(stall)).await;
        let mut other = cluster.connect("a1").unwrap();
        for (bytes, seconds) in [(50_000, 0.0), (4_000_000, 2.0)] {
            let started = Instant::now();
            assert_eq!(other.call(&["SET", "k", &"x".repeat(bytes)]).await.unwrap(), "+OK");
            assert_eq!(started.elapsed().as_secs_f64().round(), seconds);
        }
        let mut more = join_all((0..36).map(stall)).await;
        assert!(more[35].receive().await.unwrap().error().unwrap().starts_with("OOM the node's buffers"));
        assert_eq!(other.run("STRLEN k").await, ":4000000");
    });
}

#[test]
fn clients_that_do_not_read_large_replies_delay_others_briefly() {
    simulate(1, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("a", 1)], 1).await;
        let value = "x".repeat(15 << 20);
        assert_eq!(cluster.redis().run(&format!("SET k {value}")).await, "+OK");
        let mut stalled: Vec<_> = (0..16).map(|_| cluster.connect("a1").unwrap()).collect();
        for connection in &mut stalled {
            connection.send(&[["GET", "k"]]).await.unwrap();
        }
        let started = Instant::now();
        assert!(cluster.redis().run("GET k").await.bytes() == Some(value.as_bytes()));
        assert_eq!(started.elapsed().as_secs_f64().round(), 2.0);
    });
}

#[test]
fn pipelines_with_more_replies_than_fit_in_memory_go_at_the_pace_of_their_clients() {
    simulate(1, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("a", 1)], 1).await;
        let value = "x".repeat(500_000);
        assert_eq!(cluster.redis().run(&format!("SET k {value}")).await, "+OK");
        let read = async |_| {
            let mut connection = cluster.connect("a1").unwrap();
            connection.send(&[["GET", "k"]; 60]).await.unwrap();
            for _ in 0..60 {
                sleep(Duration::from_millis(100)).await;
                assert!(connection.receive().await.unwrap().bytes() == Some(value.as_bytes()));
            }
        };
        // It reads nothing until it has sent all, which is more than its connection holds.
        let send_first = async {
            sleep(Duration::from_millis(500)).await;
            let (mut connection, padding) = (cluster.connect("a1").unwrap(), "p".repeat(10_000));
            connection.send(&[[["GET", "k"], ["EXISTS", &padding]]; 40].concat()).await.unwrap();
            for _ in 0..40 {
                assert!(connection.receive().await.unwrap().bytes() == Some(value.as_bytes()));
                assert_eq!(connection.receive().await.unwrap(), ":0");
            }
        };
        futures::join!(join_all((0..30).map(read)), send_first);
    });
}
