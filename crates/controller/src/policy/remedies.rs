//! Takes shards from the groups that they keep failing on. `failing` says when.

use std::collections::{BTreeMap, BTreeSet};

use shardwright_placement::{Change, Name, Shard};
use shardwright_proto::{model::Health, stored, v1};

use super::edit::Executor;
use crate::{failure::Result, state::Map, view::Heard};

/// The groups that could take a shard.
fn working_groups<'a>(map: &'a Map, heard: Option<&'a Heard>) -> impl Iterator<Item = (&'a Name, usize)> {
    let working = map.weighted().filter(move |(name, it)| {
        heard.map_or(it.health() == Health::Up, |heard| heard.can_serve(map, name))
    });
    working.map(|(name, group_state)| (name, group_state.shard_count()))
}

/// Whether anything can be done about `shard` failing on `group`. A pinned shard stays where the operator put it, and a
/// shard that no other group could try stays with the one that keeps trying.
pub(super) fn can_evict(map: &Map, heard: Option<&Heard>, shard: Shard, group: &Name, epoch: u64) -> bool {
    let is_there = |entry: &crate::ledger::Entry| entry.is_with(group, epoch) && !entry.is_parked();
    map.ledger.entry(shard).is_some_and(is_there)
        && map.config.has_shard(shard)
        && !map.config.is_pinned(shard)
        && working_groups(map, heard)
            .any(|(other, _)| other != group && map.config.rule_against(shard, other).is_none())
}

impl Executor<'_> {
    pub fn apply_remedies(&mut self, request: stored::Remedies) -> Result<()> {
        let mut edit = self.edit(&request.map)?;
        if self.heard.is_some_and(|it| it.loads.is_some()) {
            // Nothing here is a reason to rebalance by count a map that goes by load.
            edit.load_moves.get_or_insert_default();
        }
        for group in &request.undamped {
            self.undamp(&mut edit, &Name::new(group)?)?;
        }
        for stored::remedies::Eviction { shard, group, epoch, error } in &request.stale {
            edit.map.ledger.mark_stale(*shard, &Name::new(group)?, *epoch, error, &mut edit.clock);
        }
        let mut loads: BTreeMap<_, _> =
            working_groups(&edit.map, self.heard).map(|(name, load)| (name.clone(), load)).collect();
        let mut moves = Vec::new();
        let (mut evicted, mut losers) = (Vec::new(), BTreeSet::new());
        for stored::remedies::Eviction { shard, group, epoch, error } in request.evictions {
            let group = Name::new(&group)?;
            let Some(entry) = edit
                .map
                .ledger
                .entry(shard)
                .filter(|_| can_evict(&edit.map, self.heard, shard, &group, epoch))
            else {
                continue;
            };
            let tried = entry.failed_groups(edit.clock.now);
            let untried = loads
                .iter_mut()
                .filter(|(other, _)| edit.map.config.rule_against(shard, other).is_none())
                .filter(|(other, _)| **other != group && !tried.iter().any(|it| it == other.as_str()));
            let next =
                untried.min_by_key(|(other, load)| (!entry.ready_standbys().any(|it| it == *other), **load));
            // A trial that fails tells of the group, and not of the shard.
            let is_trial = edit.map.ledger.group(&group).is_some_and(|it| it.is_on_probation());
            let is_parked =
                !is_trial && edit.map.ledger.count_failure(shard, &group, error, next.is_some(), &edit.clock);
            if let Some((next, load)) = next.filter(|_| !is_parked) {
                *load += 1;
                moves.push(Change::Move { shard, group: next.clone(), pin: false });
            }
            evicted.push(shard);
            losers.insert(group);
        }
        edit.commit(edit.plan(&moves)?, "kept failing on its holder");
        evicted.into_iter().for_each(|shard| edit.map.ledger.evict(shard, &mut edit.clock));
        if let Some(heard) = self.heard {
            losers.iter().try_for_each(|group| edit.start_probation(group))?;
            edit.rescue(heard)?;
        }
        self.save(edit);
        Ok(())
    }

    pub fn retry(&mut self, request: v1::RetryRequest) -> Result<v1::Retried> {
        let mut edit = self.edit(&request.map)?;
        edit.map.check_has_handoffs()?;
        let shard = edit.map.find_shard(request.shard, &request.name)?;
        edit.map.check_shard(shard)?;
        let was_parked = edit.map.ledger.update(shard, |entry| {
            entry.failure.iter_mut().for_each(|failure| failure.retry_at = 0);
            entry.history.take().is_some_and(|history| history.parked)
        });
        self.save(edit);
        Ok(v1::Retried { was_parked })
    }
}
