//! Commands that a cluster client sends to every primary: each covers every key, or is refused.

use std::{collections::BTreeSet, time::Duration};

use futures::join;
use shardwright_client::Group;
use shardwright_sim::{Cluster, Faults, simulate};
use shardwright_testkit::Value;

use crate::sleep_ms;

const KEYS: usize = 48;

async fn fill(cluster: &Cluster) {
    let mut redis = cluster.redis();
    for key in 0..KEYS {
        assert_eq!(redis.run(&format!("SET key{key} v")).await, "+OK");
    }
}

async fn ask(cluster: &Cluster, group: &str, words: &str) -> Value {
    cluster.connect(&cluster.leader(group).await).unwrap().run(words).await
}

/// One group's part of a fan-out: the keys that it saw, or its error.
async fn visit(cluster: &Cluster, group: &str, command: &str, pause_ms: u64) -> Result<Vec<Value>, String> {
    let (mut keys, mut cursor) = (Vec::new(), "0".to_owned());
    loop {
        let reply = ask(cluster, group, &command.replace("CURSOR", &cursor)).await;
        match (reply.error(), reply.items()) {
            (Some(error), _) => return Err(error.to_owned()),
            (_, [next, page]) if command.starts_with("SCAN") => {
                keys.extend_from_slice(page.items());
                cursor = String::from_utf8_lossy(next.bytes().unwrap()).into();
            }
            (_, all) => keys.extend_from_slice(all),
        }
        sleep_ms(pause_ms).await;
        if cursor == "0" {
            return Ok(keys);
        }
    }
}

/// Gives how many keys it missed.
async fn fan_out(cluster: &Cluster, groups: &[&str], command: &str, pause_ms: u64) -> Result<usize, String> {
    let mut seen = BTreeSet::new();
    for group in groups {
        seen.extend(visit(cluster, group, command, pause_ms).await?);
    }
    if command != "FLUSHALL" {
        return Ok(KEYS - seen.len());
    }
    let (mut redis, mut left) = (cluster.redis(), 0);
    for key in 0..KEYS {
        left += usize::from(redis.run(&format!("EXISTS key{key}")).await == ":1");
    }
    Ok(left)
}

const COMMANDS: [&str; 3] = ["FLUSHALL", "KEYS *", "SCAN CURSOR COUNT 8"];

#[test]
fn a_fan_out_misses_no_key_whenever_a_rebalance_comes() {
    let (mut whole, mut refused) = (0, 0);
    for seed in 0..12 {
        simulate(seed, async |world| {
            let cluster = Cluster::with_store(&world, 6, &[("g1", 1), ("g2", 1), ("g3", 1)], 2).await;
            let (map, command) = (cluster.client.map("kv"), COMMANDS[seed as usize % 3]);
            fill(&cluster).await;
            world.set_faults(Faults { loss: 0.0, duplication: 0.02, delay: Duration::from_millis(5) });
            let operator = async {
                sleep_ms(world.pick(0..1500)).await;
                match world.chance(0.5) {
                    true => map.join([("g3", Group::default())]).await.unwrap(),
                    false => map.leave(["g2"]).await.unwrap(),
                };
                map.settled().await.unwrap();
            };
            match join!(fan_out(&cluster, &["g1", "g2"], command, world.pick(0..700)), operator).0 {
                Ok(missed) => (whole += 1, assert_eq!(missed, 0, "{command}, seed {seed}")),
                Err(error) => (
                    refused += 1,
                    assert!(error.starts_with("ERR") && error.contains("could miss"), "{error}"),
                ),
            };
        });
    }
    assert!(whole > 0 && refused > 0, "{whole} were whole, and {refused} refused");
}

#[test]
fn a_move_between_two_primaries_turns_is_refused_once_and_one_between_two_fan_outs_not_at_all() {
    simulate(1, async |world| {
        let cluster = Cluster::with_store(&world, 2, &[("g1", 1), ("g2", 1)], 2).await;
        let map = cluster.client.map("kv");
        let move_to = async |group| {
            map.move_shard(1, group).await.unwrap();
            map.settled().await.unwrap();
        };
        for command in COMMANDS {
            fill(&cluster).await;
            assert_eq!(fan_out(&cluster, &["g1", "g2"], command, 0).await, Ok(0));
            move_to("g1").await;
            fill(&cluster).await;
            assert_eq!(fan_out(&cluster, &["g1", "g2"], command, 0).await, Ok(0));
            move_to("g2").await;

            fill(&cluster).await;
            visit(&cluster, "g1", command, 0).await.unwrap();
            move_to("g1").await;
            assert!(
                visit(&cluster, "g2", command, 0).await.unwrap_err().contains("a shard has moved"),
                "{command}"
            );
            assert_eq!(fan_out(&cluster, &["g1", "g2"], command, 0).await, Ok(0));
            move_to("g2").await;
        }
    });
}

#[test]
fn a_follower_that_lags_counts_and_lists_what_its_leader_has() {
    simulate(2, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("g", 3)], 1).await;
        let leader = cluster.leader("g").await;
        let follower = cluster.names("g").into_iter().find(|name| *name != leader).unwrap();
        let [mut writer, mut reader] = [&leader, &follower].map(|name| cluster.connect(name).unwrap());
        for count in 1..=20 {
            assert_eq!(writer.run(&format!("SET {{foo}}{count} v")).await, "+OK");
            let counted = match count % 4 {
                0 => reader.run("DBSIZE").await.integer().unwrap() as usize,
                1 => reader.run("KEYS *").await.items().len(),
                2 => reader.run("SCAN 0 COUNT 99").await.items()[1].items().len(),
                _ => reader.run("CLUSTER COUNTKEYSINSLOT 12182").await.integer().unwrap() as usize,
            };
            assert_eq!(counted, count);
        }
        world.separate(&follower, &leader);
        assert_eq!(writer.run("SET late v").await, "+OK");
        assert_ne!(reader.run("DBSIZE").await, ":20");
    });
}

#[test]
fn a_watched_key_that_is_created_and_then_flushed_has_changed() {
    simulate(3, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("g", 1)], 1).await;
        let [mut watcher, mut other] = [(); 2].map(|()| cluster.connect("g1").unwrap());
        let many: String = (0..1100).map(|key| format!(" {{k}}{key} v")).collect();
        for (meanwhile, expected) in
            [("SET k v".to_owned(), "*-1"), (format!("MSET k v{many}"), "*-1"), ("SET x v".into(), "*[+OK]")]
        {
            assert_eq!(watcher.run("WATCH k").await, "+OK");
            assert_eq!([other.run(&meanwhile).await, other.run("FLUSHALL").await], ["+OK"; 2]);
            assert_eq!([watcher.run("MULTI").await, watcher.run("SET k mine").await], ["+OK", "+QUEUED"]);
            assert_eq!(watcher.run("EXEC").await, expected);
        }
    });
}
