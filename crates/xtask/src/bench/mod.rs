//! Benchmarks. Each compares cases within one run, on real processes with real disks.

mod archive;
mod churn;
mod collections;
mod controller;
mod elections;
mod latencies;
mod load;
mod migration;
mod policy;
mod proxy;
mod scale;
mod standbys;
mod versus;
mod watchers;
mod workers;

use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;

use crate::systems::Distance;

#[derive(Clone, Copy, ValueEnum)]
pub enum Bench {
    /// The store's SET and GET against etcd, Valkey, Kvrocks, and a stand-in that shows the floor
    Store,
    /// The same with 1 ms more for each round trip between nodes, and 2 ms more for each fsync
    Zones,
    /// Queues, sorted sets, streams, scripts and BullMQ against Valkey, and a follower against its leader
    Queues,
    /// SET with an archive against SET with none
    Archive,
    /// Commands on a million elements against a thousand
    Sizes,
    /// Commands that go through whole collections, at ten times the size
    Whole,
    /// Ten million jobs through one queue
    LongQueue,
    /// The controller's Move and Query against etcd
    Controller,
    /// A change reaching 1,000 watchers, against etcd
    Watchers,
    /// From killing the leader to the next write, against etcd
    Election,
    /// Five minutes at full load, which must cause no election
    Steady,
    /// The store with more keys, more data and more groups
    Scale,
    /// Ten minutes of adding and deleting, at a constant size
    Churn,
    /// Reading a hash after a million of its fields were deleted
    Tombstones,
    /// A hand-off's pause, and what a migration does to other shards
    Handoff,
    /// Moving a 1 GB shard under writes against a 10 MB one
    Migration,
    /// Planning a Join against one pass over the assignment
    Planner,
    /// The same, with rules
    Rules,
    /// A Move on the largest map against one on a small map
    Move,
    /// Memory and restart time after 1,000,000 versions against 100,000
    History,
    /// 1,000 workers on 100,000 shards
    Workers,
    /// From killing a worker to its shards being served again
    Failover,
    /// A worker's proxy against HAProxy and nginx, and its memory with a 1 GiB body
    Proxy,
    /// Planning with standbys, and a failover to one
    Standbys,
    /// Adding a name to a map of 500,000 against one of 10
    Names,
    /// Balancing by load against balancing by count, on seeded loads
    Policy,
    /// The leader while 1,000 workers report the loads of 100,000 shards
    Reports,
}

pub async fn run(binary: &Path, which: Vec<Bench>) -> Result<()> {
    for bench in if which.is_empty() { Bench::value_variants() } else { &which } {
        match bench {
            Bench::Store => versus::store(binary, Distance::Loopback).await?,
            Bench::Zones => versus::store(binary, Distance::AcrossZones).await?,
            Bench::Queues => collections::versus_valkey(binary).await?,
            Bench::Archive => archive::cost(binary).await?,
            Bench::Sizes => collections::by_size(binary).await?,
            Bench::Whole => collections::whole(binary).await?,
            Bench::LongQueue => collections::long_queue(binary).await?,
            Bench::Controller => versus::controller(binary).await?,
            Bench::Watchers => watchers::fan_out(binary).await?,
            Bench::Election => elections::after_a_kill(binary).await?,
            Bench::Steady => elections::under_load(binary).await?,
            Bench::Scale => scale::run(binary).await?,
            Bench::Churn => churn::steady(binary).await?,
            Bench::Tombstones => churn::tombstones(binary).await?,
            Bench::Handoff => migration::disturbance(binary).await?,
            Bench::Migration => migration::by_size(binary).await?,
            Bench::Planner => controller::planner().await?,
            Bench::Rules => controller::rules().await?,
            Bench::Move => controller::move_cost(binary).await?,
            Bench::History => controller::history(binary).await?,
            Bench::Workers => workers::crowd(binary).await?,
            Bench::Proxy => proxy::run(binary).await?,
            Bench::Standbys => standbys::run(binary).await?,
            Bench::Names => controller::name_cost(binary).await?,
            Bench::Policy => policy::run()?,
            Bench::Reports => workers::reports(binary).await?,
            Bench::Failover => workers::failover(binary).await?,
        }
    }
    Ok(())
}
