//! The shard table of a config: a 32-bit entry for each shard, in copy-on-write pages.
//!
//! A clone copies one pointer for each page, a write copies one page, and comparing two versions skips the pages that
//! they still share. That is what makes a Move cheap on the largest map.

use std::sync::Arc;

use crate::Shard;

const PAGE_SHARDS: usize = 4096;

/// A group's index in its config's list of groups. Slots are private to this crate, and are reused.
pub(crate) type GroupIndex = usize;
/// The slot of "no group".
pub(crate) const NOBODY: GroupIndex = 0;

/// One shard's entry: its group's slot, and whether it is pinned there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ShardEntry(u32);

impl ShardEntry {
    const PIN: u32 = 1 << 31;

    pub fn new(slot: GroupIndex, pinned: bool) -> Self {
        Self(slot as u32 | if pinned { Self::PIN } else { 0 })
    }

    pub fn slot(self) -> GroupIndex {
        (self.0 & !Self::PIN) as GroupIndex
    }

    pub fn pinned(self) -> bool {
        self.0 & Self::PIN != 0
    }
}

#[derive(Clone)]
pub(crate) struct Seats {
    pages: Vec<Arc<[ShardEntry]>>,
    len: u32,
}

impl Seats {
    pub fn empty(len: u32) -> Self {
        let empty = ShardEntry::new(NOBODY, false);
        let full: Arc<[ShardEntry]> = vec![empty; PAGE_SHARDS.min(len as usize)].into();
        let mut pages = vec![full; len as usize / PAGE_SHARDS];
        let rest = len as usize % PAGE_SHARDS;
        pages.extend((rest > 0).then(|| vec![empty; rest].into()));
        Self { pages, len }
    }

    pub fn len(&self) -> u32 {
        self.len
    }

    pub fn get(&self, shard: Shard) -> Option<ShardEntry> {
        self.pages.get(shard as usize / PAGE_SHARDS)?.get(shard as usize % PAGE_SHARDS).copied()
    }

    /// Copies a shared page even if the seat is unchanged. The slot may now belong to another group, and a comparison
    /// would miss that move if it skipped the page.
    pub fn set(&mut self, shard: Shard, seat: ShardEntry) {
        Arc::make_mut(&mut self.pages[shard as usize / PAGE_SHARDS])[shard as usize % PAGE_SHARDS] = seat;
    }

    /// Each page, with the number of its first shard.
    pub fn pages(&self) -> impl DoubleEndedIterator<Item = (Shard, &[ShardEntry])> {
        self.pages.iter().enumerate().map(|(page, seats)| ((page * PAGE_SHARDS) as Shard, &seats[..]))
    }

    pub fn iter(&self) -> impl Iterator<Item = ShardEntry> {
        self.pages.iter().flat_map(|page| page.iter().copied())
    }

    /// The pages that two tables of one length do not share.
    pub fn unshared<'a>(
        &'a self,
        other: &'a Self,
    ) -> impl Iterator<Item = (Shard, &'a [ShardEntry], &'a [ShardEntry])> {
        let pairs = self.pages().zip(other.pages());
        pairs.filter(|((_, a), (_, b))| !std::ptr::eq(*a, *b)).map(|((first, a), (_, b))| (first, a, b))
    }
}
