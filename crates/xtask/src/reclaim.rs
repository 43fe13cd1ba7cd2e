//! Writes data, deletes it in each way that there is, and waits for the idle node to give the disk back.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use shardwright_client::{Batch, Group};
use shardwright_testkit::Cluster;
use tokio::{sync::Mutex, time::sleep};

const VALUE_BYTES: usize = 100_000;
const SMALL_BYTES: u64 = 128 << 20;
/// Only a node that never frees its disk takes this long.
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Copy)]
enum Deletion {
    Flushall,
    Del,
    Expiry,
    HandOff,
    Compact,
}

/// What the files under `path` take on the disk.
pub fn disk_bytes(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| disk_bytes(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |file| file.blocks() * 512),
    }
}

pub async fn run(binary: &Path, megabytes: usize) -> Result<()> {
    use Deletion::*;
    // The cases write in turn, and wait side by side.
    let turn = Mutex::new(());
    let case = async |deletion| {
        let writing = turn.lock().await;
        let mut cluster = Cluster::start(binary, 1).await;
        let (node, before) = match deletion {
            Compact => ("c1", compact_history(&cluster).await?),
            _ => ("a-1", delete_keys(&mut cluster, megabytes * 1_000_000 / VALUE_BYTES, deletion).await?),
        };
        drop(writing);
        let deleted = Instant::now();
        while disk_bytes(&cluster.path(node)) >= SMALL_BYTES {
            ensure!(
                deleted.elapsed() < PATIENCE,
                "{deletion:?}: {} MiB stay",
                disk_bytes(&cluster.path(node)) >> 20
            );
            sleep(Duration::from_millis(500)).await;
        }
        ensure!(before > SMALL_BYTES, "{deletion:?}: there were only {before} bytes to free");
        println!("{deletion:?}: from {} MiB to under 128 MiB in {:.0?}", before >> 20, deleted.elapsed());
        Ok(())
    };
    let cases = try_join_all([Flushall, Del, Expiry, HandOff, Compact].map(case)).await?;
    println!("reclaim: {} passed, 0 failed", cases.len());
    Ok(())
}

/// Gives the size of the node's directory before the deletion.
async fn delete_keys(cluster: &mut Cluster, keys: usize, deletion: Deletion) -> Result<u64> {
    cluster.run("map create kv --shards 1 --mode durable").await;
    for group in ["a", "b"] {
        cluster.add_store(group, 1, "").await;
    }
    cluster.join_stores(&["a"]).await;
    let mut redis = cluster.redis();
    let mut value = vec![0; VALUE_BYTES];
    // One value serves for all, because it is longer than the distance over which compression finds repeats.
    rand::fill(&mut value[..]);
    for key in 0..keys {
        ensure!(redis.call(&[b"SET", key.to_string().as_bytes(), &value]).await.is_ok());
    }
    let before = disk_bytes(&cluster.path("a-1"));
    let commands = match deletion {
        Deletion::Del => (0..keys).map(|key| format!("DEL {key}")).collect(),
        Deletion::Expiry => (0..keys).map(|key| format!("PEXPIRE {key} 100")).collect(),
        Deletion::Flushall => vec!["FLUSHALL".to_owned()],
        _ => {
            cluster.client.map("kv").apply(Batch::new().leave("a").join("b", Group::default())).await?;
            cluster.client.map("kv").settled().await?;
            Vec::new()
        }
    };
    for command in commands {
        ensure!(redis.run(&command).await.error().is_none(), "{command} failed");
    }
    Ok(before)
}

/// Gives the size of the controller's directory before the compaction.
async fn compact_history(cluster: &Cluster) -> Result<u64> {
    let map = cluster.client.map("default");
    let servers = || (0..16).map(|_| format!("{:0200x}:80", rand::random::<u128>())).collect::<Vec<_>>();
    let mut version = 0;
    while disk_bytes(&cluster.path("c1/state")) < 2 * SMALL_BYTES {
        let names: Vec<_> = (0..200).map(|number| format!("g{number}")).collect();
        map.join(names.iter().map(|name| (name.as_str(), Group::new(servers())))).await?;
        version = map.leave(names.iter().map(String::as_str)).await?.version;
    }
    let before = disk_bytes(&cluster.path("c1"));
    cluster.run(&format!("compact --before {version}")).await;
    Ok(before)
}
