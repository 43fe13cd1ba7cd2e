//! Every map and every node, at a glance.

use shardwright_placement::Name;

use super::{
    cluster::{Archive, Cluster},
    configs::MapInfo,
    handoff::{Health, Problem},
};
use crate::{
    error::Error,
    v1,
    wire::{FromWire, mirror},
};

mirror! {
    /// The health of all that one controller knows of.
    pub struct Overview from v1::Overview {
        /// Every map is healthy, and every node of every cluster that is listed is up.
        healthy: bool,
        /// The controller's nodes. Absent for an operator's token.
        controller: Option<Cluster>,
        /// The maps that the token may read, in name order. Empty if the controller has no leader.
        maps: Vec<MapSummary>,
        /// What is wrong with any of those, worst first.
        problems: Vec<Problem>,
    }

    /// A map's status, without its lists.
    pub struct MapSummary from v1::MapSummary {
        /// The map.
        #[serde(flatten)]
        map: MapInfo,
        /// As in its status.
        healthy: bool,
        /// As in its status.
        settled: bool,
        /// The state of the map in one sentence.
        verdict: String,
        /// How many groups its config has.
        group_count: u32,
        /// How many shards keep it from being settled.
        unsettled_count: u32,
        /// How many shards are failing or parked.
        failing_count: u32,
        /// How many shards have a target and are served by nobody.
        unserved: u32,
        /// Those of its groups that are store groups.
        store_groups: Vec<StoreGroup>,
    }

    /// A store group, as its leader last reported it.
    pub struct StoreGroup from v1::StoreGroup {
        /// Its name.
        name: Name,
        /// Whether the controller hears from it. If not, what is said of its nodes is out of date.
        health: Health,
        /// How many shards it holds or is to take.
        shards: u32,
        /// Its nodes.
        nodes: Vec<StoreNode>,
        /// Its feature level.
        level: u32,
        /// If its leader runs with `--archive`.
        archive: Option<Archive>,
    }

    /// A node of a store group.
    pub struct StoreNode from v1::StoreNode {
        /// Its `--id`.
        id: u64,
        /// Where other nodes reach it.
        address: String,
        /// Where Redis clients reach it.
        redis: String,
        /// Whether it leads its group.
        leader: bool,
        /// Whether it answers its leader.
        up: bool,
        /// While this is true, its group takes nothing that adds data.
        disk_nearly_full: bool,
        /// When it last replaced damaged data with another node's, in Unix milliseconds.
        repaired_at_ms: Option<u64>,
    }
}

#[doc(hidden)]
impl FromWire<Option<v1::Cluster>> for Option<Cluster> {
    fn from_wire(wire: Option<v1::Cluster>) -> Result<Self, Error> {
        wire.map(Cluster::from_wire).transpose()
    }
}
