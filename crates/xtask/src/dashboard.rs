//! Sets up a cluster with something of everything in it, for `scripts/dashboard.cjs` to look at.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use shardwright_client::{Batch, Client, Group, Mode, NewMap};
use shardwright_testkit::{Authority, Cluster, Process, eventually, free_address};
use tokio::process::Command;

use crate::source;

const MARKUP: &str = "<img src=x onerror=alert(1)><b id=injected>";

pub async fn run(binary: &Path, screenshots: Option<PathBuf>) -> Result<()> {
    let mut cluster = Cluster::start(binary, 3).await;
    let batch = Batch::new().join("100", Group::new([MARKUP])).join("200", Group::new(["s2:80"]));
    cluster.client.map("default").apply(batch.reason(MARKUP)).await?;
    cluster.run("move 3 200 --pin").await;
    cluster.run("map create huge --shards 1048576").await;
    cluster.run("join a b c --map huge").await;
    for words in [
        "map create tenants --named --standbys 1",
        "join a b --map tenants",
        "shard add acme globex --map tenants",
        "map create zoned --shards 96 --standbys 1",
        "join a1 a2 --zone a --map zoned",
        "join b1 b2 --zone b --map zoned",
    ] {
        cluster.run(words).await;
    }
    store_in_motion(&mut cluster).await?;

    let guarded = free_address();
    let guarded_node = cluster.node("guarded", &format!("controller --listen {guarded} --token sesame"));
    cluster.run(&format!("status --endpoints {guarded} --token sesame")).await;
    let (upgrading, _upgrading_node) = half_upgraded(&cluster).await?;
    let (large, _large_node) = large_cluster(&cluster).await?;

    let store_follower = (cluster.store_leader("east-1").await + 1) % 3;
    let setting = json!({
        "binary": binary,
        "screenshots": screenshots,
        "markup": MARKUP,
        "address": cluster.addresses[0],
        "all": cluster.addresses.join(","),
        "guarded": guarded,
        "large": large,
        "upgrading": upgrading,
        "pids": {
            "controllers": cluster.controllers.iter().map(|it| it.id()).collect::<Vec<_>>(),
            "store": cluster.store_node("east-1", store_follower).id(),
            "guarded": guarded_node.id(),
        },
    });
    let mut node = Command::new("node");
    node.arg(source("crates/xtask/scripts/dashboard.cjs")).arg(setting.to_string());
    ensure!(node.status().await?.success(), "the dashboard failed a check");
    Ok(())
}

/// A controller on the directory that release 0.1 left.
async fn half_upgraded(cluster: &Cluster) -> Result<(String, Process)> {
    let mut tar = Command::new("tar");
    tar.arg("-xzf").arg(source("tests/formats/1/data.tar.gz")).arg("c").current_dir(cluster.path(""));
    ensure!(tar.status().await?.success(), "tar failed");
    let address = free_address();
    let node = cluster.node("c", &format!("controller --listen {address}"));
    cluster.run(&format!("status --endpoints {address}")).await;
    Ok((address, node))
}

/// A controller behind TLS, with thousands of maps.
async fn large_cluster(cluster: &Cluster) -> Result<(String, Process)> {
    let address = free_address();
    Authority::new().issue(&cluster.path(""), &[address.split(':').next().unwrap_or_default()], 2100);
    let tls = "--tls-ca ca.pem --tls-cert node.pem --tls-key node.key";
    let node = cluster.node("large", &format!("controller --listen {address} {tls}"));
    let client = Client::builder([&address]).tls_ca(cluster.path("ca.pem")).build()?;
    let create = |number| client.create_map(NewMap::new(format!("team-{number}"), 16, Mode::Table));
    // A debug build takes milliseconds for each. With many more waiting, a busy machine would outlast the client's patience.
    stream::iter(0..3000).map(create).buffer_unordered(8).try_collect::<Vec<_>>().await?;
    client.map("team-2999").join((0..250).map(|number| (format!("host-{number}"), Group::default()))).await?;
    Ok((address, node))
}

/// Three groups with data, and a fourth that copies its share in so slowly that it stays in the act.
async fn store_in_motion(cluster: &mut Cluster) -> Result<()> {
    cluster.run("map create kv --shards 256 --mode durable --max-handoffs 64").await;
    let archive = format!("--archive file://{}", cluster.path("archive").display());
    for (group, flags) in
        [("east-1", ""), ("east-2", &archive), ("west-1", ""), ("west-2", "--migration-rate 8KB")]
    {
        cluster.add_store(group, if group == "east-1" { 3 } else { 1 }, flags).await;
    }
    cluster.run("join east-1 east-2 --map kv --wait --reason launch").await;
    cluster.run("join west-1 --map kv --wait --reason expansion").await;
    cluster.run("move 17 west-1 --pin --map kv --wait --reason latency").await;
    cluster.run("map update kv --max-handoffs 6").await;
    let writer = async |first: usize| {
        let mut redis = cluster.redis();
        let value = "v".repeat(4000);
        for number in (first..4000).step_by(40) {
            ensure!(redis.call(&["SET", &format!("user:{number}"), &value]).await.is_ok());
        }
        Ok(())
    };
    futures::future::try_join_all((0..40).map(writer)).await?;
    cluster.run("join west-2 --map kv --reason capacity").await;
    let is_moving = async || cluster.client.map("kv").status().await.ok().filter(|it| it.in_flight > 0);
    eventually("shards are moving", is_moving).await;
    Ok(())
}
