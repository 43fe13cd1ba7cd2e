//! Adds runs to the tables: frozen buffers, and ingests.

use std::{collections::BTreeSet, io, sync::Arc, time::Instant};

use bytes::Bytes;
use itertools::Itertools;
use shardwright_rows::Direction::Forward;

use super::{Shared, TICK};
use crate::disk::{
    Ingest,
    state::{
        buffer::Layer, filter::KeyFilter, garbage::Garbage, markers::ALL_KEYS, shared_row::SharedRow,
        writeback::Step,
    },
};

/// With this many runs waiting for a merge, flushes wait too, and so in the end do commits.
const MAX_UNMERGED_RUNS: u64 = 48;
/// A dropped range with no more rows than this becomes tombstones, so that markers stay few.
const SMALL_RANGE_ROWS: usize = 64;
/// A flush looks up one in so many of the rows that it writes, to see whether they overwrite others. It is a prime, so that
/// values of several rows each are not always sampled at the same row.
const OVERWRITE_SAMPLE: u64 = 31;

impl Shared {
    pub(super) fn keep_flushing(&self) -> io::Result<()> {
        loop {
            let is_scanning = self.filter.lock().renew(&self.tables);
            let space = self.tables.space()?;
            let active = self.state.lock().active.latest();
            active.sort_ahead();
            drop(active);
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
        let changes =
            frozen.clone().changes(Forward, ALL_KEYS).filter(|(key, _)| !frozen.dropped.contains(key));
        let changes = changes.map(|(key, row)| (key, Some(row).filter(SharedRow::exists)));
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
        // A snapshot that is still arriving must not fill a second cache.
        let mut update_cache = self.tables.rows.begin_flush(self.tables.is_kept());
        let needed = changes.filter_map(|(key, row)| {
            // First, while the cache may still have the old row.
            let is_needed = is_needed(&key, row.is_none());
            update_cache(&key, row.as_ref());
            let value = row.and_then(SharedRow::into_value);
            value.as_ref().inspect(|_| filter.note(&key));
            is_needed.map(|is_needed| is_needed.then_some((key, value))).transpose()
        });
        let rows = self.tables.write(needed, &large_ranges, Step::Usual)?;
        filter.add_noted();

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

    /// No flush comes between checking the guards and adding the run. So a commit that breaks a guard is flushed after it.
    pub(super) fn ingest(&self, ingest: Ingest) -> io::Result<bool> {
        let mut filter = self.filter.lock();
        self.tables.check()?;
        let latest = self.state.lock().latest.clone();
        if !ingest.is_wanted_by(&*latest)? {
            return Ok(false);
        }
        let bytes = ingest.bytes();
        ingest.rows.iter().for_each(|(key, _)| filter.note(key));
        filter.add_noted();
        let rows = ingest.rows.into_iter().map(|(key, value)| {
            self.tables.rows.remove(&key);
            Ok((key, Some(value)))
        });
        let rows =
            self.tables.write(rows, &[], if ingest.is_gentle { Step::Small } else { Step::Unawaited })?;

        // Nothing may fail before this. A flush that did not see these rows would leave out their tombstones.
        let stats = self.tables.stats();
        let mut state = self.state.lock();
        state.ingested = Some((state.ingested.map_or(0, |(earlier, _)| earlier) + bytes, Instant::now()));
        state.rows_written += rows;
        state.show_tables(&self.tables, stats);
        drop(state);

        self.receipts.add(ingest.id)?;
        let space = self.tables.space()?;
        self.state.lock().space = space;
        Ok(true)
    }
}
