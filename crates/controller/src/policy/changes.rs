//! An operator's changes to a config: Join, Leave, Move and the rest, alone or in a batch.

use std::collections::BTreeMap;

use shardwright_placement::{
    Breach, Change, Group, Name, Plan, Refusal, Rule, Shard, load::Balance, some_of,
};
use shardwright_proto::{
    Code, Error, FromWire,
    model::{Contact, Health, Mode},
    v1::{self, change::Kind},
};
use shardwright_replica::Level;

use super::edit::{Edit, Executor};
use crate::{
    failure::Result,
    state::{Map, history},
};

impl Executor<'_> {
    pub fn batch(&mut self, request: v1::BatchRequest) -> Result<v1::Outcome> {
        let mut edit = self.edit(&request.map)?;
        let options = request.options.unwrap_or_default();
        edit.map.check_generation(options.if_generation)?;
        let newest = edit.map.info.version;
        if let Some(expected) = options.if_version.filter(|&expected| expected != newest) {
            let error =
                edit.map.error(Code::VersionConflict, format!("is at version {newest}, not {expected}"));
            return Err(error
                .with_help("see what changed with `shardwright history`, then plan again")
                .into());
        }

        let mut changes = Vec::new();
        for change in request.changes {
            self.resolve(&edit.map, change, options.strict, &mut changes)?;
        }
        if changes.iter().all(|it| matches!(it, Change::AddShard { .. } | Change::RemoveShard(_))) {
            self.place_by_load(&edit.map, &mut changes);
        }
        let plan = edit.plan_exactly(&changes)?;
        self.prepare_growth(&mut edit, &plan)?;
        check_data_keeps_a_target(&edit.map, &plan)?;
        check_data_may_go(&edit.map, &plan, options.accept_data_loss)?;
        let mut warnings = warnings(&plan);
        for change in &changes {
            if let Change::Leave(group) = change {
                self.dismiss(&mut edit, group, options.strict)?;
            }
        }
        if self.txn.level() >= Level::TWO && edit.map.mode == Mode::Leased {
            self.forget_overridden(&mut edit, &changes)?;
        }
        for group in &plan.delta.left {
            edit.update_former(self.txn, group, |former| (former.dismissed, former.drained) = (true, false))?;
        }
        if edit.is_decided {
            edit.unpark(&changes, &plan);
        }
        let outcome = edit.commit(plan, &options.reason);
        let is_new =
            |breach: &&Breach| self.state.maps[&edit.map.name].breaches().iter().all(|it| it != *breach);
        warnings.extend(edit.map.breaches().iter().filter(is_new).map(|it| edit.map.describe(it)));
        self.save(edit);
        Ok(v1::Outcome { warnings, ..outcome })
    }

    /// In a map that is balanced by load, gives each new shard that was not sent to a group one that has little load.
    fn place_by_load(&self, map: &Map, changes: &mut [Change]) {
        let mut new = changes
            .iter_mut()
            .filter_map(|change| match change {
                Change::AddShard { name, group: group @ None } if map.config.shard_named(name).is_none() => {
                    Some((name.clone(), group))
                }
                _ => None,
            })
            .collect::<Vec<_>>();
        let Some((heard, window)) = self.heard.and_then(|it| Some((it, it.loads.as_ref()?))) else { return };
        if new.is_empty() || !map.balances_load() || map.config.has_rules() {
            return;
        }
        let loads = window.typical();
        let balance = Balance::new(&map.config, &loads, |group| heard.contact(map, group) == Contact::Lost);
        if balance.busiest() > map.min_load() {
            new.sort_by(|a, b| a.0.cmp(&b.0));
            for (same, taker) in new.chunk_by_mut(|a, b| a.0 == b.0).zip(balance.takers()) {
                same.iter_mut().for_each(|(_, group)| **group = Some(taker.clone()));
            }
        }
    }

    /// Checks one change, and puts it in the planner's terms.
    fn resolve(&self, map: &Map, change: v1::Change, strict: bool, changes: &mut Vec<Change>) -> Result<()> {
        match change
            .kind
            .ok_or_else(|| Error::invalid("a change is empty, or of a kind that this release lacks"))?
        {
            Kind::Join(join) => {
                for (name, group) in join.groups {
                    let name = Name::new(&name)?;
                    let mut group = Group::from_wire(v1::Group { away: false, ..group })?;
                    match map.ledger.group(&name) {
                        _ if !group.servers.is_empty() => {}
                        Some(group_state) => group.servers.clone_from(&group_state.record.servers),
                        None if strict && map.config.group(&name).is_none() => {
                            self.check_not_registered(map, &name)?
                        }
                        None => {}
                    }
                    changes.push(Change::Join(name, group));
                }
            }
            Kind::Leave(leave) => {
                changes.extend(Vec::<Name>::from_wire(leave.groups)?.into_iter().map(Change::Leave))
            }
            Kind::Move(v1::change::Move { shard, group, pin, name }) => {
                changes.push(Change::Move {
                    shard: map.find_shard(shard, &name)?,
                    group: Name::new(&group)?,
                    pin,
                });
            }
            Kind::Update(v1::change::Update { group, weight, servers, zone, labels }) => {
                let group = Name::new(&group)?;
                if map.config.group(&group).is_none() {
                    return Err(self.unknown_group(map, &group).into());
                }
                let zone = zone.map(FromWire::from_wire).transpose()?;
                let has_labels = !labels.is_empty();
                changes.push(Change::Label(group.clone(), FromWire::from_wire(labels)?));
                let servers = servers.map(|list| list.servers);
                if !(has_labels && weight.is_none() && servers.is_none() && zone.is_none()) {
                    changes.push(Change::Update { group, weight, servers, zone });
                }
            }
            Kind::Rebalance(_) => changes.push(Change::Rebalance),
            Kind::Grow(shards) => changes.push(Change::Grow(shards)),
            Kind::Rules(v1::change::Rules { add, remove }) => {
                let added = BTreeMap::<Name, Rule>::from_wire(add)?.into_iter();
                changes.extend(added.map(|(name, rule)| Change::Rule(name, Some(rule))));
                for name in Vec::<Name>::from_wire(remove)? {
                    if strict && map.config.rules().all(|(known, _)| *known != name) {
                        let known = some_of(map.config.rules().map(|(name, _)| name));
                        return Err(map
                            .error(Code::NotFound, format!("has no rule {name} (it has {known})"))
                            .into());
                    }
                    changes.push(Change::Rule(name, None));
                }
            }
            Kind::Unpin(shard) => changes.push(Change::Unpin(shard)),
            Kind::UnpinName(name) => changes.push(Change::Unpin(map.find_shard(Shard::MAX, &name)?)),
            Kind::Standbys(count) => {
                map.check_may_have_standbys(count)?;
                changes.push(Change::Standbys(count));
            }
            Kind::Shards(v1::change::Shards { add, remove, group }) => {
                let group: Option<Name> = FromWire::from_wire(group)?;
                let added = Vec::<Name>::from_wire(add)?.into_iter();
                changes.extend(added.map(|name| Change::AddShard { name, group: group.clone() }));
                changes.extend(Vec::<Name>::from_wire(remove)?.into_iter().map(Change::RemoveShard));
            }
            Kind::Revert(_) if map.mode == Mode::Leased => {
                return Err(map
                    .error(
                        Code::Conflict,
                        "is leased: its groups are whoever is alive, so it cannot be reverted",
                    )
                    .into());
            }
            // Refused before the old config is read, so that one batch cannot make the node rebuild many configs.
            Kind::Revert(_) if changes.iter().any(|change| matches!(change, Change::Revert(_))) => {
                return Err(map.error(Code::Invalid, Refusal::RevertedTwice).into());
            }
            Kind::Revert(version) => changes.push(Change::Revert(history::config(self.txn, map, version)?)),
        }
        Ok(())
    }

    /// Records an operator's Leave of a group that has already dropped out of the config, such as by a lease expiry.
    /// That keeps its worker from joining again when it resumes.
    fn dismiss(&self, edit: &mut Edit, group: &Name, strict: bool) -> Result<()> {
        if edit.former(self.txn, group)?.is_some() {
            edit.update_former(self.txn, group, |former| (former.dismissed, former.drained) = (true, false))?;
        } else if strict && edit.map.config.group(group).is_none() && edit.map.ledger.group(group).is_none() {
            return Err(self.unknown_group(&edit.map, group).into());
        }
        Ok(())
    }

    /// The error for a group that `map` lacks, which names the map that has it.
    pub fn unknown_group(&self, map: &Map, group: &Name) -> Error {
        let has_it = |other: &Map| other.config.group(group).is_some() || other.ledger.group(group).is_some();
        let mut error = map.no_such_group(group);
        let Some(other) = self.state.maps.values().find(|other| other.name != map.name && has_it(other))
        else {
            return error.with_help(format!("`shardwright status{}` lists its groups", map.flag()));
        };
        error.message += &format!(", but map {} does", other.name);
        error.with_help(format!("add `--map {}`", other.name))
    }

    /// Refuses a group that has a process in some other map, because the operator probably named the wrong map.
    fn check_not_registered(&self, map: &Map, group: &Name) -> std::result::Result<(), Error> {
        let has_it =
            |other: &Map| other.ledger.group(group).is_some_and(|it| it.health() != Health::Unattached);
        self.state.maps.values().find(|other| has_it(other)).map_or(Ok(()), |other| {
            let there = &other.name;
            let problem = format!("group {group} is registered with map {there}, not map {}", map.name);
            Err(Error::new(Code::Conflict, problem)
                .with_help(format!("add `--map {there}`, or give its servers: {group}=HOST:PORT")))
        })
    }
}

impl Edit {
    /// An operator's order beats the failures on record: those of a shard that is moved, or whose group is drained.
    fn unpark(&mut self, changes: &[Change], plan: &Plan) {
        let is_drained = |group: &Name| plan.config.group(group).is_none_or(|it| it.weight == 0);
        let drained =
            plan.delta.moves.iter().filter(|it| it.from.as_ref().is_some_and(is_drained)).map(|it| it.shard);
        let moved = changes
            .iter()
            .filter_map(|it| if let Change::Move { shard, .. } = it { Some(*shard) } else { None });
        for shard in drained.chain(moved) {
            if self.map.ledger.entry(shard).is_some_and(|entry| entry.is_parked()) {
                self.map.ledger.update(shard, |entry| entry.history = None);
            }
        }
    }
}

/// Refuses a plan that would leave a durable map's shard with data but no target.
pub(super) fn check_data_keeps_a_target(map: &Map, plan: &Plan) -> std::result::Result<(), Error> {
    let unassigned = plan.delta.moves.iter().filter(|step| step.to.is_none()).map(|step| step.shard);
    let orphans =
        unassigned.filter(|shard| has_data(map, *shard) && !plan.delta.removed.contains_key(shard)).count();
    if map.mode != Mode::Durable || orphans == 0 {
        return Ok(());
    }
    let rule = plan.config.breaches().into_iter().find(|it| !it.rule.prefer);
    let cause = rule.map(|it| format!(", because rule {} {}", it.name, it.rule)).unwrap_or_default();
    let problem =
        format!("is durable, and this would leave the data of {orphans} shards with no group{cause}");
    Err(map.error(Code::Conflict, problem).with_help("join another group first"))
}

fn has_data(map: &Map, shard: Shard) -> bool {
    map.ledger.entry(shard).is_some_and(|entry| entry.holder.is_some() || entry.unclaimed)
}

/// Refuses to remove a durable map's shard that has data, unless the loss `is_accepted`.
fn check_data_may_go(map: &Map, plan: &Plan, is_accepted: bool) -> std::result::Result<(), Error> {
    let lost: Vec<_> = plan.delta.removed.iter().filter(|&(&shard, _)| has_data(map, shard)).collect();
    if map.mode != Mode::Durable || is_accepted || lost.is_empty() {
        return Ok(());
    }
    let problem = format!(
        "is durable, and this would delete the data of {}",
        some_of(lost.iter().map(|(_, name)| name))
    );
    Err(map.error(Code::Conflict, problem).with_help("if the data is to go, add --accept-data-loss"))
}

/// Names the groups that zones force to have more than twice their share of the copies.
fn warnings(plan: &Plan) -> Vec<String> {
    const MOST: usize = 8;
    let config = &plan.config;
    if plan.delta.standbys.len() <= plan.delta.added.len() + plan.delta.removed.len() {
        return Vec::new();
    }
    let copies: u64 = config.groups().map(|(name, _)| u64::from(config.copies_on(name))).sum();
    let weight: u128 = config.groups().map(|(_, group)| u128::from(group.weight)).sum();
    let warning = |(name, group): (&Name, &Group)| {
        let share = (u128::from(copies) * u128::from(group.weight)).div_ceil(weight.max(1)) as u32;
        let has = config.copies_on(name);
        (group.weight > 0 && has > 2 * share).then(|| {
            format!("{name} has {has} copies, against {share} by weight, so that copies are spread. Add more groups like it.")
        })
    };
    config.groups().filter_map(warning).take(MOST).collect()
}
