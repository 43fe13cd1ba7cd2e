//! What a restore changes in a group's rows.

use std::io;

use prost::Message;
use shardwright_replica::Txn;

use super::state::State;
use crate::{data::layout, pb};

/// Readies restored rows to be a new group's state. It serves nothing until the controller grants it its shards.
///
/// A backup has a served copy of every shard, so its frozen ones go. Elsewhere a frozen copy may be the only one.
pub(crate) fn prepare_restored(txn: &mut Txn, is_backup: bool) -> io::Result<()> {
    let mut state = State::load(txn)?;
    for (number, shard) in
        (0..).zip(state.shards.clone().iter()).filter(|(_, shard)| **shard != pb::Shard::default())
    {
        state.discard(txn, number, shard.staged.and_then(|staged| staged.areas))?;
        let restored = shard.serving.max(shard.restored);
        let mut live = shard.live;
        state.discard(txn, number, live.take_if(|_| is_backup && restored == 0))?;
        state.put_shard(txn, number, pb::Shard { serving: 0, restored, staged: None, live, ..*shard });
    }
    state.forget_head(txn);
    txn.delete(layout::TOPOLOGY);
    txn.put(layout::META, state.meta.encode_to_vec());
    Ok(())
}
