//! What a node offers whoever keeps a continuous backup of it, and what it is told in return.

use std::{
    io,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use parking_lot::Mutex;
use prometheus_client::{metrics::gauge::ConstGauge, registry::Registry};
use prost::Message;
use shardwright_proto::v1;
use shardwright_rows::{Row, View, decode};

use crate::{
    chunks::Chunks,
    core::Core,
    disk::Usage,
    pb::{self, entry::Payload},
};

/// An archive that lacks writes older than this has a problem.
pub const MAX_ARCHIVE_LAG_MS: u64 = 5000;
/// So does one whose log has had no base to start from for this long.
const MAX_BASELESS_MS: u64 = 60_000;
const SPANS_LISTED: usize = 8;
const MAX_PROBLEM_CHARS: usize = 400;

/// Which cluster some saved state is of.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Provenance {
    pub purpose: String,
    pub cluster: u64,
    /// The first of the clusters that the state has passed through, by restores. It may be this one.
    pub lineage: u64,
}

impl From<pb::Identity> for Provenance {
    fn from(pb::Identity { purpose, cluster, lineage, .. }: pb::Identity) -> Self {
        Self { purpose, cluster, lineage: if lineage == 0 { cluster } else { lineage } }
    }
}

/// A committed log entry, as a disk stores it.
#[derive(Clone)]
pub struct SavedEntry {
    pub index: u64,
    /// The cluster's clock when it was proposed, or 0 for an entry that has no time.
    pub unix_millis: u64,
    pub bytes: Bytes,
    /// It stands for rows that are not in the log.
    is_ingest: bool,
}

impl SavedEntry {
    pub fn read(bytes: Bytes) -> io::Result<Self> {
        let entry: pb::Entry = decode(bytes.clone())?;
        let pb::Batch { unix_millis, ingest, .. } = match entry.payload {
            Some(Payload::Batch(batch)) => decode(batch)?,
            _ => pb::Batch::default(),
        };
        Ok(Self { index: entry.id.unwrap_or_default().index, unix_millis, bytes, is_ingest: ingest != 0 })
    }
}

/// Every row of `view`, in order and about a megabyte at a time.
pub fn rows_of(view: View) -> impl Iterator<Item = io::Result<Vec<Row>>> + Send {
    let mut chunks = Chunks::new(view);
    std::iter::from_fn(move || Some(chunks.read()).filter(|read| !read.as_ref().is_ok_and(Vec::is_empty)))
}

/// How far a leader's archive has got. The times are Unix milliseconds.
#[derive(Debug, Clone, Default)]
pub struct ArchiveProgress {
    pub window: Vec<v1::Span>,
    pub led_since: u64,
    /// It has every write that was acknowledged by then. At first, when this node began to lead.
    pub caught_up_at: u64,
    /// Why the last upload of the log failed.
    pub log_error: Option<String>,
    /// Why it cannot have a new base, or be tidied.
    pub other_error: Option<String>,
}

/// A node's state and committed log, for reading. Clones are of the same node.
#[derive(Clone)]
pub struct Tap {
    core: Arc<Core>,
    /// Absent unless this node leads and has an archive.
    pub progress: Arc<Mutex<Option<ArchiveProgress>>>,
}

impl Tap {
    pub(crate) fn new(core: Arc<Core>) -> Self {
        Self { core, progress: Arc::default() }
    }

    pub fn provenance(&self) -> Provenance {
        self.core.identity.get().into()
    }

    pub fn view(&self) -> View {
        self.core.disk.view()
    }

    pub fn usage(&self) -> Usage {
        *self.core.usage.lock()
    }

    /// The entries of `indexes` that the log still has, until they reach `max_bytes`. They must have been applied.
    /// They end before any that could not be replayed.
    pub fn entries(&self, indexes: Range<u64>, max_bytes: usize) -> io::Result<Vec<SavedEntry>> {
        let entries = self.core.log.read(indexes, max_bytes)?;
        let saved =
            entries.iter().map(|entry| SavedEntry::read(pb::Entry::from(entry).encode_to_vec().into()));
        saved.take_while(|entry| !entry.as_ref().is_ok_and(|it| it.is_ingest)).collect()
    }

    /// From now on, this node proposes no change that its log would lack.
    pub fn log_every_row(&self) {
        self.core.is_archived.store(true, Relaxed);
    }

    /// Keeps the entries after `index` in the log, for as long as its size and the disk allow.
    pub fn keep_log_after(&self, index: Option<u64>) {
        self.core.archived_index.store(index.unwrap_or(u64::MAX), Relaxed);
    }

    fn lag_ms(&self, progress: &ArchiveProgress) -> u64 {
        self.core.clock.now().abs_diff(progress.caught_up_at)
    }

    pub(crate) fn describe(&self) -> Option<v1::Archive> {
        let progress = self.progress.lock().clone()?;
        let lag_ms = self.lag_ms(&progress);
        let problem = match progress.log_error {
            _ if lag_ms <= MAX_ARCHIVE_LAG_MS => {
                let window_end = progress.window.last().map_or(0, |span| span.to_ms).max(progress.led_since);
                let is_baseless = progress.caught_up_at > window_end + MAX_BASELESS_MS;
                progress
                    .other_error
                    .or(is_baseless.then(|| "its base is not finished".to_owned()))
                    .unwrap_or_default()
            }
            cause => format!(
                "it is {} s behind: {}",
                lag_ms / 1000,
                cause.as_deref().unwrap_or("uploads are slow")
            ),
        };
        let window = progress.window[progress.window.len().saturating_sub(SPANS_LISTED)..].to_vec();
        Some(v1::Archive { window, problem: problem.chars().take(MAX_PROBLEM_CHARS).collect() })
    }

    pub(crate) fn register_metrics(&self, registry: &mut Registry) {
        let Some(progress) = self.progress.lock().clone() else { return };
        let is_failing = self.describe().is_some_and(|it| !it.problem.is_empty());
        let newest_ms = progress.window.last().map_or(0, |span| span.to_ms - span.from_ms);
        for (name, help, value) in [
            (
                "archive_lag_seconds",
                "The age of the writes that the archive lacks",
                self.lag_ms(&progress) as f64 / 1000.0,
            ),
            ("archive_window_seconds", "How far back it reaches without a gap", newest_ms as f64 / 1000.0),
            ("archive_gaps", "The gaps in its window", progress.window.len().saturating_sub(1) as f64),
            (
                "archive_failing",
                "1 while it is behind, or cannot take a base",
                f64::from(u8::from(is_failing)),
            ),
        ] {
            registry.register(name, help, ConstGauge::new(value));
        }
    }
}
