//! Rebuilds what is kept in memory from the rows: all of it at start-up, and what a decision changed after that.

use std::{collections::BTreeMap, io, sync::Arc};

use bytes::Bytes;
use imbl::OrdMap;
use shardwright_placement::{Delta, Name, Shard};
use shardwright_proto::{FromWire, model::Mode, stored, v1};
use shardwright_replica::{Rows, decode};

use super::{
    history,
    keys::{self, RowKind},
    map::{Map, State},
};
use crate::ledger::Entry;

impl State {
    pub(crate) fn load(rows: &dyn Rows) -> io::Result<Self> {
        let mut state =
            Self { meta: decode(rows.get(keys::META)?.unwrap_or_default())?, maps: OrdMap::new() };
        for row in rows.scan_prefix(keys::MAPS) {
            let map = Map::load(rows, decode(row?.1)?)?;
            state.maps.insert(map.name.clone(), Arc::new(map));
        }
        Ok(state)
    }
}

impl Map {
    /// The map once `changed` have been written, which gave it this `record`.
    pub(crate) fn absorb(&self, record: stored::Map, changed: &[stored::decision::Row]) -> io::Result<Self> {
        let rows_of = |kind| {
            let prefix = keys::row(self.number, kind, &[]);
            changed
                .iter()
                .filter_map(move |row| Some((row.key.strip_prefix(&prefix[..])?, row.value.clone())))
        };
        let stored::Map { info, replay_bytes, no_grants_until, skips, .. } = record;
        let mut map =
            Self { info: info.unwrap_or_default(), replay_bytes, no_grants_until, skips, ..self.clone() };
        let (mut groups, mut entries) = (BTreeMap::new(), BTreeMap::new());
        for event in rows_of(RowKind::Events).filter_map(|(_, value)| value) {
            let delta = Delta::from_wire(decode::<v1::Event>(event)?.delta).map_err(io::Error::other)?;
            map.config
                .apply(&delta)
                .ok_or_else(|| io::Error::other("a logged version does not follow the last"))?;
            map.breaches = Arc::default();
            if map.mode != Mode::Table {
                entries.extend((0..delta.growth.map_or(0, |it| it.to)).map(|shard| (shard, None)));
                let shards =
                    delta.moves.iter().map(|it| it.shard).chain(delta.standbys.iter().map(|it| it.shard));
                entries.extend(shards.map(|shard| (shard, None)));
                for name in delta.joined.keys().chain(delta.updated.keys()).chain(&delta.left) {
                    groups.insert(name.clone(), self.ledger.group(name).map(|it| it.record.clone()));
                }
            }
        }
        for (key, value) in rows_of(RowKind::Groups) {
            groups.insert(group_name(key)?, value.map(decode).transpose()?);
        }
        for (key, value) in rows_of(RowKind::Shards) {
            entries.extend([entry(key, value.unwrap_or_default())?]);
        }
        if map.mode != Mode::Table {
            map.ledger.absorb(map.rules(), &map.config, groups, entries);
        }
        Ok(map)
    }

    pub(crate) fn load(rows: &dyn Rows, record: stored::Map) -> io::Result<Self> {
        let mut map = Self::new(record).map_err(io::Error::other)?;
        map.config = history::rebuild(rows, &map, map.info.version)?;
        if map.mode == Mode::Table {
            return Ok(map);
        }
        let mut groups = Vec::new();
        let mut entries = Vec::new();
        let prefix = keys::row(map.number, RowKind::Groups, &[]);
        for row in rows.scan_prefix(&prefix) {
            let (key, value) = row?;
            groups.push((group_name(&key[prefix.len()..])?, Some(decode(value)?)));
        }
        for row in rows.scan_prefix(&keys::row(map.number, RowKind::Shards, &[])) {
            let (key, value) = row?;
            entries.push(entry(&key, value)?);
        }
        let every_shard = (0..map.config.shard_count()).map(|shard| (shard, None));
        map.ledger.absorb(map.rules(), &map.config, groups, entries.into_iter().chain(every_shard));
        Ok(map)
    }
}

fn group_name(key: &[u8]) -> io::Result<Name> {
    Name::new(&String::from_utf8_lossy(key)).map_err(io::Error::other)
}

fn entry(key: &[u8], value: Bytes) -> io::Result<(Shard, Option<Entry>)> {
    let shard = key.last_chunk().map_or(0, |bytes| u32::from_be_bytes(*bytes));
    Ok((shard, Some(Entry::from_stored(decode(value)?).map_err(io::Error::other)?)))
}
