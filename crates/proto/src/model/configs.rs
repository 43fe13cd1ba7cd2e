//! Maps, configs and their history.

use std::collections::BTreeMap;

use shardwright_placement::{Delta, Group, Name};

use crate::{
    error::Error,
    pack::Packer,
    v1,
    wire::{FromWire, mirror, mirror_enum},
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
}

mirror! {
    /// A map and its settings.
    pub struct MapInfo from v1::Map {
        /// Its name.
        name: Name,
        /// How many shards it has. This never changes.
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
        /// Groups that a Join found already there, or a Leave found absent.
        ignored: Vec<Name>,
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
}

fn default_weight() -> u32 {
    Group::default().weight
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
}

#[doc(hidden)]
impl From<GroupInput> for Group {
    fn from(GroupInput { servers, weight }: GroupInput) -> Self {
        Self::new(servers).with_weight(weight)
    }
}

#[doc(hidden)]
impl From<ConfigInput> for Config {
    fn from(ConfigInput { version, generation, shards, groups, pins }: ConfigInput) -> Self {
        let groups = groups.into_iter().map(|(name, group)| (name, group.into())).collect();
        Self { version, generation, shards, groups, pins }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Health, Place, Status};

    #[test]
    fn what_a_later_release_may_add_is_tolerated_except_in_what_users_write() {
        let json = r#"{"shards": ["a"], "groups": {"a": {"weight": 2, "zone": "east"}}, "standbys": []}"#;
        assert_eq!(serde_json::from_str::<Config>(json).unwrap().groups["a"].weight, 2);
        assert!(serde_json::from_str::<ConfigInput>(json).err().unwrap().to_string().contains("`zone`"));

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
