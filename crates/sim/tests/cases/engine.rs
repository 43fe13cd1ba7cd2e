//! The store's executor, among other nodes.

use std::{cell::Cell, time::Duration};

use futures::future::{join_all, select_all};
use shardwright_host::Bug;
use shardwright_replica::{Level, MemberChange};
use shardwright_sim::{Cluster, Faults, Hardware, World, simulate};

use crate::{sleep_ms, waiting};

async fn standalone(world: &World, hardware: Hardware) -> Cluster {
    let cluster = Cluster::start_on(world, 1, Hardware { standalone: true, ..hardware }).await;
    cluster.add_store(1, &[("a", 3)], 1).await;
    cluster.redis().run("SET ready 1").await;
    cluster
}

#[test]
fn the_messages_of_scripts_arrive_in_the_order_of_their_commits_and_of_each_client() {
    const SCRIPT: &str = "return redis.call('publish', 'counted', redis.call('incr', 'n'))";
    for (seed, max_level) in [(1, Level::LATEST), (2, Level::TWO)] {
        simulate(seed, async |world| {
            let cluster = standalone(&world, Hardware { max_level, ..Hardware::default() }).await;
            let connect = |number: usize| cluster.connect(&format!("a{}", number % 3 + 1)).unwrap();
            sleep_ms(2000).await;
            world.set_faults(Faults { delay: Duration::from_millis(5), ..Faults::default() });
            let mut subscribers = [0, 1, 2].map(connect);
            for subscriber in &mut subscribers {
                subscriber.run("SUBSCRIBE counted").await;
            }
            let publish = async |number| {
                let mut client = connect(number);
                for _ in 0..10 {
                    client.call(&["EVAL", SCRIPT, "0"]).await.unwrap();
                }
            };
            join_all((0..6).map(publish)).await;
            for number in 0..9 {
                let [before, after] = [61, 63].map(|it| (it + 3 * number).to_string());
                let mut client = connect(number);
                client.run(&format!("SET n {before}")).await;
                let commands =
                    [["PUBLISH", "counted", &before], ["EVAL", SCRIPT, "0"], ["PUBLISH", "counted", &after]];
                for command in commands {
                    client.call(&command).await.unwrap();
                }
                sleep_ms(100).await;
            }
            for subscriber in &mut subscribers {
                for expected in 1..=87 {
                    assert_eq!(subscriber.receive().await.unwrap().items()[2], &*format!("${expected}"));
                }
            }
        });
    }
}

#[test]
fn slow_writes_to_one_key_all_get_their_turn_and_add_up() {
    for (seed, max_level) in [(3, Level::LATEST), (4, Level::TWO)] {
        simulate(seed, async |world| {
            let cluster =
                standalone(&world, Hardware { max_level, quick_work: 0, ..Hardware::default() }).await;
            let count = async |number: usize| {
                let mut client = cluster.connect(&format!("a{}", number % 3 + 1)).unwrap();
                for _ in 0..10 {
                    // The script names no key, so it finds out by a conflict.
                    client.call(&["EVAL", "return redis.call('incr', 'n')", "0"]).await.unwrap();
                    client.run("INCR n").await;
                    client.run(&format!("RPUSH own{number} x")).await;
                }
            };
            join_all((0..6).map(count)).await;
            for (command, reply) in [("GET n", "$120"), ("DBSIZE", ":8"), ("LLEN own5", ":10")] {
                assert_eq!(cluster.connect("a1").unwrap().run(command).await, reply, "{command}");
            }
            cluster.assert_replicas_agree("a").await;
        });
    }
}

#[test]
fn a_slow_script_delays_only_the_blocked_commands_of_its_own_keys() {
    simulate(7, async |world| {
        let cluster = standalone(&world, Hardware::default()).await;
        let leader = cluster.leader("a").await;
        let [mut slow, mut writer] = [(); 2].map(|()| cluster.connect(&leader).unwrap());
        let mut held = waiting(&cluster, &leader, "BLMOVE from claimed LEFT LEFT 0").await;
        let mut behind = waiting(&cluster, &leader, "BLPOP from 0").await;
        let mut other = waiting(&cluster, &leader, "BLPOP other 0").await;
        let script = "return redis.call('rpush', KEYS[1], 'script')";
        slow.call(&["SCRIPT", "LOAD", script]).await.unwrap();
        slow.send(&[["EVAL", script, "1", "claimed", &"x".repeat(16 << 20)]]).await.unwrap();
        sleep_ms(50).await;
        assert_eq!(writer.run("RPUSH from first second").await, ":2");
        assert_eq!(writer.run("RPUSH other x").await, ":1");
        assert_eq!(other.receive().await.unwrap(), "*[$other, $x]");
        assert_eq!(writer.run("EXISTS claimed").await, ":0", "the script has ended already");
        assert_eq!(slow.receive().await.unwrap(), ":1");
        assert_eq!(held.receive().await.unwrap(), "$first");
        assert_eq!(behind.receive().await.unwrap(), "*[$from, $second]");
    });
}

#[test]
fn through_a_follower_a_slow_script_holds_up_no_command_that_was_passed_on_with_it() {
    simulate(7, async |world| {
        let cluster = standalone(&world, Hardware::default()).await;
        let leader = cluster.leader("a").await;
        let follower = cluster.names("a").into_iter().find(|name| *name != leader).unwrap();
        let mut slow = cluster.connect(&leader).unwrap();
        let [mut held, mut other] = [(); 2].map(|()| cluster.connect(&follower).unwrap());
        let script = "return redis.call('incr', KEYS[1])";
        slow.call(&["SCRIPT", "LOAD", script]).await.unwrap();
        slow.send(&[["EVAL", script, "1", "claimed", &"x".repeat(16 << 20)]]).await.unwrap();
        sleep_ms(50).await;
        held.send(&[["INCR", "claimed"]]).await.unwrap();
        assert_eq!(other.run("INCR other").await, ":1");
        assert_eq!(other.run("EXISTS claimed").await, ":0", "the script has ended already");
        assert_eq!(held.receive().await.unwrap(), ":2");
        assert_eq!(other.run("GET claimed").await, "$2");
    });
}

#[test]
fn on_every_node_a_blocking_pop_refuses_a_new_string_and_a_transaction_publishes_in_order() {
    simulate(7, async |world| {
        let cluster = standalone(&world, Hardware::default()).await;
        let mut listener = waiting(&cluster, "a1", "SUBSCRIBE c").await;
        listener.receive().await.unwrap();
        for node in cluster.names("a") {
            let mut redis = cluster.connect(&node).unwrap();
            redis.run(&format!("SET {node} v")).await;
            let reply = redis.run(&format!("BLPOP {node} 1")).await;
            assert!(reply.error().is_some_and(|it| it.starts_with("WRONGTYPE")), "{node} gave {reply:?}");

            for command in
                ["MULTI", "PUBLISH c 1", "EVAL redis.call('publish','c',2) 0", "PUBLISH c 3", "PING"]
            {
                redis.run(command).await;
            }
            assert_eq!(redis.run("EXEC").await.items()[3], "+PONG");
            for message in ["$1", "$2", "$3"] {
                assert_eq!(listener.receive().await.unwrap().items()[2], message, "from {node}");
            }
        }
    });
}

#[test]
fn a_slow_job_is_answered_while_other_writes_never_pause() {
    simulate(7, async |world| {
        let cluster = standalone(&world, Hardware { max_level: Level::TWO, ..Hardware::default() }).await;
        let leader = cluster.leader("a").await;
        let write = async |client| {
            let mut redis = cluster.connect(&leader).unwrap();
            sleep_ms(client).await;
            for _ in 0..300 {
                redis.run("INCR n").await;
            }
        };
        let mut reader = cluster.connect(&leader).unwrap();
        let slow = async {
            sleep_ms(50).await;
            reader.call(&["EVAL_RO", "for i = 1, 1e6 do end return 1", "0"]).await.unwrap()
        };
        tokio::select! {
            biased;
            _ = select_all((0..8).map(|client| Box::pin(write(client)))) => panic!("the script still waits"),
            reply = slow => assert_eq!(reply, ":1"),
        }
    });
}

#[test]
fn a_slow_script_runs_again_if_a_key_that_it_read_has_changed() {
    for (bug, count) in [(None, ":2"), (Some(Bug::IgnoreScriptConflict), ":1")] {
        simulate(6, async |world| {
            let cluster = standalone(&world, Hardware::default()).await;
            let leader = cluster.leader("a").await;
            // It names no key, so it claims none.
            let (mut slow, script) = (cluster.connect(&leader).unwrap(), "return redis.call('incr', 'n')");
            slow.call(&["SCRIPT", "LOAD", script]).await.unwrap();
            sleep_ms(2000).await;
            Bug::plant(bug);
            slow.send(&[["EVAL", script, "0", &"x".repeat(16 << 20)]]).await.unwrap();
            sleep_ms(20).await;
            assert_eq!(cluster.connect(&leader).unwrap().run("INCR n").await, ":1");
            assert_eq!(slow.receive().await.unwrap(), count);
            Bug::plant(None);
        });
    }
}

#[test]
fn a_leader_that_loses_the_lead_and_wins_it_back_logs_nothing_from_before() {
    for (bug, count) in [(None, ":2"), (Some(Bug::IgnoreBase), ":1")] {
        simulate(6, async |world| {
            let cluster = standalone(&world, Hardware::default()).await;
            let first = cluster.leader("a").await;
            let second = cluster.names("a").into_iter().find(|name| *name != first).unwrap();
            let pass_lead = async |from: &str, to: &str| {
                let change = MemberChange::TransferLeader(cluster.machine(to).node().status().id);
                cluster.machine(from).node().change_members(change).await.unwrap();
            };
            let (mut slow, script) = (cluster.connect(&first).unwrap(), "return redis.call('incr', 'n')");
            slow.call(&["SCRIPT", "LOAD", script]).await.unwrap();
            sleep_ms(2000).await;
            Bug::plant(bug);
            slow.send(&[["EVAL", script, "0", &"x".repeat(16 << 20)]]).await.unwrap();
            sleep_ms(20).await;
            pass_lead(&first, &second).await;
            assert_eq!(cluster.connect(&second).unwrap().run("INCR n").await, ":1");
            pass_lead(&second, &first).await;
            assert_eq!(slow.receive().await.unwrap(), count);
            Bug::plant(None);
        });
    }
}

#[test]
fn a_new_leader_runs_nothing_before_it_has_applied_what_the_last_one_committed() {
    let count = |seed, bug| {
        let count = Cell::new(0);
        simulate(seed, async |world| {
            let cluster = standalone(&world, Hardware::default()).await;
            sleep_ms(2000).await;
            let leader = cluster.leader("a").await;
            let slow = cluster.names("a").into_iter().find(|name| *name != leader).unwrap();
            // The others store the entry, and never hear from this leader that it is committed.
            assert_eq!(cluster.connect(&leader).unwrap().run("INCR n").await, ":1");
            cluster.crash(&leader);
            // If this one wins, it hears from a quorum long before it can commit.
            cluster.machine(&slow).disk.set_latency(Duration::from_millis(80));
            Bug::plant(bug);
            count.set(cluster.connect(&slow).unwrap().run("INCR n").await.integer().unwrap());
            Bug::plant(None);
        });
        count.get()
    };
    let seed =
        (0..20).find(|&seed| count(seed, Some(Bug::StartFromOldRows)) == 1).expect("a seed shows the bug");
    assert_eq!(count(seed, None), 2);
}

#[test]
fn blocked_commands_on_many_keys_outlive_every_change_of_leader() {
    simulate(9, async |world| {
        let cluster = standalone(&world, Hardware::default()).await;
        let pop = async |client: usize| {
            let mut redis = cluster.connect(&format!("a{}", client % 3 + 1)).unwrap();
            let keys: Vec<_> = (0..5).map(|key| format!("q{}", (client + key) % 7)).collect();
            assert_eq!(redis.run(&format!("BLPOP {} 0", keys.join(" "))).await.items().len(), 2);
        };
        let push = async {
            let mut redis = cluster.redis();
            for round in 0..30 {
                redis.run(&format!("RPUSH q{} a b c", round % 7)).await;
                let (leader, next) = (cluster.machine(&cluster.leader("a").await), round % 3 + 1);
                leader.node().change_members(MemberChange::TransferLeader(next)).await.ok();
            }
        };
        futures::future::join(join_all((0..60).map(pop)), push).await;
        assert!(cluster.names("a").iter().all(|name| cluster.machine(name).node().check_health().is_ok()));
    });
}

#[test]
fn a_node_that_has_lost_a_task_is_not_ready() {
    simulate(5, async |world| {
        let cluster = Cluster::start(&world, 1).await;
        let machine = cluster.machine(&cluster.leader("c").await);
        assert_eq!(machine.node().check_health(), Ok(()));
        // It unwinds as a panic does, without the hook that fails a run.
        machine
            .host
            .as_ref()
            .unwrap()
            .task(async { std::panic::resume_unwind(Box::new(())) })
            .await
            .unwrap_err();
        assert!(machine.node().check_ready().is_err());
    });
}

#[test]
fn a_deposed_leader_answers_no_read_from_its_own_rows() {
    let is_stale = |seed, bug| {
        Bug::plant(bug);
        let is_stale = Cell::new(false);
        simulate(seed, async |world| {
            let cluster = standalone(&world, Hardware::default()).await;
            let old = cluster.leader("a").await;
            let mut reader = cluster.connect(&old).unwrap();
            let mut writer = cluster.connect(if old == "a1" { "a2" } else { "a1" }).unwrap();
            assert_eq!(reader.run("SET k old").await, "+OK");
            cluster.machine(&old).process.pause();
            world.separate(&old, "*");
            assert_eq!(writer.run("SET k new").await, "+OK");
            reader.send(&[["GET", "k"]]).await.unwrap();
            cluster.machine(&old).process.resume();
            is_stale.set(reader.receive().await.unwrap() == "$old");
        });
        is_stale.get()
    };
    let seed =
        (0..20).find(|&seed| is_stale(seed, Some(Bug::ReadWithoutQuorum))).expect("a seed shows the bug");
    assert!(!is_stale(seed, None));
}
