//! Looks at a group's rows from outside a running node.

use std::{collections::BTreeMap, io};

use shardwright_redis::data::{layout, read_stats};
use shardwright_replica::{Rows, prefix_end};

use super::state::State;

/// What a group's rows hold.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Inventory {
    /// How many shards it knows its map to have.
    pub shards: u32,
    /// The shards that it serves, with their epochs.
    pub served: BTreeMap<u32, u64>,
    /// Whether it has any row of a copy that it does not serve: staged, frozen or not yet swept.
    pub has_leftovers: bool,
}

pub fn inventory(rows: &dyn Rows) -> io::Result<Inventory> {
    let state = State::load(rows)?;
    let served = state.served().map(|(number, _)| (number, state.shards[number as usize].serving)).collect();
    let mut areas: Vec<_> = state.served().flat_map(|(_, areas)| [areas.keys, areas.retries]).collect();
    areas.sort_unstable();
    areas.dedup();
    let starts =
        [0].into_iter().chain(areas.iter().map(|area| area + 1)).map(|area| layout::in_area(area, &[]));
    let ends = areas.iter().map(|&area| layout::in_area(area, &[])).chain([prefix_end(layout::AREAS)]);
    let mut has_leftovers = starts.zip(ends).any(|(start, end)| rows.scan(&start, &end).next().is_some());
    for (area, (keys, _)) in state.sizes(rows)? {
        has_leftovers |= read_stats(rows, area)?.keys > keys;
    }
    Ok(Inventory { shards: state.shards.len() as u32, served, has_leftovers })
}
