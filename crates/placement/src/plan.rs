//! Turns a config and a batch of changes into the next config.
//!
//! A batch runs in phases (revert, groups, names, rules, moves, one rebalance), so its order does not matter. A batch whose
//! result would depend on its order is refused.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    balance,
    change::{Change, Refusal},
    config::Config,
    copies::{self, Scope},
    delta::Delta,
    group::Group,
    growth::Growth,
    keys::Shard,
    limits::{MAX_GROUPS, MAX_LABELS, MAX_MAP_SERVER_BYTES, MAX_SHARDS, MAX_SHARDS_CHANGED, MAX_STANDBYS},
    name::Name,
    new_shards, revert,
    rule::Rule,
    rules::{self},
};

/// The result of a batch.
#[derive(Debug, Clone)]
pub struct Plan {
    /// The config after it.
    pub config: Config,
    /// How that differs from the config before it. Empty for a no-op.
    pub delta: Delta,
    /// The groups and shards that were to be added and were there already, or to be removed and were not there.
    pub ignored: Vec<Name>,
}

/// Plans a batch. The preview and the real change both call this.
pub fn plan(current: &Config, changes: &[Change]) -> Result<Plan, Refusal> {
    plan_around(current, changes, |_| false)
}

/// As [`plan`], but no new shard gets a number that `is_busy`.
pub fn plan_around(
    current: &Config,
    changes: &[Change],
    is_busy: impl Fn(Shard) -> bool,
) -> Result<Plan, Refusal> {
    let batch = Batch::sort(changes)?;
    if let Some(shards) = batch.grow {
        return grow(current, shards);
    }
    if let Some(old) = batch.base.filter(|old| !old.is_named() && old.shard_count() != current.shard_count())
    {
        return Err(Refusal::RevertsGrowth(old.shard_count()));
    }
    let mut draft = Draft {
        config: batch.base.map_or_else(|| current.clone(), |old| revert::to(old, current)),
        ignored: Vec::new(),
        scope: batch.rebalance.then_some(Scope::Copies),
        keep_primaries: batch.keep_primaries,
        takes_runs: batch.takes_runs,
        skips_unlawful: batch.skips_unlawful,
    };
    draft.change_groups(&batch.groups)?;
    draft.change_labels(&batch.labels)?;
    draft.mark_away(&batch.away, batch.keep_copies)?;
    if let Some(count) = batch.standbys.filter(|&count| count != draft.config.standby_count()) {
        // Columns that are no longer wanted go after the rebalance, which chooses the copies to keep.
        draft.config.set_standby_count(count.max(draft.config.standby_count()));
        draft.scope = Some(Scope::Copies);
    }
    let standbys = batch.standbys.unwrap_or(draft.config.standby_count());
    let added = draft.change_names(&batch.names, is_busy)?;
    let new_rules = draft.change_rules(&batch.rules)?;
    for &shard in &batch.unpins {
        draft.check_exists(shard)?;
        draft.config.set_pin(shard, false);
    }
    let mut moves = batch.moves;
    moves.extend(added.iter().filter_map(|&(shard, group)| Some((shard, (group?, false)))));
    let unpinned = draft.move_shards(&moves)?;
    if !added.is_empty() && draft.scope < Some(Scope::Copies) {
        new_shards::place(&mut draft.config, &added.iter().map(|&(shard, _)| shard).collect::<Vec<_>>());
    }
    let asked_for = draft.config.clone();
    draft.rebalance(standbys);
    if draft.config.has_rules() && draft.scope.is_none() && !batch.names.is_empty() {
        // A shard that is gone may have left room for a rival.
        let rivals =
            draft.config.rules.values().filter(|it| it.rule.apart).flat_map(|it| it.members(&draft.config));
        let stranded: Vec<_> = rivals.filter(|&shard| draft.config.is_stranded(shard)).collect();
        rules::mend(&mut draft.config, stranded, standbys);
    }
    new_rules.into_iter().try_for_each(|name| draft.check_met(name, &asked_for))?;
    for shard in unpinned {
        draft.config.set_pin(shard, false);
    }
    let Draft { config, mut ignored, .. } = draft;
    ignored.sort();
    Ok(Plan { delta: current.delta_to(&config), config, ignored })
}

fn grow(current: &Config, shards: u32) -> Result<Plan, Refusal> {
    if current.is_named() {
        return Err(Refusal::GrowsNamed);
    }
    let growth = Growth::checked(current.shard_count(), shards)?;
    let config = if growth.factor() == 1 { current.clone() } else { current.grown(growth) };
    config.check_rule_limits()?;
    let delta = Delta { growth: Some(growth).filter(|it| it.factor() > 1), ..Delta::default() };
    Ok(Plan { config, delta, ignored: Vec::new() })
}

/// A batch's changes, sorted into phases and with duplicates removed.
#[derive(Default)]
struct Batch<'a> {
    base: Option<&'a Config>,
    groups: BTreeMap<&'a Name, &'a Change>,
    unpins: BTreeSet<Shard>,
    moves: BTreeMap<Shard, (&'a Name, bool)>,
    rebalance: bool,
    away: BTreeMap<&'a Name, bool>,
    standbys: Option<u32>,
    names: BTreeMap<&'a Name, &'a Change>,
    keep_primaries: bool,
    keep_copies: bool,
    takes_runs: bool,
    skips_unlawful: bool,
    /// By group and label.
    labels: BTreeMap<(&'a Name, &'a Name), &'a Option<Name>>,
    rules: BTreeMap<&'a Name, &'a Option<Rule>>,
    grow: Option<u32>,
}

impl<'a> Batch<'a> {
    fn sort(changes: &'a [Change]) -> Result<Self, Refusal> {
        let mut batch = Self::default();
        for change in changes {
            match change {
                Change::Join(group, _) | Change::Leave(group) | Change::Update { group, .. } => {
                    if batch.groups.insert(group, change).is_some_and(|earlier| earlier != change) {
                        return Err(Refusal::GroupChangedTwice(group.clone()));
                    }
                }
                Change::Move { shard, group, pin } => {
                    if batch.moves.insert(*shard, (group, *pin)).is_some_and(|old| old != (group, *pin)) {
                        return Err(Refusal::ShardChangedTwice(*shard));
                    }
                }
                Change::Unpin(shard) => drop(batch.unpins.insert(*shard)),
                Change::Rebalance => batch.rebalance = true,
                Change::Revert(config) if batch.base.is_none() => batch.base = Some(config),
                Change::Revert(_) => return Err(Refusal::RevertedTwice),
                Change::Away(group, away) => {
                    if batch.away.insert(group, *away).is_some_and(|earlier| earlier != *away) {
                        return Err(Refusal::GroupChangedTwice(group.clone()));
                    }
                }
                Change::Standbys(count) if *count > MAX_STANDBYS => {
                    return Err(Refusal::TooManyStandbys(*count));
                }
                Change::Standbys(count) => {
                    if batch.standbys.replace(*count).is_some_and(|earlier| earlier != *count) {
                        return Err(Refusal::StandbysSetTwice);
                    }
                }
                Change::AddShard { name, .. } | Change::RemoveShard(name) => {
                    if batch.names.insert(name, change).is_some_and(|earlier| earlier != change) {
                        return Err(Refusal::NameChangedTwice(name.clone()));
                    }
                    if batch.names.len() > MAX_SHARDS_CHANGED {
                        return Err(Refusal::TooManyNames);
                    }
                }
                Change::KeepPrimaries => batch.keep_primaries = true,
                Change::KeepCopies => batch.keep_copies = true,
                Change::TakeRuns => batch.takes_runs = true,
                Change::SkipUnlawful => batch.skips_unlawful = true,
                Change::Label(group, labels) => {
                    for (label, value) in labels {
                        if batch.labels.insert((group, label), value).is_some_and(|earlier| earlier != value)
                        {
                            return Err(Refusal::GroupChangedTwice(group.clone()));
                        }
                    }
                }
                Change::Rule(name, rule) => {
                    if batch.rules.insert(name, rule).is_some_and(|earlier| earlier != rule) {
                        return Err(Refusal::RuleChangedTwice(name.clone()));
                    }
                }
                Change::Grow(shards) => {
                    let is_option = |it: &Change| matches!(it, Change::KeepPrimaries | Change::SkipUnlawful);
                    if !changes.iter().all(|other| other == change || is_option(other)) {
                        return Err(Refusal::GrowsWithOthers);
                    }
                    batch.grow = Some(*shards);
                }
            }
        }
        match batch.unpins.iter().find(|shard| batch.moves.get(shard).is_some_and(|&(_, pin)| pin)) {
            Some(&shard) => Err(Refusal::ShardChangedTwice(shard)),
            None => Ok(batch),
        }
    }
}

/// The next config, while the phases are being applied to it.
struct Draft {
    config: Config,
    ignored: Vec<Name>,
    /// How much of a rebalance the batch calls for.
    scope: Option<Scope>,
    keep_primaries: bool,
    takes_runs: bool,
    skips_unlawful: bool,
}

impl Draft {
    fn change_groups(&mut self, changes: &BTreeMap<&Name, &Change>) -> Result<(), Refusal> {
        let mut leaving = Vec::new();
        let mut drained = None;
        let mut uneven = false;
        for (&name, change) in changes {
            match (change, self.config.group(name)) {
                (Change::Join(_, group), None) => {
                    self.put(name, group.clone())?;
                    uneven = true;
                }
                (Change::Join(_, group), Some(old)) if old.zone != group.zone => {
                    return Err(Refusal::JoinedInAnotherZone(name.clone()));
                }
                (Change::Join(_, group), Some(old)) if old.labels != group.labels => {
                    return Err(Refusal::JoinedWithOtherLabels(name.clone()));
                }
                (Change::Join(_, group), Some(old)) if !old.is_like(group) => {
                    return Err(Refusal::JoinedOtherwise(name.clone()));
                }
                (Change::Leave(_), Some(_)) => leaving.push(name),
                (Change::Update { servers, weight, zone, .. }, Some(old)) => {
                    let servers = servers.as_ref().unwrap_or(&old.servers).clone();
                    let weight = weight.unwrap_or(old.weight);
                    let zone = zone.as_ref().unwrap_or(&old.zone).clone();
                    uneven |= weight != old.weight || (zone != old.zone && self.config.standby_count() > 0);
                    if weight == 0 && old.weight > 0 {
                        drained = Some(name);
                    }
                    self.put(name, Group { servers, weight, zone, ..old.clone() })?;
                }
                (Change::Update { .. }, None) => return Err(Refusal::UnknownGroup(name.clone())),
                _ => self.ignored.push(name.clone()),
            }
        }
        if uneven || !leaving.is_empty() {
            self.scope = Some(Scope::Copies);
        }
        leaving.into_iter().for_each(|name| self.config.remove_group(name));

        match drained {
            Some(name) if self.config.weights().next().is_none() => {
                Err(Refusal::DrainsLastGroup(name.clone()))
            }
            _ if self.config.group_count() > MAX_GROUPS => Err(Refusal::TooManyGroups),
            _ if self.config.server_bytes() > MAX_MAP_SERVER_BYTES => Err(Refusal::TooManyAddresses),
            _ => Ok(()),
        }
    }

    fn put(&mut self, name: &Name, group: Group) -> Result<(), Refusal> {
        Group::check_servers(&group.servers)
            .map_err(|problem| Refusal::InvalidServers { group: name.clone(), problem })?;
        if group.labels.len() > MAX_LABELS {
            return Err(Refusal::TooManyLabels(name.clone()));
        }
        self.config.put_group(name.clone(), group);
        Ok(())
    }

    fn change_labels(&mut self, changes: &BTreeMap<(&Name, &Name), &Option<Name>>) -> Result<(), Refusal> {
        // Removals come first, so that the limit is on the result.
        let (removed, set): (Vec<_>, Vec<_>) = changes.iter().partition(|(_, value)| value.is_none());
        for (&(name, label), &value) in removed.into_iter().chain(set) {
            let mut group =
                self.config.group(name).ok_or_else(|| Refusal::UnknownGroup(name.clone()))?.clone();
            let old = match value {
                Some(value) => group.labels.insert(label.clone(), value.clone()),
                None => group.labels.remove(label),
            };
            if old != *value && self.config.rules().any(|(_, rule)| rule.require.contains_key(label)) {
                self.scope = Some(Scope::Copies);
            }
            self.put(name, group)?;
        }
        Ok(())
    }

    /// Gives the rules that are new or different.
    fn change_rules<'a>(
        &mut self,
        changes: &BTreeMap<&'a Name, &Option<Rule>>,
    ) -> Result<Vec<&'a Name>, Refusal> {
        let mut new = Vec::new();
        for (&name, &rule) in changes {
            if self.config.rules.get(name).map(|it| &it.rule) == rule.as_ref() {
                self.ignored.push(name.clone());
                continue;
            }
            self.scope = Some(Scope::Copies);
            self.config.remove_rule(name);
            if let Some(rule) = rule {
                let invalid = |problem| Refusal::InvalidRule { rule: name.clone(), problem };
                self.config.put_rule(name.clone(), rule.clone()).map_err(invalid)?;
                self.config.check_new_rule(name)?;
                new.push(name);
            }
        }
        self.config.check_rule_limits().map(|()| new)
    }

    /// Refuses a new rule that has cost a shard its pin, or every group. A map that has no group yet takes any rule.
    fn check_met(&self, name: &Name, before: &Config) -> Result<(), Refusal> {
        let (config, bound) = (&self.config, &self.config.rules[name]);
        let has_weight = |group: &&Name| config.group(group).is_some_and(|it| it.weight > 0);
        let cause = |shard| match (before.target(shard).filter(has_weight), config.target(shard)) {
            (Some(pinned), now) if before.is_pinned(shard) && now != Some(pinned) => {
                Some(format!("shard {} is pinned to {pinned}", config.label(shard)))
            }
            (_, None) => {
                Some(match config.groups().filter(|(_, it)| it.weight > 0 && bound.rule.suits(it)).count() {
                    0 => "no group that has weight has that".to_owned(),
                    _ => format!("no group is left that shard {} may go to", config.label(shard)),
                })
            }
            _ => None,
        };
        match bound.members(config).find_map(cause).filter(|_| config.weights().next().is_some()) {
            Some(cause) if !bound.rule.prefer => {
                Err(Refusal::CannotMeetRule { rule: name.clone(), asks: bound.rule.to_string(), cause })
            }
            _ => Ok(()),
        }
    }

    fn mark_away(&mut self, changes: &BTreeMap<&Name, bool>, keep_copies: bool) -> Result<(), Refusal> {
        for (&name, &away) in changes {
            let old = self.config.group(name).ok_or_else(|| Refusal::UnknownGroup(name.clone()))?;
            if old.away != away {
                self.config.put_group(name.clone(), Group { away, ..old.clone() });
                self.scope =
                    self.scope.max(Some(if away || keep_copies { Scope::Failover } else { Scope::Copies }));
            }
        }
        Ok(())
    }

    /// Gives the new shards, which have no group yet, each with the group that was asked for.
    fn change_names<'a>(
        &mut self,
        changes: &BTreeMap<&Name, &'a Change>,
        is_busy: impl Fn(Shard) -> bool,
    ) -> Result<Vec<(Shard, Option<&'a Name>)>, Refusal> {
        let mut added = Vec::new();
        if changes.is_empty() {
            return Ok(added);
        }
        let before = self.config.names.clone().ok_or(Refusal::NotNamed)?;
        let mut numbers =
            before.unused_numbers().take_while(|&it| it < MAX_SHARDS).filter(|&it| !is_busy(it));
        for (&name, change) in changes {
            match (change, before.number(name)) {
                (Change::AddShard { group, .. }, None) => {
                    let shard = numbers.next().ok_or(Refusal::TooManyShards)?;
                    self.config.add_shard(shard, name.clone());
                    added.push((shard, group.as_ref()));
                }
                (Change::RemoveShard(_), Some(shard)) => self.config.remove_shard(shard),
                _ => self.ignored.push(name.clone()),
            }
        }
        Ok(added)
    }

    /// Applies the moves as pins, so that the rebalance does not undo them. Gives those that are not to stay pinned.
    fn move_shards(&mut self, moves: &BTreeMap<Shard, (&Name, bool)>) -> Result<Vec<Shard>, Refusal> {
        let has_weight = |config: &Config, name: &Name| config.group(name).is_some_and(|g| g.weight > 0);
        let mut unpinned = Vec::new();
        for (&shard, &(group, pin)) in moves {
            self.check_exists(shard)?;
            let slot = self.config.slot_of(group).ok_or_else(|| Refusal::UnknownGroup(group.clone()))?;
            let pin_stands = self.config.target(shard).is_some_and(|old| has_weight(&self.config, old));
            let pinned = pin || (self.config.is_pinned(shard) && pin_stands);
            if pinned && !has_weight(&self.config, group) {
                return Err(Refusal::PinsToDrainedGroup { shard, group: group.clone() });
            }
            if self.config.group(group).is_some_and(|group| group.away) {
                return Err(Refusal::GroupIsAway(group.clone()));
            }
            if !self.skips_unlawful || self.config.rule_against(shard, group).is_none() {
                self.config.set_primary(shard, slot, true);
                unpinned.extend((!pinned).then_some(shard));
            }
        }
        // This comes after all the moves, so that two rivals can change places.
        for (&shard, &(group, _)) in moves.iter().filter(|_| !self.skips_unlawful) {
            if let Some((name, rule)) = self.config.rule_against(shard, group) {
                let (shard, group, asks) = (self.config.label(shard), group.clone(), rule.to_string());
                return Err(Refusal::BreaksRule { shard, group, rule: name.clone(), asks });
            }
        }
        Ok(unpinned)
    }

    fn rebalance(&mut self, standbys: u32) {
        match self.scope {
            Some(scope) if self.config.has_rules() => {
                rules::rebalance(&mut self.config, standbys, scope, self.keep_primaries);
                self.config.set_standby_count(standbys);
            }
            Some(scope) if self.config.standby_count() > 0 => {
                copies::rebalance(&mut self.config, standbys, scope, self.keep_primaries, self.takes_runs);
                self.config.set_standby_count(standbys);
            }
            Some(Scope::Copies) => balance::rebalance(&mut self.config, self.keep_primaries),
            _ => {}
        }
    }

    fn check_exists(&self, shard: Shard) -> Result<(), Refusal> {
        match self.config.has_shard(shard) {
            true => Ok(()),
            false if self.config.is_named() => Err(Refusal::UnusedNumber(shard)),
            false => Err(Refusal::UnknownShard { shard, shards: self.config.shard_count() }),
        }
    }
}
