//! Keeps the shards of a leased map from waiting for a group that cannot serve them. All of this is from level 3.
//!
//! A group on which every shard has failed is put *on probation*. It has no weight. After a wait that doubles with each
//! failure it is given one shard, and it gets its weight back once it has served that.

use std::collections::BTreeMap;

use shardwright_host::Bug;
use shardwright_placement::{Change, Name, Shard};
use shardwright_proto::{
    Error, MAX_FAILING,
    model::{Contact, Step},
};

use super::{edit::Edit, returns::wait_ms};
use crate::{
    ledger::{Entry, GroupState},
    state::Map,
    view::Heard,
};

/// With the delays between them, this many failed steps take about as long as `FAILING_MS`.
pub(super) const FAILED_STEPS: u32 = 7;
const FAILING_MS: u64 = 10_000;
const TRIAL_MS: u64 = 10_000;
const TRIAL_CANDIDATES: usize = 64;

pub(super) enum Rescue {
    /// Its holder cannot serve it, and is no longer its target.
    Evict(Shard),
    /// Nobody holds it, and the group that it waits for is lost.
    Redirect {
        shard: Shard,
        from: Name,
    },
    /// It has to leave its holder, and its target keeps failing to get ready.
    TryNext {
        shard: Shard,
        to: Name,
    },
    /// A group that was passed over can serve again.
    Rebalance(Name),
    StartTrial(Name, Shard),
    FailTrial(Name),
}

pub(super) fn due<'a>(map: &'a Map, heard: &'a Heard) -> impl Iterator<Item = Rescue> + 'a {
    let live = move || map.weighted().map(|(name, _)| name).filter(move |name| heard.can_serve(map, name));
    let lawful = move |shard| live().filter(move |name| map.config.rule_against(shard, name).is_none());
    let is_acquiring =
        |entry: &Entry| entry.failure.is_some() && entry.orders().any(|it| it.step == Step::Acquire);
    let failed = map.ledger.failed().filter(move |(_, entry)| is_acquiring(entry));
    // No target can catch up with a primary that is failing.
    let reported = heard
        .failing(map)
        .filter_map(|(_, it)| Some((it.failure.shard, map.ledger.entry(it.failure.shard)?)));
    let reported = reported.filter(|(_, entry)| entry.is_replicated() && entry.handoff.is_none());
    let evictions = failed
        .chain(reported)
        .filter(|(_, entry)| !Bug::IgnoreDrain.passes(entry.holder_name() == entry.target.as_ref()));

    let lost = map.ledger.groups().filter(move |(name, _)| heard.contact(map, name) == Contact::Lost);
    let redirects = lost.filter(move |_| map.ledger.may_grant() && live().next().is_some()).flat_map(
        move |(group, _)| {
            // A restart moves nothing: the shards that the group served wait for it.
            let others = map.ledger.awaiting(group).filter(move |(shard, it)| {
                it.target.as_ref() == Some(group)
                    && it.last_holder.as_ref() != Some(group)
                    && !map.config.is_pinned(*shard)
                    && lawful(*shard).next().is_some()
            });
            others.map(|(shard, _)| Rescue::Redirect { shard, from: group.clone() })
        },
    );

    let try_next = map.ledger.failed().filter_map(move |(shard, entry)| {
        let target = entry
            .target
            .as_ref()
            .filter(|_| must_leave(map, shard, entry) && target_keeps_failing(entry, heard))?;
        let to = lawful(shard).find(|&it| it > target).or(lawful(shard).find(|&it| it != target))?;
        Some(Rescue::TryNext { shard, to: to.clone() })
    });
    let of_groups = map.ledger.groups().filter_map(move |(name, it)| match it.record.trial {
        Some(shard) if it.is_on_probation() && map.config.target(shard) != Some(name) => {
            Some(Rescue::FailTrial(name.clone()))
        }
        _ if map.info.paused || !heard.can_serve(map, name) => None,
        None if it.is_on_probation()
            && it.weight.is_some()
            && it.record.damped_until <= heard.unix_millis =>
        {
            let held = live().flat_map(|group| map.ledger.holdings(group)).map(|(shard, _)| shard);
            let is_at_rest = |&shard: &Shard| {
                !map.config.is_pinned(shard)
                    && map.ledger.entry(shard).is_some_and(Entry::is_settled)
                    && map.config.suits(shard, name)
            };
            // Each trial has another shard, in case the fault is with one of them.
            let candidates: Vec<_> = held.filter(is_at_rest).take(TRIAL_CANDIDATES).collect();
            let shard = candidates.get(it.record.failed_trials as usize % candidates.len().max(1))?;
            Some(Rescue::StartTrial(name.clone(), *shard))
        }
        _ => it.record.passed_over.then(|| Rescue::Rebalance(name.clone())),
    });
    evictions
        .map(|(shard, _)| Rescue::Evict(shard))
        .take(MAX_FAILING)
        .chain(redirects)
        .chain(try_next)
        .chain(of_groups)
}

/// Whether the shard is being drained from its holder, or is on its way to a trial.
fn must_leave(map: &Map, shard: Shard, entry: &Entry) -> bool {
    let group = |name: Option<&Name>| map.ledger.group(name?);
    let is_drained = group(entry.holder_name()).is_some_and(|it| it.weight <= Some(0));
    (is_drained || group(entry.target.as_ref()).is_some_and(GroupState::is_on_probation))
        && entry.is_served()
        && entry.holder_name() != entry.target.as_ref()
        && !map.config.is_pinned(shard)
}

fn target_keeps_failing(entry: &Entry, heard: &Heard) -> bool {
    let follower = entry.target.as_ref().and_then(|target| entry.follower(target));
    entry.keeps_failing(entry.target.as_ref(), FAILED_STEPS)
        || follower.is_some_and(|it| !it.error.is_empty() && it.since + FAILING_MS <= heard.unix_millis)
}

pub(super) fn has_passed_trial(map: &Map, heard: &Heard, group: &Name, group_state: &GroupState) -> bool {
    let Some(shard) = group_state.record.trial else { return false };
    let grant = map.ledger.entry(shard).filter(|it| it.is_served()).and_then(|it| it.holder.as_ref());
    grant.is_some_and(|it| it.group == *group && it.since + TRIAL_MS <= heard.unix_millis)
        && heard.failing(map).all(|(other, _)| other != group)
}

impl Edit {
    /// Call it for a group that a shard has been taken from. It does nothing unless that was the last.
    pub(super) fn start_probation(&mut self, group: &Name) -> Result<(), Error> {
        let weight = self.map.config.group(group).map_or(0, |it| it.weight);
        if weight == 0 || self.map.config.primaries_on(group) > 0 || self.map.weighted().nth(1).is_none() {
            return Ok(());
        }
        self.map.ledger.update_group(group, |record| record.undamped_weight = weight);
        self.fail_trial(group);
        let drain = Change::Update { group: group.clone(), servers: None, weight: Some(0), zone: None };
        self.commit(self.plan(&[drain])?, &format!("every shard failed on {group}"));
        Ok(())
    }

    fn fail_trial(&mut self, group: &Name) {
        let now = self.clock.now;
        self.map.ledger.update_group(group, |record| {
            (record.damped_until, record.trial) = (now + wait_ms(record.failed_trials), None);
            record.failed_trials += 1;
        });
    }

    pub(super) fn rescue(&mut self, heard: &Heard) -> Result<(), Error> {
        let map = self.map.clone();
        let live = map.weighted().filter(|(name, _)| heard.can_serve(&map, name));
        let mut counts: BTreeMap<_, _> =
            live.map(|(name, it)| (name, (map.config.primaries_on(name), it.weight.unwrap_or(1)))).collect();
        let mut changes = BTreeMap::<String, Vec<Change>>::new();
        let mut assign = |shard, group: &Name, reason| {
            changes.entry(reason).or_default().push(Change::Move { shard, group: group.clone(), pin: false });
        };
        let mut returned = Vec::new();
        for rescue in due(&map, heard) {
            match rescue {
                Rescue::Evict(shard) => self.map.ledger.evict(shard, &mut self.clock),
                Rescue::Redirect { shard, from } => {
                    let cost = |name: &Name, (count, weight): (u32, u32)| {
                        (
                            !map.config.suits(shard, name),
                            map.config.standbys(shard).all(|it| it != name),
                            (u64::from(count + 1) << 32) / u64::from(weight),
                        )
                    };
                    let lawful =
                        counts.iter_mut().filter(|(name, _)| map.config.rule_against(shard, name).is_none());
                    let Some((to, (count, _))) = lawful.min_by_key(|(name, it)| cost(name, **it)) else {
                        continue;
                    };
                    *count += 1;
                    self.map.ledger.update_group(&from, |record| record.passed_over = true);
                    assign(shard, to, format!("{from} cannot serve now"));
                }
                Rescue::TryNext { shard, to } => assign(shard, &to, "its target kept failing".to_owned()),
                Rescue::StartTrial(group, shard) => {
                    self.map.ledger.update_group(&group, |record| record.trial = Some(shard));
                    assign(shard, &group, format!("a trial of {group}"));
                }
                Rescue::FailTrial(group) => self.fail_trial(&group),
                Rescue::Rebalance(group) => returned.push(group),
            }
        }
        for (reason, moves) in changes {
            self.commit(self.plan(&moves)?, &reason);
        }
        for group in returned {
            self.map.ledger.update_group(&group, |record| record.passed_over = false);
            self.commit(self.plan(&[Change::Rebalance])?, &format!("{group} can serve again"));
        }
        Ok(())
    }
}
