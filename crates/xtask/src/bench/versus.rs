//! Throughput and latency, side by side with etcd and Valkey. Clients of all three go straight to the leader.

use std::path::Path;

use anyhow::Result;
use shardwright_testkit::{Cluster, Process};

use super::{
    latencies::compare_memory,
    load::{KEYS, Measured, ROUNDS, RUN, drive},
};
use crate::systems::{
    Driver, VALUE_BYTES, Work,
    etcd::Etcd,
    ours::{self, ControllerDriver},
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

async fn filled_etcd(cluster: &Cluster) -> Result<Etcd> {
    let etcd = Etcd::start(cluster).await;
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
    drive(async |_| Ok(etcd.connect(leader, work)), clients, KEYS, RUN).await
}

fn peak<'a>(nodes: impl IntoIterator<Item = &'a Process>) -> u64 {
    nodes.into_iter().map(|node| node.memory("VmHWM")).max().unwrap_or(0)
}

pub async fn store(binary: &Path) -> Result<()> {
    let cluster = ours::store(binary, 1).await;
    let etcd = filled_etcd(&cluster).await?;
    let valkey = Valkey::start(&cluster).await;
    let store = ours::primaries(&cluster).await?;
    store.fill(KEYS).await?;
    valkey.primary.fill(KEYS).await?;
    for (title, work, clients) in
        [("SET", Work::Write, 256), ("SET", Work::Write, 1), ("GET", Work::Read, 64)]
    {
        let mut runs = [(); 3].map(|()| Vec::new());
        for _ in 0..ROUNDS {
            runs[0].push(drive(async |_| store.connect(work).await, clients, KEYS, RUN).await?);
            runs[1].push(drive_etcd(&etcd, work, clients).await?);
            runs[2].push(drive(async |_| valkey.primary.connect(work).await, clients, KEYS, RUN).await?);
        }
        report(&format!("Store {title}, clients: {clients}"), &["etcd", "Valkey"], &runs);
        if clients == 256 {
            let ours = peak(cluster.stores["g0"].iter().map(|(node, _)| node));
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
    let etcd = filled_etcd(&cluster).await?;
    let map = ours::table(&cluster, CLIENTS as u32).await?;
    let leader = &cluster.addresses[cluster.leader().await];
    for (title, peer, work) in [("Move", "etcd's put", Work::Write), ("Query", "etcd's get", Work::Read)] {
        let mut runs = [(); 2].map(|()| Vec::new());
        for _ in 0..ROUNDS {
            let connect = async |number| ControllerDriver::connect(leader, &map, number, work).await;
            runs[0].push(drive(connect, CLIENTS, KEYS, RUN).await?);
            runs[1].push(drive_etcd(&etcd, work, CLIENTS).await?);
        }
        report(&format!("Controller {title} on {CLIENTS} shards, clients: {CLIENTS}"), &[peer], &runs);
    }
    Ok(())
}
