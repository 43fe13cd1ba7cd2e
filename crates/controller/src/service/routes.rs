//! Where each shard is served. In a table map that is its target, and otherwise its holder in the ledger.

use std::collections::BTreeMap;

use shardwright_placement::{Name, Shard, keys::shard_of_key};
use shardwright_proto::{
    Packer,
    access::{Caller, Need},
    model::Mode,
    v1,
};

use super::{
    admission::Cost,
    dispatch::{Handle, Service},
    reads::offload_if_large,
};
use crate::{failure::Result, ledger::Entry, machine::Map};

type Route<'a> = (Option<&'a Name>, u64);

fn route_in(entry: Option<&Entry>) -> Route<'_> {
    let holder = entry.filter(|entry| !entry.unclaimed).and_then(|entry| entry.holder.as_ref());
    holder.map_or((None, 0), |grant| (Some(&grant.group), grant.epoch))
}

pub(super) fn route(map: &Map, shard: Shard) -> Route<'_> {
    if map.mode == Mode::Table { (map.config.target(shard), 0) } else { route_in(map.ledger.entry(shard)) }
}

fn servers<'a>(map: &'a Map, group: &Name) -> &'a [String] {
    let listed = map.config.group(group).map(|group| &group.servers);
    map.ledger
        .group(group)
        .map(|group_state| &group_state.record.servers)
        .or(listed)
        .map_or(&[], Vec::as_slice)
}

fn listing(map: &Map, group: &Name) -> (String, v1::Servers) {
    (group.to_string(), v1::Servers { servers: servers(map, group).to_vec() })
}

pub(super) fn all(map: &Map) -> v1::Routes {
    let groups =
        map.config.groups().map(|(group, _)| group).chain(map.ledger.groups().map(|(group, _)| group));
    let (holders, epochs): (Vec<_>, _) = (0..map.info.shards).map(|shard| route(map, shard)).unzip();
    v1::Routes {
        version: map.info.version,
        generation: map.info.generation,
        holders: Some(Packer::assignment(holders.into_iter())),
        epochs,
        servers: groups.map(|group| listing(map, group)).collect(),
    }
}

/// What differs between two states of one map, if anything that a router cares about does.
pub(super) fn changes(old: &Map, new: &Map) -> Option<v1::RouteChanges> {
    let mut shards = Vec::new();
    let mut servers = BTreeMap::new();
    let mut removed = Vec::new();
    if new.mode == Mode::Table {
        let delta = old.config.delta_to(&new.config);
        shards.extend(delta.moves.iter().map(|step| step.shard));
        servers.extend(delta.joined.keys().chain(delta.updated.keys()).map(|group| listing(new, group)));
        removed.extend(delta.left.iter().map(Name::to_string));
    }
    let rerouted =
        new.ledger.entries_since(&old.ledger).filter(|&(_, old, new)| route_in(old) != route_in(new));
    shards.extend(rerouted.map(|(shard, ..)| shard));
    for (group, before, after) in new.ledger.groups_since(&old.ledger) {
        match after {
            None => removed.push(group.to_string()),
            Some(after) if before.is_some_and(|before| before.record.servers == after.record.servers) => {}
            Some(_) => servers.extend([listing(new, group)]),
        }
    }
    let change = |shard| {
        let (holder, epoch) = route(new, shard);
        v1::RouteChange { shard, holder: holder.map(Name::to_string).unwrap_or_default(), epoch }
    };
    let version = new.info.version;
    let generation = new.info.generation;
    let changes: Vec<_> = shards.into_iter().map(change).collect();
    let is_same =
        changes.is_empty() && servers.is_empty() && removed.is_empty() && version == old.info.version;
    (!is_same).then_some(v1::RouteChanges { version, generation, changes, servers, removed })
}

impl Handle for v1::RoutesRequest {
    fn need(&self) -> Need<'_> {
        Need::Read(&self.map)
    }

    fn cost(&self) -> Cost {
        Cost::WholeMap
    }

    async fn answer(&self, service: &Service, _: &Caller) -> Result<v1::Routes> {
        let snapshot = service.state.read().await?;
        let map = snapshot.state.map(&self.map)?;
        Ok(offload_if_large(map, || all(map)))
    }
}

impl Handle for v1::LocateRequest {
    fn need(&self) -> Need<'_> {
        Need::Read(&self.map)
    }

    async fn answer(&self, service: &Service, _: &Caller) -> Result<v1::Location> {
        let snapshot = service.state.read().await?;
        let map = snapshot.state.map(&self.map)?;
        let shard = shard_of_key(&self.key, map.info.shards);
        let (holder, epoch) = route(map, shard);
        let (holder, listed) = holder.map(|holder| listing(map, holder)).unwrap_or_default();
        Ok(v1::Location { shard, holder, epoch, servers: listed.servers })
    }
}
