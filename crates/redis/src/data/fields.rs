//! Hashes. A field's row holds the number that it was added under, so that a hash lists in the order that it was
//! written, then its deadline if it has one, and then its value.
//!
//! A field is part of its row's key. A *long* one is too large for that, so the key has only its start and its digest,
//! and the row has its length and the field itself before the value.
//!
//! The fields that have a deadline are also in a tree, by that. One that has expired is passed over until it is swept.

use bytes::{Buf, Bytes};
use ring::digest::{SHA256, digest};
use shardwright_rows::Arena;

use super::{
    entry::Entry,
    failure::{Result, wrong_type},
    keyspace::Keyspace,
    layout::{self, RowKind},
};
use crate::{
    limits::{ARGUMENT_OVERHEAD_BYTES, MAX_KEY_BYTES},
    pb::{Item, Object, Tree, record::Value},
};

const POSITION_BYTES: usize = 8;
const SCAN_BLOCK_BYTES: usize = 4 << 10;
/// In a field's number: a deadline follows it.
const HAS_DEADLINE: u64 = 1 << 63;

/// Fields, and the position to go on from if there are more.
type Page<T> = (Vec<T>, Option<u64>);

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
pub struct FieldRow {
    number: u64,
    /// Zero for never.
    pub deadline: u64,
    pub field: Bytes,
    pub value: Bytes,
}

impl FieldRow {
    pub(super) fn encode(number: u64, deadline: u64, field: &[u8], value: &[u8]) -> Vec<u8> {
        let (length, time) = ((field.len() as u32).to_be_bytes(), deadline.to_be_bytes());
        let (number, time) =
            if deadline == 0 { (number, &[][..]) } else { (number | HAS_DEADLINE, &time[..]) };
        let long: [&[u8]; 2] = if field.len() > MAX_KEY_BYTES { [&length, field] } else { [&[], &[]] };
        [&number.to_be_bytes(), time, long[0], long[1], value].concat()
    }

    /// `in_key` is the field as the row's key has it.
    fn decode(in_key: Bytes, mut row: Bytes) -> Self {
        let number = row.get_u64();
        let deadline = if number & HAS_DEADLINE == 0 { 0 } else { row.get_u64() };
        let length = (in_key.len() > MAX_KEY_BYTES).then(|| row.get_u32());
        let field = length.map_or(in_key, |length| row.split_to(length as usize));
        Self { number: number & !HAS_DEADLINE, deadline, field, value: row }
    }
}

fn by_deadline(deadline: u64, field: &[u8]) -> Vec<u8> {
    [&deadline.to_be_bytes(), field].concat()
}

impl Object {
    fn deadlines(&self) -> Tree {
        Tree { object: self.id, ..self.deadlines.unwrap_or_default() }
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

    /// The field's row key, and what is in the row, even if it has expired.
    pub(super) fn field_row(&self, hash: &Object, field: &[u8]) -> Result<(Bytes, Option<FieldRow>)> {
        self.check_member(field)?;
        let key = self.field_key(hash.id, field);
        let row = if hash.fields == 0 { None } else { self.object_row(&key)? };
        let row = row.map(|row| FieldRow::decode(layout::parts(&key).1.slice(POSITION_BYTES..), row));
        Ok((key, row))
    }

    pub fn live_field(&mut self, hash: &Object, field: &[u8]) -> Result<Option<FieldRow>> {
        let row = self.field_row(hash, field)?.1.filter(|row| !self.has_passed(row.deadline));
        self.count_reply_bytes(row.as_ref().map_or(0, |row| row.value.len()) as u64)?;
        Ok(row)
    }

    pub fn field(&mut self, hash: &Object, field: &[u8]) -> Result<Option<Bytes>> {
        Ok(self.live_field(hash, field)?.map(|row| row.value))
    }

    fn expired_fields(&self, hash: &Object) -> Result<u64> {
        if !self.has_passed(hash.first_deadline) {
            return Ok(0);
        }
        self.count_before(&hash.deadlines(), &self.now.to_be_bytes())
    }

    /// How many fields have not expired.
    pub fn field_count(&self, hash: &Object) -> Result<u64> {
        Ok(hash.fields - self.expired_fields(hash)?)
    }

    /// When the next of its fields expires, or zero.
    pub(super) fn next_field_deadline(&self, hash: &Object) -> Result<u64> {
        Ok(match self.expired_fields(hash)? {
            0 => hash.first_deadline,
            expired => self.item(&hash.deadlines(), expired)?.map_or(0, |item| item.position()),
        })
    }

    /// Sets each field's value and its deadline, which is zero for none and `None` to keep it. Gives how many are new.
    pub fn put_fields(&mut self, entry: &mut Entry, fields: &[(Bytes, Bytes, Option<u64>)]) -> Result<u64> {
        let (mut hash, mut added) = (entry.hash()?, 0);
        fields.iter().try_for_each(|(field, ..)| self.check_member(field))?;
        if hash.fields == 0 {
            hash.id = self.new_object()?;
        }
        for (field, value, deadline) in fields {
            let (key, old) = self.field_row(&hash, field)?;
            old.iter().try_for_each(|old| self.forget_field(&mut hash, old))?;
            let (number, kept) = match old.filter(|old| !self.has_passed(old.deadline)) {
                Some(old) => (old.number, old.deadline),
                None => {
                    (added, hash.last_field) = (added + 1, hash.last_field + 1);
                    (hash.last_field, 0)
                }
            };
            let deadline = deadline.unwrap_or(kept);
            if deadline != 0 {
                let mut deadlines = hash.deadlines();
                self.put(&mut deadlines, Item::new(by_deadline(deadline, field), ""))?;
                hash.deadlines = Some(deadlines);
                self.tally.left_to_sweep += 1;
            }
            hash.fields += 1;
            hash.bytes += (field.len() + value.len()) as u64;
            self.note_member(field)?;
            self.put_object_row(key, FieldRow::encode(number, deadline, field, value));
        }
        self.save_hash(entry, hash).map(|()| added)
    }

    /// Gives the number that existed.
    pub fn remove_fields(&mut self, entry: &mut Entry, fields: &[Bytes]) -> Result<u64> {
        let (mut hash, mut removed) = (entry.hash()?, 0);
        fields.iter().try_for_each(|field| self.check_member(field))?;
        for field in fields {
            if let (key, Some(old)) = self.field_row(&hash, field)?
                && !self.has_passed(old.deadline)
            {
                self.delete_object_row(key);
                self.forget_field(&mut hash, &old)?;
                removed += 1;
            }
        }
        if removed > 0 {
            self.save_hash(entry, hash)?;
        }
        Ok(removed)
    }

    /// Deletes up to `most` of the fields that have expired, and gives how many.
    pub(super) fn sweep_fields(&mut self, entry: &mut Entry, most: u64) -> Result<u64> {
        let mut hash = entry.hash()?;
        let count = self.expired_fields(&hash)?.min(most);
        for _ in 0..count {
            let field = self.item(&hash.deadlines(), 0)?.map(|item| item.member()).unwrap_or_default();
            let (key, old) = self.field_row(&hash, &field)?;
            self.delete_object_row(key);
            old.iter().try_for_each(|old| self.forget_field(&mut hash, old))?;
        }
        self.save_hash(entry, hash).map(|()| count)
    }

    /// Takes a row out of its hash's totals and deadlines.
    fn forget_field(&mut self, hash: &mut Object, old: &FieldRow) -> Result<()> {
        hash.fields -= 1;
        hash.bytes -= (old.field.len() + old.value.len()) as u64;
        if old.deadline != 0 {
            let mut deadlines = hash.deadlines();
            self.delete(&mut deadlines, by_deadline(old.deadline, &old.field))?;
            hash.deadlines = Some(deadlines).filter(|it| it.len > 0);
        }
        Ok(())
    }

    /// A hash goes with its last field.
    fn save_hash(&mut self, entry: &mut Entry, mut hash: Object) -> Result<()> {
        let deadlines = hash.deadlines();
        let at = |rank| self.item(&deadlines, rank).map(|item| item.map_or(0, |it| it.position()));
        hash.first_deadline = if deadlines.len > 0 { at(0)? } else { 0 };
        hash.last_deadline = if deadlines.len >= hash.fields.max(1) { at(deadlines.len - 1)? } else { 0 };
        match hash.fields == 0 || self.has_passed(hash.last_deadline) {
            true => drop(self.remove(entry)?),
            false => self.store(entry, Value::Hash(hash), entry.expires_at())?,
        }
        Ok(())
    }

    /// About `count` fields from position `from` on, with their values, in the order that they were added.
    pub fn scan_fields(&mut self, hash: &Object, from: u64, count: usize) -> Result<Page<(Bytes, Bytes)>> {
        let (rows, next) = self.scan_rows(hash, from, count)?;
        Ok((rows.into_iter().map(|row| (row.field, row.value)).collect(), next))
    }

    pub(super) fn scan_rows(&mut self, hash: &Object, from: u64, count: usize) -> Result<Page<FieldRow>> {
        let all = layout::row(self.area, RowKind::Objects, hash.id, &[]);
        let mut found = Vec::new();
        let mut last = None;
        let mut next = None;
        let mut bytes = 0;
        // Another thread frees the reply, which would be slow if it held two allocations for each field.
        let mut arena = Arena::<SCAN_BLOCK_BYTES>::default();
        for row in self
            .object_rows(&[&all[..], &from.to_be_bytes()].concat(), &[&all[..], &[layout::PAGES]].concat())
        {
            let (key, row) = row?;
            let mut field = layout::split(&key).1;
            let position = Some(field.get_u64());
            if (found.len() >= count && last != position) || bytes > self.reply_room {
                next = position;
                break;
            }
            last = position;
            let size = field.len() + row.len() + 2 * ARGUMENT_OVERHEAD_BYTES;
            let row = FieldRow::decode(arena.copy(field), arena.keep(row));
            if !self.has_passed(row.deadline) {
                bytes += size;
                found.push(row);
            }
        }
        self.count_reply_bytes(bytes as u64)?;
        found.sort_unstable_by_key(|row| row.number);
        Ok((found, next))
    }
}
