//! The store with more keys, with more data than its cache, and with more groups. Each takes turns with a small one.

use std::{path::Path, time::Duration};

use anyhow::Result;
use shardwright_testkit::Process;

use super::load::{KEYS, Measured, ROUNDS, RUN, drive};
use crate::systems::{Work, ours, resp::Primaries};

/// At 116 bytes each, about twice a cache of 64 MiB.
const MANY_KEYS: u32 = 1_000_000;
/// Short runs of writes may all fall between two merges. So one lasts at least this long, and a second for every so many keys.
const LONG_RUN: Duration = Duration::from_secs(20);
const KEYS_A_SECOND: u32 = 80_000;
/// Longer than a node waits before it counts as idle, and merges all its tables. That would slow the small store.
const QUIET: Duration = Duration::from_secs(12);

async fn set(store: &Primaries, keys: u32, length: Duration) -> Result<Measured> {
    drive(async |_| store.connect(Work::Write).await, 256, keys, length).await
}

async fn get(store: &Primaries, keys: u32) -> Result<Measured> {
    drive(async |_| store.connect(Work::Read).await, 64, keys, RUN).await
}

pub async fn run(binary: &Path) -> Result<()> {
    println!("Store SET with 256 clients, and GET with 64, against one group with {KEYS} keys");
    let small_cluster = ours::store(binary, 1).await;
    let small = ours::primaries(&small_cluster).await?;
    small.fill(KEYS).await?;
    for (groups, keys, flags) in
        [(2, KEYS, ""), (1, MANY_KEYS, ""), (1, 10 * MANY_KEYS, ""), (1, MANY_KEYS, "--cache 64MiB")]
    {
        println!("  groups: {groups}, keys: {keys}, flags: {flags:?}");
        let cluster = ours::store_with(binary, groups, flags).await;
        let nodes = || cluster.stores.values().flatten().map(|(node, _)| node);
        let store = ours::primaries(&cluster).await?;
        store.fill(keys).await?;

        ours::until_quiet(&cluster, QUIET).await?;
        let before = set(&small, KEYS, LONG_RUN / 2).await?;
        let length = LONG_RUN.max(Duration::from_secs((keys / KEYS_A_SECOND).into()));
        let writes = set(&store, keys, length).await?;
        ours::until_quiet(&cluster, QUIET).await?;
        let after = set(&small, KEYS, LONG_RUN / 2).await?;
        let ratio = writes.per_second / before.per_second.midpoint(after.per_second);
        println!(
            "    SET for {length:?}: {writes}; {ratio:.2}x the small store, which did {before} and then {after}"
        );

        let from_disk = || nodes().map(Process::disk_read_bytes).sum::<u64>();
        let (read_before, mut runs) = (from_disk(), [Vec::new(), Vec::new()]);
        for _ in 0..ROUNDS {
            runs[0].push(get(&small, KEYS).await?);
            runs[1].push(get(&store, keys).await?);
        }
        let [base, reads] = runs.map(|runs| Measured::median_of(&runs));
        println!("    GET: {reads}; {:.2}x the small store", reads.per_second / base.per_second);
        println!(
            "    read from the disk during the GETs, by all nodes: {} MB",
            (from_disk() - read_before) / 1_000_000
        );
        println!(
            "    peak memory of a node: {} MiB",
            nodes().map(|node| node.memory("VmHWM") >> 20).max().unwrap_or(0)
        );
    }
    Ok(())
}
