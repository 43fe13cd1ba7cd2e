//! What one commit does, and rows as they would be after it.

use std::{collections::BTreeMap, io, sync::Arc};

use bytes::Bytes;

use crate::{Direction, Ranges, Row, Rows, Scan, View, overlay};

/// A search costs about as much as moving this many rows.
const MERGE_RATIO: usize = 4;

#[derive(Debug, Clone, Default)]
pub struct Changes {
    /// Writes by key. `None` deletes.
    pub rows: BTreeMap<Bytes, Option<Bytes>>,
    /// Every row in these ranges is deleted, even one that `rows` writes.
    pub dropped: Ranges,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.dropped.is_empty()
    }

    /// Adds changes that were made on top of these.
    pub fn extend(&mut self, mut later: Self) {
        // Merging moves every row of both, and inserting searches for each new one.
        match later.rows.len() * MERGE_RATIO > self.rows.len() {
            true => self.rows.append(&mut later.rows),
            false => self.rows.extend(later.rows),
        }
        if !later.dropped.is_empty() {
            self.dropped.extend(later.dropped.iter());
        }
    }

    /// `base`, as it is after these changes.
    pub fn over(self: Arc<Self>, base: View) -> View {
        Arc::new(Changed { changes: self, base })
    }

    /// What a row is now, if these changes decide that.
    pub(crate) fn get(&self, key: &[u8]) -> Option<Option<Bytes>> {
        if self.dropped.contains(key) { Some(None) } else { self.rows.get(key).cloned() }
    }

    pub(crate) fn scan_over<'a>(
        &'a self,
        base: &'a dyn Rows,
        direction: Direction,
        start: &[u8],
        end: &[u8],
    ) -> Scan<'a> {
        if self.is_empty() {
            return base.scan_in(direction, start, end);
        }
        Box::new(self.dropped.gaps(direction, start, end).flat_map(move |gap| {
            let base = base.scan_in(direction, &gap.start, &gap.end);
            let changes = self.rows.range(gap).map(|(key, value)| (key.clone(), value.clone()));
            overlay(direction, base, direction.order(changes))
        }))
    }
}

impl FromIterator<Row> for Changes {
    fn from_iter<I: IntoIterator<Item = Row>>(rows: I) -> Self {
        Self { rows: rows.into_iter().map(|(key, value)| (key, Some(value))).collect(), ..Self::default() }
    }
}

struct Changed {
    changes: Arc<Changes>,
    base: View,
}

impl Rows for Changed {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        self.changes.get(key).map_or_else(|| self.base.get(key), Ok)
    }

    fn get_from_memory(&self, key: &[u8]) -> Option<Option<Bytes>> {
        self.changes.get(key).or_else(|| self.base.get_from_memory(key))
    }

    fn get_if_recent(&self, key: &[u8]) -> Option<Option<Bytes>> {
        self.changes.get(key).or_else(|| self.base.get_if_recent(key))
    }

    fn scan_in(&self, direction: Direction, start: &[u8], end: &[u8]) -> Scan<'_> {
        self.changes.scan_over(&*self.base, direction, start, end)
    }
}
