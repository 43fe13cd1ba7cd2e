//! The newest rows, in memory, on top of older ones.
//!
//! A row that is written again replaces its old value as soon as no view can see that. So a hot key costs one hash
//! lookup, and reaches the disk once however often it changed.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    io, iter,
    ops::Bound,
    sync::{Arc, Weak},
};

use bytes::Bytes;
use parking_lot::RwLock;

use crate::rows::{Rows, Scan, View, overlay};

/// What a key and a value take in memory, beside their bytes.
const KEY_OVERHEAD_BYTES: usize = 200;
const VALUE_OVERHEAD_BYTES: usize = 80;

/// The number of a commit, and what it wrote. `None` deletes.
type Version = (u64, Option<Bytes>);

#[derive(Default)]
struct Memtable {
    /// Oldest first.
    versions: HashMap<Bytes, Vec<Version>>,
    ordered: BTreeSet<Bytes>,
}

pub(super) struct Buffer {
    latest: Arc<Layer>,
    /// The views that were given out and may still be held, oldest first.
    views: VecDeque<(u64, Weak<Layer>)>,
    bytes: usize,
}

/// A buffer as of one commit.
pub(super) struct Layer {
    table: Arc<RwLock<Memtable>>,
    commit: u64,
    below: View,
}

fn size((_, value): &Version) -> usize {
    VALUE_OVERHEAD_BYTES + value.as_ref().map_or(0, Bytes::len)
}

/// How many of `versions` were written by `commit` or before.
fn written_by(versions: &[Version], commit: u64) -> usize {
    versions.partition_point(|(number, _)| *number <= commit)
}

impl Buffer {
    pub fn over(below: View) -> Self {
        let latest = Arc::new(Layer { table: Arc::default(), commit: 0, below });
        Self { views: [(0, Arc::downgrade(&latest))].into(), latest, bytes: 0 }
    }

    pub fn latest(&self) -> Arc<Layer> {
        self.latest.clone()
    }

    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn write<'a>(&mut self, changes: impl Iterator<Item = (&'a Bytes, Option<&'a Bytes>)>) {
        while self.views.pop_front_if(|(_, view)| view.strong_count() == 0).is_some() {}
        let oldest = self.views.front().map_or(0, |(commit, _)| *commit);
        let commit = self.latest.commit + 1;
        let mut table = self.latest.table.write();
        for (key, value) in changes {
            // Copied, because a slice would keep the whole message that it came in alive.
            let version = (commit, value.map(|value| Bytes::copy_from_slice(value)));
            self.bytes += size(&version);
            if let Some(versions) = table.versions.get_mut(key) {
                let hidden = versions.drain(..written_by(versions, oldest).saturating_sub(1));
                self.bytes -= hidden.map(|version| size(&version)).sum::<usize>();
                versions.push(version);
            } else {
                let key = Bytes::copy_from_slice(key);
                self.bytes += KEY_OVERHEAD_BYTES + key.len();
                table.ordered.insert(key.clone());
                table.versions.insert(key, vec![version]);
            }
        }
        drop(table);
        self.publish(commit, self.latest.below.clone());
    }

    /// Swaps what is below for a view that has the same rows.
    pub fn rebase(&mut self, below: View) {
        self.publish(self.latest.commit, below);
    }

    fn publish(&mut self, commit: u64, below: View) {
        self.latest = Arc::new(Layer { table: self.latest.table.clone(), commit, below });
        self.views.push_back((commit, Arc::downgrade(&self.latest)));
    }
}

impl Layer {
    fn change_of(&self, table: &Memtable, key: &[u8]) -> Option<Option<Bytes>> {
        let versions = table.versions.get(key)?;
        Some(versions[..written_by(versions, self.commit)].last()?.1.clone())
    }

    /// What it changes of the rows below, in key order. No lock is held between two of them.
    pub fn changes(
        &self,
        start: &[u8],
        end: &[u8],
    ) -> impl Iterator<Item = (Bytes, Option<Bytes>)> + use<'_> {
        let mut from = Bound::Included(Bytes::copy_from_slice(start));
        let end = end.to_vec();
        iter::from_fn(move || {
            let table = self.table.read();
            let keys = table.ordered.range::<Bytes, _>((from.as_ref(), Bound::Unbounded));
            let (key, value) = keys
                .take_while(|key| **key < end)
                .find_map(|key| Some((key.clone(), self.change_of(&table, key)?)))?;
            from = Bound::Excluded(key.clone());
            Some((key, value))
        })
    }
}

impl Rows for Layer {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        let change = self.change_of(&self.table.read(), key);
        change.map_or_else(|| self.below.get(key), Ok)
    }

    fn scan(&self, start: &[u8], end: &[u8]) -> Scan<'_> {
        overlay(self.below.scan(start, end), self.changes(start, end))
    }
}
