//! What a node is told when it starts.

use std::{collections::BTreeMap, time::Duration};

use crate::{level::Level, status::NodeId};

#[derive(Debug, Clone)]
pub struct Settings {
    /// What the cluster is for, such as "controller". Directories and peers of another purpose are refused.
    pub purpose: String,
    /// If absent, the id in the data directory, or 1 in a new one.
    pub id: Option<NodeId>,
    /// Where other nodes reach this one.
    pub address: String,
    pub origin: Origin,
    /// An empty founder that finds the others in a cluster without it waits to be added, as a learner does.
    pub join_if_formed: bool,
    /// Followers elect a new leader after 9 to 12 of these pass in silence.
    pub heartbeat: Duration,
    /// The log is compacted each time it grows by this much, and keeps up to twice this for slow followers.
    pub log_bytes: u64,
    /// How often every replica reads all of its state, to find damage. Absent for never.
    pub scrub_every: Option<Duration>,
    /// Always [`Level::LATEST`], except where the simulator plays an older release.
    pub max_level: Level,
}

/// How a node with an empty directory comes by a cluster. A node that has one uses this only to find
/// members that have moved.
#[derive(Debug, Clone)]
pub enum Origin {
    /// It is the only founder.
    Alone,
    /// It founds one with these nodes, itself included, once all have met.
    Founders(BTreeMap<NodeId, String>),
    /// It waits to be added.
    Learner,
}

impl Settings {
    pub const HEARTBEAT: Duration = Duration::from_millis(50);

    /// The silence after which a node stops counting on its leader, or a leader on a follower.
    pub(crate) fn silence_limit(&self) -> Duration {
        self.heartbeat * 6
    }
}
