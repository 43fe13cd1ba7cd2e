//! The rows of a collection or a long string, whether they are packed or real.

use std::io;

use bytes::Bytes;
use shardwright_rows::{Level, Scan};

use super::{
    keyspace::Keyspace,
    layout::{self, RowKind},
};
use crate::pb::record::Value;

impl Keyspace<'_> {
    /// Call this between commands.
    pub fn forget_objects(&mut self) {
        self.packed = Default::default();
    }

    pub(super) fn new_object(&mut self) -> io::Result<u64> {
        let stats = self.stats()?;
        stats.last_object += 1;
        let id = stats.last_object;
        if self.level() >= Level::THREE {
            self.packed.create(id);
        }
        Ok(id)
    }

    /// Deletes an object's real rows if they are few, and known without a read. Otherwise it leaves them to the sweeper.
    pub(super) fn delete_object(&mut self, id: u64, value: Option<&Value>) -> io::Result<()> {
        match value {
            Some(Value::List(tree) | Value::Set(tree)) if tree.height == 0 => {
                self.txn.delete(layout::page(self.area, tree, tree.root));
            }
            Some(Value::SortedSet(tree)) if tree.is_unindexed => {
                self.txn.delete(layout::page(self.area, tree, tree.root));
            }
            Some(Value::LongText(text)) if self.delete_few_pieces(text, 0) => {}
            _ => {
                self.txn.put(layout::row(self.area, RowKind::Unlinked, id, &[]), Bytes::new());
                self.stats()?.unlinked += 1;
                self.tally.left_to_sweep += 1;
            }
        }
        Ok(())
    }

    pub(super) fn object_row(&self, row: &[u8]) -> io::Result<Option<Bytes>> {
        self.packed.get(self.txn, row)
    }

    /// The rows of one object from `start` up to `end`.
    pub(super) fn object_rows(&self, start: &[u8], end: &[u8]) -> Scan<'_> {
        self.packed.scan(self.txn, self.area, start, end)
    }

    pub(super) fn put_object_row(&mut self, row: impl Into<Bytes>, value: impl Into<Bytes>) {
        self.packed.write(self.txn, self.area, row.into(), Some(value.into()));
    }

    pub(super) fn delete_object_row(&mut self, row: impl Into<Bytes>) {
        self.packed.write(self.txn, self.area, row.into(), None);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rand::{RngExt, SeedableRng, rngs::SmallRng};
    use shardwright_rows::{MemoryRows, Rows, Txn};

    use super::*;
    use crate::{
        commands::call,
        data::{read_stats, text::PIECE_BYTES},
        resp::Reply,
    };

    /// `K` is a key, `M` an element of any length, and `N` a small number.
    const COMMANDS: &str = "HSET K M M M M,HDEL K M M,HGETALL K,HSCAN K 0 COUNT 2,HRANDFIELD K N,RPUSH K M M M,LPOP K N,\
        LSET K N M,LRANGE K 0 -1,LMOVE K K LEFT RIGHT,SADD K M M M,SPOP K N,SMOVE K K M,SUNIONSTORE K K K,SMEMBERS K,\
        ZADD K N M N M,ZPOPMIN K N,ZREM K M,ZRANGESTORE K K 0 N,ZRANGE K 0 -1 WITHSCORES,ZSCAN K 0,XADD K * M M,\
        XRANGE K - +,SETRANGE K 5000 M,STRLEN K,COPY K K REPLACE,RENAME K K,EXPIRE K 100,SORT K ALPHA STORE K,DEL K";

    fn run(txn: &mut Txn, args: &[Bytes]) -> Reply {
        let mut space = Keyspace::new(txn, 1, 1);
        let reply = call(&mut space, args).unwrap();
        space.sweep(&mut { usize::MAX }).unwrap();
        space.finish();
        reply
    }

    fn object_rows(txn: &Txn) -> usize {
        let [start, end] = [0, u64::MAX].map(|id| layout::row(1, RowKind::Objects, id, &[]));
        txn.scan(&start, &end).count()
    }

    #[test]
    fn a_sorted_set_is_one_row_until_it_outgrows_a_page_and_keeps_its_scores_either_way() {
        for (digits, most_in_a_page) in [(50, 24), (200, 9), (3000, 0)] {
            let mut txn = Txn::at_level(Arc::new(MemoryRows::default()), Level::THREE);
            let member = |number: usize| format!("{number:0digits$}");
            let mut send = |words: String| {
                let reply =
                    run(&mut txn, &words.split(' ').map(|it| it.to_owned().into()).collect::<Vec<_>>());
                (reply, object_rows(&txn))
            };
            for count in 1..=30 {
                let (_, rows) = send(format!("ZADD z {count} {}", member(count)));
                assert!(if count <= most_in_a_page { rows <= 1 } else { rows > count });
                send("ZRANGESTORE copy z 0 -1".into());
                for (key, number) in (1..=count + 1).flat_map(|it| [("z", it), ("copy", it)]) {
                    let score = if number <= count { Reply::Double(number as f64) } else { Reply::Null };
                    assert_eq!(send(format!("ZSCORE {key} {}", member(number))).0, score);
                }
                send("DEL copy".into());
            }
            assert_eq!(send("ZPOPMIN z 30".into()).1, 0);
        }
    }

    #[test]
    fn a_hash_is_packed_up_to_four_kilobytes() {
        let mut txn = Txn::at_level(Arc::new(MemoryRows::default()), Level::THREE);
        let rows = ["a", "b", "c", "d", "e"].map(|field| {
            run(&mut txn, &["HSET".into(), "h".into(), field.into(), vec![7; 1000].into()]);
            object_rows(&txn)
        });
        assert_eq!(rows, [0, 0, 0, 0, 5]);
    }

    #[test]
    fn only_a_very_long_string_is_left_to_the_sweeper() {
        for (bytes, unlinked) in [(5000, 0), (2 * PIECE_BYTES, 0), (256 << 10, 0), ((256 << 10) + 1, 1)] {
            let mut txn = Txn::at_level(Arc::new(MemoryRows::default()), Level::THREE);
            let mut space = Keyspace::new(&mut txn, 1, 1);
            for value in [vec![7; bytes], vec![7]] {
                call(&mut space, &["SET".into(), "k".into(), value.into()]).unwrap();
            }
            assert_eq!(space.stats().unwrap().unlinked, unlinked);
            assert_eq!(object_rows(&txn) == 0, unlinked == 0);
        }
    }

    #[test]
    fn a_long_string_takes_over_the_rows_of_the_one_before_and_shows_none_of_its_bytes() {
        const GROWN: usize = 50 * PIECE_BYTES;
        for (level, objects) in [(Level::TWO, 5), (Level::THREE, 2)] {
            let mut rows = MemoryRows::default();
            // Only the last is shorter than the one before by more than a few pieces.
            for (byte, pieces) in (1..).zip([3, 1, 40, 30, 2]) {
                let mut value = vec![byte; pieces * PIECE_BYTES - 100 * usize::from(byte)];
                let mut txn = Txn::at_level(Arc::new(rows.clone()), level);
                run(&mut txn, &["SET".into(), "k".into(), value.clone().into()]);
                rows.apply(&txn.into_changes());

                let mut txn = Txn::at_level(Arc::new(rows.clone()), level);
                assert_eq!(object_rows(&txn), pieces);
                run(&mut txn, &["SETRANGE".into(), "k".into(), (GROWN - 1).to_string().into(), "\0".into()]);
                value.resize(GROWN, 0);
                assert!(run(&mut txn, &["GET".into(), "k".into()]) == Reply::Bulk(value.into()));
            }
            assert_eq!(read_stats(&rows, 1).unwrap().last_object, objects);
        }
    }

    #[test]
    fn packed_collections_answer_as_those_with_real_rows_do_and_leave_none_behind() {
        let commands: Vec<_> = COMMANDS.split(',').collect();
        let mut saved_rows = 0;
        for seed in 0..30 {
            let mut rng = SmallRng::seed_from_u64(seed);
            let [mut plain, mut packed] =
                [Level::TWO, Level::THREE].map(|it| Txn::at_level(Arc::new(MemoryRows::default()), it));
            for _ in 0..400 {
                let command = commands[rng.random_range(0..commands.len())];
                let word = |word| match (word, rng.random_range(0..12usize)) {
                    ("K", number) => format!("k{}", number % 4),
                    ("M", number) => {
                        number.to_string().repeat(1 + number.pow(3) / if seed % 2 == 0 { 8 } else { 2 })
                    }
                    ("N", number) => (number % 4).to_string(),
                    _ => word.to_owned(),
                };
                let args: Vec<_> = command.split(' ').map(word).map(Bytes::from).collect();
                assert_eq!(run(&mut packed, &args), run(&mut plain, &args), "seed {seed}: {args:?}");
                saved_rows += object_rows(&plain) - object_rows(&packed);
            }
            run(&mut packed, &["DEL", "k0", "k1", "k2", "k3"].map(Bytes::from));
            assert_eq!(object_rows(&packed), 0, "seed {seed}");
        }
        assert!(saved_rows > 0);
    }
}
