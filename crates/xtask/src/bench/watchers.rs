//! From sending a change to its reaching the last of many watchers, each with a connection of its own.
//!
//! They start on all three nodes. etcd's stay there, and ours go to the leader, as the Rust client does.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};
use shardwright_client::Client;
use shardwright_testkit::Cluster;
use tokio::{sync::mpsc, time::sleep};

use super::latencies::{Latencies, compare};
use crate::systems::{
    Distance, Driver, VALUE_BYTES, Work,
    etcd::Etcd,
    ours::{self, ControllerDriver},
};

const WATCHERS: usize = 1000;
const CHANGES: usize = 100;

pub async fn fan_out(binary: &Path) -> Result<()> {
    println!("A change reaching the last of {WATCHERS} watchers: etcd and Shardwright");
    let cluster = Cluster::start(binary, 3).await;
    let etcd = Etcd::start(&cluster, Distance::Loopback).await;
    let map = ours::table(&cluster, 10).await?;
    let (arrived, mut arrivals) = mpsc::unbounded_channel();
    let mut watchers = tokio::task::JoinSet::new();
    for place in (0..3).cycle().take(WATCHERS) {
        let mut theirs = etcd.connect(place, Work::Read).watch(0).await?;
        let signal = arrived.clone();
        watchers.spawn(async move {
            while let Ok(Some(watched)) = theirs.message().await {
                watched.events.iter().for_each(|_| _ = signal.send(()));
            }
        });
        let mut ours = Client::new([&cluster.addresses[place]])?.map(map.name()).watch(None).await?;
        let signal = arrived.clone();
        watchers.spawn(async move { while ours.next().await.is_ok() && signal.send(()).is_ok() {} });
    }
    let mut theirs = (etcd.connect(etcd.leader().await, Work::Write), Timings::default());
    let leader = &cluster.addresses[cluster.leader().await];
    let mut ours =
        (ControllerDriver::connect(&Client::new([leader])?, &map, 0, Work::Write).await?, Timings::default());
    for _ in 0..CHANGES {
        one_change(&mut theirs, &mut arrivals).await?;
        one_change(&mut ours, &mut arrivals).await?;
    }
    let (theirs, ours) = (theirs.1, ours.1);
    compare("median", theirs.change.quantile(0.5), ours.change.quantile(0.5));
    compare("p99", theirs.change.quantile(0.99), ours.change.quantile(0.99));
    for (name, Timings { change, watchers }) in [("etcd", theirs), ("Shardwright", ours)] {
        let title =
            format!("the CPU of the one thread that runs the watchers, and the whole time, for {name}");
        compare(&title, watchers.quantile(0.5), change.quantile(0.5));
    }
    Ok(())
}

#[derive(Default)]
struct Timings {
    change: Latencies,
    /// What this thread spends on a change. No server can get one to the last watcher sooner.
    watchers: Latencies,
}

fn own_cpu() -> Result<Duration> {
    Ok(clock_gettime(ClockId::ThreadCPUTime).try_into()?)
}

async fn one_change(
    (writer, timings): &mut (impl Driver, Timings),
    arrivals: &mut mpsc::UnboundedReceiver<()>,
) -> Result<()> {
    sleep(Duration::from_millis(50)).await;
    let change = async {
        let before = own_cpu()?;
        writer.request(0, &[0; VALUE_BYTES]).await?;
        for _ in 0..WATCHERS {
            arrivals.recv().await;
        }
        timings.watchers.push(own_cpu()? - before);
        Ok(())
    };
    tokio::time::timeout(Duration::from_secs(30), timings.change.time(change))
        .await
        .context("a watcher missed a change")?
}
