//! The ledger's record of one group, with indexes of the shards that concern it.
//!
//! Only `record` is stored. The weight comes from the config, and the indexes are rebuilt from the shards' entries.

use imbl::{OrdMap, OrdSet};
use shardwright_placement::{Name, Shard};
use shardwright_proto::{
    model::{Health, Place},
    stored,
};

use super::entry::GroupPair;

/// The ledger keeps a group, with its addresses, for as long as the group is in the config, has a process attached or
/// restarting, or has a part in any shard.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct GroupState {
    pub record: stored::GroupRecord,
    /// Its weight in the newest config, if it is in it.
    pub weight: Option<u32>,
    /// Its pending orders, by number.
    pub(super) orders: OrdMap<u64, Shard>,
    /// The shards that it holds, gives, takes, follows or owes a drop for.
    pub(super) shards: OrdSet<Shard>,
    /// Its hand-offs that have a source group, each with the group at the other end. Only these can count toward
    /// `max_handoffs`.
    pub(super) in_flight: OrdMap<Shard, Option<Name>>,
    /// How many hand-offs to it have no source group.
    pub(super) grants: usize,
    /// The shards whose hand-off from it or to it is waiting to start, sorted by (holder, target) and then by shard.
    pub(super) waiting: OrdSet<(GroupPair, Shard)>,
    /// The shards with standbys that the config gives it a copy of.
    pub(super) assigned: OrdSet<Shard>,
    /// The shards that it is to follow when its cap allows, and how many it is catching up on.
    pub(super) queued_follows: OrdSet<Shard>,
    pub(super) catching_up: usize,
    pub ready_standbys: u32,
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

    /// Whether its process is silent or restarting. A group that a script drives has no process, so it is never down.
    pub fn is_down(&self) -> bool {
        matches!(self.health(), Health::Restarting | Health::Silent)
    }

    pub fn order_count(&self) -> usize {
        self.orders.len()
    }

    /// How many shards it holds, gives, takes, follows or owes a drop for.
    pub fn shard_count(&self) -> usize {
        self.shards.len()
    }

    pub fn is_damped(&self) -> bool {
        self.record.damped_until > 0
    }

    /// Whether it has no weight because every shard failed on it.
    pub fn is_on_probation(&self) -> bool {
        self.is_damped() && self.record.failed_trials > 0
    }

    /// Whether its process, or its last one, does not follow.
    pub fn is_cold(&self) -> bool {
        !self.record.follows && self.health() != Health::Unattached
    }

    pub fn has_permit(&self) -> bool {
        self.record.permit_until > 0
    }

    /// Whether its present process is the one that was given a permit, so that its death is no surprise.
    pub fn is_expected_to_stop(&self) -> bool {
        self.has_permit() && self.record.session == self.record.permit_session
    }

    pub fn has_shards(&self) -> bool {
        !self.shards.is_empty()
    }

    pub fn has_handoffs_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }
}
