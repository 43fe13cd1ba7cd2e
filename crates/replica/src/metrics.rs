//! A replica's Prometheus metrics.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use prometheus_client::{
    metrics::{
        counter::{ConstCounter, Counter},
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Registry, Unit},
};

use shardwright_host::vitals;

use crate::disk::Usage;

#[derive(Clone)]
pub(crate) struct Metrics {
    pub disk: DiskMetrics,
    pub has_leader: Gauge,
    pub is_leader: Gauge,
    pub term: Gauge,
    pub applied_index: Gauge,
    pub unreachable_members: Gauge,
    pub clock_skew_seconds: Gauge<f64, AtomicU64>,
    pub time_ahead_seconds: Gauge<f64, AtomicU64>,
    pub replicas_differ: Gauge,
    pub scrubs: Counter,
    pub commands: Counter,
    pub snapshots_installed: Counter,
    pub ingested_bytes: Counter,
    pub commit_seconds: Histogram,
    pub fsync_seconds: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        let latency = || Histogram::new(exponential_buckets(0.000_125, 2.0, 16));
        Self {
            disk: DiskMetrics::default(),
            has_leader: Gauge::default(),
            is_leader: Gauge::default(),
            term: Gauge::default(),
            applied_index: Gauge::default(),
            unreachable_members: Gauge::default(),
            clock_skew_seconds: Gauge::default(),
            time_ahead_seconds: Gauge::default(),
            replicas_differ: Gauge::default(),
            scrubs: Counter::default(),
            commands: Counter::default(),
            snapshots_installed: Counter::default(),
            ingested_bytes: Counter::default(),
            commit_seconds: latency(),
            fsync_seconds: latency(),
        }
    }
}

impl Metrics {
    pub fn register(&self, registry: &mut Registry) {
        let Self { commands, snapshots_installed, commit_seconds, fsync_seconds, .. } = self.clone();
        self.disk.register(registry.sub_registry_with_prefix("disk"));
        register_vitals(registry);
        registry.register(
            "scrubs",
            "Scrubs that this node led, and in which every replica agreed",
            self.scrubs.clone(),
        );
        let help = "Bytes of arriving shards that were written straight to tables";
        registry.register("ingested_bytes", help, self.ingested_bytes.clone());
        let help = "1 if the replicas differed when this node last compared them, and no majority agreed";
        registry.register("replicas_differ", help, self.replicas_differ.clone());
        for (name, help, gauge) in [
            (
                "clock_skew_seconds",
                "How far this node's clock is ahead of the cluster's",
                &self.clock_skew_seconds,
            ),
            (
                "time_ahead_seconds",
                "How far the log's time is ahead of the cluster's clock",
                &self.time_ahead_seconds,
            ),
        ] {
            registry.register(name, help, gauge.clone());
        }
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

fn register_vitals(registry: &mut Registry) {
    let counter = |count: &AtomicU64| ConstCounter::new(count.load(Relaxed));
    let gauge = |value: &AtomicU64| ConstGauge::new(value.load(Relaxed) as i64);
    registry.register(
        "log_lines_lost",
        "Log lines that could not be written",
        counter(&vitals::LOST_LOG_LINES),
    );
    registry.register(
        "connections_refused",
        "Connections that came while their port was full",
        counter(&vitals::REFUSED_CONNECTIONS),
    );
    registry.register(
        "reloads_failing",
        "How many problems the files of certificates, tokens and secrets have",
        ConstGauge::new(vitals::SETTINGS_PROBLEMS.lock().len() as i64),
    );
    if vitals::CERTIFICATE_EXPIRY.load(Relaxed) > 0 {
        registry.register(
            "tls_certificate_expiry_timestamp_seconds",
            "When this node's certificate expires",
            gauge(&vitals::CERTIFICATE_EXPIRY),
        );
    }
}

#[derive(Clone, Default)]
pub(crate) struct DiskMetrics {
    gauges: [Gauge; DISK_GAUGES.len()],
    pub delayed_entries: Counter,
}

/// A name, its help, and how to read it.
type DiskGauge = (&'static str, &'static str, fn(Usage) -> u64);

const DISK_GAUGES: [DiskGauge; 9] = [
    ("state_bytes", "The size of the tables", |it| it.state_bytes),
    ("log_bytes", "The size of the log", |it| it.log_bytes),
    ("garbage_bytes", "An estimate of the deleted and overwritten rows in the tables", |it| it.garbage_bytes),
    ("tombstones", "Deletes that no merge has finished yet", |it| it.tombstones),
    ("unmerged_runs", "Merge debt: flushes that no merge has taken in yet", |it| it.unmerged_runs),
    ("free_bytes", "What is free on the data directory's file system", |it| it.free_bytes),
    ("nearly_full", "1 while less than the reserve is free", |it| it.is_nearly_full.into()),
    ("cached_bytes", "The rows of the tables that are also in memory", |it| it.cached_bytes),
    ("cache_limit_bytes", "The part of --cache that is for those rows", |it| it.cache_limit_bytes),
];

impl DiskMetrics {
    pub fn set(&self, usage: Usage) {
        for (gauge, (_, _, read)) in self.gauges.iter().zip(DISK_GAUGES) {
            gauge.set(read(usage).try_into().unwrap_or(i64::MAX));
        }
    }

    fn register(&self, registry: &mut Registry) {
        for (gauge, (name, help, _)) in self.gauges.iter().zip(DISK_GAUGES) {
            registry.register(name, help, gauge.clone());
        }
        registry.register(
            "delayed_entries",
            "Log entries held back because merges are behind",
            self.delayed_entries.clone(),
        );
    }
}
