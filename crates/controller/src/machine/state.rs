//! The part of the state that is kept in memory.

use std::{io, sync::Arc};

use imbl::OrdMap;
use shardwright_placement::{Config, Name, Refusal, some_of};
use shardwright_proto::{Code, DEFAULT_MAP, Error, FromWire, map_name, model::Mode, stored, v1};
use shardwright_replica::{Rows, decode};

use super::{
    history,
    keys::{self, RowKind},
};
use crate::ledger::{Entry, GroupState, Ledger, Rules};

#[derive(Clone, Default)]
pub(crate) struct State {
    pub meta: stored::Meta,
    pub maps: OrdMap<Name, Arc<Map>>,
}

#[derive(Clone)]
pub(crate) struct Map {
    pub name: Name,
    pub mode: Mode,
    pub info: v1::Map,
    /// Identifies the map in the keys of its rows. A map that is deleted and created again gets a new number.
    pub number: u64,
    /// The size of the history events since the last checkpoint.
    pub(super) replay_bytes: u64,
    /// After a restore, a leased map grants no shard before this time. Zero for no limit.
    pub(super) no_grants_until: u64,
    pub config: Config,
    /// Empty in a table map.
    pub ledger: Ledger,
}

impl State {
    /// Rebuilds the state from its rows.
    pub(super) fn load(rows: &dyn Rows) -> io::Result<Self> {
        let mut state =
            Self { meta: decode(rows.get(keys::META)?.unwrap_or_default())?, maps: OrdMap::new() };
        for row in rows.scan_prefix(keys::MAPS) {
            let map = Map::load(rows, decode(row?.1)?)?;
            state.maps.insert(map.name.clone(), Arc::new(map));
        }
        Ok(state)
    }

    /// False in a new or newly restored controller, until its first command.
    pub fn is_ready(&self) -> bool {
        self.meta.generation != 0 && !self.meta.restored
    }

    pub fn map(&self, name: &str) -> Result<&Arc<Map>, Error> {
        let name = map_name(name);
        if let Some(map) = self.maps.get(name) {
            return Ok(map);
        }
        let name = Name::new(name)?;
        let message = format!("there is no map {name} (the controller has {})", some_of(self.maps.keys()));
        Err(Error::new(Code::NotFound, message).with_help(format!(
            "a store creates its map once a group has started; for another, `shardwright map create {name} --shards N --mode MODE`"
        )))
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

    pub(super) fn new(record: stored::Map) -> Result<Self, Error> {
        let info = record.info.unwrap_or_default();
        Ok(Self {
            name: Name::new(&info.name)?,
            mode: Mode::from_wire(info.mode)?,
            number: record.number,
            replay_bytes: record.replay_bytes,
            no_grants_until: record.no_grants_until,
            config: Config::empty(info.shards),
            ledger: Ledger::default(),
            info,
        })
    }

    pub(super) fn record(&self) -> stored::Map {
        let Self { number, replay_bytes, no_grants_until, .. } = *self;
        stored::Map { info: Some(self.info.clone()), number, replay_bytes, no_grants_until }
    }

    pub(super) fn rules(&self) -> Rules {
        let v1::Map { paused, min_groups, max_handoffs, release_timeout_ms, .. } = self.info;
        let durable = self.mode == Mode::Durable;
        let no_grants_until = self.no_grants_until;
        Rules { durable, paused, min_groups, max_handoffs, release_timeout_ms, no_grants_until }
    }

    /// An error about this map. `problem` continues "map NAME …".
    pub fn error(&self, code: Code, problem: impl std::fmt::Display) -> Error {
        Error::new(code, format!("map {} {problem}", self.name))
    }

    /// The `--map` flag that a suggested command needs.
    pub fn flag(&self) -> String {
        if *self.name == *DEFAULT_MAP { String::new() } else { format!(" --map {}", self.name) }
    }

    pub fn no_such_group(&self, group: &str) -> Error {
        let known = some_of(self.config.groups().map(|(name, _)| name));
        self.error(Code::NotFound, format!("has no group {group} (it has {known})"))
    }

    pub fn check_shard(&self, shard: u32) -> Result<(), Error> {
        let shards = self.info.shards;
        if shard < shards {
            Ok(())
        } else {
            Err(self.error(Code::Invalid, Refusal::UnknownShard { shard, shards }))
        }
    }

    pub fn check_generation(&self, expected: Option<u64>) -> Result<(), Error> {
        let actual = self.info.generation;
        expected.filter(|&expected| expected != actual).map_or(Ok(()), |expected| {
            let problem = format!("was restored or recreated: its generation is {actual}, not {expected}");
            Err(self.error(Code::VersionConflict, problem).with_help("query it again, and go on from there"))
        })
    }

    pub fn check_has_handoffs(&self) -> Result<(), Error> {
        if self.mode != Mode::Table {
            return Ok(());
        }
        Err(self
            .error(Code::Conflict, "is a table map, which has no workers and no hand-offs")
            .with_help("make another with `shardwright map create NAME --shards N --mode leased`"))
    }

    /// The group's state, if `incarnation` is the id of its attached process. Otherwise the error is `lease_lost`.
    pub fn attached(&self, group: &str, incarnation: u64) -> Result<&GroupState, Error> {
        self.check_has_handoffs()?;
        let group = Name::new(group)?;
        let group_state =
            self.ledger.group(&group).filter(|it| incarnation != 0 && it.record.incarnation == incarnation);
        group_state.ok_or_else(|| self.lease_lost(&group))
    }

    pub fn lease_lost(&self, group: &str) -> Error {
        self.error(Code::LeaseLost, format!("no longer has this process attached as group {group}"))
            .with_help("stop serving every shard, then attach again")
    }
}
