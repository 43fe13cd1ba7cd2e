//! One group's line in the ledger, with indexes of the shards that concern it.

use imbl::{OrdMap, OrdSet};
use shardwright_placement::{Name, Shard};
use shardwright_proto::{
    model::{Health, Place},
    stored,
};

use super::entry::GroupPair;

/// A group stays here, with its addresses, for as long as it is in the config, has a process, or holds or owes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct GroupState {
    pub record: stored::GroupRecord,
    /// Its weight in the newest config, if it is in it.
    pub weight: Option<u32>,
    /// Its pending orders, by number.
    pub(super) orders: OrdMap<u64, Shard>,
    /// The shards that it holds, gives, takes or owes a drop for.
    pub(super) shards: OrdSet<Shard>,
    /// Its hand-offs that count toward a cap, with the group at the other end.
    pub(super) in_flight: OrdMap<Shard, Option<Name>>,
    /// How many shards are being granted to it with no source.
    pub(super) grants: usize,
    /// The shards that wait to leave it or to come to it.
    pub(super) waiting: OrdSet<(GroupPair, Shard)>,
}

impl GroupState {
    pub fn place(&self) -> Place {
        match self.weight {
            Some(_) => Place::Joined,
            None if self.shards.is_empty() => Place::Left,
            None => Place::Leaving,
        }
    }

    pub fn health(&self) -> Health {
        match self.record {
            stored::GroupRecord { restarting: true, .. } => Health::Restarting,
            stored::GroupRecord { incarnation: 0, .. } => Health::Unattached,
            stored::GroupRecord { silent: true, .. } => Health::Silent,
            _ => Health::Up,
        }
    }

    /// Whether it has a process that is not answering. A group that a script drives is never down.
    pub fn is_down(&self) -> bool {
        matches!(self.health(), Health::Restarting | Health::Silent)
    }

    pub fn order_count(&self) -> usize {
        self.orders.len()
    }

    pub fn has_shards(&self) -> bool {
        !self.shards.is_empty()
    }

    pub fn has_handoffs_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }
}
