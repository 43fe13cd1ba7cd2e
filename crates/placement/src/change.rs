//! What can be asked of the planner, and why it may refuse.

use std::collections::BTreeMap;

use crate::{
    config::Config,
    group::Group,
    keys::Shard,
    limits::{MAX_GROUPS, MAX_LABELS, MAX_MAP_SERVER_BYTES, MAX_SHARDS, MAX_SHARDS_CHANGED, MAX_STANDBYS},
    name::{Name, some_of},
    rule::Rule,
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
    /// Sets some of a group's labels, and removes those that are `None`. In a map with rules that rebalances.
    Label(Name, BTreeMap<Name, Option<Name>>),
    /// Adds or replaces a rule, or with `None` removes it, and rebalances. An unknown one is ignored.
    Rule(Name, Option<Rule>),
    /// Divides each shard, so that there are this many. It must be the only change.
    Grow(u32),
    /// Leaves out the moves that a rule forbids, instead of refusing the batch.
    SkipUnlawful,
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
    #[error("already has a group {0}, with other labels")]
    JoinedWithOtherLabels(Name),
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
    #[error("cannot grow from {from} to {to} shards: {cause}. {}", suggest(nearest))]
    CannotGrow { from: u32, to: u32, cause: String, nearest: Vec<u32> },
    #[error("has named shards, which are added and not divided")]
    GrowsNamed,
    #[error("was given a batch that grows it and does more")]
    GrowsWithOthers,
    #[error("cannot go back to a version with {0} shards, because it has grown since")]
    RevertsGrowth(u32),
    #[error("cannot give group {0} more than {MAX_LABELS} labels, which is the limit")]
    TooManyLabels(Name),
    #[error("cannot take rule {rule}: {problem}")]
    InvalidRule { rule: Name, problem: String },
    #[error("was given a batch that changes rule {0} in two different ways")]
    RuleChangedTwice(Name),
    #[error("would have shard {shard} in rules {} and {}, and only one may keep it apart", rules[0], rules[1])]
    ApartTwice { shard: String, rules: [Name; 2] },
    #[error("would have more than {limit} {what}, which is the limit")]
    TooManyForRules { limit: usize, what: &'static str },
    #[error("cannot put shard {shard} on group {group}, because rule {rule} {asks}")]
    BreaksRule { shard: String, group: Name, rule: Name, asks: String },
    #[error("cannot meet rule {rule}, which {asks}: {cause}")]
    CannotMeetRule { rule: Name, asks: String, cause: String },
}

fn suggest(counts: &[u32]) -> String {
    match counts {
        [] => "No larger count works".to_owned(),
        [one] => format!("The nearest count that works is {one}"),
        _ => format!("The nearest counts that work are {}", some_of(counts.iter())),
    }
}
