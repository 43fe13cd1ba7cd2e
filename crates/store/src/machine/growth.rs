//! Divides the group's shards when their map has grown. Each child has its parent's record, and so shares its areas.

use std::{
    collections::{BTreeMap, btree_map},
    io,
    ops::Range,
    sync::Arc,
};

use prost::Message;
use shardwright_placement::{
    Growth, Shard,
    keys::{SLOTS, slots_of_shard},
};
use shardwright_redis::data::{Keyspace, layout, read_stats, records};
use shardwright_replica::{Level, Rows, Txn};

use super::state::State;
use crate::pb::{self, Areas};

impl State {
    pub(super) fn grow(&mut self, txn: &mut Txn, shards: u32) -> Result<(), &'static str> {
        let binding = self.meta.binding.as_mut().ok_or("it has no map yet")?;
        if shards <= binding.shards {
            return Ok(());
        }
        let growth =
            Growth::checked(binding.shards, shards).or(Err("its shards do not divide into that many"))?;
        if binding.standalone || txn.level() < Level::THREE {
            return Err("it is a standalone store, or its upgrade is not finished");
        }
        binding.shards = shards;
        let parents =
            std::mem::replace(&mut self.shards, Arc::new(vec![pb::Shard::default(); shards as usize]));
        for (number, mut parent) in (0..).zip(parents.iter().copied()) {
            // Any copy that is still coming has been called off.
            txn.delete(layout::next_chunk(number));
            txn.delete(layout::copy_cursor(number));
            let staged = parent.staged.iter_mut().flat_map(|staged| &mut staged.areas);
            parent.live.iter_mut().chain(staged).for_each(|areas| areas.is_shared = true);
            growth.children(number).for_each(|child| self.put_shard(txn, child, parent));
        }
        let topology = Arc::make_mut(&mut self.topology);
        topology.holders = repeated(&topology.holders, growth);
        topology.epochs = repeated(&topology.epochs, growth);
        txn.put(layout::TOPOLOGY, topology.encode_to_vec());
        Ok(())
    }

    pub fn slots_of(&self, shard: Shard) -> Range<u16> {
        slots_of_shard(shard, self.shards.len() as u32)
    }

    /// Lets go of one of a shard's areas. One that a sibling still uses only loses the shard's keys.
    pub(super) fn leave_area(
        &mut self,
        txn: &mut Txn,
        shard: Shard,
        area: u64,
        has_keys: bool,
    ) -> io::Result<()> {
        let mut others = (0..)
            .zip(self.shards.iter())
            .filter(|&(other, _)| other != shard)
            .flat_map(|(_, it)| it.live.into_iter().chain(it.staged.and_then(|staged| staged.areas)));
        if !others.any(|areas| [areas.keys, areas.retries].contains(&area)) {
            self.drop_area(txn, area);
        } else if has_keys {
            let mut space = Keyspace::new(txn, area, 0);
            space.note_departure(&self.slots_of(shard))?;
            space.finish();
        }
        Ok(())
    }

    /// The keys and the bytes that each served area has, of the shards that are served from it.
    pub fn sizes(&self, rows: &dyn Rows) -> io::Result<BTreeMap<u64, (u64, u64)>> {
        // For each area: its totals, less the keys before this slot that are not served from it.
        let mut sizes = BTreeMap::<u64, ((u64, u64), Option<u16>)>::new();
        let discount = |area, (keys, bytes): &mut (u64, u64), slots: Range<u16>| {
            let others = (!slots.is_empty()).then(|| records(rows, area, layout::positions(&slots)));
            others.into_iter().flatten().try_for_each(|record| {
                let (_, key, record) = record?;
                (*keys, *bytes) =
                    (*keys - 1, *bytes - key.len() as u64 - record.value.map_or(0, |it| it.bytes()));
                io::Result::Ok(())
            })
        };
        for (shard, Areas { keys: area, is_shared, .. }) in self.served() {
            if let btree_map::Entry::Vacant(size) = sizes.entry(area) {
                let stats = read_stats(rows, area)?;
                size.insert(((stats.keys, stats.bytes), is_shared.then_some(0)));
            }
            if let Some((size, Some(next))) = sizes.get_mut(&area) {
                let slots = self.slots_of(shard);
                discount(area, size, std::mem::replace(next, slots.end)..slots.start)?;
            }
        }
        let finish = |(area, (mut size, next)): (u64, (_, Option<u16>))| {
            discount(area, &mut size, next.unwrap_or(SLOTS as u16)..SLOTS as u16).map(|()| (area, size))
        };
        sizes.into_iter().map(finish).collect()
    }
}

pub(crate) fn repeated<T: Clone>(parents: &[T], growth: Growth) -> Vec<T> {
    parents.iter().flat_map(|it| std::iter::repeat_n(it.clone(), growth.factor() as usize)).collect()
}
