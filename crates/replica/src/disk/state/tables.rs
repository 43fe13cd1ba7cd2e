//! One set of table files, through lsm-tree.
//!
//! Rows come in sorted runs, each of which becomes files in one atomic, durable step. lsm-tree's own memtable is not
//! used.

use std::{
    collections::VecDeque,
    fs, io,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use bytes::Bytes;
use lsm_tree::{
    AbstractTree, AnyTree, Cache, CompressionType, Config, DescriptorTable, Guard, SeqNo,
    SequenceNumberCounter,
    compaction::{
        Leveled,
        filter::{CompactionFilter, Context, Factory, ItemAccessor, Verdict},
    },
    config::{CompressionPolicy, PartitioningPolicy},
};
use parking_lot::Mutex;
use shardwright_host::blocking;
use shardwright_rows::{Direction, Ranges, Scan};

use super::{
    bloom::Bloom,
    cache::RowCache,
    damage::diagnose,
    garbage::TableStats,
    markers::{self, Markers},
    shared_row::SharedRow,
    writeback::{Pacer, Step, Writeback},
};
use crate::{
    disk::files::{at, sync_parent},
    error::Fault,
};

/// Where the tables are, within a generation's folder.
const TREE: &str = "keyspaces/1";
const TABLE_BYTES: u64 = 16 << 20;
pub(super) const RUNS_PER_MERGE: u8 = 8;
/// Scans fill this cache, and the kernel keeps the same blocks, so memory beyond it is better spent on rows.
const MAX_BLOCK_CACHE_BYTES: u64 = 24 << 20;
/// Or an eighth of the files that the process may have open, if that is less.
const MAX_OPEN_FILES: usize = 400;

pub(super) struct Tables {
    tree: AnyTree,
    /// Rises with each change to the set of files. A read names one, and sees the files as they were then.
    version: SequenceNumberCounter,
    shared: Arc<Mutex<Shared>>,
    pub rows: RowCache,
    pub fault: OnceLock<Fault>,
    /// Last, so that the tree is closed before its folder is removed.
    folder: Folder,
}

/// What views and merges need to know beyond the files.
struct Shared {
    markers: Markers,
    /// The views that may still be held, oldest first.
    views: VecDeque<(SeqNo, Weak<TableView>)>,
    filter: Option<Arc<Bloom>>,
    /// Absent until the tree is open.
    writeback: Option<Arc<Writeback>>,
    is_closing: Arc<AtomicBool>,
}

impl Shared {
    fn pacer(&self, step: Step) -> Pacer {
        self.writeback.as_ref().expect("only an open tree is written").pacer(step)
    }
}

struct Folder {
    path: PathBuf,
    keep: AtomicBool,
}

impl Drop for Folder {
    fn drop(&mut self) {
        if !*self.keep.get_mut() {
            // Whatever stays is removed at the next start.
            blocking(|| fs::remove_dir_all(&self.path)).ok();
        }
    }
}

impl Tables {
    /// Opens the tables in `path`, or makes the folder. `cache_bytes` is for what has been read from the files.
    pub fn open(path: PathBuf, cache_bytes: u64) -> Result<Arc<Self>, Fault> {
        let tree_path = path.join(TREE);
        if !path.exists() {
            fs::create_dir_all(&tree_path).map_err(at(&path))?;
            tree_path.ancestors().take(3).try_for_each(sync_parent).map_err(at(&path))?;
        } else if !tree_path.join("current").exists() {
            return Err(Fault::DamagedState(format!("{} is missing", tree_path.join("current").display())));
        }
        let shared = Arc::new(Mutex::new(Shared {
            markers: Markers::default(),
            views: VecDeque::new(),
            filter: None,
            writeback: None,
            is_closing: Arc::default(),
        }));
        let next_version = SequenceNumberCounter::default();
        let version = SequenceNumberCounter::default();
        let block_bytes = MAX_BLOCK_CACHE_BYTES.min(cache_bytes / 2);
        let tree = Config::new(&tree_path, next_version.clone(), version.clone())
            .use_cache(Arc::new(Cache::with_capacity_bytes(block_bytes)))
            .use_descriptor_table(Some(Arc::new(DescriptorTable::new(
                MAX_OPEN_FILES.min(shardwright_host::open_file_limit() / 8),
            ))))
            // Filters and indexes go through the cache in pieces, so that memory does not grow with the data.
            .filter_block_partitioning_policy(PartitioningPolicy::new([false, true]))
            .index_block_partitioning_policy(PartitioningPolicy::new([false, true]))
            .data_block_compression_policy(CompressionPolicy::new([
                CompressionType::None,
                CompressionType::None,
                CompressionType::Lz4,
            ]))
            .with_compaction_filter_factory(Some(Arc::new(Filters(AssertUnwindSafe(shared.clone())))))
            .open()
            .map_err(|error| diagnose(&tree_path, &error))?;
        for counter in [&next_version, &version] {
            counter.set(tree.get_highest_persisted_seqno().map_or(1, |highest| highest + 1));
        }
        for row in tree.prefix(markers::PREFIX, version.get(), None) {
            let marker = row.key().map_err(|error| diagnose(&tree_path, &error))?;
            shared.lock().markers.add(&marker)?;
        }
        if let AnyTree::Standard(tree) = &tree {
            shared.lock().writeback =
                Some(Writeback::new(tree_path.join("tables"), tree.table_id_counter.clone()).into());
        }
        let folder = Folder { path, keep: true.into() };
        let rows = RowCache::new(cache_bytes - block_bytes);
        Ok(Arc::new(Self { tree, version, shared, rows, fault: OnceLock::new(), folder }))
    }

    /// Records the fault, which stops the node.
    fn fail(&self, error: lsm_tree::Error) -> io::Error {
        let diagnose = || diagnose(&self.folder.path.join(TREE), &error);
        if self.shared.lock().is_closing.load(Ordering::Relaxed) {
            return io::Error::other(error);
        }
        self.fault.get_or_init(diagnose).clone().into()
    }

    /// Runs a background thread's work, so that no way for it to fail goes unnoticed.
    pub fn stop_on_failure(&self, work: impl FnOnce() -> io::Result<()>) {
        let ended = catch_unwind(AssertUnwindSafe(work));
        if let Err(error) = ended.unwrap_or_else(|_| Err(io::Error::other("a flush or a merge panicked"))) {
            self.fail(error.into());
        }
    }

    pub fn check(&self) -> io::Result<()> {
        self.fault.get().map_or(Ok(()), |fault| Err(fault.clone().into()))
    }

    /// Whether the folder stays when the last view is dropped. At first it does.
    pub fn keep(&self, keep: bool) {
        self.folder.keep.store(keep, Ordering::Relaxed);
    }

    pub fn is_kept(&self) -> bool {
        self.folder.keep.load(Ordering::Relaxed)
    }

    /// Makes a merge that is under way give up. The files that it leaves are removed at the next start.
    pub fn close(&self) {
        self.shared.lock().is_closing.store(true, Ordering::Relaxed);
    }

    /// The rows as they are now, after so many flushes. It does not wait for the disk.
    pub fn view(self: &Arc<Self>, flushes: u64) -> Arc<TableView> {
        let mut shared = self.shared.lock();
        let version = self.version.get();
        let (dropped, filter) = (shared.markers.dropped(), shared.filter.clone());
        let view = Arc::new(TableView { tables: self.clone(), version, dropped, filter, flushes });
        shared.views.retain(|(_, view)| view.strong_count() > 0);
        shared.views.push_back((version, Arc::downgrade(&view)));
        view
    }

    /// For later views. It must have every key that is in the tables, and get each new one before a view may need it.
    pub fn set_filter(&self, filter: Option<Arc<Bloom>>) {
        self.shared.lock().filter = filter;
    }

    pub fn version(&self) -> SeqNo {
        self.version.get()
    }

    /// No view, now or later, reads a version below this.
    pub fn oldest_version_in_use(&self) -> SeqNo {
        let shared = self.shared.lock();
        let held = shared.views.iter().find(|(_, view)| view.strong_count() > 0);
        held.map_or(self.version.get(), |(version, _)| *version)
    }

    pub fn dropped(&self) -> Ranges {
        self.shared.lock().markers.dropped()
    }

    pub fn stats(&self) -> TableStats {
        let tombstones = self.tree.tombstone_count();
        TableStats {
            bytes: self.tree.disk_space(),
            rows: (self.tree.approximate_len() as u64).max(tombstones),
            tombstones,
            unmerged_runs: self.tree.l0_run_count() as u64,
        }
    }

    /// The bytes that are free on the file system, and its size.
    pub fn space(&self) -> io::Result<(u64, u64)> {
        let space = rustix::fs::statvfs(&self.folder.path)
            .map_err(|error| self.fail(io::Error::from(error).into()))?;
        Ok((space.f_bavail.saturating_mul(space.f_frsize), space.f_blocks.saturating_mul(space.f_frsize)))
    }

    /// Writes one run, and gives the number of rows in it. `rows` must be in key order, and outside `dropped`.
    pub fn write(
        &self,
        rows: impl Iterator<Item = io::Result<(Bytes, Option<Bytes>)>>,
        dropped: &[Range<Bytes>],
        step: Step,
    ) -> io::Result<u64> {
        let markers = self.shared.lock().markers.take_changes(dropped);
        let (mut count, mut pacer) = (0, self.shared.lock().pacer(step));
        let mut run = self.tree.ingestion().map_err(|error| self.fail(error))?;
        // lsm-tree begins a run's second table only after 64 MiB.
        pacer.ignore_later_tables();
        for row in rows.chain(markers.clone().into_iter().map(Ok)) {
            let (key, value) = row?;
            pacer.count(key.len() + value.as_ref().map_or(0, Bytes::len))?;
            let written = match value {
                Some(value) => run.write(key, value),
                None => run.write_tombstone(key),
            };
            written.map_err(|error| self.fail(error))?;
            count += 1;
        }
        run.finish().map_err(|error| self.fail(error))?;
        let mut shared = self.shared.lock();
        for (marker, _) in markers.iter().filter(|(_, value)| value.is_some()) {
            shared.markers.add(marker)?;
        }
        Ok(count)
    }

    /// Takes one step of merging by size, if there is one to take. The first level is as large as the runs of one merge.
    pub fn merge_by_size(&self, run_bytes: u64) -> io::Result<()> {
        let strategy = Leveled::default()
            .with_table_target_size(TABLE_BYTES.max(run_bytes))
            .with_l0_threshold(RUNS_PER_MERGE);
        self.tree.compact(Arc::new(strategy), self.oldest_version_in_use()).map_err(|error| self.fail(error))
    }

    /// Rewrites every table, without its garbage.
    pub fn merge_all(&self) -> io::Result<()> {
        self.tree.major_compact(TABLE_BYTES, self.oldest_version_in_use()).map_err(|error| self.fail(error))
    }

    pub fn marker_count(&self) -> usize {
        self.shared.lock().markers.count()
    }

    /// Retires the markers whose ranges have no row left in the files, and gives the number that it looked at and kept.
    /// No merge may be running.
    pub fn retire_markers(self: &Arc<Self>) -> io::Result<usize> {
        let (live, is_closing) = {
            let shared = self.shared.lock();
            (shared.markers.live(), shared.is_closing.clone())
        };
        let (view, mut retired, mut emptied) = (self.view(0), Vec::new(), Ranges::default());
        let mut kept = 0;
        for (marker, range) in live.into_iter().take_while(|_| !is_closing.load(Ordering::Relaxed)) {
            if view.clone().scan_files(Direction::Forward, range.clone()).next().transpose()?.is_none() {
                retired.push(marker);
                emptied.insert(range);
            } else {
                kept += 1;
            }
        }
        if !retired.is_empty() {
            // Only their markers hid the dropped rows that it has.
            self.rows.forget(&emptied);
            self.shared.lock().markers.retire(retired);
        }
        Ok(kept)
    }

    /// Removes the tables that lie wholly within a dropped range, without reading them.
    pub fn remove_tables_in(&self, range: Range<Bytes>) -> io::Result<()> {
        self.tree.drop_range(range).map_err(|error| self.fail(error))
    }

    /// Deletes the files that merges have replaced and no view reads. lsm-tree does that only when tables are added,
    /// so this adds none.
    pub fn delete_old_files(&self) -> io::Result<()> {
        self.tree
            .register_tables(&[], None, None, &[], self.oldest_version_in_use())
            .map_err(|error| self.fail(error))
    }
}

/// Gives each merge a [`Filter`].
struct Filters(AssertUnwindSafe<Arc<Mutex<Shared>>>);

/// Discards dropped rows during a merge.
struct Filter {
    dropped: Ranges,
    pacer: Pacer,
    is_closing: Arc<AtomicBool>,
}

impl Factory for Filters {
    fn name(&self) -> &str {
        "dropped ranges"
    }

    fn make_filter(&self, _: &Context) -> Box<dyn CompactionFilter> {
        let shared = self.0.lock();
        Box::new(Filter {
            dropped: shared.markers.dropped(),
            pacer: shared.pacer(Step::Usual),
            is_closing: shared.is_closing.clone(),
        })
    }
}

impl CompactionFilter for Filter {
    fn filter_item(&mut self, item: ItemAccessor<'_>, _: &Context) -> lsm_tree::Result<Verdict> {
        if self.is_closing.load(Ordering::Relaxed) {
            return Err(io::Error::other("the node is stopping").into());
        }
        let key = &item.key()[..];
        if self.dropped.contains(key) {
            return Ok(Verdict::Destroy);
        }
        self.pacer.count(key.len() + item.value()?.len())?;
        Ok(Verdict::Keep)
    }
}

/// The tables as of one version, whose files stay for as long as this is held.
pub(super) struct TableView {
    tables: Arc<Tables>,
    version: SeqNo,
    dropped: Ranges,
    filter: Option<Arc<Bloom>>,
    flushes: u64,
}

impl TableView {
    pub fn get_from_memory(&self, key: &[u8]) -> Option<Option<Bytes>> {
        if self.dropped.contains(key) {
            return Some(None);
        }
        let is_new = || self.filter.as_ref().is_some_and(|filter| !filter.may_contain(key));
        self.tables.rows.get(key, self.flushes).or_else(|| is_new().then_some(None))
    }

    /// For a row that [`get_from_memory`](Self::get_from_memory) does not have. With `outlasts_flush`, the row is known not
    /// to be among those of the next flush.
    pub fn get(&self, key: &[u8], outlasts_flush: bool) -> io::Result<Option<Bytes>> {
        let value = self.tables.tree.get(key, self.version).map_err(|error| self.tables.fail(error))?;
        let row = SharedRow::new(key, value.as_deref());
        self.tables.rows.remember(row.clone(), self.flushes..=self.flushes + u64::from(outlasts_flush));
        Ok(row.into_value())
    }

    /// The size of the row's value, if there is such a row.
    pub fn size_of(&self, key: &[u8]) -> io::Result<Option<u32>> {
        if let Some(value) = self.get_from_memory(key) {
            return Ok(value.map(|value| value.len() as u32));
        }
        self.tables.tree.size_of(key, self.version).map_err(|error| self.tables.fail(error))
    }

    /// The first keys in the files from `start` on. Unlike other reads, it records no fault.
    pub fn keys_from(&self, start: Bytes, count: usize) -> lsm_tree::Result<Vec<Bytes>> {
        // Copied, because a slice would keep its whole block in memory.
        let rows = self.tables.tree.range(start.., self.version, None).take(count);
        rows.map(|row| Ok(Bytes::copy_from_slice(&row.key()?))).collect()
    }

    pub fn scan(self: Arc<Self>, direction: Direction, range: Range<Bytes>) -> Scan<'static> {
        let gaps = self.dropped.gaps(direction, &range.start, &range.end);
        Box::new(gaps.flat_map(move |gap| self.clone().scan_files(direction, gap)))
    }

    /// Also gives rows that have been dropped, and are still in the files.
    pub fn scan_files(self: Arc<Self>, direction: Direction, range: Range<Bytes>) -> Scan<'static> {
        let rows = self.tables.tree.range(range, self.version, None).map(move |row| {
            let (key, value) = row.into_inner().map_err(|error| self.tables.fail(error))?;
            Ok((key.into(), value.into()))
        });
        direction.order(rows)
    }
}
