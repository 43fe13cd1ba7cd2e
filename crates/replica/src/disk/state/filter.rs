//! A Bloom filter of all the keys in the tables, so that a new key is known to be new without a read.
//!
//! lsm-tree has a filter for each table, but cannot be asked in a way that is sure not to wait for the disk.
//!
//! An ingest adds each key to this filter before that is in a table, and a flush before its buffer goes. Between those, the flusher scans
//! the keys that were there before. Views get the filter once that scan has ended.

use std::{mem, sync::Arc};

use bytes::Bytes;

use super::{bloom::Bloom, markers::ALL_KEYS, tables::Tables};

/// Tables are scanned only if they are no larger than this many times the filter.
const MAX_SCAN_FACTOR: u64 = 64;
/// How many rows a scan reads before it lets a flush pass.
const SCAN_STEP: usize = 4096;

pub(super) struct KeyFilter {
    /// It is full when it has a key for each.
    bytes: u64,
    /// Absent while the tables are too large for one.
    keys: Option<Arc<Bloom>>,
    /// The hashes of the keys that are about to be added.
    noted: Vec<u64>,
    /// With those that have been deleted since.
    count: u64,
    /// The key from which the scan goes on.
    unscanned: Option<Bytes>,
    /// A scan has met damage, so it does without a filter for good.
    has_failed: bool,
}

impl KeyFilter {
    pub fn new(bytes: u64) -> Self {
        Self { bytes, keys: None, noted: Vec::new(), count: 0, unscanned: None, has_failed: false }
    }

    pub fn note(&mut self, key: &[u8]) {
        self.noted.extend(self.keys.as_ref().map(|keys| keys.hash(key)));
    }

    /// Keys are added many at a time, so that they wait for memory side by side.
    pub fn add_noted(&mut self) {
        self.count += self.keys.as_ref().map_or(0, |keys| keys.insert(mem::take(&mut self.noted)));
    }

    /// Takes a step toward a filter that is complete and not full. Tells whether there is another to take.
    pub fn renew(&mut self, tables: &Arc<Tables>) -> bool {
        if !self.has_failed && (self.keys.is_none() || self.count > self.bytes) {
            tables.set_filter(None);
            *self = Self::new(self.bytes);
            let stats = tables.stats();
            if stats.rows < self.bytes / 2 && stats.bytes <= self.bytes * MAX_SCAN_FACTOR {
                self.keys = Some(Bloom::new(self.bytes).into());
                self.unscanned = Some(ALL_KEYS.start);
            }
        }
        let Some(from) = self.unscanned.take() else { return false };
        let Ok(keys) = tables.view(0).keys_from(from, SCAN_STEP) else {
            // Damage stops the node only when a row is needed, so that the others can still be saved.
            (self.keys, self.has_failed) = (None, true);
            return false;
        };
        keys.iter().for_each(|key| self.note(key));
        self.add_noted();
        self.unscanned = keys.get(SCAN_STEP - 1).cloned();
        if self.unscanned.is_none() {
            tables.set_filter(self.keys.clone());
        }
        self.unscanned.is_some()
    }
}
