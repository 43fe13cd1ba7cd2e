//! Shards that fail, workers that keep dying, and restarts that should cost nothing.

use std::{collections::BTreeMap, time::Duration};

use shardwright_client::{Batch, Group, MapSettings, Mode, NewMap, Status, Step};
use shardwright_proto::v1;
use shardwright_sim::{Cluster, Workers, World, simulate};
use shardwright_testkit::eventually;

use crate::sleep_ms;

async fn leased(world: &World, shards: u32, settings: MapSettings) -> (Cluster, Workers) {
    let cluster = Cluster::start(world, 1).await;
    let workers = Workers::new(&cluster, shards, Mode::Leased, settings).await;
    (cluster, workers)
}

async fn until(workers: &Workers, what: &str, holds: impl Fn(&Status) -> bool) -> Status {
    eventually(what, async || workers.map.status().await.ok().filter(&holds)).await
}

fn parked(status: &Status) -> Vec<u32> {
    status.failing.iter().filter(|it| it.parked).map(|it| it.shard).collect()
}

#[test]
fn a_shard_that_fails_everywhere_is_tried_on_three_groups_and_parked_until_a_retry_or_a_long_wait() {
    simulate(1, async |world| {
        let (_, workers) = leased(&world, 8, MapSettings::new()).await;
        let names = ["a", "b", "c", "d"];
        let mut all = Vec::new();
        for name in names {
            all.push(workers.start(name).await.1);
        }
        workers.settled(&names).await;
        assert!(workers.map.status().await.unwrap().healthy);
        let mut tried = std::collections::BTreeSet::new();
        let mut fail_until_parked = async || loop {
            all.iter().for_each(|worker| worker.report_failure(3, "no such table"));
            sleep_ms(400).await;
            let status = workers.map.status().await.unwrap();
            tried.extend(status.failing.iter().flat_map(|it| it.group.clone()));
            if parked(&status) == [3] && status.holders[3].is_none() {
                return (status, tried.len());
            }
        };

        let (status, tried) = fail_until_parked().await;
        assert!(
            !status.healthy && status.verdict.contains("`shardwright retry 3 --map jobs`"),
            "{}",
            status.verdict
        );
        assert_eq!((tried, &*status.failing[0].error), (3, "no such table"));
        assert_eq!(workers.admitting().iter().flatten().count(), 7);
        assert!(workers.map.retry(3).await.unwrap().was_parked);
        workers.settled(&names).await;
        assert!(workers.map.status().await.unwrap().healthy);

        let wait_ms = fail_until_parked().await.0.failing[0].retry_in_ms.unwrap();
        sleep_ms(wait_ms - 1000).await;
        assert_eq!(workers.admitting()[3], None);
        workers.settled(&names).await;
    });
}

#[test]
fn shards_that_one_group_cannot_acquire_or_prepare_go_to_another() {
    for step in [Step::Prepare, Step::Acquire] {
        simulate(2, async |world| {
            let (_, workers) = leased(&world, 4, MapSettings::new().min_groups(2)).await;
            *workers.service.fail.lock() = Some(("a".to_owned(), step));
            for name in ["a", "b"] {
                workers.start(name).await;
            }
            let status = until(&workers, "it fails", |it| !it.failing.is_empty()).await;
            assert!(!status.healthy && status.failing[0].group.as_deref() == Some("a"));
            workers.settled(&["a", "b"]).await;
            assert!(workers.admitting().iter().flatten().all(|(group, _)| group == "b"));
            assert!(workers.map.status().await.unwrap().healthy);
        });
    }
}

#[test]
fn nothing_moves_when_every_shard_fails_or_the_one_that_fails_is_pinned() {
    simulate(3, async |world| {
        let (_, workers) = leased(&world, 2, MapSettings::new()).await;
        let all = [workers.start("a").await.1, workers.start("b").await.1];
        workers.settled(&["a", "b"]).await;
        for failing in [&[0, 1][..], &[0]] {
            let version = match failing {
                [0] => workers.map.apply(Batch::new().pin(0, "a")).await.unwrap().version,
                _ => workers.map.query().await.unwrap().version,
            };
            workers.settled(&["a", "b"]).await;
            for _ in 0..20 {
                all.iter().for_each(|worker| {
                    failing.iter().for_each(|&shard| worker.report_failure(shard, "down"))
                });
                sleep_ms(500).await;
            }
            let status = workers.map.status().await.unwrap();
            assert_eq!((status.map.version, status.failing.len()), (version, failing.len()));
            all.iter().for_each(|worker| (0..2).for_each(|shard| worker.clear_failure(shard)));
            until(&workers, "it is healthy again", |it| it.healthy).await;
        }
    });
}

#[test]
fn a_shard_that_kills_its_holders_is_parked_and_the_others_are_served() {
    let cases = [(&["a"][..], 2, 0), (&["a", "b"], 0, 0), (&["a", "b", "c"], 5, 200)];
    for (seed, (names, deadly, delay_ms)) in cases.into_iter().cycle().take(6).enumerate() {
        simulate(seed as u64, async |world| {
            let (_, workers) = leased(&world, 6, MapSettings::new()).await;
            let mut processes = BTreeMap::new();
            for &name in names {
                processes.insert(name.to_owned(), workers.start(name).await.0);
            }
            let mut deaths = 0;
            let killing = async {
                loop {
                    sleep_ms(1).await;
                    let begun = std::mem::take(&mut *workers.service.begun.lock());
                    for order in begun.iter().filter(|it| (it.shard, it.step) == (deadly, Step::Acquire)) {
                        sleep_ms(delay_ms).await;
                        // A worker that has handed the shard on by then is spared.
                        if delay_ms > 0
                            && workers.admitting()[deadly as usize]
                                != Some((order.group.to_string(), order.epoch))
                        {
                            continue;
                        }
                        processes[&*order.group].kill();
                        deaths += 1;
                        processes.insert(order.group.to_string(), workers.start(&order.group).await.0);
                    }
                }
            };
            let is_contained =
                |it: &Status| !parked(it).is_empty() && workers.admitting().iter().flatten().count() == 5;
            let status = tokio::select! {
                biased;
                status = until(&workers, "the others are served", is_contained) => status,
                never = killing => never,
            };
            assert_eq!((parked(&status), deaths), (vec![deadly], 3), "seed {seed}");
        });
    }
}

#[test]
fn a_worker_that_keeps_dying_waits_longer_each_time_unless_it_is_the_only_one() {
    simulate(4, async |world| {
        let (_, workers) = leased(&world, 4, MapSettings::new()).await;
        let (steady, _worker) = workers.start("a").await;
        let mut waits = Vec::new();
        for _ in 0..5 {
            let (process, _) = workers.start("b").await;
            let started = world.now();
            let serves = || workers.admitting().iter().flatten().any(|(group, _)| group == "b");
            eventually("it gets shards", async || serves().then_some(())).await;
            waits.push((world.now() - started).as_secs());
            process.kill();
            workers.settled(&["a"]).await;
        }
        assert_eq!(waits, [0, 0, 4, 8, 16]);

        workers.start("b").await;
        until(&workers, "it is damped", |it| {
            it.groups.iter().any(|group| group.damped_for_ms > Some(30_000))
        })
        .await;
        steady.kill();
        let died = world.now();
        workers.settled(&["b"]).await;
        eventually("it serves all", async || workers.admitting().iter().all(Option::is_some).then_some(()))
            .await;
        assert!(world.now() - died < Workers::LEASE * 2);
    });
}

#[test]
fn an_operators_weight_and_pins_hold_again_when_the_worker_returns() {
    simulate(5, async |world| {
        let (_, workers) = leased(&world, 8, MapSettings::new()).await;
        workers.start("a").await;
        let (mut process, mut worker) = workers.start("b").await;
        workers.settled(&["a", "b"]).await;
        workers
            .map
            .apply(Batch::new().update("b", None, Some(3)).pin(0, "b").pin(1, "b").pin(2, "b"))
            .await
            .unwrap();
        // The third death damps it, and the operator moves one shard while it is away.
        for (round, dies) in [false, true, true, true].into_iter().enumerate() {
            workers.settled(&["a", "b"]).await;
            if dies {
                process.kill()
            } else {
                worker.leave().await.unwrap()
            }
            workers.settled(&["a"]).await;
            if round == 0 {
                workers.map.move_shard(2, "a").await.unwrap();
            }
            (process, worker) = workers.start("b").await;
            until(&workers, "it has weight", |it| it.groups.iter().any(|group| group.weight == 3)).await;
            let config = workers.map.query().await.unwrap();
            assert!(
                config.pins == [0, 1] && config.shards[..2].iter().all(|it| it.as_deref() == Some("b")),
                "{config:?}"
            );
        }

        workers.map.leave(["b"]).await.unwrap();
        worker.stopped().await.unwrap();
        workers.start("b").await;
        workers.settled(&["a", "b"]).await;
        let config = workers.map.query().await.unwrap();
        assert_eq!((config.groups["b"].weight, config.pins.len()), (1, 0));
    });
}

#[test]
fn a_drained_group_is_listed_after_its_process_has_stopped() {
    simulate(6, async |world| {
        let (_, workers) = leased(&world, 2, MapSettings::new()).await;
        let (last, _worker) = workers.start("a").await;
        let (_, drained) = workers.start("b").await;
        workers.settled(&["a", "b"]).await;
        workers.map.apply(Batch::new().update("b", None, Some(0))).await.unwrap();
        drained.leave().await.unwrap();
        sleep_ms(10_000).await;
        let status = workers.map.status().await.unwrap();
        let heard: Vec<_> =
            status.groups.iter().map(|it| (it.name.as_str(), it.last_heard_ms.unwrap() / 1000)).collect();
        assert!(status.healthy && heard == [("a", 0), ("b", 10)], "{heard:?}");

        last.kill();
        for verdict in ["Degraded: no word from a", "Unserved"] {
            assert!(!until(&workers, verdict, |it| it.verdict.starts_with(verdict)).await.healthy);
        }
    });
}

#[test]
fn an_outage_of_the_controller_moves_nothing_and_stops_holders_unless_they_keep_serving() {
    for keep_serving in [false, true] {
        simulate(7, async |world| {
            let (cluster, workers) = leased(&world, 6, MapSettings::new().keep_serving(keep_serving)).await;
            for name in ["a", "b"] {
                workers.start(name).await;
            }
            workers.settled(&["a", "b"]).await;
            let holders =
                || workers.admitting().into_iter().map(|it| Some(it?.0)).collect::<Option<Vec<_>>>();
            let before = holders();
            let version = workers.map.query().await.unwrap().version;
            cluster.crash("c1");
            sleep_ms(25_000).await;
            assert_eq!(workers.admitting().iter().flatten().count(), if keep_serving { 6 } else { 0 });

            cluster.restart("c1").await;
            cluster.leader("c").await;
            sleep_ms(1000).await;
            assert_eq!((holders(), workers.map.query().await.unwrap().version), (before, version));
        });
    }
}

#[test]
fn a_script_is_told_of_an_ack_that_was_never_ordered_and_its_silence_makes_the_map_unhealthy() {
    simulate(8, async |world| {
        let cluster = Cluster::start(&world, 1).await;
        let settings = MapSettings::new().release_timeout(Duration::from_secs(5));
        cluster.client.create_map(NewMap::new("dbs", 1, Mode::Durable).settings(settings)).await.unwrap();
        let map = cluster.client.map("dbs");
        map.join([("a", Group::default()), ("b", Group::default())]).await.unwrap();
        let transport = cluster.client.transport();
        let never_ordered = async |epoch, step: Step| {
            let acks = vec![v1::Ack { shards: None, shard: 0, epoch, step: step.into(), error: None }];
            let request = v1::AckRequest { map: "dbs".to_owned(), acks, ..Default::default() };
            transport.call(request).await.unwrap().never_ordered == 1
        };
        assert!(map.status().await.unwrap().healthy);
        sleep_ms(6000).await;
        let status = map.status().await.unwrap();
        assert!(
            !status.healthy && status.verdict.starts_with("Stuck: shard 0 has waited 6 s for a to prepare")
        );

        let mut done = Vec::new();
        for target in ["a", "b"].repeat(5) {
            map.move_shard(0, target).await.unwrap();
            while let [order] = &cluster.machine("c1").pending_orders("dbs")[..] {
                let step = [Step::Prepare, Step::Release, Step::Acquire, Step::Drop][order.step as usize - 1];
                assert!(never_ordered(order.epoch + 1, step).await);
                assert!(step == Step::Drop || never_ordered(order.epoch, Step::Drop).await);
                assert!(!never_ordered(order.epoch, step).await);
                done.push((order.epoch, step));
            }
        }
        assert!(done.len() == 38 && map.status().await.unwrap().healthy);
        for (epoch, step) in done {
            assert!(!never_ordered(epoch, step).await, "{step} at {epoch}");
        }
    });
}
