//! Looks at a group's rows from outside a running node.

use std::{collections::BTreeMap, io};

use prost::Message;
use shardwright_replica::{Rows, Txn, prefix_end};

use super::state::State;
use crate::{data::layout, pb};

/// What a group's rows hold.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Census {
    /// The shards that it serves, with their epochs.
    pub served: BTreeMap<u32, u64>,
    /// Whether it has any row of a copy that it does not serve: staged, frozen or not yet swept.
    pub has_leftovers: bool,
}

pub fn census(rows: &dyn Rows) -> io::Result<Census> {
    let state = State::load(rows)?;
    let served = state.served().map(|(number, _)| (number, state.shards[number as usize].serving)).collect();
    let mut areas: Vec<_> = state.served().flat_map(|(_, areas)| [areas.keys, areas.retries]).collect();
    areas.sort_unstable();
    let starts =
        [0].into_iter().chain(areas.iter().map(|area| area + 1)).map(|area| layout::in_area(area, &[]));
    let ends = areas.iter().map(|&area| layout::in_area(area, &[])).chain([prefix_end(layout::AREAS)]);
    let has_leftovers = starts.zip(ends).any(|(start, end)| rows.scan(&start, &end).next().is_some());
    Ok(Census { served, has_leftovers })
}

/// Readies restored rows to be a new group's state. It serves nothing until the controller grants it its shards.
///
/// A backup has a served copy of every shard, so its frozen ones go. Elsewhere a frozen copy may be the only one.
pub(crate) fn prepare_restored(txn: &mut Txn, is_backup: bool) -> io::Result<()> {
    let mut state = State::load(txn)?;
    for (number, shard) in
        (0..).zip(state.shards.clone().iter()).filter(|(_, shard)| **shard != pb::Shard::default())
    {
        state.discard(txn, shard.staged.and_then(|staged| staged.areas));
        let restored = shard.serving.max(shard.restored);
        let mut live = shard.live;
        state.discard(txn, live.take_if(|_| is_backup && restored == 0));
        state.put_shard(txn, number, pb::Shard { serving: 0, restored, staged: None, live, ..*shard });
    }
    txn.delete(layout::TOPOLOGY);
    txn.put(layout::META, state.meta.encode_to_vec());
    Ok(())
}
