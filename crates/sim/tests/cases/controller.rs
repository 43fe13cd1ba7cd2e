//! Configs, retries and watches.

use std::time::Duration;

use futures::future::{join, join_all};
use shardwright_client::{Batch, Client, Code, Error, Group, Map, Mode, NewMap};
use shardwright_proto::{
    CallError, Connection,
    v1::{self, change::Kind},
};
use shardwright_replica::disk::Disk;
use shardwright_sim::{Cluster, Faults, Process, simulate};
use shardwright_testkit::eventually;

use crate::sleep_ms;

async fn two_groups(cluster: &Cluster) -> Map {
    let map = cluster.client.map("default");
    map.join([("a", Group::default()), ("b", Group::default())]).await.unwrap();
    map
}

/// Adds `count` versions.
async fn churn(map: &Map, count: u64) {
    let first = map.query().await.unwrap().shards[0].clone().unwrap();
    for target in ["a", "b"].into_iter().cycle().skip(usize::from(&*first == "a")).take(count as usize) {
        assert!(map.move_shard(0, target).await.unwrap().changed);
    }
}

/// One attempt at a Join, as request `number` of one client.
async fn numbered_join(cluster: &Cluster, number: u64, group: &str) -> Result<v1::Outcome, Error> {
    let address = format!("{}:7400", cluster.leader("c").await);
    let kind =
        Some(Kind::Join(v1::change::Join { groups: [(group.to_owned(), v1::Group::default())].into() }));
    let request = Some(v1::RequestId { client: "one".to_owned(), number });
    let batch = v1::BatchRequest { request, changes: vec![v1::Change { kind }], ..Default::default() };
    let connection = Connection::new(Process::new(&cluster.world, "one").host().channel(&address));
    connection
        .call(batch, Default::default())
        .await
        .map(|reply| reply.into_inner())
        .map_err(|status| CallError::from(status).into_error(true))
}

#[test]
fn queries_at_the_edges_and_after_a_restart() {
    simulate(1, async |world| {
        let cluster = Cluster::start(&world, 3).await;
        let map = cluster.client.map("default");
        let empty = map.query_version(0).await.unwrap();
        assert_eq!((empty.version, &empty.shards, empty.groups.len()), (0, &vec![None; 10], 0));
        assert_eq!(
            cluster.client.call(v1::QueryRequest { map: String::new(), version: Some(-1) }).await,
            Ok(empty)
        );

        two_groups(&cluster).await;
        let mut versions = Vec::new();
        // Enough to pass a checkpoint.
        for _ in 0..8 {
            versions.push(map.query().await.unwrap());
            churn(&map, 51).await;
        }
        assert_eq!(map.query_version(999).await.unwrap().version, 409);
        for name in cluster.names("c") {
            cluster.restart(&name).await;
        }
        for config in versions {
            assert_eq!(map.query_version(config.version).await.unwrap(), config);
        }
    });
}

#[test]
fn concurrent_changes_over_a_lossy_network_each_happen_once() {
    for seed in 0..3 {
        simulate(seed, async |world| {
            let cluster = Cluster::start(&world, 3).await;
            world.set_faults(Faults { loss: 0.1, duplication: 0.05, delay: Duration::from_millis(10) });
            let one_client = async |number: u32| {
                let map = cluster.client_in(&Process::new(&world, "client")).map("default");
                let group = format!("g{number}");
                let mut versions = Vec::new();
                for _ in 0..3 {
                    for outcome in [
                        map.join([(&group, Group::default())]).await.unwrap(),
                        map.leave([&group]).await.unwrap(),
                    ] {
                        assert!(outcome.changed, "a retry ran again instead of getting its first reply");
                        versions.push(outcome.version);
                    }
                }
                versions
            };
            let mut versions = join_all((0..10).map(one_client)).await.concat();
            versions.sort_unstable();
            assert_eq!(versions, (1..=60).collect::<Vec<_>>());
            world.set_faults(Faults::default());
            sleep_ms(3000).await;
            assert_eq!(cluster.client.map("default").query().await.unwrap().version, 60);
            cluster.assert_replicas_agree("c").await;
        });
    }
}

#[test]
fn a_retry_after_the_leader_dies_gets_the_first_reply() {
    simulate(2, async |world| {
        let cluster = Cluster::start(&world, 3).await;
        let leader = cluster.leader("c").await;
        let map = cluster.client.map("default");
        let caller = Client::builder(
            [format!("{leader}:7400")]
                .into_iter()
                .chain(cluster.names("c").iter().map(|it| format!("{it}:7400"))),
        );
        let caller = caller.host(Process::new(&world, "caller").host()).build().unwrap().map("default");
        world.cut(&leader, "caller");
        let crash_after_commit = async {
            eventually("the join commits", async || (map.query().await.unwrap().version == 1).then_some(()))
                .await;
            cluster.crash(&leader);
        };
        let (outcome, ()) = join(caller.join([("a", Group::default())]), crash_after_commit).await;
        let outcome = outcome.unwrap();
        assert_eq!((outcome.version, outcome.changed, outcome.delta.moves.len()), (1, true, 10));
        assert_eq!(map.query().await.unwrap().version, 1);
    });
}

#[test]
fn old_and_reused_request_numbers_are_not_run_until_their_record_expires() {
    simulate(3, async |world| {
        let cluster = Cluster::start(&world, 1).await;
        numbered_join(&cluster, 7, "a").await.unwrap();
        let eighth = numbered_join(&cluster, 8, "b").await.unwrap();
        let map = cluster.client.map("default");
        map.leave(["a", "b"]).await.unwrap();
        assert!(numbered_join(&cluster, 7, "a").await.unwrap_err().message.contains("not run"));
        assert!(numbered_join(&cluster, 8, "other").await.unwrap_err().message.contains("different request"));
        // A node that starts takes its clock at its word.
        cluster.step_clock("c1", 3_500_000);
        cluster.restart("c1").await;
        assert_eq!(numbered_join(&cluster, 8, "b").await, Ok(eighth));
        assert_eq!(map.query().await.unwrap().version, 3);

        cluster.step_clock("c1", 200_000);
        cluster.restart("c1").await;
        assert_eq!(numbered_join(&cluster, 1, "c").await.unwrap().version, 4);
    });
}

#[test]
fn a_retry_gets_its_first_reply_although_the_disk_has_filled_since() {
    simulate(3, async |world| {
        let cluster = Cluster::start(&world, 1).await;
        let first = numbered_join(&cluster, 1, "a").await.unwrap();
        cluster.machine("c1").disk.set_nearly_full(true);
        sleep_ms(1000).await;
        assert_eq!(numbered_join(&cluster, 1, "a").await, Ok(first));
        assert!(numbered_join(&cluster, 2, "b").await.unwrap_err().message.contains("nearly full"));
    });
}

#[test]
fn the_records_of_retries_expire_as_fast_as_bursts_of_writes_add_them() {
    simulate(3, async |world| {
        let cluster = Cluster::start(&world, 1).await;
        two_groups(&cluster).await;
        let mut rows = Vec::new();
        for _ in 0..3 {
            // Each of a new client's concurrent calls has a new id. These change nothing else.
            let map = cluster.client_in(&Process::new(&world, "job")).map("default");
            join_all((0..200).map(async |_| map.join([("a", Group::default())]).await.unwrap())).await;
            rows.push(cluster.machine("c1").disk.view().scan(&[0], &[u8::MAX]).count());
            cluster.step_clock("c1", 3_700_000);
            cluster.restart("c1").await;
        }
        assert!(rows[0] > 400 && rows[2] <= rows[0], "{rows:?}");
    });
}

#[test]
fn a_deposed_leader_never_answers_with_an_old_version() {
    for seed in 0..6 {
        simulate(seed, async |world| {
            let cluster = Cluster::start(&world, 3).await;
            let map = two_groups(&cluster).await;
            let old = cluster.leader("c").await;
            let process = cluster.machine(&old).process;
            cluster.names("c").iter().for_each(|other| world.separate(&old, other));
            if seed > 0 {
                process.pause();
            }
            churn(&map, 3).await;
            // The queries are waiting when it wakes, before it has noticed anything.
            let stale = cluster.short_timeout_client(&old).map("default");
            let wake = async {
                sleep_ms(50).await;
                process.resume();
            };
            for answer in join(join_all((0..20).map(|_| stale.query())), wake).await.0 {
                assert_eq!(answer.map_err(|error| error.code), Err(Code::Unavailable));
            }
        });
    }
}

#[test]
fn a_failure_says_whether_the_write_may_have_happened() {
    simulate(4, async |world| {
        let cluster = Cluster::start(&world, 3).await;
        let leader = cluster.leader("c").await;
        let map = cluster.short_timeout_client(&leader).map("default");
        cluster.names("c").iter().filter(|name| **name != leader).for_each(|name| cluster.crash(name));
        // The first attempt enters the log. The later ones are turned away, which proves nothing about the first.
        assert!(map.join([("a", Group::default())]).await.unwrap_err().is_outcome_unknown());
        assert_eq!(map.join([("b", Group::default())]).await.unwrap_err().code, Code::Unavailable);
    });
}

#[test]
fn one_of_two_changes_on_the_same_version_wins_and_does_what_its_plan_showed() {
    simulate(5, async |world| {
        let map = two_groups(&Cluster::start(&world, 3).await).await;
        churn(&map, 6).await;
        let batch = |group| Batch::new().join(group, Group::default()).if_version(7);
        let plans = [map.plan(batch("x")).await.unwrap(), map.plan(batch("y")).await.unwrap()];
        let (won, lost): (Vec<_>, Vec<_>) =
            join_all(["x", "y"].map(|it| map.apply(batch(it)))).await.into_iter().partition(Result::is_ok);
        assert!(matches!(&won[..], [Ok(outcome)] if plans.contains(outcome)));
        assert!(matches!(&lost[..], [Err(error)] if error.code == Code::VersionConflict));
    });
}

#[test]
fn a_watch_has_no_gap_or_repeat_through_elections_while_another_is_not_read() {
    simulate(6, async |world| {
        let cluster = Cluster::start(&world, 3).await;
        let map = two_groups(&cluster).await;
        let mut reading = map.watch(Some(0)).await.unwrap();
        let mut idle = map.watch(Some(0)).await.unwrap();
        let changes = async {
            for _ in 0..4 {
                churn(&map, 25).await;
                cluster.restart(&cluster.leader("c").await).await;
            }
        };
        let read_all = async |watch: &mut shardwright_client::Watch| {
            for version in 1..=101 {
                assert_eq!(watch.next().await.unwrap().version, version);
            }
        };
        join(changes, read_all(&mut reading)).await;
        read_all(&mut idle).await;
    });
}

#[test]
fn at_the_edge_of_compaction_a_watch_gets_every_version_or_compacted() {
    simulate(7, async |world| {
        let cluster = Cluster::start(&world, 1).await;
        let map = two_groups(&cluster).await;
        churn(&map, 29).await;
        let rows = || cluster.machine("c1").disk.view().scan(&[0], &[255]).count();
        let kept = map.query_version(20).await.unwrap();
        let rows_before = rows();
        map.compact(20).await.unwrap();
        assert_eq!(map.watch(Some(19)).await.unwrap().next().await.unwrap().version, 20);
        assert_eq!(map.watch(Some(18)).await.err().unwrap().code, Code::Compacted);
        assert_eq!(map.query_version(19).await.unwrap_err().code, Code::Compacted);
        sleep_ms(1000).await;
        assert_eq!(rows(), rows_before - 19 + 1, "19 events go, and one checkpoint comes");
        cluster.restart("c1").await;
        assert_eq!(map.history(None, None).await.unwrap().events.len(), 11);
        assert_eq!(map.query_version(20).await.unwrap(), kept);
    });
}

#[test]
fn recreating_a_map_ends_its_watches_and_its_router_follows() {
    simulate(8, async |world| {
        let cluster = Cluster::start(&world, 1).await;
        let map = two_groups(&cluster).await;
        let mut watch = map.watch(None).await.unwrap();
        let mut router = map.router().await.unwrap();
        let old = map.query().await.unwrap();
        map.apply(Batch::new().move_shard(0, "b").update("b", Some(vec!["b:1".into()]), None)).await.unwrap();
        router.changed().await;
        assert_eq!(*router.route_shard(0).servers, ["b:1"]);
        watch.next().await.unwrap();

        map.delete().await.unwrap();
        cluster.client.create_map(NewMap::new("default", 10, Mode::Table).adopt(&old)).await.unwrap();
        assert!(matches!(watch.next().await.unwrap_err().code, Code::NotFound | Code::VersionConflict));
        assert_eq!(
            map.apply(Batch::new().rebalance().if_generation(old.generation)).await.unwrap_err().code,
            Code::VersionConflict
        );
        eventually("the router follows", async || {
            (router.route_shard(0).holder == old.shards[0]).then_some(())
        })
        .await;
        cluster.crash("c1");
        sleep_ms(5000).await;
        assert_eq!(
            router.route_shard(9).holder,
            old.shards[9],
            "it routes from its view while the controller is down"
        );
    });
}

#[test]
fn a_follower_that_missed_the_log_catches_up_by_snapshot() {
    simulate(9, async |world| {
        let cluster = Cluster::start(&world, 3).await;
        let map = two_groups(&cluster).await;
        let leader = cluster.leader("c").await;
        let behind = cluster.names("c").into_iter().find(|name| *name != leader).unwrap();
        cluster.crash(&behind);
        let first_reply = numbered_join(&cluster, 1, "z").await.unwrap();
        let early = map.query().await.unwrap();
        churn(&map, 400).await;
        assert!(cluster.machine(&leader).disk.log_len() < 300, "the log was not compacted");

        cluster.restart(&behind).await;
        cluster.assert_replicas_agree("c").await;
        crate::membership::transfer_to(&cluster, &behind).await;
        assert_eq!(
            cluster.short_timeout_client(&behind).map("default").query_version(2).await.unwrap(),
            early
        );
        assert_eq!(numbered_join(&cluster, 1, "z").await, Ok(first_reply));
        // It plans from a config that it loaded, and the others from one that they built up.
        map.apply(Batch::new().leave("a").join("y", Group::default().with_weight(3))).await.unwrap();
        cluster.assert_replicas_agree("c").await;
    });
}
