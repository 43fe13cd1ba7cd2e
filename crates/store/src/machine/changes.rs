//! The log's entries of row changes: how the leader writes them down, and how every replica applies them.

use std::{io, sync::Arc};

use bytes::Bytes;
use prost::Message;
use shardwright_host::Bug;
use shardwright_redis::data::layout;
use shardwright_replica::{Changes, Rows, Stamp, Txn};
use xxhash_rust::xxh3::xxh3_64;

use super::{obey::Answer, state::State};
use crate::pb::{
    Chain, Head, RowChanges,
    row_changes::{Edit, Range, Row},
};

/// A row is logged as an edit if that saves this much.
const SAVING_BYTES: usize = 128;
/// Each change of leader ends a chain, and a deposed leader asks about its own within half a minute.
const CHAIN_ENDS_KEPT: usize = 256;

/// An entry with `changes`, which has edits if every replica is known to have the rows `before`. A follower
/// that has to read a row from the disk to edit it loses far more than the edit saves.
pub(crate) fn rows_of_entry(changes: &Changes, before: Option<&dyn Rows>) -> RowChanges {
    let row = |(key, value): (&Bytes, &Option<Bytes>)| {
        let edited = value
            .as_ref()
            .filter(|new| new.len() > SAVING_BYTES)
            .and_then(|new| edit(&before?.get_if_recent(key)??, new));
        let (middle, edit) = edited.unzip();
        Row { key: key.clone(), value: middle.or_else(|| value.clone()), edit }
    };
    RowChanges {
        rows: changes.rows.iter().map(row).collect(),
        dropped: changes.dropped.iter().map(|range| Range { start: range.start, end: range.end }).collect(),
        ..Default::default()
    }
}

fn edit(old: &[u8], new: &Bytes) -> Option<(Bytes, Edit)> {
    // Whole blocks first, which is many times quicker.
    const BLOCK: usize = 16;
    fn equal<T: PartialEq>(a: impl Iterator<Item = T>, b: impl Iterator<Item = T>) -> usize {
        a.zip(b).take_while(|(a, b)| a == b).count()
    }
    let mut front = BLOCK * equal(old.as_chunks::<BLOCK>().0.iter(), new.as_chunks().0.iter());
    front += equal(old[front..].iter(), new[front..].iter());
    let (a, b) = (&old[front..], &new[front..]);
    let mut back = BLOCK * equal(a.as_rchunks::<BLOCK>().1.iter().rev(), b.as_rchunks().1.iter().rev());
    back += equal(a.iter().rev().skip(back), b.iter().rev().skip(back));
    let edit = || Edit { front: front as u32, back: back as u32, checksum: xxh3_64(new) as u32 };
    (front + back >= SAVING_BYTES).then(|| (new.slice(front..new.len() - back), edit()))
}

fn edited(old: &[u8], middle: &[u8], Edit { front, back, checksum }: Edit) -> io::Result<Bytes> {
    let ends = old.get(..front as usize).zip(old.get(old.len().saturating_sub(back as usize)..));
    let new = ends.map(|(front, back)| [front, middle, back].concat());
    let new = new.filter(|new| xxh3_64(new) as u32 == checksum).map(Bytes::from);
    new.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "a row differs from the leader's"))
}

impl RowChanges {
    /// Whether it is applied, if `head` is the id of the last one that was.
    pub(crate) fn follows(&self, head: u64) -> bool {
        Bug::IgnoreBase.passes(self.builds_on == 0 || self.builds_on == head)
    }
}

impl State {
    /// Row changes are right only on the rows that they were computed on. So an entry names the one that it builds on,
    /// and is skipped if any other came last. That also skips all that are built on it. A node may lose the lead and win
    /// it back between computing an entry and appending it: the other leader's entries have then moved the head.
    pub(super) fn apply_changes(
        &mut self,
        txn: &mut Txn,
        stamp: Stamp,
        entry: RowChanges,
    ) -> io::Result<Answer> {
        let last = self.head.unwrap_or_default();
        let is_first = entry.builds_on == 0;
        if !entry.follows(last.id) {
            return Ok(Answer::Refused("it was computed on other rows"));
        }
        if is_first {
            self.end_chain(txn);
        }
        let mut rows = Vec::with_capacity(entry.rows.len());
        for Row { key, mut value, edit } in entry.rows {
            if let Some(edit) = edit {
                value = Some(edited(&txn.get(&key)?.unwrap_or_default(), &value.unwrap_or_default(), edit)?);
            }
            self.note_row(&key, value.as_deref())?;
            rows.push((key, value));
        }
        txn.write_all(rows);
        entry.dropped.into_iter().for_each(|range| txn.drop_range(range.start, range.end));
        // Readers take the executor's time, not the entry's later stamp. Otherwise one could see a key expire, and the
        // next entry, which was computed before the stamp was taken, could keep that key alive.
        let unix_millis = last.unix_millis.max(if is_first { stamp.unix_millis } else { entry.unix_millis });
        txn.put(layout::HEAD, self.head.insert(Head { id: entry.id, unix_millis }).encode_to_vec());
        Ok(Answer::Done)
    }

    /// The id of the last entry of `chain` that was applied, if it has ended and that is not forgotten.
    pub fn end_of(&self, chain: Chain) -> Option<u64> {
        self.chain_ends.ids.iter().copied().find(|id| (chain.applied..=chain.last).contains(id))
    }

    /// Call this when rows change in any other way, so that the entries which are in flight are skipped.
    pub(super) fn end_chain(&mut self, txn: &mut Txn) {
        let Some(head) = self.head.take() else { return };
        txn.delete(layout::HEAD);
        let ids = &mut Arc::make_mut(&mut self.chain_ends).ids;
        ids.push(head.id);
        ids.drain(..ids.len().saturating_sub(CHAIN_ENDS_KEPT));
        txn.put(layout::CHAIN_ENDS, self.chain_ends.encode_to_vec());
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;

    #[test]
    fn an_edit_gives_the_new_row_on_the_old_one_and_fails_on_any_other() {
        let mut rng = SmallRng::seed_from_u64(1);
        for _ in 0..500 {
            let mut old: Vec<u8> = (0..400).map(|_| rng.random_range(0..2)).collect();
            let (mut new, at) = (old.clone(), rng.random_range(10..300));
            new.splice(
                at..at + rng.random_range(0..90),
                vec![rng.random_range(0..3); rng.random_range(0..90)],
            );
            let (middle, edit) = edit(&old, &new.clone().into()).unwrap();
            assert!(middle.len() < 90 && edited(&old, &middle, edit).unwrap() == new);
            old[0] ^= 4;
            assert!(edited(&old, &middle, edit).is_err() && edited(&[], &middle, edit).is_err());
        }
    }
}
