//! One set of tables, with the buffers above it and the two threads that keep it in shape.
//!
//! Commits go to the active buffer. When that is full it is frozen, and the *flusher* writes it out while the next
//! one fills. The *merger* merges tables by size, and all of them when they hold enough garbage. Neither thread holds
//! the lock while it uses the disk. If either fails it records a fault and ends, and every later commit fails.

use std::{
    collections::BTreeSet,
    io,
    ops::Range,
    path::PathBuf,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use bytes::Bytes;
use itertools::Itertools;
use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};
use shardwright_host::blocking;
use shardwright_rows::{Changes, Direction::Forward, View};

use super::{
    buffer::{Buffer, Layer},
    filter::KeyFilter,
    garbage::{Garbage, TableStats},
    receipts::Receipts,
    tables::{RUNS_PER_MERGE, TableView, Tables},
    view::{Layers, StateView},
};
use crate::{
    disk::device::{Ingest, Usage},
    error::Fault,
};

/// With this many runs waiting for a merge, flushes wait too, and so in the end do commits.
const MAX_UNMERGED_RUNS: u64 = 48;
/// A dropped range with no more rows than this becomes tombstones, so that markers stay few.
const SMALL_RANGE_ROWS: usize = 64;
/// A dropped range with more bytes than this may cover whole tables.
const LARGE_RANGE_BYTES: u64 = 4 << 20;
/// A flush looks up one in so many of the rows that it writes, to see whether they overwrite others.
const OVERWRITE_SAMPLE: u64 = 32;
/// After merging all the tables, the merger rests for this many times as long as that took.
const REST_FACTOR: u32 = 4;
/// Ingested tables seldom overlap, so they cost reads little. Merges leave the disk to them until so much has come, or none for
/// so long. By then the shard that they are of has usually been handed off.
const UNMERGED_INGEST_BYTES: u64 = 1 << 30;
const INGEST_PAUSE: Duration = Duration::from_secs(2);
/// Where cores are short, the two threads get a third of the share that one which serves clients does.
#[cfg(target_os = "linux")]
const NICENESS: i32 = 5;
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
    fn is_behind_ingests(&self) -> bool {
        self.ingested.is_some_and(|(bytes, _)| bytes >= UNMERGED_INGEST_BYTES)
    }

    fn merges_can_wait(&self) -> bool {
        self.ingested.is_some_and(|(_, at)| at.elapsed() < INGEST_PAUSE)
            && !self.is_behind_ingests()
            && self.stats.unmerged_runs < RUNS_PER_MERGE.into()
    }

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

impl Generation {
    /// Up to a quarter of the memory is for each of the two buffers, and a sixteenth for the filter. The rest is for caches.
    pub(super) fn open(path: PathBuf, cache_bytes: u64) -> Result<Self, Fault> {
        let (buffer_bytes, filter_bytes) =
            ((cache_bytes / 4).min(64 << 20), (cache_bytes / 16).clamp(8, 16 << 20));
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
            // Only on Linux does this apply to one thread.
            #[cfg(target_os = "linux")]
            rustix::process::nice(NICENESS).ok();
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
        if (state.active.bytes() as u64) < self.shared.buffer_bytes {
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

    /// No flush comes between checking the guards and adding the run. So a commit that breaks a guard is flushed after it.
    pub fn ingest(&self, ingest: Ingest) -> io::Result<bool> {
        let Shared { tables, filter, receipts, state, .. } = &*self.shared;
        let mut filter = filter.lock();
        tables.check()?;
        if !ingest.is_wanted_by(&*self.view())? {
            return Ok(false);
        }
        let mut bytes = 0;
        let rows = ingest.rows.into_iter().map(|(key, value)| {
            filter.add(&key);
            tables.rows.remove(&key);
            bytes += (key.len() + value.len()) as u64;
            Ok((key, Some(value)))
        });
        let rows = tables.write(rows, &[])?;
        receipts.add(ingest.id)?;

        let stats = tables.stats();
        let mut state = state.lock();
        state.ingested = Some((state.ingested.map_or(0, |(earlier, _)| earlier) + bytes, Instant::now()));
        state.rows_written += rows;
        state.show_tables(tables, stats);
        Ok(true)
    }

    pub fn has_ingested(&self, id: u64) -> bool {
        self.shared.receipts.contains(id)
    }

    pub fn set_idle(&self, is_idle: bool) {
        self.shared.state.lock().is_idle = is_idle;
    }

    /// The tables' part of it, and the file system's.
    pub fn usage(&self, reserve_bytes: impl FnOnce(u64) -> u64) -> Usage {
        let state = self.shared.state.lock();
        let State { stats, garbage, space: (free_bytes, total_bytes), .. } = *state;
        let reserve_bytes = reserve_bytes(total_bytes);
        Usage {
            spare_bytes: free_bytes.saturating_sub(reserve_bytes),
            state_bytes: stats.bytes,
            garbage_bytes: garbage.bytes.min(stats.bytes),
            tombstones: stats.tombstones,
            unmerged_runs: stats.unmerged_runs,
            is_behind_ingests: state.is_behind_ingests(),
            free_bytes,
            is_nearly_full: free_bytes < reserve_bytes,
            log_bytes: 0,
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

    fn keep_flushing(&self) -> io::Result<()> {
        loop {
            let is_scanning = self.filter.lock().renew(&self.tables);
            let space = self.tables.space()?;
            let mut state = self.state.lock();
            state.space = space;
            if state.is_stopped {
                return Ok(());
            }
            match state.frozen.clone().filter(|_| state.stats.unmerged_runs < MAX_UNMERGED_RUNS) {
                Some(frozen) => {
                    drop(state);
                    self.flush(&frozen, &mut self.filter.lock())?;
                }
                None if is_scanning => {}
                None => drop(self.changed.wait_for(&mut state, TICK)),
            }
        }
    }

    fn flush(&self, frozen: &Arc<Layer>, filter: &mut KeyFilter) -> io::Result<()> {
        let below = self.state.lock().on_disk.clone();
        let mut tombstones = BTreeSet::new();
        let mut large_ranges = Vec::new();
        for range in frozen.dropped.iter() {
            let rows = below.clone().scan(Forward, range.clone()).take(SMALL_RANGE_ROWS + 1);
            match rows.map_ok(|(key, _)| Bytes::copy_from_slice(&key)).collect::<io::Result<Vec<_>>>()? {
                keys if keys.len() <= SMALL_RANGE_ROWS => tombstones.extend(keys),
                _ => large_ranges.push(range),
            }
        }
        let kept = frozen.dropped.gaps(Forward, &[0], &[u8::MAX]);
        let changes = kept.flat_map(|gap| frozen.clone().changes(Forward, gap));
        let changes = changes.merge_by(tombstones.into_iter().map(|key| (key, None)), |a, b| a.0 < b.0);

        let mut garbage = Garbage::default();
        let mut writes = 0;
        let mut is_needed = |key: &Bytes, is_delete: bool| -> io::Result<bool> {
            writes += u64::from(!is_delete);
            if !is_delete && writes % OVERWRITE_SAMPLE != 0 {
                return Ok(true);
            }
            // A row that came and went within one buffer needs no tombstone.
            let Some(old_bytes) = below.size_of(key)? else { return Ok(!is_delete) };
            let bytes = key.len() as u64 + u64::from(old_bytes);
            match is_delete {
                true => garbage.add(2, bytes + key.len() as u64),
                false => garbage.add(OVERWRITE_SAMPLE, OVERWRITE_SAMPLE * bytes),
            }
            Ok(true)
        };
        let mut update_cache = self.tables.rows.begin_flush();
        let needed = changes.filter_map(|(key, value)| {
            update_cache(&key, &value);
            value.as_ref().inspect(|_| filter.add(&key));
            is_needed(&key, value.is_none()).map(|is_needed| is_needed.then_some((key, value))).transpose()
        });
        let rows = self.tables.write(needed, &large_ranges)?;

        let stats = self.tables.stats();
        let mut state = self.state.lock();
        state.frozen = None;
        state.flushes += 1;
        state.show_tables(&self.tables, stats);
        state.rows_written += rows;
        state.garbage.add(garbage.rows, garbage.bytes);
        state.uncounted.extend(large_ranges);
        self.changed.notify_all();
        Ok(())
    }

    fn keep_merging(&self) -> io::Result<()> {
        let mut rest_until = Instant::now();
        let mut rows_removed = 0;
        // Files that were replaced by this version are still on the disk.
        let mut replaced_at = None;
        loop {
            let version = self.tables.version();
            let mut state = self.state.lock();
            if state.is_stopped {
                return Ok(());
            }
            if state.merges_can_wait() {
                self.changed.wait_for(&mut state, TICK);
                continue;
            }
            let State { garbage, stats, is_idle, space: (free_bytes, _), .. } = *state;
            let uncounted = std::mem::take(&mut state.uncounted);
            drop(state);

            let mut is_ordinary = false;
            if !uncounted.is_empty() {
                uncounted.into_iter().try_for_each(|range| self.count_dropped(range))?;
            } else if Instant::now() >= rest_until
                && garbage.is_worth_a_full_merge(stats, is_idle, free_bytes)
            {
                let started = Instant::now();
                self.tables.merge_all()?;
                self.state.lock().garbage.subtract(garbage);
                rest_until = Instant::now() + (started.elapsed() * REST_FACTOR).max(TICK * 4);
            } else {
                self.tables.merge_by_size()?;
                is_ordinary = true;
            }

            let has_changed = self.tables.version() != version;
            if has_changed {
                replaced_at = Some(self.tables.version());
            } else if replaced_at.take_if(|version| *version <= self.tables.oldest_version_in_use()).is_some()
            {
                self.tables.delete_old_files()?;
            }
            let rows_written = self.state.lock().rows_written;
            let stats = self.tables.stats();
            let mut state = self.state.lock();
            let newly_removed = rows_written.saturating_sub(stats.rows).saturating_sub(rows_removed);
            rows_removed += newly_removed;
            if is_ordinary {
                state.garbage.remove_rows(newly_removed);
            }
            state.show_tables(&self.tables, stats);
            if has_changed {
                self.changed.notify_all();
            } else if is_ordinary && !state.is_stopped {
                state.ingested.iter_mut().for_each(|(bytes, _)| *bytes = 0);
                self.changed.wait_for(&mut state, TICK);
            }
        }
    }

    /// Removes the tables that a dropped range covers, and counts the rest of its rows as garbage.
    fn count_dropped(&self, range: Range<Bytes>) -> io::Result<()> {
        let measure = |limit: u64| -> io::Result<Garbage> {
            let mut found = Garbage::default();
            for row in self.tables.view(0).scan_files(Forward, range.clone()) {
                let (key, value) = row?;
                found.add(1, (key.len() + value.len()) as u64);
                if found.bytes >= limit {
                    break;
                }
            }
            Ok(found)
        };
        let mut found = measure(LARGE_RANGE_BYTES)?;
        if found.bytes >= LARGE_RANGE_BYTES {
            self.tables.remove_tables_in(range.clone())?;
            found = measure(u64::MAX)?;
        }
        self.state.lock().garbage.add(found.rows, found.bytes);
        Ok(())
    }
}
