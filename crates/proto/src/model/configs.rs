//! Maps, configs and their history.

use std::collections::BTreeMap;

use shardwright_placement::{Delta, Group, Labels, Name, Rule};

use crate::{
    error::Error,
    pack::{Packer, pack_names, pack_rules},
    v1,
    wire::{FromWire, is_default, mirror, mirror_enum},
};

mirror_enum! {
    /// How a map's shards get from one group to the next.
    pub enum Mode {
        /// At once, with the config.
        Table = "table",
        /// By hand-off. A group that goes silent loses its shards.
        Leased = "leased",
        /// By hand-off. A group that goes silent keeps its shards, because it has the only copy.
        Durable = "durable",
    }

    /// What a rebalance evens out.
    #[derive(Default)]
    pub enum Balance, unknown as Count {
        /// How many shards each group has.
        #[default]
        Count = "count",
        /// The sum of their loads.
        Load = "load",
    }
}

mirror! {
    /// A map and its settings.
    pub struct MapInfo from v1::Map {
        /// Its name.
        name: Name,
        /// How many shards it has.
        shards: u32,
        /// How its shards change hands.
        mode: Mode,
        /// Its newest version.
        version: u64,
        /// Names one unbroken history. A restore, or deleting and recreating the map, starts another.
        generation: u64,
        /// Rises with every change to the map, its hand-offs' steps included. Poll it to learn when to read more.
        revision: u64,
        /// Versions before this one were compacted.
        oldest_version: u64,
        /// Random. A restore keeps it; deleting and recreating the map does not.
        id: u64,
        /// How long a worker may be silent.
        lease_ms: u64,
        /// How long a restarting worker keeps its assignment.
        grace_ms: u64,
        /// How long a worker may take to release a shard before the hand-off is aborted.
        release_timeout_ms: u64,
        /// Shards with no holder are granted only while this many groups are there.
        min_groups: u32,
        /// The limit on hand-offs in flight for each group.
        max_handoffs: u32,
        /// Whether new hand-offs are held back.
        paused: bool,
        /// Whether holders go on serving while no controller answers.
        keep_serving: bool,
        /// How many warm copies each shard should have.
        #[serde(skip_serializing_if = "is_default")]
        standbys: u32,
        /// Whether its shards have names, and come and go.
        #[serde(skip_serializing_if = "is_default")]
        named: bool,
        /// What a rebalance evens out.
        #[serde(skip_serializing_if = "is_default")]
        balance: Balance,
        /// Nothing moves by load unless the busiest group has more than this.
        #[serde(skip_serializing_if = "is_default")]
        min_load: Option<u64>,
        /// How long a group must be out of balance before anything moves by load.
        #[serde(skip_serializing_if = "is_default")]
        load_window_ms: Option<u64>,
        /// For each version that grew it, how many shards it had before.
        #[serde(skip_serializing_if = "is_default")]
        grown_from: BTreeMap<u64, u32>,
    }

    /// All maps.
    pub struct MapList from v1::MapList {
        /// In name order.
        maps: Vec<MapInfo>,
    }

    /// One version of a map. It never changes.
    #[derive(serde::Deserialize)]
    pub struct Config from v1::Config {
        /// Its number.
        #[serde(default)]
        version: u64,
        /// The history that it belongs to.
        #[serde(default)]
        generation: u64,
        /// The group that each shard is assigned to.
        shards: Vec<Option<Name>>,
        /// The groups.
        #[serde(default)]
        groups: BTreeMap<Name, Group>,
        /// The shards that rebalancing leaves where they are.
        #[serde(default)]
        pins: Vec<u32>,
        /// Each shard's standbys, in name order. Empty in a map that has none.
        #[serde(default, skip_serializing_if = "is_default")]
        standbys: Vec<Vec<Name>>,
        /// How many standbys each shard should have.
        #[serde(default, skip_serializing_if = "is_default")]
        standby_count: u32,
        /// In a named map, each shard's name. `None` is a number that is not in use.
        #[serde(default, skip_serializing_if = "is_default")]
        names: Option<Vec<Option<Name>>>,
        /// Where shards may go.
        #[serde(default, skip_serializing_if = "is_default")]
        rules: BTreeMap<Name, Rule>,
    }

    /// One group's load before and after a change.
    pub struct LoadChange from v1::LoadChange {
        /// 0 for a group that joins.
        before: u64,
        /// 0 for a group that leaves.
        after: u64,
    }

    /// What a change did, or in a dry run would do.
    pub struct Outcome from v1::Outcome {
        /// The newest version after it.
        version: u64,
        /// The history that the version belongs to.
        generation: u64,
        /// False for a no-op, which adds no version.
        changed: bool,
        /// What differs.
        #[serde(flatten)]
        delta: Delta,
        /// Groups and shards that were to be added and were there already, or to be removed and were not there.
        ignored: Vec<Name>,
        /// By group, if the change was planned by load.
        #[serde(skip_serializing_if = "is_default")]
        loads: BTreeMap<Name, LoadChange>,
        /// What is surprising about the result, in sentences.
        #[serde(skip_serializing_if = "is_default")]
        warnings: Vec<String>,
    }

    /// How one version came from the one before.
    pub struct Event from v1::Event {
        /// The new version.
        version: u64,
        /// The history that it belongs to.
        generation: u64,
        /// When it was made, by the leader's clock.
        unix_millis: u64,
        /// Who made it.
        actor: String,
        /// Why, if they said.
        reason: String,
        /// What differs.
        #[serde(flatten)]
        delta: Delta,
    }

    /// Part of a map's history.
    pub struct HistoryPage from v1::HistoryPage {
        /// Newest first.
        events: Vec<Event>,
        /// Where the next page starts, if there may be one.
        next: Option<u64>,
        /// On the first page about one shard: its last 16 changes of holder, newest first.
        #[serde(skip_serializing_if = "is_default")]
        holders: Vec<HolderChange>,
    }

    /// A shard's passing to a group, or to nobody.
    pub struct HolderChange from v1::HolderChange {
        /// When it was decided, in Unix milliseconds.
        unix_millis: u64,
        /// The new holder.
        group: Option<Name>,
        /// Its epoch, or 0 if there is none.
        epoch: u64,
        /// Why.
        cause: String,
    }

    /// What turns one version into another.
    pub struct Difference from v1::Difference {
        /// The first version.
        from: u64,
        /// The second version.
        to: u64,
        /// What differs.
        #[serde(flatten)]
        delta: Delta,
    }
}

#[doc(hidden)]
impl FromWire<Option<v1::Map>> for MapInfo {
    fn from_wire(wire: Option<v1::Map>) -> Result<Self, Error> {
        Self::from_wire(wire.unwrap_or_default())
    }
}

#[doc(hidden)]
impl From<&Config> for v1::Config {
    fn from(config: &Config) -> Self {
        Self {
            version: config.version,
            generation: config.generation,
            shards: Some(Packer::assignment(config.shards.iter().map(Option::as_ref))),
            groups: config.groups.iter().map(|(name, group)| (name.to_string(), group.into())).collect(),
            pins: config.pins.clone(),
            rules: pack_rules(config.rules.iter()),
            standbys: (!config.standbys.is_empty()).then(|| Packer::lists(|| config.standbys.iter())),
            standby_count: config.standby_count,
            names: config.names.as_ref().map(|names| pack_names(names.iter().map(Option::as_ref))),
        }
    }
}

/// A [`Group`] as a user wrote it. An unknown field is probably a typo there, so it is refused, whereas `Group` and
/// `Config` ignore one because it may come from a later release.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GroupInput {
    #[serde(default)]
    servers: Vec<String>,
    #[serde(default = "default_weight")]
    weight: u32,
    zone: Option<Name>,
    #[serde(default)]
    labels: Labels,
    /// It is in what `query --json` prints, and means nothing in a request.
    #[serde(default, rename = "away")]
    _away: bool,
}

fn default_weight() -> u32 {
    Group::default().weight
}

/// The same for a [`Rule`].
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RuleInput {
    shards: Vec<RuleItem>,
    #[serde(default)]
    require: Labels,
    #[serde(default)]
    apart: bool,
    #[serde(default)]
    prefer: bool,
    siblings: Option<u32>,
}

#[derive(serde::Deserialize)]
#[serde(untagged, expecting = "a shard must be a number, or a name, a prefix or a range in quotes")]
enum RuleItem {
    Number(u32),
    Text(String),
}

#[doc(hidden)]
impl From<RuleInput> for Rule {
    fn from(RuleInput { shards, require, apart, prefer, siblings }: RuleInput) -> Self {
        let mut rule = Self::on(shards.into_iter().map(|item| match item {
            RuleItem::Number(number) => number.to_string(),
            RuleItem::Text(text) => text.trim().to_owned(),
        }));
        (rule.require, rule.apart, rule.prefer, rule.siblings) = (require, apart, prefer, siblings);
        rule
    }
}

/// The same for a [`Config`].
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConfigInput {
    #[serde(default)]
    version: u64,
    #[serde(default)]
    generation: u64,
    shards: Vec<Option<Name>>,
    #[serde(default)]
    groups: BTreeMap<Name, GroupInput>,
    #[serde(default)]
    pins: Vec<u32>,
    #[serde(default)]
    standbys: Vec<Vec<Name>>,
    #[serde(default)]
    standby_count: u32,
    names: Option<Vec<Option<Name>>>,
    #[serde(default)]
    rules: BTreeMap<Name, RuleInput>,
}

#[doc(hidden)]
impl From<GroupInput> for Group {
    fn from(GroupInput { servers, weight, zone, labels, .. }: GroupInput) -> Self {
        let mut group = Self::new(servers).with_weight(weight);
        (group.zone, group.labels) = (zone, labels);
        group
    }
}

#[doc(hidden)]
impl From<ConfigInput> for Config {
    fn from(input: ConfigInput) -> Self {
        let ConfigInput { version, generation, shards, groups, pins, standbys, standby_count, names, rules } =
            input;
        let rules = rules.into_iter().map(|(name, rule)| (name, rule.into())).collect();
        let groups = groups.into_iter().map(|(name, group)| (name, group.into())).collect();
        Self { version, generation, shards, groups, pins, standbys, standby_count, names, rules }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Health, Place, Status};

    #[test]
    fn what_a_later_release_may_add_is_tolerated_except_in_what_users_write() {
        let json = r#"{"shards": ["a"], "groups": {"a": {"weight": 2, "rack": "east"}}, "quotas": []}"#;
        assert_eq!(serde_json::from_str::<Config>(json).unwrap().groups["a"].weight, 2);
        assert!(serde_json::from_str::<ConfigInput>(json).err().unwrap().to_string().contains("`rack`"));

        let status = Status::from_wire(v1::Status {
            map: Some(v1::Map { name: "m".into(), ..Default::default() }),
            groups: vec![v1::GroupStatus { name: "a".into(), place: 9, health: 9, ..Default::default() }],
            handoffs: vec![v1::Handoff { step: Some(9), ..Default::default() }],
            ..Default::default()
        })
        .unwrap();
        assert_eq!((status.groups[0].place, status.groups[0].health), (Place::Leaving, Health::Silent));
        assert_eq!(status.handoffs[0].step, None);
    }
}
