//! What can be asked of the planner, and why it may refuse.

use crate::{
    Shard,
    config::Config,
    group::Group,
    limits::{MAX_GROUPS, MAX_MAP_SERVER_BYTES},
    name::Name,
};

/// One edit to a config. The edits of a batch take effect together, whatever their order.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Change {
    /// Adds a group. One that is already there as given is ignored.
    Join(Name, Group),
    /// Removes a group. An unknown one is ignored.
    Leave(Name),
    /// Changes a group's servers, which moves nothing, or its weight, which rebalances.
    Update { group: Name, servers: Option<Vec<String>>, weight: Option<u32> },
    /// Reassigns one shard. A pin that it has goes with it.
    Move { shard: Shard, group: Name, pin: bool },
    /// Ends a shard's pin, and moves nothing.
    Unpin(Shard),
    /// Evens out the map.
    Rebalance,
    /// Starts from this older config of the same map instead of the newest.
    Revert(Config),
}

/// Why a batch cannot be applied. Each message continues "map NAME …".
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("has no group {0}")]
    UnknownGroup(Name),
    #[error("has no shard {shard} (its shards are 0 to {})", shards - 1)]
    UnknownShard { shard: Shard, shards: u32 },
    #[error("already has a group {0}, with other servers or another weight")]
    JoinedOtherwise(Name),
    #[error("cannot take group {group}: {problem}")]
    InvalidServers { group: Name, problem: String },
    #[error("would have no group with any weight after draining {0}")]
    DrainsLastGroup(Name),
    #[error("cannot pin shard {shard} to group {group}, which is drained")]
    PinsToDrainedGroup { shard: Shard, group: Name },
    #[error("was given a batch that changes group {0} in two different ways")]
    GroupChangedTwice(Name),
    #[error("was given a batch that changes shard {0} in two different ways")]
    ShardChangedTwice(Shard),
    #[error("was given a batch with more than one revert")]
    RevertedTwice,
    #[error("would have more than {MAX_GROUPS} groups, which is the limit")]
    TooManyGroups,
    #[error("would have more than {} MiB of server addresses, which is the limit", MAX_MAP_SERVER_BYTES >> 20)]
    TooManyAddresses,
}
