//! Shards go to groups that can serve them, and the controller's view says so when they do not.

use std::{collections::BTreeMap, time::Duration};

use shardwright_client::{Balance, Batch, Contact, MapSettings, Mode, Status, Step};
use shardwright_host::Bug;
use shardwright_proto::v1;
use shardwright_sim::{Cluster, Workers, World, simulate};
use shardwright_testkit::eventually;
use tokio::time::timeout;

use crate::sleep_ms;

const SECOND: Duration = Duration::from_secs(1);

async fn leased(world: &World, shards: u32, settings: MapSettings) -> (Cluster, Workers) {
    let cluster = Cluster::start(world, 3).await;
    let workers = Workers::new(&cluster, shards, Mode::Leased, settings).await;
    (cluster, workers)
}

async fn until(workers: &Workers, what: &str, holds: impl Fn(&Status) -> bool) -> Status {
    eventually(what, async || workers.map.status().await.ok().filter(&holds)).await
}

/// How many shards each group serves.
fn served(workers: &Workers) -> BTreeMap<String, u32> {
    let mut counts = BTreeMap::new();
    workers.admitting().into_iter().flatten().for_each(|(group, _)| *counts.entry(group).or_default() += 1);
    counts
}

async fn serves_within(limit: Duration, workers: &Workers, group: &str, shards: u32) -> bool {
    let serves = async || (served(workers).get(group) == Some(&shards)).then_some(());
    timeout(limit, eventually("it serves", serves)).await.is_ok()
}

/// `scenario` must give true, and false with `bug` planted.
fn catches(bug: Bug, scenario: impl AsyncFn(&World) -> bool) {
    for planted in [None, Some(bug)] {
        Bug::plant(planted);
        simulate(1, async |world| assert_eq!(scenario(&world).await, planted.is_none(), "{planted:?}"));
    }
}

#[test]
fn a_dead_workers_shards_go_to_one_that_runs_and_a_restarting_one_keeps_only_its_own() {
    catches(Bug::TrustStoppedGroup, async |world| {
        let (_, workers) = leased(world, 12, MapSettings::new()).await;
        let (a, b, _c) = (workers.start("a").await, workers.start("b").await, workers.start("c").await);
        workers.settled(&["a", "b", "c"]).await;
        a.1.restart().await.unwrap();
        b.0.kill();
        let is_live = serves_within(Workers::LEASE + SECOND, &workers, "c", 8).await;
        workers.start("a").await;
        assert!(serves_within(2 * SECOND, &workers, "a", 6).await);
        is_live
    });
}

#[test]
fn a_drain_completes_although_its_group_can_acquire_nothing() {
    catches(Bug::IgnoreDrain, async |world| {
        let (_, workers) = leased(world, 4, MapSettings::new()).await;
        *workers.service.fail.lock() = Some(("a".to_owned(), Step::Acquire));
        workers.start("a").await;
        until(&workers, "all fail", |it| it.failing.len() == 4).await;
        workers.start("b").await;
        until(&workers, "b has joined", |it| it.groups.len() == 2).await;
        workers.map.apply(Batch::new().update("a", None, Some(0))).await.unwrap();
        serves_within(30 * SECOND, &workers, "b", 4).await
    });
}

#[test]
fn a_drain_completes_although_its_group_cannot_release_or_a_target_cannot_prepare() {
    for (broken, step) in [("a", Step::Release), ("b", Step::Prepare)] {
        simulate(2, async |world| {
            let (_, workers) = leased(&world, 6, MapSettings::new()).await;
            for group in ["a", "b", "c"] {
                workers.start(group).await;
            }
            workers.settled(&["a", "b", "c"]).await;
            *workers.service.fail.lock() = Some((broken.to_owned(), step));
            workers.map.apply(Batch::new().update("a", None, Some(0))).await.unwrap();
            assert!(serves_within(20 * SECOND, &workers, "c", if broken == "a" { 3 } else { 4 }).await);
        });
    }
}

#[test]
fn a_map_is_not_healthy_once_a_shard_has_been_unserved_for_two_release_timeouts() {
    catches(Bug::MissStuckShard, async |world| {
        let (_, workers) = leased(world, 1, MapSettings::new().release_timeout(5 * SECOND)).await;
        *workers.service.stall.lock() = Some(("a".to_owned(), Step::Prepare));
        workers.start("a").await;
        sleep_ms(10_000).await;
        !workers.map.status().await.unwrap().healthy
    });
}

#[test]
fn a_worker_on_which_every_shard_failed_gets_one_on_trial_until_it_serves_it() {
    simulate(3, async |world| {
        let (_, workers) = leased(&world, 12, MapSettings::new().min_groups(2)).await;
        *workers.service.fail.lock() = Some(("a".to_owned(), Step::Acquire));
        workers.start("a").await;
        workers.start("b").await;
        until(&workers, "a is on probation", |it| it.groups[0].on_probation).await;
        workers.start("c").await;
        let mut targets = Vec::new();
        for _ in 0..120 {
            sleep_ms(500).await;
            targets.push(workers.map.status().await.unwrap().groups[0].target);
        }
        targets.dedup();
        assert!(targets.starts_with(&[0, 1, 0, 1]) && targets.iter().all(|&it| it <= 1), "{targets:?}");
        *workers.service.fail.lock() = None;
        assert!(serves_within(60 * SECOND, &workers, "a", 4).await);
    });
}

#[test]
fn groups_that_die_within_a_second_do_not_leave_their_shards_to_too_few() {
    simulate(4, async |world| {
        let (_, workers) = leased(&world, 20, MapSettings::new().min_groups(3)).await;
        let mut all = Vec::new();
        for group in ["a", "b", "c", "d", "e"] {
            all.push(workers.start(group).await);
        }
        workers.settled(&["a", "b", "c", "d", "e"]).await;
        for (process, _) in &all[1..] {
            process.kill();
            sleep_ms(330).await;
        }
        sleep_ms(10_000).await;
        assert_eq!(served(&workers), [("a".to_owned(), 4)].into());
    });
}

#[test]
fn after_a_long_outage_a_holder_serves_again_what_another_was_preparing() {
    for seed in 0..4 {
        simulate(seed, async |world| {
            let cluster = Cluster::start(&world, 1).await;
            let workers =
                Workers::new(&cluster, 4, Mode::Leased, MapSettings::new().release_timeout(SECOND)).await;
            workers.start("a").await;
            workers.settled(&["a"]).await;
            *workers.service.stall.lock() = Some(("b".to_owned(), Step::Prepare));
            workers.start("b").await;
            let notice = until(&workers, "the prepare is slow", |it| !it.problems.is_empty()).await;
            assert!(
                notice.healthy && notice.problems[0].command == "shardwright move 2 a --map jobs",
                "{notice:?}"
            );
            cluster.crash("c1");
            sleep_ms(5000).await;
            cluster.restart("c1").await;
            assert!(serves_within(3 * SECOND, &workers, "a", 4).await);
            *workers.service.stall.lock() = None;
            workers.settled(&["a", "b"]).await;
        });
    }
}

#[test]
fn no_permit_rests_on_a_standby_that_is_overdue_or_unheard_and_its_takeover_is_on_record() {
    simulate(5, async |world| {
        let (cluster, workers) = leased(&world, 1, MapSettings::new().standbys(1)).await;
        let workers = workers.following(SECOND / 10);
        let (primary, standby) = (workers.start("x").await, workers.start("y").await);
        workers.settled(&["x", "y"]).await;
        let refused = async |contact| {
            let status = until(&workers, "it shows", |it| it.groups[1].contact == contact).await;
            let permit = workers.map.permit("x", SECOND).await.unwrap();
            assert!(
                !status.healthy && !permit.granted && permit.verdict.contains("no word from y"),
                "{permit:?}"
            );
        };
        standby.0.kill();
        cluster.machine(&cluster.leader("c").await).node().step_down().await;
        refused(Contact::Unheard).await;
        refused(Contact::Lost).await;

        workers.start("y").await;
        workers.settled(&["x", "y"]).await;
        primary.0.kill();
        assert!(serves_within(2 * Workers::LEASE, &workers, "y", 1).await);
        let request = v1::HistoryRequest { map: "jobs".to_owned(), shard: Some(0), ..Default::default() };
        let changes = cluster.client.transport().call(request).await.unwrap().holders;
        let causes: Vec<_> = changes.iter().map(|it| (&*it.group, &*it.cause)).collect();
        assert_eq!(causes, [("y", "took over from x: the lease expired"), ("x", "nobody held it")]);
    });
}

#[test]
fn a_worker_that_returns_to_a_map_balanced_by_load_causes_no_copy_and_no_move_by_load() {
    simulate(6, async |world| {
        let settings = MapSettings::new().standbys(1).balance(Balance::Load).load_window(6 * SECOND);
        let (_, workers) = leased(&world, 12, settings).await;
        let workers = workers.following(SECOND / 10);
        let (x, _y, _z) = (workers.start("x").await, workers.start("y").await, workers.start("z").await);
        let report = async {
            loop {
                workers
                    .map
                    .report_loads((0..12).map(|shard| (shard, 1000 + 9000 * u32::from(shard < 3))))
                    .await
                    .unwrap();
                sleep_ms(20).await;
            }
        };
        let checks = async {
            sleep_ms(30_000).await;
            let before = workers.map.query().await.unwrap();
            x.0.kill();
            sleep_ms(25_000).await;
            workers.start("x").await;
            sleep_ms(5000).await;
            let after = workers.map.query().await.unwrap();
            assert_eq!(
                (after.version, after.shards, after.standbys),
                (before.version + 2, before.shards, before.standbys)
            );
        };
        tokio::select! {
            biased;
            () = checks => {}
            never = report => never,
        }
    });
}

#[test]
fn a_store_group_with_no_quorum_is_named_within_three_seconds_but_not_one_with_a_node_cut_off() {
    for survivor_leads in [true, false] {
        simulate(7, async |world| {
            let cluster = Cluster::with_store(&world, 2, &[("a", 3)], 1).await;
            let (map, leader) = (cluster.client.map("kv"), cluster.leader("a").await);
            let mut nodes = cluster.names("a");
            nodes.sort_by_key(|it| (*it == leader) != survivor_leads);
            let follower = nodes.iter().find(|it| **it != leader).unwrap();
            nodes.iter().filter(|it| *it != follower).for_each(|other| world.separate(follower, other));
            sleep_ms(3000).await;
            assert!(map.status().await.unwrap().healthy);
            world.heal();
            sleep_ms(3000).await;

            nodes[1..].iter().for_each(|it| cluster.crash(it));
            sleep_ms(3000).await;
            let is_named = |status: &Status| {
                status.verdict.starts_with("No quorum")
                    && nodes[1..].iter().all(|it| status.verdict.contains(it))
            };
            let status = map.status().await.unwrap();
            assert!(is_named(&status) && status.problems[0].advice.starts_with("Start one"), "{status:?}");
            cluster.crash(&cluster.leader("c").await);
            for _ in 0..150 {
                assert!(!map.status().await.unwrap().healthy);
                sleep_ms(100).await;
            }
            assert!(is_named(&map.status().await.unwrap()));
            cluster.restart(&nodes[1]).await;
            eventually("it is healthy", async || map.status().await.ok().filter(|it| it.healthy)).await;
        });
    }
}

#[test]
fn a_routed_call_runs_once_through_planned_moves_and_a_guard_waits_for_its_shard() {
    simulate(8, async |world| {
        let (_, workers) = leased(&world, 1, MapSettings::new()).await;
        let all = BTreeMap::from([("a", workers.start("a").await.1), ("b", workers.start("b").await.1)]);
        workers.settled(&["a", "b"]).await;
        assert!(all["b"].is_attached() && all["b"].held().is_empty() && all["a"].held()[0].shard == 0);
        let (router, runs) = (workers.map.router().await.unwrap(), &std::cell::Cell::new(0));
        for (moves, target) in (1..).zip(["b", "a", "b"]) {
            workers.map.move_shard(0, target).await.unwrap();
            for _ in 0..50 {
                let attempt = |route: shardwright_client::Route| {
                    let guard = all[route.holder.unwrap().as_str()].guard_key("key");
                    async move { guard.map(|_| runs.set(runs.get() + 1)) }
                };
                router.call("key", SECOND, attempt).await.unwrap();
                sleep_ms(2).await;
            }
            assert_eq!(runs.get(), 50 * moves);
        }
        *workers.service.stall.lock() = Some(("a".to_owned(), Step::Acquire));
        workers.map.move_shard(0, "a").await.unwrap();
        sleep_ms(200).await;
        let finish = async {
            sleep_ms(200).await;
            *workers.service.stall.lock() = None;
        };
        assert!(
            all["a"].guard_key("key").is_err()
                && futures::join!(all["a"].wait_guard("key", SECOND), finish).0.is_ok()
        );
    });
}
