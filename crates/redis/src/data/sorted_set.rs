//! Sorted sets. Each member has an item in a tree whose keys are the score and then the member.
//!
//! An *index* finds a member's score. It has a row for each, laid out as a hash's field is. From feature level 3, a set
//! gets one only when it outgrows a page.

use std::{collections::BTreeMap, ops::Range};

use bytes::Bytes;
use shardwright_rows::Level;

use super::{failure::Result, fields::FieldRow, keyspace::Keyspace, layout::field_position, page::slots};
use crate::pb::{Item, Object, Tree};

/// A member and its score.
pub type Scored = (Bytes, f64);

/// By member: the score that it has, and the one that it gets. `None` is for not being in the set.
pub type ScoreChanges<'a> = BTreeMap<&'a [u8], (Option<f64>, Option<f64>)>;

const SIGN: u64 = 1 << 63;

/// Bits that sort as the scores do. The two zeros are one.
fn sortable(score: f64) -> u64 {
    let bits = (score + 0.0).to_bits();
    if bits & SIGN == 0 { bits | SIGN } else { !bits }
}

fn score_of(sortable: u64) -> f64 {
    f64::from_bits(if sortable & SIGN == 0 { !sortable } else { sortable ^ SIGN })
}

fn key(score: f64, member: &[u8]) -> Vec<u8> {
    [&sortable(score).to_be_bytes(), member].concat()
}

/// A member's row has a field's number, which is unused, and then the score.
fn row(member: &[u8], score: f64) -> Vec<u8> {
    FieldRow::encode(0, 0, member, &sortable(score).to_be_bytes())
}

fn score_in(row: &[u8]) -> f64 {
    score_of(row.last_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes)))
}

fn as_hash(set: &Tree) -> Object {
    Object { id: set.object, fields: set.len, ..Object::default() }
}

impl Item {
    pub fn scored(&self) -> Scored {
        (self.member(), score_of(self.position()))
    }
}

impl Keyspace<'_> {
    pub fn score(&self, set: &Tree, member: &[u8]) -> Result<Option<f64>> {
        if !set.is_unindexed {
            return Ok(self.field_row(&as_hash(set), member)?.1.map(|row| score_in(&row.value)));
        }
        self.check_member(member)?;
        let page = self.page(set, set.root)?;
        let mut keys = slots(&page).filter_map(|slot| slot.key().split_first_chunk());
        Ok(keys.find(|(_, own)| *own == member).map(|(score, _)| score_of(u64::from_be_bytes(*score))))
    }

    pub fn rank(&self, set: &Tree, member: &[u8], score: f64) -> Result<u64> {
        self.count_before(set, &key(score, member))
    }

    /// How many members have a lower score or, with `inclusive`, no higher one.
    pub fn rank_of_score(&self, set: &Tree, score: f64, inclusive: bool) -> Result<u64> {
        self.count_before(set, &(sortable(score) + u64::from(inclusive)).to_be_bytes())
    }

    pub fn scored(&mut self, set: &Tree, ranks: Range<u64>, backward: bool) -> Result<Vec<Scored>> {
        Ok(self.items(set, ranks, backward)?.iter().map(Item::scored).collect())
    }

    pub fn change_scores(&mut self, set: &mut Tree, changes: ScoreChanges<'_>) -> Result<()> {
        let mut edits = Vec::with_capacity(2 * changes.len());
        for (member, (old, new)) in &changes {
            edits.extend(old.map(|old| (key(old, member).into(), None)));
            edits.extend(new.map(|new| (key(new, member).into(), Some(Bytes::new()))));
            new.map(|_| self.note_member(member)).transpose()?;
        }
        if set.object == 0 && !edits.is_empty() {
            self.leave_unindexed(set)?;
        }
        self.edit(set, edits)?;
        if !set.is_unindexed {
            for (member, (_, new)) in changes {
                let key = self.field_key(set.object, member);
                match new {
                    Some(score) => self.put_object_row(key, row(member, score)),
                    None => self.delete_object_row(key),
                }
            }
        } else if !set.is_small() {
            let mut members = Vec::new();
            self.walk(set, 0..set.len, false, |item| {
                members.push(item.scored());
                true
            })?;
            self.index(set, &members);
        }
        Ok(())
    }

    /// For a new set, if the level allows it.
    fn leave_unindexed(&mut self, set: &mut Tree) -> Result<()> {
        set.is_unindexed = self.level() >= Level::THREE;
        Ok(self.note_level(Level::THREE)?)
    }

    /// `members` are all that it has.
    fn index(&mut self, set: &mut Tree, members: &[Scored]) {
        // Rows that come in their own order are many times quicker to add.
        let mut members: Vec<_> = members.iter().collect();
        members.sort_by_cached_key(|(member, _)| field_position(member));
        for (member, score) in members {
            self.put_object_row(self.field_key(set.object, member), row(member, *score));
        }
        set.is_unindexed = false;
    }

    pub fn remove_ranks(&mut self, set: &mut Tree, ranks: Range<u64>) -> Result<()> {
        let mut rows = Vec::new();
        if !set.is_unindexed {
            self.walk(set, ranks.clone(), false, |item| {
                rows.push(self.field_key(set.object, &item.member()));
                true
            })?;
        }
        rows.sort_unstable();
        rows.into_iter().for_each(|row| self.delete_object_row(row));
        self.splice(set, ranks, Vec::new())
    }

    /// `members` are in order.
    pub fn new_sorted_set(&mut self, members: &[Scored]) -> Result<Tree> {
        let mut set = Tree::default();
        self.splice(
            &mut set,
            0..0,
            members.iter().map(|(member, score)| Item::new(key(*score, member), "")).collect(),
        )?;
        if set.len > 0 && set.is_small() {
            self.leave_unindexed(&mut set)?;
        }
        if !set.is_unindexed {
            self.index(&mut set, members);
        }
        Ok(set)
    }

    /// Of a set with an index: about `count` members from position `from` on, and the position to go on from if there are more.
    pub fn scan_members(
        &mut self,
        set: &Tree,
        from: u64,
        count: usize,
    ) -> Result<(Vec<Scored>, Option<u64>)> {
        let (members, next) = self.scan_fields(&as_hash(set), from, count)?;
        Ok((members.into_iter().map(|(member, score)| (member, score_in(&score))).collect(), next))
    }
}
