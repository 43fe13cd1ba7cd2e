//! Tells one shard's rows from its siblings', in an area that they share.
//!
//! A record's key says which slot it is in, but an object's key does not. So this keeps the ids of the shard's objects
//! while the shard is being copied: it reads them from the records once, and then notes each record that is written.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    ops::Range,
    sync::Arc,
};

use parking_lot::Mutex;
use shardwright_redis::data::{
    layout::{self, RowKind},
    object_of, records,
};
use shardwright_replica::{Changes, decode};

use crate::{machine::Snapshot, pb::chunk::Row};

/// By area and positions.
#[derive(Default)]
pub(crate) struct Parts(Mutex<BTreeMap<(u64, u64, u64), Arc<Part>>>);

pub(super) struct Part {
    area: u64,
    positions: Range<u64>,
    objects: Mutex<BTreeSet<u64>>,
    is_read: Mutex<bool>,
}

impl Parts {
    /// Notes `changes`, and runs `publish` with no part able to open in between.
    pub fn track<T>(&self, changes: &Changes, publish: impl FnOnce() -> T) -> T {
        let parts = self.0.lock();
        for part in parts.values() {
            let [start, end] = [part.positions.start, part.positions.end]
                .map(|position| bytes::Bytes::from(layout::row(part.area, RowKind::Keys, position, &[])));
            let written =
                changes.rows.range(start..end).filter_map(|(_, record)| decode(record.clone()?).ok());
            part.objects.lock().extend(written.filter_map(|record| object_of(&record)));
        }
        publish()
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }

    /// Forgets those that nobody is using.
    pub(super) fn forget_idle(&self) {
        self.0.lock().retain(|_, part| Arc::strong_count(part) > 1);
    }

    /// The part knows every object of any snapshot that `latest` gives from now on.
    pub(super) fn open(
        &self,
        area: u64,
        slots: &Range<u16>,
        latest: impl Fn() -> Arc<Snapshot>,
    ) -> io::Result<Arc<Part>> {
        let positions = layout::positions(slots);
        let new =
            || Part { area, positions: positions.clone(), objects: Mutex::default(), is_read: false.into() };
        let part = self
            .0
            .lock()
            .entry((area, positions.start, positions.end))
            .or_insert_with(|| new().into())
            .clone();
        let mut is_read = part.is_read.lock();
        if !*is_read {
            for record in records(&*latest().rows, area, positions) {
                part.objects.lock().extend(object_of(&record?.2));
            }
            *is_read = true;
        }
        drop(is_read);
        Ok(part)
    }
}

impl Part {
    /// The next run of keys within the area, at or after `from`, that the first pass must send. The target works out the
    /// deadlines. It gets every unlinked object's marker, because no record says any more whose that was.
    pub fn next_run(&self, from: &[u8]) -> Option<Range<Vec<u8>>> {
        let key = |kind: RowKind, number: u64| [&[kind as u8][..], &number.to_be_bytes()].concat();
        let first_object = match from.split_first() {
            Some((&kind, rest)) if kind == RowKind::Objects as u8 => {
                rest.first_chunk().map_or(0, |it| u64::from_be_bytes(*it))
            }
            _ => 0,
        };
        let object = self.objects.lock().range(first_object..).next().copied();
        let runs = [
            Some(key(RowKind::Stats, 0)..key(RowKind::Stats, 1)),
            Some(key(RowKind::Keys, self.positions.start)..key(RowKind::Keys, self.positions.end)),
            object.map(|id| key(RowKind::Objects, id)..key(RowKind::Objects, id + 1)),
            Some(key(RowKind::Unlinked, 0)..key(RowKind::Departed, 0)),
        ];
        let run = runs.into_iter().flatten().find(|run| *run.end > *from)?;
        Some(run.start.max(from.to_vec())..run.end)
    }

    /// Whether the target needs a row that has changed. It gets every deletion of an object's row, for the same reason.
    pub fn wants(&self, row: &Row) -> bool {
        let is_deleted = row.value.is_none() && row.key.first() == Some(&(RowKind::Objects as u8));
        row.retries || is_deleted || self.next_run(&row.key).is_some_and(|run| *run.start == *row.key)
    }
}
