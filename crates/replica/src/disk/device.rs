//! What storage must do, and in what order it must make things durable.

use std::{io, ops::Range};

use bytes::Bytes;
use shardwright_rows::{Changes, Level, Row, Rows, View};

use crate::error::Fault;

/// Called once a [`LogWrite`] is durable, or has failed.
pub type Synced = Box<dyn FnOnce(io::Result<()>) + Send>;

/// One atomic change to the log.
pub struct LogWrite {
    /// Consecutive entries by index. They replace any stored from the first of them on.
    pub entries: Vec<(u64, Bytes)>,
    /// Entries below this index may be forgotten.
    pub discard_before: Option<u64>,
    /// Replaces the log's marks.
    pub marks: Bytes,
}

/// Rows that go straight to a table.
pub struct Ingest {
    pub id: u64,
    /// In order, and outside every dropped range. Nobody may look one up meanwhile, or a cache could keep it as absent.
    pub rows: Vec<Row>,
    /// Nothing is done unless each key here has one of the values that are listed, side by side, for it. An absent row is empty.
    pub guards: Vec<Row>,
    /// Clients are writing, so it takes longer and holds up the log less.
    pub is_gentle: bool,
}

impl Ingest {
    pub fn bytes(&self) -> u64 {
        self.rows.iter().map(|(key, value)| (key.len() + value.len()) as u64).sum()
    }

    pub(super) fn is_wanted_by(&self, state: &dyn Rows) -> io::Result<bool> {
        for choices in self.guards.chunk_by(|a, b| a.0 == b.0) {
            let stored = state.get(&choices[0].0)?.unwrap_or_default();
            if choices.iter().all(|(_, value)| *value != stored) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// How full a disk is, and how far behind its merges are.
#[derive(Debug, Default, Clone, Copy)]
pub struct Usage {
    pub state_bytes: u64,
    pub log_bytes: u64,
    /// An estimate of the part of `state_bytes` that is deleted or overwritten rows.
    pub garbage_bytes: u64,
    pub tombstones: u64,
    /// The flushes that no merge has taken in yet.
    pub unmerged_runs: u64,
    /// So much has been ingested that more should wait for the merges.
    pub is_behind_ingests: bool,
    pub free_bytes: u64,
    /// What is free beyond the reserve, and beyond what merging the latest ingests will take.
    pub spare_bytes: u64,
    /// Less than the reserve is free.
    pub is_nearly_full: bool,
    /// The rows of the tables that are also in memory.
    pub cached_bytes: u64,
    pub cache_limit_bytes: u64,
}

/// A node's storage: an identity, a log and the state's rows.
pub trait Disk: Send + Sync + 'static {
    /// What to call it in a message.
    fn place(&self) -> String;

    /// The lowest feature level that a binary must know to open this disk.
    fn format(&self) -> Level;

    /// Atomic, and durable on return.
    fn set_format(&self, level: Level) -> io::Result<()>;

    fn identity(&self) -> io::Result<Option<Bytes>>;

    /// Atomic, and durable on return.
    fn set_identity(&self, identity: Bytes) -> io::Result<()>;

    fn refill_note(&self) -> io::Result<Option<Bytes>>;

    /// Atomic, and durable on return.
    fn set_refill_note(&self, note: Bytes) -> io::Result<()>;

    /// The marks of the last durable [`LogWrite`].
    fn log_marks(&self) -> Option<Bytes>;

    /// The first durable entries in `range`: at least one if there is one, and no more once they reach `max_bytes`.
    fn read_log(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Bytes>>;

    /// Returns at once. Writes become durable in the order given, and after a failure none does.
    fn write_log(&self, write: LogWrite, synced: Synced);

    fn view(&self) -> View;

    /// Atomic and visible on return, but not durable: a crash may lose the latest commits.
    fn commit(&self, changes: &Changes) -> io::Result<()>;

    /// Makes every commit so far durable.
    fn sync_state(&self) -> io::Result<()>;

    /// Tells whether the guards held, and there was room. If so, the rows are visible and durable. Any commit that breaks a guard takes precedence
    /// over them, and so do all after that. Earlier commits may or may not.
    fn ingest(&self, ingest: Ingest) -> io::Result<bool>;

    /// Whether the present state took that ingest. One that was installed has taken none.
    fn has_ingested(&self, id: u64) -> bool;

    fn usage(&self) -> Usage;

    /// While few writes come, a disk may spend more on freeing space.
    fn set_idle(&self, is_idle: bool);

    /// The first read or write of the state that failed, including those in the background.
    fn fault(&self) -> Option<Fault>;

    /// Records a [`fault`](Self::fault) of the state that its reader has found.
    fn set_fault(&self, fault: Fault);

    /// Starts a second, empty set of rows. It vanishes unless installed.
    fn stage(&self) -> io::Result<Box<dyn Staging>>;
}

/// A snapshot on its way in.
pub trait Staging: Send + Sync {
    fn add(&mut self, rows: Vec<Row>) -> io::Result<()>;

    /// Replaces the state with these rows. Atomic, and durable on return.
    fn install(self: Box<Self>) -> io::Result<()>;
}
