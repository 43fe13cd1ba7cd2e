//! The JSON bodies of changes.

use std::collections::BTreeMap;

use serde::Deserialize;
use shardwright_placement::{Group, Name};
use shardwright_proto::{
    model::GroupInput,
    v1::{
        self,
        change::{self, Kind},
    },
};
use utoipa::{IntoParams, ToSchema};

#[derive(Deserialize, IntoParams, Default)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ChangeParams {
    /// Plan the change, and do not make it.
    dry_run: Option<bool>,
    /// Refuse unless this is the newest version.
    if_version: Option<u64>,
    /// Refuse unless the map is of this generation.
    if_generation: Option<u64>,
    /// Kept in the history.
    reason: Option<String>,
}

impl From<ChangeParams> for v1::ChangeOptions {
    fn from(ChangeParams { dry_run, if_version, if_generation, reason }: ChangeParams) -> Self {
        let dry_run = dry_run.unwrap_or(false);
        let reason = reason.unwrap_or_default();
        Self { dry_run, if_version, if_generation, reason, strict: false }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Join {
    #[schema(value_type = BTreeMap<Name, Group>)]
    groups: BTreeMap<Name, GroupInput>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Leave {
    groups: Vec<Name>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct MoveShard {
    shard: u32,
    group: Name,
    /// Keep it there through later rebalancing.
    #[serde(default)]
    pin: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Unpin {
    shard: u32,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Update {
    group: Name,
    /// 0 drains the group.
    weight: Option<u32>,
    servers: Option<Vec<String>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Rebalance {}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Revert {
    version: u64,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Change {
    Join(Join),
    Leave(Leave),
    Move(MoveShard),
    Unpin(Unpin),
    Update(Update),
    Rebalance(Rebalance),
    Revert(Revert),
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Batch {
    /// Their order does not matter.
    pub changes: Vec<Change>,
}

impl From<Change> for v1::Change {
    fn from(change: Change) -> Self {
        let kind = match change {
            Change::Join(Join { groups }) => Kind::Join(change::Join {
                groups: groups
                    .into_iter()
                    .map(|(name, it)| (name.to_string(), (&Group::from(it)).into()))
                    .collect(),
            }),
            Change::Leave(Leave { groups }) => {
                Kind::Leave(change::Leave { groups: groups.iter().map(Name::to_string).collect() })
            }
            Change::Move(MoveShard { shard, group, pin }) => {
                Kind::Move(change::Move { shard, group: group.to_string(), pin })
            }
            Change::Unpin(Unpin { shard }) => Kind::Unpin(shard),
            Change::Update(Update { group, weight, servers }) => {
                let servers = servers.map(|servers| v1::Servers { servers });
                Kind::Update(change::Update { group: group.to_string(), weight, servers })
            }
            Change::Rebalance(Rebalance {}) => Kind::Rebalance(change::Rebalance {}),
            Change::Revert(Revert { version }) => Kind::Revert(version),
        };
        Self { kind: Some(kind) }
    }
}
