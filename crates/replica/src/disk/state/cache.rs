//! Rows that were read from the tables lately and, while there is room, small ones that were written to them.
//!
//! All views share the cache, and a flush does not empty it. Each row says since which flush it has had its value, so a
//! view from before that passes it over.
//!
//! A miss costs about the same whatever the row's size, so a large row must earn its memory: it is kept once it has been
//! needed twice. Filling a store with large values, or reading them all once, therefore takes little.

use std::{
    ops::RangeInclusive,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use ahash::RandomState;
use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use quick_cache::{OptionsBuilder, Weighter, sync::Cache};
use shardwright_host::blocking;
use shardwright_rows::Ranges;

use super::shared_row::SharedRow;

const SMALL_VALUE_BYTES: usize = 512;
const ROW_OVERHEAD_BYTES: usize = 92;
/// The share for rows that were read more than once. The rest keeps a row that was fetched for a write until that has run.
const HOT_SHARE: f64 = 0.75;
/// A part of a cache is locked while its table grows, so none holds more than this.
const PART_BYTES: u64 = 8 << 20;
/// The most that is set aside for large rows that were needed once.
const MAX_PASSING_BYTES: u64 = 8 << 20;

/// By the hash of their keys. Of two keys with the same hash, only one is cached.
type Rows = Cache<u64, Option<Cached>, RowWeight, RandomState>;

pub(super) struct RowCache {
    /// `None` stands for a large row that has been needed once.
    kept: Rows,
    /// Those large rows, for a while.
    passing: Rows,
    hasher: RandomState,
    pub limit_bytes: u64,
    measured_bytes: AtomicU64,
    /// Held for a pass over all the parts. A second pass would trail the first, and a large cache takes seconds to forget a range.
    pass: Mutex<()>,
    /// The flushes that have begun. A view from before the last may read a row that is about to change.
    flushes: RwLock<u64>,
}

#[derive(Clone)]
struct Cached {
    /// The row is so from this flush on.
    since: u64,
    row: SharedRow,
}

#[derive(Clone)]
struct RowWeight;

impl Weighter<u64, Option<Cached>> for RowWeight {
    fn weight(&self, _: &u64, cached: &Option<Cached>) -> u64 {
        (ROW_OVERHEAD_BYTES + cached.as_ref().map_or(0, |it| it.row.bytes())) as u64
    }
}

fn rows(bytes: u64) -> Rows {
    let parts = bytes.div_ceil(PART_BYTES).max(4) as usize;
    let mut options = OptionsBuilder::new();
    options
        .shards(parts)
        .estimated_items_capacity(512 * parts)
        .weight_capacity(bytes)
        .hot_allocation(HOT_SHARE);
    let options = options.build().expect("the options are in range");
    Cache::with_options(options, RowWeight, RandomState::new(), Default::default())
}

impl RowCache {
    pub fn new(bytes: u64) -> Self {
        let passing_bytes = MAX_PASSING_BYTES.min(bytes / 4);
        let limit_bytes = bytes - passing_bytes;
        Self {
            kept: rows(limit_bytes),
            passing: rows(passing_bytes),
            hasher: RandomState::new(),
            limit_bytes,
            measured_bytes: 0.into(),
            pass: Mutex::default(),
            flushes: RwLock::new(0),
        }
    }

    /// For a view of the tables after so many `flushes`.
    pub fn get(&self, key: &[u8], flushes: u64) -> Option<Option<Bytes>> {
        let hash = self.hasher.hash_one(key);
        let Cached { since, row } = self.kept.get(&hash).flatten().or_else(|| self.passing.get(&hash)?)?;
        (since <= flushes && row.key() == key).then(|| row.into_value())
    }

    /// Keeps a row that has this value after any of these numbers of `flushes`.
    pub fn remember(&self, row: SharedRow, flushes: RangeInclusive<u64>) {
        let hash = self.hasher.hash_one(row.key());
        let (is_small, cached) = (is_small(&row), Some(Cached { since: *flushes.start(), row }));
        let begun = self.flushes.read();
        if !flushes.contains(&begun) {
            return;
        }
        if is_small || self.kept.contains_key(&hash) {
            self.kept.insert(hash, cached);
        } else {
            self.kept.insert(hash, None);
            self.passing.insert(hash, cached);
        }
    }

    /// Gives what the flush must call for each row that it writes or deletes. Only with `may_fill` are unread rows kept.
    pub fn begin_flush(&self, may_fill: bool) -> impl FnMut(&[u8], Option<&SharedRow>) {
        let mut room = if may_fill { self.limit_bytes.saturating_sub(self.bytes()) } else { 0 };
        let mut begun = self.flushes.write();
        *begun += 1;
        let number = *begun;
        move |key, row| {
            let hash = self.hasher.hash_one(key);
            self.passing.remove(&hash);
            if let Some(row) = row.filter(|row| room > 0 && is_small(row) || self.kept.contains_key(&hash)) {
                let cached = Some(Cached { since: number, row: row.clone() });
                room = room.saturating_sub(RowWeight.weight(&hash, &cached));
                self.kept.insert(hash, cached);
            } else {
                self.kept.remove(&hash);
            }
        }
    }

    pub fn remove(&self, key: &[u8]) {
        let hash = self.hasher.hash_one(key);
        self.kept.remove(&hash);
        self.passing.remove(&hash);
    }

    /// While a range is being forgotten, this is what it was before.
    pub fn bytes(&self) -> u64 {
        if let Some(_pass) = self.pass.try_lock() {
            self.measured_bytes.store(self.kept.weight(), Relaxed);
        }
        self.measured_bytes.load(Relaxed)
    }

    pub fn forget(&self, ranges: &Ranges) {
        let _pass = self.pass.lock();
        for rows in [&self.kept, &self.passing] {
            rows.retain(|_, cached| cached.as_ref().is_none_or(|it| !ranges.contains(it.row.key())));
        }
    }
}

impl Drop for RowCache {
    fn drop(&mut self) {
        blocking(|| self.kept.clear());
    }
}

fn is_small(row: &SharedRow) -> bool {
    row.value_len() <= SMALL_VALUE_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_outlives_a_flush_and_no_view_gets_the_value_of_another() {
        for bytes in [1, 2 * SMALL_VALUE_BYTES] {
            let cache = RowCache::new(1 << 20);
            let [old, new] = [1, 2].map(|byte| Some(Bytes::from(vec![byte; bytes])));
            [b"same", b"made"]
                .into_iter()
                .for_each(|key| cache.remember(SharedRow::new(key, old.as_deref()), 0..=0));
            let mut write = cache.begin_flush(true);
            [b"made", b"late"]
                .into_iter()
                .for_each(|key| write(key, Some(&SharedRow::new(key, new.as_deref()))));
            cache.remember(SharedRow::new(b"late", old.as_deref()), 0..=0);
            cache.remember(SharedRow::new(b"past", old.as_deref()), 0..=1);
            let seen = |flushes| [b"same", b"made", b"late", b"past"].map(|key| cache.get(key, flushes));
            let unread = (bytes == 1).then(|| new.clone());
            assert_eq!(seen(0), [Some(old.clone()), None, None, Some(old.clone())]);
            assert_eq!(seen(1), [Some(old.clone()), Some(new), unread, Some(old)]);
        }
    }

    #[test]
    fn large_rows_take_memory_only_once_they_are_needed_twice() {
        let (cache, value) = (RowCache::new(1 << 30), [0; 4000]);
        let keys = || (0..10_000u32).map(u32::to_be_bytes);
        let cached = || keys().filter(|key| cache.get(key, 1).is_some()).count();
        let mut write = cache.begin_flush(true);
        keys().for_each(|key| write(&key, Some(&SharedRow::new(&key, Some(&value)))));
        assert_eq!(cached(), 0);
        keys().for_each(|key| cache.remember(SharedRow::new(&key, Some(&value)), 1..=1));
        assert!((1..=MAX_PASSING_BYTES as usize / value.len()).contains(&cached()));
        keys().for_each(|key| cache.remember(SharedRow::new(&key, Some(&value)), 1..=1));
        assert_eq!(cached(), keys().count());
    }

    #[test]
    fn a_value_too_large_to_keep_takes_the_old_one_with_it() {
        let cache = RowCache::new(1 << 20);
        cache.remember(SharedRow::new(b"key", Some(b"old")), 0..=0);
        assert_eq!(cache.get(b"key", 0), Some(Some("old".into())));
        cache.begin_flush(true)(b"key", Some(&SharedRow::new(b"key", Some(&vec![0; 1 << 20]))));
        assert_eq!(cache.get(b"key", 1), None);
    }

    #[test]
    fn a_key_never_gets_the_row_of_another_with_its_hash() {
        let cache = RowCache::new(1 << 20);
        cache.kept.insert(
            cache.hasher.hash_one(&b"asked"[..]),
            Some(Cached { since: 0, row: SharedRow::new(b"asked", None) }),
        );
        assert_eq!(cache.get(b"asked", 0), Some(None));
        cache.kept.insert(
            cache.hasher.hash_one(&b"asked"[..]),
            Some(Cached { since: 0, row: SharedRow::new(b"other", None) }),
        );
        assert_eq!(cache.get(b"asked", 0), None);
    }
}
