//! Streams. The entries, the groups, and each group's pending entries and consumers are trees of the stream's one object.

use std::{collections::BTreeMap, ops::Range};

use bytes::Bytes;
use prost::Message;
use shardwright_rows::{Level, decode};

use super::{
    entry::Entry,
    failure::{Result, wrong_type},
    keyspace::Keyspace,
    ordered::Edit,
};
use crate::pb::{self, Item, Tree, record::Value, stream::Pending};
pub use crate::stream_id::Id;

#[derive(Default)]
pub struct Stream {
    pub entries: Tree,
    pub groups: Tree,
    pub last_id: Id,
    pub max_deleted_id: Id,
    pub entries_added: u64,
    last_tree: u64,
}

pub struct Group {
    pub name: Bytes,
    pub last_delivered: Id,
    pub entries_read: Option<u64>,
    pub pending: Tree,
    pub consumers: Tree,
}

pub struct Consumer {
    pub name: Bytes,
    pub seen_at: u64,
    pub active_at: u64,
    pub pending: Tree,
}

/// A stored tree does not name its object, so that a copy of the stream need not rewrite it.
fn stored(tree: Tree) -> Option<Tree> {
    Some(Tree { object: 0, ..tree })
}

impl Entry {
    pub fn stream(&self) -> Result<Option<Stream>> {
        let Some(value) = self.value() else { return Ok(None) };
        let Value::Stream(stored) = value else { return wrong_type() };
        let entries = stored.entries.unwrap_or_default();
        Ok(Some(Stream {
            entries,
            groups: Tree { object: entries.object, ..stored.groups.unwrap_or_default() },
            last_id: Id::of(&stored.last_id),
            max_deleted_id: Id::of(&stored.max_deleted_id),
            entries_added: stored.entries_added,
            last_tree: stored.last_tree,
        }))
    }
}

impl Stream {
    fn own(&self, tree: Option<Tree>) -> Tree {
        Tree { object: self.entries.object, ..tree.unwrap_or_default() }
    }

    fn new_tree(&mut self) -> Tree {
        self.last_tree += 1;
        self.own(Some(Tree { number: self.last_tree, ..Tree::default() }))
    }

    pub fn new_group(&mut self, name: Bytes, last_delivered: Id, entries_read: Option<u64>) -> Group {
        Group { name, last_delivered, entries_read, pending: self.new_tree(), consumers: self.new_tree() }
    }

    pub fn new_consumer(&mut self, name: Bytes, now: u64) -> Consumer {
        Consumer { name, seen_at: now, active_at: 0, pending: self.new_tree() }
    }

    pub fn group_in(&self, item: Item) -> Result<Group> {
        let pb::stream::Group { last_delivered, entries_read, pending, consumers } = decode(item.value)?;
        let (pending, consumers) = (self.own(pending), self.own(consumers));
        Ok(Group {
            name: item.key,
            last_delivered: Id::of(&last_delivered),
            entries_read,
            pending,
            consumers,
        })
    }

    pub fn consumer_in(&self, item: Item) -> Result<Consumer> {
        let pb::stream::Consumer { seen_at, active_at, pending } = decode(item.value)?;
        Ok(Consumer { name: item.key, seen_at, active_at, pending: self.own(pending) })
    }
}

impl Keyspace<'_> {
    pub fn new_stream(&mut self) -> Result<Stream> {
        let mut stream = Stream::default();
        stream.entries.object = self.new_object()?;
        stream.groups = stream.new_tree();
        Ok(stream)
    }

    pub fn save_stream(&mut self, entry: &mut Entry, stream: &Stream) -> Result<()> {
        let value = Value::Stream(pb::Stream {
            entries: Some(stream.entries),
            groups: stored(stream.groups),
            last_id: stream.last_id.key(),
            max_deleted_id: stream.max_deleted_id.key(),
            entries_added: stream.entries_added,
            last_tree: stream.last_tree,
        });
        if entry.value() != Some(&value) {
            // As in Redis, a WATCH is about the entries. So whoever watches can read them through a group.
            let has_same_entries =
                matches!(entry.value(), Some(Value::Stream(old)) if old.entries == Some(stream.entries));
            let version = self.version(entry)? + u64::from(!has_same_entries || self.level() < Level::THREE);
            self.store_as_version(entry, value, entry.expires_at(), version)?;
        }
        Ok(())
    }

    /// The ranks of the ids from `first` to `last`, in a tree that is by id.
    pub fn ranks_of(&self, tree: &Tree, first: Id, last: Id) -> Result<Range<u64>> {
        let start = if first.0 == 0 { 0 } else { self.count_before(tree, &first.key())? };
        let end = last.next().map_or(Ok(tree.len), |next| self.count_before(tree, &next.key()))?;
        Ok(start..end.max(start))
    }

    pub fn id_at(&self, tree: &Tree, rank: u64) -> Result<Option<Id>> {
        Ok(self.item(tree, rank)?.map(|item| Id::of(&item.key)))
    }

    pub fn group(&self, stream: &Stream, name: &Bytes) -> Result<Option<Group>> {
        self.find(&stream.groups, name)?
            .map(|value| stream.group_in(Item::new(name.clone(), value)))
            .transpose()
    }

    pub fn save_group(&mut self, stream: &mut Stream, group: &Group) -> Result<()> {
        let value = pb::stream::Group {
            last_delivered: group.last_delivered.key(),
            entries_read: group.entries_read,
            pending: stored(group.pending),
            consumers: stored(group.consumers),
        };
        self.put(&mut stream.groups, Item::new(group.name.clone(), value.encode_to_vec()))
    }

    pub fn consumer(&self, stream: &Stream, group: &Group, name: &Bytes) -> Result<Option<Consumer>> {
        let value = self.find(&group.consumers, name)?;
        value.map(|value| stream.consumer_in(Item::new(name.clone(), value))).transpose()
    }

    pub fn save_consumer(&mut self, group: &mut Group, consumer: &Consumer) -> Result<()> {
        let Consumer { seen_at, active_at, pending, .. } = *consumer;
        let value = pb::stream::Consumer { seen_at, active_at, pending: stored(pending) };
        self.put(&mut group.consumers, Item::new(consumer.name.clone(), value.encode_to_vec()))
    }

    pub fn pending(&self, group: &Group, id: Id) -> Result<Option<Pending>> {
        Ok(self.find(&group.pending, &id.key())?.map(decode).transpose()?)
    }

    /// Makes each id pending for the consumer that is named, which must exist, or with `None` for nobody.
    pub fn set_pending(
        &mut self,
        stream: &Stream,
        group: &mut Group,
        changes: &[(Id, Option<Pending>)],
    ) -> Result<()> {
        for changes in changes.chunks(self.batch_size()) {
            let edits =
                changes.iter().map(|(id, it)| (id.key(), it.as_ref().map(|it| it.encode_to_vec().into())));
            let mut owners: BTreeMap<_, _> =
                changes.iter().map(|(id, it)| (id.key(), it.as_ref().map(|it| &it.consumer))).collect();
            let [mut losses, mut gains] = [(); 2].map(|()| BTreeMap::<Bytes, Vec<Edit>>::new());
            for Item { key, value, .. } in self.edit(&mut group.pending, edits.collect())? {
                let old_owner = decode::<Pending>(value)?.consumer;
                match owners[&key] == Some(&old_owner) {
                    true => _ = owners.remove(&key),
                    false => losses.entry(old_owner).or_default().push((key, None)),
                }
            }
            for (key, owner) in owners.into_iter().filter_map(|(key, owner)| Some((key, owner?))) {
                gains.entry(owner.clone()).or_default().push((key, Some(Bytes::new())));
            }
            for (name, edits) in losses.into_iter().chain(gains) {
                if let Some(mut consumer) = self.consumer(stream, group, &name)? {
                    self.edit(&mut consumer.pending, edits)?;
                    self.save_consumer(group, &consumer)?;
                }
            }
        }
        Ok(())
    }

    /// Deletes a tree's pages.
    pub fn clear_tree(&mut self, mut tree: Tree) -> Result<()> {
        let len = tree.len;
        self.splice(&mut tree, 0..len, Vec::new())
    }
}
