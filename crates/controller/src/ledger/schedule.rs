//! Which waiting hand-offs start.
//!
//! They start in ascending shard order, as far as the caps allow. Waiting shards are indexed by lane, and only the
//! lanes of groups that something happened to are looked at, so an acknowledgement costs the same however many
//! shards wait.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use shardwright_placement::{Name, Shard};
use shardwright_proto::model::{Health, Place, Step};

use super::{
    book::{Clock, Ledger},
    entry::Lane,
    party::Party,
};

/// Shards that nobody serves do not queue behind the cap. This only bounds a group's pending orders.
const MAX_GRANTS_IN_FLIGHT: usize = 4096;

/// Why a hand-off cannot start.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Obstacle {
    Paused,
    /// Leases from before a restore may still run.
    Embargo,
    TooFewGroups {
        present: usize,
        wanted: u32,
    },
    NoProcess(Name),
    AtCap(Name),
}

/// The hand-offs that count toward each group's cap, worked out once for each advance.
type Loads = BTreeMap<Name, usize>;

impl Ledger {
    /// Fires due timers, starts every hand-off that can start, and forgets groups that are done.
    pub fn advance(&mut self, clock: &mut Clock) {
        self.fire_timers(clock);
        let withholding = !self.may_grant();
        if std::mem::replace(&mut self.withholding, withholding) && !withholding {
            self.awake.extend(self.parties.keys().cloned());
        }

        let (awake, mut loads) = (std::mem::take(&mut self.awake), Loads::new());
        let mut heads: BTreeSet<_> =
            awake.iter().flat_map(|group| self.lane_heads(group, &mut loads)).collect();
        while let Some((shard, lane)) = heads.pop_first() {
            if self.check(&lane, &mut loads).is_err() {
                continue;
            }
            let (from, to) = lane.clone();
            if from.is_some() {
                for (group, other) in [(&from, &to), (&to, &from)] {
                    let Some(group) = group.as_ref().filter(|group| self.counts(group, other)) else {
                        continue;
                    };
                    *loads.entry(group.clone()).or_default() += 1;
                }
            }
            let step = if to.is_some() { Step::Prepare } else { Step::Release };
            self.update(shard, |entry| entry.order(step, clock.next(), from, to, clock));
            self.time_release(shard, clock);
            let waiting = lane.0.as_ref().or(lane.1.as_ref()).and_then(|group| self.party(group));
            let next = waiting.and_then(|party| party.waiting.get_next(&(lane.clone(), shard)));
            heads.extend(next.filter(|(next, _)| *next == lane).map(|(_, shard)| (*shard, lane.clone())));
        }
        self.awake.clear();

        let is_done = |party: &Party| party.place() == Place::Left && party.health() == Health::Unattached;
        for group in awake {
            if self.party(&group).is_some_and(is_done) {
                self.parties.remove(&group);
            }
        }
    }

    /// The lowest waiting shard of each of the group's lanes that could be open.
    fn lane_heads(&self, group: &Name, loads: &mut Loads) -> Vec<(Shard, Lane)> {
        let Some(party) = self.party(group).filter(|party| !party.waiting.is_empty()) else {
            return Vec::new();
        };
        let at_cap = self.is_at_cap(group, loads);
        let (mut heads, mut next) = (Vec::new(), party.waiting.get_min());
        // The lane with no source sorts first, and is the only one that the cap leaves open.
        while let Some((lane, shard)) = next.filter(|(lane, _)| lane.0.is_none() || !at_cap) {
            heads.push((*shard, lane.clone()));
            next =
                party.waiting.range((Bound::Excluded((lane.clone(), Shard::MAX)), Bound::Unbounded)).next();
        }
        heads
    }

    /// What keeps a hand-off from `from` to `to` from starting.
    pub fn obstacle(&self, from: Option<&Name>, to: Option<&Name>) -> Option<Obstacle> {
        self.check(&(from.cloned(), to.cloned()), &mut Loads::new()).err()
    }

    fn check(&self, (from, to): &Lane, loads: &mut Loads) -> Result<(), Obstacle> {
        if let Some(absent) =
            from.iter().chain(to).find(|group| !self.party(group).is_some_and(|it| self.is_there(it)))
        {
            return Err(Obstacle::NoProcess(absent.clone()));
        }
        let full = match from {
            None if self.rules.embargo_until > 0 => return Err(Obstacle::Embargo),
            None if self.withholding => {
                return Err(Obstacle::TooFewGroups {
                    present: self.groups_present(),
                    wanted: self.rules.min_groups,
                });
            }
            None => {
                to.iter().find(|group| self.party(group).is_some_and(|it| it.grants >= MAX_GRANTS_IN_FLIGHT))
            }
            Some(_) if self.rules.paused => return Err(Obstacle::Paused),
            Some(_) => from.iter().chain(to).find(|group| self.is_at_cap(group, loads)),
        };
        full.map_or(Ok(()), |group| Err(Obstacle::AtCap(group.clone())))
    }

    fn is_at_cap(&self, group: &Name, loads: &mut Loads) -> bool {
        let load = *loads.entry(group.clone()).or_insert_with(|| {
            let flights = self.party(group).into_iter().flat_map(|party| party.flights.values());
            flights.filter(|other| self.counts(group, other)).count()
        });
        load >= self.rules.max_handoffs as usize
    }

    /// A hand-off that waits on a silent group does not use up the cap of one that is known to be up.
    fn counts(&self, group: &Name, other: &Option<Name>) -> bool {
        let is_silent = |party: &Party| party.record.silent || party.record.restarting;
        !(other.as_ref().and_then(|other| self.party(other)).is_some_and(is_silent)
            && self.party(group).is_some_and(|party| party.health() == Health::Up))
    }

    fn is_there(&self, party: &Party) -> bool {
        if self.rules.durable { !party.is_down() } else { party.health() == Health::Up }
    }

    fn groups_present(&self) -> usize {
        self.parties.values().filter(|party| party.weight > Some(0) && self.is_there(party)).count()
    }

    pub(super) fn may_grant(&self) -> bool {
        let enough = self.rules.min_groups == 0 || self.groups_present() >= self.rules.min_groups as usize;
        enough && self.rules.embargo_until == 0
    }
}
