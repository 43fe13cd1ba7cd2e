//! All that is wrong with one map, and its verdict: one sentence that leads with what is worst.
//!
//! The work grows with the map's groups and its unsettled shards, so an overview can afford it for every map.

use std::collections::{BTreeMap, BTreeSet};

use shardwright_host::Bug;
use shardwright_placement::{Name, Shard, some_of};
use shardwright_proto::{
    FromWire,
    model::{Contact, Health, Mode, Step},
    v1,
};

use super::{
    copies::{Coverage, coverage},
    heard::Heard,
    problems::{Cause, Problem},
    store_groups,
    waiting::{active_order, handoff, is_stuck},
};
use crate::{
    ledger::{Entry, Obstacle},
    state::Map,
};

pub(crate) struct MapView {
    pub healthy: bool,
    pub verdict: String,
    /// Worst first.
    pub problems: Vec<Problem>,
    pub failing: BTreeMap<Shard, v1::Failing>,
    pub unsettled: u32,
    pub unserved: u32,
    pub stuck: u32,
    /// How many groups have shards and cannot serve, and how many have not been heard from yet.
    pub lost_groups: u32,
    pub unheard_groups: u32,
    pub coverage: Coverage,
    pub store_groups: Vec<v1::StoreGroup>,
}

/// What each of the questions below starts from.
struct Facts<'a> {
    map: &'a Map,
    heard: &'a Heard,
    unsettled: Vec<(Shard, &'a Entry)>,
    progress: String,
}

impl MapView {
    pub fn of(map: &Map, heard: &Heard) -> Self {
        let unsettled: Vec<_> =
            map.ledger.unsettled().filter_map(|shard| Some((shard, map.ledger.entry(shard)?))).collect();
        let progress = format!("{} of {} shards are not settled", unsettled.len(), map.info.shards);
        let facts = Facts { map, heard, unsettled, progress };
        let (failing, mut coverage) = (failing(map, heard), coverage(map, heard));
        let (lost, unheard) = (facts.groups(Contact::Lost), facts.groups(Contact::Unheard));
        let is_overdue =
            |entry: &Entry| active_order(entry).is_some_and(|it| is_stuck(map, entry, it, heard.unix_millis));
        let stuck = facts.handoffs(|entry| !Bug::MissStuckShard.passes(!is_overdue(entry)));

        let mut problems = Vec::new();
        let store_groups = store_groups::inspect(map, heard, &mut problems);
        problems.extend(facts.silent(&lost, &coverage));
        problems.extend(facts.breaches().chain(facts.unserved()));
        problems.extend(facts.failing(&failing));
        problems.extend(oldest(&stuck).map(|it| stuck_problem(map, it, &facts.progress)));
        if !unheard.is_empty() {
            let text = format!(
                "Unknown: the controller has a new leader, which has not yet heard from {}.",
                some_of(unheard.iter())
            );
            problems.push(
                Problem::of_map(map, Cause::Unheard, text).advise("Wait for a renewal, and run", "status"),
            );
        }
        let advice = "Add groups, or ask for fewer standbys. See the groups with";
        problems.extend(
            coverage
                .problem
                .take()
                .map(|it| Problem::of_map(map, Cause::TooFewCopies, it).advise(advice, "status")),
        );
        problems.extend(facts.probation().chain(facts.slow_prepare()));
        problems.sort_by_key(Problem::cause);
        let unlawful = map.breaches().iter().filter(|it| !it.rule.prefer).flat_map(|it| &it.shards);
        let unplaced: BTreeSet<_> = unlawful.filter(|&&shard| map.config.target(shard).is_none()).collect();

        let worst = problems.first().filter(|it| it.cause() < Cause::DiskNearlyFull);
        Self {
            healthy: worst.is_none(),
            verdict: worst.map_or_else(|| facts.progress_or_rest(&coverage), |it| it.text.clone()),
            unsettled: facts.unsettled.len() as u32,
            unserved: (facts
                .unsettled
                .iter()
                .filter(|(_, it)| it.target.is_some() && !it.is_served())
                .count()
                + unplaced.len()) as u32,
            stuck: stuck.len() as u32,
            lost_groups: lost.iter().filter(|&&it| map.ledger.unfinished(it) > 0).count() as u32,
            unheard_groups: unheard.len() as u32,
            problems,
            failing,
            store_groups,
            coverage,
        }
    }
}

fn oldest(handoffs: &[v1::Handoff]) -> Option<&v1::Handoff> {
    handoffs.iter().rev().max_by_key(|it| it.age_ms)
}

impl<'a> Facts<'a> {
    /// Those with this contact that have, or are to have, any shard.
    fn groups(&self, contact: Contact) -> Vec<&'a Name> {
        let Self { map, heard, .. } = *self;
        let found = map.ledger.groups().filter(|(name, _)| heard.contact(map, name) == contact);
        found
            .filter(|(name, it)| it.weight > Some(0) || map.ledger.unfinished(name) > 0)
            .map(|(name, _)| name)
            .collect()
    }

    fn waiting(&self, &(shard, entry): &(Shard, &Entry)) -> v1::Handoff {
        handoff(self.map, shard, entry, self.heard.unix_millis)
    }

    fn handoffs(&self, is_wanted: impl Fn(&Entry) -> bool) -> Vec<v1::Handoff> {
        self.unsettled.iter().filter(|(_, entry)| is_wanted(entry)).map(|it| self.waiting(it)).collect()
    }

    fn unassigned(&self) -> u32 {
        let config = &self.map.config;
        self.map.info.shards - config.groups().map(|(name, _)| config.primaries_on(name)).sum::<u32>()
    }

    fn silent(&self, lost: &[&Name], coverage: &Coverage) -> Option<Problem> {
        let Self { map, heard, .. } = *self;
        let silent: Vec<_> = lost.iter().filter(|it| heard.leaderless_report(it).is_none()).collect();
        let quiet = silent.iter().map(|group| heard.quiet(group)).max()?;
        let stranded: usize = silent.iter().map(|group| map.ledger.holdings(group).count()).sum();
        let held = if stranded > 0 { format!(", with {stranded} shards") } else { String::new() };
        let progress =
            coverage.remark.as_ref().filter(|_| !coverage.short.is_empty()).unwrap_or(&self.progress);
        let text = format!("Degraded: no word from {}{held}; {progress}.", some_of(silent.iter()));
        let problem = Problem::of_map(map, Cause::Silent, text).aged(quiet.as_millis() as u64);
        Some(match map.mode {
            Mode::Durable => {
                let servers = map.ledger.group(silent[0]).map_or(&[][..], |it| &it.record.servers);
                let place = if servers.is_empty() {
                    String::new()
                } else {
                    format!(", at {}", some_of(servers.iter()))
                };
                let advice = format!(
                    "Start {} again{place}. Only if its disks are gone for good, give it up, which loses its data. See what would be lost with",
                    silent[0]
                );
                problem.advise(&advice, &format!("abandon {}", silent[0]))
            }
            _ => problem
                .advise("Start it again, or wait for its shards to move. Follow that with", "status --wait"),
        })
    }

    fn breaches(&self) -> impl Iterator<Item = Problem> {
        let map = self.map;
        map.breaches().iter().map(|it| {
            let (cause, lead) =
                if it.rule.prefer { (Cause::RuleGaveWay, "") } else { (Cause::Unlawful, "Unserved: ") };
            let text = map.describe(it).replacen("No group", "no group", 1);
            let advice = "Start or label a group that suits it, or remove the rule with";
            Problem::of_map(map, cause, lead.to_owned() + &text)
                .about(&it.name)
                .advise(advice, &format!("rule remove {}", it.name))
        })
    }

    fn unserved(&self) -> Option<Problem> {
        let map = self.map;
        let is_blocked =
            |entry: &Entry| entry.target.is_some() && !entry.is_served() && is_held_up(map, entry);
        if let Some(first) = self.unsettled.iter().find(|(_, entry)| is_blocked(entry) && !entry.is_parked())
        {
            let text = format!("Blocked: {}, waiting for {}.", self.progress, self.waiting(first).waits_for);
            return Some(
                Problem::of_map(map, Cause::Unserved, text)
                    .advise("See what each shard waits for with", "status"),
            );
        }
        let has_no_worker =
            map.mode == Mode::Leased && map.info.version > 0 && map.weighted().next().is_none();
        (has_no_worker && self.unassigned() > 0).then(|| {
            let text = format!("Unserved: no worker is left to take the {} shards.", map.info.shards);
            Problem::of_map(map, Cause::Unserved, text)
                .advise("Start a worker, and follow it with", "status --wait")
        })
    }

    fn failing(&self, failing: &BTreeMap<Shard, v1::Failing>) -> Option<Problem> {
        let map = self.map;
        let v1::Failing { shard: number, group, error, parked, .. } =
            failing.values().find(|it| it.parked).or(failing.values().next())?;
        let shard = map.label(*number);
        let place = if *parked {
            format!("is parked until `shardwright retry {shard}{}`; last on", map.flag())
        } else {
            "on".to_owned()
        };
        let text = format!(
            "Failing: {} of {} shards. Shard {shard} {place} {group}: {error}.",
            failing.len(),
            map.info.shards
        );
        let problem = Problem::of_map(map, Cause::Failing, text);
        let entry = map.ledger.entry(*number)?;
        let holder =
            entry.holder_name().filter(|&it| **it != **group && entry.target.as_deref() == Some(group));
        let other =
            map.weighted().map(|(name, _)| name).find(|&it| **it != **group && self.heard.can_serve(map, it));
        let fix = format!("Put right what the error names: {group} keeps trying.");
        Some(
            match (
                holder,
                other.filter(|_| map.mode == Mode::Leased && entry.target.as_deref() == Some(group)),
            ) {
                _ if *parked => {
                    problem.advise("Put right what the error names, and then run", &format!("retry {shard}"))
                }
                (Some(holder), _) => problem
                    .advise(&format!("{fix} To call the move off, run"), &format!("move {shard} {holder}")),
                (_, Some(other)) => problem.advise(
                    &format!("{fix} To try another group now, run"),
                    &format!("move {shard} {other}"),
                ),
                _ => problem.advise(&format!("{fix} Follow that with"), "status --wait"),
            },
        )
    }

    fn probation(&self) -> impl Iterator<Item = Problem> {
        self.map.ledger.groups().filter(|(_, it)| it.is_on_probation()).map(|(name, it)| {
            let text =
                format!("Every shard failed on {name}, so it gets only one, on trial, until it serves that.");
            let advice = format!(
                "Look in the log of {name}. Once it is mended, you can give it its share at once with"
            );
            let command = format!("update {name} --weight {}", it.record.undamped_weight);
            Problem::of_map(self.map, Cause::Probation, text).about(name).advise(&advice, &command)
        })
    }

    fn slow_prepare(&self) -> Option<Problem> {
        let is_slow = |entry: &Entry| {
            let prepare = entry.orders().find(|order| order.step == Step::Prepare && entry.is_served());
            prepare.is_some_and(|it| {
                self.heard.unix_millis.saturating_sub(it.since) > self.map.info.release_timeout_ms
            })
        };
        let slow = self.handoffs(is_slow);
        let v1::Handoff { shard, from, to, age_ms, .. } = oldest(&slow).filter(|it| !it.stuck)?;
        let shard = self.map.label(*shard);
        let text =
            format!("{to} has been preparing shard {shard} for {} s. {from} still serves it.", age_ms / 1000);
        let advice = format!("If that is too long, look in the log of {to}. To call the move off, run");
        Some(
            Problem::of_map(self.map, Cause::SlowPrepare, text)
                .aged(*age_ms)
                .advise(&advice, &format!("move {shard} {from}")),
        )
    }

    fn progress_or_rest(&self, coverage: &Coverage) -> String {
        let (progress, shards) = (&self.progress, self.map.info.shards);
        let in_flight = self.unsettled.iter().filter(|(_, entry)| active_order(entry).is_some()).count();
        match (self.unsettled.first(), self.unassigned(), &coverage.remark) {
            (Some(first), ..) if in_flight == 0 => {
                format!("Blocked: {progress}, waiting for {}.", self.waiting(first).waits_for)
            }
            (Some(_), ..) => format!("Moving: {progress}, with {in_flight} hand-offs in flight."),
            _ if shards == 0 => {
                format!("Empty: it has no shards. Add some with `shardwright shard add{}`.", self.map.flag())
            }
            (_, 0, Some(remark)) => format!("Settled, but {remark}."),
            (_, 0, None) if !self.map.breaches().is_empty() => {
                format!(
                    "Settled, but rule {} has given way.",
                    some_of(self.map.breaches().iter().map(|it| &it.name))
                )
            }
            (_, 0, None) => format!("Settled: all {shards} shards are with their targets."),
            (_, all, _) if all == shards => format!("Empty: no group has any of the {shards} shards."),
            (_, some, _) => format!("Settled, but {some} of {shards} shards have no group."),
        }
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
    active_order(entry).is_none_or(|order| order.step == Step::Follow)
        && (entry.unclaimed || obstacle().is_some_and(|it| !matches!(it, Obstacle::AtCap(_))))
}

fn failing(map: &Map, heard: &Heard) -> BTreeMap<Shard, v1::Failing> {
    let mut failing = BTreeMap::new();
    for (shard, entry) in map.ledger.failed() {
        let found = match (entry.history.as_ref().filter(|it| it.parked), entry.last_error()) {
            (Some(history), _) => v1::Failing {
                shard,
                group: history.groups.last().cloned().unwrap_or_default(),
                error: history.error.clone(),
                parked: true,
                retry_in_ms: Some(history.not_before.saturating_sub(heard.unix_millis)),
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
    for (group, reported) in heard.failing(map) {
        let v1::ShardFailure { shard, error, .. } = reported.failure.clone();
        if !failing.get(&shard).is_some_and(|known| known.parked) {
            failing
                .insert(shard, v1::Failing { shard, group: group.to_string(), error, ..Default::default() });
        }
    }
    failing
}
