//! One set of tables, with the buffers above it and the two threads that keep it in shape.
//!
//! Commits go to the active buffer. When that is full it is frozen, and the [`flusher`] writes it out while the next
//! one fills. The [`merger`] merges tables by size, and all of them when they hold enough garbage. Neither thread holds
//! the lock while it uses the disk. If either fails it records a fault and ends, and every later commit fails.

mod flusher;
mod merger;

use std::{
    io,
    ops::Range,
    path::PathBuf,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};
use shardwright_host::blocking;
use shardwright_rows::{Changes, View};

use super::{
    buffer::{Buffer, Layer},
    filter::KeyFilter,
    garbage::{Garbage, TableStats},
    receipts::Receipts,
    tables::{TableView, Tables},
    view::{Layers, StateView},
};
use crate::{
    disk::{
        device::{Ingest, Usage},
        threads::on_new_thread,
    },
    error::Fault,
};

const SMALL_BUFFER_BYTES: u64 = 64 << 20;
/// About what the small rows of a store's whole log take. They are flushed by then anyway.
const LARGE_BUFFER_BYTES: u64 = 192 << 20;
const TICK: Duration = Duration::from_millis(500);

pub(in crate::disk) struct Generation {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    tables: Arc<Tables>,
    buffer_bytes: u64,
    /// Whoever adds a run to the tables holds this lock, and takes it before `state`.
    filter: Mutex<KeyFilter>,
    receipts: Receipts,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    active: Buffer,
    frozen: Option<Arc<Layer>>,
    on_disk: Arc<TableView>,
    latest: Arc<StateView>,
    flushes: u64,
    stats: TableStats,
    garbage: Garbage,
    /// The rows that the tables would have if no merge had removed any.
    rows_written: u64,
    /// Dropped ranges whose rows are not yet counted as garbage.
    uncounted: Vec<Range<Bytes>>,
    /// The file system's free bytes, and its size.
    space: (u64, u64),
    /// The bytes that were ingested since the merges were last done, and when the latest were.
    ingested: Option<(u64, Instant)>,
    is_idle: bool,
    is_stopped: bool,
}

impl State {
    fn layers(&self) -> Layers {
        Layers { active: self.active.latest(), frozen: self.frozen.clone(), tables: self.on_disk.clone() }
    }

    /// Call it after the set of tables has changed.
    fn show_tables(&mut self, tables: &Arc<Tables>, stats: TableStats) {
        (self.on_disk, self.stats) = (tables.view(self.flushes), stats);
        self.refresh_latest_view();
    }

    /// Call it after rows have moved between the layers.
    fn refresh_latest_view(&self) {
        *self.latest.0.write() = self.layers();
    }
}

/// Where cores are short, this thread then gets a third of the share that one which serves clients does.
fn lower_priority() {
    // Only on Linux does it apply to one thread.
    #[cfg(target_os = "linux")]
    rustix::process::nice(5).ok();
}

impl Generation {
    /// Each of the two buffers gets a quarter of a small memory and a sixteenth of a large one, and the filter up to a
    /// sixteenth. The rest is for caches.
    pub(super) fn open(path: PathBuf, cache_bytes: u64) -> Result<Self, Fault> {
        let buffer_bytes =
            (cache_bytes / 4).min((cache_bytes / 16).clamp(SMALL_BUFFER_BYTES, LARGE_BUFFER_BYTES));
        let filter_bytes = (cache_bytes / 16).clamp(8, 16 << 20);
        let tables = Tables::open(path.clone(), cache_bytes.saturating_sub(2 * buffer_bytes + filter_bytes))?;
        let active = Buffer::new();
        let on_disk = tables.view(0);
        let layers = Layers { active: active.latest(), frozen: None, tables: on_disk.clone() };
        let stats = tables.stats();
        let state = State {
            active,
            frozen: None,
            on_disk,
            latest: Arc::new(StateView(RwLock::new(layers))),
            flushes: 0,
            stats,
            garbage: Garbage::guess(stats),
            rows_written: stats.rows,
            uncounted: tables.dropped().iter().collect(),
            space: tables.space()?,
            ingested: None,
            is_idle: false,
            is_stopped: false,
        };
        let shared = Arc::new(Shared {
            tables,
            buffer_bytes,
            filter: Mutex::new(KeyFilter::new(filter_bytes)),
            receipts: Receipts::open(&path)?,
            state: Mutex::new(state),
            changed: Condvar::new(),
        });
        let mut generation = Self { shared, threads: Vec::new() };
        generation.spawn("flusher", Shared::keep_flushing)?;
        generation.spawn("merger", Shared::keep_merging)?;
        Ok(generation)
    }

    fn spawn(&mut self, name: &str, work: fn(&Shared) -> io::Result<()>) -> io::Result<()> {
        let shared = self.shared.clone();
        self.threads.push(thread::Builder::new().name(name.into()).spawn(move || {
            lower_priority();
            shared.tables.stop_on_failure(|| work(&shared));
            shared.stop();
        })?);
        Ok(())
    }

    pub fn view(&self) -> View {
        self.shared.state.lock().latest.clone()
    }

    pub fn commit(&self, changes: &Changes) -> io::Result<()> {
        self.shared.tables.check()?;
        let mut state = self.shared.state.lock();
        state.active.write(changes);
        state.latest = Arc::new(StateView(RwLock::new(state.layers())));
        let mut limit = self.shared.buffer_bytes;
        if !self.shared.tables.is_kept() {
            // A snapshot that is still arriving takes its memory beside that of the state in use.
            limit = limit.min(SMALL_BUFFER_BYTES);
        }
        if !state.active.is_full(limit as usize) {
            return Ok(());
        }
        blocking(|| self.shared.freeze(&mut state))
    }

    /// Waits until every commit so far is in the tables.
    pub fn sync(&self) -> io::Result<()> {
        let mut state = self.shared.state.lock();
        self.shared.freeze(&mut state)?;
        let goal = state.flushes + u64::from(state.frozen.is_some());
        self.shared.wait_until(&mut state, |state| state.flushes >= goal)
    }

    pub fn ingest(&self, ingest: Ingest) -> io::Result<bool> {
        on_new_thread("ingester", || {
            lower_priority();
            self.shared.ingest(ingest)
        })?
    }

    pub fn has_ingested(&self, id: u64) -> bool {
        self.shared.receipts.contains(id)
    }

    #[cfg(test)]
    pub fn marker_count(&self) -> usize {
        self.shared.tables.marker_count()
    }

    pub fn set_idle(&self, is_idle: bool) {
        self.shared.state.lock().is_idle = is_idle;
    }

    /// The tables' part of it, and the file system's.
    pub fn usage(&self, reserve_bytes: impl FnOnce(u64) -> u64) -> Usage {
        let cached_bytes = self.shared.tables.rows.bytes();
        let state = self.shared.state.lock();
        let State { stats, garbage, space: (free_bytes, total_bytes), .. } = *state;
        let reserve_bytes = reserve_bytes(total_bytes);
        Usage {
            spare_bytes: free_bytes
                .saturating_sub(reserve_bytes + state.ingested.map_or(0, |(bytes, _)| bytes)),
            state_bytes: stats.bytes,
            garbage_bytes: garbage.bytes.min(stats.bytes),
            tombstones: stats.tombstones,
            unmerged_runs: stats.unmerged_runs,
            is_behind_ingests: state.is_behind_ingests(),
            free_bytes,
            is_nearly_full: free_bytes < reserve_bytes,
            log_bytes: 0,
            cached_bytes,
            cache_limit_bytes: self.shared.tables.rows.limit_bytes,
        }
    }

    /// The first read, flush or merge that failed.
    pub(super) fn fault(&self) -> Option<Fault> {
        self.shared.tables.fault.get().cloned()
    }

    pub fn set_fault(&self, fault: Fault) {
        self.shared.tables.fault.set(fault).ok();
    }

    pub(super) fn keep_files(&self, keep: bool) {
        self.shared.tables.keep(keep);
    }
}

impl Drop for Generation {
    /// No writing may go on once the directory is unlocked.
    fn drop(&mut self) {
        self.shared.tables.close();
        self.shared.stop();
        blocking(|| self.threads.drain(..).for_each(|thread| drop(thread.join())));
    }
}

impl Shared {
    fn stop(&self) {
        self.state.lock().is_stopped = true;
        self.changed.notify_all();
    }

    /// Gives up the lock while it waits.
    fn wait_until(
        &self,
        state: &mut MutexGuard<'_, State>,
        holds: impl Fn(&State) -> bool,
    ) -> io::Result<()> {
        self.changed.wait_while(state, |state| !holds(state) && !state.is_stopped);
        self.tables.check()?;
        if holds(state) { Ok(()) } else { Err(io::Error::other("the tables are closed")) }
    }

    /// Hands the active buffer to the flusher, once that has finished with the one before.
    fn freeze(&self, state: &mut MutexGuard<'_, State>) -> io::Result<()> {
        self.wait_until(state, |state| state.frozen.is_none())?;
        if state.active.bytes() > 0 {
            state.frozen = Some(std::mem::replace(&mut state.active, Buffer::new()).latest());
            state.refresh_latest_view();
            self.changed.notify_all();
        }
        Ok(())
    }
}
