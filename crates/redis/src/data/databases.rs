//! The databases of a standalone store, and what is about all the keys of an area.

use std::{collections::BTreeSet, io};

use bytes::Bytes;
use shardwright_rows::{Rows, decode};

use super::{
    failure::Result,
    keyspace::{Keyspace, read_stats},
    layout::{self, HASH_BITS, RowKind},
};
use crate::pb::Record;

pub const DATABASES: u8 = 16;

pub fn keys_in_database(rows: &dyn Rows, area: u64, database: u8) -> io::Result<u64> {
    decode(rows.get(&layout::database_keys(area, database))?.unwrap_or_default())
}

/// The keys of one database that have a deadline.
#[derive(Default, Clone, Copy)]
pub struct Expiring {
    pub keys: u64,
    pub deadline_sum: u128,
}

/// Adds an area's deadlines to each database's totals. It reads them all.
pub fn count_expiring(
    rows: &dyn Rows,
    area: u64,
    is_standalone: bool,
    totals: &mut [Expiring],
) -> io::Result<()> {
    let [start, end] = [read_stats(rows, area)?.next_expiry, u64::MAX]
        .map(|time| layout::row(area, RowKind::Expiries, time, &[]));
    for row in rows.scan(&start, &end) {
        let (row, own) = row?;
        let (due, key) = layout::parts(&row);
        let deadline = own.first_chunk().map_or(due, |own| u64::from_be_bytes(*own));
        let total = &mut totals[if is_standalone { key[0].into() } else { 0 }];
        total.keys += u64::from(deadline != 0);
        total.deadline_sum += u128::from(deadline);
    }
    Ok(())
}

impl Keyspace<'_> {
    /// Calls `visit` with the keys of a slot until it has had `most`.
    pub fn visit_slot(&mut self, slot: u16, mut most: usize, mut visit: impl FnMut(Bytes)) -> Result<()> {
        let [start, end] = [slot, slot + 1]
            .map(|slot| layout::row(self.area, RowKind::Keys, u64::from(slot) << HASH_BITS, &[]));
        for row in self.txn.scan(&start, &end) {
            let (row, record) = row?;
            if most == 0 {
                break;
            }
            if !(1..self.local_now).contains(&decode::<Record>(record)?.end()) {
                visit(layout::parts(&row).1);
                most -= 1;
            }
        }
        Ok(())
    }

    /// It includes keys that have expired and are not yet swept.
    pub fn key_count(&mut self) -> Result<u64> {
        Ok(match self.database {
            Some(database) => keys_in_database(self.txn, self.area, database)?,
            None => self.stats()?.keys,
        })
    }

    /// One of the few keys that follow a random position, or `None` if there are no keys.
    pub fn random_key(&mut self) -> Result<Option<Bytes>> {
        const SAMPLE: usize = 16;
        let (first, end) = self.positions();
        let from = first + self.random(end - first);
        let mut keys = Vec::new();
        for from in [from, 0] {
            let mut next = Some(from);
            while let Some(from) = next.filter(|_| keys.len() < SAMPLE) {
                next = self.scan_keys(from, &mut (SAMPLE - keys.len()), |key, _| {
                    keys.push(key);
                    0
                })?;
            }
        }
        Ok((!keys.is_empty()).then(|| keys.swap_remove(self.random(keys.len() as u64) as usize)))
    }

    pub fn empty_all_databases(&mut self) -> Result<()> {
        let Some(own) = self.database else { return self.empty_database() };
        for database in 0..DATABASES {
            self.database = Some(database);
            self.empty_database()?;
        }
        self.database = Some(own);
        Ok(())
    }

    /// The database's keys as they are stored, even those that have expired.
    fn stored_keys(&self) -> io::Result<Vec<Bytes>> {
        let [start, end] =
            <[_; 2]>::from(self.positions()).map(|it| layout::row(self.area, RowKind::Keys, it, &[]));
        self.txn.scan(&start, &end).map(|row| Ok(layout::parts(&row?.0).1)).collect()
    }

    /// Deletes the keys of the database, one by one.
    pub fn empty_database(&mut self) -> Result<()> {
        for key in self.stored_keys()? {
            let mut entry = self.stored_entry(key)?;
            self.remove(&mut entry)?;
        }
        Ok(())
    }

    /// Exchanges the keys of two databases, one by one. No value's rows are touched.
    pub fn swap_databases(&mut self, databases: [u8; 2]) -> Result<()> {
        let (own, mut keys) = (self.database, BTreeSet::new());
        for database in databases {
            self.database = Some(database);
            keys.extend(self.stored_keys()?.into_iter().map(|key| key.slice(1..)));
        }
        for key in keys {
            self.forget_objects();
            let [first, second] = databases.map(|database| {
                self.database = Some(database);
                self.entry(&key)
            });
            let mut entries = [first?, second?];
            let values =
                entries.each_ref().map(|it| it.value().cloned().map(|value| (value, it.expires_at())));
            for (entry, value) in entries.iter_mut().zip(values.into_iter().rev()) {
                self.take(entry, entry.exists())?;
                value.map(|(value, deadline)| self.store(entry, value, deadline)).transpose()?;
            }
        }
        self.database = own;
        Ok(())
    }
}
