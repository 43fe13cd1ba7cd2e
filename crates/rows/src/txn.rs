//! Writes on top of a view.

use std::io;

use bytes::Bytes;

use crate::{Changes, Direction, Exceeded, Level, Limits, Rows, Scan, View, budget::Budget};

/// What a changed row counts for, beside its bytes.
const ROW_OVERHEAD_BYTES: usize = 32;

/// A view, and the changes made to it so far. Reads see those changes.
pub struct Txn {
    base: View,
    changes: Changes,
    changed_bytes: usize,
    writes: u64,
    level: Level,
    budget: Option<Budget>,
}

fn row_bytes(key_len: usize, value: &Option<Bytes>) -> usize {
    ROW_OVERHEAD_BYTES + key_len + value.as_ref().map_or(0, Bytes::len)
}

fn work_for(bytes: usize) -> u64 {
    1 + (bytes >> 10) as u64
}

impl Txn {
    /// A transaction at feature level 1. That is right for reads, which do the same at every level.
    pub fn new(base: View) -> Self {
        Self::at_level(base, Level::ONE)
    }

    pub fn at_level(base: View, level: Level) -> Self {
        Self { base, changes: Changes::default(), changed_bytes: 0, writes: 0, level, budget: None }
    }

    /// Past one of `limits`, every read fails and no write is kept. The caller asks [`Self::exceeded`] at the end, and
    /// throws the transaction away.
    pub fn limited(self, limits: Limits) -> Self {
        Self { budget: Some(Budget::new(limits)), ..self }
    }

    pub fn exceeded(&self) -> Option<Exceeded> {
        self.budget.as_ref()?.exceeded.get().copied()
    }

    /// Counts work toward the limits. Reads and writes count themselves.
    pub fn spend(&self, work: u64) -> io::Result<()> {
        self.budget.as_ref().map_or(Ok(()), |budget| budget.spend(work, self.changed_bytes))
    }

    /// The cluster's feature level at this point of the log.
    pub fn level(&self) -> Level {
        self.level
    }

    pub fn set_level(&mut self, level: Level) {
        self.level = level;
    }

    pub fn put(&mut self, key: impl Into<Bytes>, value: impl Into<Bytes>) {
        self.write(key, Some(value.into()));
    }

    pub fn delete(&mut self, key: impl Into<Bytes>) {
        self.write(key, None);
    }

    /// Deletes every row from `start` up to `end`, at a cost that does not depend on how many there are. No row may ever
    /// be written there again. It needs feature level 2.
    pub fn drop_range(&mut self, start: impl Into<Bytes>, end: impl Into<Bytes>) {
        assert!(self.level >= Level::TWO, "a range was dropped at feature level 1");
        let range = start.into()..end.into();
        self.changed_bytes += range.start.len() + range.end.len();
        self.changes.dropped.insert(range);
    }

    /// Puts or deletes many rows, which is quickest if they are in order. It is for applying a log entry, so it checks no limit.
    pub fn write_all(&mut self, rows: Vec<(Bytes, Option<Bytes>)>) {
        self.changed_bytes += rows.iter().map(|(key, value)| row_bytes(key.len(), value)).sum::<usize>();
        self.changes.extend(Changes { rows: rows.into_iter().collect(), ..Changes::default() });
    }

    /// Puts a row, or with `None` deletes it.
    pub fn write(&mut self, key: impl Into<Bytes>, value: Option<Bytes>) {
        let key = key.into();
        let key_len = key.len();
        let size = |value: &Option<Bytes>| row_bytes(key_len, value);
        let bytes = size(&value);
        self.changed_bytes += bytes;
        self.writes += 1;
        if self.spend(work_for(bytes)).is_ok() {
            self.changed_bytes -= self.changes.rows.insert(key, value).as_ref().map_or(0, size);
        }
    }

    pub fn writes(&self) -> u64 {
        self.writes
    }

    /// Roughly the size of its changes.
    pub fn changed_bytes(&self) -> usize {
        self.changed_bytes
    }

    pub fn into_changes(self) -> Changes {
        self.changes
    }
}

impl Rows for Txn {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        let value = self.changes.get(key).map_or_else(|| self.base.get(key), Ok)?;
        self.spend(work_for(key.len() + value.as_ref().map_or(0, Bytes::len)))?;
        Ok(value)
    }

    fn admit_work(&self, rows: u64) -> io::Result<()> {
        self.spend(rows).and_then(|()| self.base.admit_work(rows))
    }

    fn scan_in(&self, direction: Direction, start: &[u8], end: &[u8]) -> Scan<'_> {
        Box::new(self.changes.scan_over(&*self.base, direction, start, end).map(|row| {
            let (key, value) = row?;
            self.spend(work_for(key.len() + value.len())).map(|()| (key, value))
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
