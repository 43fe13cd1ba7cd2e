//! The rows of an object, wherever they are.
//!
//! From feature level 3, a small hash, list, set or sorted set has its rows *packed* into its key's record. So it is read
//! and written as one row, and deleting it leaves nothing to sweep. Once it outgrows that, its rows become real ones for
//! good. The code of each type sees no difference.
//!
//! Packed rows are in order. Each has two 16-bit lengths, the part of its key after the object's id, and its value.

use std::{collections::BTreeMap, io, iter};

use bytes::{Buf, BufMut, Bytes};
use shardwright_rows::{Level, Row, Rows, Scan};

use super::{
    failure::{Result, refuse},
    keyspace::Keyspace,
    layout::{self, RowKind},
};
use crate::{
    limits::MAX_REPLY_BYTES,
    pb::{Record, record::Value},
};

const MAX_PACKED_BYTES: usize = 1 << 10;

/// The packed objects that the current command has looked up or made.
#[derive(Default)]
pub(super) struct Packed {
    /// By id. `None` once an object has real rows.
    objects: BTreeMap<u64, Option<Bytes>>,
    looked_up_bytes: usize,
}

fn unpack(mut packed: Bytes) -> impl Iterator<Item = Row> {
    iter::from_fn(move || {
        let (key, value) = (packed.try_get_u16().ok()?, packed.try_get_u16().ok()?);
        Some((packed.split_to(key.into()), packed.split_to(value.into())))
    })
}

/// Where the row with `key` is or would be, and where its value starts if it exists.
fn place_of(packed: &[u8], key: &[u8]) -> (std::ops::Range<usize>, Option<usize>) {
    let mut start = 0;
    while let Some(mut lengths) = packed.get(start..start + 4) {
        let value = start + 4 + usize::from(lengths.get_u16());
        let end = value + usize::from(lengths.get_u16());
        match packed[start + 4..value].cmp(key) {
            std::cmp::Ordering::Less => start = end,
            std::cmp::Ordering::Equal => return (start..end, Some(value)),
            std::cmp::Ordering::Greater => break,
        }
    }
    (start..start, None)
}

impl Keyspace<'_> {
    /// Call this between commands.
    pub fn forget_objects(&mut self) {
        self.packed = Packed::default();
    }

    pub(super) fn look_up_object(&mut self, record: &Record) -> Result<()> {
        if let Some(id) = record.value.as_ref().and_then(Value::object).filter(|_| !record.packed.is_empty())
        {
            let Packed { objects, looked_up_bytes } = &mut self.packed;
            objects.entry(id).or_insert_with(|| {
                *looked_up_bytes += record.packed.len();
                Some(record.packed.clone())
            });
        }
        if self.packed.looked_up_bytes > MAX_REPLY_BYTES {
            return refuse("ERR the command would hold more than the limit of 256 MiB; name fewer keys");
        }
        Ok(())
    }

    pub(super) fn new_object(&mut self) -> io::Result<u64> {
        let stats = self.stats()?;
        stats.last_object += 1;
        let id = stats.last_object;
        if self.level() >= Level::THREE {
            self.packed.objects.insert(id, Some(Bytes::new()));
        }
        Ok(id)
    }

    /// What goes into the record beside `value`.
    pub(super) fn pack(&mut self, value: &Value) -> io::Result<Bytes> {
        let Some((id, packed)) = value.object().and_then(|id| Some((id, self.packed_rows(id)?.clone())))
        else {
            return Ok(Bytes::new());
        };
        if matches!(value, Value::LongText(_) | Value::Stream(_)) {
            self.spill(id, packed);
            return Ok(Bytes::new());
        }
        self.note_level(Level::THREE).map(|()| packed)
    }

    /// Lets go of the object of a record that is being replaced. Tells whether it has real rows.
    pub(super) fn release_object(&mut self, id: u64, record: &Record) -> bool {
        self.packed.looked_up_bytes = self.packed.looked_up_bytes.saturating_sub(record.packed.len());
        self.packed.objects.remove(&id).map_or(record.packed.is_empty(), |packed| packed.is_none())
    }

    fn packed_rows(&self, id: u64) -> Option<&Bytes> {
        self.packed.objects.get(&id)?.as_ref()
    }

    fn spill(&mut self, id: u64, packed: Bytes) {
        unpack(packed)
            .for_each(|(key, value)| self.txn.put(layout::row(self.area, RowKind::Objects, id, &key), value));
        self.packed.objects.insert(id, None);
    }

    pub(super) fn object_row(&self, row: &[u8]) -> io::Result<Option<Bytes>> {
        let (id, key) = layout::split(row);
        let Some(packed) = self.packed_rows(id) else { return self.txn.get(row) };
        self.txn.spend(1)?;
        let (place, value) = place_of(packed, key);
        Ok(value.map(|start| packed.slice(start..place.end)))
    }

    /// The rows of one object from `start` up to `end`.
    pub(super) fn object_rows(&self, start: &[u8], end: &[u8]) -> Scan<'_> {
        let id = layout::split(start).0;
        let Some(packed) = self.packed_rows(id) else { return self.txn.scan(start, end) };
        let rows = unpack(packed.clone())
            .map(|(key, value)| (Bytes::from(layout::row(self.area, RowKind::Objects, id, &key)), value));
        Box::new(
            rows.filter(|(row, _)| (start..end).contains(&&row[..])).collect::<Vec<_>>().into_iter().map(Ok),
        )
    }

    pub(super) fn put_object_row(&mut self, row: impl Into<Bytes>, value: impl Into<Bytes>) {
        self.write_object_row(row.into(), Some(value.into()));
    }

    pub(super) fn delete_object_row(&mut self, row: impl Into<Bytes>) {
        self.write_object_row(row.into(), None);
    }

    fn write_object_row(&mut self, row: Bytes, value: Option<Bytes>) {
        let (id, key) = layout::split(&row);
        if let Some(old) = self.packed_rows(id).cloned() {
            let place = place_of(&old, key).0;
            let bytes =
                old.len() - place.len() + value.as_ref().map_or(0, |value| 4 + key.len() + value.len());
            if bytes <= MAX_PACKED_BYTES {
                let mut new = Vec::with_capacity(bytes);
                new.put_slice(&old[..place.start]);
                if let Some(value) = value {
                    [key.len(), value.len()].into_iter().for_each(|length| new.put_u16(length as u16));
                    new.put(key.chain(value));
                }
                new.put_slice(&old[place.end..]);
                self.packed.objects.insert(id, Some(new.into()));
                return;
            }
            self.spill(id, old);
        }
        match value {
            Some(value) => self.txn.put(row, value),
            None => self.txn.delete(row),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rand::{RngExt, SeedableRng, rngs::SmallRng};
    use shardwright_rows::{MemoryRows, Txn};

    use super::*;
    use crate::{commands::call, resp::Reply};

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
                    ("M", number) => number.to_string().repeat(1 + number.pow(3) / 8),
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
