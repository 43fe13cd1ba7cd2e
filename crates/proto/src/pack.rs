//! Assignments and moves travel and are stored as numbers into a list of names, so the largest map stays small.

use std::collections::BTreeMap;

use shardwright_placement::{Config, Delta, Group, Move, Name};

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

fn pack_groups<'a>(groups: impl Iterator<Item = (&'a Name, &'a Group)>) -> BTreeMap<String, v1::Group> {
    groups.map(|(name, group)| (name.to_string(), group.into())).collect()
}

pub fn pack_config(config: &Config, version: u64, generation: u64) -> v1::Config {
    let groups = pack_groups(config.groups());
    let shards = v1::Assignment { groups: groups.keys().cloned().collect(), shards: config.packed_owners() };
    v1::Config { version, generation, shards: Some(shards), groups, pins: config.pins().collect() }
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
    Config::unpack(groups, &assignment.shards, &wire.pins).ok_or_else(|| {
        Error::invalid("the assignment lists a group twice, or pins a shard that no group has")
    })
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
        Ok(delta)
    }
}
