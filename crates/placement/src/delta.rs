//! The difference between two configs.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::{group::Group, growth::Growth, name::Name, rule::Rule};

/// One shard's reassignment. `None` stands for no group.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, utoipa::ToSchema)]
pub struct Move {
    /// The shard.
    pub shard: u32,
    /// The group that it was assigned to.
    pub from: Option<Name>,
    /// The group that it is assigned to now.
    pub to: Option<Name>,
}

/// A change to one shard's standbys.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, utoipa::ToSchema)]
#[non_exhaustive]
pub struct StandbyChange {
    /// The shard.
    pub shard: u32,
    /// The standbys that it had, in name order.
    pub from: Vec<Name>,
    /// The standbys that it has now, in name order.
    pub to: Vec<Name>,
}

impl StandbyChange {
    #[doc(hidden)]
    pub fn new(shard: u32, from: Vec<Name>, to: Vec<Name>) -> Self {
        Self { shard, from, to }
    }
}

/// What turns one config into another. Every list is in ascending order.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, utoipa::ToSchema)]
#[non_exhaustive]
pub struct Delta {
    /// The groups that are new.
    pub joined: BTreeMap<Name, Group>,
    /// The groups whose servers, weight, zone or labels changed, or that went away or came back, as they are now.
    pub updated: BTreeMap<Name, Group>,
    /// The groups that are gone.
    pub left: Vec<Name>,
    /// The shards that changed group.
    pub moves: Vec<Move>,
    /// The shards that became pinned.
    pub pinned: Vec<u32>,
    /// The shards whose pin ended.
    pub unpinned: Vec<u32>,
    /// The shards whose standbys changed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub standbys: Vec<StandbyChange>,
    /// How many standbys each shard should have now, if that changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standby_count: Option<u32>,
    /// The shards that were added to a named map, by number.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub added: BTreeMap<u32, Name>,
    /// The shards that were removed from a named map, by number.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub removed: BTreeMap<u32, Name>,
    /// In a named map, the name of each other shard that this mentions.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub names: BTreeMap<u32, Name>,
    /// Present if the number of shards differs. All else then compares each child with its parent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub growth: Option<Growth>,
    /// The rules that are new or changed, as they are now.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub rules: BTreeMap<Name, Rule>,
    /// The rules that are gone.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub removed_rules: Vec<Name>,
}

impl Delta {
    /// Whether the two configs are equal.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The name of a shard that this mentions, in a named map.
    pub fn name_of(&self, shard: u32) -> Option<&Name> {
        [&self.added, &self.removed, &self.names].into_iter().find_map(|names| names.get(&shard))
    }

    /// Each shard and group such that the group has a copy of the shard now, and had none.
    pub fn copies_made(&self) -> impl Iterator<Item = (u32, &Name)> {
        let had_a_copy = |&(shard, group): &(u32, &Name)| {
            let moved = self.moves.binary_search_by_key(&shard, |it| it.shard).map(|at| &self.moves[at]);
            let changed =
                self.standbys.binary_search_by_key(&shard, |it| it.shard).map(|at| &self.standbys[at]);
            moved.is_ok_and(|it| it.from.as_ref() == Some(group))
                || changed.is_ok_and(|it| it.from.contains(group))
        };
        let primaries = self.moves.iter().filter_map(|it| Some((it.shard, it.to.as_ref()?)));
        let standbys = self.standbys.iter().flat_map(|it| it.to.iter().map(|group| (it.shard, group)));
        primaries.chain(standbys).filter(move |copy| !had_a_copy(copy))
    }
}
