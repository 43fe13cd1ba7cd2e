//! Holders, hand-offs and the worker protocol.

use std::collections::BTreeMap;

use shardwright_placement::Name;

use super::configs::MapInfo;
use crate::{
    error::Error,
    v1,
    wire::{FromWire, is_default, mirror, mirror_enum},
};

mirror_enum! {
    /// One step of a hand-off. They sort in the order that they happen.
    pub enum Step {
        /// The target warms up, or copies from the holder, which still serves.
        Prepare = "prepare",
        /// The holder stops serving, and passes on its last changes.
        Release = "release",
        /// The new holder starts serving.
        Acquire = "acquire",
        /// A group deletes its old copy, or what it had prepared.
        Drop = "drop",
        /// A standby follows its primary. It is no part of a hand-off.
        Follow = "follow",
    }

    /// A group's place in its map.
    pub enum Place, unknown as Leaving {
        /// It is in the newest config.
        Joined = "joined",
        /// It is not, but still holds or owes something.
        Leaving = "leaving",
        /// It is not, and holds and owes nothing: it is safe to stop.
        Left = "left",
    }

    /// What the controller knows of a group's process.
    pub enum Health, unknown as Silent {
        /// It has none.
        Unattached = "unattached",
        /// It is attached, and renewing.
        Up = "up",
        /// It has stopped, and a successor is expected.
        Restarting = "restarting",
        /// It has not been heard from for a lease.
        Silent = "silent",
    }

    /// Whether a group can serve now, by all that the controller's leader knows.
    pub enum Contact, unknown as Lost {
        /// It has no process. A script may drive it.
        None = "none",
        /// It renews on time.
        Live = "live",
        /// It has not renewed since the controller's last election, and is not yet overdue.
        Unheard = "unheard",
        /// It has missed three renewals, is silent, has stopped for a restart, or is a store group with no quorum.
        Lost = "lost",
    }
}

#[doc(hidden)]
impl FromWire<Option<i32>> for Option<Step> {
    fn from_wire(wire: Option<i32>) -> Result<Self, Error> {
        // A step of a later release shows as none. `waits_for` still describes it.
        Ok(wire.and_then(|step| Step::from_wire(step).ok()))
    }
}

mirror! {
    /// How far a map's holders are from its newest config.
    pub struct Status from v1::Status {
        /// The map.
        #[serde(flatten)]
        map: MapInfo,
        /// Every shard is served by its target, and no drop is owed.
        settled: bool,
        /// The state of the map in one sentence.
        verdict: String,
        /// The group that has each shard now.
        holders: Vec<Option<Name>>,
        /// The shards that keep the map from being settled, ascending.
        unsettled: Vec<u32>,
        /// The groups of the config, and those outside it that hold, owe or are attached.
        groups: Vec<GroupStatus>,
        /// Up to 1,000 hand-offs: first those in flight, then those that wait.
        handoffs: Vec<Handoff>,
        /// How many hand-offs are in flight.
        in_flight: u32,
        /// How many shards have a target and are served by nobody.
        unserved: u32,
        /// The controller's feature level.
        feature_level: u32,
        /// No shard is failing, parked, or unserved beyond a normal hand-off; no hand-off is stuck; and no holder is
        /// silent.
        healthy: bool,
        /// Up to 1,000 shards that are failing or parked, ascending.
        failing: Vec<Failing>,
        /// In a map with standbys: those of each shard that are ready.
        #[serde(rename = "ready_standbys", skip_serializing_if = "is_default")]
        standbys: Vec<Vec<Name>>,
        /// The shards that have fewer ready copies than they should, ascending.
        #[serde(skip_serializing_if = "is_default")]
        short: Vec<u32>,
        /// The shards that have all their ready copies in one zone, ascending.
        #[serde(skip_serializing_if = "is_default")]
        one_zone: Vec<u32>,
        /// In a named map, each shard's name. It includes those that were removed and are not yet dropped.
        #[serde(skip_serializing_if = "is_default")]
        names: Option<Vec<Option<Name>>>,
        /// The ten shards with the most load, if there are reports.
        #[serde(skip_serializing_if = "is_default")]
        busiest: Vec<BusyShard>,
        /// Each shard's load, if there are reports.
        #[serde(skip_serializing_if = "is_default")]
        loads: Vec<u32>,
        /// All that is wrong with the map or its store groups, worst first.
        problems: Vec<Problem>,
    }

    /// Something that an operator should put right.
    pub struct Problem from v1::Problem {
        /// Its map. Absent for the controller.
        map: Option<Name>,
        /// False for a notice, such as of an upgrade that needs finishing.
        unhealthy: bool,
        /// What is wrong.
        text: String,
        /// How long it has lasted, at least: a new leader knows only of what it has seen, or what was logged.
        age_ms: u64,
        /// What to do. It leads up to `command`.
        advice: String,
        /// The command to run.
        command: String,
    }

    /// A shard and its load.
    pub struct BusyShard from v1::BusyShard {
        /// The shard.
        shard: u32,
        /// The group that it is assigned to.
        group: Option<Name>,
        /// Its load.
        load: u64,
        /// Whether that is more than a group's share, so that no move can even it out.
        hot: bool,
    }

    /// Whether a group may restart now.
    pub struct Permit from v1::Permit {
        /// True if every shard keeps a ready copy on the groups that have no permit.
        granted: bool,
        /// Up to 1,000 shards that would be left with no ready copy.
        shards: Vec<u32>,
        /// The other groups that hold permits.
        holders: Vec<Name>,
        /// The answer in a sentence.
        verdict: String,
    }

    /// What became of a report of loads.
    pub struct LoadsTaken from v1::LoadsTaken {
        /// How many were recorded.
        accepted: u32,
        /// The shards that the map does not have.
        ignored: Vec<String>,
    }

    /// A shard that is failing or parked.
    pub struct Failing from v1::Failing {
        /// The shard.
        shard: u32,
        /// The group that it last failed on.
        group: Option<Name>,
        /// What went wrong there.
        error: String,
        /// Whether it has failed on so many groups that it is granted to none.
        parked: bool,
        /// How long until a parked shard is tried again.
        retry_in_ms: Option<u64>,
    }

    /// What a retry of a shard did.
    pub struct Retried from v1::Retried {
        /// Whether the shard was parked, and so is now granted again.
        was_parked: bool,
    }

    /// One group's part in a map.
    pub struct GroupStatus from v1::GroupStatus {
        /// Its name.
        name: Name,
        /// Its addresses.
        servers: Vec<String>,
        /// Its weight, or 0 if it is not in the config.
        weight: u32,
        /// Whether it is in the config.
        place: Place,
        /// Whether its process is there.
        health: Health,
        /// Whether it can serve now.
        contact: Contact,
        /// Every shard failed on it, so it has no weight until it has served one on trial.
        #[serde(skip_serializing_if = "is_default")]
        on_probation: bool,
        /// How many shards the config gives it.
        target: u32,
        /// How many it holds.
        held: u32,
        /// How many orders it has not acknowledged.
        orders: u32,
        /// How many shards it holds, is handing off, or owes a drop of. At 0 it has nothing to lose.
        unfinished: u32,
        /// How long ago its process last renewed. Absent if it has not done so since the controller's last election.
        last_heard_ms: Option<u64>,
        /// Its process keeps dying, so it has no weight for this much longer.
        damped_for_ms: Option<u64>,
        /// Its zone.
        #[serde(skip_serializing_if = "is_default")]
        zone: Option<Name>,
        /// Its worker has gone, and its copies wait for it until the grace period ends.
        #[serde(skip_serializing_if = "is_default")]
        away: bool,
        /// How many shards the config makes it a standby of.
        #[serde(skip_serializing_if = "is_default")]
        standbys: u32,
        /// How many shards it is a ready standby of.
        #[serde(skip_serializing_if = "is_default")]
        ready_standbys: u32,
        /// Its process does not follow, so its standbys are never ready.
        #[serde(skip_serializing_if = "is_default")]
        cold: bool,
        /// It may restart, for this much longer.
        #[serde(skip_serializing_if = "is_default")]
        permit_for_ms: Option<u64>,
        /// The load of the shards that the config assigns to it, if there are reports.
        #[serde(skip_serializing_if = "is_default")]
        load: Option<u64>,
        /// Its share of the whole load, by weight.
        #[serde(skip_serializing_if = "is_default")]
        load_share: Option<u64>,
        /// What its process last published, or null.
        #[schema(value_type = Option<Object>)]
        report: serde_json::Value,
    }

    /// A shard on its way to its target.
    pub struct Handoff from v1::Handoff {
        /// The shard.
        shard: u32,
        /// The group that it comes from.
        from: Option<Name>,
        /// The group that it goes to.
        to: Option<Name>,
        /// The step under way. Absent if it has not started.
        step: Option<Step>,
        /// The epoch of that step.
        epoch: u64,
        /// How long it has been at that step.
        age_ms: u64,
        /// The group that has to act, if any.
        waits_on: Option<Name>,
        /// What it waits for, in words.
        waits_for: String,
        /// The last failure.
        error: Option<String>,
        /// Whether its step is overdue.
        #[serde(skip_serializing_if = "is_default")]
        stuck: bool,
    }

    /// Where a shard is served.
    pub struct Location from v1::Location {
        /// The shard.
        shard: u32,
        /// The group that holds it.
        holder: Option<Name>,
        /// The holder's fencing token. 0 in a table map.
        epoch: u64,
        /// The holder's addresses.
        servers: Vec<String>,
        /// The shard's name, in a named map.
        #[serde(skip_serializing_if = "is_default")]
        name: Option<Name>,
        /// Its standbys that are ready.
        #[serde(skip_serializing_if = "is_default")]
        standbys: Vec<Name>,
    }

    /// Who holds each shard, and how to reach them.
    pub struct Routes from v1::Routes {
        /// The map's newest version.
        version: u64,
        /// The history that it belongs to.
        generation: u64,
        /// Each shard's holder.
        holders: Vec<Option<Name>>,
        /// Each shard's epoch. 0 in a table map, and where there is no holder.
        epochs: Vec<u64>,
        /// Each group's addresses.
        servers: BTreeMap<Name, Vec<String>>,
        /// In a map with standbys: those of each shard that are ready.
        #[serde(skip_serializing_if = "is_default")]
        standbys: Vec<Vec<Name>>,
        /// The zone of each group that has one.
        #[serde(skip_serializing_if = "is_default")]
        zones: BTreeMap<Name, Name>,
        /// In a named map, each shard's name.
        #[serde(skip_serializing_if = "is_default")]
        names: Option<Vec<Option<Name>>>,
    }

    /// What changed in a map's routes.
    pub struct RouteChanges from v1::RouteChanges {
        /// The map's newest version.
        version: u64,
        /// The history that it belongs to.
        generation: u64,
        /// The shards with another holder, epoch or name, or other standbys.
        changes: Vec<RouteChange>,
        /// The groups that are new, or whose addresses or zone changed.
        servers: BTreeMap<Name, Vec<String>>,
        /// The groups that are gone.
        removed: Vec<Name>,
        /// The zones of the groups in `servers`, for those that have one.
        #[serde(skip_serializing_if = "is_default")]
        zones: BTreeMap<Name, Name>,
    }

    /// One shard's new route.
    pub struct RouteChange from v1::RouteChange {
        /// The shard.
        shard: u32,
        /// Its holder.
        holder: Option<Name>,
        /// Its epoch.
        epoch: u64,
        /// Its standbys that are ready.
        #[serde(skip_serializing_if = "is_default")]
        standbys: Vec<Name>,
        /// Its name, in a named map. Absent if it was removed.
        #[serde(skip_serializing_if = "is_default")]
        name: Option<Name>,
    }

    /// A shard, and the epoch at which a group holds it.
    #[derive(serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    pub struct Holding from v1::Holding {
        /// The shard.
        shard: u32,
        /// The epoch.
        epoch: u64,
        /// The shard's name, in a named map.
        #[serde(default, skip_serializing_if = "is_default")]
        name: Option<Name>,
    }

    /// A process's admission to its group.
    pub struct Attachment from v1::Attachment {
        /// Names this process in later calls. 0 if it must stop, because an operator made its group leave.
        incarnation: u64,
        /// How long each renewal lasts, counted from when it was sent.
        lease_ms: u64,
        /// The map.
        map: MapInfo,
        /// In a durable map, the shards that the group serves and has no order for.
        holdings: Vec<Holding>,
    }

    /// Where a group stands.
    pub struct Standing from v1::Standing {
        /// Whether it is in the config.
        place: Place,
        /// After a renewal: the report was too large, and the last one is kept.
        report_dropped: bool,
        /// After a renewal: whether holders go on serving while no controller answers.
        keep_serving: bool,
        /// After a renewal: how often to send loads.
        #[serde(skip_serializing_if = "is_default")]
        load_interval_ms: u64,
    }

    /// What one group must do for one shard.
    pub struct Order from v1::Order {
        /// The group that must do it.
        group: Name,
        /// The shard.
        shard: u32,
        /// The hand-off's epoch, or one that only tells this order to follow from others.
        epoch: u64,
        /// What to do.
        step: Step,
        /// The other group of the hand-off, if there is one, or the primary to follow.
        peer: Option<Name>,
        /// That group's addresses.
        servers: Vec<String>,
        /// In a release, the epoch at which the group has held the shard. Fence your last writes with this one, because
        /// `epoch` is the next holder's.
        held_epoch: Option<u64>,
        /// How many shards the map has, unless it is named.
        #[serde(skip_serializing_if = "is_default")]
        shards: Option<u32>,
        /// The shard that this one was part of, in the first orders for it after the map has grown.
        #[serde(skip_serializing_if = "is_default")]
        parent: Option<u32>,
        /// The shard's name, in a named map.
        #[serde(skip_serializing_if = "is_default")]
        name: Option<Name>,
    }

    /// Orders that have not been acknowledged.
    pub struct Orders from v1::Orders {
        /// In the order that they were given.
        orders: Vec<Order>,
        /// Pass this back to get only later ones.
        cursor: u64,
        /// Whether the group is in the config.
        place: Place,
    }

    /// What became of a batch of acknowledgements.
    pub struct Acked from v1::Acked {
        /// How many matched a pending order.
        accepted: u32,
        /// How many were late or repeated, which is harmless.
        ignored: u32,
        /// In a durable map, how many of the ignored ones answer no order that was ever given.
        never_ordered: u32,
    }

    /// What workers have published.
    pub struct Reports from v1::Reports {
        /// By group: those that changed since the cursor.
        #[schema(value_type = Object)]
        reports: BTreeMap<Name, serde_json::Value>,
        /// Pass this back to get only later ones.
        cursor: u64,
    }

    /// What giving up on a group did, or would do.
    pub struct Abandoned from v1::Abandoned {
        /// False if this is only a preview.
        done: bool,
        /// Shards that go back to a group that still has a frozen copy.
        recovered: Vec<u32>,
        /// Shards that start again, empty.
        lost: Vec<u32>,
    }
}
