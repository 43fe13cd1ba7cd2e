//! Moves shards between two groups of three nodes, while a client writes without rest.

use std::{
    cell::Cell,
    io::Write,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::{FutureExt, future::try_join};
use shardwright_client::shard_of_key;
use shardwright_testkit::Cluster;
use tokio::time::sleep;

use super::latencies::{Latencies, compare, compare_memory};
use crate::systems::ours;

const SHARDS: u32 = 4;
const LARGE_BYTES: usize = 1_000_000_000;
const VALUE_BYTES: usize = 4000;
const VALUES_PER_MSET: usize = 50;
/// A write that ends this close to the change of holder counts as held by the hand-off.
const AROUND_HAND_OFF: Duration = Duration::from_millis(20);
const MOVES: usize = 3;
/// Longer than a node waits before it merges what it has ingested.
const QUIET: Duration = Duration::from_secs(3);

/// The group `a` holds the shards 0 and 1, and `b` the other two. Shard 0 has `bytes` of random data.
async fn start(binary: &Path, bytes: usize) -> Result<Cluster> {
    let mut cluster = Cluster::start(binary, 3).await;
    cluster.run(&format!("map create kv --shards {SHARDS} --mode durable")).await;
    for group in ["a", "b"] {
        cluster.add_store(group, 3, "").await;
    }
    cluster.join_stores(&["a", "b"]).await;
    let mut redis = cluster.redis();
    for tag in keys_in(&[0], "tag").take(bytes / VALUE_BYTES / VALUES_PER_MSET) {
        let mut args = vec![b"MSET".to_vec()];
        for number in 0..VALUES_PER_MSET {
            let mut value = vec![0; VALUE_BYTES];
            rand::fill(&mut value[..]);
            args.extend([format!("{{{tag}}}{number}").into_bytes(), value]);
        }
        ensure!(redis.call(&args).await.is_ok());
    }
    Ok(cluster)
}

fn keys_in(shards: &[u32], prefix: &str) -> impl Iterator<Item = String> {
    (0..)
        .map(move |n: u32| format!("{prefix}{n}"))
        .filter(|key| shards.contains(&shard_of_key(key.as_bytes(), SHARDS)))
}

/// When each write to `shards` ended and how long it took, for as long as `meanwhile` runs.
async fn writing<T>(
    cluster: &Cluster,
    shards: &[u32],
    meanwhile: impl Future<Output = Result<T>>,
) -> Result<(Vec<(Instant, Duration)>, T)> {
    let keys: Vec<_> = keys_in(shards, "hot").take(100).collect();
    let is_over = Cell::new(false);
    let mut redis = cluster.redis();
    for key in &keys {
        redis.call(&["SET", key, "first"]).await;
    }
    let writer = async {
        let mut writes = Vec::new();
        for key in keys.iter().cycle().take_while(|_| !is_over.get()) {
            let began = Instant::now();
            ensure!(redis.call(&["SET", key, "value"]).await.is_ok());
            writes.push((Instant::now(), began.elapsed()));
        }
        Ok(writes)
    };
    try_join(writer, async { meanwhile.await.inspect(|_| is_over.set(true)) }).await
}

/// Moves shard 0 to the other group. Gives when its holder changed, and how long that took.
async fn hand_off(cluster: &Cluster) -> Result<(Instant, Duration)> {
    let map = cluster.client.map("kv");
    let mut router = map.router().await?;
    let started = Instant::now();
    let target = if router.route_shard(0).holder.as_deref() == Some("a") { "b" } else { "a" };
    map.move_shard(0, target).await?;
    while router.route_shard(0).holder.as_deref() != Some(target) {
        router.changed().await;
    }
    let changed = Instant::now();
    sleep(AROUND_HAND_OFF * 5).await;
    Ok((changed, changed - started))
}

#[derive(Default)]
struct Moves {
    took: Latencies,
    /// With no client.
    took_alone: Latencies,
    writes: Latencies,
    /// The longest write at each hand-off.
    pauses: Latencies,
}

/// How long the disk takes for three files of `bytes`, which are written side by side and synced every 8 MB.
fn disk_alone(bytes: usize) -> Result<Duration> {
    let (mut piece, started) = (vec![0; 8_000_000], Instant::now());
    rand::fill(&mut piece[..]);
    let write = || {
        let mut file = tempfile::tempfile()?;
        (0..bytes / piece.len()).try_for_each(|_| file.write_all(&piece).and_then(|()| file.sync_data()))?;
        anyhow::Ok((file, started.elapsed()))
    };
    let written = thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(write)).map(|it| it.join().expect("it panics nowhere"))
    });
    written.into_iter().try_fold(Duration::ZERO, |longest, one| Ok(longest.max(one?.1)))
}

async fn move_under_writes(cluster: &Cluster, count: usize, is_large: bool) -> Result<Moves> {
    let mut moves = Moves::default();
    for _ in 0..count {
        if is_large {
            ours::until_quiet(cluster, QUIET).await?;
        }
        let (writes, (changed, took)) = writing(cluster, &[0], hand_off(cluster)).await?;
        let held = writes.iter().filter(|&&(ended, took)| {
            ended + AROUND_HAND_OFF >= changed && ended - took <= changed + AROUND_HAND_OFF
        });
        moves.pauses.push(held.map(|(_, latency)| *latency).max().unwrap_or_default());
        writes.iter().for_each(|(_, latency)| moves.writes.push(*latency));
        moves.took.push(took);
    }
    Ok(moves)
}

pub async fn by_size(binary: &Path) -> Result<()> {
    println!("Moving a shard under writes {MOVES} times: 10 MB and 1 GB");
    let mut results = Vec::new();
    for bytes in [10_000_000, LARGE_BYTES] {
        let cluster = start(binary, bytes).await?;
        let mut moves = move_under_writes(&cluster, MOVES, true).await?;
        for _ in 0..MOVES {
            ours::until_quiet(&cluster, QUIET).await?;
            moves.took_alone.push(hand_off(&cluster).await?.1);
        }
        results.push((
            moves,
            cluster.stores.values().flatten().map(|(node, _)| node.memory("VmHWM")).max().unwrap_or(0),
        ));
    }
    let [(small, small_peak), (large, large_peak)] = &results[..] else {
        unreachable!("there are two sizes")
    };
    compare("the move, median", small.took.quantile(0.5), large.took.quantile(0.5));
    let alone = large.took_alone.quantile(0.5);
    compare("the move with no client, median", small.took_alone.quantile(0.5), alone);
    compare("the disk alone, and that large move", disk_alone(LARGE_BYTES)?, alone);
    compare("a write meanwhile, median", small.writes.quantile(0.5), large.writes.quantile(0.5));
    compare("the pause at the hand-off, median", small.pauses.quantile(0.5), large.pauses.quantile(0.5));
    compare("the pause at the hand-off, longest", small.pauses.quantile(1.0), large.pauses.quantile(1.0));
    compare("the longest write at any time", small.writes.quantile(1.0), large.writes.quantile(1.0));
    compare_memory("the highest peak memory of a node", *small_peak, *large_peak);
    Ok(())
}

pub async fn disturbance(binary: &Path) -> Result<()> {
    println!("A write's median, and the pause of a 1 MB shard in 20 hand-offs");
    let moves = move_under_writes(&start(binary, 1_000_000).await?, 20, false).await?;
    compare("median pause", moves.writes.quantile(0.5), moves.pauses.quantile(0.5));
    compare("longest pause", moves.writes.quantile(0.5), moves.pauses.quantile(1.0));

    println!("Writes to the other shards of both groups: at rest, and while a 100 MB shard moves");
    let cluster = start(binary, 100_000_000).await?;
    let mut rest = Latencies::default();
    let mut during = Latencies::default();
    let mut took = Latencies::default();
    for _ in 0..MOVES {
        ours::until_quiet(&cluster, QUIET).await?;
        let (writes, ()) = writing(&cluster, &[1, 2], sleep(Duration::from_secs(3)).map(Ok)).await?;
        writes.iter().for_each(|(_, latency)| rest.push(*latency));
        let (writes, (_, one)) = writing(&cluster, &[1, 2], hand_off(&cluster)).await?;
        writes.iter().for_each(|(_, latency)| during.push(*latency));
        took.push(one);
    }
    compare("median", rest.quantile(0.5), during.quantile(0.5));
    compare("p99", rest.quantile(0.99), during.quantile(0.99));
    println!("  the move, median: {:.1?}", took.quantile(0.5));
    Ok(())
}
