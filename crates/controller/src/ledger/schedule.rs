//! Decides which waiting hand-offs start.
//!
//! They start in ascending shard order, as far as each group's cap (`max_handoffs`) allows. Waiting shards are indexed
//! by their (holder, target) pair, because whatever blocks one shard of a pair blocks them all. An advance looks only
//! at the pairs of groups that have changed, so an acknowledgement costs the same however many shards wait.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use shardwright_placement::{Name, Shard};
use shardwright_proto::model::{Health, Place, Step};

use super::{
    entry::GroupPair,
    group::GroupState,
    state::{Clock, Ledger},
};

/// Granting a shard that has no holder is exempt from `max_handoffs`, because nobody serves the shard while it waits.
/// This much higher limit only bounds a group's pending orders.
const MAX_GRANTS_IN_FLIGHT: usize = 4096;

/// Why a hand-off cannot start.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Obstacle {
    Paused,
    /// Leases from before a restore may still run.
    OldLeases,
    TooFewGroups {
        present: usize,
        wanted: u32,
    },
    NoProcess(Name),
    AtCap(Name),
}

/// How many hand-offs count toward each group's cap. It is a cache that lasts for one advance.
type Loads = BTreeMap<Name, usize>;

impl Ledger {
    /// Fires due timers, starts every hand-off that can start, and forgets groups that have left and have no process.
    pub fn advance(&mut self, clock: &mut Clock) {
        self.fire_timers(clock);
        self.end_permits(clock);
        self.tend_copies(clock);
        let grants_blocked = !self.may_grant();
        if std::mem::replace(&mut self.grants_blocked, grants_blocked) && !grants_blocked {
            self.changed_groups.extend(self.groups.keys().cloned());
        }

        let changed_groups = std::mem::take(&mut self.changed_groups);
        let mut loads = Loads::new();
        let mut heads: BTreeSet<_> =
            changed_groups.iter().flat_map(|group| self.first_of_each_pair(group, &mut loads)).collect();
        while let Some((shard, pair)) = heads.pop_first() {
            if self.check(&pair, &mut loads).is_err() {
                continue;
            }
            let (from, to) = pair.clone();
            let must_wait = match (&from, &to) {
                (None, Some(to)) => self.delay_suspect(shard, to, clock),
                // After a restore, a shard with data may have no target. Its holder keeps it until it has one.
                (Some(_), None) => {
                    clock.is_decided
                        && self.rules.durable
                        && self.entry(shard).is_some_and(|it| it.removed.is_none())
                }
                _ => false,
            };
            if from.is_some() && !must_wait {
                for (group, other) in [(&from, &to), (&to, &from)] {
                    let Some(group) = group.as_ref().filter(|group| self.counts(group, other)) else {
                        continue;
                    };
                    *loads.entry(group.clone()).or_default() += 1;
                }
            }
            let is_warm = self
                .entry(shard)
                .is_some_and(|entry| entry.ready_standbys().any(|it| Some(it) == to.as_ref()));
            let step = match &from {
                _ if to.is_some() && !is_warm => Step::Prepare,
                Some(_) => Step::Release,
                None => Step::Acquire,
            };
            if !must_wait {
                self.update(shard, |entry| entry.order(step, clock.next(), from, to, clock));
                self.set_release_deadline(shard, clock);
            }
            let waiting = pair.0.as_ref().or(pair.1.as_ref()).and_then(|group| self.group(group));
            let next =
                waiting.and_then(|group_state| group_state.waiting.get_next(&(pair.clone(), shard + 1)));
            heads.extend(next.filter(|(next, _)| *next == pair).map(|(_, shard)| (*shard, pair.clone())));
        }
        self.rest();

        let is_done = |group_state: &GroupState| {
            group_state.place() == Place::Left && group_state.health() == Health::Unattached
        };
        for group in changed_groups {
            if self.group(&group).is_some_and(is_done) {
                let until = self.groups[&group].record.permit_until;
                self.permits.remove(&(until, group.clone()));
                self.groups.remove(&group);
            }
        }
    }

    /// The lowest waiting shard of each of the group's pairs, leaving out the pairs that its cap blocks.
    fn first_of_each_pair(&self, group: &Name, loads: &mut Loads) -> Vec<(Shard, GroupPair)> {
        let Some(group_state) = self.group(group).filter(|group_state| !group_state.waiting.is_empty())
        else {
            return Vec::new();
        };
        let at_cap = self.is_at_cap(group, loads);
        let mut heads = Vec::new();
        let mut next = group_state.waiting.get_min();
        // The pair with no holder sorts first, and is the only one that the cap does not block.
        while let Some((pair, shard)) = next.filter(|(pair, _)| pair.0.is_none() || !at_cap) {
            heads.push((*shard, pair.clone()));
            next = group_state
                .waiting
                .range((Bound::Excluded((pair.clone(), Shard::MAX)), Bound::Unbounded))
                .next();
        }
        heads
    }

    /// What keeps a hand-off from `from` to `to` from starting.
    pub fn obstacle(&self, from: Option<&Name>, to: Option<&Name>) -> Option<Obstacle> {
        self.check(&(from.cloned(), to.cloned()), &mut Loads::new()).err()
    }

    fn check(&self, (from, to): &GroupPair, loads: &mut Loads) -> Result<(), Obstacle> {
        if let Some(absent) =
            from.iter().chain(to).find(|group| !self.group(group).is_some_and(|it| self.is_available(it)))
        {
            return Err(Obstacle::NoProcess(absent.clone()));
        }
        let full = match from {
            None if self.rules.no_grants_until > 0 => return Err(Obstacle::OldLeases),
            None if self.grants_blocked => {
                return Err(Obstacle::TooFewGroups {
                    present: self.groups_present(),
                    wanted: self.rules.min_groups,
                });
            }
            None => {
                to.iter().find(|group| self.group(group).is_some_and(|it| it.grants >= MAX_GRANTS_IN_FLIGHT))
            }
            Some(_) if self.rules.paused => return Err(Obstacle::Paused),
            Some(_) => from.iter().chain(to).find(|group| self.is_at_cap(group, loads)),
        };
        full.map_or(Ok(()), |group| Err(Obstacle::AtCap(group.clone())))
    }

    fn is_at_cap(&self, group: &Name, loads: &mut Loads) -> bool {
        let load = *loads.entry(group.clone()).or_insert_with(|| {
            let in_flight =
                self.group(group).into_iter().flat_map(|group_state| group_state.in_flight.values());
            in_flight.filter(|other| self.counts(group, other)).count()
        });
        load >= self.rules.max_handoffs as usize
    }

    /// Whether a hand-off between `group` and `other` counts toward the cap of `group`. It does not if `group` is up
    /// and `other` is silent or restarting, so that a dead group cannot block a live one's other hand-offs.
    fn counts(&self, group: &Name, other: &Option<Name>) -> bool {
        let is_silent = |group_state: &GroupState| group_state.record.silent || group_state.record.restarting;
        !(other.as_ref().and_then(|other| self.group(other)).is_some_and(is_silent)
            && self.group(group).is_some_and(|group_state| group_state.health() == Health::Up))
    }

    /// Whether a group can take part in a hand-off. A durable group needs no process, because a script may drive it.
    fn is_available(&self, group_state: &GroupState) -> bool {
        if self.rules.durable { !group_state.is_down() } else { group_state.health() == Health::Up }
    }

    fn groups_present(&self) -> usize {
        self.groups
            .values()
            .filter(|it| (it.weight > Some(0) || it.is_on_probation()) && self.is_available(it))
            .count()
    }

    /// Whether shards with no holder may be granted now.
    pub fn may_grant(&self) -> bool {
        let enough = self.rules.min_groups == 0 || self.groups_present() >= self.rules.min_groups as usize;
        enough && self.rules.no_grants_until == 0
    }
}
