//! Shardwright at its defaults.

use std::{path::Path, time::Duration};

use anyhow::{Result, bail, ensure};
use shardwright_client::{Client, Group, Map, Mode, NewMap};
use shardwright_testkit::{Cluster, bootstrap, eventually, free_address};

use super::{
    Distance,
    driver::{Driver, Work},
    resp::{Primaries, Wait},
};

/// A controller of three nodes, and `groups` joined store groups of three, named from `g0` up.
pub async fn store(binary: &Path, groups: usize) -> Cluster {
    store_with(binary, groups, "").await
}

pub async fn store_with(binary: &Path, groups: usize, flags: &str) -> Cluster {
    let mut cluster = Cluster::start(binary, 3).await;
    let names = ["g0", "g1", "g2", "g3"];
    for group in &names[..groups] {
        cluster.add_store(group, 3, flags).await;
    }
    cluster.join_stores(&names[..groups]).await;
    cluster
}

/// A controller of one node, and one joined store group of three, named `g0`.
pub async fn store_at(binary: &Path, distance: Distance) -> Cluster {
    let mut cluster = Cluster::start(binary, 1).await;
    let ports = [(); 3].map(|()| free_address());
    let founders = bootstrap(&ports.each_ref().map(|port| distance.route_to(port)));
    let start = |(id, port)| {
        let redis = free_address();
        let words = format!(
            "store --group g0 --id {id} --bootstrap {founders} --listen {port} --redis {redis} --data-dir g0-{id}"
        );
        let mut command = distance.command(&cluster, binary);
        command.args(words.split_whitespace()).env("SHARDWRIGHT_ENDPOINTS", &cluster.addresses[0]);
        (cluster.spawn(&format!("g0-{id}"), command), redis)
    };
    let nodes = (1..).zip(&ports).map(start).collect();
    cluster.stores.insert("g0".to_owned(), nodes);
    cluster.until_whole("g0").await;
    cluster.join_stores(&["g0"]).await;
    cluster
}

/// A controller of one node, and a standalone store of three, named `g0`.
pub async fn standalone(binary: &Path, flags: &str) -> Cluster {
    let mut cluster = Cluster::start(binary, 1).await;
    cluster.add_store("g0", 3, &format!("--standalone {flags}")).await;
    cluster.join_stores(&[]).await;
    cluster
}

pub async fn primaries(cluster: &Cluster) -> Result<Primaries> {
    let mut addresses = Vec::new();
    for (group, nodes) in &cluster.stores {
        addresses.push(nodes[cluster.store_leader(group).await].1.clone());
    }
    let holders = cluster.client.map("kv").status().await?.holders;
    let places =
        holders.iter().flatten().filter_map(|holder| cluster.stores.keys().position(|it| *it == **holder));
    Ok(Primaries { addresses, places: places.collect(), wait: Wait::Never })
}

/// Waits for the merges that follow many writes or a move, so that they do not slow what is measured next.
/// `quiet` must be longer than the nodes wait before they begin those.
pub async fn until_quiet(cluster: &Cluster, quiet: Duration) -> Result<()> {
    let cpu = || cluster.stores.values().flatten().map(|(node, _)| node.cpu());
    for _ in 0..50 {
        let before: Vec<_> = cpu().collect();
        tokio::time::sleep(quiet).await;
        if cpu().zip(before).all(|(now, before)| now - before < quiet / 20) {
            return Ok(());
        }
    }
    bail!("a node stayed busy with no client; `perf top` shows with what")
}

/// A table map whose shards all start on `a`, and can be moved to `b`.
pub async fn table(cluster: &Cluster, shards: u32) -> Result<Map> {
    let name = format!("m{shards}");
    cluster.client.create_map(NewMap::new(&name, shards, Mode::Table)).await?;
    let map = cluster.client.map(name);
    map.join([("a", Group::default()), ("b", Group::default().with_weight(0))]).await?;
    Ok(map)
}

/// Moves one shard to and fro, or queries the newest config.
pub struct ControllerDriver {
    map: Map,
    shard: u32,
    is_on_a: bool,
    work: Work,
}

impl ControllerDriver {
    pub async fn connect(client: &Client, map: &Map, shard: usize, work: Work) -> Result<Self> {
        let map = client.map(map.name());
        let is_on_a = map.query().await?.shards[shard].as_deref() == Some("a");
        Ok(Self { map, shard: shard as u32, is_on_a, work })
    }
}

impl Driver for ControllerDriver {
    async fn request(&mut self, _: u32, _: &[u8]) -> Result<()> {
        if self.work == Work::Read {
            ensure!(self.map.query().await?.version > 0, "the map is empty");
            return Ok(());
        }
        self.is_on_a = !self.is_on_a;
        let outcome = self.map.move_shard(self.shard, if self.is_on_a { "a" } else { "b" }).await?;
        ensure!(outcome.changed, "a Move changed nothing");
        Ok(())
    }
}

/// The terms of the controller and of the first store group.
pub async fn terms(cluster: &Cluster) -> (u64, u64) {
    eventually("the terms are known", async || {
        let store = cluster.client.map("kv").status().await.ok()?.groups[0].report["term"].as_u64()?;
        Some((cluster.client.cluster().await.ok()?.term, store))
    })
    .await
}
