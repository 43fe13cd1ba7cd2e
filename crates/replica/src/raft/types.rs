//! Our choices for openraft's type parameters.

use std::fmt;

use bytes::Bytes;
use openraft::{
    EntryPayload,
    vote::leader_id_std::{CommittedLeaderId, LeaderId},
};

use super::runtime::HostRuntime;
use crate::{level::Level, machine::Replies, status::NodeId};

openraft::declare_raft_types!(
    pub(crate) Types:
        D = Payload,
        R = Option<Replies>,
        NodeId = NodeId,
        Node = Peer,
        // At most one leader a term, so that a term names a leadership.
        LeaderId = LeaderId<u64, NodeId>,
        AsyncRuntime = HostRuntime,
);

pub(crate) type Term = CommittedLeaderId<u64>;
pub(crate) type Entry = openraft::Entry<Term, EntryPayload<Payload, Membership>>;
pub(crate) type LogId = openraft::LogId<Term>;
pub(crate) type Vote = openraft::Vote<LeaderId<u64, NodeId>>;
pub(crate) type Membership = openraft::Membership<NodeId, Peer>;
pub(crate) type StoredMembership = openraft::StoredMembership<Term, Membership>;
pub(crate) type SnapshotMeta = openraft::SnapshotMeta<Term, Membership>;

/// What we put in a log entry.
#[derive(Clone)]
pub(crate) enum Payload {
    /// An encoded `pb::Batch`. It is encoded once, by the proposer, and decoded once, when it is applied.
    Batch(Bytes),
    RaiseLevel(Level),
}

/// The feature level that a cluster is at, at least, once it has applied `entry`.
pub(crate) fn level_of(entry: &Entry) -> Level {
    match &entry.payload {
        EntryPayload::Normal(Payload::RaiseLevel(level)) => *level,
        EntryPayload::Membership(membership) => {
            membership.nodes().map(|(_, peer)| peer.founding_level).max().unwrap_or_default()
        }
        _ => Level::ONE,
    }
}

impl fmt::Display for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Batch(batch) => write!(f, "{} bytes", batch.len()),
            Self::RaiseLevel(level) => write!(f, "raise to level {level}"),
        }
    }
}

/// Users' data stays out of logs.
impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// What the membership records of a node.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Peer {
    pub address: String,
    pub disk: u64,
    /// The founders carry the level that their cluster starts at, so that its very first log entry sets it.
    pub founding_level: Level,
}
