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
use parking_lot::{Mutex, MutexGuard, RwLock};
use shardwright_host::blocking;
use shardwright_rows::{Changes, Direction, Ranges};
use smallvec::SmallVec;

use super::{key_map::KeyMap, key_order::KeyOrder};

/// What a key and a value take in memory, beside their bytes.
const KEY_OVERHEAD_BYTES: usize = 200;
const VALUE_OVERHEAD_BYTES: usize = 40;
/// Rows that gain little from a buffer fill it once they take this much.
const MIN_RUN_BYTES: usize = 16 << 20;
/// A flush of this much is one table, and the disk's reserve has room for several.
const MAX_RUN_BYTES: usize = 56 << 20;
/// Each byte that is overwritten in a buffer is worth keeping this many there.
const OVERWRITE_WORTH: usize = 8;
/// What a dropped range may take while it is flushed.
const RANGE_BYTES: usize = 4096;
/// A value this large is freed soon after it is overwritten. A smaller one waits for its row's next write.
const LARGE_VALUE_BYTES: usize = 512;
const QUICKLY_FREED_ROWS: usize = 10_000;
/// Sorting so many keys takes a few milliseconds.
const QUICKLY_SORTED_KEYS: usize = 30_000;

/// The number of a commit, and what it wrote. `None` deletes.
type Version = (u64, Option<Bytes>);

#[derive(Default)]
struct Memtable {
    /// Oldest first. A row that was overwritten has two: the snapshot that was published then still saw the old one.
    versions: RwLock<KeyMap<SmallVec<[Version; 2]>>>,
    /// It may lack the newest keys.
    order: Mutex<KeyOrder>,
}

impl Memtable {
    /// Sorts the newest keys, if there are more than `ignored`. Writes and lookups do not wait for it.
    fn sort(&self, ignored: usize) -> MutexGuard<'_, KeyOrder> {
        let mut order = self.order.lock();
        let places = order.len()..self.versions.read().len();
        if places.len() > ignored {
            order.extend(places.map(|place| self.versions.read().at(place).0.clone()));
        }
        order
    }
}

impl Drop for Memtable {
    /// The last view of a buffer may be a client's, and freeing many rows takes long.
    fn drop(&mut self) {
        if self.versions.get_mut().len() > QUICKLY_FREED_ROWS {
            blocking(|| drop((mem::take(&mut self.versions), mem::take(&mut self.order))));
        }
    }
}

pub(super) struct Buffer {
    latest: Arc<Layer>,
    /// The layers that were given out and may still be held, oldest first.
    layers: VecDeque<(u64, Weak<Layer>)>,
    /// The places of the rows whose large values were overwritten, each after the commit that did that.
    overwritten: VecDeque<(u64, usize)>,
    bytes: usize,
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

fn size((_, value): &Version) -> usize {
    VALUE_OVERHEAD_BYTES + value.as_ref().map_or(0, Bytes::len)
}

/// How many of `versions` were written by `commit` or before.
fn written_by(versions: &[Version], commit: u64) -> usize {
    versions.partition_point(|(number, _)| *number <= commit)
}

/// Frees the versions that no layer from commit `oldest` on can see, and gives their size.
fn free_hidden(versions: &mut SmallVec<[Version; 2]>, oldest: u64) -> usize {
    versions.drain(..written_by(versions, oldest).saturating_sub(1)).map(|version| size(&version)).sum()
}

impl Buffer {
    pub fn new() -> Self {
        let latest = Arc::<Layer>::default();
        Self {
            layers: [(0, Arc::downgrade(&latest))].into(),
            latest,
            overwritten: VecDeque::new(),
            bytes: 0,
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
        let overhead = self.latest.table.versions.read().len() * (KEY_OVERHEAD_BYTES + VALUE_OVERHEAD_BYTES);
        let worth_keeping = overhead.max(OVERWRITE_WORTH * self.overwritten_bytes);
        self.bytes >= limit || self.bytes - overhead >= worth_keeping.clamp(MIN_RUN_BYTES, MAX_RUN_BYTES)
    }

    /// It copies all that it keeps, because a slice would keep the whole message that it came in alive.
    pub fn write(&mut self, changes: &Changes) {
        while self.layers.pop_front_if(|(_, layer)| layer.strong_count() == 0).is_some() {}
        let oldest = self.layers.front().map_or(0, |(commit, _)| *commit);
        let commit = self.latest.commit + 1;
        let mut table = self.latest.table.versions.write();
        while let Some((_, place)) = self.overwritten.pop_front_if(|(by, _)| *by <= oldest) {
            self.bytes -= free_hidden(table.value_at(place), oldest);
        }
        for (key, value) in &changes.rows {
            let (place, version) =
                (table.place_for(key), (commit, value.as_deref().map(Bytes::copy_from_slice)));
            let versions = table.value_at(place);
            self.bytes = self.bytes + size(&version) - free_hidden(versions, oldest);
            match versions.last().map(|last| size(last) - VALUE_OVERHEAD_BYTES) {
                None => self.bytes += KEY_OVERHEAD_BYTES + key.len(),
                Some(old_bytes) => {
                    self.overwritten_bytes += old_bytes;
                    self.overwritten.extend((old_bytes >= LARGE_VALUE_BYTES).then_some((commit, place)));
                }
            }
            versions.push(version);
        }
        drop(table);
        let mut dropped = self.latest.dropped.clone();
        for Range { start, end } in changes.dropped.iter() {
            self.bytes += RANGE_BYTES;
            dropped.insert(Bytes::copy_from_slice(&start)..Bytes::copy_from_slice(&end));
        }
        self.latest = Arc::new(Layer { table: self.latest.table.clone(), commit, dropped });
        self.layers.push_back((commit, Arc::downgrade(&self.latest)));
    }
}

impl Layer {
    /// What this layer makes of `key`, or `None` if that is up to the layers below.
    pub fn get(&self, key: &[u8]) -> Option<Option<Bytes>> {
        if self.dropped.contains(key) {
            Some(None)
        } else {
            self.value_in(self.table.versions.read().get(key)?)
        }
    }

    fn value_in(&self, versions: &[Version]) -> Option<Option<Bytes>> {
        Some(versions[..written_by(versions, self.commit)].last()?.1.clone())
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
    ) -> impl Iterator<Item = (Bytes, Option<Bytes>)> {
        let keys = self.table.sort(0).scan(direction, &range);
        keys.filter_map(move |(key, place)| {
            Some((key, self.value_in(&self.table.versions.read().at(place as usize).1)?))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_new_large_values_fill_a_buffer_early() {
        const LIMIT: usize = 100 << 20;
        for (value_bytes, writes_of_each, full_at) in
            [(200, 1, LIMIT), (4000, 2, MAX_RUN_BYTES), (4000, 1, MIN_RUN_BYTES)]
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
        }
    }

    #[test]
    fn a_large_value_that_was_overwritten_is_freed_once_no_layer_sees_it() {
        const BYTES: usize = 10_000;
        let mut buffer = Buffer::new();
        let write = |buffer: &mut Buffer, key: &'static str, byte: u8, len: usize| {
            buffer.write(&[(key.into(), vec![byte; len].into())].into_iter().collect());
        };
        write(&mut buffer, "large", 1, BYTES);
        let held = buffer.latest();
        write(&mut buffer, "large", 2, BYTES);
        write(&mut buffer, "other", 0, 1);
        assert_eq!((held.get(b"large"), buffer.bytes() / BYTES), (Some(Some(vec![1; BYTES].into())), 2));
        drop(held);
        write(&mut buffer, "other", 0, 1);
        assert_eq!(
            (buffer.latest().get(b"large"), buffer.bytes() / BYTES),
            (Some(Some(vec![2; BYTES].into())), 1)
        );
    }
}
