//! Hashes. A field's row holds the number that it was added under, so that a hash lists in the order that it was
//! written, and then its value.
//!
//! A field is part of its row's key. A *long* one is too large for that, so the key has only its start and its digest,
//! and the row has its length and the field itself before the value.

use bytes::{Buf, Bytes};
use ring::digest::{SHA256, digest};

use super::{
    failure::{Result, wrong_type},
    keyspace::{Entry, Keyspace},
    layout::{self, RowKind},
};
use crate::{
    limits::{ARGUMENT_OVERHEAD_BYTES, MAX_KEY_BYTES},
    pb::{Object, record::Value},
};

const POSITION_BYTES: usize = 8;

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

/// What a field's row holds.
pub(super) struct FieldRow {
    pub number: u64,
    pub field: Bytes,
    pub value: Bytes,
}

impl FieldRow {
    pub fn encode(number: u64, field: &[u8], value: &[u8]) -> Vec<u8> {
        let length = (field.len() as u32).to_be_bytes();
        let long: [&[u8]; 2] = if field.len() > MAX_KEY_BYTES { [&length, field] } else { [&[], &[]] };
        [&number.to_be_bytes(), long[0], long[1], value].concat()
    }

    /// `in_key` is the field as the row's key has it.
    fn decode(in_key: Bytes, mut row: Bytes) -> Self {
        let number = row.get_u64();
        let length = (in_key.len() > MAX_KEY_BYTES).then(|| row.get_u32());
        Self { number, field: length.map_or(in_key, |length| row.split_to(length as usize)), value: row }
    }
}

impl Keyspace<'_> {
    pub(super) fn field_key(&self, object: u64, field: &[u8]) -> Bytes {
        let position = layout::field_position(field).to_be_bytes();
        let rest = match field.len() > MAX_KEY_BYTES {
            true => [&position, &field[..MAX_KEY_BYTES], digest(&SHA256, field).as_ref()].concat(),
            false => [&position, field].concat(),
        };
        layout::row(self.area, RowKind::Objects, object, &rest).into()
    }

    /// The field's row key, and what is in the row.
    pub(super) fn field_row(&self, hash: &Object, field: &[u8]) -> Result<(Bytes, Option<FieldRow>)> {
        self.check_member(field)?;
        let key = self.field_key(hash.id, field);
        let row = if hash.fields == 0 { None } else { self.object_row(&key)? };
        let row = row.map(|row| FieldRow::decode(layout::parts(&key).1.slice(POSITION_BYTES..), row));
        Ok((key, row))
    }

    pub fn field(&mut self, hash: &Object, field: &[u8]) -> Result<Option<Bytes>> {
        let value = self.field_row(hash, field)?.1.map(|row| row.value);
        self.count_reply_bytes(value.as_ref().map_or(0, Bytes::len) as u64)?;
        Ok(value)
    }

    /// Takes fields and values in turn, and gives the number of fields that are new.
    pub fn set_fields(&mut self, entry: &mut Entry, pairs: &[Bytes]) -> Result<u64> {
        let mut hash = entry.hash()?;
        pairs.iter().step_by(2).try_for_each(|field| self.check_member(field))?;
        let before = hash.fields;
        if before == 0 {
            hash.id = self.new_object()?;
        }
        for [field, value] in pairs.as_chunks().0 {
            let (key, old) = self.field_row(&hash, field)?;
            let (number, old_value) = old.map(|old| (old.number, old.value)).unwrap_or_else(|| {
                hash.fields += 1;
                hash.last_field += 1;
                hash.bytes += field.len() as u64;
                (hash.last_field, Bytes::new())
            });
            hash.bytes = hash.bytes + value.len() as u64 - old_value.len() as u64;
            self.note_member(field)?;
            self.put_object_row(key, FieldRow::encode(number, field, value));
        }
        self.store(entry, Value::Hash(hash), entry.expires_at())?;
        Ok(hash.fields - before)
    }

    /// Gives the number that existed. A hash goes with its last field.
    pub fn remove_fields(&mut self, entry: &mut Entry, fields: &[Bytes]) -> Result<u64> {
        let mut hash = entry.hash()?;
        fields.iter().try_for_each(|field| self.check_member(field))?;
        let before = hash.fields;
        for field in fields {
            if let (key, Some(old)) = self.field_row(&hash, field)? {
                self.delete_object_row(key);
                hash.fields -= 1;
                hash.bytes -= (field.len() + old.value.len()) as u64;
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
        for row in self
            .object_rows(&[&all[..], &from.to_be_bytes()].concat(), &[&all[..], &[layout::PAGES]].concat())
        {
            let (key, row) = row?;
            let mut field = layout::parts(&key).1;
            let position = Some(field.get_u64());
            if (found.len() >= count && last != position) || bytes > self.reply_room {
                next = position;
                break;
            }
            last = position;
            bytes = bytes + field.len() + row.len() + 2 * ARGUMENT_OVERHEAD_BYTES;
            found.push(FieldRow::decode(field, row));
        }
        self.count_reply_bytes(bytes as u64)?;
        found.sort_unstable_by_key(|row| row.number);
        Ok((found.into_iter().map(|row| (row.field, row.value)).collect(), next))
    }
}
