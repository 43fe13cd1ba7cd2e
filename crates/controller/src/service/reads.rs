//! Reading maps, configs and history.

use std::iter::successors;

use prost::Message;
use shardwright_host::blocking;
use shardwright_proto::{Code, access::Caller, pack_config, v1::*};

use super::dispatch::{Handle, Service, needs};
use crate::{
    failure::Result,
    state::{self, Snapshot, history, holders},
};

const DEFAULT_PAGE_EVENTS: usize = 100;
const MAX_PAGE_EVENTS: usize = 1000;
/// A page ends once this much has been read, whether or not it matched.
const MAX_PAGE_BYTES: usize = 8 << 20;
const HEAVY_SHARDS: u32 = 16_384;

/// Runs work whose cost grows with the size of `map`. For a large map it runs as blocking work, so that it does not
/// delay other tasks.
pub(super) fn offload_if_large<T>(map: &state::Map, work: impl FnOnce() -> T) -> T {
    if map.config.shard_count() > HEAVY_SHARDS { blocking(work) } else { work() }
}

fn packed(snapshot: &Snapshot, map: &state::Map, version: u64) -> Result<Config> {
    offload_if_large(map, || {
        Ok(pack_config(&history::config(&*snapshot.rows, map, version)?, version, map.info.generation))
    })
}

impl Handle for QueryRequest {
    needs!(Read(map), WholeMap);

    /// A version never changes, so any node that has it may give it.
    fn answer_anywhere(&self, service: &Service) -> Option<Result<Config>> {
        let version = u64::try_from(self.version?).ok()?;
        let snapshot = service.state.local();
        let map = snapshot.state.map(&self.map).ok().filter(|_| snapshot.state.is_ready())?;
        (version <= map.info.version).then(|| packed(&snapshot, map, map.versions_around(version).0))
    }

    async fn answer(&self, service: &Service, _: &Caller) -> Result<Config> {
        let snapshot = service.state.read().await?;
        let map = snapshot.state.map(&self.map)?;
        let version = match self.version {
            None | Some(-1) => map.info.version,
            Some(version @ 0..) => map.versions_around(map.info.version.min(version as u64)).0,
            Some(version) => {
                return Err(map
                    .error(Code::Invalid, format!("has no version {version}; -1 means the newest"))
                    .into());
            }
        };
        packed(&snapshot, map, version)
    }
}

impl Handle for DiffRequest {
    needs!(Read(map), WholeMap);

    async fn answer(&self, service: &Service, _: &Caller) -> Result<Difference> {
        let snapshot = service.state.read().await?;
        let map = snapshot.state.map(&self.map)?;
        let Self { from, to, .. } = *self;
        let config = |version| history::config(&*snapshot.rows, map, version);
        blocking(|| Ok(Difference { from, to, delta: Some((&config(from)?.delta_to(&config(to)?)).into()) }))
    }
}

/// Removes all about other shards from an event. Returns whether it affects the shard of that `name`, or else `number`.
fn narrow(event: &mut Event, number: Option<u32>, name: &str) -> bool {
    let delta = event.delta.get_or_insert_default();
    let mut named = delta.added.iter().chain(&delta.removed).chain(&delta.names);
    let Some(shard) = named.find(|(_, it)| *it == name).map(|(&shard, _)| shard).or(number) else {
        return false;
    };
    let moves = delta.moves.get_or_insert_default();
    let found = moves.shards.binary_search(&shard).ok();
    for list in [&mut moves.shards, &mut moves.from, &mut moves.to] {
        *list = found.and_then(|place| list.get(place).copied()).into_iter().collect();
    }
    delta.standbys = delta.standbys.take().and_then(|mut changes| {
        let place = changes.shards.binary_search(&shard).ok()?;
        changes.shards = vec![shard];
        for lists in changes.from.iter_mut().chain(&mut changes.to) {
            lists.entries = lists.entries.chunks(lists.width as usize).nth(place)?.to_vec();
        }
        Some(changes)
    });
    delta.pinned.retain(|&pinned| pinned == shard);
    delta.unpinned.retain(|&unpinned| unpinned == shard);
    for names in [&mut delta.added, &mut delta.removed, &mut delta.names] {
        names.retain(|&number, _| number == shard);
    }
    let others = [delta.pinned.len(), delta.unpinned.len(), delta.added.len(), delta.removed.len()];
    found.is_some() || delta.growth.is_some() || delta.standbys.is_some() || others != [0; 4]
}

impl Handle for HistoryRequest {
    needs!(Read(map), WholeMap);

    async fn answer(&self, service: &Service, _: &Caller) -> Result<HistoryPage> {
        let snapshot = service.state.read().await?;
        let map = snapshot.state.map(&self.map)?;
        self.shard.map_or(Ok(()), |shard| map.check_shard(shard))?;
        if !map.info.named {
            map.find_shard(0, &self.name)?;
        }
        let limit =
            if self.limit == 0 { DEFAULT_PAGE_EVENTS } else { MAX_PAGE_EVENTS.min(self.limit as usize) };
        let before = |version: &u64| Some(map.versions_around(version.checked_sub(1)?).0);
        let newest = before(&self.before.unwrap_or(u64::MAX).min(map.info.version + 1));
        let versions = successors(newest, before).take_while(|&it| it >= map.info.oldest_version.max(1));
        // A number stands for the name that has it now, because another shard may have had it before.
        let name = match self.shard.filter(|_| map.info.named && self.name.is_empty()) {
            Some(shard) => map.shard_name(shard).ok_or_else(|| map.no_such_shard(&shard.to_string()))?,
            None => self.name.as_str(),
        };
        let number = self.shard.filter(|_| !map.info.named);
        blocking(|| {
            let mut page = HistoryPage::default();
            if let Some(shard) = number.or(map.config.shard_named(name)).filter(|_| self.before.is_none()) {
                let count = map.ledger.entry(shard).map_or(0, |entry| entry.holder_changes);
                page.holders = holders::read(&*snapshot.rows, map.number, shard, count)?;
            }
            let mut bytes = 0;
            for version in versions {
                if page.events.len() == limit || bytes >= MAX_PAGE_BYTES {
                    page.next = Some(version + 1);
                    break;
                }
                let mut event = history::event(&*snapshot.rows, map, version)?;
                bytes += event.encoded_len();
                // Before a growth, the shard's history is that of its parent.
                let number = number.map(|shard| shard / (map.info.shards / map.shards_at(version)));
                if (self.shard.is_none() && self.name.is_empty()) || narrow(&mut event, number, name) {
                    page.events.push(event);
                }
            }
            Ok(page)
        })
    }
}

impl Handle for GetMapRequest {
    needs!(Read(map));

    async fn answer(&self, service: &Service, _: &Caller) -> Result<Map> {
        Ok(service.state.read().await?.state.map(&self.map)?.info.clone())
    }
}

impl Handle for ListMapsRequest {
    needs!(AnyToken);

    async fn answer(&self, service: &Service, caller: &Caller) -> Result<MapList> {
        let snapshot = service.state.read().await?;
        let readable = snapshot.state.maps.values().filter(|map| caller.may_read(&map.name));
        Ok(MapList { maps: readable.map(|map| map.info.clone()).collect() })
    }
}
