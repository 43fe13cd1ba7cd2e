//! What a restore changes in a group's rows.

use std::{io, mem::swap};

use prost::Message;
use shardwright_redis::data::layout;
use shardwright_replica::Txn;

use super::state::State;
use crate::pb;

/// What becomes of the whole copies that a group has and does not serve, because a hand-off was under way.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Leftovers {
    /// A backup file has a served copy of every shard.
    Drop,
    /// In a surviving node, a released copy may be the only one, and an operator can claim it.
    Keep,
    /// Archives are cut at any moment, so the group claims them, and the controller picks the newest.
    Claim,
}

/// Readies restored rows to be a new group's state. It serves nothing until the controller grants it its shards.
pub(crate) fn prepare_restored(txn: &mut Txn, leftovers: Leftovers) -> io::Result<()> {
    let mut state = State::load(txn)?;
    for (number, shard) in
        (0..).zip(state.shards.clone().iter()).filter(|(_, shard)| **shard != pb::Shard::default())
    {
        let pb::Shard { mut live, staged, .. } = *shard;
        state.discard_staged(txn, number, staged.filter(|it| !it.sealed))?;
        let mut unwanted = staged.filter(|it| it.sealed).and_then(|it| it.areas);
        let mut restored = shard.serving.max(shard.restored);
        if leftovers == Leftovers::Claim {
            // Just below the hand-off's epoch, so it beats any earlier holder, and yields to a target that has served.
            if let Some(staged) = staged.filter(|it| it.sealed && it.epoch > restored.max(shard.released)) {
                swap(&mut live, &mut unwanted);
                restored = staged.epoch - 1;
            } else if live.is_some() && restored == 0 {
                restored = shard.released.saturating_sub(1);
            }
        }
        state.discard(txn, number, unwanted)?;
        state.discard(txn, number, live.take_if(|_| leftovers == Leftovers::Drop && restored == 0))?;
        state.put_shard(txn, number, pb::Shard { serving: 0, restored, staged: None, live, ..*shard });
    }
    state.end_chain(txn);
    txn.delete(layout::TOPOLOGY);
    txn.put(layout::META, state.meta.encode_to_vec());
    Ok(())
}
