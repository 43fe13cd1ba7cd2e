//! Writes on top of a view.

use std::io;

use bytes::Bytes;

use crate::{
    Direction,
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
        Self { base, changes: Changes::default(), written_bytes: 0, level }
    }

    /// The cluster's feature level at this point of the log.
    pub fn level(&self) -> Level {
        self.level
    }

    pub fn set_level(&mut self, level: Level) {
        self.level = level;
    }

    pub fn put(&mut self, key: impl Into<Bytes>, value: impl Into<Bytes>) {
        self.write(key.into(), Some(value.into()));
    }

    pub fn delete(&mut self, key: impl Into<Bytes>) {
        self.write(key.into(), None);
    }

    /// Deletes every row from `start` up to `end`, at a cost that does not depend on how many there are. No row may ever
    /// be written there again. Release 0.1 cannot store this, so it needs feature level 2.
    pub fn drop_range(&mut self, start: impl Into<Bytes>, end: impl Into<Bytes>) {
        assert!(self.level >= Level::TWO, "a range was dropped at feature level 1");
        let range = start.into()..end.into();
        self.written_bytes += range.start.len() + range.end.len();
        self.changes.dropped.insert(range);
    }

    fn write(&mut self, key: Bytes, value: Option<Bytes>) {
        self.written_bytes += key.len() + value.as_ref().map_or(0, Bytes::len);
        self.changes.rows.insert(key, value);
    }

    pub fn written_bytes(&self) -> usize {
        self.written_bytes
    }

    pub fn into_changes(self) -> Changes {
        self.changes
    }
}

impl Rows for Txn {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        match self.changes.rows.get(key) {
            _ if self.changes.dropped.contains(key) => Ok(None),
            Some(changed) => Ok(changed.clone()),
            None => self.base.get(key),
        }
    }

    fn scan_in(&self, direction: Direction, start: &[u8], end: &[u8]) -> Scan<'_> {
        Box::new(self.changes.dropped.gaps(direction, start, end).flat_map(move |gap| {
            let base = self.base.scan_in(direction, &gap.start, &gap.end);
            let changes = self.changes.rows.range(gap).map(|(key, value)| (key.clone(), value.clone()));
            overlay(direction, base, direction.order(changes))
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, sync::Arc};

    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;
    use crate::MemoryRows;

    #[test]
    fn a_scan_sees_what_a_plain_map_would() {
        for seed in 0..200 {
            let mut rng = SmallRng::seed_from_u64(seed);
            let mut model = BTreeMap::new();
            let mut rows = MemoryRows::default();
            let mut dropped = Vec::new();
            for round in 0..3u8 {
                let mut txn = Txn::at_level(Arc::new(rows.clone()), Level::TWO);
                for _ in 0..20 {
                    let key = rng.random_range(1..24u8);
                    if rng.random_bool(0.07) {
                        let range = key..key + rng.random_range(0..5);
                        txn.drop_range(vec![range.start], vec![range.end]);
                        model.retain(|key, _| !range.contains(key));
                        dropped.extend(range);
                    } else if rng.random() && !dropped.contains(&key) {
                        txn.put(vec![key], vec![round]);
                        model.insert(key, round);
                    } else {
                        txn.delete(vec![key]);
                        model.remove(&key);
                    }
                }
                let range = rng.random_range(1..24)..rng.random_range(1..26);
                for direction in [Direction::Forward, Direction::Backward] {
                    let seen = txn.scan_in(direction, &[range.start], &[range.end]);
                    let seen = seen.map(|row| row.map(|(key, value)| (key[0], value[0])).unwrap());
                    let expected = model.clone().into_iter().filter(|(key, _)| range.contains(key));
                    assert!(seen.eq(direction.order(expected)), "{seed}");
                }
                rows.apply(&txn.into_changes());
            }
        }
    }
}
