//! An operator's changes to a config: Join, Leave, Move and the rest, alone or in a batch.

use shardwright_placement::{Change, Group, Name, Plan, Refusal};
use shardwright_proto::{
    Code, Error, FromWire,
    model::{Health, Mode},
    v1::{self, change::Kind},
};
use shardwright_replica::Level;

use super::{
    edit::{Edit, Executor},
    history,
    state::Map,
};
use crate::failure::Result;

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
        let plan = edit.plan(&changes)?;
        check_data_keeps_a_target(&edit.map, &plan)?;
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
        let outcome = edit.commit(plan, &options.reason);
        self.save(edit);
        Ok(outcome)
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
                    let mut group = Group::from_wire(group)?;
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
            Kind::Move(v1::change::Move { shard, group, pin }) => {
                changes.push(Change::Move { shard, group: Name::new(&group)?, pin });
            }
            Kind::Update(v1::change::Update { group, weight, servers }) => {
                let group = Name::new(&group)?;
                if map.config.group(&group).is_none() {
                    return Err(self.unknown_group(map, &group).into());
                }
                changes.push(Change::Update { group, weight, servers: servers.map(|list| list.servers) });
            }
            Kind::Rebalance(_) => changes.push(Change::Rebalance),
            Kind::Unpin(shard) => changes.push(Change::Unpin(shard)),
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
            let here = &map.name;
            Err(Error::new(
                Code::Conflict,
                format!("group {group} is registered with map {there}, not map {here}"),
            )
            .with_help(format!("add `--map {there}`, or give its servers: {group}=HOST:PORT")))
        })
    }
}

/// Refuses a plan that would leave a durable map's shard with data but no target.
pub(super) fn check_data_keeps_a_target(map: &Map, plan: &Plan) -> std::result::Result<(), Error> {
    let has_data =
        |shard| map.ledger.entry(shard).is_some_and(|entry| entry.holder.is_some() || entry.unclaimed);
    let orphans = plan.delta.moves.iter().filter(|step| step.to.is_none() && has_data(step.shard)).count();
    if map.mode != Mode::Durable || orphans == 0 {
        return Ok(());
    }
    Err(map
        .error(
            Code::Conflict,
            format!("is durable, and this would leave the data of {orphans} shards with no group"),
        )
        .with_help("join another group first"))
}
