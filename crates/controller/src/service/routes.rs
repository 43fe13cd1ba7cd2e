//! Where each shard is served. In a table map that is its target, and otherwise its holder in the ledger.

use std::collections::BTreeMap;

use shardwright_placement::{Delta, Name, Shard, keys::shard_of_key};
use shardwright_proto::{Packer, access::Caller, model::Mode, pack_names, v1};

use super::{
    dispatch::{Handle, Service, needs},
    reads::offload_if_large,
};
use crate::{failure::Result, ledger::Entry, state::Map};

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

/// The standbys that are ready. A table map takes the config's word for that.
pub(super) fn standbys(map: &Map, shard: Shard) -> impl Iterator<Item = &Name> {
    let listed = (map.mode == Mode::Table).then(|| map.config.standbys(shard));
    listed.into_iter().flatten().chain(standbys_in(map.ledger.entry(shard)))
}

fn standbys_in(entry: Option<&Entry>) -> impl Iterator<Item = &Name> {
    entry.into_iter().flat_map(Entry::ready_standbys)
}

pub(super) fn all_standbys(map: &Map) -> Option<v1::GroupLists> {
    (map.info.standbys > 0)
        .then(|| Packer::lists(|| (0..map.config.shard_count()).map(|it| standbys(map, it))))
}

fn text(name: Option<&Name>) -> String {
    name.map(Name::to_string).unwrap_or_default()
}

fn listing(map: &Map, group: &Name) -> (String, v1::Servers) {
    (group.to_string(), v1::Servers { servers: servers(map, group).to_vec() })
}

fn zones(map: &Map, groups: &BTreeMap<String, v1::Servers>) -> BTreeMap<String, String> {
    let zone = |group: &String| Some((group.clone(), map.config.group(group)?.zone.as_ref()?.to_string()));
    groups.keys().filter_map(zone).collect()
}

pub(super) fn all(map: &Map) -> v1::Routes {
    let groups =
        map.config.groups().map(|(group, _)| group).chain(map.ledger.groups().map(|(group, _)| group));
    let servers = groups.map(|group| listing(map, group)).collect();
    let shards = || 0..map.config.shard_count();
    let (holders, epochs): (Vec<_>, _) = shards().map(|shard| route(map, shard)).unzip();
    v1::Routes {
        version: map.info.version,
        generation: map.info.generation,
        holders: Some(Packer::assignment(holders.into_iter())),
        epochs,
        standbys: all_standbys(map),
        names: map.info.named.then(|| pack_names(shards().map(|shard| map.config.shard_name(shard)))),
        zones: zones(map, &servers),
        servers,
    }
}

/// What differs between two states of one map, if anything that a router cares about does.
pub(super) fn changes(old: &Map, new: &Map) -> Option<v1::RouteChanges> {
    let delta = if old.info.version == new.info.version {
        Delta::default()
    } else {
        old.config.delta_to(&new.config)
    };
    let mut shards: Vec<_> = delta.added.keys().chain(delta.removed.keys()).copied().collect();
    let mut listed: Vec<_> = delta.joined.iter().chain(&delta.updated).collect();
    let mut removed = Vec::new();
    if new.mode == Mode::Table {
        shards.extend(
            delta.moves.iter().map(|step| step.shard).chain(delta.standbys.iter().map(|it| it.shard)),
        );
        removed.extend(delta.left.iter().map(Name::to_string));
    } else {
        listed.retain(|(name, group)| {
            group.zone.as_ref() != old.config.group(name).and_then(|it| it.zone.as_ref())
        });
    }
    let mut servers: BTreeMap<_, _> = listed.into_iter().map(|(group, _)| listing(new, group)).collect();
    let rerouted = new
        .ledger
        .entries_since(&old.ledger)
        .filter(|&(_, old, new)| route_in(old) != route_in(new) || standbys_in(old).ne(standbys_in(new)));
    shards.extend(rerouted.map(|(shard, ..)| shard));
    shards.sort_unstable();
    shards.dedup();
    for (group, before, after) in new.ledger.groups_since(&old.ledger) {
        match after {
            None => removed.push(group.to_string()),
            Some(after) if before.is_some_and(|before| before.record.servers == after.record.servers) => {}
            Some(_) => servers.extend([listing(new, group)]),
        }
    }
    let change = |shard| {
        let (holder, epoch) = route(new, shard);
        let standbys = standbys(new, shard).map(Name::to_string).collect();
        v1::RouteChange {
            shard,
            holder: text(holder),
            epoch,
            standbys,
            name: text(new.config.shard_name(shard)),
        }
    };
    let v1::Map { version, generation, .. } = new.info;
    let changes: Vec<_> = shards.into_iter().map(change).collect();
    let is_same =
        changes.is_empty() && servers.is_empty() && removed.is_empty() && version == old.info.version;
    (!is_same).then(|| v1::RouteChanges {
        version,
        generation,
        changes,
        zones: zones(new, &servers),
        servers,
        removed,
    })
}

impl Handle for v1::RoutesRequest {
    needs!(Read(map), WholeMap);

    async fn answer(&self, service: &Service, _: &Caller) -> Result<v1::Routes> {
        let snapshot = service.state.read().await?;
        let map = snapshot.state.map(&self.map)?;
        Ok(offload_if_large(map, || all(map)))
    }
}

impl Handle for v1::LocateRequest {
    needs!(Read(map));

    async fn answer(&self, service: &Service, _: &Caller) -> Result<v1::Location> {
        let snapshot = service.state.read().await?;
        let map = snapshot.state.map(&self.map)?;
        let shard = match map.info.named {
            true => {
                let name = String::from_utf8_lossy(&self.key);
                map.config.shard_named(&name).ok_or_else(|| map.no_such_shard(&name))?
            }
            false => shard_of_key(&self.key, map.info.shards),
        };
        let (holder, epoch) = route(map, shard);
        let (holder, listed) = holder.map(|holder| listing(map, holder)).unwrap_or_default();
        let standbys = standbys(map, shard).map(Name::to_string).collect();
        Ok(v1::Location {
            shard,
            holder,
            epoch,
            servers: listed.servers,
            name: text(map.shard_name(shard)),
            standbys,
        })
    }
}
