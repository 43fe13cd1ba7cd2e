//! Rows that were read from the tables lately and, while there is room, those that were written to them.
//!
//! All views share the cache, and a flush does not empty it. Each row says since which flush it has had its value, so a
//! view from before that passes it over.

use std::ops::RangeInclusive;

use ahash::RandomState;
use bytes::Bytes;
use parking_lot::RwLock;
use quick_cache::{OptionsBuilder, Weighter, sync::Cache};
use shardwright_rows::Ranges;

const ROW_OVERHEAD_BYTES: usize = 160;
/// The share for rows that were read more than once. The rest keeps a row that was fetched for a write until that has run.
const HOT_SHARE: f64 = 0.75;

/// The number of a flush, and the row as it is from then on.
type Cached = (u64, Option<Bytes>);

pub(super) struct RowCache {
    rows: Cache<Box<[u8]>, Cached, RowWeight, RandomState>,
    /// The flushes that have begun. A view from before the last may read a row that is about to change.
    flushes: RwLock<u64>,
}

#[derive(Clone)]
struct RowWeight;

impl Weighter<Box<[u8]>, Cached> for RowWeight {
    fn weight(&self, key: &Box<[u8]>, (_, value): &Cached) -> u64 {
        (ROW_OVERHEAD_BYTES + key.len() + value.as_ref().map_or(0, Bytes::len)) as u64
    }
}

impl RowCache {
    pub fn new(bytes: u64) -> Self {
        let mut options = OptionsBuilder::new();
        options.estimated_items_capacity(4096).weight_capacity(bytes).hot_allocation(HOT_SHARE);
        let options = options.build().expect("the options are constants");
        let rows = Cache::with_options(options, RowWeight, RandomState::new(), Default::default());
        Self { rows, flushes: RwLock::new(0) }
    }

    /// For a view of the tables after so many `flushes`.
    pub fn get(&self, key: &[u8], flushes: u64) -> Option<Option<Bytes>> {
        self.rows.get(key).filter(|(since, _)| *since <= flushes).map(|(_, value)| value)
    }

    /// Keeps a row that has this value after any of these numbers of `flushes`.
    pub fn remember(&self, key: &[u8], value: Option<Bytes>, flushes: RangeInclusive<u64>) {
        let begun = self.flushes.read();
        if flushes.contains(&begun) {
            self.rows.insert(key.into(), (*flushes.start(), value));
        }
    }

    /// Gives what the flush must call for each row that it writes or deletes.
    pub fn begin_flush(&self) -> impl FnMut(&[u8], &Option<Bytes>) {
        let mut begun = self.flushes.write();
        *begun += 1;
        let number = *begun;
        let mut room = self.rows.capacity().saturating_sub(self.rows.weight());
        move |key, value| {
            let was_cached = self.rows.remove(key).is_some();
            if value.is_some() && (was_cached || room > 0) {
                let (key, row) = (key.into(), (number, value.clone()));
                room = room.saturating_sub(if was_cached { 0 } else { RowWeight.weight(&key, &row) });
                self.rows.insert(key, row);
            }
        }
    }

    pub fn remove(&self, key: &[u8]) {
        self.rows.remove(key);
    }

    pub fn forget(&self, ranges: &Ranges) {
        self.rows.retain(|key, _| !ranges.contains(key));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_outlives_a_flush_and_no_view_gets_the_value_of_another() {
        let cache = RowCache::new(1 << 20);
        let [old, new] = ["old", "new"].map(|it| Some(Bytes::from(it)));
        [b"same", b"made"].into_iter().for_each(|key| cache.remember(key, old.clone(), 0..=0));
        let mut write = cache.begin_flush();
        [b"made", b"late"].into_iter().for_each(|key| write(key, &new));
        cache.remember(b"late", old.clone(), 0..=0);
        cache.remember(b"past", old.clone(), 0..=1);
        let seen = |flushes| [b"same", b"made", b"late", b"past"].map(|key| cache.get(key, flushes));
        assert_eq!(seen(0), [Some(old.clone()), None, None, Some(old.clone())]);
        assert_eq!(seen(1), [Some(old.clone()), Some(new.clone()), Some(new), Some(old)]);
    }
}
