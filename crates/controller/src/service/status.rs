//! A map's status: how its holders differ from its targets, and what each unsettled shard is waiting for.

use std::collections::{BTreeMap, BTreeSet};

use shardwright_placement::{Name, Shard, some_of};
use shardwright_proto::{
    Packer,
    access::{Caller, Need},
    model::{Health, Place, Step},
    v1,
};

use super::{
    admission::Cost,
    dispatch::{Handle, Service},
    leases::Leases,
    reads::offload_if_large,
    routes::route,
};
use crate::{
    failure::Result,
    ledger::{Entry, GroupState, Obstacle},
    machine::Map,
};

const MAX_HANDOFFS_LISTED: usize = 1000;

impl Handle for v1::StatusRequest {
    fn need(&self) -> Need<'_> {
        Need::Read(&self.map)
    }

    fn cost(&self) -> Cost {
        Cost::WholeMap
    }

    async fn answer(&self, service: &Service, _: &Caller) -> Result<v1::Status> {
        let snapshot = service.state.read().await?;
        let map = snapshot.state.map(&self.map)?;
        let now = service.node().now().max(snapshot.unix_millis);
        let status = offload_if_large(map, || status(map, &service.leases, now));
        Ok(v1::Status { feature_level: service.node().level().number(), ..status })
    }
}

fn status(map: &Map, leases: &Leases, now: u64) -> v1::Status {
    let holders = Packer::assignment((0..map.info.shards).map(|shard| route(map, shard).0));
    let unsettled: Vec<_> =
        map.ledger.unsettled().filter_map(|shard| Some((shard, map.ledger.entry(shard)?))).collect();
    let (in_flight, waiting): (Vec<_>, Vec<_>) =
        unsettled.iter().partition(|(_, entry)| active_order(entry).is_some());
    let listed = in_flight.iter().chain(&waiting).take(MAX_HANDOFFS_LISTED);
    let mut status = v1::Status {
        map: Some(map.info.clone()),
        settled: unsettled.is_empty(),

        groups: groups(map, &holders, leases),
        holders: Some(holders),
        handoffs: listed.map(|&&(shard, entry)| handoff(map, shard, entry, now)).collect(),
        in_flight: in_flight.len() as u32,
        unserved: unsettled.iter().filter(|(_, entry)| entry.target.is_some() && !entry.is_served()).count()
            as u32,
        unsettled: unsettled.into_iter().map(|(shard, _)| shard).collect(),
        ..Default::default()
    };
    status.verdict = verdict(map, &status);
    status
}

fn groups(map: &Map, holders: &v1::Assignment, leases: &Leases) -> Vec<v1::GroupStatus> {
    let tally = |numbers: &[u32], names: usize| {
        let mut counts = vec![0; names + 1];
        numbers.iter().for_each(|&number| counts[number as usize] += 1);
        counts.split_off(1)
    };
    let listed = || map.config.groups().map(|(name, _)| name);
    let targets: BTreeMap<_, _> =
        listed().zip(tally(&map.config.packed_owners(), map.config.group_count())).collect();
    let held: BTreeMap<_, _> =
        holders.groups.iter().map(String::as_str).zip(tally(&holders.shards, holders.groups.len())).collect();
    let names: BTreeSet<_> = listed().chain(map.ledger.groups().map(|(name, _)| name)).collect();
    let describe = |name: &Name| {
        let group = map.config.group(name);
        let group_state = map.ledger.group(name);
        let servers =
            group_state.map(|group_state| &group_state.record.servers).or(group.map(|group| &group.servers));
        let (last_heard, report) = leases.last_renewal(map, name);
        v1::GroupStatus {
            name: name.to_string(),
            servers: servers.cloned().unwrap_or_default(),
            weight: group.map_or(0, |group| group.weight),
            place: group_state.map_or(Place::Joined, GroupState::place).into(),
            health: group_state.map_or(Health::Unattached, GroupState::health).into(),
            target: targets.get(name).copied().unwrap_or(0),
            held: held.get(name.as_str()).copied().unwrap_or(0),
            orders: group_state.map_or(0, GroupState::order_count) as u32,
            unfinished: map.ledger.unfinished(name) as u32,
            last_heard_ms: last_heard.map(|age| age.as_millis() as u64),
            report,
        }
    };
    names.into_iter().map(describe).collect()
}

/// The order that the shard is waiting for. The drop of a staged copy counts only if the target owes it, because only
/// then does it block a hand-off.
fn active_order(entry: &Entry) -> Option<crate::ledger::Order<'_>> {
    let matters =
        |group: &Name| entry.pending_drops.iter().any(|pending| pending.group == *group && !pending.staged);
    entry
        .orders()
        .find(|it| it.step != Step::Drop || matters(it.group) || Some(it.group) == entry.target.as_ref())
}

fn handoff(map: &Map, shard: Shard, entry: &Entry, now: u64) -> v1::Handoff {
    let text = |name: Option<&Name>| name.map(Name::to_string).unwrap_or_default();
    let health = |group: &Name| map.ledger.group(group).map_or(Health::Unattached, GroupState::health);
    let is_down = |group: &&Name| map.ledger.group(group).is_some_and(GroupState::is_down);
    let order = active_order(entry);
    let (waits_on, waits_for) = match (order, map.ledger.obstacle(entry.holder_name(), entry.target.as_ref()))
    {
        (Some(order), _) => match Some(order.group).filter(is_down).or(order.peer.filter(is_down)) {
            Some(down) if down == order.group || order.step == Step::Prepare => {
                (Some(down.clone()), format!("{down}, which is {}", health(down)))
            }
            _ => (Some(order.group.clone()), format!("{} to {}", order.group, order.step)),
        },
        _ if entry.unclaimed => match map.ledger.unreported().next() {
            Some(group) => (Some(group.clone()), format!("{group} to say what it holds, after the restore")),
            None => (None, "a group to claim it, after the restore".to_owned()),
        },
        (_, Some(Obstacle::NoProcess(group))) => {
            (Some(group.clone()), format!("{group}, which is {}", health(&group)))
        }
        _ if entry.timer().is_some() => (None, "its next attempt".to_owned()),
        (_, Some(Obstacle::AtCap(group))) => {
            (Some(group.clone()), format!("{group} to finish other hand-offs"))
        }
        (_, Some(Obstacle::Paused)) => (None, "`shardwright resume`".to_owned()),
        (_, Some(Obstacle::OldLeases)) => (None, "leases from before the restore to end".to_owned()),
        (_, Some(Obstacle::TooFewGroups { present, wanted })) => {
            (None, format!("{wanted} groups; {present} are there"))
        }
        (_, None) => (None, "its turn".to_owned()),
    };
    let (from, to) = match (&entry.handoff, order) {
        (Some(handoff), _) => (handoff.from.as_ref(), handoff.to.as_ref()),
        (None, Some(drop)) if entry.holder_name() == entry.target.as_ref() => {
            (Some(drop.group), entry.holder_name())
        }
        (None, _) => (entry.holder_name(), entry.target.as_ref()),
    };
    v1::Handoff {
        shard,
        from: text(from),
        to: text(to),
        step: order.map(|order| order.step.into()),
        epoch: order.map_or(0, |order| order.epoch),
        age_ms: order.map_or(0, |order| now.saturating_sub(order.since)),
        waits_on: text(waits_on.as_ref()),
        waits_for,
        error: entry.failure.as_ref().map(|failure| failure.error.clone()),
    }
}

/// What a group's report says of a rollback of its data, if anything.
fn rollback_evidence(report: &str) -> Option<String> {
    let report: serde_json::Value = serde_json::from_str(report).ok()?;
    report["rolled_back"].as_str().filter(|evidence| !evidence.is_empty()).map(str::to_owned)
}

/// Sums up the map's state in one sentence.
fn verdict(map: &Map, status: &v1::Status) -> String {
    let shards = map.info.shards;
    let left = status.unsettled.len();
    let is_down = |group: &&v1::GroupStatus| map.ledger.group(&group.name).is_some_and(GroupState::is_down);
    let down: Vec<_> = status.groups.iter().filter(is_down).filter(|it| it.held + it.target > 0).collect();
    let stranded: u32 = down.iter().map(|group| group.held).sum();
    let unassigned = map.config.targets().filter(Option::is_none).count();
    let progress = format!("{left} of {shards} shards are not settled");
    let rolled_back = |group: &v1::GroupStatus| Some((group.name.clone(), rollback_evidence(&group.report)?));
    if let Some((group, evidence)) = status.groups.iter().find_map(rolled_back) {
        return format!(
            "Broken: {group} was rolled back to an older copy of its data, and serves nothing: {evidence}. Put its newest \
             data back, or restart it with --accept-rollback."
        );
    }
    if !down.is_empty() {
        let names = some_of(down.iter().map(|group| &group.name));
        let held = if stranded > 0 { format!(", with {stranded} shards") } else { String::new() };
        return format!("Degraded: no word from {names}{held}; {progress}.");
    }
    if let Some(error) = status.handoffs.iter().find_map(|handoff| handoff.error.as_ref()) {
        return format!("Failing: {progress}; {error}.");
    }
    match status.handoffs.first() {
        Some(first) if status.in_flight == 0 => {
            format!("Blocked: {progress}, waiting for {}.", first.waits_for)
        }
        Some(_) => format!("Moving: {progress}, with {} hand-offs in flight.", status.in_flight),
        None if unassigned == shards as usize => format!("Empty: no group has any of the {shards} shards."),
        None if unassigned > 0 => format!("Settled, but {unassigned} of {shards} shards have no group."),
        None => format!("Settled: all {shards} shards are with their targets."),
    }
}
