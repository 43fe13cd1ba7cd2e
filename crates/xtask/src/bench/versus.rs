//! Throughput and latency, side by side with etcd and Valkey. Clients of all three go straight to the leader.

use std::path::Path;

use anyhow::Result;
use shardwright_testkit::{Cluster, Process};

use super::{
    latencies::compare_memory,
    load::{KEYS, Measured, ROUNDS, RUN, drive},
};
use crate::systems::{
    Distance, Driver, VALUE_BYTES, Work,
    etcd::Etcd,
    ours::{self, ControllerDriver},
    resp::Primaries,
    valkey::Valkey,
};

fn report(title: &str, names: &[&str], runs: &[Vec<Measured>]) {
    println!("{title}");
    let ours = Measured::median_of(&runs[0]);
    println!("  Shardwright: {ours}");
    for (name, theirs) in names.iter().zip(runs[1..].iter().map(|runs| Measured::median_of(runs))) {
        let rate = ours.per_second / theirs.per_second;
        let latency = ours.median.div_duration_f64(theirs.median);
        println!("  {name}: {theirs}; Shardwright has {rate:.2}x its rate and {latency:.2}x its median");
    }
}

async fn filled_etcd(cluster: &Cluster, distance: Distance) -> Result<Etcd> {
    let etcd = Etcd::start(cluster, distance).await;
    let writer = async |first| {
        let mut driver = etcd.connect(0, Work::Write);
        for number in (first..KEYS).step_by(64) {
            driver.request(number, &[0; VALUE_BYTES]).await?;
        }
        anyhow::Ok(())
    };
    futures::future::try_join_all((0..64).map(writer)).await?;
    Ok(etcd)
}

async fn drive_etcd(etcd: &Etcd, work: Work, clients: usize) -> Result<Measured> {
    let leader = etcd.leader().await;
    let run = drive(async |_| Ok(etcd.connect(leader, work)), clients, KEYS, RUN);
    Measured::with_cpu(&Vec::from_iter(&etcd.nodes), run).await
}

fn peak<'a>(nodes: impl IntoIterator<Item = &'a Process>) -> u64 {
    nodes.into_iter().map(|node| node.memory("VmHWM")).max().unwrap_or(0)
}

pub async fn store(binary: &Path, distance: Distance) -> Result<()> {
    let cluster = ours::store_at(binary, distance).await;
    let etcd = filled_etcd(&cluster, distance).await?;
    let valkey = Valkey::start(&cluster, distance).await;
    let store = ours::primaries(&cluster).await?;
    store.fill(KEYS).await?;
    valkey.primary.fill(KEYS).await?;
    let store_nodes: Vec<_> = cluster.stores["g0"].iter().map(|(node, _)| node).collect();
    let (write, read) = (("SET", Work::Write), ("GET", Work::Read));
    for ((title, work), clients, pipeline) in
        [(write, 256, 1), (write, 1, 1), (read, 64, 1), (write, 64, 16), (read, 64, 16)]
    {
        let drive_redis = async |primaries: &Primaries, nodes: &[&Process]| {
            let connect = async |_| {
                let mut driver = primaries.connect(work).await?;
                driver.pipeline = pipeline;
                Ok(driver)
            };
            Measured::with_cpu(nodes, drive(connect, clients, KEYS, RUN)).await
        };
        let mut runs = [(); 3].map(|()| Vec::new());
        for _ in 0..ROUNDS {
            runs[0].push(drive_redis(&store, &store_nodes).await?);
            runs[1].push(drive_redis(&valkey.primary, &Vec::from_iter(&valkey.nodes)).await?);
            if pipeline == 1 {
                runs[2].push(drive_etcd(&etcd, work, clients).await?);
            }
        }
        let peers = if pipeline == 1 { &["Valkey", "etcd"][..] } else { &["Valkey"] };
        report(
            &format!("Store {title}, clients: {clients}, commands in a request: {pipeline}"),
            peers,
            &runs,
        );
        if clients == 256 {
            let ours = peak(store_nodes.iter().copied());
            compare_memory(
                "the highest peak memory of a node, etcd and Shardwright",
                peak(&etcd.nodes),
                ours,
            );
            compare_memory("the same, Valkey and Shardwright", peak(&valkey.nodes), ours);
        }
    }
    Ok(())
}

pub async fn controller(binary: &Path) -> Result<()> {
    const CLIENTS: usize = 64;
    let cluster = Cluster::start(binary, 3).await;
    let etcd = filled_etcd(&cluster, Distance::Loopback).await?;
    let map = ours::table(&cluster, CLIENTS as u32).await?;
    let leader = &cluster.addresses[cluster.leader().await];
    for (title, peer, work) in [("Move", "etcd's put", Work::Write), ("Query", "etcd's get", Work::Read)] {
        let mut runs = [(); 2].map(|()| Vec::new());
        for _ in 0..ROUNDS {
            let connect = async |number| ControllerDriver::connect(leader, &map, number, work).await;
            let run = drive(connect, CLIENTS, KEYS, RUN);
            runs[0].push(Measured::with_cpu(&Vec::from_iter(&cluster.controllers), run).await?);
            runs[1].push(drive_etcd(&etcd, work, CLIENTS).await?);
        }
        report(&format!("Controller {title} on {CLIENTS} shards, clients: {CLIENTS}"), &[peer], &runs);
    }
    Ok(())
}
