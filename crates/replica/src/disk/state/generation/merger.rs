//! Merges tables by size, and all of them when they hold enough garbage.

use std::{
    io,
    ops::Range,
    time::{Duration, Instant},
};

use bytes::Bytes;
use shardwright_rows::{Direction::Forward, Row};

use super::{Shared, State, TICK};
use crate::disk::state::{garbage::Garbage, markers::ALL_KEYS, tables::RUNS_PER_MERGE};

/// A dropped range with more bytes than this may cover whole tables.
const LARGE_RANGE_BYTES: u64 = 4 << 20;
/// The count of live rows stays this many times behind that of dropped ones, so it adds little when it is of no use.
const LIVE_COUNT_LAG: u64 = 4;
/// After merging all the tables, the merger rests for this many times as long as that took.
const REST_FACTOR: u32 = 4;
/// Ingested tables seldom overlap, so they cost reads little. Merges leave the disk to them until so much has come, or none for
/// so long. By then the shard that they are of has usually been handed off.
const UNMERGED_INGEST_BYTES: u64 = 1 << 30;
const INGEST_PAUSE: Duration = Duration::from_secs(2);
/// The markers are looked through once they have doubled, and grown by this many more.
const SPARE_MARKERS: usize = 64;

impl State {
    pub(super) fn is_behind_ingests(&self) -> bool {
        self.ingested.is_some_and(|(bytes, _)| bytes >= UNMERGED_INGEST_BYTES)
    }

    fn merges_can_wait(&self) -> bool {
        self.ingested.is_some_and(|(_, at)| at.elapsed() < INGEST_PAUSE)
            && !self.is_behind_ingests()
            && self.stats.unmerged_runs < RUNS_PER_MERGE.into()
    }
}

impl Shared {
    pub(super) fn keep_merging(&self) -> io::Result<()> {
        let mut rest_until = Instant::now();
        let (mut rows_removed, mut most_markers) = (0, SPARE_MARKERS);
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
                self.count_dropped(uncounted)?;
            } else if Instant::now() >= rest_until
                && garbage.is_worth_a_full_merge(stats, is_idle, free_bytes)
            {
                let started = Instant::now();
                self.tables.merge_all()?;
                most_markers = 0;
                self.state.lock().garbage.subtract(garbage);
                rest_until = Instant::now() + (started.elapsed() * REST_FACTOR).max(TICK * 4);
            } else {
                // Small rows take about a quarter as much in a table as in a buffer.
                self.tables.merge_by_size(self.buffer_bytes / 4)?;
                is_ordinary = true;
            }

            if self.tables.marker_count() >= most_markers {
                most_markers = 2 * self.tables.retire_markers()? + SPARE_MARKERS;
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

    /// Removes the tables that these dropped ranges cover, and counts the rest of their rows as garbage.
    ///
    /// After a FLUSHALL it is far quicker to count the rows that are left. So it counts both, and goes by the count that ends first.
    fn count_dropped(&self, ranges: Vec<Range<Bytes>>) -> io::Result<()> {
        for range in &ranges {
            let (mut rows, mut found) =
                (self.tables.view(0).scan_files(Forward, range.clone()), Garbage::default());
            while found.bytes < LARGE_RANGE_BYTES && count_next(&mut rows, &mut found)? {}
            if found.bytes >= LARGE_RANGE_BYTES {
                self.tables.remove_tables_in(range.clone())?;
            }
        }
        let (all, view) = (self.tables.stats(), self.tables.view(0));
        let mut live_rows = view.clone().scan(Forward, ALL_KEYS);
        let mut dropped_rows = ranges.into_iter().flat_map(|range| view.clone().scan_files(Forward, range));
        let (mut dropped, mut live) = (Garbage::default(), Garbage::default());
        while count_next(&mut dropped_rows, &mut dropped)? {
            if dropped.bytes > LARGE_RANGE_BYTES + LIVE_COUNT_LAG * live.bytes
                && !count_next(&mut live_rows, &mut live)?
            {
                // `all.bytes` is after compression, so the count so far may be the better one.
                let bytes = all.bytes.saturating_sub(live.bytes).max(dropped.bytes);
                self.state.lock().garbage = Garbage { rows: all.rows.saturating_sub(live.rows), bytes };
                return Ok(());
            }
        }
        self.state.lock().garbage.add(dropped.rows, dropped.bytes);
        Ok(())
    }
}

/// Tells whether there was another row.
fn count_next(rows: &mut impl Iterator<Item = io::Result<Row>>, count: &mut Garbage) -> io::Result<bool> {
    let row = rows.next().transpose()?;
    Ok(row.map(|(key, value)| count.add(1, (key.len() + value.len()) as u64)).is_some())
}
