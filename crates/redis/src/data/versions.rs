//! Tells whether a key has changed, even one that does not exist.
//!
//! A deleted key leaves no row of its own. Keys share buckets instead, and a bucket remembers its last few deletions.

use std::io;

use prost::Message;
use shardwright_rows::{Level, Rows, decode};
use xxhash_rust::xxh3::xxh3_64;

use super::{entry::Entry, keyspace::Keyspace, layout};
use crate::pb::Deletions;

pub(super) const RECENT_DELETIONS: usize = 16;

/// The bits of its hash that do not choose its bucket.
fn mark(entry: &Entry) -> u32 {
    (xxh3_64(&entry.key) >> 32) as u32
}

impl Keyspace<'_> {
    fn bucket(&self, entry: &Entry) -> io::Result<(Vec<u8>, Deletions)> {
        let row = layout::deletions(self.area, &entry.key, self.database.is_some());
        let deletions = decode(self.txn.get(&row)?.unwrap_or_default())?;
        Ok((row, deletions))
    }

    /// A number that rises whenever the key is written, deleted or expires. While the key does not exist, it also
    /// rises when another key of its bucket is deleted. From feature level 3, a stream's rises only with its entries.
    pub fn version(&self, entry: &Entry) -> io::Result<u64> {
        match entry.record() {
            Some(record) => Ok(record.version),
            None => Ok(self
                .bucket(entry)?
                .1
                .version
                .max(entry.stored.as_ref().map_or(0, |expired| expired.version + 1))),
        }
    }

    pub(super) fn note_deletion(&mut self, entry: &Entry) -> io::Result<()> {
        let (row, mut deletions) = self.bucket(entry)?;
        deletions.version =
            deletions.version.max(entry.stored.as_ref().map_or(0, |deleted| deleted.version + 1));
        if self.txn.level() >= Level::TWO {
            deletions.count += 1;
            deletions.recent.push(mark(entry));
            deletions.recent.drain(..deletions.recent.len().saturating_sub(RECENT_DELETIONS));
        } else {
            deletions = Deletions { version: deletions.version, ..Default::default() };
        }
        self.txn.put(row, deletions.encode_to_vec());
        Ok(())
    }

    /// For a key that does not exist: what to give [`Self::has_stayed_missing`] later.
    pub fn deletion_count(&self, entry: &Entry) -> io::Result<Option<u64>> {
        (!entry.exists() && self.txn.level() >= Level::TWO)
            .then(|| Ok(self.bucket(entry)?.1.count))
            .transpose()
    }

    /// Whether the key is known not to have existed since its bucket had `count` deletions.
    pub fn has_stayed_missing(&self, entry: &Entry, count: u64) -> io::Result<bool> {
        let Deletions { count: now, recent, .. } = self.bucket(entry)?.1;
        let first = now.checked_sub(count).and_then(|since| recent.len().checked_sub(since as usize));
        Ok(entry.stored.is_none() && first.is_some_and(|first| !recent[first..].contains(&mark(entry))))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use shardwright_rows::{MemoryRows, Txn};

    use super::*;

    #[test]
    fn a_missing_key_is_changed_by_its_own_deletion_and_not_by_those_of_others() {
        let mut txn = Txn::at_level(Arc::new(MemoryRows::default()), Level::TWO);
        let mut space = Keyspace::new(&mut txn, 1, 0);
        let come_and_go = |space: &mut Keyspace<'_>, key: String| {
            let mut entry = space.entry(&key.into()).unwrap();
            space.set_text(&mut entry, "v".into(), 0).unwrap();
            space.remove(&mut entry).unwrap();
        };
        come_and_go(&mut space, "watched".to_owned());
        let watched = space.entry(&"watched".into()).unwrap();
        let (version, count) =
            (space.version(&watched).unwrap(), space.deletion_count(&watched).unwrap().unwrap());
        (0..5000).for_each(|number| come_and_go(&mut space, format!("other{number}")));
        assert!(
            space.version(&watched).unwrap() > version && space.has_stayed_missing(&watched, count).unwrap()
        );
        come_and_go(&mut space, "watched".to_owned());
        assert!(!space.has_stayed_missing(&watched, count).unwrap());
        (0..50_000).for_each(|number| come_and_go(&mut space, format!("other{number}")));
        assert!(!space.has_stayed_missing(&watched, count).unwrap(), "what is forgotten counts as a change");
    }
}
