//! A whole value as [`Part`]s, and a new value from those.

use std::collections::BTreeSet;

use bytes::Bytes;
use prost::Message;
use shardwright_rows::decode;

use super::{
    entry::Entry,
    failure::{Result, refuse},
    keyspace::{Keyspace, check_length},
    stream::{Id, Stream},
};
use crate::{
    pb::{self, Item, Tree, record::Value},
    rdb::{Consumer, Group, Part, Pending},
};

pub const BAD_DATA: &str = "ERR Bad data format";

impl Keyspace<'_> {
    /// Gives none if the key does not exist.
    pub fn parts(&mut self, entry: &Entry) -> Result<Vec<Part>> {
        let mut all = |tree: &Tree, part: fn(Item) -> Part| {
            Ok(self.items(tree, 0..tree.len, false)?.into_iter().map(part).collect())
        };
        match entry.value() {
            Some(Value::List(list)) => all(list, |item| Part::Element(item.value)),
            Some(Value::Set(set)) => {
                let mut items = self.items(set, 0..set.len, false)?;
                items.sort_by(|a, b| a.value.cmp(&b.value));
                Ok(items.iter().map(|item| Part::Member(item.member())).collect())
            }
            Some(Value::SortedSet(set)) => all(set, |item| Part::Scored(item.member(), item.scored().1)),
            Some(Value::Hash(hash)) => {
                let (rows, _) = self.scan_rows(hash, 0, usize::MAX)?;
                Ok(rows.into_iter().map(|row| Part::Field(row.field, row.value, row.deadline)).collect())
            }
            Some(Value::Stream(_)) => self.stream_parts(&entry.stream()?.unwrap_or_default()),
            _ => Ok(self.text(entry)?.map(Part::Text).into_iter().collect()),
        }
    }

    fn stream_parts(&mut self, stream: &Stream) -> Result<Vec<Part>> {
        let mut parts = Vec::new();
        for item in self.items(&stream.entries, 0..stream.entries.len, false)? {
            parts.push(Part::Entry(Id::of(&item.key), decode::<pb::stream::Entry>(item.value)?.fields));
        }
        let Stream { last_id, max_deleted_id, entries_added, .. } = *stream;
        parts.push(Part::Counters { last_id, max_deleted_id, entries_added });
        for item in self.items(&stream.groups, 0..stream.groups.len, false)? {
            let (group, mut consumers) = (stream.group_in(item)?, Vec::new());
            for item in self.items(&group.consumers, 0..group.consumers.len, false)? {
                let (it, mut pending) = (stream.consumer_in(item)?, Vec::new());
                for id in self.items(&it.pending, 0..it.pending.len, false)?.iter().map(|it| Id::of(&it.key))
                {
                    let pb::stream::Pending { delivered_at, deliveries, .. } =
                        self.pending(&group, id)?.unwrap_or_default();
                    pending.push(Pending { id, delivered_at, deliveries });
                }
                consumers.push(Consumer {
                    name: it.name,
                    seen_at: it.seen_at,
                    active_at: it.active_at,
                    pending,
                });
            }
            let (last_delivered, entries_read) = (group.last_delivered, group.entries_read);
            parts.push(Part::Group(Group { name: group.name, last_delivered, entries_read, consumers }));
        }
        Ok(parts)
    }

    /// Fails unless `parts` make a value that commands could have made.
    pub fn check_parts(&self, parts: &[Part]) -> Result<()> {
        let (mut names, mut last, mut len) = (BTreeSet::new(), Id(0), 0);
        for part in parts {
            let is_sound = match part {
                Part::Text(_) | Part::Element(_) => true,
                Part::Member(name) | Part::Scored(name, _) | Part::Field(name, ..) => {
                    self.check_member(name).map(|()| names.insert(name))?
                }
                Part::Entry(id, _) => {
                    len += 1;
                    std::mem::replace(&mut last, *id) < *id
                }
                Part::Counters { last_id, entries_added, .. } => {
                    last <= *last_id && (len..=i64::MAX as u64).contains(entries_added)
                }
                Part::Group(Group { name, consumers, .. }) => {
                    let own: BTreeSet<_> = consumers.iter().map(|it| &it.name).collect();
                    own.iter().chain([&name]).try_for_each(|name| check_length(name))?;
                    own.len() == consumers.len() && names.insert(name)
                }
            };
            if !is_sound {
                return refuse(BAD_DATA);
            }
        }
        if parts.is_empty() { refuse(BAD_DATA) } else { Ok(()) }
    }

    /// Gives a key that does not exist a value, whose parts have been checked.
    pub fn store_parts(&mut self, entry: &mut Entry, parts: Vec<Part>, expires_at: u64) -> Result<()> {
        let (mut items, mut scored, mut fields, mut stream) = (Vec::new(), Vec::new(), Vec::new(), None);
        let is_set = matches!(parts[0], Part::Member(_));
        for part in parts {
            match part {
                Part::Text(text) => return self.set_text(entry, text, expires_at),
                Part::Element(element) => items.push(Item::new(Bytes::new(), element)),
                Part::Member(member) => items.push(Item::of_set(&member, items.len() as u64)),
                Part::Scored(member, score) => scored.push((member, score + 0.0)),
                Part::Field(.., deadline) if self.has_passed(deadline) => {}
                Part::Field(field, value, deadline) => fields.push((field, value, Some(deadline))),
                Part::Entry(id, fields) => {
                    items.push(Item::new(id.key(), pb::stream::Entry { fields }.encode_to_vec()))
                }
                Part::Counters { last_id, max_deleted_id, entries_added } => {
                    let new = stream.insert(self.new_stream()?);
                    (new.last_id, new.max_deleted_id, new.entries_added) =
                        (last_id, max_deleted_id, entries_added);
                    self.splice(&mut new.entries, 0..0, std::mem::take(&mut items))?;
                }
                Part::Group(group) => self.add_group(stream.get_or_insert_default(), group)?,
            }
        }
        if let Some(stream) = stream {
            self.save_stream(entry, &stream)?;
        } else if !fields.is_empty() {
            self.put_fields(entry, &fields)?;
        } else if !scored.is_empty() {
            scored.sort_by(|a, b| a.1.total_cmp(&b.1).then_with(|| a.0.cmp(&b.0)));
            let set = self.new_sorted_set(&scored)?;
            self.save(entry, Value::SortedSet, set)?;
        } else {
            // A list's items have no keys, so they keep their order.
            items.sort_by(|a, b| a.key.cmp(&b.key));
            let mut tree = Tree::default();
            self.splice(&mut tree, 0..0, items)?;
            self.save(entry, if is_set { Value::Set } else { Value::List }, tree)?;
        }
        if let Some(value) = entry.value().filter(|_| expires_at != 0).cloned() {
            self.store(entry, value, expires_at)?;
        }
        Ok(())
    }

    fn add_group(&mut self, stream: &mut Stream, from: Group) -> Result<()> {
        let mut group = stream.new_group(from.name, from.last_delivered, from.entries_read);
        for Consumer { name, seen_at, active_at, pending } in from.consumers {
            let mut consumer = stream.new_consumer(name.clone(), seen_at);
            consumer.active_at = active_at;
            self.save_consumer(&mut group, &consumer)?;
            for Pending { id, delivered_at, deliveries } in pending {
                let pending = pb::stream::Pending { consumer: name.clone(), delivered_at, deliveries };
                self.set_pending(stream, &mut group, &[(id, Some(pending))])?;
            }
        }
        self.save_group(stream, &group)
    }
}
