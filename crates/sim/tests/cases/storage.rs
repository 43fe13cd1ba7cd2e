//! Copies that are interrupted, ranges that are dropped meanwhile, and disks that are nearly full.

use std::{cell::Cell, collections::BTreeSet, time::Duration};

use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use shardwright_client::{Batch, Code, Group};
use shardwright_replica::{Changes, Fault, disk::Disk};
use shardwright_sim::{Cluster, Hardware, World, simulate};
use shardwright_testkit::eventually;

use crate::sleep_ms;

const HASHES: usize = 40;
/// How long it takes to copy them all.
const COPY_TIME: Duration = Duration::from_secs(20);

/// Group `a` holds the only shard, and `b` has just begun to copy it.
async fn copying(world: &World) -> Cluster {
    let value = "x".repeat(10_000);
    let migration_rate = Some((HASHES * 5 * value.len()) as u64 / COPY_TIME.as_secs());
    let cluster = Cluster::start_on(world, 1, Hardware { migration_rate, ..Hardware::default() }).await;
    cluster.add_store(1, &[("a", 3), ("b", 3)], 1).await;
    let mut redis = cluster.redis();
    for hash in 0..HASHES {
        redis.run(&format!("HSET h{hash} a {value} b {value} c {value} d {value} e {value}")).await;
    }
    let batch = Batch::new().leave("a").join("b", Group::default());
    cluster.client.map("kv").apply(batch).await.unwrap();
    cluster
}

async fn bytes_held_by(cluster: &Cluster, group: &str) -> usize {
    let rows = cluster.machine(&cluster.leader(group).await).disk.view();
    rows.scan(&[0], &[255]).map(|row| row.unwrap().1.len()).sum()
}

#[test]
fn a_copy_goes_on_from_where_it_was_after_each_election_in_either_group() {
    simulate(1, async |world| {
        let cluster = copying(&world).await;
        let started = world.now();
        for group in ["a", "b", "a"] {
            sleep_ms(5000).await;
            let leader = cluster.leader(group).await;
            cluster.crash(&leader);
            sleep_ms(500).await;
            cluster.restart(&leader).await;
        }
        cluster.client.map("kv").settled().await.unwrap();
        // Starting again after the last crash would have taken 35 s of virtual time.
        assert!(world.now() - started < COPY_TIME * 5 / 4, "{:?}", world.now() - started);
        let mut redis = cluster.redis();
        for hash in 0..HASHES {
            assert_eq!(redis.run(&format!("HVALS h{hash}")).await.items().len(), 5);
        }
    });
}

#[test]
fn a_shard_whose_writes_never_pause_moves_with_all_of_them() {
    simulate(2, async |world| {
        let hardware = Hardware { log_bytes: 8 << 20, ..Hardware::default() };
        let cluster = Cluster::start_on(&world, 1, hardware).await;
        cluster.add_store(1, &[("a", 1), ("b", 1)], 1).await;
        // A slow target, so that each of its chunks is overtaken by more than a chunk of writes.
        cluster.machine("b1").disk.set_latency(Duration::from_millis(200));
        let (written, has_moved) = (Cell::new(0), Cell::new(false));
        let write = async {
            let mut redis = cluster.redis();
            while !has_moved.get() {
                let key = format!("{:16000}", written.get()).replace(' ', "k");
                assert_eq!(redis.call(&["SET", &key, &"v".repeat(64_000)]).await, "+OK");
                written.set(written.get() + 1);
            }
        };
        let hand_off = async {
            cluster.client.map("kv").join([("b", Group::default())]).await.unwrap();
            crate::hand_off(&cluster, "b").await;
            has_moved.set(true);
        };
        futures::future::join(write, hand_off).await;
        assert_eq!(cluster.connect("b1").unwrap().run("DBSIZE").await.integer(), Some(written.get()));
    });
}

#[test]
fn long_strings_that_are_overwritten_stay_whole_through_moves_a_growth_and_elections() {
    const KEYS: usize = 8;
    for seed in 0..3 {
        simulate(seed, async |world| {
            let cluster = Cluster::with_store(&world, 1, &[("a", 3), ("b", 3)], 1).await;
            let is_over = Cell::new(false);
            let write = async {
                let (mut redis, mut rng) = (cluster.redis(), SmallRng::seed_from_u64(seed));
                let mut values = vec![None::<Vec<u8>>; KEYS];
                while !is_over.get() {
                    let (place, length) = (rng.random_range(0..KEYS), rng.random_range(3000..60_000));
                    let key = format!("k{place}").into_bytes();
                    assert!(redis.call(&[b"GET", &key[..]]).await.bytes() == values[place].as_deref());
                    // Often it differs from the last in little but its length, and is logged as an edit.
                    let value = values[place].insert(vec![rng.random_range(0..2); length]);
                    value[rng.random_range(0..length)] = rng.random();
                    assert_eq!(redis.call(&[b"SET", &key[..], value]).await, "+OK");
                    sleep_ms(rng.random_range(0..30)).await;
                }
            };
            let disturb = async {
                let map = cluster.client.map("kv");
                let changes = [
                    Batch::new().leave("a").join("b", Group::default()),
                    Batch::new().grow(4),
                    Batch::new().join("a", Group::default()),
                ];
                for (change, group) in changes.into_iter().zip(["a", "b", "b"]) {
                    sleep_ms(500).await;
                    eventually("the change is taken", async || map.apply(change.clone()).await.ok()).await;
                    let leader = cluster.leader(group).await;
                    cluster.crash(&leader);
                    cluster.restart(&leader).await;
                    map.settled().await.unwrap();
                }
                sleep_ms(1000).await;
                is_over.set(true);
            };
            futures::future::join(write, disturb).await;
            cluster.until_no_leftovers(&["a", "b"]).await;
            for group in ["a", "b"] {
                cluster.assert_replicas_agree(group).await;
            }
        });
    }
}

#[test]
fn a_node_whose_state_is_damaged_copies_anothers_or_says_why_it_cannot() {
    for (seed, is_leader) in [(3, true), (4, false)] {
        simulate(seed, async |world| {
            let cluster = Cluster::with_store(&world, 1, &[("a", 3)], 1).await;
            let mut redis = cluster.redis();
            for key in 0..100 {
                redis.run(&format!("SET {key} {}", "x".repeat(500))).await;
            }
            sleep_ms(500).await;
            let leader = cluster.leader("a").await;
            let name = cluster.names("a").into_iter().find(|name| (*name == leader) == is_leader).unwrap();
            let machine = cluster.machine(&name);
            machine.disk.set_fault(Fault::DamagedState("a table is damaged".to_owned()));
            assert!(matches!(machine.node().failed().await, Fault::NeedsRefill(_)));

            let others: Vec<_> = cluster.names("a").into_iter().filter(|other| *other != name).collect();
            others.iter().for_each(|other| cluster.crash(other));
            let refusal = cluster.try_restart(&name).await.unwrap_err().to_string();
            assert!(
                refusal.contains("a table is damaged, and node") && refusal.contains("gave no copy"),
                "{refusal}"
            );
            for other in &others {
                cluster.restart(other).await;
            }
            assert_eq!(redis.run("SET later 1").await, "+OK");
            cluster.restart(&name).await;
            cluster.assert_replicas_agree("a").await;
            cluster.crash(&others[0]);
            assert_eq!(redis.run("INCR later").await, ":2");
        });
    }
}

#[test]
fn a_second_refill_copies_from_another_member_than_the_first() {
    simulate(5, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("a", 3)], 1).await;
        sleep_ms(500).await;
        let mark = [0xfe];
        for name in ["a2", "a3"] {
            let row = (Bytes::copy_from_slice(&mark), Bytes::from(name));
            cluster.machine(name).disk.commit(&[row].into_iter().collect()).unwrap();
        }
        let mut sources = Vec::new();
        for _ in 0..2 {
            let machine = cluster.machine("a1");
            machine.disk.set_fault(Fault::DamagedState("a table is damaged".to_owned()));
            machine.node().failed().await;
            cluster.restart("a1").await;
            sources.push(machine.disk.view().get(&mark).unwrap().unwrap());
        }
        assert_eq!(sources, ["a2", "a3"]);
    });
}

#[test]
fn hashes_that_are_deleted_during_a_copy_leave_no_rows_in_the_target() {
    for seed in 0..3 {
        simulate(seed, async |world| {
            let cluster = copying(&world).await;
            let mut redis = cluster.redis();
            sleep_ms(world.pick(2000..12_000)).await;
            for hash in 1..HASHES {
                assert_eq!(redis.run(&format!("DEL h{hash}")).await, ":1");
                sleep_ms(world.pick(0..100)).await;
            }
            cluster.crash(&cluster.leader("b").await);
            cluster.client.map("kv").settled().await.unwrap();
            sleep_ms(2000).await;
            assert_eq!(redis.run("HVALS h0").await.items().len(), 5);
            assert!((50_000..55_000).contains(&bytes_held_by(&cluster, "b").await));
            assert!(bytes_held_by(&cluster, "a").await < 5000);
        });
    }
}

#[test]
fn while_any_member_is_nearly_full_its_cluster_takes_only_reads_and_deletes() {
    simulate(2, async |world| {
        let cluster = Cluster::start(&world, 3).await;
        cluster.add_store(2, &[("a", 3)], 1).await;
        let map = cluster.client.map("kv");
        let mut redis = cluster.redis();
        for id in 1..=3 {
            let disks = [format!("a{id}"), format!("c{id}")].map(|name| cluster.machine(&name).disk.clone());
            assert!(redis.run("SET k v").await.is_ok());
            disks.iter().for_each(|disk| disk.set_nearly_full(true));
            let leader = cluster.leader("a").await;
            cluster.crash(&leader);
            cluster.restart(&leader).await;
            sleep_ms(3000).await;

            let refusal = format!("OOM the disk of node {id} is nearly full");
            assert!(redis.run("SET k w").await.error().unwrap().starts_with(&refusal));
            assert_eq!(redis.run("GET k").await, "$v");
            assert_eq!(redis.run("DEL k").await, ":1");
            assert_eq!(map.join([("b", Group::default())]).await.unwrap_err().code, Code::Conflict);
            assert_eq!(map.status().await.unwrap().groups[0].report["full_nodes"][0], id);

            disks.iter().for_each(|disk| disk.set_nearly_full(false));
            eventually("writes are taken", async || redis.run("SET k v").await.is_ok().then_some(())).await;
        }
    });
}

#[test]
fn an_idle_cluster_purges_its_log_but_keeps_what_a_stopped_follower_lacks() {
    simulate(3, async |world| {
        let cluster =
            Cluster::start_on(&world, 1, Hardware { log_bytes: 1 << 20, ..Hardware::default() }).await;
        cluster.add_store(1, &[("a", 3)], 1).await;
        let leader = cluster.leader("a").await;
        let follower = cluster.names("a").into_iter().find(|name| *name != leader).unwrap();
        cluster.crash(&follower);
        let mut redis = cluster.redis();
        for number in 0..80 {
            redis.run(&format!("SET k{number} {}", "x".repeat(10_000))).await;
        }
        sleep_ms(40_000).await;
        assert!(cluster.machine(&leader).disk.log_len() >= 80);
        cluster.restart(&follower).await;
        sleep_ms(40_000).await;
        for machine in cluster.names("a").iter().map(|name| cluster.machine(name)) {
            assert!(machine.disk.log_len() < 10 && machine.disk.snapshots_installed() == 0);
        }
    });
}

#[test]
fn a_follower_that_is_out_of_reach_does_not_make_the_log_grow() {
    simulate(3, async |world| {
        let cluster = Cluster::start(&world, 1).await;
        cluster.add_store(1, &[("a", 3)], 1).await;
        let leader = cluster.leader("a").await;
        world.separate(&cluster.names("a").into_iter().find(|name| *name != leader).unwrap(), "*");
        let (mut client, disk) = (cluster.connect(&leader).unwrap(), cluster.machine(&leader).disk);
        // The log's usual size is 4 writes, and it may be held for 128.
        for number in 0..120 {
            assert_eq!(client.run(&format!("SET k{number} {}", "x".repeat(4000))).await, "+OK");
            sleep_ms(300).await;
        }
        assert!(disk.log_len() < 40, "{}", disk.log_len());
        world.heal();
        cluster.assert_replicas_agree("a").await;
    });
}

#[test]
fn a_member_can_be_removed_while_the_replicas_are_compared() {
    simulate(1, async |world| {
        let cluster = Cluster::start(&world, 5).await;
        let name = cluster.leader("c").await;
        let followers: Vec<_> = cluster.names("c").into_iter().filter(|it| *it != name).collect();
        let (leader, slow) = (cluster.machine(&name), cluster.machine(&followers[0]));
        slow.process.pause();
        let removing = async {
            sleep_ms(50).await;
            let change = shardwright_replica::MemberChange::Remove(followers[1][1..].parse().unwrap());
            leader.node().change_members(change).await.unwrap();
            slow.process.resume();
        };
        let (_, hashes) = futures::join!(leader.node().audit(), removing).0.unwrap();
        assert!(
            hashes.len() == 5 && hashes.values().all(|hash| hash.is_ok() && *hash == hashes[&1]),
            "{hashes:?}"
        );
    });
}

#[test]
fn a_scrub_repairs_the_one_replica_that_differs_and_none_if_no_two_agree() {
    for (seed, is_leader) in [(5, true), (6, false)] {
        simulate(seed, async |world| {
            let hardware = Hardware { scrub_every: Some(Duration::from_secs(3)), ..Hardware::default() };
            let cluster = Cluster::start_on(&world, 1, hardware).await;
            cluster.add_store(1, &[("a", 3)], 1).await;
            let (mut redis, names) = (cluster.redis(), cluster.names("a"));
            redis.run("SET k v").await;
            let spoil = |name: &String| {
                let rows = [(vec![200].into(), Some(name.clone().into()))].into();
                cluster.machine(name).disk.commit(&Changes { rows, ..Default::default() }).unwrap();
            };
            let leader = cluster.leader("a").await;
            let name = names.iter().find(|name| (**name == leader) == is_leader).unwrap();
            spoil(name);
            assert!(matches!(cluster.machine(name).node().failed().await, Fault::NeedsRefill(_)));
            assert_eq!(redis.run("GET k").await, "$v");
            cluster.restart(name).await;
            cluster.assert_replicas_agree("a").await;

            names[..2].iter().for_each(spoil);
            sleep_ms(10_000).await;
            let (_, hashes) = cluster.machine(&cluster.leader("a").await).node().audit().await.unwrap();
            let distinct: BTreeSet<_> = hashes.into_values().flatten().collect();
            assert_eq!(distinct.len(), 3, "all three are up, and still differ");
        });
    }
}
