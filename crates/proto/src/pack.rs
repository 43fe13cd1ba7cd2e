//! Assignments and moves travel and are stored as numbers into a list of names, so the largest map stays small.

use std::collections::BTreeMap;

use shardwright_placement::{
    Config, Delta, Group, Growth, Move, Name, Refusal, Rule, StandbyChange, limits::MAX_STANDBYS,
};

use crate::{error::Error, v1, wire::FromWire};

/// Numbers names in the order that they are first met.
#[derive(Default)]
pub struct Packer<'a> {
    numbers: BTreeMap<&'a Name, u32>,
    names: Vec<String>,
}

impl<'a> Packer<'a> {
    fn number(&mut self, name: Option<&'a Name>) -> u32 {
        let Some(name) = name else { return 0 };
        *self.numbers.entry(name).or_insert_with(|| {
            self.names.push(name.to_string());
            self.names.len() as u32
        })
    }

    pub fn assignment(owners: impl Iterator<Item = Option<&'a Name>>) -> v1::Assignment {
        let mut packer = Self::default();
        let shards = owners.map(|owner| packer.number(owner)).collect();
        v1::Assignment { groups: packer.names, shards }
    }

    /// `lists` is called twice.
    pub fn lists<L, I>(lists: impl Fn() -> L) -> v1::GroupLists
    where
        L: Iterator<Item = I>,
        I: IntoIterator<Item = &'a Name>,
    {
        let mut packer = Self::default();
        let width = lists().map(|list| list.into_iter().count()).max().unwrap_or(0).max(1);
        let mut entries = Vec::new();
        for list in lists() {
            let end = entries.len() + width;
            entries.extend(list.into_iter().map(|name| packer.number(Some(name))));
            entries.resize(end, 0);
        }
        v1::GroupLists { groups: packer.names, width: width as u32, entries }
    }
}

fn unpack(names: &[Name], number: u32) -> Result<Option<Name>, Error> {
    let name = |place: u32| names.get(place as usize).cloned();
    let missing = || Error::invalid(format!("a shard names group number {number}, of {}", names.len()));
    number.checked_sub(1).map(|place| name(place).ok_or_else(missing)).transpose()
}

impl FromWire<Option<v1::Assignment>> for Vec<Option<Name>> {
    fn from_wire(wire: Option<v1::Assignment>) -> Result<Self, Error> {
        let wire = wire.unwrap_or_default();
        let names: Vec<Name> = FromWire::from_wire(wire.groups)?;
        wire.shards.into_iter().map(|number| unpack(&names, number)).collect()
    }
}

impl FromWire<Option<v1::GroupLists>> for Vec<Vec<Name>> {
    fn from_wire(wire: Option<v1::GroupLists>) -> Result<Self, Error> {
        let wire = wire.unwrap_or_default();
        let names: Vec<Name> = FromWire::from_wire(wire.groups)?;
        let list =
            |numbers: &[u32]| numbers.iter().filter_map(|&it| unpack(&names, it).transpose()).collect();
        wire.entries.chunks(wire.width.max(1) as usize).map(list).collect()
    }
}

impl FromWire<Option<v1::ShardNames>> for Option<Vec<Option<Name>>> {
    fn from_wire(wire: Option<v1::ShardNames>) -> Result<Self, Error> {
        wire.map(|wire| FromWire::from_wire(wire.names)).transpose()
    }
}

pub fn pack_names<'a>(names: impl Iterator<Item = Option<&'a Name>>) -> v1::ShardNames {
    v1::ShardNames { names: names.map(|name| name.map(Name::to_string).unwrap_or_default()).collect() }
}

fn pack_groups<'a>(groups: impl Iterator<Item = (&'a Name, &'a Group)>) -> BTreeMap<String, v1::Group> {
    groups.map(|(name, group)| (name.to_string(), group.into())).collect()
}

pub(crate) fn pack_rules<'a>(
    rules: impl Iterator<Item = (&'a Name, &'a Rule)>,
) -> BTreeMap<String, v1::Rule> {
    rules.map(|(name, rule)| (name.to_string(), rule.into())).collect()
}

pub fn pack_config(config: &Config, version: u64, generation: u64) -> v1::Config {
    let groups = pack_groups(config.groups());
    let shards = v1::Assignment { groups: groups.keys().cloned().collect(), shards: config.packed_owners() };
    let standby_count = config.standby_count();
    let standbys = (standby_count > 0).then(|| v1::GroupLists {
        groups: shards.groups.clone(),
        width: standby_count,
        entries: config.packed_standbys(),
    });
    let names =
        config.is_named().then(|| pack_names((0..config.shard_count()).map(|it| config.shard_name(it))));
    let (pins, rules) = (config.pins().collect(), pack_rules(config.rules()));
    v1::Config {
        version,
        generation,
        shards: Some(shards),
        groups,
        pins,
        standbys,
        standby_count,
        names,
        rules,
    }
}

/// A group that has shards and no entry in `groups` gets weight 1 and no servers.
pub fn unpack_config(wire: v1::Config) -> Result<Config, Error> {
    let mut described: BTreeMap<Name, Group> = FromWire::from_wire(wire.groups)?;
    let assignment = wire.shards.unwrap_or_default();
    let owners: Vec<Name> = FromWire::from_wire(assignment.groups)?;
    let mut groups: Vec<_> =
        owners.into_iter().map(|name| (name.clone(), described.remove(&name).unwrap_or_default())).collect();
    if let Some(number) = assignment.shards.iter().find(|&&number| number as usize > groups.len()) {
        return Err(Error::invalid(format!("a shard names group number {number}, of {}", groups.len())));
    }
    groups.extend(described);

    let lists: Vec<Vec<Name>> = FromWire::from_wire(wire.standbys)?;
    let count = lists.iter().map(|list| list.len() as u32).max().unwrap_or(0).max(wire.standby_count);
    if count > MAX_STANDBYS {
        return Err(Error::invalid(format!("a map {}", Refusal::TooManyStandbys(count))));
    }
    let mut numbers: BTreeMap<_, _> = groups.iter().map(|(name, _)| name.clone()).zip(1..).collect();
    let mut standbys = Vec::new();
    for list in &lists {
        let end = standbys.len() + count as usize;
        standbys.extend(list.iter().map(|name| {
            *numbers.entry(name.clone()).or_insert_with(|| {
                groups.push((name.clone(), Group::default()));
                groups.len() as u32
            })
        }));
        standbys.resize(end, 0);
    }
    if lists.is_empty() {
        standbys.resize(count as usize * assignment.shards.len(), 0);
    }

    let config = Config::unpack(groups, &assignment.shards, &wire.pins).ok_or_else(|| {
        Error::invalid("the assignment lists a group twice, or pins a shard that no group has")
    })?;
    let config = config.unpack_standbys(count, &standbys).ok_or_else(|| {
        Error::invalid("standbys needs a list for each shard, of groups that differ from each other and from its primary")
    })?;
    let mut config = match FromWire::from_wire(wire.names)? {
        None => config,
        Some(names) => config.unpack_names(names).ok_or_else(|| {
            Error::invalid("names needs a different name for each shard, or null for one that has no group")
        })?,
    };
    for (name, rule) in BTreeMap::<Name, Rule>::from_wire(wire.rules)? {
        let invalid = |problem| {
            Error::invalid(format!("the map {}", Refusal::InvalidRule { rule: name.clone(), problem }))
        };
        config.put_rule(name.clone(), rule).map_err(invalid)?;
    }
    Ok(config)
}

fn pack_numbered(names: &BTreeMap<u32, Name>) -> BTreeMap<u32, String> {
    names.iter().map(|(&shard, name)| (shard, name.to_string())).collect()
}

impl From<&Delta> for v1::Delta {
    fn from(delta: &Delta) -> Self {
        let mut packer = Packer::default();
        let ends = delta.moves.iter().map(|step| (step.from.as_ref(), step.to.as_ref()));
        let (from, to) = ends.map(|(from, to)| (packer.number(from), packer.number(to))).unzip();
        let shards = delta.moves.iter().map(|step| step.shard).collect();
        Self {
            moves: Some(v1::Moves { groups: packer.names, shards, from, to }),
            joined: pack_groups(delta.joined.iter()),
            updated: pack_groups(delta.updated.iter()),
            left: delta.left.iter().map(Name::to_string).collect(),
            pinned: delta.pinned.clone(),
            unpinned: delta.unpinned.clone(),
            standbys: (!delta.standbys.is_empty()).then(|| v1::StandbyChanges {
                shards: delta.standbys.iter().map(|it| it.shard).collect(),
                from: Some(Packer::lists(|| delta.standbys.iter().map(|it| &it.from))),
                to: Some(Packer::lists(|| delta.standbys.iter().map(|it| &it.to))),
            }),
            standby_count: delta.standby_count,
            added: pack_numbered(&delta.added),
            removed: pack_numbered(&delta.removed),
            names: pack_numbered(&delta.names),
            growth: delta.growth.map(|Growth { from, to }| v1::Growth { from, to }),
            rules: pack_rules(delta.rules.iter()),
            removed_rules: delta.removed_rules.iter().map(Name::to_string).collect(),
        }
    }
}

impl FromWire<Option<v1::Delta>> for Delta {
    fn from_wire(wire: Option<v1::Delta>) -> Result<Self, Error> {
        let wire = wire.unwrap_or_default();
        let moves = wire.moves.unwrap_or_default();
        let names: Vec<Name> = FromWire::from_wire(moves.groups)?;
        let mut delta = Self::default();
        for (shard, (from, to)) in moves.shards.into_iter().zip(moves.from.into_iter().zip(moves.to)) {
            delta.moves.push(Move { shard, from: unpack(&names, from)?, to: unpack(&names, to)? });
        }
        delta.joined = FromWire::from_wire(wire.joined)?;
        delta.updated = FromWire::from_wire(wire.updated)?;
        delta.left = FromWire::from_wire(wire.left)?;
        delta.pinned = wire.pinned;
        delta.unpinned = wire.unpinned;
        let standbys = wire.standbys.unwrap_or_default();
        let ends =
            Vec::<Vec<_>>::from_wire(standbys.from)?.into_iter().zip(Vec::<Vec<_>>::from_wire(standbys.to)?);
        let changes = standbys.shards.into_iter().zip(ends);
        delta.standbys = changes.map(|(shard, (from, to))| StandbyChange::new(shard, from, to)).collect();
        delta.standby_count = wire.standby_count;
        delta.added = FromWire::from_wire(wire.added)?;
        delta.removed = FromWire::from_wire(wire.removed)?;
        delta.names = FromWire::from_wire(wire.names)?;
        delta.growth = wire.growth.map(|v1::Growth { from, to }| Growth { from, to });
        delta.rules = FromWire::from_wire(wire.rules)?;
        delta.removed_rules = FromWire::from_wire(wire.removed_rules)?;
        Ok(delta)
    }
}
