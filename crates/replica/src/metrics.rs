//! A replica's Prometheus metrics.

use prometheus_client::{
    metrics::{
        counter::Counter,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Registry, Unit},
};

#[derive(Clone)]
pub(crate) struct Metrics {
    pub has_leader: Gauge,
    pub is_leader: Gauge,
    pub term: Gauge,
    pub applied_index: Gauge,
    pub unreachable_members: Gauge,
    pub commands: Counter,
    pub snapshots_installed: Counter,
    pub commit_seconds: Histogram,
    pub fsync_seconds: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        let latency = || Histogram::new(exponential_buckets(0.000_125, 2.0, 16));
        Self {
            has_leader: Gauge::default(),
            is_leader: Gauge::default(),
            term: Gauge::default(),
            applied_index: Gauge::default(),
            unreachable_members: Gauge::default(),
            commands: Counter::default(),
            snapshots_installed: Counter::default(),
            commit_seconds: latency(),
            fsync_seconds: latency(),
        }
    }
}

impl Metrics {
    pub fn register(&self, registry: &mut Registry) {
        let Self { commands, snapshots_installed, commit_seconds, fsync_seconds, .. } = self.clone();
        let raft = registry.sub_registry_with_prefix("raft");
        for (name, help, gauge) in [
            ("has_leader", "1 while this node is in touch with a leader", &self.has_leader),
            ("is_leader", "1 while this node leads", &self.is_leader),
            ("term", "The current term, which each election raises", &self.term),
            ("applied_index", "The last log entry applied", &self.applied_index),
            ("unreachable_members", "On the leader, members that do not answer", &self.unreachable_members),
        ] {
            raft.register(name, help, gauge.clone());
        }
        raft.register("commands", "Commands proposed by this node", commands);
        raft.register("snapshots_installed", "Snapshots received from a leader", snapshots_installed);
        raft.register_with_unit(
            "commit",
            "From proposing an entry to its reply",
            Unit::Seconds,
            commit_seconds,
        );
        raft.register_with_unit(
            "fsync",
            "From appending to the log to its sync",
            Unit::Seconds,
            fsync_seconds,
        );
    }
}
