//! Deletes the rows of compacted history and deleted maps, in such a way that no log entry is slow to apply.
//!
//! From feature level 2, a range is dropped at once. At level 1 it is queued, and deleted a chunk at a time.

use std::io;

use prost::Message;
use shardwright_proto::stored;
use shardwright_replica::{Level, Rows, Txn, decode, successor};

use super::keys;

const SWEEP_BYTES: usize = 256 << 10;

/// Deletes or queues the rows from `start` up to `end`, which nothing will read or write again.
pub(crate) fn discard(txn: &mut Txn, meta: &mut stored::Meta, start: Vec<u8>, end: Vec<u8>) {
    if txn.level() >= Level::TWO {
        return txn.drop_range(start, end);
    }
    let garbage = stored::Garbage { start: start.into(), end: end.into() };
    txn.put(keys::garbage(meta.garbage_end), garbage.encode_to_vec());
    meta.garbage_end += 1;
}

/// Deletes up to about `SWEEP_BYTES` of the oldest queued range.
pub(crate) fn sweep(txn: &mut Txn, meta: &mut stored::Meta) -> io::Result<()> {
    let key = keys::garbage(meta.garbage_start);
    let Some(mut garbage) = txn.get(&key)?.map(decode::<stored::Garbage>).transpose()? else { return Ok(()) };
    let rows = txn.chunk(&garbage.start, &garbage.end, SWEEP_BYTES)?;
    match rows.last() {
        Some((last, _)) => {
            garbage.start = successor(last).into();
            txn.put(key, garbage.encode_to_vec());
        }
        None => {
            txn.delete(key);
            meta.garbage_start += 1;
        }
    }
    rows.into_iter().for_each(|(key, _)| txn.delete(key));
    Ok(())
}
