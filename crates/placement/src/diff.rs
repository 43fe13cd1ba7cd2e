//! Finds the delta between two configs, and applies one.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    config::Config,
    delta::{Delta, Move, StandbyChange},
    group::Group,
    growth::Growth,
    limits::{MAX_SHARDS, MAX_STANDBYS},
    name::Name,
    rule::Rule,
    seats::{GroupIndex, NOBODY, ShardEntry},
};

impl Config {
    /// What turns this config into `next`, which is another version of the same map.
    pub fn delta_to(&self, next: &Self) -> Delta {
        let (from, to) = (self.shard_count(), next.shard_count());
        if from != to && !self.is_named() {
            let grown = |config: &Self| config.grown(Growth { from: config.shard_count(), to: from.max(to) });
            let delta = if from < to { grown(self).delta_to(next) } else { self.delta_to(&grown(next)) };
            return Delta { growth: Some(Growth { from, to }), ..delta };
        }
        let mut delta = Delta::default();
        if !Arc::ptr_eq(&self.rules, &next.rules) {
            let is_new =
                |(name, rule): &(&Name, &Rule)| self.rules.get(*name).is_none_or(|old| old.rule != **rule);
            delta.rules =
                next.rules().filter(is_new).map(|(name, rule)| (name.clone(), rule.clone())).collect();
            delta.removed_rules =
                self.rules.keys().filter(|it| !next.rules.contains_key(*it)).cloned().collect();
        }
        let successors = self.compare_groups(next, &mut delta);
        let differ = |old: &ShardEntry, new: &ShardEntry| {
            successors.as_ref().map_or(old.slot(), |slots| slots[old.slot()]) != new.slot()
        };
        self.seats.compare(&next.seats, &ShardEntry::UNUSED, |shard, old, new| {
            if differ(old, new) {
                let from = self.name_in(old.slot()).cloned();
                let to = next.name_in(new.slot()).cloned();
                delta.moves.push(Move { shard, from, to });
            }
            match (old.pinned(), new.pinned()) {
                (false, true) => delta.pinned.push(shard),
                (true, false) => delta.unpinned.push(shard),
                _ => {}
            }
        });

        let mut changed = Vec::new();
        for column in 0..self.standbys.len().max(next.standbys.len()) {
            match (self.standbys.get(column), next.standbys.get(column)) {
                (Some(ours), Some(theirs)) => ours.compare(theirs, &ShardEntry::EMPTY, |shard, old, new| {
                    if differ(old, new) {
                        changed.push(shard);
                    }
                }),
                (ours, theirs) => {
                    let seats = (0..).zip(ours.or(theirs).into_iter().flat_map(|seats| seats.iter()));
                    changed.extend(seats.filter(|(_, seat)| seat.slot() != NOBODY).map(|(shard, _)| shard));
                }
            }
        }
        // Each column adds an ascending run, which the stable sort merges.
        changed.sort();
        changed.dedup();
        delta.standbys.extend(changed.into_iter().map(|shard| StandbyChange {
            shard,
            from: self.standbys(shard).cloned().collect(),
            to: next.standbys(shard).cloned().collect(),
        }));
        delta.standby_count = Some(next.standby_count()).filter(|&count| count != self.standby_count());

        if let (Some(ours), Some(theirs)) = (&self.names, &next.names) {
            ours.by_number.compare(&theirs.by_number, &None, |shard, old, new| {
                if old != new {
                    delta.removed.extend(old.clone().map(|name| (shard, name)));
                    delta.added.extend(new.clone().map(|name| (shard, name)));
                }
            });
            let moved = delta.moves.iter().map(|it| it.shard).chain(delta.standbys.iter().map(|it| it.shard));
            let mentioned = moved.chain(delta.pinned.iter().chain(&delta.unpinned).copied());
            let others = mentioned.filter(|shard| !delta.added.contains_key(shard));
            delta.names = others.filter_map(|shard| Some((shard, next.shard_name(shard)?.clone()))).collect();
        }
        delta
    }

    /// Notes the groups that differ. Gives, for each of our slots, the same group's slot in `next`, or `None` if the
    /// two configs share one list of groups.
    fn compare_groups(&self, next: &Self, delta: &mut Delta) -> Option<Vec<GroupIndex>> {
        if self.shares_groups_with(next) {
            return None;
        }
        let mut slots = vec![GroupIndex::MAX; self.slot_count()];
        slots[NOBODY] = NOBODY;
        let mut ours = self.slots().peekable();
        for (name, slot, group) in next.slots() {
            while let Some((gone, ..)) = ours.next_if(|(ours, ..)| *ours < name) {
                delta.left.push(gone.clone());
            }
            match ours.next_if(|(ours, ..)| *ours == name) {
                None => drop(delta.joined.insert(name.clone(), Group::clone(group))),
                Some((_, old_slot, old)) => {
                    slots[old_slot] = slot;
                    if !std::ptr::eq(old, group) && old != group {
                        delta.updated.insert(name.clone(), Group::clone(group));
                    }
                }
            }
        }
        delta.left.extend(ours.map(|(gone, ..)| gone.clone()));
        Some(slots)
    }

    /// Advances by a delta that was computed from an equal config. Gives `None`, and leaves this config
    /// partly changed, if the delta names a shard or a group that does not exist.
    #[must_use]
    pub fn apply(&mut self, delta: &Delta) -> Option<()> {
        if let Some(Growth { from, to }) = delta.growth {
            (from == self.shard_count() && !self.is_named()).then_some(())?;
            *self = self.grown(Growth::checked(from, to).ok()?);
        }
        delta.removed_rules.iter().for_each(|name| _ = self.remove_rule(name));
        delta.rules.iter().try_for_each(|(name, rule)| self.put_rule(name.clone(), rule.clone()).ok())?;
        for (name, group) in delta.joined.iter().chain(&delta.updated) {
            self.put_group(name.clone(), group.clone());
        }
        if let Some(count) = delta.standby_count {
            (count <= MAX_STANDBYS).then(|| self.set_standby_count(count))?;
        }
        delta.unpinned.iter().try_for_each(|&shard| self.set_pin(shard, false))?;
        let has_names = !delta.added.is_empty() || !delta.removed.is_empty();
        (self.is_named() || !has_names).then_some(())?;
        // A number that changes its name keeps its seats, unless the delta moves them.
        for &shard in delta.removed.keys() {
            self.seats.get(shard)?;
            self.names.as_mut()?.set(shard, None);
        }
        for (&shard, name) in &delta.added {
            (shard < MAX_SHARDS).then(|| self.add_shard(shard, name.clone()))?;
        }
        for Move { shard, to, .. } in &delta.moves {
            let slot = to.as_ref().map_or(Some(NOBODY), |name| self.slot_of(name))?;
            self.seats.set(*shard, ShardEntry::new(slot, self.seats.get(*shard)?.pinned()));
        }
        for StandbyChange { shard, to, .. } in &delta.standbys {
            let distinct: BTreeSet<_> = to.iter().collect();
            let slots: Vec<_> = distinct.iter().map(|name| self.slot_of(name)).collect::<Option<_>>()?;
            (*shard < self.shard_count() && slots.len() <= self.standbys.len()).then_some(())?;
            self.set_standbys(*shard, slots);
        }
        for &shard in delta.removed.keys().filter(|shard| !delta.added.contains_key(shard)) {
            self.remove_shard(shard);
        }
        delta.pinned.iter().try_for_each(|&shard| self.set_pin(shard, true))?;
        delta.left.iter().for_each(|name| self.remove_group(name));
        Some(())
    }
}
