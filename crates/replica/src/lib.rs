//! Runs a [`Machine`] on Raft. The controller and the store are both such machines.
//!
//! - A write is answered only after it is synced on a majority and applied here, and only with its own reply.
//!   Anything else is a [`WriteError`], which says whether the write can still take effect.
//! - A read is linearizable after [`Replica::barrier`], which asks a quorum. There are no lease reads.
//! - A machine keeps all its state in ordered rows, so snapshots and replica hashes are written once, here.
//! - Nodes of two releases can share a cluster, because of its feature [`Level`].
//! - A local fault, such as a failed write to disk, stops the node: see [`Replica::failed`].
//!
//! This is the only crate that names openraft, raft-engine or lsm-tree. None of their types is stored or sent.

mod addresses;
pub mod api;
mod audit;
pub mod backup;
mod barrier;
mod caller;
mod chunks;
mod clock;
mod compactor;
mod compare;
mod core;
pub mod disk;
mod error;
mod followers;
mod formation;
mod health;
mod housekeeping;
mod identity;
mod inbound;
mod ingest;
mod level;
mod machine;
mod membership;
mod metrics;
mod neighbours;
mod node;
mod outbound;
mod pb;
mod proposer;
mod raft;
mod readers;
mod refill;
mod replica;
mod rollback;
mod scrub;
mod settings;
mod status;
pub mod transcript;
mod upgrade;

pub use clock::MAX_SKEW_MS;
pub use error::{DiskFull, Fault, MemberError, NotLeader, WriteError};
pub use level::{Command, Level, LevelTooLow, RELEASE};
pub use machine::{ClockReset, Machine, Stamp};
pub use membership::MemberChange;
pub use node::Node;
pub use raft::{
    log::{LogHold, LoggedEntry},
    state::applied_index,
};
pub use replica::Replica;
pub use settings::{Origin, Settings};
pub use shardwright_rows::{
    Changes, Direction, Exceeded, Limits, Ranges, Row, Rows, Scan, Txn, View, decode, prefix_end, successor,
};
pub use status::{Member, NodeId, Status};
