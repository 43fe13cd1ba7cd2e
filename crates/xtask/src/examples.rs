//! Runs the examples as their readers would, and checks what they promise.

use std::{path::Path, process::Command};

use anyhow::{Result, ensure};
use shardwright_testkit::{Cluster, eventually, free_address};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

use crate::source;

pub async fn run(built: &Path) -> Result<()> {
    let cluster = Cluster::start(built.join("shardwright"), 1).await;
    counter(&cluster, built).await?;
    python(&cluster).await?;
    println!("examples: 2 passed, 0 failed");
    Ok(())
}

async fn ask(address: &str, key: &str) -> Result<String> {
    let mut socket = BufReader::new(TcpStream::connect(address).await?);
    let mut reply = String::new();
    socket.write_all(format!("{key}\n").as_bytes()).await?;
    socket.read_line(&mut reply).await?;
    Ok(reply.trim_end().to_owned())
}

async fn counter(cluster: &Cluster, built: &Path) -> Result<()> {
    cluster.run("map create counters --shards 16 --mode leased").await;
    let addresses = [free_address(), free_address()];
    let mut workers = [0, 1].map(|place| {
        let mut command = Command::new(built.join("examples/counter"));
        command
            .args([&format!("w{place}"), &addresses[place]])
            .env("SHARDWRIGHT_ENDPOINTS", &cluster.addresses[0]);
        cluster.spawn(&format!("counter{place}"), command)
    });
    cluster.until_shared_by("counters", 2).await;
    let holder =
        usize::from(cluster.client.map("counters").locate("apples").await?.servers[0] == addresses[1]);
    let redirect = format!("ask {}", addresses[holder]);
    eventually("the other redirects", async || {
        ask(&addresses[1 - holder], "apples").await.ok().filter(|it| *it == redirect)
    })
    .await;
    ensure!(
        ask(&addresses[holder], "apples").await? == "count 1"
            && ask(&addresses[holder], "apples").await? == "count 2"
    );
    ensure!(workers[holder].terminate().await.success());
    ensure!(ask(&addresses[1 - holder], "apples").await? == "count 1", "the shard was not handed off");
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
