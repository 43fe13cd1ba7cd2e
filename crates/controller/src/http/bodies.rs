//! The JSON bodies of changes.

use std::collections::BTreeMap;

use serde::Deserialize;
use shardwright_placement::{Group, Name, Rule};
use shardwright_proto::{
    model::{GroupInput, RuleInput},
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
    /// Let a shard that has data be removed from a durable map.
    accept_data_loss: Option<bool>,
    /// As the CLI does, refuse a Leave of an unknown group, and a Join of one that has registered with another map.
    strict: Option<bool>,
}

impl From<ChangeParams> for v1::ChangeOptions {
    fn from(
        ChangeParams { dry_run, if_version, if_generation, reason, accept_data_loss, strict }: ChangeParams,
    ) -> Self {
        let dry_run = dry_run.unwrap_or(false);
        let reason = reason.unwrap_or_default();
        Self {
            dry_run,
            if_version,
            if_generation,
            reason,
            strict: strict.unwrap_or(false),
            accept_data_loss: accept_data_loss.unwrap_or(false),
        }
    }
}

/// A shard's number, or its name in a named map.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "a shard must be a whole number from 0, or a name")]
pub(super) enum ShardId {
    Number(u32),
    Name(Name),
}

impl ShardId {
    /// As a request has them: a name, unless it is empty, stands for the number.
    pub fn into_fields(self) -> (u32, String) {
        match self {
            Self::Number(number) => (number, String::new()),
            Self::Name(name) => (0, name.to_string()),
        }
    }
}

#[derive(Deserialize, ToSchema, Default)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Shards {
    add: Vec<Name>,
    remove: Vec<Name>,
    /// Where the new ones go. If absent, they go to the groups that are furthest under their share.
    group: Option<Name>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Standbys {
    count: u32,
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
    shard: ShardId,
    group: Name,
    /// Keep it there through later rebalancing.
    #[serde(default)]
    pin: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Unpin {
    shard: ShardId,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Update {
    group: Name,
    /// 0 drains the group.
    weight: Option<u32>,
    servers: Option<Vec<String>>,
    /// Empty for no zone.
    zone: Option<String>,
    /// The labels to set. An empty value removes one.
    #[serde(default)]
    labels: BTreeMap<String, String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Rules {
    /// One that exists is replaced.
    #[schema(value_type = BTreeMap<Name, Rule>)]
    #[serde(default)]
    add: BTreeMap<Name, RuleInput>,
    #[serde(default)]
    remove: Vec<Name>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Grow {
    /// A multiple of the number that there are.
    shards: u32,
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
    Shards(Shards),
    Standbys(Standbys),
    Rules(Rules),
    Grow(Grow),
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
                let (shard, name) = shard.into_fields();
                Kind::Move(change::Move { shard, group: group.to_string(), pin, name })
            }
            Change::Unpin(Unpin { shard: ShardId::Number(shard) }) => Kind::Unpin(shard),
            Change::Unpin(Unpin { shard: ShardId::Name(name) }) => Kind::UnpinName(name.to_string()),
            Change::Shards(Shards { add, remove, group }) => {
                let [add, remove] = [add, remove].map(|names| names.iter().map(Name::to_string).collect());
                Kind::Shards(change::Shards {
                    add,
                    remove,
                    group: group.as_deref().unwrap_or_default().to_owned(),
                })
            }
            Change::Standbys(Standbys { count }) => Kind::Standbys(count),
            Change::Update(Update { group, weight, servers, zone, labels }) => {
                let servers = servers.map(|servers| v1::Servers { servers });
                Kind::Update(change::Update { group: group.to_string(), weight, servers, zone, labels })
            }
            Change::Rules(Rules { add, remove }) => Kind::Rules(change::Rules {
                add: add.into_iter().map(|(name, it)| (name.to_string(), (&Rule::from(it)).into())).collect(),
                remove: remove.iter().map(Name::to_string).collect(),
            }),
            Change::Grow(Grow { shards }) => Kind::Grow(shards),
            Change::Rebalance(Rebalance {}) => Kind::Rebalance(change::Rebalance {}),
            Change::Revert(Revert { version }) => Kind::Revert(version),
        };
        Self { kind: Some(kind) }
    }
}
