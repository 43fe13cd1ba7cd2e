//! Reads a stream: listpacks of entries, counters, and groups.

use std::{
    collections::BTreeMap,
    io::{self, Read},
};

use bytes::Bytes;

use super::{
    Consumer, Group, Part, Pending, Visit,
    compact::{Items, listpack},
    ensure,
    input::Input,
    invalid,
    values::{REDIS_STREAM_4, REDIS_STREAM_5, STREAM_1, STREAM_3},
};
use crate::{
    limits::{ARGUMENT_OVERHEAD_BYTES, MAX_COMMAND_BYTES},
    stream_id::Id,
};

const DELETED: i64 = 1;
/// The entry has only values, for the fields that its listpack begins with.
const SAME_FIELDS: i64 = 2;

/// An entry is held whole, and a compressed one can have far more fields than bytes. No XADD here can have more than this.
fn field_count(items: &mut impl Items) -> io::Result<i64> {
    let count = items.number()?;
    ensure(
        count <= (MAX_COMMAND_BYTES / ARGUMENT_OVERHEAD_BYTES / 2) as i64,
        "a stream's entry has too many fields",
    )
    .map(|()| count)
}

/// Visits the entries of one listpack, whose ids are relative to `base`.
fn entries(base: Id, mut items: impl Items, visit: &mut Visit<'_>) -> io::Result<()> {
    let count = items.number()?.saturating_add(items.number()?);
    let shared: Vec<Bytes> = (0..field_count(&mut items)?).map(|_| items.text()).collect::<Result<_, _>>()?;
    items.number()?;
    for _ in 0..count {
        let flags = items.number()?;
        let millis = base.millis().wrapping_add_signed(items.number()?);
        let id = Id::new(millis, (base.0 as u64).wrapping_add_signed(items.number()?));
        let mut fields = Vec::new();
        if flags & SAME_FIELDS == 0 {
            for _ in 0..field_count(&mut items)? {
                fields.extend([items.text()?, items.text()?]);
            }
        } else {
            for field in &shared {
                fields.extend([field.clone(), items.text()?]);
            }
        }
        // How many items the entry has, for reading backward.
        items.number()?;
        if flags & DELETED == 0 {
            ensure(!fields.is_empty(), "a stream's entry has no fields")?;
            visit(Part::Entry(id, fields))?;
        }
    }
    Ok(())
}

impl<R: Read> Input<R> {
    fn id(&mut self) -> io::Result<Id> {
        Ok(Id::new(self.length()?, self.length()?))
    }

    pub fn stream(&mut self, kind: u8, visit: &mut Visit<'_>) -> io::Result<()> {
        for _ in 0..self.length()? {
            entries(Id::of(&self.string()?), listpack(self.string()?), visit)?;
        }
        let (len, last_id) = (self.length()?, self.id()?);
        let (_first_id, max_deleted_id, entries_added) =
            if kind == STREAM_1 { (Id(0), Id(0), len) } else { (self.id()?, self.id()?, self.length()?) };
        visit(Part::Counters { last_id, max_deleted_id, entries_added })?;
        for _ in 0..self.length()? {
            visit(Part::Group(self.group(kind)?))?;
        }
        if kind >= REDIS_STREAM_4 {
            // How long, and how many, ids of idempotent producers are kept; the producers; and two totals.
            let [_, _, producers] = [self.length()?, self.length()?, self.length()?];
            ensure(producers == 0, "it is a stream with idempotent producers, which cannot be copied")?;
            self.length().and_then(|_| self.length())?;
        }
        Ok(())
    }

    fn group(&mut self, kind: u8) -> io::Result<Group> {
        let (name, last_delivered) = (self.string()?, self.id()?);
        let entries_read = if kind == STREAM_1 { None } else { Some(self.length()?) };
        let mut unclaimed = BTreeMap::new();
        for _ in 0..self.length()? {
            let id = Id::of(&self.array::<16>()?);
            let (delivered_at, deliveries) = (self.time()?, self.length()?.min(i64::MAX as u64));
            unclaimed.insert(id, Pending { id, delivered_at, deliveries });
        }
        let mut claim = |input: &mut Self| -> io::Result<Vec<Pending>> {
            let count = input.length()?;
            let one = |_| {
                let pending = unclaimed.remove(&Id::of(&input.array::<16>()?));
                pending.ok_or_else(|| invalid("a consumer has an entry that is not pending"))
            };
            (0..count).map(one).collect()
        };
        let mut consumers = Vec::new();
        for _ in 0..self.length()? {
            let (name, seen_at) = (self.string()?, self.time()?);
            let active_at = if kind >= STREAM_3 { self.time()? } else { seen_at };
            consumers.push(Consumer { name, seen_at, active_at, pending: claim(self)? });
        }
        if kind == REDIS_STREAM_5 {
            // Those that were given back with XNACK. Redis's XPENDING shows them as a nameless consumer's too.
            let pending = Some(claim(self)?).filter(|it| !it.is_empty());
            consumers.splice(
                ..0,
                pending.map(|pending| Consumer { name: Bytes::new(), seen_at: 0, active_at: 0, pending }),
            );
        }
        ensure(unclaimed.is_empty(), "a pending entry has no consumer")?;
        let entries_read = entries_read.filter(|&read| read <= i64::MAX as u64);
        Ok(Group { name, last_delivered, entries_read, consumers })
    }
}
