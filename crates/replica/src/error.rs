//! What can go wrong, kept apart by what the caller may conclude.

use std::io;

use crate::{
    level::{Level, LevelTooLow},
    status::NodeId,
};

/// A problem of this node alone, which it cannot go on from.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Fault {
    #[error(
        "storage failed: {0}. If the disk is full, make room; if not, repair it. Then start the node again"
    )]
    Storage(String),
    #[error(
        "{0}. Replace this node with `shardwright member replace`; if no quorum is left, `shardwright restore` another node's directory"
    )]
    Damaged(String),
    /// Only the state is damaged, so a node that has peers can copy theirs.
    #[error("{}", Self::Damaged(.0.clone()))]
    DamagedState(String),
    #[error("{0}. Start this node again, and it copies the state from another")]
    NeedsRefill(String),
    #[error("{0} is in use by another process. Stop that one, or choose another --data-dir")]
    Locked(String),
    #[error(
        "{place} is in format {found}, and this release reads up to {}. Run a newer release",
        Level::LATEST
    )]
    NewerFormat { place: String, found: Level },
    #[error(
        "one of the node's tasks has met a bug. Start the node again, and please report the panic in its log"
    )]
    LostTask,
    #[error(
        "this node's cluster is at feature level 1, and node {0} of it still runs an earlier release. Nothing was changed. \
         Either finish the upgrade on release 0.2 first, with `shardwright upgrade finish`, or stop all of the cluster's \
         nodes and start them on this release, after which there is no way back to 0.1"
    )]
    LevelOne(NodeId),
    /// The flags and the directory, or the flags of two founders, disagree.
    #[error("{0}")]
    Mismatch(String),
    #[error(
        "the cluster knows node {0} by another data directory, so this one was wiped or swapped. Voting again \
         could lose acknowledged writes. Start this node on an empty directory with a new --id and --learner, \
         then run `shardwright member replace {0} NEW_ID=HOST:PORT`"
    )]
    Wiped(NodeId),
    #[error(
        "{0} holds committed writes that the cluster's leader lacks, so other nodes were started from older copies of \
         their directories. This node has stopped to keep those writes. To go on from them, stop every node and run \
         `shardwright restore {0} --data-dir NEW`; what the others have taken since is then lost. To give them up \
         instead, use `shardwright member replace`"
    )]
    Diverged(String),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.downcast::<Self>() {
            Ok(fault) => fault,
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Self::Damaged(error.to_string()),
            Err(error) => Self::Storage(error.to_string()),
        }
    }
}

/// The fault can be taken out again, with its advice.
impl From<Fault> for io::Error {
    fn from(fault: Fault) -> Self {
        Self::other(fault)
    }
}

/// A member's disk is nearly full, so its cluster takes nothing that adds data.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the disk of node {0} is nearly full, so only reads and deletes are taken; delete data or make room")]
pub struct DiskFull(pub NodeId);

/// This node does not lead, or cannot reach a quorum to prove it. Nothing was done.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("this node is not the leader")]
pub struct NotLeader;

/// Why a write has no reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum WriteError {
    /// It never entered the log.
    #[error("this node is not the leader")]
    NotLeader,
    /// It never entered the log.
    #[error("too many writes are waiting")]
    Overloaded,
    /// It never entered the log.
    #[error(transparent)]
    LevelTooLow(#[from] LevelTooLow),
    /// It may have entered the log, and may yet be applied.
    #[error("the write was not confirmed by a quorum")]
    Unknown,
}

/// Why a change of members, or of the feature level, did not finish. Running it again is always safe.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum MemberError {
    #[error("this node is not the leader")]
    NotLeader,
    #[error("there is no member {0}")]
    NoSuchMember(NodeId),
    #[error("{0}")]
    Refused(String),
    #[error("{0}; run the same command again to finish")]
    Unfinished(String),
}

impl From<WriteError> for MemberError {
    fn from(error: WriteError) -> Self {
        match error {
            WriteError::NotLeader => Self::NotLeader,
            error => Self::Unfinished(error.to_string()),
        }
    }
}
