//! The ledger's tables and indexes.
//!
//! Every change to an entry goes through `Ledger::update`, which keeps the indexes consistent with the entries.

use std::collections::BTreeSet;

use imbl::{OrdMap, OrdSet, ordmap::DiffItem};
use shardwright_placement::{Config, Delta, Name, Shard};
use shardwright_proto::{model::Step, stored};

use super::{
    entry::{Entry, Order},
    group::GroupState,
};

/// The map's settings that the ledger uses.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Rules {
    pub durable: bool,
    pub paused: bool,
    pub min_groups: u32,
    pub max_handoffs: u32,
    pub release_timeout_ms: u64,
    /// No shard is granted before this time, because leases from before a restore may still run. Zero for no limit.
    pub no_grants_until: u64,
}

/// The log's time in Unix milliseconds, and the counter that all epochs, order numbers and sessions come from.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Clock {
    pub now: u64,
    pub counter: u64,
    /// The leader alone runs this change, as it does from level 3.
    pub is_decided: bool,
}

impl Clock {
    /// A number higher than any epoch, order or session so far.
    pub fn next(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }
}

/// The holders, hand-offs and groups of one map. A clone is cheap, and shares its tables with the original.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Ledger {
    pub(super) rules: Rules,
    pub(super) entries: OrdMap<Shard, Entry>,
    pub(super) groups: OrdMap<Name, GroupState>,
    pub(super) unsettled: OrdSet<Shard>,
    /// The shards whose last step failed, or that a standby cannot follow, and those that are parked.
    pub(super) failed: OrdSet<Shard>,
    pub(super) timers: OrdSet<(u64, Shard)>,
    /// Whether shards with no holder were kept from being granted, as of the last advance.
    pub(super) grants_blocked: bool,
    /// The groups whose waiting shards the next advance must look at.
    pub(super) changed_groups: BTreeSet<Name>,
    /// The shards whose followers the next advance must look at.
    pub(super) changed_copies: BTreeSet<Shard>,
    /// The shards that lack a ready copy on some group that the config names.
    pub(super) incomplete: OrdSet<Shard>,
    /// When each permit times out.
    pub(super) permits: OrdSet<(u64, Name)>,
}

impl Ledger {
    /// Takes in stored rows: all of them, or those that a decision changed. A group with no record is gone. A shard
    /// with no entry keeps its own, and only follows `config`.
    pub fn absorb(
        &mut self,
        rules: Rules,
        config: &Config,
        groups: impl IntoIterator<Item = (Name, Option<stored::GroupRecord>)>,
        entries: impl IntoIterator<Item = (Shard, Option<Entry>)>,
    ) {
        self.rules = rules;
        for (shard, stored) in entries {
            let (target, standbys) =
                (config.target(shard).cloned(), config.standbys(shard).cloned().collect());
            self.update(shard, |entry| {
                *entry = Entry { target, standbys, ..stored.unwrap_or_else(|| std::mem::take(entry)) }
            });
        }
        for (name, record) in groups {
            self.update_group(&name, |old| *old = record.clone().unwrap_or_default());
            self.touch(&name).weight = config.group(&name).map(|group| group.weight);
            if record.is_none() {
                self.groups.remove(&name);
            }
        }
        self.rest();
    }

    /// Says that nothing is left for an advance to do.
    pub fn rest(&mut self) {
        self.grants_blocked = !self.may_grant();
        self.changed_groups.clear();
        self.changed_copies.clear();
    }

    pub fn entry(&self, shard: Shard) -> Option<&Entry> {
        self.entries.get(&shard)
    }

    pub fn entries(&self) -> impl Iterator<Item = (Shard, &Entry)> {
        self.entries.iter().map(|(shard, entry)| (*shard, entry))
    }

    pub fn group(&self, group: &str) -> Option<&GroupState> {
        self.groups.get(group)
    }

    pub fn groups(&self) -> impl Iterator<Item = (&Name, &GroupState)> {
        self.groups.iter()
    }

    pub fn unsettled(&self) -> impl Iterator<Item = Shard> {
        self.unsettled.iter().copied()
    }

    /// The shards that their targets do not hold yet.
    pub fn misplaced(&self) -> impl Iterator<Item = Shard> {
        let is_misplaced =
            |it: &Entry| it.holder_name() != it.target.as_ref() && !it.is_parked() || it.handoff.is_some();
        self.unsettled().filter(move |&shard| self.entry(shard).is_some_and(is_misplaced))
    }

    pub fn incomplete(&self) -> impl Iterator<Item = Shard> {
        self.incomplete.iter().copied()
    }

    pub fn failed(&self) -> impl Iterator<Item = (Shard, &Entry)> {
        self.failed.iter().filter_map(|&shard| Some((shard, self.entry(shard)?)))
    }

    pub fn next_timer(&self) -> Option<u64> {
        let grants_resume = Some(self.rules.no_grants_until).filter(|&time| time > 0);
        let permit_ends = self.permits.get_min().map(|(time, _)| *time);
        self.timers.get_min().map(|(time, _)| *time).into_iter().chain(grants_resume).chain(permit_ends).min()
    }

    /// The pending orders of `group` whose numbers are above `cursor`, oldest first.
    pub fn orders_of<'a>(&'a self, group: &'a str, cursor: u64) -> impl Iterator<Item = (Shard, Order<'a>)> {
        let numbered =
            self.group(group).into_iter().flat_map(move |it| it.orders.range(cursor.saturating_add(1)..));
        numbered.filter_map(|(&number, &shard)| {
            let entry = self.entry(shard)?;
            Some((shard, entry.all_orders().find(|order| order.number == number)?))
        })
    }

    /// The shards that `group` serves, with their epochs.
    pub fn holdings<'a>(&'a self, group: &'a str) -> impl Iterator<Item = (Shard, u64)> {
        self.group(group).into_iter().flat_map(|group_state| &group_state.shards).filter_map(move |&shard| {
            let holder = self.entry(shard).filter(|entry| entry.is_served())?.holder.as_ref()?;
            (*holder.group == *group).then_some((shard, holder.epoch))
        })
    }

    /// How many shards `group` holds, is handing off or taking, or owes a drop for. Drops of staged copies do not
    /// count.
    pub fn unfinished(&self, group: &Name) -> usize {
        let only_staged = |entry: &Entry| {
            entry.pending_drops.iter().any(|pending| pending.staged && pending.group == *group)
        };
        let shards = self.group(group).into_iter().flat_map(|group_state| &group_state.shards);
        shards.filter(|&&shard| !self.entry(shard).is_some_and(only_staged)).count()
    }

    /// The entries that differ from those of an earlier clone, as they were and as they are.
    pub fn entries_since<'a>(
        &'a self,
        earlier: &'a Self,
    ) -> impl Iterator<Item = (Shard, Option<&'a Entry>, Option<&'a Entry>)> {
        earlier.entries.diff(&self.entries).map(|item| {
            let (shard, old, new) = sides(item);
            (*shard, old, new)
        })
    }

    /// The groups that differ from those of an earlier clone, as they were and as they are.
    pub fn groups_since<'a>(
        &'a self,
        earlier: &'a Self,
    ) -> impl Iterator<Item = (&'a Name, Option<&'a GroupState>, Option<&'a GroupState>)> {
        earlier.groups.diff(&self.groups).map(sides)
    }

    pub fn set_rules(&mut self, rules: Rules) {
        if std::mem::replace(&mut self.rules, rules) != rules {
            self.changed_groups.extend(self.groups.keys().cloned());
        }
    }

    /// Replaces every stored time, after a reset of the log's clock.
    pub fn shift_times(&mut self, shift: impl Fn(u64) -> u64) {
        let has_times = |entry: &Entry| {
            entry.all_orders().next().is_some() || entry.failure.is_some() || entry.history.is_some()
        };
        let shards: Vec<_> =
            self.entries().filter(|(_, entry)| has_times(entry)).map(|(shard, _)| shard).collect();
        for shard in shards {
            self.update(shard, |entry| {
                let of_handoff = entry.handoff.iter_mut().flat_map(|it| [&mut it.since, &mut it.deadline]);
                let of_drops = entry.pending_drops.iter_mut().map(|pending| &mut pending.since);
                let of_failure = entry.failure.iter_mut().map(|failure| &mut failure.retry_at);
                let of_history = entry.history.iter_mut().flat_map(|it| [&mut it.at, &mut it.not_before]);
                of_handoff
                    .chain(of_drops)
                    .chain(entry.followers.iter_mut().map(|follower| &mut follower.since))
                    .chain(of_failure)
                    .chain(of_history)
                    .for_each(|time| *time = shift(*time));
            });
        }
        for group in self.groups.keys().cloned().collect::<Vec<_>>() {
            self.update_group(&group, |it| {
                for time in
                    [&mut it.attached_at, &mut it.damped_until, &mut it.next_suspect_at, &mut it.permit_until]
                {
                    *time = shift(*time);
                }
            });
        }
    }

    /// Changes what is recorded of a group, adding the group if need be.
    pub fn update_group(&mut self, group: &Name, change: impl FnOnce(&mut stored::GroupRecord)) {
        let group_state = self.groups.entry(group.clone()).or_default();
        let matters_to_copies = |it: &GroupState| (it.health(), it.record.follows, it.has_permit());
        let before = matters_to_copies(group_state);
        self.permits.remove(&(group_state.record.permit_until, group.clone()));
        change(&mut group_state.record);
        self.permits
            .extend(group_state.has_permit().then(|| (group_state.record.permit_until, group.clone())));
        if before != matters_to_copies(group_state) {
            self.changed_copies.extend(&group_state.assigned);
            let is_replicated = |shard: &&Shard| self.entries.get(*shard).is_some_and(Entry::is_replicated);
            self.changed_copies.extend(group_state.shards.iter().filter(is_replicated));
        }
        // The group's health decides whether its hand-offs count toward the caps of the groups at their other ends, so
        // the next advance must look at those groups too.
        self.changed_groups.extend(group_state.in_flight.values().flatten().chain([group]).cloned());
    }

    /// Records the groups that a new config adds, updates or removes. `follow` applies the config's moves.
    pub(super) fn update_membership(&mut self, delta: &Delta, clock: &mut Clock) {
        for (name, group) in delta.joined.iter().chain(&delta.updated) {
            let group_state = self.groups.entry(name.clone()).or_default();
            group_state.weight = Some(group.weight);
            group_state.record.servers.clone_from(&group.servers);
            if group_state.record.session == 0 {
                group_state.record.session = clock.next();
            }
        }
        for name in &delta.left {
            self.groups.entry(name.clone()).or_default().weight = None;
            self.changed_groups.insert(name.clone());
        }
    }

    /// Changes those parts of a shard's entry that no index depends on.
    pub fn annotate(&mut self, shard: Shard, change: impl FnOnce(&mut Entry)) {
        self.entries.get_mut(&shard).map(change);
    }

    /// Changes one shard's entry, and updates every index to match.
    pub fn update<T>(&mut self, shard: Shard, change: impl FnOnce(&mut Entry) -> T) -> T {
        let old = self.entries.get(&shard).cloned().unwrap_or_default();
        let mut new = old.clone();
        let result = change(&mut new);
        if new.is_settled() && new.pending_drops.is_empty() {
            new.failure = None;
        }
        if new.removed.is_some() && new.groups().next().is_none() {
            new = Entry::default();
        }
        if new != old {
            self.changed_copies.extend(new.is_replicated().then_some(shard));
            self.index(shard, &old, false);
            self.index(shard, &new, true);
            match new == Entry::default() {
                true => self.entries.remove(&shard),
                false => self.entries.insert(shard, new),
            };
        }
        result
    }

    /// Adds `entry` to every index if `present`, and otherwise removes it from them.
    fn index(&mut self, shard: Shard, entry: &Entry, present: bool) {
        fn mark<T: Ord + Clone>(set: &mut OrdSet<T>, item: T, present: bool) {
            drop(if present { set.insert(item) } else { set.remove(&item) });
        }
        fn note<K: Ord + Clone, V: Clone>(map: &mut OrdMap<K, V>, key: K, value: V, present: bool) {
            drop(if present { map.insert(key, value) } else { map.remove(&key) });
        }
        if !entry.is_settled() {
            mark(&mut self.unsettled, shard, present);
        }
        if entry.failure.is_some()
            || entry.is_parked()
            || entry.followers.iter().any(|it| !it.error.is_empty())
        {
            mark(&mut self.failed, shard, present);
        }
        if let Some(time) = entry.timer() {
            mark(&mut self.timers, (time, shard), present);
        }
        for group in entry.groups() {
            mark(&mut self.touch(group).shards, shard, present);
        }
        if !entry.wanted().all(|group| entry.ready().any(|it| it == group)) {
            mark(&mut self.incomplete, shard, present);
        }
        for group in entry.wanted() {
            mark(&mut self.touch(group).assigned, shard, present);
        }
        let step = if present { 1 } else { -1 };
        for follower in &entry.followers {
            let group_state = self.touch(&follower.group);
            if follower.ready {
                group_state.ready_standbys = group_state.ready_standbys.wrapping_add_signed(step);
            } else if follower.order == 0 && entry.is_served() {
                mark(&mut group_state.queued_follows, shard, present);
            } else if follower.order > 0 && follower.error.is_empty() {
                // One that keeps failing must not keep the others waiting.
                group_state.catching_up = group_state.catching_up.wrapping_add_signed(step as isize);
            }
        }
        for order in entry.all_orders() {
            note(&mut self.touch(order.group).orders, order.number, shard, present);
        }
        if let Some(pair) = entry.pair() {
            for group in pair.0.iter().chain(&pair.1) {
                mark(&mut self.touch(group).waiting, (pair.clone(), shard), present);
            }
        }
        match entry.handoff.as_ref().map(|handoff| (&handoff.from, &handoff.to, handoff.step)) {
            Some((Some(from), to, _)) => {
                note(&mut self.touch(from).in_flight, shard, to.clone(), present);
                if let Some(to) = to {
                    note(&mut self.touch(to).in_flight, shard, Some(from.clone()), present);
                }
            }
            Some((None, Some(to), Step::Prepare | Step::Acquire)) if present => self.touch(to).grants += 1,
            Some((None, Some(to), Step::Prepare | Step::Acquire)) => self.touch(to).grants -= 1,
            _ => {}
        }
    }

    /// The group's state, created if need be, and marked for the next advance to look at.
    fn touch(&mut self, group: &Name) -> &mut GroupState {
        self.changed_groups.insert(group.clone());
        self.groups.entry(group.clone()).or_default()
    }
}

fn sides<'a, K, V>(item: DiffItem<'a, 'a, K, V>) -> (&'a K, Option<&'a V>, Option<&'a V>) {
    match item {
        DiffItem::Add(key, new) => (key, None, Some(new)),
        DiffItem::Update { old: (key, old), new: (_, new) } => (key, Some(old), Some(new)),
        DiffItem::Remove(key, old) => (key, Some(old), None),
    }
}
