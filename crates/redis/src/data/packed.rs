//! The rows of small objects.
//!
//! From feature level 3, a small hash, list, set or sorted set has its rows *packed* into its key's record. So it is read
//! and written as one row, and deleting it leaves nothing to sweep. Once it outgrows that, its rows become real ones for
//! good. The code of each type sees no difference.
//!
//! Packed rows are in order. Each has two 16-bit lengths, the part of its key after the object's id, and its value.

use std::{collections::BTreeMap, io, iter};

use bytes::{Buf, BufMut, Bytes};
use shardwright_rows::{Row, Rows, Scan, Txn};

use super::{
    failure::{Result, refuse},
    layout::{self, RowKind},
};
use crate::{
    limits::MAX_REPLY_BYTES,
    pb::{Record, record::Value},
};

/// An object gets real rows when writing a page of a tree takes it past this size.
const MAX_BYTES_WITH_PAGES: usize = 1 << 10;
/// The same for a field. It is more, because reading or deleting all of a hash's real rows needs a scan.
const MAX_BYTES_WITH_FIELDS: usize = 4 << 10;

/// The packed objects that the current command has looked up or made.
#[derive(Default)]
pub(super) struct Packed {
    /// By id. `None` once an object has real rows.
    objects: BTreeMap<u64, Option<Bytes>>,
    looked_up_bytes: usize,
}

fn unpack(mut packed: Bytes) -> impl Iterator<Item = Row> {
    iter::from_fn(move || {
        let (key, value) = (packed.try_get_u16().ok()?, packed.try_get_u16().ok()?);
        Some((packed.split_to(key.into()), packed.split_to(value.into())))
    })
}

/// Where the row with `key` is or would be, and where its value starts if it exists.
fn place_of(packed: &[u8], key: &[u8]) -> (std::ops::Range<usize>, Option<usize>) {
    let mut start = 0;
    while let Some(mut lengths) = packed.get(start..start + 4) {
        let value = start + 4 + usize::from(lengths.get_u16());
        let end = value + usize::from(lengths.get_u16());
        match packed[start + 4..value].cmp(key) {
            std::cmp::Ordering::Less => start = end,
            std::cmp::Ordering::Equal => return (start..end, Some(value)),
            std::cmp::Ordering::Greater => break,
        }
    }
    (start..start, None)
}

impl Packed {
    pub fn look_up(&mut self, record: &Record) -> Result<()> {
        if let Some(id) = record.value.as_ref().and_then(Value::object).filter(|_| !record.packed.is_empty())
        {
            self.objects.entry(id).or_insert_with(|| {
                self.looked_up_bytes += record.packed.len();
                Some(record.packed.clone())
            });
        }
        if self.looked_up_bytes > MAX_REPLY_BYTES {
            return refuse("ERR the command would hold more than the limit of 256 MiB; name fewer keys");
        }
        Ok(())
    }

    pub fn create(&mut self, id: u64) {
        self.objects.insert(id, Some(Bytes::new()));
    }

    /// What goes into the record beside `value`, unless it has real rows.
    pub fn pack(&mut self, txn: &mut Txn, area: u64, value: &Value) -> Option<Bytes> {
        let id = value.object()?;
        let packed = self.rows(id)?.clone();
        if matches!(value, Value::LongText(_) | Value::Stream(_)) {
            self.spill(txn, area, id, packed);
            return None;
        }
        Some(packed)
    }

    /// Lets go of the object of a record that is being replaced. Tells whether it has real rows.
    pub fn release(&mut self, id: u64, record: &Record) -> bool {
        self.looked_up_bytes = self.looked_up_bytes.saturating_sub(record.packed.len());
        self.objects.remove(&id).map_or(record.packed.is_empty(), |packed| packed.is_none())
    }

    fn rows(&self, id: u64) -> Option<&Bytes> {
        self.objects.get(&id)?.as_ref()
    }

    fn spill(&mut self, txn: &mut Txn, area: u64, id: u64, packed: Bytes) {
        unpack(packed).for_each(|(key, value)| txn.put(layout::row(area, RowKind::Objects, id, &key), value));
        self.objects.insert(id, None);
    }

    pub fn get(&self, txn: &Txn, row: &[u8]) -> io::Result<Option<Bytes>> {
        let (id, key) = layout::split(row);
        let Some(packed) = self.rows(id) else { return txn.get(row) };
        txn.spend(1)?;
        let (place, value) = place_of(packed, key);
        Ok(value.map(|start| packed.slice(start..place.end)))
    }

    pub fn scan<'a>(&self, txn: &'a Txn, area: u64, start: &[u8], end: &[u8]) -> Scan<'a> {
        let id = layout::split(start).0;
        let Some(packed) = self.rows(id) else { return txn.scan(start, end) };
        let rows = unpack(packed.clone())
            .map(|(key, value)| (Bytes::from(layout::row(area, RowKind::Objects, id, &key)), value));
        Box::new(
            rows.filter(|(row, _)| (start..end).contains(&&row[..])).collect::<Vec<_>>().into_iter().map(Ok),
        )
    }

    pub fn write(&mut self, txn: &mut Txn, area: u64, row: Bytes, value: Option<Bytes>) {
        let (id, key) = layout::split(&row);
        if let Some(old) = self.rows(id).cloned() {
            let place = place_of(&old, key).0;
            let bytes =
                old.len() - place.len() + value.as_ref().map_or(0, |value| 4 + key.len() + value.len());
            let is_page = key.starts_with(&[layout::PAGES]);
            let limit = if is_page { MAX_BYTES_WITH_PAGES } else { MAX_BYTES_WITH_FIELDS };
            if bytes <= limit {
                let mut new = Vec::with_capacity(bytes);
                new.put_slice(&old[..place.start]);
                if let Some(value) = value {
                    [key.len(), value.len()].into_iter().for_each(|length| new.put_u16(length as u16));
                    new.put(key.chain(value));
                }
                new.put_slice(&old[place.end..]);
                self.objects.insert(id, Some(new.into()));
                return;
            }
            self.spill(txn, area, id, old);
        }
        txn.write(row, value);
    }
}
