//! A sequence of items that is found by rank or, if it is [kept in order](super::ordered), by key. It is a B+tree whose pages are rows.
//!
//! An inner page counts the items under each of its children, so any rank is a few rows away. No operation scans rows, so
//! none steps over the deleted ones that a queue leaves behind. A page goes with its last item, and pages are never merged.
//! How pages split decides which rows exist, so it must not change for a log of feature level 2.

use std::ops::Range;

use bytes::Bytes;
use shardwright_rows::Level;

use super::{
    failure::Result,
    keyspace::Keyspace,
    layout,
    page::{self, Slot, slots},
};
use crate::{
    limits::ARGUMENT_OVERHEAD_BYTES,
    pb::{Item, Tree},
};

const MAX_PAGE_ITEMS: usize = 24;
const MAX_PAGE_BYTES: usize = 2 << 10;
/// An inner page is not split for its bytes into pages of fewer children, so long keys do not make the tree deep.
const MIN_CHILDREN: usize = 3;

impl Item {
    pub fn new(key: impl Into<Bytes>, value: impl Into<Bytes>) -> Self {
        Self { key: key.into(), value: value.into(), page: 0, len: 0 }
    }

    pub(super) fn bytes(&self) -> usize {
        self.key.len() + self.value.len()
    }
}

impl Tree {
    /// Whether it is one page, of a usual size.
    pub(super) fn is_small(&self) -> bool {
        self.height == 0 && self.bytes <= MAX_PAGE_BYTES as u64
    }
}

/// A change to a tree, or the part of it that is under one page.
struct Splice {
    ranks: Range<u64>,
    new: Vec<Item>,
    cut: Cut,
}

/// Where a page that has become too large is split.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cut {
    Middle,
    /// A queue or a log grows at one end. Its pages then stay full, and the one that it goes on writing starts small.
    AfterFirst,
    BeforeLast,
}

impl Splice {
    /// How many items there are afterwards, if there were `len`.
    fn len_after(&self, len: u64) -> u64 {
        len + self.new.len() as u64 - (self.ranks.end - self.ranks.start)
    }
}

impl Keyspace<'_> {
    pub(super) fn page(&self, tree: &Tree, page: u64) -> Result<Bytes> {
        if page == 0 {
            return Ok(Bytes::new());
        }
        let row = self.object_row(&layout::page(self.area, tree, page))?;
        Ok(row.ok_or_else(|| std::io::Error::other("a page of a collection is missing"))?)
    }

    /// Calls `visit` with each item in `ranks`, until that returns false.
    pub fn walk(
        &self,
        tree: &Tree,
        ranks: Range<u64>,
        backward: bool,
        mut visit: impl FnMut(Item) -> bool,
    ) -> Result<()> {
        self.walk_slots(tree, ranks, backward, |_, slot, page| visit(slot.to_item(page)))
    }

    /// The first `count` of `ranks` whose items have `value`.
    pub fn ranks_with_value(
        &self,
        tree: &Tree,
        ranks: Range<u64>,
        backward: bool,
        value: &[u8],
        count: u64,
    ) -> Result<Vec<u64>> {
        let mut found = Vec::new();
        self.walk_slots(tree, ranks, backward, |rank, slot, _| {
            found.extend((slot.value() == value).then_some(rank));
            (found.len() as u64) < count
        })?;
        Ok(found)
    }

    /// `visit` gets an item's rank, its slot and the page that the slot is in.
    fn walk_slots(
        &self,
        tree: &Tree,
        ranks: Range<u64>,
        backward: bool,
        mut visit: impl FnMut(u64, Slot, &Bytes) -> bool,
    ) -> Result<()> {
        let mut stack = vec![(tree.root, 0, tree.height)];
        while let Some((number, first, height)) = stack.pop().filter(|_| !ranks.is_empty()) {
            let page = self.page(tree, number)?;
            let ranked = slots(&page)
                .scan(first, |next, slot| Some((std::mem::replace(next, *next + slot.len(height)), slot)))
                .take_while(|(start, _)| *start < ranks.end);
            let mut within = Vec::with_capacity(MAX_PAGE_ITEMS);
            within.extend(ranked.skip_while(|(start, slot)| start + slot.len(height) <= ranks.start));
            if backward {
                within.reverse();
            }
            if height > 0 {
                stack.extend(
                    within.into_iter().rev().map(|(start, child)| (child.child().0, start, height - 1)),
                );
            } else if !within.into_iter().all(|(rank, slot)| visit(rank, slot, &page)) {
                break;
            }
        }
        Ok(())
    }

    /// The items in `ranks`. They count toward the limit on a reply.
    pub fn items(&mut self, tree: &Tree, ranks: Range<u64>, backward: bool) -> Result<Vec<Item>> {
        let (mut items, mut bytes) = (Vec::new(), 0);
        self.walk(tree, ranks, backward, |item| {
            bytes += item.bytes() + ARGUMENT_OVERHEAD_BYTES;
            items.push(item);
            bytes <= self.reply_room
        })?;
        self.count_reply_bytes(bytes as u64)?;
        Ok(items)
    }

    pub fn item(&self, tree: &Tree, rank: u64) -> Result<Option<Item>> {
        let mut found = None;
        self.walk(tree, rank..rank.saturating_add(1), false, |item| found.replace(item).is_some())?;
        Ok(found)
    }

    /// Replaces the items in `ranks`, which must lie within the tree, with `new`.
    pub fn splice(&mut self, tree: &mut Tree, ranks: Range<u64>, new: Vec<Item>) -> Result<()> {
        if ranks.is_empty() && new.is_empty() {
            return Ok(());
        }
        let cut = match ranks {
            _ if new.len() != 1 || self.level() < Level::THREE => Cut::Middle,
            Range { end: 0, .. } => Cut::AfterFirst,
            Range { start, .. } if start == tree.len => Cut::BeforeLast,
            _ => Cut::Middle,
        };
        if tree.object == 0 {
            tree.object = self.new_object()?;
        }
        tree.inserted += new.len() as u64;
        tree.bytes += new.iter().map(Item::bytes).sum::<usize>() as u64;
        let splice = Splice { ranks, new, cut };
        tree.len = splice.len_after(tree.len);
        let page = self.spliced(tree, tree.root, tree.height, splice)?;
        self.write_root(tree, page, cut)
    }

    /// Makes the tree as high as its root's new content needs.
    pub(super) fn write_root(&mut self, tree: &mut Tree, mut page: Bytes, cut: Cut) -> Result<()> {
        let (mut root, mut height, len) = (tree.root, tree.height, tree.len);
        while height > 0
            && let Some(only) = only_child(&page)
        {
            self.delete_object_row(layout::page(self.area, tree, std::mem::replace(&mut root, only)));
            (page, height) = (self.page(tree, root)?, height - 1);
        }
        let mut tops = Vec::new();
        self.write_pages(tree, root, height, (page, len), cut, &mut tops);
        while slots(&tops).nth(1).is_some() {
            height += 1;
            self.write_pages(tree, 0, height, (std::mem::take(&mut tops).into(), len), cut, &mut tops);
        }
        (tree.root, tree.height) = only_child(&tops).map_or((0, 0), |top| (top, height));
        Ok(())
    }

    /// What a page has after the splice. The pages under it are written, and it is not.
    fn spliced(&mut self, tree: &mut Tree, number: u64, height: u32, splice: Splice) -> Result<Bytes> {
        let Splice { ranks, new, cut } = splice;
        let old = self.page(tree, number)?;
        let added = if height == 0 { new.iter().map(|item| item.bytes() + 12).sum() } else { 64 };
        let mut page = Vec::with_capacity(old.len() + added);
        // The first slot that reaches past the start takes the new items. In an inner page, so does the last.
        let (mut end, mut rest) = (0, &old[..]);
        for slot in slots(&old) {
            let next = end + slot.len(height);
            if ranks.start < next || (height > 0 && slot.encoded.len() == rest.len()) {
                break;
            }
            (end, rest) = (next, &rest[slot.encoded.len()..]);
        }
        page.extend_from_slice(&old[..old.len() - rest.len()]);
        let mut new = Some(new);
        for slot in slots(rest) {
            let start = end;
            if new.is_none() && ranks.end <= start {
                break;
            }
            (end, rest) = (start + slot.len(height), &rest[slot.encoded.len()..]);
            let own = new.take().unwrap_or_default();
            if height > 0 {
                let within = ranks.start.max(start) - start..ranks.end.min(end) - start;
                let (part, (number, len)) = (Splice { ranks: within, new: own, cut }, slot.child());
                let len = part.len_after(len);
                let child = self.spliced(tree, number, height - 1, part)?;
                self.write_pages(tree, number, height - 1, (child, len), cut, &mut page);
            } else {
                own.iter().for_each(|item| page::append(&mut page, item));
                match ranks.contains(&start) {
                    true => tree.bytes -= slot.bytes() as u64,
                    false => page.extend_from_slice(slot.encoded),
                }
            }
        }
        new.iter().flatten().for_each(|item| page::append(&mut page, item));
        page.extend_from_slice(rest);
        Ok(page.into())
    }

    /// Writes `page` under `number`, and under new numbers if it is too much for one. Number 0 is a new one. Adds an item
    /// for each page to `parent`. `len` is how many items of leaves the page stands for.
    pub(super) fn write_pages(
        &mut self,
        tree: &mut Tree,
        mut number: u64,
        height: u32,
        (mut page, len): (Bytes, u64),
        cut: Cut,
        parent: &mut Vec<u8>,
    ) {
        let count = slots(&page).count();
        let fewest = if height == 0 { 1 } else { MIN_CHILDREN };
        let is_large =
            || page.len() > MAX_PAGE_BYTES && slots(&page).map(Slot::bytes).sum::<usize>() > MAX_PAGE_BYTES;
        if count > MAX_PAGE_ITEMS || (count >= 2 * fewest && is_large()) {
            let first_count = match cut {
                Cut::Middle => count / 2,
                Cut::AfterFirst => 1,
                Cut::BeforeLast => count - 1,
            };
            let first = page.split_to(slots(&page).take(first_count).map(|slot| slot.encoded.len()).sum());
            let first_len = slots(&first).map(|slot| slot.len(height)).sum();
            self.write_pages(tree, number, height, (first, first_len), Cut::Middle, parent);
            return self.write_pages(tree, 0, height, (page, len - first_len), Cut::Middle, parent);
        }
        let Some(key) = slots(&page).next().map(|first| page.slice_ref(first.key())) else {
            return self.delete_object_row(layout::page(self.area, tree, number));
        };
        if number == 0 {
            tree.last_page += 1;
            number = tree.last_page;
        }
        page::append(parent, &Item { key, value: Bytes::new(), page: number, len });
        self.put_object_row(layout::page(self.area, tree, number), page);
    }
}

fn only_child(page: &[u8]) -> Option<u64> {
    slots(page).next().filter(|first| first.encoded.len() == page.len()).map(|only| only.child().0)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rand::{RngExt, SeedableRng, rngs::SmallRng};
    use shardwright_rows::{MemoryRows, Txn};

    use super::*;

    #[test]
    fn a_tree_is_what_a_plain_list_would_be_and_leaves_no_row_behind() {
        for seed in 0..30 {
            let mut rng = SmallRng::seed_from_u64(seed);
            let mut txn = Txn::new(Arc::new(MemoryRows::default()));
            let mut space = Keyspace::new(&mut txn, 1, 0);
            let (mut tree, mut model) = (Tree::default(), Vec::<Item>::new());
            let most = [3, 40, 700][seed as usize % 3];
            for _ in 0..60 {
                let start = rng.random_range(0..=model.len());
                let end = (start + rng.random_range(0..most)).min(model.len());
                let item = |_| {
                    Item::new(
                        Bytes::new(),
                        vec![rng.random(); if rng.random_ratio(1, 50) { 3000 } else { 2 }],
                    )
                };
                let new: Vec<_> = (0..(start * 31 + 7) % most).map(item).collect();
                space.splice(&mut tree, start as u64..end as u64, new.clone()).unwrap();
                model.splice(start..end, new);
                let (from, backward) = (rng.random_range(0..=model.len()), rng.random());
                let mut seen = space.items(&tree, from as u64..tree.len, backward).unwrap();
                backward.then(|| seen.reverse());
                assert!(
                    seen == model[from..]
                        && tree.bytes == model.iter().map(Item::bytes).sum::<usize>() as u64
                );
            }
            let len = tree.len;
            space.splice(&mut tree, 0..len, Vec::new()).unwrap();
            assert!(txn.into_changes().rows.values().all(Option::is_none), "seed {seed}");
        }
    }

    #[test]
    fn a_tree_that_grows_at_its_ends_has_full_pages_from_level_three() {
        for (level, pages) in [(Level::TWO, 200..230), (Level::THREE, 100..110)] {
            let mut txn = Txn::at_level(Arc::new(MemoryRows::default()), level);
            let mut space = Keyspace::new(&mut txn, 1, 0);
            let (mut tree, mut model) = (Tree::default(), Vec::new());
            for number in 0..2400_u16 {
                let (item, end) = (Item::new("", number.to_be_bytes().to_vec()), tree.len);
                let rank = if number % 3 == 0 { 0 } else { end };
                space.splice(&mut tree, rank..rank, vec![item.clone()]).unwrap();
                model.insert(rank as usize, item);
            }
            assert_eq!(space.items(&tree, 0..tree.len, false).unwrap(), model);
            assert!(pages.contains(&tree.last_page), "{}", tree.last_page);
            while let Some(rank) = tree.len.checked_sub(1).map(|last| last * (last % 2)) {
                assert_eq!(space.item(&tree, rank).unwrap(), Some(model.remove(rank as usize)));
                space.splice(&mut tree, rank..rank + 1, Vec::new()).unwrap();
            }
            assert!(txn.into_changes().rows.values().all(Option::is_none));
        }
    }
}
