//! One set of rows on disk: a fjall database in a folder of its own.
//!
//! Rows come in sorted runs, each of which becomes table files in one atomic, durable step. fjall's journal is not
//! used: the Raft log already is one, and a second would double the writing and the time to start.

use std::{
    fs, io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use bytes::Bytes;
use fjall::{
    AbstractTree, Database, Keyspace, KeyspaceCreateOptions,
    compaction::Leveled,
    config::{PartitioningPolicy, PinningPolicy},
};

use super::{files::at, table_view};
use crate::rows::View;

/// Each table is synced whole, and the log's next fsync waits behind that.
const TABLE_BYTES: u64 = 16 << 20;
/// Runs are merged once there are this many. With twice as many waiting, each further one is held back.
const RUNS_PER_MERGE: u8 = 8;
const STALL_PER_TABLE: Duration = Duration::from_millis(25);

pub(super) struct Tables {
    rows: Keyspace,
    database: Database,
    /// Last, so that the database is closed before its folder is removed.
    folder: Folder,
}

struct Folder {
    path: PathBuf,
    keep: AtomicBool,
}

impl Drop for Folder {
    fn drop(&mut self) {
        if !*self.keep.get_mut() {
            // Whatever stays is removed at the next start.
            fs::remove_dir_all(&self.path).ok();
        }
    }
}

fn strategy() -> Arc<Leveled> {
    Arc::new(Leveled::default().with_table_target_size(TABLE_BYTES).with_l0_threshold(RUNS_PER_MERGE))
}

impl Tables {
    pub fn open(path: PathBuf, cache_bytes: u64) -> io::Result<Arc<Self>> {
        // fjall keeps the first of several workers for its journal's rows, and it spins while the others merge.
        let database = Database::builder(&path).cache_size(cache_bytes).worker_threads(1).open();
        let database = database.map_err(at(&path))?;
        // Filters and indexes go through the cache in pieces, so that memory does not grow with the data.
        let options = || {
            KeyspaceCreateOptions::default()
                .compaction_strategy(strategy())
                .filter_block_pinning_policy(PinningPolicy::new([true, false]))
                .filter_block_partitioning_policy(PartitioningPolicy::new([false, true]))
                .index_block_partitioning_policy(PartitioningPolicy::new([false, true]))
        };
        let rows = database.keyspace("rows", options).map_err(at(&path))?;
        Ok(Arc::new(Self { rows, database, folder: Folder { path, keep: true.into() } }))
    }

    /// Whether the folder stays when the last view is dropped. At first it does.
    pub fn keep(&self, keep: bool) {
        self.folder.keep.store(keep, Ordering::Relaxed);
    }

    /// It may wait for the disk, and must not run beside a [`write`](Self::write).
    pub fn view(self: &Arc<Self>) -> View {
        // While a snapshot is open, fjall keeps the view's files too. So they are deleted by a merge, not by a reader.
        let keeps_open = (self.database.snapshot(), self.clone());
        table_view::of(&self.rows.tree, self.folder.path.clone(), keeps_open)
    }

    /// `changes` must be in key order.
    pub fn write(&self, changes: impl Iterator<Item = (Bytes, Option<Bytes>)>) -> io::Result<()> {
        thread::sleep(
            STALL_PER_TABLE
                * self.rows.l0_table_count().saturating_sub(2 * usize::from(RUNS_PER_MERGE)) as u32,
        );
        let ingest = || {
            let mut run = self.rows.start_ingestion()?;
            for (key, value) in changes {
                match value {
                    Some(value) => run.write(key, value)?,
                    None => run.write_tombstone(key)?,
                }
            }
            run.finish()
        };
        ingest().map_err(at(&self.folder.path))
    }

    /// Takes one step of merging, and tells whether there may be another to take.
    fn merge(&self) -> io::Result<bool> {
        let before = self.database.seqno();
        let unseen = self.database.supervisor.snapshot_tracker.get_seqno_safe_to_gc();
        self.rows.tree.compact(strategy(), unseen).map_err(at(&self.folder.path))?;
        Ok(self.database.seqno() != before)
    }
}

/// A thread that merges tables. fjall takes one step after each run, and a run makes work for several.
pub(super) struct Merger {
    wake: Option<mpsc::SyncSender<()>>,
    thread: Option<thread::JoinHandle<()>>,
}

impl Merger {
    pub fn start(tables: Arc<Tables>) -> io::Result<Self> {
        let (wake, woken) = mpsc::sync_channel(1);
        let merge = move || {
            // Whatever made a step fail makes the next write fail too, and that stops the node.
            let step = || {
                tables.merge().inspect_err(|error| tracing::warn!(%error, "cannot merge")).unwrap_or(false)
            };
            while woken.recv().is_ok() {
                while woken.try_recv() != Err(mpsc::TryRecvError::Disconnected) && step() {}
            }
        };
        Ok(Self {
            wake: Some(wake),
            thread: Some(thread::Builder::new().name("merger".into()).spawn(merge)?),
        })
    }

    pub fn wake(&self) {
        self.wake.iter().for_each(|wake| _ = wake.try_send(()));
    }
}

impl Drop for Merger {
    fn drop(&mut self) {
        self.wake = None;
        self.thread.take().map(thread::JoinHandle::join);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_is_read_while_a_merge_holds_the_lock() {
        let folder = tempfile::TempDir::new().unwrap();
        let tables = Tables::open(folder.path().join("1"), 1 << 20).unwrap();
        let a = Bytes::from("a");
        let b = Bytes::from("b");
        tables.write([&a, &b].into_iter().map(|key| (key.clone(), Some(key.clone())))).unwrap();
        tables.write([(a.clone(), None)].into_iter()).unwrap();

        let view = tables.view();
        let (done, read) = mpsc::channel();
        let _merging = tables.rows.tree.get_version_history_lock();
        thread::spawn(move || {
            let all = view.chunk(b"a", b"z", 100).unwrap();
            done.send((view.get(b"a").unwrap(), view.get(b"b").unwrap(), all))
        });
        let read = read.recv_timeout(Duration::from_secs(60)).expect("a read waits for the lock");
        assert_eq!(read, (None, Some(b.clone()), vec![(b.clone(), b)]));
    }
}
