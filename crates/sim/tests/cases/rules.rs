//! Rules hold through failures, and status says when one leaves a shard unserved or has given way.

use std::{collections::BTreeMap, time::Duration};

use shardwright_client::{Batch, MapSettings, Mode, Name, Rule, Status};
use shardwright_sim::{Cluster, Workers, simulate};
use shardwright_testkit::eventually;

use crate::sleep_ms;

const GROUPS: [&str; 6] = ["big1", "big2", "big3", "big4", "small1", "small2"];

fn on_big(shards: &[&str]) -> Rule {
    Rule::on(shards.iter().copied()).require(Name::new("size").unwrap(), Name::new("big").unwrap())
}

async fn labelled(cluster: &Cluster, settings: MapSettings) -> Workers {
    let workers = Workers::new(cluster, 12, Mode::Leased, settings).await;
    GROUPS.iter().for_each(|group| workers.label(group, "size", group.trim_end_matches(char::is_numeric)));
    workers
}

#[test]
fn two_rivals_stay_apart_and_on_big_machines_through_kills_and_restarts() {
    for seed in 0..6 {
        simulate(seed, async |world| {
            let (cluster, standbys) = (Cluster::start(&world, 3).await, seed as u32 % 2);
            let settings = MapSettings::new().standbys(standbys).grace(Duration::from_secs(3));
            let workers = labelled(&cluster, settings).await.following(Duration::from_millis(20));
            workers.map.apply(Batch::new().add_rule("rivals", &on_big(&["0", "1"]).apart())).await.unwrap();
            let mut started = BTreeMap::new();
            for group in GROUPS {
                started.insert(group, workers.start(group).await);
            }
            for _ in 0..12 {
                let group = world.choose(&GROUPS[..5]);
                match &started[group] {
                    (process, _) if process.is_dead() => {
                        drop(started.insert(group, workers.start(group).await))
                    }
                    (process, worker) => {
                        if world.chance(0.3) {
                            worker.restart().await.unwrap();
                        }
                        process.kill();
                    }
                }
                for _ in 0..world.pick(1..300) {
                    sleep_ms(10).await;
                    let holders: Vec<_> =
                        workers.admitting().into_iter().take(2).flatten().map(|it| it.0).collect();
                    assert!(holders.iter().all(|it| it.starts_with("big")), "{holders:?}");
                    assert!(holders.len() < 2 || holders[0] != holders[1], "{holders:?}");
                }
            }
            for group in GROUPS.into_iter().filter(|group| started[group].0.is_dead()) {
                workers.start(group).await;
            }
            workers.settled(&GROUPS).await;
            assert!(workers.admitting().iter().all(Option::is_some));
            for version in 1..=workers.map.info().await.unwrap().version {
                let config = workers.map.query_version(version).await.unwrap();
                let standbys = config.standbys.iter().take(2).flatten();
                let mut copies: Vec<_> = config.shards[..2].iter().flatten().chain(standbys).collect();
                copies.sort();
                assert!(
                    copies.iter().all(|it| it.starts_with("big"))
                        && copies.windows(2).all(|it| it[0] != it[1])
                );
            }
        });
    }
}

#[test]
fn status_names_the_rule_that_leaves_a_shard_unserved_and_the_one_that_has_given_way() {
    simulate(1, async |world| {
        let workers = labelled(&Cluster::start(&world, 3).await, MapSettings::new()).await;
        let until = async |words: &str| {
            let says = |status: &Status| status.verdict.contains(words);
            eventually(words, async || workers.map.status().await.ok().filter(says)).await
        };
        let (big, _small) = (workers.start("big1").await, workers.start("small1").await);
        workers.settled(&["big1", "small1"]).await;
        let rules =
            Batch::new().add_rule("must", &on_big(&["7"])).add_rule("may", &on_big(&["8"]).preferred());
        workers.map.apply(rules).await.unwrap();
        big.0.kill();
        let status = until("no group may serve shard 7, because rule must needs size=big").await;
        assert!(!status.healthy);
        workers.settled(&["small1"]).await;
        assert_eq!(workers.admitting().iter().map(Option::is_some).position(|it| !it), Some(7));
        workers.map.apply(Batch::new().remove_rule("must")).await.unwrap();
        assert!(until("Settled, but rule may has given way").await.healthy);
        workers.start("big2").await;
        until("Settled: all 12").await;
    });
}
