//! Publish and subscribe, between nodes.

use std::time::Duration;

use shardwright_sim::{Cluster, Faults, simulate};
use tokio::time::timeout;

use crate::{hand_off, sleep_ms, waiting};

#[test]
fn messages_reach_every_node_in_order_and_at_most_once() {
    for (seed, faults) in [
        (1, Faults::default()),
        (2, Faults { loss: 0.1, duplication: 0.2, delay: Duration::from_millis(10) }),
    ] {
        simulate(seed, async |world| {
            // Group b is a spare, with no shard.
            let cluster = Cluster::with_store(&world, 1, &[("a", 3), ("b", 1)], 1).await;
            sleep_ms(2000).await;
            let mut subscribers = Vec::new();
            for (node, command) in [
                ("a1", "SUBSCRIBE news"),
                ("a2", "PSUBSCRIBE n*"),
                ("a3", "SUBSCRIBE news"),
                ("b1", "SUBSCRIBE news"),
            ] {
                subscribers.push(waiting(&cluster, node, command).await);
            }
            world.set_faults(faults);
            let mut publisher = cluster.connect("a1").unwrap();
            for number in 0..100 {
                assert_eq!(publisher.run(&format!("PUBLISH news {number:03}")).await, ":1");
                sleep_ms(10).await;
            }
            world.set_faults(Faults::default());
            sleep_ms(if faults.loss > 0.0 { 7000 } else { 100 }).await;
            for mut subscriber in subscribers {
                subscriber.receive().await.unwrap();
                let mut seen = Vec::new();
                while let Ok(message) = timeout(Duration::from_millis(1), subscriber.receive()).await {
                    seen.extend(message.unwrap().items().last().cloned());
                }
                assert!(
                    seen.is_sorted_by(|a, b| a < b) && seen.len() >= if faults.loss > 0.0 { 50 } else { 100 },
                    "{seen:?}"
                );
            }
        });
    }
}

#[test]
fn a_shard_channel_follows_its_slot() {
    simulate(3, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("a", 3), ("b", 1)], 2).await;
        hand_off(&cluster, "a").await;
        sleep_ms(1000).await;
        assert!(
            cluster.connect("b1").unwrap().run("SSUBSCRIBE q").await.error().unwrap().starts_with("MOVED")
        );
        let mut subscriber = waiting(&cluster, "a2", "SSUBSCRIBE q").await;
        assert_eq!(subscriber.receive().await.unwrap(), "*[$ssubscribe, $q, :1]");
        cluster.connect("a1").unwrap().run("SPUBLISH q hello").await;
        assert_eq!(subscriber.receive().await.unwrap(), "*[$smessage, $q, $hello]");
        hand_off(&cluster, "b").await;
        assert_eq!(subscriber.receive().await.unwrap(), "*[$sunsubscribe, $q, :0]");
        assert_eq!(subscriber.run("SSUBSCRIBE q").await, "-MOVED 11958 b1:6379");
    });
}

#[test]
fn a_subscriber_that_does_not_read_is_disconnected_and_holds_up_nobody() {
    simulate(4, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("a", 1)], 1).await;
        let _idle = waiting(&cluster, "a1", "SUBSCRIBE news").await;
        let (mut publisher, megabyte) = (cluster.connect("a1").unwrap(), "m".repeat(1 << 20));
        let mut receivers = Vec::new();
        for _ in 0..40 {
            receivers.push(publisher.call(&["PUBLISH", "news", &megabyte]).await.unwrap().integer().unwrap());
        }
        assert!((31..=33).contains(&receivers.iter().sum::<i64>()) && receivers[39] == 0, "{receivers:?}");
    });
}
