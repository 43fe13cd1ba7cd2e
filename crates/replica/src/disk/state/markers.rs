//! The ranges that have been dropped, while the tables may still have rows in them.
//!
//! lsm-tree cannot delete a range of keys. So a dropped range is recorded in a *marker* row, under a prefix that no
//! machine may use and no view shows. Views skip the range, and merges discard its rows. That is safe because a dropped range
//! is never written again. Once its last row is gone, the marker is *retired*.

use std::{collections::BTreeMap, io, mem, ops::Range};

use bytes::Bytes;
use prost::Message;
use shardwright_rows::{Ranges, decode};

use crate::pb;

pub(super) const PREFIX: &[u8] = &[u8::MAX];
/// The keys that a machine may use.
pub(super) const ALL_KEYS: Range<Bytes> = Bytes::from_static(&[0])..Bytes::from_static(PREFIX);

#[derive(Default)]
pub(super) struct Markers {
    /// Each marker's key, and the range that it names.
    live: BTreeMap<Bytes, Range<Bytes>>,
    dropped: Ranges,
    /// Their rows are still to be deleted. After a crash they are live again, which does no harm.
    retired: Vec<Bytes>,
}

impl Markers {
    pub fn dropped(&self) -> Ranges {
        self.dropped.clone()
    }

    pub fn live(&self) -> BTreeMap<Bytes, Range<Bytes>> {
        self.live.clone()
    }

    pub fn count(&self) -> usize {
        self.live.len()
    }

    /// For a marker that is in the tables.
    pub fn add(&mut self, marker: &[u8]) -> io::Result<()> {
        let marker = Bytes::copy_from_slice(marker);
        let pb::Row { key: start, value: end } = decode(marker.slice(PREFIX.len()..))?;
        self.dropped.insert(start.clone()..end.clone());
        self.live.insert(marker, start..end);
        Ok(())
    }

    pub fn retire(&mut self, markers: Vec<Bytes>) {
        markers.iter().for_each(|marker| drop(self.live.remove(marker)));
        self.retired.extend(markers);
        self.dropped = Ranges::default();
        self.dropped.extend(self.live.values().cloned());
    }

    /// The rows that end the next run: they delete the retired markers, and add those of the ranges that it drops.
    pub fn take_changes(&mut self, dropped: &[Range<Bytes>]) -> BTreeMap<Bytes, Option<Bytes>> {
        let added = dropped.iter().map(|Range { start, end }| {
            let range = pb::Row { key: start.clone(), value: end.clone() };
            ([PREFIX, &range.encode_to_vec()].concat().into(), Some(Bytes::new()))
        });
        mem::take(&mut self.retired).into_iter().map(|marker| (marker, None)).chain(added).collect()
    }
}
