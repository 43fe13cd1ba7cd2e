//! The blocking commands.

use std::collections::BTreeSet;

use shardwright_sim::{Cluster, Faults, simulate};

use crate::{hand_off, sleep_ms, waiting};

#[test]
fn waiters_are_served_in_order_of_arrival_and_log_nothing_meanwhile() {
    simulate(1, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("a", 3)], 1).await;
        let leader = cluster.leader("a").await;
        let log_index = async || cluster.machine(&leader).node().audit().await.unwrap().0;
        sleep_ms(2000).await;
        let before = log_index().await;
        let mut waiters = Vec::new();
        for command in [
            "BLPOP {q}other {q} 0",
            "BLPOP {q} 0",
            "BLMOVE {q} {q}other LEFT LEFT 0",
            "BLMPOP 0 1 {q} LEFT",
            "BLPOP {q}other 0",
        ] {
            waiters.push(waiting(&cluster, &leader, command).await);
        }
        drop(waiters.remove(1));
        assert_eq!(cluster.connect(&leader).unwrap().run("BLPOP {q} 20").await, "*-1");
        assert_eq!(log_index().await, before + 1, "only the audit itself is logged");

        let mut pusher = cluster.connect(&leader).unwrap();
        pusher.send(&[&["RPUSH", "{q}", "1", "2", "3"][..], &["BLPOP", "{q}", "1"]]).await.unwrap();
        for (waiter, expected) in
            waiters.iter_mut().zip(["*[${q}, $1]", "$2", "*[${q}, *[$3]]", "*[${q}other, $2]"])
        {
            assert_eq!(waiter.receive().await.unwrap(), expected);
        }
        assert_eq!(pusher.receive().await.unwrap(), ":3");
        assert_eq!(pusher.receive().await.unwrap(), "*-1", "a newcomer does not jump the queue");
    });
}

#[test]
fn a_key_of_the_wrong_type_is_an_error_if_it_was_there_first_however_short_the_timeout() {
    simulate(4, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("a", 3)], 1).await;
        let leader = cluster.leader("a").await;
        let [mut pusher, mut hasty] = [(); 2].map(|()| cluster.connect(&leader).unwrap());
        world.set_faults(Faults { delay: std::time::Duration::from_millis(10), ..Faults::default() });
        for pause_ms in 0..8 {
            pusher.run("DEL {q}text").await;
            let mut patient = waiting(&cluster, &leader, "BLPOP {q}text 1").await;
            let mut served = waiting(&cluster, &leader, "BLPOP {q} {q}text 0").await;
            pusher.run("SET {q}text v").await;
            // While the pop is on its way through the log, a newcomer that shares a key with it is not looked at.
            pusher.run("RPUSH {q} x").await;
            sleep_ms(pause_ms).await;
            let reply = hasty.run("BLPOP {q}text 0.001").await;
            assert!(reply.error().is_some_and(|it| it.starts_with("WRONGTYPE")), "{reply:?}");
            assert_eq!(served.receive().await.unwrap(), "*[${q}, $x]");
            assert_eq!(patient.receive().await.unwrap(), "*-1");
        }
    });
}

#[test]
fn waiters_are_redirected_after_an_election_and_after_a_hand_off() {
    simulate(2, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("a", 3), ("b", 1)], 2).await;
        hand_off(&cluster, "a").await;
        let old = cluster.leader("a").await;
        let mut waiter = waiting(&cluster, &old, "BZPOPMIN q 0").await;
        world.separate(&old, "*");
        sleep_ms(3000).await;
        world.heal();
        let new = cluster.leader("a").await;
        assert_eq!(waiter.receive().await.unwrap(), &*format!("-MOVED 11958 {new}:6379"));

        let mut waiter = waiting(&cluster, &new, "XREAD BLOCK 0 STREAMS q $").await;
        hand_off(&cluster, "b").await;
        assert_eq!(waiter.receive().await.unwrap(), "-MOVED 11958 b1:6379");
    });
}

#[test]
fn a_pop_that_is_in_flight_when_its_leader_is_cut_off_loses_no_job() {
    for seed in 0..12 {
        simulate(seed, async |world| {
            let cluster = Cluster::with_store(&world, 1, &[("a", 3)], 1).await;
            world.set_faults(Faults { delay: std::time::Duration::from_millis(4), ..Faults::default() });
            let (mut redis, leader) = (cluster.redis(), cluster.leader("a").await);
            redis.run("RPUSH q 0 1 2 3 4 5 6 7 8 9").await;
            let mut consumer = cluster.connect(&leader).unwrap();
            consumer.send(&[["BLPOP", "q", "0"]; 10]).await.unwrap();
            sleep_ms(5 + 3 * seed).await;
            world.separate(&leader, "*");
            sleep_ms(4000).await;
            world.heal();

            let mut jobs = Vec::new();
            for _ in 0..10 {
                let reply = consumer.receive().await.unwrap();
                assert!(reply.error().is_none_or(|error| error.starts_with("MOVED")), "{reply:?}");
                jobs.extend(reply.items().last().cloned());
            }
            jobs.extend_from_slice(redis.run("LRANGE q 0 -1").await.items());
            assert!(jobs.len() == 10 && jobs.iter().collect::<BTreeSet<_>>().len() == 10, "{jobs:?}");
        });
    }
}

#[test]
fn every_type_moves_with_its_shard_and_is_the_same_on_every_replica() {
    simulate(3, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("a", 3), ("b", 3)], 2).await;
        hand_off(&cluster, "a").await;
        let mut redis = cluster.redis();
        let many = |each: fn(u32) -> String| (0..300).map(each).collect::<Vec<_>>().join(" ");
        for write in [
            format!("RPUSH l {}", many(|n| format!("e{n}"))),
            format!("SADD s {}", many(|n| format!("e{n}"))),
            format!("ZADD z {}", many(|n| format!("{n} e{n}"))),
            "SPOP s 100".to_owned(),
            "XADD x * f v".to_owned(),
            "RPUSH brief e".to_owned(),
            "PEXPIRE brief 500".to_owned(),
        ] {
            assert_eq!(redis.run(&write).await.error(), None);
        }
        redis.call_on(b"x", &["XGROUP", "CREATE", "x", "g", "0"]).await;
        redis.call_on(b"x", &["XREADGROUP", "GROUP", "g", "c", "STREAMS", "x", ">"]).await;
        let mut read_all = async || {
            let mut replies = Vec::new();
            for read in
                ["LRANGE l 0 -1", "SMEMBERS s", "ZRANGE z 0 -1 WITHSCORES", "XRANGE x - +", "XPENDING x g"]
            {
                replies.push(redis.run(read).await);
            }
            replies
        };
        let before = read_all().await;
        assert_eq!(before.iter().map(|reply| reply.items().len()).collect::<Vec<_>>(), [300, 200, 600, 1, 4]);
        cluster.assert_replicas_agree("a").await;
        hand_off(&cluster, "b").await;
        sleep_ms(1000).await;
        assert_eq!(read_all().await, before);
        assert_eq!(redis.run("EXISTS brief").await, ":0");
        cluster.assert_replicas_agree("b").await;
        cluster.until_no_leftovers(&["a", "b"]).await;
    });
}
