//! Rebuilds what is kept in memory from the rows.

use std::{io, sync::Arc};

use imbl::OrdMap;
use shardwright_placement::Name;
use shardwright_proto::{model::Mode, stored};
use shardwright_replica::{Rows, decode};

use super::{
    history,
    keys::{self, RowKind},
    state::{Map, State},
};
use crate::ledger::{Entry, Ledger};

impl State {
    pub(super) fn load(rows: &dyn Rows) -> io::Result<Self> {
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
    fn load(rows: &dyn Rows, record: stored::Map) -> io::Result<Self> {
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
            let name = Name::new(&String::from_utf8_lossy(&key[prefix.len()..])).map_err(io::Error::other)?;
            groups.push((name, decode(value)?));
        }
        for row in rows.scan_prefix(&keys::row(map.number, RowKind::Shards, &[])) {
            let (key, value) = row?;
            let shard = key.last_chunk().map_or(0, |bytes| u32::from_be_bytes(*bytes));
            entries.push((shard, Entry::from_stored(decode(value)?).map_err(io::Error::other)?));
        }
        map.ledger = Ledger::load(map.rules(), &map.config, groups, entries);
        Ok(map)
    }
}
