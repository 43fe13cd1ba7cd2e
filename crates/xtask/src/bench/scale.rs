//! The store with more keys, with more data than its cache, and with more groups.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;
use shardwright_testkit::Process;

use super::load::{KEYS, Measured, ROUNDS, RUN, drive};
use crate::systems::{Work, ours};

/// At 116 bytes each, about twice a cache of 64 MiB.
const MANY_KEYS: u32 = 1_000_000;
/// Short runs may all fall between two merges. A long one lasts at least this long, and a second for every so many keys.
const LONG_RUN: Duration = Duration::from_secs(20);
const KEYS_A_SECOND: u32 = 80_000;

pub async fn run(binary: &Path) -> Result<()> {
    println!("Store SET with 256 clients, and GET with 64");
    let (mut base, mut long_base) = (None, None);
    for (groups, keys, flags) in [
        (1, KEYS, ""),
        (2, KEYS, ""),
        (1, MANY_KEYS, ""),
        (1, 10 * MANY_KEYS, ""),
        (1, MANY_KEYS, "--cache 64MiB"),
    ] {
        let cluster = ours::store_with(binary, groups, flags).await;
        let store = ours::primaries(&cluster).await?;
        let started = Instant::now();
        store.fill(keys).await?;
        let filled = f64::from(keys) / started.elapsed().as_secs_f64() / 1000.0;
        let mut writes = Vec::new();
        let mut reads = Vec::new();
        let nodes = || cluster.stores.values().flatten().map(|(node, _)| node);
        let mut from_disk = 0;
        for _ in 0..ROUNDS {
            writes.push(drive(async |_| store.connect(Work::Write).await, 256, keys, RUN).await?);
            let before: u64 = nodes().map(Process::disk_read_bytes).sum();
            reads.push(drive(async |_| store.connect(Work::Read).await, 64, keys, RUN).await?);
            from_disk += nodes().map(Process::disk_read_bytes).sum::<u64>() - before;
        }
        let both = [writes, reads].map(|runs| Measured::median_of(&runs));
        let peak = nodes().map(|node| node.memory("VmHWM") >> 20).max().unwrap_or(0);
        println!("  groups: {groups}, keys: {keys}, flags: {flags:?}, peak memory of a node: {peak} MiB");
        for ((name, measured), base) in ["SET", "GET"].into_iter().zip(both).zip(*base.get_or_insert(both)) {
            println!("    {name} {measured}; {:.2}x the first", measured.per_second / base.per_second);
        }
        println!("    read from the disk during the GETs, by all nodes: {} MB", from_disk / 1_000_000);
        if groups == 1 && flags.is_empty() {
            let length = LONG_RUN.max(Duration::from_secs((keys / KEYS_A_SECOND).into()));
            let long = drive(async |_| store.connect(Work::Write).await, 256, keys, length).await?;
            let ratio = long.per_second / long_base.get_or_insert(long).per_second;
            println!(
                "    SET for {length:?}: {long}; {ratio:.2}x the first. Filling it: {filled:.0}k keys a second"
            );
        }
    }
    Ok(())
}
