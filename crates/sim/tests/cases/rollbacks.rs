//! Nodes that start from older copies of their disks.

use futures::FutureExt;
use shardwright_client::Group;
use shardwright_replica::{Fault, disk::MemoryDisk};
use shardwright_sim::{Cluster, Hardware, World, simulate};
use shardwright_testkit::eventually;

use crate::sleep_ms;

async fn write(cluster: &Cluster, prefix: &str, count: u32) {
    for number in 0..count {
        cluster.client.map("default").join([(format!("{prefix}{number}"), Group::default())]).await.unwrap();
    }
}

/// c3 is down and lacks 20 writes that c1 and c2 have. This gives c2's disk from before those.
async fn with_one_stale_node(world: &World, hardware: Hardware) -> (Cluster, MemoryDisk) {
    let cluster = Cluster::start_on(world, 3, hardware).await;
    write(&cluster, "early", 2).await;
    sleep_ms(500).await;
    let copy = cluster.machine("c2").disk.copy();
    cluster.crash("c3");
    write(&cluster, "late", 20).await;
    sleep_ms(500).await;
    (cluster, copy)
}

#[test]
fn a_follower_catches_up_from_an_older_disk() {
    for log_bytes in [1 << 10, 1 << 20] {
        simulate(1, async |world| {
            let cluster = Cluster::start_on(&world, 3, Hardware { log_bytes, ..Hardware::default() }).await;
            let leader = cluster.leader("c").await;
            let follower = cluster.names("c").into_iter().find(|name| *name != leader).unwrap();
            let copy = cluster.machine(&follower).disk.copy();
            write(&cluster, "g", 40).await;
            cluster.roll_back(&follower, &copy);
            cluster.restart(&follower).await;
            assert!(cluster.machine(&follower).node().check_ready().is_err());
            // With no write to prompt it.
            eventually("it is ready", async || cluster.machine(&follower).node().check_ready().ok()).await;
            cluster.assert_replicas_agree("c").await;
            assert_eq!(cluster.leader("c").await, leader);
        });
    }
}

#[test]
fn a_node_that_has_been_told_what_it_lacks_helps_no_stale_node_to_lead() {
    for seed in 0..4 {
        simulate(seed, async |world| {
            let (cluster, copy) = with_one_stale_node(&world, Hardware::default()).await;
            cluster.roll_back("c2", &copy);
            // c1 no longer leads, so it can only answer when it is asked.
            cluster.restart("c1").await;
            cluster.restart("c2").await;
            sleep_ms(50).await;
            cluster.crash("c1");
            cluster.restart("c3").await;
            for _ in 0..50 {
                sleep_ms(100).await;
                assert_eq!(cluster.apparent_leader("c"), None);
            }
            cluster.restart("c1").await;
            assert_eq!(cluster.client.map("default").query().await.unwrap().version, 22);
            cluster.assert_replicas_agree("c").await;
        });
    }
}

#[test]
fn a_node_with_writes_that_its_new_leader_lacks_keeps_them_and_stops() {
    // The seeds vary who leads in each history, and the sizes whether the leader sends entries or a snapshot.
    for (seed, (log_bytes, later_writes)) in
        (0..12).zip([(1 << 20, 0), (1 << 20, 40), (1 << 10, 60)].into_iter().cycle())
    {
        simulate(seed, async |world| {
            let (cluster, copy) =
                with_one_stale_node(&world, Hardware { log_bytes, ..Hardware::default() }).await;
            cluster.crash("c1");
            cluster.roll_back("c2", &copy);
            for name in ["c2", "c3"] {
                cluster.restart(name).await;
            }
            cluster.leader("c").await;
            write(&cluster, "other", later_writes).await;

            let entries = cluster.machine("c1").disk.log_len();
            for _ in 0..2 {
                cluster.restart("c1").await;
                let fault =
                    eventually("it stops", async || cluster.machine("c1").node().failed().now_or_never())
                        .await;
                assert!(matches!(fault, Fault::Diverged(_)), "{fault}");
            }
            let disk = cluster.machine("c1").disk;
            assert!(disk.log_len() == entries || log_bytes < 1 << 20, "seed {seed}");
        });
    }
}

#[test]
fn a_group_that_is_rolled_back_past_a_hand_off_serves_nothing_until_that_is_accepted() {
    for (nodes, rolled_back) in [(1, "a"), (1, "b"), (3, "a")] {
        simulate(1, async |world| {
            let cluster = Cluster::start(&world, 1).await;
            cluster.add_store(2, &[("a", nodes), ("b", nodes)], 2).await;
            let map = cluster.client.map("kv");
            // `b` is in shard 0, and `a` in shard 1.
            assert_eq!(map.locate(b"b").await.unwrap().holder.as_deref(), Some("a"));
            let mut redis = cluster.redis();
            for key in ["a", "b"] {
                redis.run(&format!("SET {key} old")).await;
            }
            sleep_ms(500).await;
            let names = cluster.names(rolled_back);
            let copies: Vec<_> = names.iter().map(|name| cluster.machine(name).disk.copy()).collect();
            map.move_shard(0, "b").await.unwrap();
            map.settled().await.unwrap();
            for key in ["a", "b"] {
                redis.run(&format!("SET {key} new")).await;
            }

            names.iter().zip(&copies).for_each(|(name, copy)| cluster.roll_back(name, copy));
            for name in &names {
                cluster.restart(name).await;
            }
            for command in ["GET a", "GET b", "SET b lost", "KEYS *"].repeat(2) {
                for name in &names {
                    let reply = cluster.connect(name).unwrap().run(command).await;
                    let is_followers_scan =
                        command == "KEYS *" && cluster.apparent_leader(rolled_back).as_ref() != Some(name);
                    assert!(
                        reply.error().is_some() || is_followers_scan,
                        "{command} on {name} gave {reply:?}"
                    );
                }
            }
            let verdict = async || Some(map.status().await.ok()?.verdict);
            let is_broken = |it: &String| it.starts_with(&format!("Broken: {rolled_back} was rolled back"));
            eventually("status says so", async || verdict().await.filter(is_broken)).await;

            for name in &names {
                cluster.accept_rollback(name).await;
            }
            eventually("it serves", async || verdict().await.filter(|it| it.starts_with("Settled"))).await;
            let expected = if rolled_back == "a" { ["$new", "$new"] } else { ["$old", "$-1"] };
            assert_eq!([redis.run("GET a").await, redis.run("GET b").await], expected);
            map.move_shard(0, "a").await.unwrap();
            map.settled().await.unwrap();
            cluster.until_no_leftovers(&["a", "b"]).await;
        });
    }
}
