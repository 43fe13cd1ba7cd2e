//! One column of a config's shard table: a group for each shard, in 32 bits, and how many shards each group has.

use std::{ops::Deref, sync::Arc};

use crate::{keys::Shard, pages::Pages};

/// A group's index in its config's list of groups. Slots are private to this crate, and are reused.
pub(crate) type GroupIndex = usize;
/// The slot of "no group".
pub(crate) const NOBODY: GroupIndex = 0;

/// One shard's entry: its group's slot, and whether it is pinned there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ShardEntry(u32);

impl ShardEntry {
    const PIN: u32 = 1 << 31;
    /// A shard with no group.
    pub const EMPTY: Self = Self(0);
    /// A number that a named map is not using.
    pub const UNUSED: Self = Self(1 << 30);

    pub fn new(slot: GroupIndex, pinned: bool) -> Self {
        Self(slot as u32 | if pinned { Self::PIN } else { 0 })
    }

    pub fn slot(self) -> GroupIndex {
        (self.0 & !(Self::PIN | Self::UNUSED.0)) as GroupIndex
    }

    pub fn pinned(self) -> bool {
        self.0 & Self::PIN != 0
    }
}

#[derive(Clone)]
pub(crate) struct Seats {
    entries: Pages<ShardEntry>,
    /// Indexed by slot.
    counts: Arc<Vec<u32>>,
}

impl Seats {
    pub fn empty(len: u32) -> Self {
        Self { entries: Pages::filled(len, ShardEntry::EMPTY), counts: Arc::new(vec![len]) }
    }

    pub fn get(&self, shard: Shard) -> Option<ShardEntry> {
        self.entries.get(shard).copied()
    }

    /// Copies a shared page even if the seat is unchanged. The slot may now belong to another group, and a comparison
    /// would miss that move if it skipped the page.
    pub fn set(&mut self, shard: Shard, seat: ShardEntry) {
        let old = self.entries.replace(shard, seat);
        let counts = Arc::make_mut(&mut self.counts);
        counts.resize(counts.len().max(seat.slot() + 1), 0);
        counts[old.slot()] -= 1;
        counts[seat.slot()] += 1;
    }

    /// Adds a seat with no group.
    pub fn grow(&mut self, seat: ShardEntry) {
        self.entries.push(seat);
        Arc::make_mut(&mut self.counts)[NOBODY] += 1;
    }

    /// Each seat, `times` times in a row.
    pub fn repeated(&self, times: u32) -> Self {
        let mut entries = Pages::filled(0, ShardEntry::EMPTY);
        self.iter()
            .flat_map(|&seat| std::iter::repeat_n(seat, times as usize))
            .for_each(|it| entries.push(it));
        Self { entries, counts: Arc::new(self.counts.iter().map(|count| count * times).collect()) }
    }

    pub fn count(&self, slot: GroupIndex) -> u32 {
        self.counts.get(slot).copied().unwrap_or(0)
    }
}

impl Deref for Seats {
    type Target = Pages<ShardEntry>;

    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}
