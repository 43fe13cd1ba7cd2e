//! Rows in memory, for tests and the simulator.

use std::io;

use bytes::Bytes;
use imbl::OrdMap;

use crate::{Changes, Direction, Ranges, Rows, Scan};

/// Rows in memory. A clone is a cheap, independent copy.
#[derive(Clone, Default)]
pub struct MemoryRows {
    rows: OrdMap<Bytes, Bytes>,
    dropped: Ranges,
}

impl MemoryRows {
    /// Panics on a write to a range that was dropped before, which a real disk would keep or lose by chance.
    pub fn apply(&mut self, changes: &Changes) {
        for (key, value) in &changes.rows {
            assert!(value.is_none() || !self.dropped.contains(key), "{key:?} is in a dropped range");
            match value {
                Some(value) => self.rows.insert(key.clone(), value.clone()),
                None => self.rows.remove(key),
            };
        }
        for range in changes.dropped.iter() {
            for (key, _) in self.rows.clone().range(range.clone()) {
                self.rows.remove(key);
            }
            self.dropped.insert(range);
        }
    }
}

impl Rows for MemoryRows {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        Ok(self.rows.get(key).cloned())
    }

    fn get_from_memory(&self, key: &[u8]) -> Option<Option<Bytes>> {
        self.get(key).ok()
    }

    fn scan_in(&self, direction: Direction, start: &[u8], end: &[u8]) -> Scan<'_> {
        let rows = self.rows.range(Bytes::copy_from_slice(start)..Bytes::copy_from_slice(end.max(start)));
        direction.order(rows.map(|(key, value)| Ok((key.clone(), value.clone()))))
    }
}
