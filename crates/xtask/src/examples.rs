//! Runs the worker that uses no library as its readers would, and checks what it promises. The other examples are drilled.

use std::{path::Path, process::Command};

use anyhow::{Result, ensure};
use shardwright_testkit::{Cluster, eventually};

use crate::source;

pub async fn run(built: &Path) -> Result<()> {
    let cluster = Cluster::start(built.join("shardwright"), 1).await;
    python(&cluster).await?;
    println!("the fence held");
    Ok(())
}

async fn python(cluster: &Cluster) -> Result<()> {
    cluster.run("map create ticks --shards 8 --mode leased --lease 2s").await;
    let database = cluster.path("ticks.db");
    let [mut a, mut b] = ["a", "b"].map(|group| {
        let mut command = Command::new("python3");
        command
            .arg(source("examples/worker.py"))
            .arg(group)
            .arg(&database)
            .env("SHARDWRIGHT_ENDPOINTS", &cluster.addresses[0]);
        cluster.spawn(group, command)
    });
    cluster.until_shared_by("ticks", 2).await;
    for group in ["a", "b"] {
        cluster.run(&format!("move 7 {group} --map ticks --wait")).await;
        let has_written = async || check_fence(&database).arg(group).status().ok().filter(|it| it.success());
        eventually("shard 7's holder has written", has_written).await;
    }
    // A worker that is stopped in the middle of a write holds SQLite's lock, so the other may lose its lease too.
    a.pause();
    let has_expired = async || {
        let status = cluster.client.map("ticks").status().await.ok()?;
        status.groups.iter().all(|group| *group.name != *"a").then_some(())
    };
    eventually("the stopped worker's lease expires", has_expired).await;
    a.resume();
    cluster.until_shared_by("ticks", 2).await;
    ensure!(b.terminate().await.success(), "{}", b.log());
    cluster.until_shared_by("ticks", 1).await;
    ensure!(a.terminate().await.success(), "{}", a.log());

    ensure!(check_fence(&database).status()?.success(), "the fence did not hold");
    Ok(())
}

fn check_fence(database: &Path) -> Command {
    let mut command = Command::new("python3");
    command.arg(source("crates/xtask/scripts/check_fence.py")).arg(database);
    command
}
