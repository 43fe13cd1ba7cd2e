//! Keeps other writes off the keys of slow jobs.
//!
//! A slow job runs on a snapshot while the executor goes on. It *claims* the keys that it names, and a write to one of
//! those waits until it is done. A script can use other keys too, so its result counts only if none of the keys that it
//! looked up was written meanwhile. Otherwise it runs again, and claims those as well.

use std::collections::BTreeMap;

use ahash::HashSet;
use shardwright_redis::data::layout;
use shardwright_replica::Changes;
use xxhash_rust::xxh3::xxh3_64;

/// Keys by their hashes. Two that share one only wait for each other.
#[derive(Default, Clone)]
pub(super) struct Keys {
    hashes: HashSet<u64>,
    pub is_all: bool,
}

impl Keys {
    pub fn written_by(changes: &Changes) -> Self {
        let mut keys = Self::default();
        keys.add_written(changes);
        keys
    }

    fn add_written(&mut self, changes: &Changes) {
        changes.rows.keys().for_each(|row| self.add_row(row));
    }

    pub fn add(&mut self, stored_key: &[u8]) {
        self.hashes.insert(xxh3_64(stored_key));
    }

    /// Any change to a key rewrites its record, so no other row counts.
    pub fn add_row(&mut self, row: &[u8]) {
        layout::key_of(row).into_iter().for_each(|key| self.add(key));
    }

    pub fn extend(&mut self, other: &Self) {
        self.hashes.extend(&other.hashes);
        self.is_all |= other.is_all;
    }

    fn is_empty(&self) -> bool {
        self.hashes.is_empty() && !self.is_all
    }

    pub fn meets(&self, other: &Self) -> bool {
        (self.is_all && !other.is_empty())
            || (other.is_all && !self.is_empty())
            || !self.hashes.is_disjoint(&other.hashes)
    }
}

#[derive(Default)]
pub(super) struct Claims {
    /// For each slow job that may write: what it has claimed, and what others have written since it began.
    running: BTreeMap<u64, (Keys, Keys)>,
    /// Of the work that waits. Later work does not pass it, so everyone gets a turn.
    pub waiting: Keys,
}

impl Claims {
    fn all(&self) -> impl Iterator<Item = &Keys> {
        self.running.values().map(|(claimed, _)| claimed).chain([&self.waiting])
    }

    pub fn is_empty(&self) -> bool {
        self.all().all(Keys::is_empty)
    }

    /// Whether a slow job has claimed every key. The executor's clock then pauses too.
    pub fn has_all(&self) -> bool {
        self.all().any(|claimed| claimed.is_all)
    }

    pub fn meet(&self, keys: &Keys) -> bool {
        self.all().any(|claimed| claimed.meets(keys))
    }

    pub fn begin(&mut self, job: u64, claimed: Keys) {
        self.running.insert(job, (claimed, Keys::default()));
    }

    pub fn note(&mut self, changes: &Changes) {
        self.running.values_mut().for_each(|(_, written)| written.add_written(changes));
    }

    /// Gives what others wrote while it ran.
    pub fn end(&mut self, job: u64) -> Keys {
        self.running.remove(&job).unwrap_or_default().1
    }
}
