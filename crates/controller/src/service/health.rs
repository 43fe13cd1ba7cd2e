//! Whether a map is healthy, and its verdict: one sentence that leads with what is worst.
//!
//! The work grows with the map's groups and its unsettled shards, so an overview can afford it for every map.

use std::{collections::BTreeMap, time::Duration};

use serde::Deserialize;
use shardwright_placement::{Name, Shard, some_of};
use shardwright_proto::{
    model::{Health, Mode, Step},
    v1,
};

use super::{
    copies::{Coverage, coverage},
    leases::Leases,
    waiting::{active_order, handoff},
};
use crate::{
    ledger::{Entry, GroupState, Obstacle, Order},
    machine::Map,
};

/// A worker may copy for this long before its prepare counts as stuck. Any other step gets the release timeout.
const LONGEST_PREPARE_MS: u64 = 3_600_000;

pub(super) struct Assessment {
    pub healthy: bool,
    pub verdict: String,
    pub failing: BTreeMap<Shard, v1::Failing>,
    pub unsettled: u32,
    pub unserved: u32,
    pub stuck: u32,
    pub coverage: Coverage,
    pub store_groups: Vec<v1::StoreGroup>,
}

/// The parts of a store group's report that the controller reads.
#[derive(Deserialize, Default)]
#[serde(default)]
struct StoreReport {
    store_group: String,
    leader: u64,
    nodes: Vec<ReportedNode>,
    full_nodes: Vec<u64>,
    rolled_back: String,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct ReportedNode {
    id: u64,
    address: String,
    redis: String,
    up: bool,
}

pub(super) fn assess(map: &Map, leases: &Leases, now: u64) -> Assessment {
    let mut silent = Vec::new();
    let mut broken = None;
    let mut store_groups = Vec::new();
    for (name, group_state) in map.ledger.groups() {
        let heard = leases.heard(map, name);
        // It has missed three renewals in a row.
        let is_overdue = group_state.health() == Health::Up
            && heard.quiet > Duration::from_millis(group_state.record.lease_ms * 7 / 10);
        if (group_state.is_down() || is_overdue)
            && (map.ledger.unfinished(name) > 0 || group_state.weight > Some(0))
        {
            silent.push(name);
        }
        let report =
            serde_json::from_str::<StoreReport>(&heard.report).ok().filter(|it| it.store_group == **name);
        if let Some(report) = report {
            if !report.rolled_back.is_empty() {
                broken = Some(format!(
                    "Broken: {name} was rolled back to an older copy of its data, and serves nothing: {}. Put its newest \
                     data back, or restart it with --accept-rollback.",
                    report.rolled_back
                ));
            }
            store_groups.push(store_group(group_state, report));
        }
    }

    let failing = failing(map, leases, now);
    let unsettled: Vec<_> =
        map.ledger.unsettled().filter_map(|shard| Some((shard, map.ledger.entry(shard)?))).collect();
    let stuck: Vec<_> = unsettled
        .iter()
        .filter(|(_, entry)| active_order(entry).is_some_and(|it| is_stuck(map, entry, it, now)))
        .collect();
    let unserved: Vec<_> =
        unsettled.iter().filter(|(_, entry)| entry.target.is_some() && !entry.is_served()).collect();
    let in_flight = unsettled.iter().filter(|(_, entry)| active_order(entry).is_some()).count();
    let shards = map.info.shards;
    let progress = format!("{} of {shards} shards are not settled", unsettled.len());
    let waiting = |&(shard, entry): &(Shard, &Entry)| handoff(map, shard, entry, now);
    let unassigned =
        || shards - map.config.groups().map(|(name, _)| map.config.primaries_on(name)).sum::<u32>();
    let mut coverage = coverage(map);

    let problem = if broken.is_some() {
        broken
    } else if !silent.is_empty() {
        let stranded: usize = silent.iter().map(|group| map.ledger.holdings(group).count()).sum();
        let held = if stranded > 0 { format!(", with {stranded} shards") } else { String::new() };
        let progress = coverage.remark.as_ref().filter(|_| !coverage.short.is_empty()).unwrap_or(&progress);
        Some(format!("Degraded: no word from {}{held}; {progress}.", some_of(silent.iter())))
    } else if let Some(first) = failing.values().find(|it| it.parked).or(failing.values().next()) {
        let v1::Failing { shard, group, error, parked, .. } = first;
        let shard = map.label(*shard);
        let place = if *parked {
            format!("is parked until `shardwright retry {shard}{}`; last on", map.flag())
        } else {
            "on".to_owned()
        };
        Some(format!(
            "Failing: {} of {shards} shards. Shard {shard} {place} {group}: {error}.",
            failing.len()
        ))
    } else if let Some(first) = stuck.iter().map(|it| waiting(it)).max_by_key(|it| it.age_ms) {
        let v1::Handoff { shard, age_ms, waits_for, epoch, .. } = first;
        let shard = map.label(shard);
        Some(format!(
            "Stuck: shard {shard} has waited {} s for {waits_for}, at epoch {epoch}; {progress}.",
            age_ms / 1000
        ))
    } else if let Some(first) = unserved.iter().find(|(_, entry)| is_held_up(map, entry)) {
        Some(format!("Blocked: {progress}, waiting for {}.", waiting(first).waits_for))
    } else if map.mode == Mode::Leased
        && map.info.version > 0
        && map.config.groups().all(|(_, it)| it.weight == 0)
        && unassigned() > 0
    {
        Some(format!("Unserved: no worker is left to take the {shards} shards."))
    } else {
        coverage.problem.take()
    };
    let progress_or_rest = || match unsettled.first() {
        Some(first) if in_flight == 0 => {
            format!("Blocked: {progress}, waiting for {}.", waiting(first).waits_for)
        }
        Some(_) => format!("Moving: {progress}, with {in_flight} hand-offs in flight."),
        None => match unassigned() {
            0 if shards == 0 => {
                format!("Empty: it has no shards. Add some with `shardwright shard add{}`.", map.flag())
            }
            0 if coverage.remark.is_some() => {
                format!("Settled, but {}.", coverage.remark.as_deref().unwrap_or_default())
            }
            0 => format!("Settled: all {shards} shards are with their targets."),
            all if all == shards => format!("Empty: no group has any of the {shards} shards."),
            some => format!("Settled, but {some} of {shards} shards have no group."),
        },
    };
    Assessment {
        healthy: problem.is_none(),
        verdict: problem.unwrap_or_else(progress_or_rest),
        failing,
        unsettled: unsettled.len() as u32,
        unserved: unserved.len() as u32,
        stuck: stuck.len() as u32,
        store_groups,
        coverage,
    }
}

fn is_stuck(map: &Map, entry: &Entry, order: Order<'_>, now: u64) -> bool {
    let has_process = map.ledger.group(order.group).is_some_and(|it| it.health() != Health::Unattached);
    let is_copying = order.step == Step::Prepare && has_process && entry.is_served();
    now.saturating_sub(order.since)
        > if is_copying { LONGEST_PREPARE_MS } else { map.info.release_timeout_ms }
}

/// Whether a shard that nobody serves is waiting for more than its hand-off, or its turn for one.
fn is_held_up(map: &Map, entry: &Entry) -> bool {
    let obstacle = || map.ledger.obstacle(entry.holder_name(), entry.destination().or(entry.target.as_ref()));
    active_order(entry).is_none_or(|order| order.is_follow)
        && (entry.unclaimed || obstacle().is_some_and(|it| !matches!(it, Obstacle::AtCap(_))))
}

fn failing(map: &Map, leases: &Leases, now: u64) -> BTreeMap<Shard, v1::Failing> {
    let mut failing = BTreeMap::new();
    for (shard, entry) in map.ledger.failed() {
        let found = match (entry.trouble.as_ref().filter(|it| it.parked), entry.last_error()) {
            (Some(trouble), _) => v1::Failing {
                shard,
                group: trouble.groups.last().cloned().unwrap_or_default(),
                error: trouble.error.clone(),
                parked: true,
                retry_in_ms: Some(trouble.not_before.saturating_sub(now)),
            },
            (None, Some(error)) if !entry.is_settled() => {
                // The ledger starts each error with the name of the group.
                let group = error.split(' ').next().filter(|it| Name::new(it).is_ok()).unwrap_or_default();
                v1::Failing { shard, group: group.to_owned(), error: error.clone(), ..Default::default() }
            }
            _ => continue,
        };
        failing.insert(shard, found);
    }
    for (group, reported) in leases.failing(map) {
        let v1::ShardFailure { shard, error, .. } = reported.failure;
        if !failing.get(&shard).is_some_and(|known| known.parked) {
            failing
                .insert(shard, v1::Failing { shard, group: group.to_string(), error, ..Default::default() });
        }
    }
    failing
}

fn store_group(group_state: &GroupState, report: StoreReport) -> v1::StoreGroup {
    let node = |ReportedNode { id, address, redis, up }| v1::StoreNode {
        id,
        address,
        redis,
        leader: id == report.leader,
        up,
        disk_nearly_full: report.full_nodes.contains(&id),
    };
    v1::StoreGroup {
        name: report.store_group,
        health: group_state.health().into(),
        shards: group_state.shard_count() as u32,
        nodes: report.nodes.into_iter().map(node).collect(),
    }
}
