//! Stock clients, at their defaults, must see no error through a join, a leave and a rolling restart.

use std::{
    cell::Cell,
    path::Path,
    process::{Command, Output},
};

use anyhow::{Result, ensure};
use futures::future::try_join;
use redis::{AsyncCommands, cluster::ClusterClient};
use shardwright_testkit::{Cluster, eventually};

use crate::source;

pub async fn clients(binary: &Path) -> Result<()> {
    let mut cluster = Cluster::start(binary, 1).await;
    cluster.run("map create kv --shards 32 --mode durable").await;
    for (group, nodes) in [("g1", 3), ("g2", 1), ("g3", 3)] {
        // A debug build on a busy machine must not mistake slowness for a failure.
        cluster.add_store(group, nodes, "--heartbeat 200ms").await;
    }
    cluster.join_stores(&["g1", "g2"]).await;
    let seed = cluster.stores["g1"][0].1.clone();
    tools(&seed).await?;

    let mut scripts =
        [("python3", "redis_py_load.py"), ("node", "ioredis_load.cjs")].map(|(program, script)| {
            let mut command = Command::new(program);
            command.arg(source("crates/xtask/scripts").join(script)).arg(&seed);
            cluster.spawn(program, command)
        });
    for script in &scripts {
        eventually("a script has started", async || (!script.log().is_empty()).then_some(())).await;
    }
    let is_over = Cell::new(false);
    let operator = async {
        cluster.run("join g3 --map kv --wait").await;
        cluster.run("leave g2 --map kv --wait").await;
        for (group, place) in
            ["g1", "g3"].into_iter().flat_map(|group| (0..3).map(move |place| (group, place)))
        {
            let Some((node, redis)) = cluster.stores.get_mut(group).map(|nodes| &mut nodes[place]) else {
                continue;
            };
            ensure!(node.terminate().await.success(), "{}", node.log());
            node.restart();
            let redis = redis.clone();
            eventually("the node listens", async || {
                shardwright_testkit::dial_tcp()(redis.clone()).await.ok()
            })
            .await;
            cluster.until_whole(group).await;
        }
        is_over.set(true);
        Ok(())
    };
    let (rounds, ()) = try_join(redis_crate_load(&seed, &is_over), operator).await?;
    println!("the redis crate: {rounds} rounds");
    for script in &mut scripts {
        ensure!(script.terminate().await.success(), "{}", script.log());
        println!("{}", script.log().lines().last().unwrap_or_default());
    }
    pipeline_without_quorum(&mut cluster, &seed).await?;
    println!("clients: 6 passed, 0 failed");
    Ok(())
}

/// One group's refusal must not make redis-py repeat the writes that another group has taken.
async fn pipeline_without_quorum(cluster: &mut Cluster, seed: &str) -> Result<()> {
    let router = cluster.client.map("kv").router().await?;
    let key_in = |group| {
        (0..).map(|it| format!("key{it}")).find(|key| router.route(key).holder.as_deref() == Some(group))
    };
    let [read, counted] = ["g3", "g1"].map(|group| key_in(group).unwrap_or_default());
    let mut command = Command::new("python3");
    command.arg(source("crates/xtask/scripts/redis_py_pipeline.py")).args([seed, &read, &counted]);
    let mut script = cluster.spawn("pipeline", command);
    eventually("the script has started", async || (!script.log().is_empty()).then_some(())).await;
    let leader = cluster.store_leader("g3").await;
    (1..3).for_each(|step| cluster.store_node("g3", (leader + step) % 3).kill());
    script.hang_up();
    ensure!(script.exited().await.success() && script.log().contains("Error"), "{}", script.log());
    let count = cluster.redis().run(&format!("GET {counted}")).await;
    ensure!(count == "$1", "one INCR gave {count:?}");
    Ok(())
}

async fn tools(seed: &str) -> Result<()> {
    let (host, port) = seed.split_once(':').unwrap_or_default();
    let said = |output: &Output| {
        String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
    };
    let check = async || {
        Command::new("valkey-cli")
            .args(["--cluster", "check", seed])
            .output()
            .ok()
            .filter(|it| it.status.success())
    };
    let checked = said(&eventually("valkey-cli --cluster check passes", check).await);
    ensure!(checked.contains("All 16384 slots covered") && checked.contains("All nodes agree"), "{checked}");

    let flags =
        ["-h", host, "-p", port, "--cluster", "-t", "set,get,incr,hset", "-n", "2000", "-r", "1000", "-q"];
    let output = Command::new("valkey-benchmark").args(flags).output()?;
    let is_clean = !said(&output).to_lowercase().contains("error")
        && said(&output).matches("requests per second").count() == 4;
    ensure!(output.status.success() && is_clean, "{}", said(&output));
    Ok(())
}

async fn redis_crate_load(seed: &str, is_over: &Cell<bool>) -> Result<u64> {
    let mut connection = ClusterClient::new([format!("redis://{seed}")])?.get_async_connection().await?;
    let mut rounds = 0;
    while !is_over.get() {
        let key = format!("rust:{}", rounds % 100);
        let counted: u64 = connection.incr(&key, 1).await?;
        let read: u64 = connection.get(&key).await?;
        ensure!(
            counted == rounds / 100 + 1 && read == counted,
            "{key} is {counted} and then {read} in round {rounds}"
        );
        rounds += 1;
    }
    Ok(rounds)
}
