//! A sequence of items that is found by rank or, if it is kept in order, by key. It is a B+tree whose pages are rows.
//!
//! An inner page counts the items under each of its children, so any rank is a few rows away. No operation scans rows, so
//! none steps over the deleted ones that a queue leaves behind. A page goes with its last item, and pages are never merged.
//! How pages split decides which rows exist, so it must not change for a log of feature level 2.

use std::ops::Range;

use bytes::Bytes;
use prost::Message;
use shardwright_rows::decode;

use super::{failure::Result, keyspace::Keyspace, layout};
use crate::{
    limits::ARGUMENT_OVERHEAD_BYTES,
    pb::{Item, Page, Tree},
};

const MAX_PAGE_ITEMS: usize = 24;
const MAX_PAGE_BYTES: usize = 2 << 10;
/// An inner page is not split for its bytes into pages of fewer children, so long keys do not make the tree deep.
const MIN_CHILDREN: usize = 3;

impl Item {
    pub fn new(key: impl Into<Bytes>, value: impl Into<Bytes>) -> Self {
        Self { key: key.into(), value: value.into(), page: 0, len: 0 }
    }

    fn bytes(&self) -> usize {
        self.key.len() + self.value.len()
    }
}

impl Keyspace<'_> {
    fn page(&self, tree: &Tree, page: u64) -> Result<Vec<Item>> {
        if page == 0 {
            return Ok(Vec::new());
        }
        let row = self.object_row(&layout::page(self.area, tree, page))?;
        Ok(decode::<Page>(row.ok_or_else(|| std::io::Error::other("a page of a collection is missing"))?)?
            .items)
    }

    /// How many items sort before `key`, and the value of the next if it has that key.
    pub fn find(&self, tree: &Tree, key: &[u8]) -> Result<(u64, Option<Bytes>)> {
        let (mut items, mut rank) = (self.page(tree, tree.root)?, 0);
        for _ in 0..tree.height {
            let child = items.partition_point(|item| *item.key <= *key).saturating_sub(1);
            rank += items[..child].iter().map(|item| item.len).sum::<u64>();
            items = self.page(tree, items[child].page)?;
        }
        let place = items.partition_point(|item| *item.key < *key);
        Ok((
            rank + place as u64,
            items.get(place).filter(|item| *item.key == *key).map(|item| item.value.clone()),
        ))
    }

    /// Calls `visit` with each item in `ranks` and its rank, until that returns false.
    pub fn walk(
        &self,
        tree: &Tree,
        ranks: Range<u64>,
        backward: bool,
        mut visit: impl FnMut(u64, Item) -> bool,
    ) -> Result<()> {
        let mut stack = vec![(Item { page: tree.root, ..Item::default() }, 0, tree.height + 1)];
        while let Some((item, first, levels_below)) = stack.pop().filter(|_| !ranks.is_empty()) {
            if levels_below == 0 {
                if visit(first, item) { continue } else { break }
            }
            let (bottom, mut next) = (stack.len(), first);
            for child in self.page(tree, item.page)? {
                let start = next;
                next += child.len.max(1);
                if next > ranks.start && start < ranks.end {
                    stack.push((child, start, levels_below - 1));
                }
            }
            if !backward {
                stack[bottom..].reverse();
            }
        }
        Ok(())
    }

    /// The items in `ranks`. They count toward the limit on a reply.
    pub fn items(&mut self, tree: &Tree, ranks: Range<u64>, backward: bool) -> Result<Vec<Item>> {
        let (mut items, mut bytes) = (Vec::new(), 0);
        self.walk(tree, ranks, backward, |_, item| {
            bytes += item.bytes() + ARGUMENT_OVERHEAD_BYTES;
            items.push(item);
            bytes <= self.reply_room
        })?;
        self.count_reply_bytes(bytes as u64)?;
        Ok(items)
    }

    pub fn item(&self, tree: &Tree, rank: u64) -> Result<Option<Item>> {
        let mut found = None;
        self.walk(tree, rank..rank.saturating_add(1), false, |_, item| found.replace(item).is_some())?;
        Ok(found)
    }

    /// Sets the value under `key`, in a tree that is in order. Tells whether the key is new.
    pub fn put(&mut self, tree: &mut Tree, item: Item) -> Result<bool> {
        let (rank, old) = self.find(tree, &item.key)?;
        self.splice(tree, rank..rank + u64::from(old.is_some()), vec![item])?;
        Ok(old.is_none())
    }

    /// Removes `key` from a tree that is in order, and gives its value.
    pub fn delete(&mut self, tree: &mut Tree, key: &[u8]) -> Result<Option<Bytes>> {
        let (rank, old) = self.find(tree, key)?;
        self.splice(tree, rank..rank + u64::from(old.is_some()), Vec::new())?;
        Ok(old)
    }

    /// Replaces the items in `ranks`, which must lie within the tree, with `new`.
    pub fn splice(&mut self, tree: &mut Tree, ranks: Range<u64>, new: Vec<Item>) -> Result<()> {
        if ranks.is_empty() && new.is_empty() {
            return Ok(());
        }
        if tree.object == 0 {
            tree.object = self.new_object()?;
        }
        tree.len = tree.len + new.len() as u64 - (ranks.end - ranks.start);
        tree.inserted += new.len() as u64;
        tree.bytes += new.iter().map(Item::bytes).sum::<usize>() as u64;
        let (mut root, mut height) = (tree.root, tree.height);
        let mut items = self.spliced(tree, root, height, ranks, new)?;
        while let ([only], 1..) = (&items[..], height) {
            self.delete_object_row(layout::page(self.area, tree, std::mem::replace(&mut root, only.page)));
            (items, height) = (self.page(tree, root)?, height - 1);
        }
        let mut tops = self.write_pages(tree, root, height, items);
        while tops.len() > 1 {
            height += 1;
            tops = self.write_pages(tree, 0, height, tops);
        }
        (tree.root, tree.height) = tops.first().map_or((0, 0), |top| (top.page, height));
        Ok(())
    }

    /// What a page has after the splice. The pages under it are written, and it is not.
    fn spliced(
        &mut self,
        tree: &mut Tree,
        page: u64,
        height: u32,
        ranks: Range<u64>,
        new: Vec<Item>,
    ) -> Result<Vec<Item>> {
        let mut items = self.page(tree, page)?;
        if height == 0 {
            let removed = items.splice(ranks.start as usize..ranks.end as usize, new);
            tree.bytes -= removed.map(|item| item.bytes() as u64).sum::<u64>();
            return Ok(items);
        }
        let mut new = Some(new);
        let (mut children, mut end) = (Vec::with_capacity(items.len() + 1), 0);
        let last = items.len() - 1;
        for (place, child) in items.into_iter().enumerate() {
            let start = end;
            end = start + child.len;
            // The first child that reaches past the start takes the new items.
            let own = new.take_if(|_| ranks.start < end || place == last);
            if own.is_none() && (new.is_some() || ranks.end <= start) {
                children.push(child);
                continue;
            }
            let within = ranks.start.max(start) - start..ranks.end.min(end) - start;
            let items = self.spliced(tree, child.page, height - 1, within, own.unwrap_or_default())?;
            children.extend(self.write_pages(tree, child.page, height - 1, items));
        }
        Ok(children)
    }

    /// Writes `items` as `page`, and as new pages if they are too many for one. Gives an item for each page. Page 0 is a new one.
    fn write_pages(
        &mut self,
        tree: &mut Tree,
        mut page: u64,
        height: u32,
        mut items: Vec<Item>,
    ) -> Vec<Item> {
        let fewest = if height == 0 { 1 } else { MIN_CHILDREN };
        let is_large =
            || items.len() >= 2 * fewest && items.iter().map(Item::bytes).sum::<usize>() > MAX_PAGE_BYTES;
        if items.len() > MAX_PAGE_ITEMS || is_large() {
            let second = items.split_off(items.len() / 2);
            let mut pages = self.write_pages(tree, page, height, items);
            pages.extend(self.write_pages(tree, 0, height, second));
            return pages;
        }
        let Some(key) = items.first().map(|first| first.key.clone()) else {
            self.delete_object_row(layout::page(self.area, tree, page));
            return Vec::new();
        };
        if page == 0 {
            tree.last_page += 1;
            page = tree.last_page;
        }
        let len = items.iter().map(|item| item.len.max(1)).sum();
        self.put_object_row(layout::page(self.area, tree, page), Page { items }.encode_to_vec());
        vec![Item { key, value: Bytes::new(), page, len }]
    }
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
    fn keys_are_found_at_their_ranks() {
        let mut rng = SmallRng::seed_from_u64(1);
        let mut txn = Txn::new(Arc::new(MemoryRows::default()));
        let mut space = Keyspace::new(&mut txn, 1, 0);
        let (mut tree, mut model) = (Tree::default(), std::collections::BTreeSet::new());
        for _ in 0..6000 {
            let key = rng.random_range(0..2000u16).to_be_bytes();
            let (rank, found) = space.find(&tree, &key).unwrap();
            assert_eq!((rank as usize, found.is_some()), (model.range(..key).count(), model.contains(&key)));
            match rng.random_ratio(2, 3) {
                true => {
                    assert_eq!(space.put(&mut tree, Item::new(key.to_vec(), "")).unwrap(), model.insert(key))
                }
                false => assert_eq!(space.delete(&mut tree, &key).unwrap().is_some(), model.remove(&key)),
            }
        }
        assert!(tree.height >= 2);
    }
}
