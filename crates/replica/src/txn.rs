//! Writes on top of a view.

use std::{io, ops::Bound};

use bytes::Bytes;

use crate::{
    level::Level,
    rows::{Changes, Rows, Scan, View, overlay},
};

/// A view, and the changes made to it so far. Reads see those changes.
pub struct Txn {
    base: View,
    changes: Changes,
    written_bytes: usize,
    level: Level,
}

impl Txn {
    /// A transaction at feature level 1. That is right for reads, which do the same at every level.
    pub fn new(base: View) -> Self {
        Self::at_level(base, Level::ONE)
    }

    pub fn at_level(base: View, level: Level) -> Self {
        Self { base, changes: Changes::new(), written_bytes: 0, level }
    }

    /// The cluster's feature level at this point of the log.
    pub fn level(&self) -> Level {
        self.level
    }

    pub(crate) fn set_level(&mut self, level: Level) {
        self.level = level;
    }

    pub fn put(&mut self, key: impl Into<Bytes>, value: impl Into<Bytes>) {
        self.write(key.into(), Some(value.into()));
    }

    pub fn delete(&mut self, key: impl Into<Bytes>) {
        self.write(key.into(), None);
    }

    fn write(&mut self, key: Bytes, value: Option<Bytes>) {
        self.written_bytes += key.len() + value.as_ref().map_or(0, Bytes::len);
        self.changes.insert(key, value);
    }

    pub(crate) fn written_bytes(&self) -> usize {
        self.written_bytes
    }

    pub fn into_changes(self) -> Changes {
        self.changes
    }
}

impl Rows for Txn {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        match self.changes.get(key) {
            Some(changed) => Ok(changed.clone()),
            None => self.base.get(key),
        }
    }

    fn scan(&self, start: &[u8], end: &[u8]) -> Scan<'_> {
        let bounds = (Bound::Included(start), Bound::Excluded(end.max(start)));
        let changes = self.changes.range::<[u8], _>(bounds).map(|(key, value)| (key.clone(), value.clone()));
        overlay(self.base.scan(start, end), changes)
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, sync::Arc};

    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;
    use crate::disk::MemoryRows;

    #[test]
    fn a_scan_sees_what_a_plain_map_would() {
        for seed in 0..200 {
            let mut rng = SmallRng::seed_from_u64(seed);
            let mut model = BTreeMap::new();
            let mut rows = MemoryRows::default();
            for round in 0..3u8 {
                let mut txn = Txn::new(Arc::new(rows.clone()));
                for _ in 0..10 {
                    let key = rng.random_range(1..12u8);
                    if rng.random() {
                        txn.put(vec![key], vec![round]);
                        model.insert(key, round);
                    } else {
                        txn.delete(vec![key]);
                        model.remove(&key);
                    }
                }
                let start = rng.random_range(1..12);
                let end = rng.random_range(1..13);
                let seen = txn.scan(&[start], &[end]).map(|row| row.map(|(k, v)| (k[0], v[0])).unwrap());
                assert!(
                    seen.eq(model.clone().into_iter().filter(|(k, _)| (start..end).contains(k))),
                    "{seed}"
                );
                rows.apply(&txn.into_changes());
            }
        }
    }
}
