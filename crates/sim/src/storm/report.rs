//! The results of one run.

use std::collections::BTreeMap;

use shardwright_client::Step;

/// States that a run has to be lucky to reach. A batch of seeds that never reaches one has not tested it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rare {
    /// The holder, the target or the controller's leader crashed while this step of a store's hand-off was pending.
    CrashDuring(Step),
    TurnedBackAtRelease,
    SnapshotDuringMigration,
    LeaseExpired,
    NodeReplaced,
    UnknownOutcome,
    /// A node ran the new binary and then the old one again.
    WentBack,
    /// A feature level was raised while faults went on.
    LevelRaised,
    /// A node started from an older copy of its disk.
    RolledBack,
    LeaderClockJumped,
    /// A shard was taken from a worker that it kept failing on.
    Evicted,
    /// A worker that kept dying had to wait for its share.
    Damped,
    /// A worker of a map with standbys lost its lease, and then did not come back within the grace period.
    WentAway,
    GraceEnded,
    MovedByLoad,
    /// A shard's rows went straight to the tables of its target.
    Ingested,
}

impl Rare {
    pub const ALL: [Self; 19] = [
        Self::CrashDuring(Step::Prepare),
        Self::CrashDuring(Step::Release),
        Self::CrashDuring(Step::Acquire),
        Self::CrashDuring(Step::Drop),
        Self::TurnedBackAtRelease,
        Self::SnapshotDuringMigration,
        Self::LeaseExpired,
        Self::NodeReplaced,
        Self::UnknownOutcome,
        Self::WentBack,
        Self::LevelRaised,
        Self::RolledBack,
        Self::LeaderClockJumped,
        Self::Evicted,
        Self::Damped,
        Self::WentAway,
        Self::GraceEnded,
        Self::MovedByLoad,
        Self::Ingested,
    ];
}

#[derive(Debug, Default)]
pub struct Report {
    /// What was done to the cluster, and when.
    pub trace: Vec<String>,
    pub reached: BTreeMap<Rare, u64>,
    pub calls: u64,
    pub versions: u64,
    /// A hash of every message and its time. Zero after a failure.
    pub digest: u64,
    pub failure: Option<String>,
}
