//! The part of the state that is kept in memory: which shards are here, where the others are, and the scripts.

use std::{collections::BTreeSet, io, sync::Arc};

use bytes::Bytes;
use prost::Message;
use shardwright_host::{Bug, blocking};
use shardwright_placement::{Shard, keys::shard_of_slot};
use shardwright_redis::data::{layout, read_stats};
use shardwright_replica::{Rows, Txn, View, decode, disk::MemoryRows, prefix_end};

use crate::pb::{self, Areas};

#[derive(Clone, Default)]
pub(crate) struct State {
    pub meta: pb::Meta,
    pub head: Option<pb::Head>,
    pub chain_ends: Arc<pb::ChainEnds>,
    /// Empty until the group is bound to a map.
    pub shards: Arc<Vec<pb::Shard>>,
    pub topology: Arc<pb::Topology>,
    /// By digest.
    pub scripts: imbl::OrdMap<String, pb::Script>,
    /// By name.
    pub libraries: imbl::OrdMap<String, pb::Library>,
}

/// The state and its rows as of one log index.
pub(crate) struct Snapshot {
    pub state: State,
    pub rows: View,
    pub index: u64,
    /// The time that decides which keys have expired.
    pub unix_millis: u64,
}

impl Default for Snapshot {
    fn default() -> Self {
        Self { state: State::default(), rows: Arc::new(MemoryRows::default()), index: 0, unix_millis: 0 }
    }
}

impl Snapshot {
    /// [`State::totals`], for callers that share their thread with others.
    pub fn totals(&self) -> io::Result<(u64, u64)> {
        blocking(|| self.state.totals(&*self.rows))
    }

    /// The same with no scan, so it counts the keys that siblings have left in a shared area until those are swept.
    pub fn stored_totals(&self) -> io::Result<(u64, u64)> {
        let areas: BTreeSet<_> = self.state.served().map(|(_, areas)| areas.keys).collect();
        let add =
            |(keys, bytes), area| read_stats(&*self.rows, area).map(|it| (keys + it.keys, bytes + it.bytes));
        blocking(|| areas.into_iter().try_fold((0, 0), add))
    }
}

impl pb::Shard {
    /// Its live copy, if that is being served.
    pub fn served(&self) -> Option<Areas> {
        self.live.filter(|_| self.serving != 0)
    }

    /// Once it is frozen for the hand-off at `epoch`: its time then.
    pub fn frozen_at(&self, epoch: u64) -> Option<u64> {
        let is_frozen = self.released != 0 && Bug::IgnoreEpoch.passes(self.released == epoch);
        self.live.filter(|_| is_frozen).map(|live| live.clock_floor)
    }

    /// Whether this group has a whole copy that it does not serve: one that it has released, or is about to acquire.
    pub fn is_between_groups(&self) -> bool {
        self.live != self.served() || self.staged.is_some_and(|staged| staged.sealed)
    }
}

impl State {
    pub fn load(rows: &dyn Rows) -> io::Result<Self> {
        let mut state = Self::default();
        for row in rows
            .scan(layout::META, layout::DROPPED)
            .chain(rows.scan(layout::SCRIPTS, &prefix_end(layout::CHAIN_ENDS)))
        {
            let (key, value) = row?;
            state.note_row(&key, Some(&value))?;
        }
        Ok(state)
    }

    /// Takes in a row that was written or deleted, if it is one of those that are kept in memory.
    pub(super) fn note_row(&mut self, key: &[u8], value: Option<&[u8]>) -> io::Result<()> {
        // A slice would keep its whole log entry in memory.
        let copy = || Bytes::copy_from_slice(value.unwrap_or_default());
        match key.split_at_checked(1).unwrap_or_default() {
            (layout::META, _) => {
                self.meta = decode(copy())?;
                let count = self.meta.binding.map_or(0, |binding| binding.shards as usize);
                if self.shards.len() != count {
                    self.shards = Arc::new(vec![pb::Shard::default(); count]);
                }
            }
            (layout::SHARDS, number) => {
                let shards = Arc::make_mut(&mut self.shards);
                let shard =
                    number.first_chunk().and_then(|it| shards.get_mut(u32::from_be_bytes(*it) as usize));
                *shard.ok_or_else(|| io::Error::other("a stored shard is not in the map"))? = decode(copy())?;
            }
            (layout::TOPOLOGY, _) => self.topology = Arc::new(decode(copy())?),
            (layout::SCRIPTS, digest) => {
                let digest = String::from_utf8_lossy(digest).into_owned();
                match value {
                    Some(_) => self.scripts.insert(digest, decode(copy())?),
                    None => self.scripts.remove(&digest),
                };
            }
            (layout::LIBRARIES, name) => {
                let name = String::from_utf8_lossy(name).into_owned();
                match value {
                    Some(_) => self.libraries.insert(name, decode(copy())?),
                    None => self.libraries.remove(&name),
                };
            }
            (layout::HEAD, _) => self.head = Some(decode(copy())?),
            (layout::CHAIN_ENDS, _) => self.chain_ends = Arc::new(decode(copy())?),
            _ => {}
        }
        Ok(())
    }

    pub fn map_id(&self) -> u64 {
        self.meta.binding.map_or(0, |binding| binding.map_id)
    }

    pub fn is_standalone(&self) -> bool {
        self.meta.binding.is_some_and(|binding| binding.standalone)
    }

    /// The copy that `slot` lies in, and its epoch, if it is served here.
    pub fn served_copy(&self, slot: u32) -> Option<(Areas, u64)> {
        let (_, shard) = self.shard_of(slot as u16)?;
        Some((shard.served()?, shard.serving))
    }

    /// The shard that `slot` lies in, once the group knows its map.
    pub fn shard_of(&self, slot: u16) -> Option<(Shard, &pb::Shard)> {
        let number = shard_of_slot(slot, self.shards.len() as u32);
        Some((number, self.shards.get(number as usize)?))
    }

    pub fn served(&self) -> impl Iterator<Item = (Shard, Areas)> {
        (0..).zip(self.shards.iter()).filter_map(|(number, shard)| Some((number, shard.served()?)))
    }

    /// The keys and the bytes that the group serves.
    pub fn totals(&self, rows: &dyn Rows) -> io::Result<(u64, u64)> {
        Ok(self.sizes(rows)?.values().fold((0, 0), |(keys, bytes), size| (keys + size.0, bytes + size.1)))
    }

    /// What is known of a group's nodes.
    pub fn group(&self, name: &str) -> Option<&pb::Report> {
        self.topology.groups.iter().find(|report| report.store_group == name)
    }

    /// The group that the controller last named as a shard's holder, and the epoch of that grant.
    pub fn holder(&self, shard: Shard) -> Option<(&pb::Report, u64)> {
        let pb::Topology { groups, holders, epochs, .. } = &*self.topology;
        let place = (*holders.get(shard as usize)? as usize).checked_sub(1)?;
        Some((groups.get(place)?, *epochs.get(shard as usize)?))
    }

    /// The shards with a copy here that is not served, and that the routes have since granted at a higher epoch.
    pub fn superseded(&self) -> impl Iterator<Item = (Shard, &pb::Shard)> {
        (0..).zip(self.shards.iter()).filter(|&(number, shard)| {
            (shard.live != shard.served() || shard.staged.is_some())
                && self.holder(number).is_some_and(|(_, epoch)| epoch > shard.epoch)
        })
    }

    /// The epoch at which each shard is served here, or 0.
    pub fn epochs(&self) -> Vec<u64> {
        self.shards.iter().map(|shard| shard.serving).collect()
    }

    pub(super) fn put_shard(&mut self, txn: &mut Txn, number: Shard, shard: pb::Shard) {
        txn.put(layout::shard(number), shard.encode_to_vec());
        Arc::make_mut(&mut self.shards)[number as usize] = shard;
    }

    pub(super) fn new_area(&mut self) -> u64 {
        self.meta.last_area += 1;
        self.meta.last_area
    }

    /// Leaves an area to the sweeper.
    pub(super) fn drop_area(&mut self, txn: &mut Txn, area: u64) {
        txn.put(layout::dropped(area), Vec::new());
        self.meta.dropped_areas += 1;
    }
}
