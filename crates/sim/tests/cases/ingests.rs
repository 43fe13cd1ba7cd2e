//! Shards whose rows go straight to the tables of their target.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    sync::Arc,
    time::Duration,
};

use shardwright_client::{Batch, Group};
use shardwright_host::Bug;
use shardwright_replica::{
    MemberChange, MemberError, Origin,
    backup::{Restore, Source},
    disk::{Disk, MemoryDisk},
};
use shardwright_sim::{Cluster, Faults, Hardware, Process, World, catch, simulate};
use shardwright_testkit::{eventually, guarantee, history::VIOLATION};

use crate::sleep_ms;

const KEYS: usize = 300;

/// Two values of one key differ so little that a write would be logged as an edit.
fn value(version: u64) -> String {
    format!("{version:02000}")
}

/// Every third key is a hash, whose deletion drops a range of rows.
fn set(key: usize, value: &str) -> String {
    if key.is_multiple_of(3) { format!("HSET {key} field {value}") } else { format!("SET {key} {value}") }
}

fn get(key: usize) -> String {
    if key.is_multiple_of(3) { format!("HGET {key} field") } else { format!("GET {key}") }
}

/// Group `a` holds the only shard, which makes about 20 pieces, and `b` is a spare.
async fn filled(world: &World, hardware: Hardware) -> Cluster {
    let cluster = Cluster::start_on(world, 1, Hardware { log_bytes: 128 << 10, ..hardware }).await;
    cluster.add_store(1, &[("a", 1), ("b", 3)], 1).await;
    let mut redis = cluster.redis();
    for key in 0..KEYS {
        assert_eq!(redis.run(&set(key, &value(0))).await.error(), None);
    }
    cluster
}

async fn move_to_b(cluster: &Cluster) {
    let map = cluster.client.map("kv");
    map.apply(Batch::new().leave("a").join("b", Group::default())).await.unwrap();
    map.settled().await.unwrap();
}

fn ingests(cluster: &Cluster) -> Vec<usize> {
    cluster.names("b").iter().map(|name| cluster.machine(name).disk.ingests()).collect()
}

fn keys_on(disk: &MemoryDisk) -> usize {
    disk.view().scan(&[0], &[255]).filter(|row| row.as_ref().unwrap().1.len() > 2000).count()
}

#[test]
fn a_shard_bypasses_the_log_unless_a_member_is_down_or_there_is_an_archive_or_a_rate_limit() {
    let usual = Hardware::default();
    for (hardware, is_one_down, is_direct) in [
        (usual, false, true),
        (usual, true, false),
        (Hardware { archive_keep: Some(Duration::from_secs(60)), ..usual }, false, false),
        (Hardware { migration_rate: Some(1 << 20), ..usual }, false, false),
    ] {
        simulate(1, async |world| {
            let cluster = filled(&world, hardware).await;
            if is_one_down {
                cluster.crash("b3");
                sleep_ms(1000).await;
            }
            move_to_b(&cluster).await;
            assert!(ingests(&cluster).iter().all(|&count| if is_direct { count > 15 } else { count == 0 }));
            let disk = cluster.machine(&cluster.leader("b").await).disk;
            assert_eq!(keys_on(&disk), KEYS);
            assert!(!is_direct || disk.usage().log_bytes < 20_000);
        });
    }
}

/// Moves the shard while keys change, messages come twice, and the target's nodes lose power. Gives what went wrong.
fn move_under_faults(seed: u64, bug: Option<Bug>) -> Result<u64, String> {
    Bug::plant(bug);
    let ended = catch(|| {
        simulate(seed, async |world| {
            let cluster = filled(&world, Hardware::default()).await;
            let expected =
                RefCell::new((0..KEYS).map(|key| (key, Some(value(0)))).collect::<BTreeMap<_, _>>());
            let (has_moved, mut redis) = (Cell::new(false), cluster.redis());
            let write = async {
                for number in (1..).take_while(|_| !has_moved.get()) {
                    let (key, new) = (world.pick(0..KEYS), world.chance(0.6).then(|| value(number)));
                    let write = new.as_ref().map_or(format!("DEL {key}"), |new| set(key, new));
                    let reply = redis.run(&format!("ONCE writer {number} {write}")).await;
                    assert_eq!(reply.error(), None);
                    expected.borrow_mut().insert(key, new);
                    sleep_ms(20).await;
                }
            };
            let disturb = async {
                for _ in 0..4 {
                    sleep_ms(world.pick(100..400)).await;
                    let leader = cluster.leader("b").await;
                    // The worst moment is when rows have been ingested, and their cursor is not yet logged.
                    let before = ingests(&cluster);
                    while ingests(&cluster) == before && !has_moved.get() {
                        sleep_ms(1).await;
                    }
                    cluster
                        .restart(&if world.chance(0.7) { leader } else { world.choose(&cluster.names("b")) })
                        .await;
                }
            };
            let audit = async {
                while !has_moved.get() {
                    cluster.audit("b").await;
                    sleep_ms(30).await;
                }
            };
            let hand_off = async {
                world.set_faults(Faults { loss: 0.0, duplication: 0.2, delay: Duration::from_millis(5) });
                move_to_b(&cluster).await;
                has_moved.set(true);
            };
            futures::join!(write, disturb, audit, hand_off);
            world.set_faults(Faults::default());
            cluster.assert_replicas_agree("b").await;
            for (key, value) in expected.take() {
                let found = redis.run(&get(key)).await;
                guarantee!(
                    "linearizable",
                    found.bytes() == value.as_deref().map(str::as_bytes),
                    "key {key} is not as it was written"
                );
            }
            assert!(ingests(&cluster).iter().any(|&count| count > 0));
        })
    });
    Bug::plant(None);
    ended
}

#[test]
fn replicas_end_equal_and_whole_whichever_ingests_failed_or_came_late() {
    (0..12).for_each(|seed| assert_eq!(move_under_faults(seed, None).err(), None, "seed {seed}"));
    for bug in [Bug::IngestLate, Bug::ForgetFailedIngest] {
        let is_caught = |seed| move_under_faults(seed, Some(bug)).is_err_and(|it| it.contains(VIOLATION));
        assert!((0..12).any(is_caught), "{bug:?}");
    }
}

#[test]
fn a_new_member_and_a_restore_get_the_rows_that_the_log_lacks() {
    simulate(2, async |world| {
        let cluster = filled(&world, Hardware::default()).await;
        move_to_b(&cluster).await;
        cluster.install("b", 4, Origin::Learner).await;
        let leader = cluster.machine(&cluster.leader("b").await);
        let survivor = leader.disk.copy();
        leader.node().change_members(MemberChange::Add(4, "b4:7400".to_owned())).await.unwrap();
        cluster.assert_replicas_agree("b").await;
        assert_eq!(keys_on(&cluster.machine("b4").disk), KEYS);

        let (host, target) = (Process::new(&world, "restore").host(), MemoryDisk::default());
        let (source, founders) = (Source::Node(Arc::new(survivor)), BTreeMap::new());
        shardwright_store::restore(Restore {
            host,
            source,
            target: Arc::new(target.clone()),
            id: 1,
            founders,
        })
        .unwrap();
        assert_eq!(keys_on(&target), KEYS);
    });
}

#[test]
fn a_new_member_that_a_later_leader_sends_the_whole_log_copies_the_rows_that_it_lacks() {
    simulate(5, async |world| {
        let cluster = filled(&world, Hardware::default()).await;
        move_to_b(&cluster).await;
        let first = cluster.leader("b").await;
        cluster.install("b", 4, Origin::Learner).await;
        let leader = cluster.machine(&first);
        let cut_off = async {
            sleep_ms(8).await;
            world.separate("b4", "*");
        };
        let adding = leader.node().change_members(MemberChange::Add(4, "b4:7400".to_owned()));
        assert!(matches!(futures::join!(adding, cut_off).0, Err(MemberError::Unfinished(_))));
        cluster.crash(&first);
        world.heal();
        eventually("it has met the ingest", async || cluster.machine("b4").needs_refill().then_some(()))
            .await;
        cluster.restart("b4").await;
        cluster.restart(&first).await;
        cluster.assert_replicas_agree("b").await;
        assert_eq!(keys_on(&cluster.machine("b4").disk), KEYS);
    });
}

#[test]
fn a_member_from_an_older_disk_copies_the_rows_that_it_has_lost() {
    for (bug, keys) in [(None, KEYS), (Some(Bug::IgnoreReceipt), 0)] {
        simulate(3, async |world| {
            let cluster = filled(&world, Hardware::default()).await;
            let leader = cluster.leader("b").await;
            let name = cluster.names("b").into_iter().find(|name| *name != leader).unwrap();
            let before = cluster.machine(&name).disk.copy();
            move_to_b(&cluster).await;
            Bug::plant(bug);
            cluster.roll_back(&name, &before);
            cluster.restart(&name).await;
            let serves = async || {
                if cluster.machine(&name).needs_refill() {
                    cluster.restart(&name).await;
                }
                cluster.machine(&name).inventory().served.into_keys().next()
            };
            eventually("it has caught up", serves).await;
            assert_eq!(keys_on(&cluster.machine(&name).disk) / 100, keys / 100);
            Bug::plant(None);
        });
    }
}

#[test]
fn the_log_that_an_archive_could_take_ends_before_an_ingest() {
    simulate(4, async |world| {
        let cluster = filled(&world, Hardware::default()).await;
        move_to_b(&cluster).await;
        let leader = cluster.machine(&cluster.leader("b").await);
        let all = 1..shardwright_replica::applied_index(&leader.disk.view()).unwrap() + 1;
        let saved = leader.node().tap().entries(all.clone(), usize::MAX).unwrap();
        let logged = leader.node().logged(all, usize::MAX).unwrap();
        assert!(!saved.is_empty() && saved.len() + ingests(&cluster)[0] < logged.len());
    });
}

#[test]
fn a_member_takes_no_rows_until_its_log_has_the_start_of_their_copy() {
    simulate(6, async |world| {
        let cluster = filled(&world, Hardware::default()).await;
        let leader = cluster.leader("b").await;
        let disk = cluster.machine(&cluster.names("b").into_iter().find(|it| *it != leader).unwrap()).disk;
        let before = disk.log_len();
        disk.set_latency(Duration::from_millis(600));
        let watch = async {
            eventually("it has taken a piece", async || (disk.ingests() > 0).then_some(())).await;
            disk.set_latency(Duration::from_millis(1));
            assert!(disk.log_len() > before);
        };
        futures::join!(move_to_b(&cluster), watch);
    });
}
