//! A list with an entry for each shard, in copy-on-write pages.
//!
//! A clone copies one pointer for each page, a write copies one page, and comparing two versions skips the pages that
//! they still share. That is what makes a Move cheap on the largest map.

use std::sync::Arc;

use crate::keys::Shard;

const PAGE_SHARDS: usize = 4096;

#[derive(Clone)]
pub(crate) struct Pages<T> {
    pages: Vec<Arc<Vec<T>>>,
    len: u32,
}

impl<T: Clone> Pages<T> {
    pub fn filled(len: u32, entry: T) -> Self {
        let full = Arc::new(vec![entry.clone(); PAGE_SHARDS.min(len as usize)]);
        let mut pages = vec![full; len as usize / PAGE_SHARDS];
        let rest = len as usize % PAGE_SHARDS;
        pages.extend((rest > 0).then(|| Arc::new(vec![entry; rest])));
        Self { pages, len }
    }

    pub fn len(&self) -> u32 {
        self.len
    }

    pub fn get(&self, shard: Shard) -> Option<&T> {
        self.pages.get(shard as usize / PAGE_SHARDS)?.get(shard as usize % PAGE_SHARDS)
    }

    /// Gives the old entry. It copies a shared page even if the entry is equal.
    pub fn replace(&mut self, shard: Shard, entry: T) -> T {
        let page = Arc::make_mut(&mut self.pages[shard as usize / PAGE_SHARDS]);
        std::mem::replace(&mut page[shard as usize % PAGE_SHARDS], entry)
    }

    pub fn push(&mut self, entry: T) {
        match self.pages.last_mut().filter(|page| page.len() < PAGE_SHARDS) {
            Some(page) => Arc::make_mut(page).push(entry),
            None => self.pages.push(Arc::new(vec![entry])),
        }
        self.len += 1;
    }

    /// Each page, with the number of its first shard.
    pub fn pages(&self) -> impl DoubleEndedIterator<Item = (Shard, &[T])> {
        self.pages.iter().enumerate().map(|(page, entries)| ((page * PAGE_SHARDS) as Shard, &entries[..]))
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.pages.iter().flat_map(|page| page.iter())
    }

    /// Calls `visit` with both entries of each shard on a page that the two lists do not share, in ascending order.
    /// `missing` stands for the entries past the end of the shorter list.
    pub fn compare(&self, other: &Self, missing: &T, mut visit: impl FnMut(Shard, &T, &T)) {
        for index in 0..self.pages.len().max(other.pages.len()) {
            let [ours, theirs] = [self, other].map(|it| it.pages.get(index).map_or(&[][..], |page| page));
            if std::ptr::eq(ours, theirs) {
                continue;
            }
            let first = (index * PAGE_SHARDS) as Shard;
            (first..).zip(ours.iter().zip(theirs)).for_each(|(shard, (a, b))| visit(shard, a, b));
            for offset in ours.len().min(theirs.len())..ours.len().max(theirs.len()) {
                let [a, b] = [ours, theirs].map(|page| page.get(offset).unwrap_or(missing));
                visit(first + offset as Shard, a, b);
            }
        }
    }
}
