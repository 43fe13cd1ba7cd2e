//! What one key of a [buffer](super::buffer) has been: its newest row, and the older ones that a view may still read.

use std::{hint::black_box, iter, mem};

use super::shared_row::SharedRow;

/// What an older row takes beside its own memory, with its place in the queue for freeing.
pub(super) const OLDER_OVERHEAD_BYTES: usize = 48;

pub(super) struct Versions {
    /// The number of the commit that wrote it.
    commit: u64,
    pub newest: SharedRow,
    older: Option<Box<Self>>,
}

impl Versions {
    pub fn new(commit: u64, row: SharedRow) -> Self {
        Self { commit, newest: row, older: None }
    }

    pub fn push(&mut self, commit: u64, row: SharedRow) {
        self.older = Some(Box::new(mem::replace(self, Self::new(commit, row))));
    }

    pub fn has_older(&self) -> bool {
        self.older.is_some()
    }

    /// Reads a little of each row, for the processor's cache.
    pub fn touch(&self) {
        black_box((self.newest.exists(), self.older.as_ref().map(|old| old.newest.exists())));
    }

    pub fn as_of(&self, commit: u64) -> Option<&SharedRow> {
        iter::successors(Some(self), |it| it.older.as_deref())
            .find(|it| it.commit <= commit)
            .map(|it| &it.newest)
    }

    /// Frees the older rows that are not the row as of any commit in `viewed`, which is sorted. Gives the memory that they took.
    pub fn free_unviewed(&mut self, viewed: &[u64]) -> usize {
        let (mut newer, mut freed) = (self, 0);
        while let Some(mut old) = newer.older.take() {
            let first_viewed = viewed.get(viewed.partition_point(|&commit| commit < old.commit));
            if first_viewed.is_some_and(|&commit| commit < newer.commit) {
                newer = newer.older.insert(old);
            } else {
                freed += OLDER_OVERHEAD_BYTES + old.newest.bytes();
                newer.older = old.older.take();
            }
        }
        freed
    }
}
