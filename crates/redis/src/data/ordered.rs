//! Trees whose items are in the order of their keys.

use std::cmp::Ordering;

use bytes::Bytes;
use shardwright_rows::Level;

use super::{
    failure::Result,
    keyspace::Keyspace,
    page::{self, Slot, slots},
    tree::Cut,
};
use crate::pb::{Item, Tree};

/// A batch is in memory before any limit has counted it, and each element may repeat a long name.
const BATCH: usize = 256;

/// A key and its new value. `None` removes it.
pub type Edit = (Bytes, Option<Bytes>);

/// A key, and where to note whether it is there.
type Lookup<'a> = (&'a [u8], &'a mut bool);

impl Keyspace<'_> {
    pub fn find(&self, tree: &Tree, key: &[u8]) -> Result<Option<Bytes>> {
        self.descend(tree, key, |_, _| {})
    }

    /// Whether each of `keys` is there. A page is read once for each batch of them.
    pub fn has_each(&self, tree: &Tree, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        let mut found = vec![false; keys.len()];
        let mut lookups: Vec<_> = keys.iter().map(AsRef::as_ref).zip(&mut found).collect();
        for batch in lookups.chunks_mut(self.batch_size()) {
            batch.sort_unstable_by_key(|(key, _)| *key);
            self.look_up(tree, tree.root, tree.height, batch)?;
        }
        Ok(found)
    }

    /// Answers lookups that are in order, and all belong under one page.
    fn look_up(&self, tree: &Tree, number: u64, height: u32, mut lookups: &mut [Lookup]) -> Result<()> {
        let page = self.page(tree, number)?;
        let mut slots = slots(&page).peekable();
        while let Some(slot) = slots.next().filter(|_| !lookups.is_empty()) {
            let limit = slots.peek().map(|next| next.key());
            let count = lookups.iter().take_while(|(key, _)| limit.is_none_or(|limit| *key < limit)).count();
            let own;
            (own, lookups) = lookups.split_at_mut(count);
            if height == 0 {
                own.iter_mut().for_each(|(key, is_found)| **is_found = *key == slot.key());
            } else if count > 0 {
                self.look_up(tree, slot.child().0, height - 1, own)?;
            }
        }
        Ok(())
    }

    /// How many items sort before `key`.
    pub fn count_before(&self, tree: &Tree, key: &[u8]) -> Result<u64> {
        let mut count = 0;
        self.descend(tree, key, |slot, height| count += slot.len(height)).map(|_| count)
    }

    /// Goes down to `key`, and gives its value. `pass` gets each slot that is wholly before it, and the height of its page.
    fn descend(&self, tree: &Tree, key: &[u8], mut pass: impl FnMut(Slot, u32)) -> Result<Option<Bytes>> {
        let mut page = self.page(tree, tree.root)?;
        for height in (1..=tree.height).rev() {
            let mut children = slots(&page);
            let mut child = children.next().unwrap_or_default();
            for next in children.take_while(|next| next.key() <= key) {
                pass(std::mem::replace(&mut child, next), height);
            }
            page = self.page(tree, child.child().0)?;
        }
        for slot in slots(&page) {
            match slot.key().cmp(key) {
                Ordering::Less => pass(slot, 0),
                Ordering::Equal => return Ok(Some(page.slice_ref(slot.value()))),
                Ordering::Greater => break,
            }
        }
        Ok(None)
    }

    pub fn put(&mut self, tree: &mut Tree, item: Item) -> Result<()> {
        self.edit(tree, vec![(item.key, Some(item.value))]).map(drop)
    }

    /// Tells whether the key was there.
    pub fn delete(&mut self, tree: &mut Tree, key: impl Into<Bytes>) -> Result<bool> {
        Ok(!self.edit(tree, vec![(key.into(), None)])?.is_empty())
    }

    /// How many of a command's elements may be taken together. At level 2 the rows that are written, and the work that
    /// is counted, must be those that one at a time gives.
    pub fn batch_size(&self) -> usize {
        if self.level() < Level::THREE { 1 } else { BATCH }
    }

    /// Gives the items that were replaced or removed. Of two edits of one key, the later counts.
    pub fn edit(&mut self, tree: &mut Tree, mut edits: Vec<Edit>) -> Result<Vec<Item>> {
        let mut replaced = Vec::new();
        if self.level() < Level::THREE {
            for (key, value) in edits {
                let mut rank = 0;
                let old = self.descend(tree, &key, |slot, height| rank += slot.len(height))?;
                let new = value.map(|value| Item::new(key.clone(), value));
                self.splice(tree, rank..rank + u64::from(old.is_some()), Vec::from_iter(new))?;
                replaced.extend(old.map(|old| Item::new(key, old)));
            }
            return Ok(replaced);
        }
        if edits.is_empty() {
            return Ok(replaced);
        }
        edits.reverse();
        edits.sort_by(|a, b| a.0.cmp(&b.0));
        edits.dedup_by(|a, b| a.0 == b.0);
        if tree.object == 0 && edits.iter().any(|(_, value)| value.is_some()) {
            tree.object = self.new_object()?;
        }
        let mut editor = Editor { space: self, tree, replaced: &mut replaced };
        if let Some((page, cut)) = editor.edited(editor.tree.root, editor.tree.height, &edits, true)? {
            self.write_root(tree, page, cut)?;
        }
        Ok(replaced)
    }
}

/// Makes edits that are in order, and reads and writes each page once.
struct Editor<'a, 'b> {
    space: &'a mut Keyspace<'b>,
    tree: &'a mut Tree,
    replaced: &'a mut Vec<Item>,
}

impl Editor<'_, '_> {
    /// What a page has after the edits, unless they change nothing. The pages under it are written, and it is not.
    /// It `is_last` if no page at its height comes after it.
    fn edited(
        &mut self,
        number: u64,
        height: u32,
        edits: &[Edit],
        is_last: bool,
    ) -> Result<Option<(Bytes, Cut)>> {
        let before = (self.tree.inserted, self.replaced.len());
        let old = self.space.page(self.tree, number)?;
        let (page, cut) = match height {
            0 => self.edited_leaf(&old, edits, is_last),
            _ => self.edited_inner(&old, height, edits, is_last)?,
        };
        Ok((before != (self.tree.inserted, self.replaced.len())).then(|| (page.into(), cut)))
    }

    fn edited_leaf(&mut self, old: &Bytes, edits: &[Edit], is_last: bool) -> (Vec<u8>, Cut) {
        let size = |(key, value): &Edit| value.as_ref().map_or(0, |value| key.len() + value.len() + 12);
        let mut page = Vec::with_capacity(old.len() + edits.iter().map(size).sum::<usize>());
        let (mut rest, mut cut) = (&old[..], Cut::Middle);
        for (key, value) in edits {
            let passed = slots(rest).take_while(|slot| slot.key() < key).map(|slot| slot.encoded.len()).sum();
            page.extend_from_slice(&rest[..passed]);
            rest = &rest[passed..];
            if let Some(slot) = slots(rest).next().filter(|slot| slot.key() == key) {
                rest = &rest[slot.encoded.len()..];
                self.tree.len -= 1;
                self.tree.bytes -= slot.bytes() as u64;
                self.replaced.push(slot.to_item(old));
            } else if edits.len() == 1 && page.is_empty() {
                cut = Cut::AfterFirst;
            } else if edits.len() == 1 && rest.is_empty() && is_last {
                cut = Cut::BeforeLast;
            }
            if let Some(value) = value {
                let item = Item::new(key.clone(), value.clone());
                self.tree.len += 1;
                self.tree.inserted += 1;
                self.tree.bytes += item.bytes() as u64;
                page::append(&mut page, &item);
            }
        }
        page.extend_from_slice(rest);
        (page, cut)
    }

    fn edited_inner(
        &mut self,
        old: &[u8],
        height: u32,
        mut edits: &[Edit],
        is_last: bool,
    ) -> Result<(Vec<u8>, Cut)> {
        let (mut page, mut cut) = (Vec::with_capacity(old.len() + 64), Cut::Middle);
        let (mut children, mut start, mut copied) = (slots(old).peekable(), 0, 0);
        while let ([(first, _), ..], Some(child)) = (edits, children.next()) {
            let place = start..start + child.encoded.len();
            start = place.end;
            let limit = children.peek().map(|next| next.key());
            if limit.is_some_and(|limit| limit <= first) {
                continue;
            }
            let own;
            (own, edits) =
                edits.split_at(edits.partition_point(|(key, _)| limit.is_none_or(|it| &key[..] < it)));
            let ((number, len), len_before) = (child.child(), self.tree.len);
            if let Some((child, own_cut)) =
                self.edited(number, height - 1, own, is_last && limit.is_none())?
            {
                page.extend_from_slice(&old[copied..place.start]);
                cut = if copied == 0 { own_cut } else { Cut::Middle };
                copied = place.end;
                let len = len + self.tree.len - len_before;
                self.space.write_pages(self.tree, number, height - 1, (child, len), own_cut, &mut page);
            }
        }
        page.extend_from_slice(&old[copied..]);
        Ok((page, cut))
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, sync::Arc};

    use rand::{RngExt, SeedableRng, rngs::SmallRng};
    use shardwright_rows::{MemoryRows, Txn};

    use super::*;

    #[test]
    fn edits_do_what_they_would_to_a_plain_map_and_leave_no_row_behind() {
        for (seed, level) in (0..12).zip([Level::TWO, Level::THREE, Level::THREE].into_iter().cycle()) {
            let mut rng = SmallRng::seed_from_u64(seed);
            let mut txn = Txn::at_level(Arc::new(MemoryRows::default()), level);
            let mut space = Keyspace::new(&mut txn, 1, 0);
            let (mut tree, mut model) = (Tree::default(), BTreeMap::new());
            let (key_of, mut height) = (|number: u16| Bytes::from(number.to_be_bytes().to_vec()), 0);
            for _ in 0..200 {
                let (first, spread) = (rng.random_range(0..4000), [1, 40, 4000][rng.random_range(0..3)]);
                let (count, puts) =
                    ([1, 2, 150][rng.random_range(0..3)], [0.1, 0.9, 1.0][rng.random_range(0..3)]);
                let edit = |_| {
                    let value = vec![rng.random(); if rng.random_ratio(1, 99) { 3000 } else { 2 }];
                    (key_of(first + rng.random_range(0..spread)), rng.random_bool(puts).then(|| value.into()))
                };
                let edits: Vec<Edit> = (0..count).map(edit).collect();
                let (old, writes) = (model.clone(), space.writes());
                for (key, value) in edits.clone() {
                    match value {
                        Some(value) => model.insert(key, value),
                        None => model.remove(&key),
                    };
                }
                let replaced = space.edit(&mut tree, edits.clone()).unwrap();
                for (key, _) in &edits {
                    assert_eq!(space.find(&tree, key).unwrap().as_ref(), model.get(key));
                    let first_replaced = replaced.iter().find(|item| item.key == key);
                    assert!(old.get(key).is_none_or(|old| first_replaced.unwrap().value == old));
                }
                let keys: Vec<_> = (0..300).map(|_| key_of(first + rng.random_range(0..spread))).collect();
                let expected: Vec<_> = keys.iter().map(|key| model.contains_key(key)).collect();
                assert_eq!(space.has_each(&tree, &keys).unwrap(), expected);
                let key = key_of(first);
                assert_eq!(space.count_before(&tree, &key).unwrap(), model.range(..key).count() as u64);
                let is_idle = replaced.is_empty() && edits.iter().all(|(_, value)| value.is_none());
                assert!(!is_idle || space.writes() == writes);
                height = height.max(tree.height);
            }
            let items: Vec<_> =
                model.iter().map(|(key, value)| Item::new(key.clone(), value.clone())).collect();
            assert_eq!(space.items(&tree, 0..tree.len, false).unwrap(), items);
            assert!(height >= 2 && tree.bytes == items.iter().map(Item::bytes).sum::<usize>() as u64);
            space.edit(&mut tree, model.into_keys().map(|key| (key, None)).collect()).unwrap();
            assert_eq!((tree.len, tree.root), (0, 0));
            assert!(txn.into_changes().rows.values().all(Option::is_none), "seed {seed}");
        }
    }

    #[test]
    fn keys_that_come_in_order_fill_their_pages_and_no_order_leaves_them_nearly_empty() {
        let rising_then_falling = (0..24).chain((24..2400).rev()).collect();
        for (keys, most_pages) in [
            ((0..2400).collect::<Vec<u16>>(), 110),
            ((0..2400).rev().collect(), 110),
            (rising_then_falling, 230),
        ] {
            let mut txn = Txn::at_level(Arc::new(MemoryRows::default()), Level::THREE);
            let (mut space, mut tree) = (Keyspace::new(&mut txn, 1, 0), Tree::default());
            for key in keys {
                space.put(&mut tree, Item::new(key.to_be_bytes().to_vec(), "")).unwrap();
            }
            assert!(tree.last_page <= most_pages, "{}", tree.last_page);
        }
    }
}
