//! Copies that are interrupted, ranges that are dropped meanwhile, and disks that are nearly full.

use std::time::Duration;

use shardwright_client::{Code, Group};
use shardwright_replica::disk::Disk;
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
    cluster.add_store(1, &[("a", 1), ("b", 3)], 1).await;
    let mut redis = cluster.redis();
    for hash in 0..HASHES {
        redis.run(&format!("HSET h{hash} a {value} b {value} c {value} d {value} e {value}")).await;
    }
    let batch = shardwright_client::Batch::new().leave("a").join("b", Group::default());
    cluster.client.map("kv").apply(batch).await.unwrap();
    cluster
}

async fn bytes_held_by(cluster: &Cluster, group: &str) -> usize {
    let rows = cluster.machine(&cluster.leader(group).await).disk.view();
    rows.scan(&[0], &[255]).map(|row| row.unwrap().1.len()).sum()
}

#[test]
fn a_copy_goes_on_from_where_it_was_after_each_election_in_the_target() {
    simulate(1, async |world| {
        let cluster = copying(&world).await;
        let started = world.now();
        for _ in 0..3 {
            sleep_ms(5000).await;
            let leader = cluster.leader("b").await;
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
        for _ in 0..80 {
            redis.run(&format!("SET k {}", "x".repeat(10_000))).await;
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
