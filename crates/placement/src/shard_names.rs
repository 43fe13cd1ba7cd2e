//! The names of a named map's shards, and the numbers that they go by.

use std::ops::Bound;

use imbl::{OrdMap, OrdSet};

use crate::{keys::Shard, name::Name, pages::Pages};

#[derive(Clone)]
pub(crate) struct ShardNames {
    pub by_number: Pages<Option<Name>>,
    numbers: OrdMap<Name, Shard>,
    unused: OrdSet<Shard>,
}

impl ShardNames {
    /// No names, and `len` numbers that are not in use.
    pub fn unused(len: u32) -> Self {
        Self { by_number: Pages::filled(len, None), numbers: OrdMap::new(), unused: (0..len).collect() }
    }

    pub fn len(&self) -> u32 {
        self.numbers.len() as u32
    }

    pub fn number(&self, name: &str) -> Option<Shard> {
        self.numbers.get(name).copied()
    }

    pub fn starting_with<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = Shard> + 'a {
        let from = self.numbers.range::<_, str>((Bound::Included(prefix), Bound::Unbounded));
        from.take_while(move |(name, _)| name.starts_with(prefix)).map(|(_, &shard)| shard)
    }

    /// The numbers that are not in use, ascending and without end.
    pub fn unused_numbers(&self) -> impl Iterator<Item = Shard> {
        self.unused.iter().copied().chain(self.by_number.len()..)
    }

    pub fn grow(&mut self) {
        self.unused.insert(self.by_number.len());
        self.by_number.push(None);
    }

    pub fn set(&mut self, shard: Shard, name: Option<Name>) {
        if let Some(old) = self.by_number.replace(shard, name.clone()) {
            self.numbers.remove(&old);
        }
        match name {
            Some(name) => {
                self.numbers.insert(name, shard);
                self.unused.remove(&shard);
            }
            None => drop(self.unused.insert(shard)),
        }
    }
}
