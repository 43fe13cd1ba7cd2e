//! The difference between two configs.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::{group::Group, name::Name};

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

/// What turns one config into another. Every list is in ascending order.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, utoipa::ToSchema)]
#[non_exhaustive]
pub struct Delta {
    /// The groups that are new.
    pub joined: BTreeMap<Name, Group>,
    /// The groups whose servers or weight changed, as they are now.
    pub updated: BTreeMap<Name, Group>,
    /// The groups that are gone.
    pub left: Vec<Name>,
    /// The shards that changed group.
    pub moves: Vec<Move>,
    /// The shards that became pinned.
    pub pinned: Vec<u32>,
    /// The shards whose pin ended.
    pub unpinned: Vec<u32>,
}

impl Delta {
    /// Whether the two configs are equal.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
