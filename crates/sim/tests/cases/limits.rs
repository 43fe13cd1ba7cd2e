//! Large members and strings.

use shardwright_replica::Level;
use shardwright_sim::{Cluster, Hardware, simulate};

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
