//! What lists, sets and sorted sets have in common, and the order that a set keeps its members in.

use bytes::Bytes;

use super::{
    entry::Entry,
    failure::{Result, wrong_type},
    keyspace::Keyspace,
    layout::{self, RowKind},
};
use crate::pb::{Item, Tree, record::Value};

/// A key that does not exist has an empty one of each.
impl Entry {
    pub fn list(&self) -> Result<Tree> {
        self.tree(|value| if let Value::List(tree) = value { Some(*tree) } else { None })
    }

    pub fn set(&self) -> Result<Tree> {
        self.tree(|value| if let Value::Set(tree) = value { Some(*tree) } else { None })
    }

    pub fn sorted_set(&self) -> Result<Tree> {
        self.tree(|value| if let Value::SortedSet(tree) = value { Some(*tree) } else { None })
    }

    fn tree(&self, of: fn(&Value) -> Option<Tree>) -> Result<Tree> {
        self.value().map_or(Some(Tree::default()), of).map_or_else(wrong_type, Ok)
    }
}

impl Item {
    /// A set's key is a member's position and then the member, so that a cursor can point into it. The value is the
    /// number that it was added under.
    pub fn set_key(member: &[u8]) -> Vec<u8> {
        [&layout::field_position(member).to_be_bytes(), member].concat()
    }

    pub fn of_set(member: &[u8], number: u64) -> Self {
        Self::new(Self::set_key(member), number.to_be_bytes().to_vec())
    }

    /// Of an item of a set or a sorted set.
    pub fn member(&self) -> Bytes {
        self.key.slice(8..)
    }

    /// The number that its key starts with.
    pub fn position(&self) -> u64 {
        self.key.first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
    }
}

impl Keyspace<'_> {
    /// Stores a collection that was the key's and may have changed. It goes with its last element.
    pub fn save(&mut self, entry: &mut Entry, kind: fn(Tree) -> Value, tree: Tree) -> Result<()> {
        match tree.len {
            // Its rows are gone already.
            0 => self.take(entry, entry.exists())?,
            _ if entry.value() == Some(&kind(tree)) => {}
            _ => self.store(entry, kind(tree), entry.expires_at())?,
        }
        Ok(())
    }

    /// Replaces whatever the key holds with a new collection, and gives its size.
    pub fn overwrite(&mut self, key: &Bytes, kind: fn(Tree) -> Value, tree: Tree) -> Result<u64> {
        let mut entry = self.entry(key)?;
        match tree.len {
            0 => drop(self.remove(&mut entry)?),
            _ => self.store(&mut entry, kind(tree), 0)?,
        }
        Ok(tree.len)
    }

    /// The same value, with rows of its own.
    pub fn duplicate(&mut self, mut value: Value) -> Result<Value> {
        let Some(old) = value.object() else { return Ok(value) };
        let new = self.new_object()?;
        let [start, end] = [old, old + 1].map(|id| layout::row(self.area, RowKind::Objects, id, &[]));
        let rows = self.object_rows(&start, &end).collect::<std::io::Result<Vec<_>>>()?;
        for (key, row) in rows {
            self.put_object_row(layout::row(self.area, RowKind::Objects, new, &layout::parts(&key).1), row);
        }
        match &mut value {
            Value::Text(_) => {}
            Value::LongText(object) | Value::Hash(object) => object.id = new,
            Value::List(tree) | Value::Set(tree) | Value::SortedSet(tree) => tree.object = new,
            Value::Stream(stream) => stream.entries.get_or_insert_default().object = new,
        }
        Ok(value)
    }
}
