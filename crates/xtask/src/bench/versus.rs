//! Throughput and latency, side by side with etcd, Valkey, Kvrocks and the floor. All clients go straight to the leader.

use std::path::Path;

use anyhow::Result;
use shardwright_client::Client;
use shardwright_testkit::{Cluster, Process};

use super::{
    latencies::compare_memory,
    load::{KEYS, Measured, ROUNDS, RUN, drive},
};
use crate::systems::{
    Distance, Driver, VALUE_BYTES, Work,
    bare::Bare,
    etcd::Etcd,
    kvrocks::Kvrocks,
    ours::{self, ControllerDriver},
    resp::Primaries,
    valkey::Valkey,
};

const GRPC_CONNECTIONS: usize = 4;

/// The first of `runs` are the store's.
pub fn report(title: &str, names: &[&str], runs: &[Vec<Measured>]) {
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
    // gRPC multiplexes, and etcd is fastest when its clients share a few connections.
    let connections = [(); GRPC_CONNECTIONS].map(|()| etcd.connect(leader, work));
    let run = drive(async |client| Ok(connections[client % GRPC_CONNECTIONS].clone()), clients, KEYS, RUN);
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
    let kvrocks = Kvrocks::start(&cluster, distance).await;
    kvrocks.primary.fill(KEYS).await?;
    let bare = Bare::start(&cluster, distance).await?;
    let store_nodes: Vec<_> = cluster.stores["g0"].iter().map(|(node, _)| node).collect();
    let (write, read) = (("SET", Work::Write), ("GET", Work::Read));
    for ((title, work), clients, pipeline) in
        [(write, 256, 1), (write, 64, 1), (write, 1, 1), (read, 64, 1), (write, 64, 16)]
    {
        let drive_redis = async |primaries: &Primaries, nodes: &[&Process]| {
            let connect = async |_| {
                let mut driver = primaries.connect(work).await?;
                driver.pipeline = pipeline;
                Ok(driver)
            };
            Measured::with_cpu(nodes, drive(connect, clients, KEYS, RUN)).await
        };
        let mut runs = [(); 5].map(|()| Vec::new());
        for _ in 0..ROUNDS {
            runs[0].push(drive_redis(&store, &store_nodes).await?);
            runs[1].push(drive_redis(&valkey.primary, &Vec::from_iter(&valkey.nodes)).await?);
            runs[2].push(drive_redis(&kvrocks.primary, &Vec::from_iter(&kvrocks.nodes)).await?);
            if pipeline == 1 {
                runs[3].push(drive_etcd(&etcd, work, clients).await?);
                runs[4].push(drive_redis(&bare.primary, &Vec::from_iter(&bare.nodes)).await?);
            }
        }
        let peers = &["Valkey", "Kvrocks", "etcd", "the floor"][..if pipeline == 1 { 4 } else { 2 }];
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
            let clients =
                (0..GRPC_CONNECTIONS).map(|_| Client::new([leader])).collect::<Result<Vec<_>, _>>()?;
            let connect = async |number| {
                ControllerDriver::connect(&clients[number % GRPC_CONNECTIONS], &map, number, work).await
            };
            let run = drive(connect, CLIENTS, KEYS, RUN);
            runs[0].push(Measured::with_cpu(&Vec::from_iter(&cluster.controllers), run).await?);
            runs[1].push(drive_etcd(&etcd, work, CLIENTS).await?);
        }
        report(&format!("Controller {title} on {CLIENTS} shards, clients: {CLIENTS}"), &[peer], &runs);
    }
    Ok(())
}
