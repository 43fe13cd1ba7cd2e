//! Feature levels, which let a cluster change releases one node at a time.
//!
//! A cluster has one level, which is part of its replicated state and only rises. While it is at level N, every node
//! logs, stores, sends and backs up only what the first release of level N understands, and applies each command
//! exactly as that release does. So old and new binaries can be mixed, and any node can go back to the old one.
//!
//! Two checks enforce this:
//! - [`Replica::write`](crate::Replica::write), the only way into the log, refuses a [`Command`] above the level.
//! - A machine asks [`Txn::level`](shardwright_rows::Txn::level) before it does anything new with an old command.
//!
//! A level is raised by a log entry. Before a node stores that entry, it writes the level into its data directory as
//! the directory's *format*, and from then on it puts that format in its requests to other nodes. An older binary
//! refuses both. So it never sees the entry, nor any that follows it.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use bytes::Bytes;
pub use shardwright_rows::Level;

use crate::disk::Disk;

/// The version of this binary.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// What a [`Machine`](crate::Machine) can be asked to log.
pub trait Command: Send + Sync {
    /// The lowest level at which every release understands all of this command.
    fn level(&self) -> Level;

    fn encode(self) -> Bytes;
}

/// A request was refused because its cluster's level is too low. Nothing was done.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error(
    "this needs feature level {needed}, and the cluster is at level {current}. Once every node runs the new release, \
     run `shardwright upgrade finish`"
)]
pub struct LevelTooLow {
    pub needed: Level,
    pub current: Level,
}

/// One node's two levels: the one that it has applied, and the format of its disk, which rises first.
pub(crate) struct Levels {
    disk: Arc<dyn Disk>,
    applied: AtomicU32,
}

impl Levels {
    pub fn new(disk: Arc<dyn Disk>) -> Arc<Self> {
        Arc::new(Self { disk, applied: AtomicU32::new(1) })
    }

    pub fn applied(&self) -> Level {
        Level::new(self.applied.load(Ordering::Acquire))
    }

    pub fn set_applied(&self, level: Level) {
        self.applied.store(level.number(), Ordering::Release);
    }

    pub fn format(&self) -> Level {
        self.disk.format()
    }

    /// Call this before anything of `level` is stored.
    pub fn raise_format(&self, level: Level) -> io::Result<()> {
        if level > self.format() { self.disk.set_format(level) } else { Ok(()) }
    }

    /// Lowers the format to what the state needs, or to `floor` if that is higher. Call this when the log has lost a
    /// raise that was never committed, so that the node can go back to the old binary after all.
    pub fn lower_format(&self, floor: Level) -> io::Result<()> {
        let level = floor.max(self.applied());
        if level < self.format() { self.disk.set_format(level) } else { Ok(()) }
    }
}
