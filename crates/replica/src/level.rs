//! Feature levels, which let a cluster change releases one node at a time.
//!
//! A cluster has one level, which is part of its replicated state and only rises. While it is at level N, every node
//! logs, stores, sends and backs up only what the first release of level N understands, and applies each command
//! exactly as that release does. So old and new binaries can be mixed, and any node can go back to the old one.
//!
//! Two checks enforce this:
//! - [`Replica::write`](crate::Replica::write), the only way into the log, refuses a [`Command`] above the level.
//! - A machine asks [`Txn::level`](crate::Txn::level) before it does anything new with an old command.
//!
//! A level is raised by a log entry. Before a node stores that entry, it writes the level into its data directory as
//! the directory's *format*, and from then on it puts that format in its requests to other nodes. An older binary
//! refuses both. So it never sees the entry, nor any that follows it.

use std::{
    fmt, io,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use bytes::Bytes;

use crate::disk::Disk;

/// The version of this binary.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Level(u32);

impl Level {
    /// Release 0.1.
    pub const ONE: Self = Self(1);
    /// Release 0.2.
    pub const TWO: Self = Self(2);
    /// Release 0.3.
    pub const THREE: Self = Self(3);
    /// The highest that this binary knows.
    pub const LATEST: Self = Self::THREE;

    /// Takes a level's number, or a protobuf field in which 0 stands for level 1.
    pub fn new(number: u32) -> Self {
        Self(number.max(1))
    }

    pub fn number(self) -> u32 {
        self.0
    }

    /// The level as a protobuf field. Level 1 gives 0, which is left out of the message, as release 0.1 expects.
    pub fn to_field(self) -> u32 {
        if self == Self::ONE { 0 } else { self.0 }
    }
}

impl Default for Level {
    fn default() -> Self {
        Self::ONE
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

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
        Level(self.applied.load(Ordering::Acquire))
    }

    pub fn set_applied(&self, level: Level) {
        self.applied.store(level.0, Ordering::Release);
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
