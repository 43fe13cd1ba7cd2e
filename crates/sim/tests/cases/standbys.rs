//! Maps with standbys: failover, the loss of a zone, planned changes, and permits.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use shardwright_client::{Batch, MapSettings, Mode, Status, Step, Worker};
use shardwright_sim::{Cluster, Process, Workers, World, simulate};
use shardwright_testkit::eventually;

use crate::sleep_ms;

const ZONED: [&str; 6] = ["x1", "x2", "y1", "y2", "z1", "z2"];
const PERMIT: Duration = Duration::from_secs(600);

type Started = BTreeMap<&'static str, (Arc<Process>, Worker)>;

/// A group's zone is the first letter of its name.
async fn replicated(
    world: &World,
    shards: u32,
    standbys: u32,
    groups: &[&'static str],
) -> (Cluster, Workers, Started) {
    let cluster = Cluster::start(world, 3).await;
    let settings = MapSettings::new().standbys(standbys).grace(Duration::from_secs(20));
    let workers =
        Workers::new(&cluster, shards, Mode::Leased, settings).await.following(Duration::from_millis(300));
    let mut started = Started::new();
    for &group in groups {
        started.insert(group, workers.start(group).await);
    }
    workers.settled(groups).await;
    workers.service.begun.lock().clear();
    (cluster, workers, started)
}

async fn until(workers: &Workers, what: &str, holds: impl Fn(&Status) -> bool) -> Status {
    eventually(what, async || workers.map.status().await.ok().filter(&holds)).await
}

async fn copies_made_since(workers: &Workers, version: u64) -> usize {
    let events = workers.map.history(None, None).await.unwrap().events;
    events.iter().filter(|event| event.version > version).map(|event| event.delta.copies_made().count()).sum()
}

fn prepares(workers: &Workers) -> usize {
    workers.service.begun.lock().iter().filter(|order| order.step == Step::Prepare).count()
}

/// Runs `work`, and fails if a shard ever has fewer than `least` ready copies.
async fn with_ready_copies(workers: &Workers, least: usize, work: impl Future<Output = ()>) {
    let mut router = workers.map.router().await.unwrap();
    let watch = async {
        loop {
            for shard in 0..router.shard_count() {
                let ready =
                    router.route_shard(shard).holder.iter().len() + router.standbys(shard, None).len();
                assert!(ready >= least, "shard {shard} has {ready} ready copies");
            }
            router.changed().await;
        }
    };
    tokio::select! {
        biased;
        never = watch => never,
        () = work => {}
    }
}

#[test]
fn a_lost_zone_fails_over_to_ready_standbys_and_is_rebuilt_only_after_the_grace_period() {
    for seed in 0..3 {
        simulate(seed, async |world| {
            let (_cluster, workers, mut started) = replicated(&world, 12, 2, &ZONED).await;
            let version = workers.map.info().await.unwrap().version;
            let kill_the_zone = |started: &Started| ["x1", "x2"].map(|group| started[group].0.kill());
            kill_the_zone(&started);
            let died = world.now();
            let all_served = async || workers.admitting().iter().all(Option::is_some).then_some(());
            eventually("the standbys serve", all_served).await;
            assert!(world.now() - died < Workers::LEASE + Duration::from_millis(500));
            let status =
                until(&workers, "the zone is away", |it| it.groups[..2].iter().all(|it| it.away)).await;
            assert!(!status.healthy && status.short.len() == 12 && status.one_zone.is_empty(), "{status:?}");

            for group in ["x1", "x2"] {
                started.insert(group, workers.start(group).await);
            }
            let status = until(&workers, "it is whole", |it| it.settled && it.healthy).await;
            assert!(
                status.short.is_empty()
                    && status.groups.iter().all(|it| (it.held, it.ready_standbys) == (2, 4))
            );
            assert_eq!((copies_made_since(&workers, version).await, prepares(&workers)), (0, 0));

            kill_the_zone(&started);
            sleep_ms(20_000).await;
            assert_eq!(copies_made_since(&workers, version).await, 0);
            workers.settled(&ZONED[2..]).await;
            let status = workers.map.status().await.unwrap();
            assert!(
                status.healthy && status.groups.iter().all(|it| it.held + it.ready_standbys == 9),
                "{status:?}"
            );
        });
    }
}

#[test]
fn no_planned_change_leaves_a_shard_short_even_through_elections() {
    for seed in 0..4 {
        simulate(seed, async |world| {
            let standbys = 1 + seed as u32 % 2;
            let (cluster, workers, mut started) = replicated(&world, 8, standbys, &ZONED).await;
            let changes = async {
                for round in 0..12 {
                    let group = world.choose(&ZONED);
                    match world.pick(0..4) {
                        0 => {
                            started[group].1.leave().await.unwrap();
                            started.insert(group, workers.start(group).await);
                        }
                        1 => drop(
                            workers.map.apply(Batch::new().update(group, None, Some(world.pick(1..4)))).await,
                        ),
                        _ => drop(workers.map.move_shard(world.pick(0..8), group).await),
                    }
                    if round % 5 == 4 {
                        let leader = cluster.leader("c").await;
                        cluster.machine(&leader).node().step_down().await;
                    }
                    sleep_ms(world.pick(0..600)).await;
                }
                workers.settled(&ZONED).await;
            };
            with_ready_copies(&workers, standbys as usize + 1, changes).await;
            assert_eq!(prepares(&workers), 0);
        });
    }
}

#[test]
fn every_worker_asks_to_restart_at_once_and_no_shard_is_left_without_a_ready_copy() {
    for seed in 0..4 {
        simulate(seed, async |world| {
            let (_cluster, workers, started) = replicated(&world, 12, 1 + seed as u32 % 2, &ZONED).await;
            let restart = async |group: &'static str| {
                eventually("it may restart", async || {
                    workers.map.permit(group, PERMIT).await.ok()?.granted.then_some(())
                })
                .await;
                sleep_ms(world.pick(0..500)).await;
                // A deploy may also kill it.
                if world.chance(0.5) {
                    started[group].1.restart().await.unwrap();
                }
                started[group].0.kill();
                sleep_ms(world.pick(0..3000)).await;
                workers.start(group).await;
            };
            let deploy = async {
                join_all(ZONED.map(restart)).await;
                until(&workers, "no permit is left", |it| {
                    it.settled && it.groups.iter().all(|it| it.permit_for_ms.is_none())
                })
                .await;
            };
            with_ready_copies(&workers, 1, deploy).await;
            assert_eq!(prepares(&workers), 0);
        });
    }
}

#[test]
fn a_worker_that_is_killed_with_a_permit_does_not_count_against_its_shards() {
    simulate(1, async |world| {
        let (_cluster, workers, started) = replicated(&world, 1, 4, &ZONED[..5]).await;
        // Each holder but the first dies as soon as it has the shard.
        let holder = async || eventually("it is served", async || workers.admitting()[0].clone()).await.0;
        for _ in 0..4 {
            let group = holder().await;
            assert!(workers.map.permit(&group, PERMIT).await.unwrap().granted);
            started[&*group].0.kill();
            until(&workers, "it has gone", |it| it.holders[0].as_deref() != Some(&group)).await;
        }
        holder().await;
        assert!(workers.map.status().await.unwrap().failing.is_empty());
    });
}

#[test]
fn a_third_permit_is_refused_with_the_shards_that_it_would_strand() {
    simulate(1, async |world| {
        let (_cluster, workers, _started) = replicated(&world, 4, 1, &["x1", "x2", "y1", "y2"]).await;
        // Each pair of moves puts a shard on two groups, one in each zone.
        for (shard, groups) in (0..).zip([["x1", "y1"], ["x1", "y2"], ["x2", "y1"], ["x2", "y2"]]) {
            for group in groups {
                workers.map.move_shard(shard, group).await.unwrap();
            }
        }
        workers.settled(&["x1", "x2", "y1", "y2"]).await;
        let ask =
            async |group, seconds| workers.map.permit(group, Duration::from_secs(seconds)).await.unwrap();
        assert!(ask("x1", 5).await.granted && ask("x2", 600).await.granted);
        let refused = ask("y1", 600).await;
        assert_eq!((refused.granted, refused.shards), (false, vec![0, 2]));
        sleep_ms(5100).await;
        assert_eq!(ask("y1", 600).await.shards, [2]);
        workers.map.cancel_permit("x2").await.unwrap();
        assert!(ask("y1", 600).await.granted);
    });
}

#[test]
fn a_standby_that_falls_out_of_sync_is_not_ready_unless_its_primary_has_died() {
    simulate(2, async |world| {
        let (_cluster, workers, started) = replicated(&world, 1, 1, &["x1", "y1"]).await;
        let primary = workers.admitting()[0].clone().unwrap().0;
        let standby = if primary == "x1" { "y1" } else { "x1" };
        *workers.service.cannot_follow.lock() = Some(standby.to_owned());
        started[standby].1.report_failure(0, "the stream broke");
        let status = until(&workers, "it fails", |it| !it.failing.is_empty()).await;
        assert!(
            !status.healthy && status.short == [0] && status.failing[0].group.as_deref() == Some(standby)
        );
        assert!(!workers.map.permit(&primary, PERMIT).await.unwrap().granted);

        *workers.service.cannot_follow.lock() = None;
        until(&workers, "it is ready again", |it| it.healthy && it.short.is_empty()).await;
        started[&*primary].0.kill();
        started[standby].1.report_failure(0, "the stream broke");
        eventually("it is promoted", async || workers.admitting()[0].clone()).await;
        assert!(prepares(&workers) == 0 && workers.map.status().await.unwrap().failing.is_empty());
    });
}

#[test]
fn workers_that_do_not_follow_are_cold_standbys() {
    simulate(3, async |world| {
        let cluster = Cluster::start(&world, 1).await;
        let workers = Workers::new(&cluster, 4, Mode::Leased, MapSettings::new().standbys(1)).await;
        let (dying, _worker) = workers.start("a").await;
        until(&workers, "one group is too few", |it| {
            it.verdict.contains("2 groups are needed") && !it.healthy
        })
        .await;
        workers.start("b").await;
        workers.settled(&["a", "b"]).await;
        let status = workers.map.status().await.unwrap();
        assert!(
            status.verdict.ends_with("no worker follows on a, b.") && status.short.len() == 4,
            "{}",
            status.verdict
        );
        workers.service.begun.lock().clear();
        dying.kill();
        eventually("b serves", async || workers.admitting().iter().all(Option::is_some).then_some(())).await;
        assert_eq!(prepares(&workers), 2);
    });
}
