//! The newest rows, in memory.
//!
//! A row that is written again replaces its old value as soon as no view can see that. So a hot key costs one hash
//! lookup, and reaches the disk once however often it changed.

use std::{
    collections::VecDeque,
    mem,
    ops::Range,
    sync::{Arc, Weak},
};

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard, RwLock, RwLockReadGuard};
use shardwright_host::blocking;
use shardwright_rows::{Changes, Direction, Ranges};

use super::{
    key_map::KeyMap,
    key_order::KeyOrder,
    shared_row::SharedRow,
    versions::{OLDER_OVERHEAD_BYTES, Versions},
};

/// What a key takes in the map and in the order, beside its bytes.
const KEY_OVERHEAD_BYTES: usize = 100;
/// Rows that gain little from a buffer fill it once they take this much.
const MIN_RUN_BYTES: usize = 16 << 20;
/// A flush of this much is one table, and the disk's reserve has room for several.
const MAX_RUN_BYTES: usize = 56 << 20;
/// Each key in a buffer is worth keeping this many bytes there, and each byte that is overwritten this many.
const KEY_WORTH_BYTES: usize = 240;
const OVERWRITE_WORTH: usize = 8;
/// What a dropped range may take while it is flushed.
const RANGE_BYTES: usize = 4096;
const QUICKLY_FREED_ROWS: usize = 10_000;
/// Sorting so many keys takes a few milliseconds.
const QUICKLY_SORTED_KEYS: usize = 30_000;

#[derive(Default)]
struct Memtable {
    keys: RwLock<KeyMap>,
    /// It may lack the newest keys.
    order: Mutex<KeyOrder>,
}

impl Memtable {
    /// Sorts the newest keys, if there are more than `ignored`. Writes and lookups do not wait for it.
    fn sort(&self, ignored: usize) -> MutexGuard<'_, KeyOrder> {
        let mut order = self.order.lock();
        let places = order.len()..self.keys.read().len();
        if places.len() > ignored {
            order.extend(
                places
                    .map(|place| RwLockReadGuard::map(self.keys.read(), |keys| keys.at(place).newest.key())),
            );
        }
        order
    }
}

impl Drop for Memtable {
    /// The last view of a buffer may be a client's, and freeing many rows takes long.
    fn drop(&mut self) {
        if self.keys.get_mut().len() > QUICKLY_FREED_ROWS {
            blocking(|| drop((mem::take(&mut self.keys), mem::take(&mut self.order))));
        }
    }
}

pub(super) struct Buffer {
    latest: Arc<Layer>,
    /// The layers that were given out and may still be held, oldest first.
    layers: Vec<(u64, Weak<Layer>)>,
    /// The place of each key that has older versions, after a commit that has hidden them all.
    overwritten: VecDeque<(u64, usize)>,
    bytes: usize,
    /// The sizes of its keys and their newest values, which are what a flush writes.
    run_bytes: usize,
    /// The sizes of all the values that it has had and that were overwritten.
    overwritten_bytes: usize,
}

/// A buffer as of one commit.
#[derive(Default)]
pub(super) struct Layer {
    table: Arc<Memtable>,
    commit: u64,
    /// Hides rows of this layer, and of all below it.
    pub dropped: Ranges,
}

impl Buffer {
    pub fn new() -> Self {
        let latest = Arc::<Layer>::default();
        Self {
            layers: vec![(0, Arc::downgrade(&latest))],
            latest,
            overwritten: VecDeque::new(),
            bytes: 0,
            run_bytes: 0,
            overwritten_bytes: 0,
        }
    }

    pub fn latest(&self) -> Arc<Layer> {
        self.latest.clone()
    }

    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A buffer grows large only where that saves work: small rows make longer runs, which are merged fewer times,
    /// and rows that are overwritten reach the disk once. A stream of new, large values gains little, so it is flushed early.
    pub fn is_full(&self, limit: usize) -> bool {
        let keys = self.latest.table.keys.read().len();
        let worth_keeping = (KEY_WORTH_BYTES * keys).max(OVERWRITE_WORTH * self.overwritten_bytes);
        self.bytes >= limit || self.run_bytes >= worth_keeping.clamp(MIN_RUN_BYTES, MAX_RUN_BYTES)
    }

    pub fn write(&mut self, changes: &Changes) {
        self.layers.retain(|(_, layer)| layer.strong_count() > 0);
        let viewed: Vec<_> = self.layers.iter().map(|(commit, _)| *commit).collect();
        let commit = self.latest.commit + 1;
        let mut keys = self.latest.table.keys.write();
        keys.prefetch_places(
            self.overwritten.iter().take_while(|(by, _)| *by <= viewed[0]).map(|(_, place)| *place),
        );
        while let Some((_, place)) = self.overwritten.pop_front_if(|(by, _)| *by <= viewed[0]) {
            self.bytes -= keys.at_mut(place).free_unviewed(&viewed);
            self.overwritten.extend(keys.at(place).has_older().then_some((commit, place)));
        }
        let hashes: Vec<_> = changes.rows.keys().map(|key| keys.hash(key)).collect();
        keys.prefetch(&hashes);
        for ((key, value), hash) in changes.rows.iter().zip(hashes) {
            let row = SharedRow::new(key, value.as_deref());
            self.bytes += row.bytes();
            self.run_bytes += row.value_len();
            if let Some(place) = keys.place_of(hash, key) {
                let versions = keys.at_mut(place);
                self.run_bytes -= versions.newest.value_len();
                self.overwritten_bytes += versions.newest.value_len();
                self.overwritten.extend((!versions.has_older()).then_some((commit, place)));
                self.bytes = self.bytes + OLDER_OVERHEAD_BYTES - versions.free_unviewed(&viewed);
                versions.push(commit, row);
            } else {
                self.bytes += KEY_OVERHEAD_BYTES + key.len();
                self.run_bytes += key.len();
                keys.add(hash, Versions::new(commit, row));
            }
        }
        drop(keys);
        let mut dropped = self.latest.dropped.clone();
        for Range { start, end } in changes.dropped.iter() {
            self.bytes += RANGE_BYTES;
            self.run_bytes += RANGE_BYTES;
            dropped.insert(Bytes::copy_from_slice(&start)..Bytes::copy_from_slice(&end));
        }
        self.latest = Arc::new(Layer { table: self.latest.table.clone(), commit, dropped });
        self.layers.push((commit, Arc::downgrade(&self.latest)));
    }
}

impl Layer {
    /// What this layer makes of `key`, or `None` if that is up to the layers below.
    pub fn get(&self, key: &[u8]) -> Option<Option<Bytes>> {
        if self.dropped.contains(key) {
            return Some(None);
        }
        let keys = self.table.keys.read();
        Some(keys.at(keys.place_of(keys.hash(key), key)?).as_of(self.commit)?.clone().into_value())
    }

    /// Does ahead of time what the next scan, or the flush, would have to.
    pub fn sort_ahead(&self) {
        drop(self.table.sort(QUICKLY_SORTED_KEYS));
    }

    /// The rows that it writes or deletes in `range`. No lock is held between two of them.
    pub fn changes(
        self: Arc<Self>,
        direction: Direction,
        range: Range<Bytes>,
    ) -> impl Iterator<Item = (Bytes, SharedRow)> {
        let keys = self.table.sort(0).scan(direction, &range);
        keys.filter_map(move |(key, place)| {
            Some((key, self.table.keys.read().at(place as usize).as_of(self.commit)?.clone()))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;

    #[test]
    fn only_new_large_values_fill_a_buffer_early() {
        const LIMIT: usize = 100 << 20;
        for (value_bytes, writes_of_each, full_at) in
            [(100, 1, LIMIT), (200, 1, LIMIT / 8 * 7), (4000, 2, MAX_RUN_BYTES), (4000, 1, MIN_RUN_BYTES)]
        {
            let (mut buffer, value) = (Buffer::new(), Bytes::from(vec![0; value_bytes]));
            let mut rows = (0u32..).map(|number| (Bytes::from(number.to_string()), value.clone()));
            while !buffer.is_full(LIMIT) {
                let changes = rows.by_ref().take(100).collect();
                (0..writes_of_each).for_each(|_| buffer.write(&changes));
            }
            assert!(
                (full_at..full_at + full_at / 8).contains(&buffer.bytes()),
                "{value_bytes}, {writes_of_each}"
            );
            assert!(buffer.run_bytes < MAX_RUN_BYTES + (1 << 20), "{value_bytes}, {writes_of_each}");
        }
    }

    #[test]
    fn a_held_layer_keeps_its_rows_and_no_others_are_kept() {
        const BYTES: usize = 10_000;
        let (mut rng, mut buffer) = (SmallRng::seed_from_u64(1), Buffer::new());
        let write = |buffer: &mut Buffer, key: &[u8], value: Option<Bytes>| {
            buffer.write(&Changes { rows: [(key.to_vec().into(), value)].into(), ..Changes::default() });
        };
        let (mut model, mut held) = (BTreeMap::new(), Vec::new());
        for number in 0..2000 {
            let (key, value) =
                ([rng.random_range(0..3)], rng.random_bool(0.9).then(|| vec![number as u8; BYTES].into()));
            write(&mut buffer, &key, value.clone());
            model.insert(key, value);
            if rng.random_ratio(1, 5) {
                held.push((buffer.latest(), model.clone()));
            }
            if held.len() > 4 {
                // The first is held throughout.
                held.remove(rng.random_range(1..5));
            }
            for (layer, rows) in &held {
                assert!((0..3).all(|key| layer.get(&[key]).as_ref() == rows.get(&[key])), "{number}");
            }
        }
        assert!(buffer.bytes() / BYTES < 25, "what came between the held layers is freed");
        held.clear();
        (0..3).for_each(|key| write(&mut buffer, &[key], None));
        write(&mut buffer, b"other", None);
        assert!(buffer.bytes() < BYTES && buffer.overwritten.is_empty());
    }
}
