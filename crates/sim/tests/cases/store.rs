//! The store through hand-offs, elections and failures.

use std::time::Duration;

use futures::future::join;
use shardwright_client::{Group, Map, MapSettings, Step, shard_of_key};
use shardwright_placement::keys::slot_of_key;
use shardwright_proto::{model::Abandoned, v1};
use shardwright_sim::{Cluster, simulate};
use shardwright_testkit::eventually;

use crate::sleep_ms;

const SHARDS: u32 = 4;

fn kv(cluster: &Cluster) -> Map {
    cluster.client.map("kv")
}

fn key_in(shard: u32) -> String {
    (0..).map(|n| format!("k{n}")).find(|key| shard_of_key(key.as_bytes(), SHARDS) == shard).unwrap()
}

async fn move_key(cluster: &Cluster, key: &str, group: &str) {
    kv(cluster).move_shard(shard_of_key(key.as_bytes(), SHARDS), group).await.unwrap();
    kv(cluster).settled().await.unwrap();
}

async fn fill(cluster: &Cluster, count: u32) {
    let mut redis = cluster.redis();
    for n in 0..count {
        assert_eq!(redis.run(&format!("SET key{n} {n}")).await, "+OK");
    }
}

async fn assert_filled(cluster: &Cluster, count: u32) {
    let mut redis = cluster.redis();
    for n in 0..count {
        assert_eq!(redis.run(&format!("GET key{n}")).await, &*format!("${n}"));
    }
}

#[test]
fn once_gives_its_first_reply_after_the_shard_has_moved() {
    simulate(1, async |world| {
        let cluster = Cluster::with_store(&world, SHARDS, &[("a", 1), ("b", 1)], 2).await;
        let key = key_in(0);
        let mut redis = cluster.redis();
        cluster.connect("a1").unwrap().send(&[["ONCE", "c", "1", "APPEND", &key, "x"]]).await.unwrap();
        sleep_ms(100).await;
        move_key(&cluster, &key, "b").await;
        assert_eq!(redis.run(&format!("APPEND {key} y")).await, ":2");
        assert_eq!(redis.run(&format!("ONCE c 1 append {key} x")).await, ":1");
        assert!(
            redis
                .run(&format!("ONCE c 1 APPEND {key} z"))
                .await
                .error()
                .unwrap()
                .contains("different command")
        );
        assert!(redis.run(&format!("ONCE c 0 APPEND {key} x")).await.error().unwrap().contains("not run"));
        assert_eq!(redis.run(&format!("GET {key}")).await, "$xy");
    });
}

#[test]
fn a_group_that_has_left_can_be_stopped() {
    simulate(2, async |world| {
        let cluster = Cluster::with_store(&world, SHARDS, &[("a", 1), ("b", 1)], 2).await;
        fill(&cluster, 100).await;
        kv(&cluster).leave(["a"]).await.unwrap();
        kv(&cluster).settled().await.unwrap();
        cluster.crash("a1");
        assert_filled(&cluster, 100).await;
        assert_eq!(cluster.connect("b1").unwrap().run("DBSIZE").await, ":100");
    });
}

#[test]
fn two_full_rounds_leave_no_rows_behind_and_logs_stay_bounded() {
    simulate(3, async |world| {
        let cluster = Cluster::with_store(&world, SHARDS, &[("a", 1), ("b", 1), ("d", 1)], 3).await;
        fill(&cluster, 600).await;
        for group in ["a", "b", "d", "a", "b", "d"] {
            for shard in 0..SHARDS {
                move_key(&cluster, &key_in(shard), group).await;
            }
        }
        cluster.until_no_leftovers(&["a", "b", "d"]).await;
        assert_eq!(["a1", "b1", "d1"].map(|name| cluster.machine(name).inventory().served.len()), [0, 0, 4]);
        assert!(["a1", "b1", "d1"].iter().all(|name| cluster.machine(name).disk.log_len() < 300));
        assert_filled(&cluster, 600).await;
    });
}

#[test]
fn a_dead_donor_blocks_only_its_own_shards_until_it_is_abandoned() {
    simulate(4, async |world| {
        let cluster = Cluster::with_store(&world, SHARDS, &[("a", 1), ("b", 1), ("x", 1), ("y", 1)], 2).await;
        cluster.crash("a1");
        kv(&cluster).join([("x", Group::default()), ("y", Group::default())]).await.unwrap();
        sleep_ms(12_000).await;
        let status = kv(&cluster).status().await.unwrap();
        assert_eq!(status.holders.iter().flatten().map(|it| it.as_str()).collect::<String>(), "aaby");
        assert!(
            status.verdict.contains("no word from a") && status.handoffs[0].waits_on.as_deref() == Some("a")
        );
        for shard in [2, 3] {
            assert_eq!(cluster.redis().run(&format!("SET {} v", key_in(shard))).await, "+OK");
        }

        let abandon = |accept_data_loss| v1::AbandonRequest {
            map: "kv".into(),
            group: "a".into(),
            accept_data_loss,
            ..Default::default()
        };
        for accept in [false, true] {
            let abandoned: Abandoned = cluster.client.call(abandon(accept)).await.unwrap();
            assert_eq!((abandoned.done, abandoned.lost), (accept, vec![0, 1]));
        }
        assert_eq!(cluster.redis().run(&format!("GET {}", key_in(0))).await, "$-1");
        cluster.restart("a1").await;
        assert!(cluster.machine("a1").node().failed().await.to_string().contains("abandoned"));
    });
}

#[test]
fn a_replica_that_missed_hand_offs_catches_up_to_the_same_hash() {
    simulate(5, async |world| {
        let cluster = Cluster::with_store(&world, SHARDS, &[("a", 3), ("b", 1)], 2).await;
        cluster.crash("a3");
        fill(&cluster, 600).await;
        for (shard, group) in [(0, "b"), (3, "a"), (0, "a"), (1, "b")] {
            move_key(&cluster, &key_in(shard), group).await;
        }
        cluster.restart("a3").await;
        cluster.assert_replicas_agree("a").await;
        assert_eq!(cluster.machine("a3").inventory().served.into_keys().collect::<Vec<_>>(), [0, 3]);
    });
}

#[test]
fn a_leader_in_a_minority_neither_reads_nor_writes() {
    simulate(6, async |world| {
        let cluster = Cluster::with_store(&world, SHARDS, &[("a", 3)], 1).await;
        fill(&cluster, 1).await;
        let leader = cluster.leader("a").await;
        world.separate(&leader, "*");
        for _ in 0..2 {
            let ask = async |words| cluster.connect(&leader).unwrap().run(words).await;
            for reply in futures::future::join_all(["GET key0", "SET key0 new", "DBSIZE"].map(ask)).await {
                assert!(
                    reply
                        .error()
                        .is_some_and(|it| it.starts_with("CLUSTERDOWN") || it.starts_with("UNKNOWN")),
                    "{reply:?}"
                );
            }
        }
        world.heal();
        assert_filled(&cluster, 1).await;
    });
}

#[test]
fn nodes_that_are_cut_off_do_not_redirect_to_each_other() {
    simulate(7, async |world| {
        let cluster = Cluster::with_store(&world, SHARDS, &[("a", 3), ("b", 3)], 2).await;
        let key = key_in(0);
        let mut cut_off = Vec::new();
        // Each misses the move of the shard into its own group.
        for group in ["b", "a"] {
            sleep_ms(1000).await;
            let leader = cluster.leader(group).await;
            world.separate(&leader, "*");
            move_key(&cluster, &key, group).await;
            cut_off.push(leader);
        }
        for node in cut_off {
            let reply = cluster.connect(&node).unwrap().run(&format!("GET {key}")).await;
            assert_eq!(reply, "-CLUSTERDOWN The cluster is down");
        }
    });
}

#[test]
fn a_write_that_commits_after_its_leader_is_deposed_is_never_refused() {
    for (hears_its_successor, expected) in [(true, ":1"), (false, "-UNKNOWN")] {
        for seed in 0..2 {
            simulate(seed, async |world| {
                let cluster = Cluster::with_store(&world, SHARDS, &[("a", 3)], 1).await;
                let leader = cluster.leader("a").await;
                let process = cluster.machine(&leader).process;
                sleep_ms(1000).await;
                // The entry reaches the followers, and their acknowledgements do not come back.
                world.cut("*", &leader);
                let depose = async {
                    sleep_ms(20).await;
                    process.pause();
                    if hears_its_successor {
                        world.heal();
                    }
                    let successor = async || cluster.apparent_leader("a").filter(|it| *it != leader);
                    eventually("another node leads", successor).await;
                    process.resume();
                };
                let (reply, ()) = join(cluster.connect(&leader).unwrap().run("APPEND k x"), depose).await;
                assert!(format!("{reply:?}").starts_with(expected), "{reply:?}");
                world.heal();
                assert_eq!(cluster.redis().run("GET k").await, "$x");
            });
        }
    }
}

#[test]
fn an_expired_key_stays_expired_whatever_the_clocks_say() {
    simulate(8, async |world| {
        let cluster = Cluster::with_store(&world, SHARDS, &[("a", 3), ("b", 1)], 2).await;
        let key = key_in(0);
        let mut redis = cluster.redis();
        redis.run(&format!("SET {key} v PX 5000")).await;
        redis.run(&format!("SET {{{key}}}swept v PX 100")).await;
        cluster.restart(&cluster.leader("a").await).await;
        let leader = cluster.leader("a").await;
        sleep_ms(1000).await;
        assert_eq!(
            cluster.connect(&leader).unwrap().run("DBSIZE").await,
            ":1",
            "the other key was swept unread"
        );
        assert_eq!(redis.run(&format!("GET {key}")).await, "$v");

        // This group's clocks pass the deadline, and then step back.
        for step in [60_000, -120_000] {
            for name in cluster.names("a") {
                cluster.step_clock(&name, step);
                cluster.restart(&name).await;
            }
            assert_eq!(redis.run(&format!("GET {key}")).await, "$-1");
        }
        redis.run(&format!("SET {{{key}}}later v EX 10")).await;
        move_key(&cluster, &key, "b").await;
        assert_eq!(redis.run(&format!("GET {key}")).await, "$-1");
        assert_eq!(redis.run(&format!("TTL {{{key}}}later")).await, ":10", "the shard's clock came with it");
    });
}

#[test]
fn a_transaction_does_not_run_if_its_watched_key_was_touched() {
    let meddlings: [(&str, &[&str], &str); 6] = [
        ("SET k 1", &[], "*[+OK]"),
        ("SET k 1", &["SET k 2", "SET k 1"], "*-1"),
        ("SET k 1", &["DEL k", "SET k 1"], "*-1"),
        ("DEL k", &["SET k 1", "DEL k"], "*-1"),
        ("SET k 1 PX 50", &[], "*-1"),
        ("SET k 1", &["away and back"], "*-1"),
    ];
    simulate(9, async |world| {
        let cluster = Cluster::with_store(&world, SHARDS, &[("a", 1), ("b", 1)], 2).await;
        move_key(&cluster, "k", "a").await;
        let mut watcher = cluster.connect("a1").unwrap();
        let mut other = cluster.redis();
        for (setup, meddling, expected) in meddlings {
            other.run(setup).await;
            assert_eq!(watcher.run("WATCH k").await, "+OK");
            for step in meddling {
                if *step == "away and back" {
                    move_key(&cluster, "k", "b").await;
                    move_key(&cluster, "k", "a").await;
                } else {
                    other.run(step).await;
                }
            }
            sleep_ms(100).await;
            watcher.run("MULTI").await;
            watcher.run("SET k mine").await;
            assert_eq!(watcher.run("EXEC").await, expected, "{setup}, then {meddling:?}");
        }
    });
}

#[test]
fn odd_keys_and_large_values_move_intact() {
    simulate(10, async |world| {
        let cluster = Cluster::with_store(&world, SHARDS, &[("a", 1), ("b", 1)], 1).await;
        let in_slot = |slot| {
            (0..).map(|n: u32| n.to_string().into_bytes()).find(|key| slot_of_key(key) == slot).unwrap()
        };
        let keys = [in_slot(0), in_slot(16_383), Vec::new(), b"\0\xff\r\n".to_vec(), vec![0xff; 16 << 10]];
        let long: Vec<u8> = (0..3_000_000u32).map(|n| (n % 251) as u8).collect();
        let mut redis = cluster.redis();
        for key in &keys {
            assert_eq!(redis.call(&[&b"SET"[..], key, key]).await, "+OK");
        }
        redis.call(&[&b"SET"[..], b"long", &long]).await;
        let fields = (0..3000).flat_map(|n| [format!("field{n}").into_bytes(), long[n..n + 500].to_vec()]);
        let hset: Vec<_> = [b"HSET".to_vec(), b"hash".to_vec()].into_iter().chain(fields).collect();
        assert_eq!(redis.call(&hset).await, ":3000");

        kv(&cluster)
            .apply(shardwright_client::Batch::new().leave("a").join("b", Group::default()))
            .await
            .unwrap();
        kv(&cluster).settled().await.unwrap();
        cluster.crash("a1");
        let mut redis = cluster.redis();
        for key in &keys {
            assert_eq!(redis.call(&[&b"GET"[..], key]).await.bytes(), Some(&key[..]));
        }
        assert_eq!(redis.run("GET long").await.bytes(), Some(&long[..]));
        assert!(
            redis
                .run("HGETALL hash")
                .await
                .items()
                .iter()
                .map(|item| item.bytes().unwrap())
                .eq(hset[2..].iter().map(Vec::as_slice))
        );
    });
}

#[test]
fn a_store_serves_without_its_controller_and_refuses_a_wiped_one() {
    simulate(11, async |world| {
        let cluster = Cluster::with_store(&world, SHARDS, &[("a", 3), ("b", 1)], 2).await;
        fill(&cluster, 20).await;
        cluster.names("c").iter().for_each(|name| cluster.crash(name));
        cluster.restart("b1").await;
        cluster.crash(&cluster.leader("a").await);
        sleep_ms(5000).await;
        let moved =
            format!("-MOVED {} {}:6379", slot_of_key(key_in(0).as_bytes()), cluster.leader("a").await);
        assert_eq!(cluster.connect("b1").unwrap().run(&format!("GET {}", key_in(0))).await, &*moved);
        assert_filled(&cluster, 20).await;

        // A new group makes a new map of the same name on the new controller.
        cluster.found("c", 3).await;
        cluster.found("z", 1).await;
        sleep_ms(5000).await;
        assert_eq!(
            kv(&cluster).status().await.unwrap().groups.iter().map(|it| it.name.as_str()).collect::<Vec<_>>(),
            ["z"]
        );
        kv(&cluster).join([("z", Group::default()), ("a", Group::default())]).await.unwrap();
        sleep_ms(2000).await;
        cluster.crash("z1");
        assert_filled(&cluster, 20).await;
    });
}

#[test]
fn a_wiped_group_is_refused_under_a_name_that_holds_shards() {
    simulate(12, async |world| {
        let cluster = Cluster::with_store(&world, SHARDS, &[("a", 1)], 1).await;
        cluster.found("a", 1).await;
        assert!(cluster.machine("a1").node().failed().await.to_string().contains("was wiped"));
    });
}

#[test]
fn a_pipeline_keeps_its_order_across_a_hand_off_or_an_election() {
    for seed in 0..4 {
        simulate(seed, async |world| {
            let cluster = Cluster::with_store(&world, SHARDS, &[("a", 3), ("b", 1)], 2).await;
            let key = key_in(0);
            let leader = cluster.leader("a").await;
            let mut connection = cluster.connect(&leader).unwrap();
            // PING keeps the pipeline from being one entry.
            let round = [vec!["INCR", &key], vec!["GET", &key], vec!["PING"]];
            connection.send(&round.iter().cycle().take(600).collect::<Vec<_>>()).await.unwrap();
            sleep_ms(100).await;
            if seed % 2 == 0 {
                move_key(&cluster, &key, "b").await
            } else {
                cluster.machine(&leader).node().step_down().await
            }

            let mut count = 0;
            let mut turned_away = false;
            for place in 0..600 {
                let reply = connection.receive().await.unwrap();
                if place % 3 == 2 {
                    continue;
                }
                turned_away |= reply.error().is_some();
                count += u32::from(place % 3 == 0 && !turned_away);
                let expected = if turned_away {
                    "-MOVED".to_owned()
                } else {
                    format!("{}{count}", [':', '$'][place % 3])
                };
                assert_eq!(format!("{reply:?}").split(' ').next(), Some(&*expected), "reply {place}");
            }
            assert!(turned_away && count > 0, "the change did not fall inside the pipeline");
            assert_eq!(cluster.redis().run(&format!("GET {key}")).await, &*format!("${count}"));
        });
    }
}

#[test]
fn the_holder_serves_again_when_its_target_dies_after_preparing() {
    simulate(13, async |world| {
        let cluster = Cluster::with_store(&world, SHARDS, &[("a", 1), ("b", 1)], 1).await;
        fill(&cluster, 20).await;
        kv(&cluster).configure(MapSettings::new().max_handoffs(1)).await.unwrap();
        // The holder cannot hear its release until the target is dead.
        cluster.names("c").iter().for_each(|name| world.cut(name, "a1"));
        kv(&cluster).join([("b", Group::default())]).await.unwrap();
        let releasing =
            async || kv(&cluster).status().await.ok().filter(|it| it.handoffs[0].step == Some(Step::Release));
        let shard = eventually("the target has prepared", releasing).await.handoffs[0].shard;
        let epoch = cluster.machine("a1").inventory().served[&shard];
        cluster.crash("b1");
        world.heal();
        eventually("the hand-off is aborted", async || {
            cluster.machine("a1").inventory().served.get(&shard).copied().filter(|&now| now > epoch)
        })
        .await;
        tokio::time::timeout(Duration::from_secs(5), assert_filled(&cluster, 20)).await.unwrap();
    });
}

#[test]
fn a_copy_outlasts_a_second_in_which_its_leader_hears_no_quorum() {
    simulate(14, async |world| {
        let cluster = Cluster::with_store(&world, SHARDS, &[("a", 1), ("b", 3)], 1).await;
        fill(&cluster, 20).await;
        let leader = cluster.leader("b").await;
        let followers = || {
            cluster.names("b").into_iter().filter(|name| *name != leader).map(|name| cluster.machine(&name))
        };
        followers().for_each(|it| it.process.pause());
        sleep_ms(400).await;
        kv(&cluster).join([("b", Group::default())]).await.unwrap();
        for _ in 0..100 {
            let handoffs = kv(&cluster).status().await.unwrap().handoffs;
            assert_eq!((handoffs[0].step, &handoffs[0].error), (Some(Step::Prepare), &None));
            sleep_ms(5).await;
        }
        followers().for_each(|it| it.process.resume());
        kv(&cluster).settled().await.unwrap();
        assert_filled(&cluster, 20).await;
    });
}

#[test]
fn redis_py_is_never_told_clusterdown_because_it_would_send_its_whole_pipeline_again() {
    simulate(1, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("g", 3)], 1).await;
        ["g2", "g3"].iter().for_each(|name| cluster.crash(name));
        sleep_ms(3000).await;
        let mut connection = cluster.connect("g1").unwrap();
        assert!(connection.run("GET foo").await.error().unwrap().starts_with("CLUSTERDOWN"));
        connection.run("CLIENT SETINFO LIB-NAME redis-py").await;
        assert!(connection.run("GET foo").await.error().unwrap().starts_with("MOVED 12182 g1"));
        assert!(connection.run("DBSIZE").await.error().unwrap().starts_with("TRYAGAIN"));
    });
}
