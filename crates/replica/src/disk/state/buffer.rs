//! The newest rows, in memory.
//!
//! A row that is written again replaces its old value as soon as no view can see that. So a hot key costs one hash
//! lookup, and reaches the disk once however often it changed.

use std::{
    collections::{BTreeSet, VecDeque},
    iter,
    ops::{Bound, Range},
    sync::{Arc, Weak},
};

use ahash::HashMap;
use bytes::Bytes;
use parking_lot::RwLock;
use shardwright_rows::{Changes, Direction, Ranges};
use smallvec::{SmallVec, smallvec};

/// What a key and a value take in memory, beside their bytes.
const KEY_OVERHEAD_BYTES: usize = 240;
const VALUE_OVERHEAD_BYTES: usize = 40;
/// What a dropped range may take while it is flushed.
const RANGE_BYTES: usize = 4096;

/// The number of a commit, and what it wrote. `None` deletes.
type Version = (u64, Option<Bytes>);

#[derive(Default)]
struct Memtable {
    /// Oldest first. A row that was overwritten has two: the snapshot that was published then still saw the old one.
    versions: HashMap<Bytes, SmallVec<[Version; 2]>>,
    ordered: BTreeSet<Bytes>,
}

pub(super) struct Buffer {
    latest: Arc<Layer>,
    /// The layers that were given out and may still be held, oldest first.
    layers: VecDeque<(u64, Weak<Layer>)>,
    bytes: usize,
}

/// A buffer as of one commit.
#[derive(Default)]
pub(super) struct Layer {
    table: Arc<RwLock<Memtable>>,
    commit: u64,
    /// Hides rows of this layer, and of all below it.
    pub dropped: Ranges,
}

fn size((_, value): &Version) -> usize {
    VALUE_OVERHEAD_BYTES + value.as_ref().map_or(0, Bytes::len)
}

/// How many of `versions` were written by `commit` or before.
fn written_by(versions: &[Version], commit: u64) -> usize {
    versions.partition_point(|(number, _)| *number <= commit)
}

impl Buffer {
    pub fn new() -> Self {
        let latest = Arc::<Layer>::default();
        Self { layers: [(0, Arc::downgrade(&latest))].into(), latest, bytes: 0 }
    }

    pub fn latest(&self) -> Arc<Layer> {
        self.latest.clone()
    }

    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn write(&mut self, changes: &Changes) {
        while self.layers.pop_front_if(|(_, layer)| layer.strong_count() == 0).is_some() {}
        let oldest = self.layers.front().map_or(0, |(commit, _)| *commit);
        let commit = self.latest.commit + 1;
        let mut table = self.latest.table.write();
        for (key, value) in &changes.rows {
            // Copied, because a slice would keep the whole message that it came in alive.
            let version = (commit, value.as_deref().map(Bytes::copy_from_slice));
            self.bytes += size(&version);
            if let Some(versions) = table.versions.get_mut(key) {
                let hidden = versions.drain(..written_by(versions, oldest).saturating_sub(1));
                self.bytes -= hidden.map(|version| size(&version)).sum::<usize>();
                versions.push(version);
            } else {
                let key = Bytes::copy_from_slice(key);
                self.bytes += KEY_OVERHEAD_BYTES + key.len();
                table.ordered.insert(key.clone());
                table.versions.insert(key, smallvec![version]);
            }
        }
        drop(table);
        let mut dropped = self.latest.dropped.clone();
        dropped.extend(changes.dropped.iter().inspect(|_| self.bytes += RANGE_BYTES));
        self.latest = Arc::new(Layer { table: self.latest.table.clone(), commit, dropped });
        self.layers.push_back((commit, Arc::downgrade(&self.latest)));
    }
}

impl Layer {
    /// What this layer makes of `key`, or `None` if that is up to the layers below.
    pub fn get(&self, key: &[u8]) -> Option<Option<Bytes>> {
        if self.dropped.contains(key) { Some(None) } else { self.change_of(&self.table.read(), key) }
    }

    fn change_of(&self, table: &Memtable, key: &[u8]) -> Option<Option<Bytes>> {
        let versions = table.versions.get(key)?;
        Some(versions[..written_by(versions, self.commit)].last()?.1.clone())
    }

    /// The rows that it writes or deletes in `range`, which must not be empty. No lock is held between two of them.
    pub fn changes(
        self: Arc<Self>,
        direction: Direction,
        range: Range<Bytes>,
    ) -> impl Iterator<Item = (Bytes, Option<Bytes>)> {
        let mut rest = (Bound::Included(range.start), Bound::Excluded(range.end));
        iter::from_fn(move || {
            let table = self.table.read();
            let mut keys = table.ordered.range::<Bytes, _>((rest.0.as_ref(), rest.1.as_ref()));
            let change = |key: &Bytes| Some((key.clone(), self.change_of(&table, key)?));
            let (found, bound) = match direction {
                Direction::Forward => (keys.find_map(change)?, &mut rest.0),
                Direction::Backward => (keys.rev().find_map(change)?, &mut rest.1),
            };
            *bound = Bound::Excluded(found.0.clone());
            Some(found)
        })
    }
}
