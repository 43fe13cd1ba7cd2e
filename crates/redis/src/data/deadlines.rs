//! The index of an area's deadlines, which tells the sweeper when to look at each key.
//!
//! Sessions and rate limits put their deadlines off with every request. From feature level 3, a key's row in the index
//! stays where it is while that is only a little early. If the sweeper gets there first, it moves the row and leaves the record
//! alone. So the row is at one of two times that the record gives, and is never late.

use std::io;

use shardwright_rows::Level;

use super::{
    entry::Entry,
    keyspace::Keyspace,
    layout::{self, RowKind},
};
use crate::pb::Record;

/// A row may be early by one in so many parts of the time that its key has left.
const PARTS: u64 = 8;

impl Record {
    /// The time of its row, or zero, and the key's own deadline if it is due for a field's instead.
    fn index_row(&self) -> (u64, Option<u64>) {
        let time = if self.indexed_at == 0 { self.due() } else { self.indexed_at };
        (time, Some(self.expires_at).filter(|&own| own != self.due()))
    }
}

impl Keyspace<'_> {
    /// Lets a key's `new` record keep the row of its `old` one, if it may.
    pub(super) fn keep_index_row(&mut self, old: &Record, new: &mut Record) -> io::Result<()> {
        let ((time, None), (due, None)) = (old.index_row(), new.index_row()) else { return Ok(()) };
        let is_put_off = self.now < time && time < due && old.due() <= due;
        if is_put_off && due - time <= (due - self.now) / PARTS && self.level() >= Level::THREE {
            new.indexed_at = time;
            if old.indexed_at == 0 {
                self.tally.left_to_sweep += 1;
                self.note_level(Level::THREE)?;
            }
        }
        Ok(())
    }

    pub(super) fn update_index(&mut self, entry: &Entry, new: Option<&Record>) -> io::Result<()> {
        let old = entry.stored.as_ref();
        let [before, after] = [old, new].map(|record| record.map_or((0, None), Record::index_row));
        // A deadline that comes back to an early row's time needs that row, which the sweeper may have moved.
        let [was_early, is_early] = [old, new].map(|record| record.is_some_and(|it| it.indexed_at != 0));
        if before == after && (is_early || !was_early) {
            return Ok(());
        }
        for time in old.into_iter().flat_map(|old| [old.indexed_at, old.due()]).filter(|&time| time != 0) {
            self.txn.delete(layout::row(self.area, RowKind::Expiries, time, &entry.key));
        }
        self.tally.left_to_sweep += u64::from(before.0 == 0 && after.0 != 0);
        self.put_index_row(&entry.key, after)
    }

    /// Moves a row that is not at its key's deadline, or deletes it if the key has none.
    pub(super) fn correct_index(&mut self, entry: &Entry, time: u64) -> io::Result<()> {
        self.txn.delete(layout::row(self.area, RowKind::Expiries, time, &entry.key));
        entry.record().map_or(Ok(()), |it| self.put_index_row(&entry.key, (it.due(), it.index_row().1)))
    }

    fn put_index_row(&mut self, key: &[u8], (time, own): (u64, Option<u64>)) -> io::Result<()> {
        if time != 0 {
            let value = own.map_or(Vec::new(), |own| own.to_be_bytes().into());
            self.txn.put(layout::row(self.area, RowKind::Expiries, time, key), value);
            self.stats()?.note_deadline(time);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, sync::Arc};

    use rand::{RngExt, SeedableRng, rngs::SmallRng};
    use shardwright_rows::{MemoryRows, Txn};

    use super::*;
    use crate::{commands::call, resp::Reply};

    fn run(space: &mut Keyspace<'_>, words: &str) -> Reply {
        space.forget_objects();
        call(space, &words.split(' ').map(|it| it.to_owned().into()).collect::<Vec<_>>()).unwrap()
    }

    fn sweep(space: &mut Keyspace<'_>, budget: usize) {
        while { space.stats().copied().unwrap() }.has_keys_to_sweep(space.now) {
            space.forget_objects();
            space.sweep(&mut { budget }).unwrap();
        }
    }

    fn times(space: &Keyspace<'_>) -> Vec<u64> {
        let rows = space.first_rows(RowKind::Expiries, 0, usize::MAX).unwrap();
        rows.iter().map(|(row, _)| layout::split(row).0).collect()
    }

    #[test]
    fn a_deadline_that_is_put_off_a_little_keeps_its_row_from_level_three() {
        for (level, expected) in
            [(Level::TWO, [1000, 1100, 1200, 1250]), (Level::THREE, [1000, 1000, 1200, 1200])]
        {
            let mut txn = Txn::at_level(Arc::new(MemoryRows::default()), level);
            let mut space = Keyspace::new(&mut txn, 1, 1);
            for (deadline, time) in [1000, 1100, 1200, 1250].into_iter().zip(expected) {
                run(&mut space, &format!("SET k v PXAT {deadline}"));
                assert_eq!(times(&space), [time]);
            }
            assert_eq!(space.stats().unwrap().level == 3, level == Level::THREE);
            let version =
                |space: &mut Keyspace<'_>| space.entry(&"k".into()).unwrap().record().unwrap().version;
            let before = version(&mut space);
            space.now = 1201;
            sweep(&mut space, 1);
            assert_eq!((times(&space), version(&mut space)), (vec![1250], before));
            space.now = 1;
            run(&mut space, "PEXPIREAT k 1200");
            assert_eq!(times(&space), [1200]);
        }
    }

    #[test]
    fn each_key_is_swept_on_time_and_leaves_no_row_even_if_the_clock_goes_back() {
        for seed in 0..40 {
            let (mut rng, goes_back) = (SmallRng::seed_from_u64(seed), seed % 2 == 1);
            let mut txn = Txn::at_level(Arc::new(MemoryRows::default()), Level::THREE);
            let mut space = Keyspace::new(&mut txn, 1, 100_000);
            let mut model = BTreeMap::new();
            for _ in 0..600 {
                let key = format!("k{}", rng.random_range(0..6));
                let deadline =
                    model.get(&key).map_or(space.now + 300, |old| old - 5) + rng.random_range(0..25);
                let words = match rng.random_range(0..20) {
                    0 => format!("DEL {key}"),
                    1 => format!("RENAME {key} k0"),
                    2 => format!("HSETEX {key} PX {} FIELDS 1 f v", rng.random_range(1..900)),
                    3..10 => format!("HSET {key} g v"),
                    _ => format!("PEXPIREAT {key} {deadline}"),
                };
                run(&mut space, &words);
                space.now += rng.random_range(0..12);
                sweep(&mut space, rng.random_range(1..9000));
                space.now -= if goes_back && rng.random_ratio(1, 30) { 200 } else { 0 };

                let records = (0..6).map(|it| format!("k{it}")).filter_map(|key| {
                    space.stored_entry(key.clone().into()).unwrap().stored.map(|it| (key, it.due()))
                });
                model = records.filter(|(_, due)| *due != 0).collect();
                assert!(model.values().all(|&due| due >= space.now), "seed {seed}");
                assert!(goes_back || times(&space).len() == model.len(), "seed {seed}");
            }
            space.now += 100_000;
            sweep(&mut space, 9000);
            assert_eq!(times(&space), [0; 0], "seed {seed}");
        }
    }
}
