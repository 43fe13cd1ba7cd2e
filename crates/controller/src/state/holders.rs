//! Each shard's last few changes of holder. They are a ring of rows, so a change writes one row and reads none.

use std::io;

use prost::Message;
use shardwright_placement::Shard;
use shardwright_proto::v1::HolderChange;
use shardwright_replica::{Rows, Txn, decode};

use super::keys::{self, RowKind};

const KEPT: u32 = 16;

fn key(map: u64, shard: Shard, number: u32) -> Vec<u8> {
    [keys::row(map, RowKind::Holders, &shard.to_be_bytes()), vec![(number % KEPT) as u8]].concat()
}

/// `number` counts the shard's changes, from 0.
pub(crate) fn record(txn: &mut Txn, map: u64, shard: Shard, number: u32, change: &HolderChange) {
    txn.put(key(map, shard, number), change.encode_to_vec());
}

/// For a shard that is gone after `count` changes, so that the next with its number starts with none.
pub(crate) fn forget(txn: &mut Txn, map: u64, shard: Shard, count: u32) {
    (0..count.min(KEPT)).for_each(|number| txn.delete(key(map, shard, number)));
}

/// Newest first. The shard has had `count` changes.
pub(crate) fn read(rows: &dyn Rows, map: u64, shard: Shard, count: u32) -> io::Result<Vec<HolderChange>> {
    let numbers = (count.saturating_sub(KEPT)..count).rev();
    numbers
        .filter_map(|number| rows.get(&key(map, shard, number)).transpose())
        .map(|row| decode(row?))
        .collect()
}
