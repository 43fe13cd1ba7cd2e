//! Hashes. A field's row holds the number that it was added under, so that a hash lists in the order that it was
//! written, and then its value.

use bytes::Bytes;

use shardwright_replica::Rows;

use super::{
    failure::{Result, wrong_type},
    keyspace::{Entry, Keyspace, check_length},
    layout::{self, RowKind},
};
use crate::{
    limits::{ARGUMENT_OVERHEAD_BYTES, MAX_REPLY_BYTES},
    pb::{Object, record::Value},
};

const NUMBER_BYTES: usize = 8;

/// Fields and their values, and the position to go on from if there are more.
type Page = (Vec<(Bytes, Bytes)>, Option<u64>);

impl Entry {
    /// Its hash. A key that does not exist has an empty one, with id 0.
    pub fn hash(&self) -> Result<Object> {
        match self.value() {
            Some(Value::Hash(hash)) => Ok(*hash),
            Some(_) => wrong_type(),
            None => Ok(Object::default()),
        }
    }
}

fn split(row: &Bytes) -> (Bytes, Bytes) {
    let at = NUMBER_BYTES.min(row.len());
    (row.slice(..at), row.slice(at..))
}

impl Keyspace<'_> {
    pub(super) fn field_key(&self, object: u64, field: &[u8]) -> Vec<u8> {
        layout::row(
            self.area,
            RowKind::Objects,
            object,
            &[&layout::field_position(field).to_be_bytes(), field].concat(),
        )
    }

    /// The field's row key, and what is in the row.
    pub(super) fn field_row(&self, hash: &Object, field: &[u8]) -> Result<(Vec<u8>, Option<Bytes>)> {
        check_length(field)?;
        let key = self.field_key(hash.id, field);
        let row = if hash.fields == 0 { None } else { self.txn.get(&key)? };
        Ok((key, row))
    }

    pub fn field(&mut self, hash: &Object, field: &[u8]) -> Result<Option<Bytes>> {
        let value = self.field_row(hash, field)?.1.map(|row| split(&row).1);
        self.count_reply_bytes(value.as_ref().map_or(0, Bytes::len) as u64)?;
        Ok(value)
    }

    /// Takes fields and values in turn, and gives the number of fields that are new.
    pub fn set_fields(&mut self, entry: &mut Entry, pairs: &[Bytes]) -> Result<u64> {
        let mut hash = entry.hash()?;
        pairs.iter().step_by(2).try_for_each(|field| check_length(field))?;
        let before = hash.fields;
        if before == 0 {
            hash.id = self.new_object()?;
        }
        for [field, value] in pairs.as_chunks().0 {
            let (key, old) = self.field_row(&hash, field)?;
            let (number, old_value) = old.as_ref().map(split).unwrap_or_else(|| {
                hash.fields += 1;
                hash.last_field += 1;
                hash.bytes += field.len() as u64;
                (Bytes::copy_from_slice(&hash.last_field.to_be_bytes()), Bytes::new())
            });
            hash.bytes = hash.bytes + value.len() as u64 - old_value.len() as u64;
            self.txn.put(key, [number, value.clone()].concat());
        }
        self.store(entry, Value::Hash(hash), entry.expires_at())?;
        Ok(hash.fields - before)
    }

    /// Gives the number that existed. A hash goes with its last field.
    pub fn remove_fields(&mut self, entry: &mut Entry, fields: &[Bytes]) -> Result<u64> {
        let mut hash = entry.hash()?;
        fields.iter().try_for_each(|field| check_length(field))?;
        let before = hash.fields;
        for field in fields {
            if let (key, Some(old)) = self.field_row(&hash, field)? {
                self.txn.delete(key);
                hash.fields -= 1;
                hash.bytes -= (field.len() + split(&old).1.len()) as u64;
            }
        }
        match hash.fields {
            left if left == before => {}
            0 => drop(self.remove(entry)?),
            _ => self.store(entry, Value::Hash(hash), entry.expires_at())?,
        }
        Ok(before - hash.fields)
    }

    /// About `count` fields from position `from` on, in the order that they were added.
    pub fn scan_fields(&mut self, hash: &Object, from: u64, count: usize) -> Result<Page> {
        let all = layout::row(self.area, RowKind::Objects, hash.id, &[]);
        let mut found = Vec::new();
        let mut last = None;
        let mut next = None;
        let mut bytes = 0;
        for row in
            self.txn.scan(&[&all[..], &from.to_be_bytes()].concat(), &[&all[..], &[layout::PAGES]].concat())
        {
            let (key, row) = row?;
            let (position, field) = split(&layout::parts(&key).1);
            let position = position.first_chunk().map(|bytes| u64::from_be_bytes(*bytes));
            if (found.len() >= count && last != position) || bytes > MAX_REPLY_BYTES {
                next = position;
                break;
            }
            last = position;
            bytes = bytes + field.len() + row.len() + 2 * ARGUMENT_OVERHEAD_BYTES;
            found.push((split(&row), field));
        }
        self.count_reply_bytes(bytes as u64)?;
        found.sort_unstable_by(|((a, _), _), ((b, _), _)| a.cmp(b));
        Ok((found.into_iter().map(|((_, value), field)| (field, value)).collect(), next))
    }
}
