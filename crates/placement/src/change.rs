//! What can be asked of the planner, and why it may refuse.

use crate::{
    Shard,
    config::Config,
    group::Group,
    limits::{MAX_GROUPS, MAX_MAP_SERVER_BYTES, MAX_SHARDS, MAX_SHARDS_CHANGED, MAX_STANDBYS},
    name::Name,
};

/// One edit to a config. The edits of a batch take effect together, whatever their order.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Change {
    /// Adds a group. One that is already there as given is ignored.
    Join(Name, Group),
    /// Removes a group. An unknown one is ignored.
    Leave(Name),
    /// Changes a group's servers, which moves nothing, or its weight or its zone, which rebalance.
    Update { group: Name, servers: Option<Vec<String>>, weight: Option<u32>, zone: Option<Option<Name>> },
    /// Says whether a group is away. Its primaries pass to their standbys, and it keeps its copies.
    Away(Name, bool),
    /// Reassigns one shard. A pin that it has goes with it.
    Move { shard: Shard, group: Name, pin: bool },
    /// Ends a shard's pin, and moves nothing.
    Unpin(Shard),
    /// Evens out the map.
    Rebalance,
    /// Starts from this older config of the same map instead of the newest.
    Revert(Config),
    /// Sets how many standbys each shard has.
    Standbys(u32),
    /// Adds a shard to a named map, on `group` if one is given. A name that exists is ignored.
    AddShard { name: Name, group: Option<Name> },
    /// Removes a shard from a named map. An unknown name is ignored.
    RemoveShard(Name),
    /// Leaves every primary that can stay where it is, in a map that is balanced by load and not by count.
    KeepPrimaries,
    /// A group that comes back from being away causes no rebalance.
    KeepCopies,
    /// Takes copies from runs of neighbouring shards, as feature level 2 does, instead of from all over the map.
    TakeRuns,
}

/// Why a batch cannot be applied. Each message continues "map NAME …".
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("has no group {0}")]
    UnknownGroup(Name),
    #[error("has no shard with the number {0}")]
    UnusedNumber(Shard),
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
    #[error("already has a group {0}, in another zone")]
    JoinedInAnotherZone(Name),
    #[error("cannot have {0} standbys for a shard: the limit is {MAX_STANDBYS}")]
    TooManyStandbys(u32),
    #[error("was given a batch with two numbers of standbys")]
    StandbysSetTwice,
    #[error("has numbered shards, so none can be added or removed")]
    NotNamed,
    #[error("was given a batch that changes shard {0} in two different ways")]
    NameChangedTwice(Name),
    #[error("would have more than {MAX_SHARDS} shards, which is the limit")]
    TooManyShards,
    #[error(
        "was given more than {MAX_SHARDS_CHANGED} shards to add or remove, which is the limit for one change"
    )]
    TooManyNames,
    #[error("cannot put a shard on group {0}, whose worker is away")]
    GroupIsAway(Name),
}
