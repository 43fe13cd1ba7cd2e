//! Many workers, and a dead one.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::{Mutex, OnceLock},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use shardwright_client::{Balance, BoxError, Client, Map, MapSettings, Mode, NewMap, Order, Shards, Worker};
use shardwright_proto::v1;
use shardwright_testkit::{Cluster, Process, eventually};
use tokio::time::sleep;

use super::latencies::{Latencies, compare};

const WORKERS: usize = 1000;
const SHARDS: u32 = 100_000;
/// Three leases.
const IDLE: Duration = Duration::from_secs(30);
const RENEWALS: usize = 2000;
const FAILOVER_LEASE: Duration = Duration::from_secs(2);

/// The time since which every shard has done 100 units of work a second. Until it is set, no loads are reported.
static WORKING_SINCE: OnceLock<Instant> = OnceLock::new();

#[derive(Default)]
struct Idle(Mutex<BTreeSet<u32>>);

impl Shards for Idle {
    fn work_done(&self) -> Option<BTreeMap<u32, u64>> {
        let held = self.0.lock().ok()?;
        let total = WORKING_SINCE.get().map(|since| since.elapsed().as_millis() as u64 / 10);
        Some(held.iter().filter_map(|&shard| Some((shard, total?))).collect())
    }

    async fn acquire(&self, order: &Order) -> Result<(), BoxError> {
        self.0.lock().map_err(|error| error.to_string())?.insert(order.shard);
        Ok(())
    }

    async fn release(&self, _: &Order) -> Result<(), BoxError> {
        Ok(())
    }
}

/// Each has a connection of its own.
async fn start(cluster: &Cluster, map: &Map, number: usize) -> Result<Worker> {
    Ok(Worker::builder(Client::new(&cluster.addresses)?.map(map.name()), format!("w{number}"))
        .start(Idle::default())
        .await?)
}

async fn until_admitted(worker: &Worker, shards: u32, count: usize) {
    eventually("a worker has its shards", async || {
        ((0..shards).filter(|&it| worker.guard(it).is_ok()).count() >= count).then_some(())
    })
    .await;
}

async fn start_crowd(binary: &Path, settings: MapSettings) -> Result<(Cluster, Map, Vec<Worker>)> {
    let cluster = Cluster::start(binary, 3).await;
    let settings = settings.min_groups(WORKERS as u32);
    cluster.client.create_map(NewMap::new("crowd", SHARDS, Mode::Leased).settings(settings)).await?;
    let map = cluster.client.map("crowd");
    let workers: Vec<_> = stream::iter(0..WORKERS)
        .map(|number| start(&cluster, &map, number))
        .buffered(8)
        .try_collect()
        .await?;
    until_admitted(&workers[WORKERS - 1], SHARDS, 1).await;
    map.settled().await?;
    Ok((cluster, map, workers))
}

pub async fn reports(binary: &Path) -> Result<()> {
    println!(
        "The leader's CPU time in {IDLE:?}, with {WORKERS} workers on {SHARDS} shards: without loads and with"
    );
    let (cluster, map, _workers) = start_crowd(binary, MapSettings::new().balance(Balance::Load)).await?;
    let leader = &cluster.controllers[cluster.leader().await];
    let measure = async || {
        let cpu = leader.cpu();
        sleep(IDLE).await;
        leader.cpu() - cpu
    };
    let without = measure().await;
    // An audit is itself one entry of the log.
    let index =
        async || anyhow::Ok(cluster.client.transport().call(v1::AuditRequest::default()).await?.index);
    let first = index().await?;
    WORKING_SINCE.get_or_init(Instant::now);
    // Until the window is full, and the policy runs in every round.
    sleep(Duration::from_secs(150)).await;
    compare("CPU", without, measure().await);
    println!("  entries logged: {}", index().await? - first - 1);
    ensure!(map.status().await?.groups.iter().all(|group| group.load > Some(0)), "a worker reported no load");
    Ok(())
}

pub async fn crowd(binary: &Path) -> Result<()> {
    println!("{WORKERS} workers, {SHARDS} shards, a lease of 10 s, three nodes");
    let started = Instant::now();
    let (cluster, map, mut workers) = start_crowd(binary, MapSettings::new()).await?;
    println!("  first boot, to settled: {:.1?}", started.elapsed());

    let leader = &cluster.controllers[cluster.leader().await];
    let cpu = leader.cpu();
    let term = cluster.client.cluster().await?.term;
    sleep(IDLE).await;
    let busy = (leader.cpu() - cpu).div_duration_f64(IDLE) * 100.0;
    println!(
        "  leader when idle: {busy:.1}% of a core, {} MiB (peak {} MiB)",
        leader.memory("VmRSS") >> 20,
        leader.memory("VmHWM") >> 20
    );

    let started = Instant::now();
    workers.push(start(&cluster, &map, WORKERS).await?);
    until_admitted(&workers[WORKERS], SHARDS, SHARDS as usize / workers.len()).await;
    let version = map.settled().await?.map.version;
    println!("  one more joins, to settled: {:.0?}", started.elapsed());
    println!("  versions other than joins, such as expiries: {}", version - workers.len() as u64);
    println!("  elections since it settled: {}", cluster.client.cluster().await?.term - term);
    ensure!(version == workers.len() as u64, "a lease expired");
    drop((workers, cluster));
    renewal(binary).await
}

async fn renewal(binary: &Path) -> Result<()> {
    println!("An idle renewal: holding 1 shard and holding {SHARDS}");
    let cluster = Cluster::start(binary, 3).await;
    let mut cases = Vec::new();
    let transport = cluster.client.transport();
    for shards in [1, SHARDS] {
        let map = format!("m{shards}");
        let group = "w".to_owned();
        let settings = MapSettings::new().lease(Duration::from_secs(600));
        cluster.client.create_map(NewMap::new(&map, shards, Mode::Leased).settings(settings)).await?;
        let incarnation = transport
            .call(v1::AttachRequest { map: map.clone(), group: group.clone(), ..Default::default() })
            .await?
            .incarnation;
        loop {
            let orders = transport
                .call(v1::OrdersRequest { map: map.clone(), group: group.clone(), ..Default::default() })
                .await?
                .orders;
            let acks: Vec<_> = orders
                .iter()
                .map(|it| v1::Ack {
                    shard: it.shard,
                    epoch: it.epoch,
                    step: it.step,
                    error: None,
                    shards: it.shards,
                })
                .collect();
            if transport
                .call(v1::AckRequest {
                    map: map.clone(),
                    group: group.clone(),
                    incarnation,
                    acks,
                    request: None,
                })
                .await?
                .accepted
                == 0
            {
                break;
            }
        }
        cases
            .push((v1::RenewRequest { map, group, incarnation, ..Default::default() }, Latencies::default()));
    }
    for _ in 0..RENEWALS {
        for (request, latencies) in &mut cases {
            latencies.time(transport.call(request.clone())).await?;
        }
    }
    compare("median", cases[0].1.quantile(0.5), cases[1].1.quantile(0.5));
    Ok(())
}

pub async fn failover(binary: &Path) -> Result<()> {
    println!(
        "The lease, and the time from kill -9 of a worker to its shards being served; 10 kills, three nodes"
    );
    let cluster = Cluster::start(binary, 3).await;
    cluster
        .client
        .create_map(NewMap::new("jobs", 16, Mode::Leased).settings(MapSettings::new().lease(FAILOVER_LEASE)))
        .await?;
    let map = cluster.client.map("jobs");
    let mut latencies = Latencies::default();
    let survivor = start(&cluster, &map, 0).await?;
    for round in 0..10 {
        let mut victim: Process = cluster.spawn(
            "victim",
            cluster.command(&format!("worker --map jobs --group victim{round} -- sleep 600")),
        );
        eventually("the victim has shards", async || {
            map.status().await.ok().filter(|it| it.settled && it.groups.len() == 2)
        })
        .await;
        // A death within a second would be laid on its shards, and after two of those they are granted one at a time.
        sleep(FAILOVER_LEASE + FAILOVER_LEASE / 50 * round).await;
        victim.kill();
        latencies.time(until_admitted(&survivor, 16, 16)).await;
    }
    compare("median", FAILOVER_LEASE, latencies.quantile(0.5));
    compare("longest", FAILOVER_LEASE, latencies.quantile(1.0));
    Ok(())
}
