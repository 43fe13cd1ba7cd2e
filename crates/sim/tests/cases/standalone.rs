//! A standalone store, as seen through a node that survives.

use std::{cell::Cell, time::Duration};

use futures::{future::join_all, join};
use shardwright_client::{Batch, Group};
use shardwright_sim::{Cluster, Faults, Hardware, World, simulate};
use shardwright_testkit::{Value, eventually, history::QueueHistory};

use crate::{sleep_ms, waiting};

async fn standalone(world: &World) -> Cluster {
    let cluster =
        Cluster::start_on(world, 1, Hardware { standalone: true, log_bytes: 4 << 10, ..Hardware::default() })
            .await;
    cluster.found("a", 3).await;
    let has_joined =
        async || cluster.client.map("kv").status().await.ok().filter(|it| it.settled && it.map.version == 1);
    eventually("the group has joined its own map", has_joined).await;
    cluster
}

/// Takes the leader away in some way, and brings it back. Node a1 is never restarted.
pub async fn depose_leader(world: &World, cluster: &Cluster) {
    let leader = cluster.leader("a").await;
    match world.pick(0..3) {
        0 if leader != "a1" => {
            cluster.crash(&leader);
            sleep_ms(world.pick(100..2000)).await;
            cluster.restart(&leader).await;
        }
        1 => {
            cluster.machine(&leader).process.pause();
            sleep_ms(world.pick(500..3000)).await;
            cluster.machine(&leader).process.resume();
        }
        _ => {
            world.separate(&leader, "*");
            sleep_ms(world.pick(500..3000)).await;
            world.heal();
        }
    }
    sleep_ms(world.pick(100..600)).await;
}

#[test]
fn each_write_is_applied_once_and_no_error_is_seen_across_ten_changes_of_leader() {
    for seed in 0..2 {
        simulate(seed, async |world| {
            let cluster = standalone(&world).await;
            world.set_faults(Faults {
                loss: 0.01 * (seed % 2) as f64,
                duplication: 0.02,
                delay: Duration::from_millis(3),
            });
            let (is_over, queues) = (Cell::new(false), QueueHistory::new("queue-"));
            let counters = join_all((0..3).map(async |client| {
                let (mut connection, key, mut count) =
                    (cluster.connect("a1").unwrap(), format!("n{client}"), 0);
                let script = ["EVAL", "return redis.call('incr', KEYS[1])", "1", &key];
                while !is_over.get() {
                    connection
                        .send(&[&["INCR", &key][..], &["GET", &key], &["INCR", &key], &script])
                        .await
                        .unwrap();
                    for expected in [
                        format!(":{}", count + 1),
                        format!("${}", count + 1),
                        format!(":{}", count + 2),
                        format!(":{}", count + 3),
                    ] {
                        assert_eq!(connection.receive().await.unwrap(), &*expected);
                    }
                    count += 3;
                    sleep_ms(world.pick(0..40)).await;
                }
                assert!(count > 30 && connection.run(&format!("GET {key}")).await == &*format!("${count}"));
            }));
            let faults = async {
                for _ in 0..10 {
                    depose_leader(&world, &cluster).await;
                }
                is_over.set(true);
                queues.stop();
            };
            join!(counters, faults, queues.run(|| cluster.redis(), seed, Duration::from_millis(200)));
            queues.check(&mut cluster.redis()).await;
            cluster.assert_replicas_agree("a").await;
        });
    }
}

#[test]
fn a_deposed_leader_finds_out_whether_its_last_write_was_applied_though_its_log_is_replaced() {
    for (has_left, sync_millis) in [(false, 1), (true, 1), (false, 4000)] {
        simulate(3, async |world| {
            let cluster = standalone(&world).await;
            let leader = cluster.leader("a").await;
            let mut followers = cluster.names("a");
            followers.retain(|name| *name != leader);
            let mut client = cluster.connect(&leader).unwrap();
            assert_eq!(client.run("SET n 0").await, "+OK");
            sleep_ms(2000).await;
            let delay_syncs = |millis| {
                for name in cluster.names("a") {
                    cluster.machine(&name).disk.set_latency(Duration::from_millis(millis));
                }
            };
            delay_syncs(50);
            if !has_left {
                world.separate(&leader, "*");
            }
            client.send(&[["INCR", "n"], ["INCR", "n"]]).await.unwrap();
            sleep_ms(20).await;
            world.separate(&leader, "*");
            delay_syncs(1);
            let mut other = cluster.connect(&followers[0]).unwrap();
            for _ in 0..200 {
                other.call(&["SET", "filler", &"x".repeat(100)]).await.unwrap();
            }
            assert_eq!(other.run("INCRBY n 10").await, if has_left { ":12" } else { ":10" });
            sleep_ms(3000).await;
            delay_syncs(sync_millis);
            world.heal();
            for expected in if has_left { [":1", ":2"] } else { [":11", ":12"] } {
                assert_eq!(client.receive().await.unwrap(), expected);
            }
            delay_syncs(1);
            assert_eq!(client.run("GET n").await, "$12");
            cluster.assert_replicas_agree("a").await;
        });
    }
}

#[test]
fn blocked_commands_and_subscriptions_carry_on_through_elections_and_a_move_to_other_hosts() {
    simulate(5, async |world| {
        let cluster = standalone(&world).await;
        let mut subscriber = waiting(&cluster, "a1", "SUBSCRIBE news").await;
        subscriber.receive().await.unwrap();
        for writer in ["a2", "b1"] {
            let mut consumer = waiting(&cluster, "a1", "BLPOP jobs 0").await;
            if writer == "a2" {
                depose_leader(&world, &cluster).await;
            } else {
                cluster.found("b", 1).await;
                cluster
                    .client
                    .map("kv")
                    .apply(Batch::new().join("b", Group::default()).leave("a"))
                    .await
                    .unwrap();
                cluster.client.map("kv").settled().await.unwrap();
            }
            let script = "redis.call('rpush', 'jobs', 'job') redis.call('publish', 'news', 'hello') return redis.call('incr', 'runs')";
            assert!(
                cluster
                    .connect(writer)
                    .unwrap()
                    .call(&["EVAL", script, "0"])
                    .await
                    .unwrap()
                    .integer()
                    .is_some()
            );
            assert_eq!(consumer.receive().await.unwrap(), "*[$jobs, $job]");
            assert_eq!(subscriber.receive().await.unwrap(), "*[$message, $news, $hello]");
        }
        let [mut old, mut new] = ["a1", "b1"].map(|name| cluster.connect(name).unwrap());
        assert_eq!(old.run("GET runs").await, "$2");

        // What an old node is told about scripts and settings must reach the new group.
        let loaded = old.call(&["SCRIPT", "LOAD", "return 7"]).await.unwrap();
        assert_eq!(old.call(&[&b"EVALSHA"[..], loaded.bytes().unwrap(), b"0"]).await.unwrap(), ":7");
        let library = "#!lua name=l\nredis.register_function('f', function() return 8 end)";
        assert_eq!(old.call(&["FUNCTION", "LOAD", library]).await.unwrap(), "$l");
        assert_eq!(new.run("FCALL f 0").await, ":8");
        assert_eq!(old.run("CONFIG SET import-mode yes").await, "+OK");
        assert_eq!(new.run("CONFIG GET import-mode").await, "*[$import-mode, $yes]");

        // A command that is blocked there is served, however often others come and go.
        let mut consumer = waiting(&cluster, "a1", "BLPOP jobs 0").await;
        assert_eq!(new.run("RPUSH jobs last").await, ":1");
        for _ in 0..20 {
            assert_eq!(old.run("BLPOP other 0.05").await, "*-1");
        }
        assert_eq!(new.run("LLEN jobs").await, ":0");
        assert_eq!(consumer.receive().await.unwrap(), "*[$jobs, $last]");
    });
}

#[test]
fn a_follower_that_lags_answers_for_functions_as_its_leader_would() {
    simulate(6, async |world| {
        let cluster = standalone(&world).await;
        let leader = cluster.leader("a").await;
        let follower = if leader == "a1" { "a2" } else { "a1" };
        let [mut first, mut second] = [&*leader, follower].map(|name| cluster.connect(name).unwrap());
        world.separate(follower, &leader);
        let library = "#!lua name=l\nredis.register_function('f', function() return 8 end)";
        assert_eq!(first.call(&["FUNCTION", "LOAD", library]).await.unwrap(), "$l");
        world.heal();
        assert_eq!(second.run("FUNCTION DELETE l").await, "+OK");
    });
}

#[test]
fn a_blocked_move_logs_nothing_though_its_destination_has_elements() {
    simulate(6, async |world| {
        let cluster = standalone(&world).await;
        let leader = cluster.leader("a").await;
        let mut connection = cluster.connect(&leader).unwrap();
        assert_eq!(connection.run("RPUSH processing job").await, ":1");
        for poll in ["BLMOVE jobs processing LEFT RIGHT 0.01", "BRPOPLPUSH jobs processing 0.01"] {
            let entries = cluster.machine(&leader).disk.log_len();
            assert_eq!(connection.run(poll).await, "*-1");
            assert_eq!(cluster.machine(&leader).disk.log_len(), entries, "{poll}");
        }
    });
}

#[test]
fn a_write_that_finds_no_leader_for_long_is_refused_or_called_unknown() {
    simulate(6, async |world| {
        let cluster = standalone(&world).await;
        let leader = cluster.leader("a").await;
        let mut connection = cluster.connect(&leader).unwrap();
        world.separate(&leader, "*");
        assert!(connection.run("INCR n").await.error().unwrap().starts_with("UNKNOWN"));
        assert!(connection.run("INCR m").await.error().unwrap().starts_with("CLUSTERDOWN"));
        world.heal();
        assert_eq!(connection.run("GET m").await, "$-1");
    });
}

#[test]
fn whatever_a_client_asks_about_other_clients_it_sees_one_server() {
    simulate(5, async |world| {
        let cluster = standalone(&world).await;
        sleep_ms(2000).await;
        world.set_faults(Faults { loss: 0.0, duplication: 0.1, delay: Duration::from_millis(5) });
        let mut asker = cluster.connect("a1").unwrap();
        let mut subscribers = ["a1", "a2", "a3"].map(|name| cluster.connect(name).unwrap());
        for (count, subscriber) in (1..).zip(&mut subscribers) {
            subscriber.run("SUBSCRIBE news").await;
            assert_eq!(asker.run("PUBSUB NUMSUB news").await.items()[1].integer(), Some(count));
        }
        subscribers[2].run("PSUBSCRIBE n*").await;
        subscribers[1].run("SUBSCRIBE other").await;
        assert_eq!(asker.run("PUBSUB CHANNELS").await, "*[$news, $other]");
        assert_eq!(asker.run("PUBSUB NUMPAT").await, ":1");
        assert_eq!(asker.run("PUBLISH news hello").await, ":4");
        assert_eq!(
            asker.call(&["EVAL", "return redis.call('publish', 'news', 1)", "0"]).await.unwrap(),
            ":4"
        );

        let mut blocked = cluster.connect("a2").unwrap();
        let id = blocked.run("CLIENT ID").await.integer().unwrap();
        blocked.send(&[["BLPOP", "nothing", "0"]]).await.unwrap();
        sleep_ms(100).await;
        let text = |reply: Value| String::from_utf8(reply.bytes().unwrap().into()).unwrap();
        assert_eq!(text(asker.run("CLIENT LIST").await).lines().count(), 5);
        assert!(
            text(asker.run("INFO clients").await)
                .contains("connected_clients:5\r\nblocked_clients:1\r\npubsub_clients:3")
        );
        assert_eq!(asker.run(&format!("CLIENT UNBLOCK {id}")).await, ":1");
        assert_eq!(blocked.receive().await.unwrap(), "*-1");
        assert_eq!(asker.run(&format!("CLIENT KILL ID {id}")).await, ":1");
        assert!(blocked.receive().await.is_err());

        let mut counts = async |expected: &str| {
            eventually(expected, async || {
                (asker.run("PUBSUB NUMSUB news").await.items()[1] == expected).then_some(())
            })
            .await
        };
        world.separate("a3", "*");
        counts(":2").await;
        world.heal();
        counts(":3").await;
        cluster.crash("a2");
        counts(":2").await;
    });
}

#[test]
fn no_function_is_lost_that_is_loaded_during_a_move_whenever_the_old_group_goes_out_of_reach() {
    for millis in (0..900).step_by(60) {
        simulate(millis, async |world| {
            let cluster = standalone(&world).await;
            cluster.found("b", 1).await;
            let (map, is_over, mut loaded) = (cluster.client.map("kv"), Cell::new(false), Vec::new());
            let loading = async {
                let mut redis = cluster.connect("a1").unwrap();
                for name in (0..).map(|number| format!("f{number}")).take_while(|_| !is_over.get()) {
                    let library = format!(
                        "#!lua name={name}\nredis.register_function('{name}', function() return 1 end)"
                    );
                    let reply = redis.call(&["FUNCTION", "LOAD", &library]).await.unwrap();
                    loaded.extend(reply.error().is_none().then_some(name));
                    sleep_ms(20).await;
                }
            };
            let moving = async {
                // Each step of the hand-off then takes long enough to be hit.
                cluster.machine("c1").disk.set_latency(Duration::from_millis(100));
                map.apply(Batch::new().join("b", Group::default()).leave("a")).await.unwrap();
                sleep_ms(millis).await;
                cluster.names("a").iter().for_each(|name| world.separate(name, "b1"));
                is_over.set(true);
                sleep_ms(5000).await;
                world.heal();
                map.settled().await.unwrap();
            };
            join!(loading, moving);
            let mut redis = cluster.connect("b1").unwrap();
            assert!(!loaded.is_empty());
            for name in loaded {
                assert_eq!(redis.run(&format!("FCALL {name} 1 k")).await, ":1", "{name}, after {millis} ms");
            }
        });
    }
}
