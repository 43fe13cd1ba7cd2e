//! The nodes of a Raft cluster.

use crate::{
    error::Error,
    v1,
    wire::{FromWire, mirror},
};

mirror! {
    /// One node's view of its cluster.
    pub struct Cluster from v1::Cluster {
        /// The node that answered.
        id: u64,
        /// The leader, if that node can reach one.
        leader: Option<u64>,
        /// The Raft term, which each election raises.
        term: u64,
        /// Random, and fixed when the cluster forms. Empty until then.
        cluster_id: String,
        /// Its nodes, by id.
        members: Vec<Member>,
        /// Its feature level.
        level: u32,
        /// How far its replicated time is ahead of its nodes' clocks. That time stands still until they reach it.
        time_ahead_ms: u64,
        /// It is a standalone store that has no controller.
        is_lone_store: bool,
        /// From the leader, if that runs with `--archive`.
        archive: Option<Archive>,
    }

    /// A cluster's continuous backup.
    pub struct Archive from v1::Archive {
        /// The times that it can be restored to, oldest first. Between two spans is a gap. Only the last few are listed.
        window: Vec<Span>,
        /// Empty while all is well.
        problem: String,
    }

    /// A stretch of time, with both its ends.
    pub struct Span from v1::Span {
        /// In Unix milliseconds.
        from_ms: u64,
        /// In Unix milliseconds.
        to_ms: u64,
    }

    /// What one node says of itself.
    pub struct NodeState from v1::NodeState {
        /// Its `--id`.
        id: u64,
        /// What is wrong with its files of certificates, tokens and secrets.
        problems: Vec<String>,
    }

    /// How far a cluster is through an upgrade.
    pub struct Upgrade from v1::Upgrade {
        /// Its feature level.
        level: u32,
        /// Its nodes, by id.
        nodes: Vec<NodeRelease>,
    }

    /// The release that one node runs.
    pub struct NodeRelease from v1::NodeRelease {
        /// Its `--id`.
        id: u64,
        /// Where the other nodes reach it.
        address: String,
        /// Its version. Absent if it did not answer.
        release: Option<String>,
        /// The highest feature level that it knows. Absent if it did not answer.
        max_level: Option<u32>,
        /// Why it did not answer.
        error: Option<String>,
    }

    /// A node of a cluster.
    pub struct Member from v1::Member {
        /// Its `--id`.
        id: u64,
        /// Where the other nodes reach it.
        address: String,
        /// False while it is a learner.
        voter: bool,
        /// Whether it answers the leader. Absent if there is no leader to ask.
        reachable: Option<bool>,
        /// How many log entries it lacks. Absent if there is no leader to ask.
        lag: Option<u64>,
        /// While this is true of any member, the cluster takes nothing that adds data.
        disk_nearly_full: bool,
        /// How far its clock is ahead of the cluster's. Absent if the leader cannot tell.
        clock_skew_ms: Option<i64>,
        /// When it last replaced damaged data with another member's, in Unix milliseconds.
        repaired_at_ms: Option<u64>,
    }

    /// Each replica's hash of its state, at one log index.
    pub struct Audit from v1::Audit {
        /// The log index.
        index: u64,
        /// One for each member.
        replicas: Vec<ReplicaHash>,
    }

    /// One replica's part in an audit.
    pub struct ReplicaHash from v1::ReplicaHash {
        /// The member.
        id: u64,
        /// Its hash.
        hash: Option<String>,
        /// Why it gave none.
        error: Option<String>,
    }
}

#[doc(hidden)]
impl FromWire<Option<v1::Archive>> for Option<Archive> {
    fn from_wire(wire: Option<v1::Archive>) -> Result<Self, Error> {
        wire.map(Archive::from_wire).transpose()
    }
}
