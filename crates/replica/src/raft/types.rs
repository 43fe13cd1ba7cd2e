//! Our choices for openraft's type parameters.

use std::fmt;

use bytes::Bytes;
use openraft::vote::leader_id_std::{CommittedLeaderId, LeaderId};

use super::runtime::HostRuntime;
use crate::{NodeId, machine::Replies};

openraft::declare_raft_types!(
    pub(crate) Types:
        D = Batch,
        R = Option<Replies>,
        NodeId = NodeId,
        Node = Peer,
        // At most one leader a term, so that a term names a leadership.
        LeaderId = LeaderId<u64, NodeId>,
        AsyncRuntime = HostRuntime,
);

pub(crate) type Term = CommittedLeaderId<u64>;
pub(crate) type Entry = openraft::Entry<Term, openraft::EntryPayload<Batch, NodeId, Peer>>;
pub(crate) type LogId = openraft::LogId<Term>;
pub(crate) type Vote = openraft::Vote<LeaderId<u64, NodeId>>;
pub(crate) type Membership = openraft::Membership<NodeId, Peer>;
pub(crate) type StoredMembership = openraft::StoredMembership<Term, NodeId, Peer>;
pub(crate) type SnapshotMeta = openraft::SnapshotMeta<Term, NodeId, Peer>;

/// An encoded `pb::Batch`. It is encoded once, by the proposer, and decoded once, when it is applied.
#[derive(Clone)]
pub(crate) struct Batch(pub Bytes);

impl fmt::Display for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

/// Users' data stays out of logs.
impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// What the membership records of a node.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Peer {
    pub address: String,
    pub disk: u64,
}
