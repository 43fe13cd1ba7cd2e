//! A Bloom filter of all the keys in the tables, so that a new key is known to be new without a read.
//!
//! lsm-tree has a filter for each table, but cannot be asked in a way that is sure not to wait for the disk.
//!
//! Only the flusher adds keys to the tables, and it alone keeps this filter: it adds each key before that is in a table, and
//! between flushes it scans the keys that were there before. Views get the filter once that scan has ended.

use std::{io, sync::Arc};

use ahash::RandomState;
use bytes::Bytes;
use fastbloom::AtomicBloomFilter;
use shardwright_rows::{Direction::Forward, successor};

use super::tables::Tables;

/// A filter is full when it has a key for each of its bytes. It is then wrong about 3 in 100 new keys.
const HASHES: u32 = 3;
/// Tables are scanned only if they are no larger than this many times the filter.
const MAX_SCAN_FACTOR: u64 = 64;
/// How many rows a scan reads before it lets a flush pass.
const SCAN_STEP: usize = 4096;

pub(super) type Keys = Arc<AtomicBloomFilter<RandomState>>;

pub(super) struct KeyFilter {
    bytes: u64,
    /// Absent while the tables are too large for one.
    keys: Option<Keys>,
    /// With those that have been deleted since.
    count: u64,
    /// The key from which the scan goes on.
    unscanned: Option<Bytes>,
}

impl KeyFilter {
    pub fn new(bytes: u64) -> Self {
        Self { bytes, keys: None, count: 0, unscanned: None }
    }

    pub fn add(&mut self, key: &[u8]) {
        self.count += u64::from(self.keys.as_ref().is_some_and(|keys| !keys.insert(key)));
    }

    /// Takes a step toward a filter that is complete and not full. Tells whether there is another to take.
    pub fn renew(&mut self, tables: &Arc<Tables>) -> io::Result<bool> {
        if self.keys.is_none() || self.count > self.bytes {
            tables.set_filter(None);
            *self = Self::new(self.bytes);
            let stats = tables.stats();
            if stats.rows < self.bytes / 2 && stats.bytes <= self.bytes * MAX_SCAN_FACTOR {
                let bits = AtomicBloomFilter::with_num_bits(8 * self.bytes as usize);
                self.keys = Some(bits.hasher(RandomState::new()).hashes(HASHES).into());
                self.unscanned = Some(Bytes::from_static(&[0]));
            }
        }
        let Some(from) = self.unscanned.take() else { return Ok(false) };
        let mut rows = tables.view(0).scan(Forward, from..Bytes::from_static(&[u8::MAX])).enumerate();
        while self.unscanned.is_none() {
            let Some((place, row)) = rows.next() else {
                tables.set_filter(self.keys.clone());
                return Ok(false);
            };
            let (key, _) = row?;
            self.add(&key);
            self.unscanned = (place == SCAN_STEP).then(|| successor(&key).into());
        }
        Ok(true)
    }
}
