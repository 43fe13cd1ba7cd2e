//! The binary as real processes with real disks, under kill -9, SIGSTOP and partitions, while shards move. The clients
//! and the checks are the simulator's.

use std::{
    cell::Cell,
    collections::BTreeMap,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::join;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use shardwright_testkit::{
    Cluster, Process, Switchboard, eventually,
    history::{ConfigHistory, KeyHistory, QueueHistory},
};
use tokio::time::sleep;

const GROUPS: [&str; 3] = ["a", "b", "d"];
/// Each round has new keys, and ends with a repair and all the checks.
const ROUND: Duration = Duration::from_secs(30);
/// Enough data, at a low enough rate, that a copy takes long enough to be interrupted.
const BALLAST_KEYS: usize = 200;
const BALLAST_BYTES: usize = 10_000;

#[derive(Debug, Clone, Copy)]
enum Fault {
    Kill,
    KillCluster,
    Stop,
    Isolate,
    CutOneWay,
}

type Tally = BTreeMap<String, u64>;

pub async fn run(binary: &Path, seed: u64, length: Duration) -> Result<()> {
    let board = Switchboard::default();
    let mut rng = SmallRng::seed_from_u64(seed);
    let mut tally = Tally::new();
    let mut cluster = Cluster::start_behind(binary, 3, Some(board.clone())).await;
    cluster.run("map create kv --shards 8 --mode durable").await;
    for group in GROUPS {
        cluster.add_store(group, 3, "--migration-rate 2MB --cache 16MiB").await;
    }
    cluster.join_stores(&GROUPS[..2]).await;
    let mut redis = cluster.redis();
    let ballast = "b".repeat(BALLAST_BYTES);
    for key in 0..BALLAST_KEYS {
        ensure!(redis.call(&["SET", &format!("ballast{key}"), &ballast]).await == "+OK");
    }
    let rounds = length.div_duration_f64(ROUND).ceil() as u32;
    for number in 1..=rounds {
        round(&mut cluster, &board, number, length / rounds, &mut rng, &mut tally).await?;
        for key in 0..BALLAST_KEYS {
            let kept = redis.run(&format!("GET ballast{key}")).await;
            ensure!(kept.bytes() == Some(ballast.as_bytes()), "ballast{key} is {kept:?}");
        }
        println!("after round {number} of {rounds}: {tally:?}");
    }
    let was_cut = tally.contains_key("Isolate");
    ensure!(board.held() > 0 || !was_cut, "the partitions held nothing back");
    println!("partitions held back {} messages", board.held());
    println!("chaos: {rounds} passed, 0 failed");
    Ok(())
}

async fn round(
    cluster: &mut Cluster,
    board: &Switchboard,
    number: u32,
    length: Duration,
    rng: &mut SmallRng,
    tally: &mut Tally,
) -> Result<()> {
    let map = cluster.client.map("kv");
    let ends = Instant::now() + length;
    let is_over = Cell::new(false);
    let keys = KeyHistory::new((0..12).map(|n| format!("r{number}k{n}")));
    let queues = QueueHistory::new(&format!("r{number}"));
    let configs = ConfigHistory::new(&map).await;
    let seed = rng.random();
    let mut operator = SmallRng::from_rng(rng);
    let redis = cluster.redis();
    let changes = async {
        while !is_over.get() {
            configs.change(&map, configs.any_change(&GROUPS, &mut operator)).await;
            sleep(Duration::from_millis(operator.random_range(0..1200))).await;
        }
    };
    let queries = async {
        while !is_over.get() {
            configs.query(&map).await;
            sleep(Duration::from_millis(100)).await;
        }
    };
    let faults = async {
        let mut result = Ok(());
        while Instant::now() < ends && result.is_ok() {
            result = disturb(cluster, board, rng, tally).await;
        }
        is_over.set(true);
        keys.stop();
        queues.stop();
        result
    };
    let pause = Duration::from_millis(20);
    join!(
        faults,
        changes,
        queries,
        keys.run(|| redis.fork(), seed, pause),
        queues.run(|| redis.fork(), seed, 2 * pause)
    )
    .0?;

    eventually("the map settles", async || map.status().await.ok().filter(|it| it.settled)).await;
    keys.check(&mut cluster.redis()).await;
    queues.check(&mut cluster.redis()).await;
    *tally.entry("calls on queues".to_owned()).or_default() += queues.calls() as u64;
    let versions = configs.check(&map).await;
    let (answered, unknown) = keys.counts();
    for (what, count) in
        [("versions", versions), ("calls", answered as u64), ("unknown outcomes", unknown as u64)]
    {
        *tally.entry(what.to_owned()).or_default() += count;
    }
    // `check` also fails while a restarted node is still catching up. Hashes that differ would never agree again.
    eventually("`check` passes", async || cluster.try_run("check").await.status.success().then_some(()))
        .await;
    Ok(())
}

/// One fault, for a while, and then its repair.
async fn disturb(
    cluster: &mut Cluster,
    board: &Switchboard,
    rng: &mut SmallRng,
    tally: &mut Tally,
) -> Result<()> {
    let is_moving = cluster.client.map("kv").status().await?.in_flight > 0;
    let Cluster { controllers, stores, .. } = cluster;
    let named = |prefix: String| move |(id, process)| (format!("{prefix}{id}"), process);
    let mut clusters: Vec<Vec<(String, &mut Process)>> =
        vec![(1..).zip(controllers).map(named("c".to_owned())).collect()];
    for (group, nodes) in stores {
        clusters.push(
            (1..).zip(nodes.iter_mut().map(|(node, _)| node)).map(named(format!("{group}-"))).collect(),
        );
    }
    let everyone: Vec<_> = clusters.iter().flatten().map(|(name, _)| name.clone()).collect();
    for (name, process) in clusters.iter_mut().flatten() {
        ensure!(!process.has_exited(), "{name} has stopped by itself:\n{}", process.log());
    }

    let fault = [Fault::Kill, Fault::KillCluster, Fault::Stop, Fault::Isolate, Fault::CutOneWay]
        [rng.random_range(0..5)];
    let nodes = &mut clusters[rng.random_range(0..=GROUPS.len())];
    let (victim, process) = &mut nodes[rng.random_range(0..3)];
    match fault {
        Fault::Kill => process.kill(),
        Fault::KillCluster => nodes.iter_mut().for_each(|(_, process)| process.kill()),
        Fault::Stop => process.pause(),
        Fault::Isolate => {
            everyone.iter().for_each(|other| _ = [board.cut(victim, other), board.cut(other, victim)])
        }
        Fault::CutOneWay => {
            everyone.iter().filter(|_| rng.random()).for_each(|other| board.cut(victim, other))
        }
    }
    *tally.entry(format!("{fault:?}")).or_default() += 1;
    *tally.entry("faults during a hand-off".to_owned()).or_default() += u64::from(is_moving);
    sleep(Duration::from_millis(rng.random_range(50..2500))).await;

    board.heal();
    for (_, process) in nodes {
        match fault {
            Fault::Kill | Fault::KillCluster if process.has_exited() => process.restart(),
            _ => process.resume(),
        }
    }
    sleep(Duration::from_millis(rng.random_range(0..1000))).await;
    Ok(())
}
