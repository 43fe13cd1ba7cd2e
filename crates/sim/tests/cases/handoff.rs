//! Hand-offs and leases with real workers. [`Workers`] checks throughout that no shard is admitted twice.

use shardwright_client::{Batch, Code, Group, MapSettings, Mode, NotServing, Step};
use shardwright_sim::{Cluster, Workers, World, simulate};
use shardwright_testkit::eventually;

use crate::sleep_ms;

async fn leased(world: &World, settings: MapSettings) -> (Cluster, Workers) {
    let cluster = Cluster::start(world, 3).await;
    let workers = Workers::new(&cluster, 6, Mode::Leased, settings).await;
    (cluster, workers)
}

fn holders(workers: &Workers) -> String {
    workers.admitting().into_iter().map(|it| it.map_or("-".to_owned(), |(group, _)| group)).collect()
}

async fn until_begun(workers: &Workers, group: &str, step: Step) {
    let is_it = |order: &shardwright_client::Order| *order.group == *group && order.step == step;
    eventually("a step has begun", async || workers.service.begun.lock().iter().any(is_it).then_some(()))
        .await;
}

#[test]
fn a_worker_that_is_cut_off_stops_before_its_successor_starts() {
    simulate(1, async |world| {
        let (_, workers) = leased(&world, MapSettings::new()).await;
        workers.start("a").await;
        workers.start("b").await;
        workers.settled(&["a", "b"]).await;
        world.separate("a", "*");
        let cut = world.now();
        workers.settled(&["b"]).await;
        assert!(world.now() - cut < Workers::LEASE + std::time::Duration::from_secs(1));
        world.heal();
        workers.settled(&["a", "b"]).await;
    });
}

#[test]
fn a_worker_that_wakes_after_its_lease_refuses_its_very_next_request() {
    simulate(2, async |world| {
        let (_, workers) = leased(&world, MapSettings::new()).await;
        let (process, worker) = workers.start("a").await;
        workers.settled(&["a"]).await;
        process.pause();
        sleep_ms(2000).await;
        process.resume();
        assert_eq!(worker.guard(0).err(), Some(NotServing::LeaseLapsed));
        workers.settled(&["a"]).await;
    });
}

#[test]
fn a_controller_election_costs_no_lease() {
    simulate(3, async |world| {
        let (cluster, workers) = leased(&world, MapSettings::new()).await;
        workers.start("a").await;
        workers.settled(&["a"]).await;
        let before = workers.admitting();
        for round in 0..8 {
            let leader = cluster.leader("c").await;
            if round % 2 == 0 {
                cluster.machine(&leader).process.pause()
            } else {
                cluster.crash(&leader)
            }
            for _ in 0..300 {
                sleep_ms(10).await;
                assert_eq!(workers.admitting(), before, "in round {round}");
            }
            cluster.restart(&leader).await;
            sleep_ms(world.pick(500..900)).await;
        }
    });
}

#[test]
fn a_crash_in_any_step_is_finished_or_cancelled_unaided() {
    let steps = [("b", Step::Prepare), ("a", Step::Release), ("b", Step::Acquire), ("a", Step::Drop)];
    for (seed, ((actor, step), victim)) in
        (0..).zip(steps.into_iter().flat_map(|step| ["a", "b", "c"].map(|victim| (step, victim))))
    {
        simulate(seed, async |world| {
            let (cluster, workers) = leased(&world, MapSettings::new()).await;
            let (holder, _) = workers.start("a").await;
            workers.settled(&["a"]).await;
            *workers.service.stall.lock() = Some((actor.to_owned(), step));
            let (target, _) = workers.start("b").await;
            until_begun(&workers, actor, step).await;
            match victim {
                "a" => holder.kill(),
                "b" => target.kill(),
                _ => cluster.crash(&cluster.leader("c").await),
            }
            *workers.service.stall.lock() = None;
            workers
                .settled(&["a", "b"].into_iter().filter(|group| *group != victim).collect::<Vec<_>>())
                .await;
        });
    }
}

#[test]
fn a_group_that_never_answers_takes_nothing_from_its_holders() {
    for mode in [Mode::Leased, Mode::Durable] {
        simulate(4, async |world| {
            let workers = Workers::new(&Cluster::start(&world, 1).await, 6, mode, MapSettings::new()).await;
            workers.start("a").await;
            sleep_ms(100).await;
            workers.map.join([("a", Group::default())]).await.unwrap();
            workers.settled(&["a"]).await;
            let before = workers.admitting();
            workers.map.join([("ghost", Group::default())]).await.unwrap();
            sleep_ms(1000).await;
            assert_eq!(workers.map.status().await.unwrap().handoffs[0].waits_on.as_deref(), Some("ghost"));
            workers.map.leave(["ghost"]).await.unwrap();
            assert!(workers.map.status().await.unwrap().settled);
            assert_eq!(workers.admitting(), before, "the epochs show that nothing was ever released");
        });
    }
}

#[test]
fn a_rolling_restart_moves_nothing_and_a_drain_outlasts_it() {
    simulate(5, async |world| {
        let (_, workers) = leased(&world, MapSettings::new()).await;
        let mut all = Vec::new();
        for group in ["a", "b", "d"] {
            all.push((group, workers.start(group).await.1));
        }
        workers.settled(&["a", "b", "d"]).await;
        let version = workers.map.apply(Batch::new().update("d", None, Some(0))).await.unwrap().version;
        workers.settled(&["a", "b", "d"]).await;
        for (group, worker) in &mut all {
            worker.restart().await.unwrap();
            sleep_ms(5000).await;
            *worker = workers.start(group).await.1;
            workers.settled(&["a", "b", "d"]).await;
        }
        assert_eq!(workers.map.query().await.unwrap().version, version);

        sleep_ms(100).await;
        all[2].1.leave().await.unwrap();
        workers.start("d").await;
        workers.settled(&["a", "b", "d"]).await;
        assert!(!holders(&workers).contains('d'));
    });
}

#[test]
fn replacing_every_group_at_once_moves_each_shard_once() {
    simulate(6, async |world| {
        let workers = Workers::new(
            &Cluster::start(&world, 1).await,
            12,
            Mode::Durable,
            MapSettings::new().max_handoffs(1),
        )
        .await;
        let old = ["a", "b", "d"];
        let new = ["x", "y", "z"];
        for group in old.into_iter().chain(new) {
            workers.start(group).await;
        }
        workers.map.join(old.map(|group| (group, Group::default()))).await.unwrap();
        workers.settled(&old).await;
        workers.service.begun.lock().clear();
        let batch = new.into_iter().fold(old.into_iter().fold(Batch::new(), Batch::leave), |batch, it| {
            batch.join(it, Group::default())
        });
        workers.map.apply(batch).await.unwrap();
        workers.settled(&new).await;
        let mut acquired: Vec<_> = workers
            .service
            .begun
            .lock()
            .iter()
            .filter(|it| it.step == Step::Acquire)
            .map(|it| it.shard)
            .collect();
        acquired.sort_unstable();
        assert_eq!(acquired, (0..12).collect::<Vec<_>>());
        assert_eq!(
            workers.map.leave(new).await.unwrap_err().code,
            Code::Conflict,
            "the data would have nowhere to go"
        );
    });
}

#[test]
fn a_new_process_at_a_dead_workers_address_or_under_its_name_inherits_nothing() {
    simulate(7, async |world| {
        let (_, workers) = leased(&world, MapSettings::new()).await;
        let (dead, _) = workers.start_at("a", "host:80").await;
        workers.settled(&["a"]).await;
        dead.kill();
        workers.start_at("a", "host:80").await;
        workers.start_at("b", "host:80").await;
        sleep_ms(1500).await;
        assert_eq!(holders(&workers), "------", "the dead process's lease is still running");
        workers.settled(&["a", "b"]).await;
    });
}

#[test]
fn a_release_waits_for_guards_and_a_leave_for_the_hand_off() {
    simulate(8, async |world| {
        let (_, workers) = leased(&world, MapSettings::new()).await;
        let (_, leaver) = workers.start("a").await;
        workers.settled(&["a"]).await;
        let guard = leaver.guard(5).unwrap();
        let router = workers.map.router().await.unwrap();
        workers.start("b").await;
        sleep_ms(3000).await;
        assert_eq!(
            (holders(&workers), router.route_shard(5).holder.as_deref()),
            ("aaabb-".to_owned(), Some("a"))
        );
        drop(guard);
        leaver.leave().await.unwrap();
        assert_eq!(
            (holders(&workers), &*router.route_shard(5).servers),
            ("bbbbbb".to_owned(), &["b:80".to_owned()][..])
        );
    });
}

#[test]
fn a_durable_worker_that_is_told_to_leave_before_it_has_attached_still_hands_its_shards_off() {
    simulate(8, async |world| {
        let cluster = Cluster::start(&world, 3).await;
        let workers = Workers::new(&cluster, 6, Mode::Durable, MapSettings::new()).await;
        let (_, first) = workers.start("a").await;
        workers.start("b").await;
        workers
            .map
            .apply(Batch::new().join("a", Group::default()).join("b", Group::default()))
            .await
            .unwrap();
        workers.settled(&["a", "b"]).await;
        first.restart().await.unwrap();
        let (_, second) = workers.start("a").await;
        assert!(!second.is_attached());
        second.leave().await.unwrap();
        assert_eq!(holders(&workers), "bbbbbb");
    });
}

#[test]
fn a_failing_or_hanging_callback_is_reported_and_tried_again() {
    let cases = [("b", Step::Prepare), ("a", Step::Release), ("b", Step::Acquire), ("a", Step::Drop)]
        .map(|(group, step)| (group, step, false));
    for (group, step, hangs) in cases.into_iter().chain([("b", Step::Acquire, true)]) {
        simulate(9, async |world| {
            let workers =
                Workers::new(&Cluster::start(&world, 1).await, 2, Mode::Leased, MapSettings::new()).await;
            workers.start("a").await;
            workers.settled(&["a"]).await;
            let switch = if hangs { &workers.service.stall } else { &workers.service.fail };
            *switch.lock() = Some((group.to_owned(), step));
            workers.start("b").await;
            sleep_ms(if hangs { 31_000 } else { 3000 }).await;
            let verdict = workers.map.status().await.unwrap().verdict;
            assert!(verdict.contains(&format!("{group} could not {step}")), "{verdict}");
            assert!(workers.service.begun.lock().len() < 40, "it is retried with no backoff");
            *switch.lock() = None;
            workers.settled(&["a", "b"]).await;
        });
    }
}

#[test]
fn min_groups_withholds_grants_and_a_pause_stops_hand_offs_but_not_failover() {
    simulate(10, async |world| {
        let (_, workers) = leased(&world, MapSettings::new().min_groups(2)).await;
        let (first, _) = workers.start("a").await;
        sleep_ms(1000).await;
        assert_eq!(holders(&workers), "------");
        workers.start("b").await;
        workers.settled(&["a", "b"]).await;
        workers.map.configure(MapSettings::new().paused(true)).await.unwrap();
        workers.start("d").await;
        sleep_ms(1000).await;
        assert_eq!(holders(&workers), "aaabbb");
        first.kill();
        sleep_ms(3000).await;
        assert!(!holders(&workers).contains(['-', 'a']) && holders(&workers).ends_with("bbb"));
        workers.map.configure(MapSettings::new().paused(false)).await.unwrap();
        workers.settled(&["b", "d"]).await;
    });
}

#[test]
fn after_an_operators_leave_a_worker_stays_away_even_if_it_missed_it() {
    for is_cut_off in [false, true] {
        simulate(11, async |world| {
            let (_, workers) = leased(&world, MapSettings::new()).await;
            let (_, dismissed) = workers.start("a").await;
            workers.start("b").await;
            workers.settled(&["a", "b"]).await;
            if is_cut_off {
                world.separate("a", "*");
                workers.settled(&["b"]).await;
            }
            workers.map.leave(["a"]).await.unwrap();
            world.heal();
            dismissed.stopped().await.unwrap();
            workers.settled(&["b"]).await;
        });
    }
}
