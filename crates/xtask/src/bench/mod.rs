//! Benchmarks. Each compares two cases within one run, on real processes with real disks.

mod controller;
mod latencies;
mod migration;
mod workers;

use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;

#[derive(Clone, Copy, ValueEnum)]
pub enum Bench {
    /// A Move on the largest map against one on a small map
    Move,
    /// Memory and restart time after 1,000,000 versions against 100,000
    History,
    /// 1,000 workers on 100,000 shards
    Workers,
    /// From killing a worker to its shards being served again
    Failover,
    /// Moving a 1 GB shard under writes against a 10 MB one
    Migration,
}

pub async fn run(binary: &Path, which: Vec<Bench>) -> Result<()> {
    for bench in if which.is_empty() { Bench::value_variants() } else { &which } {
        match bench {
            Bench::Move => controller::move_cost(binary).await?,
            Bench::History => controller::history(binary).await?,
            Bench::Workers => workers::crowd(binary).await?,
            Bench::Failover => workers::failover(binary).await?,
            Bench::Migration => migration::pause(binary).await?,
        }
    }
    Ok(())
}
