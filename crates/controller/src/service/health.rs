//! Whether a map is healthy, and its verdict: one sentence that leads with what is worst.
//!
//! The work grows with the map's groups and its unsettled shards, so an overview can afford it for every map.

use std::{collections::BTreeMap, time::Duration};

use serde::Deserialize;
use shardwright_placement::{Name, Shard, some_of};
use shardwright_proto::{
    FromWire,
    model::{Health, Mode, Step},
    v1,
};

use super::{
    copies::{Coverage, coverage},
    leases::Leases,
    problems::{Cause, Problem},
    waiting::{active_order, handoff, is_stuck},
};
use crate::{
    ledger::{Entry, GroupState, Obstacle},
    machine::Map,
};

pub(super) struct Assessment {
    pub healthy: bool,
    pub verdict: String,
    /// What the verdict names, if the map is not healthy.
    pub problem: Option<Problem>,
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
    level: u32,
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
    let mut silent_for = Duration::ZERO;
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
            silent_for = silent_for.max(heard.quiet);
        }
        let report =
            serde_json::from_str::<StoreReport>(&heard.report).ok().filter(|it| it.store_group == **name);
        if let Some(report) = report {
            if !report.rolled_back.is_empty() {
                let text = format!(
                    "Broken: {name} was rolled back to an older copy of its data, and serves nothing: {}. Put its newest \
                     data back, or restart it with --accept-rollback.",
                    report.rolled_back
                );
                broken = Some(
                    Problem::of_map(map, Cause::RolledBack, text).advise("Then make sure with", "check"),
                );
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
        let text = format!("Degraded: no word from {}{held}; {progress}.", some_of(silent.iter()));
        let problem = Problem::of_map(map, Cause::Silent, text).aged(silent_for.as_millis() as u64);
        Some(match map.mode {
            Mode::Durable => problem.advise(
                "Start it again. If it is gone for good, see what giving it up would lose with",
                &format!("abandon {}", silent[0]),
            ),
            _ => problem
                .advise("Start it again, or wait for its shards to move. Follow that with", "status --wait"),
        })
    } else if let Some(first) = failing.values().find(|it| it.parked).or(failing.values().next()) {
        let v1::Failing { shard, group, error, parked, .. } = first;
        let shard = map.label(*shard);
        let place = if *parked {
            format!("is parked until `shardwright retry {shard}{}`; last on", map.flag())
        } else {
            "on".to_owned()
        };
        let text =
            format!("Failing: {} of {shards} shards. Shard {shard} {place} {group}: {error}.", failing.len());
        let problem = Problem::of_map(map, Cause::Failing, text);
        Some(problem.advise("Put right what the error names, and then run", &format!("retry {shard}")))
    } else if let Some(first) = stuck.iter().map(|it| waiting(it)).rev().max_by_key(|it| it.age_ms) {
        Some(stuck_problem(map, &first, &progress))
    } else if let Some(first) = unserved.iter().find(|(_, entry)| is_held_up(map, entry)) {
        let text = format!("Blocked: {progress}, waiting for {}.", waiting(first).waits_for);
        Some(
            Problem::of_map(map, Cause::Unserved, text)
                .advise("See what each shard waits for with", "status"),
        )
    } else if map.mode == Mode::Leased
        && map.info.version > 0
        && map.config.groups().all(|(_, it)| it.weight == 0)
        && unassigned() > 0
    {
        let text = format!("Unserved: no worker is left to take the {shards} shards.");
        Some(
            Problem::of_map(map, Cause::Unserved, text)
                .advise("Start a worker, and follow it with", "status --wait"),
        )
    } else {
        let problem = coverage.problem.take().map(|text| Problem::of_map(map, Cause::TooFewCopies, text));
        problem.map(|it| it.advise("Add groups, or ask for fewer standbys. See the groups with", "status"))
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
        verdict: problem.as_ref().map_or_else(progress_or_rest, |it| it.text.clone()),
        problem,
        failing,
        unsettled: unsettled.len() as u32,
        unserved: unserved.len() as u32,
        stuck: stuck.len() as u32,
        store_groups,
        coverage,
    }
}

fn stuck_problem(map: &Map, handoff: &v1::Handoff, progress: &str) -> Problem {
    let v1::Handoff { from, age_ms, waits_on, waits_for, epoch, .. } = handoff;
    let shard = map.label(handoff.shard);
    let text = format!(
        "Stuck: shard {shard} has waited {} s for {waits_for}, at epoch {epoch}; {progress}.",
        age_ms / 1000
    );
    let problem = Problem::of_map(map, Cause::Stuck, text).aged(*age_ms);
    let has_process = map.ledger.group(waits_on).is_some_and(|it| it.health() != Health::Unattached);
    match handoff.step.and_then(|step| Step::from_wire(step).ok()) {
        Some(step) if !has_process => problem.advise(
            &format!("Once {waits_on} has really done that, say so with"),
            &format!("ack {shard} {step} --epoch {epoch} --group {waits_on}"),
        ),
        Some(Step::Prepare) if !from.is_empty() => problem.advise(
            &format!("Look in the log of {waits_on}. To call the move off, run"),
            &format!("move {shard} {from}"),
        ),
        _ => problem.advise(
            &format!("Look in the log of {waits_on}, or restart it. See what it has been told to do with"),
            &format!("orders --group {waits_on}"),
        ),
    }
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
        level: report.level,
        nodes: report.nodes.into_iter().map(node).collect(),
    }
}
