//! Areas that several shards share. When a map grows, each child keeps its keys in its parent's area, so nothing is copied.
//!
//! A child that moves takes its own records and objects along, and its new area's totals and deadlines are built from
//! those. The keys that it leaves behind are swept.

use std::{io, ops::Range};

use bytes::Bytes;
use prost::Message;
use shardwright_rows::{Rows, decode};

use super::{
    failure::Result,
    keyspace::Keyspace,
    layout::{self, RowKind},
};
use crate::pb::{Record, Stats};

/// The stored keys at these positions, each with its position and its record.
pub fn records<'a>(
    rows: &'a dyn Rows,
    area: u64,
    positions: Range<u64>,
) -> impl Iterator<Item = io::Result<(u64, Bytes, Record)>> + use<'a> {
    let [start, end] = [positions.start, positions.end].map(|it| layout::row(area, RowKind::Keys, it, &[]));
    rows.scan(&start, &end).map(|row| {
        let (row, record) = row?;
        let (position, key) = layout::parts(&row);
        Ok((position, key, decode(record)?))
    })
}

/// The id of the object that holds a record's value, if there is one.
pub fn object_of(record: &Record) -> Option<u64> {
    record.value.as_ref()?.object()
}

impl Keyspace<'_> {
    /// Leaves the keys of `slots` to the sweeper.
    pub fn note_departure(&mut self, slots: &Range<u16>) -> io::Result<()> {
        let Range { start, end } = layout::positions(slots);
        self.txn.put(layout::row(self.area, RowKind::Departed, end, &[]), start.encode_to_vec());
        self.stats()?.departed += 1;
        Ok(())
    }

    pub(super) fn sweep_departed(&mut self, budget: &mut usize, key_cost: usize) -> Result<()> {
        while *budget > 0 && self.stats()?.departed > 0 {
            let Some((marker, from)) = self.first_rows(RowKind::Departed, 0, 1)?.pop() else { break };
            let positions = decode(from)?..layout::parts(&marker).0;
            let keys = records(self.txn, self.area, positions).take(*budget / key_cost + 1);
            let keys = keys
                .map(|it| it.map(|(position, key, _)| (position, key)))
                .collect::<io::Result<Vec<_>>>()?;
            *budget = budget.saturating_sub(key_cost * keys.len().max(1));
            match keys.last() {
                Some((position, _)) => self.txn.put(marker, position.encode_to_vec()),
                None => {
                    self.txn.delete(marker);
                    self.stats()?.departed -= 1;
                }
            }
            for (_, key) in keys {
                let mut entry = self.stored_entry(key)?;
                self.remove(&mut entry)?;
            }
        }
        Ok(())
    }

    /// Takes in a row from a shared area, by its key within that. `None` deletes it.
    pub fn adopt(&mut self, within: &[u8], value: Option<Bytes>) -> Result<()> {
        let row = layout::in_area(self.area, within);
        match within.first().copied() {
            Some(kind) if kind == RowKind::Stats as u8 => {
                let theirs: Stats = decode(value.unwrap_or_default())?;
                let ours = self.stats()?;
                (ours.last_object, ours.level) = (theirs.last_object, theirs.level);
                return Ok(());
            }
            Some(kind) if kind == RowKind::Keys as u8 => {
                let mut entry = self.stored_entry(Bytes::copy_from_slice(layout::split(&row).1))?;
                self.replace(&mut entry, value.clone().map(decode).transpose()?, true)?;
            }
            Some(kind) if kind == RowKind::Unlinked as u8 => {
                let was_there = self.txn.get(&row)?.is_some();
                let stats = self.stats()?;
                stats.unlinked = stats.unlinked + u64::from(value.is_some()) - u64::from(was_there);
            }
            _ => {}
        }
        self.txn.write(row, value);
        Ok(())
    }
}
