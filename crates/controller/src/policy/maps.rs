//! Creates, configures, compacts, restores and deletes maps.

use std::{ops::RangeInclusive, sync::Arc};

use shardwright_placement::{Change, Name, Plan, excerpt, limits::MAX_SHARDS, some_of};
use shardwright_proto::{Code, DEFAULT_MAP, Error, map_name, model::Mode, stored, unpack_config, v1};
use shardwright_replica::{ClockReset, Level, prefix_end};

use super::edit::{Edit, Executor};
use crate::{
    failure::Result,
    state::{
        Map, garbage, history,
        keys::{self, RowKind},
    },
};

const MAX_MAPS: usize = 4096;
const DAY_MS: u64 = 86_400_000;

impl Executor<'_> {
    /// Runs before a new controller's first command, to create the default map, and before the first command after a
    /// restore, to reset every map.
    pub fn make_ready(&mut self) -> Result<()> {
        if self.state.meta.generation == 0 {
            self.create_map(v1::CreateMapRequest {
                map: DEFAULT_MAP.to_owned(),
                shards: 10,
                ..Default::default()
            })?;
        }
        if std::mem::take(&mut self.state.meta.restored) {
            // Skip every number that the old controller may have issued after the backup. It issued fewer than one a
            // microsecond, so the time in microseconds is above them all.
            self.state.meta.counter = self.state.meta.counter.max(self.stamp.unix_millis * 1000);
            for map in self.state.maps.values().cloned().collect::<Vec<_>>() {
                self.restore(map);
            }
            self.state.meta.skips_versions = false;
        }
        Ok(())
    }

    /// Starts a new generation of a restored map, and forgets its holders. A leased map also waits out the old leases.
    fn restore(&mut self, map: Arc<Map>) {
        let mut edit = self.edit_from(map);
        let map = &mut edit.map;
        map.info.generation = self.new_generation();
        if self.state.meta.skips_versions {
            // No map averages a version a millisecond, so the time is above any that the old controller made.
            map.skips.insert(map.info.version, self.stamp.unix_millis.max(map.info.version + 1));
        }
        if map.mode == Mode::Leased {
            let longest =
                map.ledger.groups().map(|(_, group_state)| group_state.record.lease_ms).max().unwrap_or(0);
            map.no_grants_until = self.stamp.unix_millis + longest.max(map.info.lease_ms);
        }
        if map.mode != Mode::Table {
            map.ledger.forget_holders(&map.config, &mut edit.clock);
        }
        self.save(edit);
    }

    /// Corrects every stored time, because the log's time has been set back.
    pub fn reset_clock(&mut self, reset: ClockReset) {
        for map in self.state.maps.values().cloned().collect::<Vec<_>>() {
            let mut edit = self.edit_from(map);
            edit.map.no_grants_until = reset.shift(edit.map.no_grants_until);
            edit.map.ledger.shift_times(|time| reset.shift(time));
            self.save(edit);
        }
    }

    fn new_generation(&mut self) -> u64 {
        let meta = &mut self.state.meta;
        meta.generation = self.stamp.unix_millis.max(meta.generation + 1);
        meta.generation
    }

    pub fn create_map(&mut self, request: v1::CreateMapRequest) -> Result<v1::Map> {
        let name = Name::new(map_name(&request.map))?;
        if let Some(map) = self.state.maps.get(&name) {
            let problem = format!("already exists, with {} shards in {} mode", map.info.shards, map.mode);
            return Err(map.error(Code::Conflict, problem).with_help("choose another name").into());
        }
        if self.state.maps.len() >= MAX_MAPS {
            return Err(
                Error::new(Code::TooLarge, format!("there are {MAX_MAPS} maps, which is the limit")).into()
            );
        }
        let named = request.named || request.from.as_ref().is_some_and(|from| from.names.is_some());
        let shards = if named { 0 } else { request.shards };
        within("shards", Some(shards).filter(|_| !named), 1..=MAX_SHARDS, &mut 0)?;
        let mut info = v1::Map {
            name: name.to_string(),
            shards,
            named,
            mode: request.mode,
            id: self.random_id(),
            lease_ms: 10_000,
            grace_ms: 60_000,
            release_timeout_ms: 60_000,
            max_handoffs: 16,
            ..v1::Map::default()
        };
        let settings = request.settings.unwrap_or_default();
        configure(&mut info, settings)?;
        let mut edit =
            self.edit_from(Arc::new(Map::new(stored::Map { info: Some(info), ..Default::default() })?));
        edit.map.number = edit.clock.next();

        if let Some(mut from) = request.from {
            if edit.is_decided {
                check_listed(&from)?;
            }
            from.groups.values_mut().for_each(|group| group.away = false);
            let count = from.shards.as_ref().map_or(0, |assignment| assignment.shards.len());
            within("shards", Some(count).filter(|_| named), 0..=MAX_SHARDS as usize, &mut 0)?;
            if named && from.names.is_none() {
                return Err(Error::invalid("the assignment of a named map needs \"names\"").into());
            }
            if !named && count != shards as usize {
                return Err(Error::invalid(format!(
                    "the assignment has {count} shards, and the map {shards}"
                ))
                .into());
            }
            // Plan a Join of the groups and discard it, because only a Join checks groups against the limits.
            let adopted = unpack_config(from)?;
            adopted.check_obeys_rules().map_err(|refusal| edit.map.error(Code::Invalid, refusal))?;
            let joins = adopted.groups().map(|(name, group)| Change::Join(name.clone(), group.clone()));
            edit.plan(&joins.collect::<Vec<_>>())?;
            edit.map.check_may_have_standbys(adopted.standby_count())?;
            let delta = edit.map.config.delta_to(&adopted);
            edit.commit(Plan { config: adopted, delta, ignored: Vec::new() }, "adopted");
            if edit.map.mode == Mode::Durable {
                edit.map.ledger.adopt(count as u32, &mut edit.clock);
            }
        }
        edit.finish_settings(settings)?;
        edit.map.info.generation = self.new_generation();
        Ok(self.save(edit).info.clone())
    }

    pub fn update_map(&mut self, request: v1::UpdateMapRequest) -> Result<v1::Map> {
        let mut edit = self.edit(&request.map)?;
        let settings = request.settings.unwrap_or_default();
        let v1::MapSettings { standbys, balance, min_load, load_window_ms, paused, .. } = settings;
        // A table map has only the settings that are about placement, and may be paused while it is balanced by load.
        let paused = paused.filter(|_| edit.map.balances_load());
        let of_placement =
            v1::MapSettings { standbys, balance, min_load, load_window_ms, paused, ..Default::default() };
        if settings != of_placement || settings == v1::MapSettings::default() {
            edit.map.check_has_handoffs()?;
        }
        configure(&mut edit.map.info, settings)?;
        edit.finish_settings(settings)?;
        Ok(self.save(edit).info.clone())
    }

    pub fn delete_map(&mut self, request: v1::DeleteMapRequest) -> Result<v1::Map> {
        let map = self.state.map(&request.map)?.clone();
        let held = map.ledger.entries().any(|(_, entry)| entry.holder.is_some() || entry.unclaimed);
        let groups = || some_of(map.ledger.groups().map(|(group, _)| group));
        let refusal = match map.mode {
            Mode::Durable if held => {
                Some(("hold its data", "if the data is to go, `shardwright abandon` each group"))
            }
            // A new map of this name would grant their shards while their leases still run.
            Mode::Leased if held => {
                Some(("serve its shards", "stop the workers, or `shardwright leave` them"))
            }
            // The same holds for the leases from before a restore, of which the map has no record.
            Mode::Leased
                if self.txn.level() >= Level::TWO && self.stamp.unix_millis < map.no_grants_until =>
            {
                Some(("may still serve its shards", "wait for one lease after the restore"))
            }
            _ => None,
        };
        if let Some((role, help)) = refusal {
            let problem = format!("cannot be deleted while groups {role} ({})", groups());
            return Err(map.error(Code::Conflict, problem).with_help(help).into());
        }
        self.state.maps.remove(&map.name);
        self.txn.delete(keys::map(&map.name));
        let rows = keys::map_rows(map.number);
        garbage::discard(self.txn, &mut self.state.meta, rows.clone(), prefix_end(&rows));
        Ok(map.info.clone())
    }

    pub fn compact(&mut self, request: v1::CompactRequest) -> Result<v1::Map> {
        let mut edit = self.edit(&request.map)?;
        let map = &mut edit.map;
        let (before, _) = map.versions_around(request.before);
        if before > map.info.oldest_version {
            let config = history::config(self.txn, map, before)?;
            history::checkpoint(self.txn, map, &config, before);
            let meta = &mut self.state.meta;
            let number = map.number;
            let oldest = std::mem::replace(&mut map.info.oldest_version, before);
            let checkpoints_end = prefix_end(&keys::row(number, RowKind::Checkpoints, &[]));
            garbage::discard(self.txn, meta, keys::checkpoint(number, before - 1), checkpoints_end);
            garbage::discard(self.txn, meta, keys::event(number, oldest), keys::event(number, before));
        }
        Ok(self.save(edit).info.clone())
    }
}

impl Edit {
    /// Applies the settings that need more than the map's record.
    fn finish_settings(&mut self, settings: v1::MapSettings) -> std::result::Result<(), Error> {
        if self.map.balances_load() {
            (self.map.info.min_load, self.map.info.load_window_ms) =
                (Some(self.map.min_load()), Some(self.map.load_window_ms()));
        }
        if let Some(count) = settings.standbys {
            self.map.check_may_have_standbys(count)?;
            self.commit(self.plan(&[Change::Standbys(count)])?, "the number of standbys was set");
        }
        Ok(())
    }
}

/// An assignment may leave its groups out. If it lists any, then one that is not among them is probably misspelt.
fn check_listed(config: &v1::Config) -> std::result::Result<(), Error> {
    let primaries = config.shards.iter().flat_map(|it| &it.groups);
    let mut named = primaries.chain(config.standbys.iter().flat_map(|it| &it.groups));
    let unlisted = named.find(|name| !config.groups.is_empty() && !config.groups.contains_key(*name));
    unlisted.map_or(Ok(()), |name| {
        let problem =
            format!("the assignment gives a shard to {}, which is not in its groups", excerpt(name));
        Err(Error::invalid(problem).with_help("correct its name, or add it to \"groups\""))
    })
}

fn configure(info: &mut v1::Map, settings: v1::MapSettings) -> std::result::Result<(), Error> {
    within("lease_ms", settings.lease_ms, 100..=DAY_MS, &mut info.lease_ms)?;
    within("grace_ms", settings.grace_ms, 0..=DAY_MS, &mut info.grace_ms)?;
    within("release_timeout_ms", settings.release_timeout_ms, 100..=DAY_MS, &mut info.release_timeout_ms)?;
    within("min_groups", settings.min_groups, 0..=65_536, &mut info.min_groups)?;
    within("max_handoffs", settings.max_handoffs, 1..=65_536, &mut info.max_handoffs)?;
    info.keep_serving = settings.keep_serving.unwrap_or(info.keep_serving);
    if info.keep_serving && info.mode != i32::from(Mode::Leased) {
        return Err(Error::invalid(
            "keep_serving is for leased maps; a durable map's holders always keep serving",
        ));
    }
    if let Some(balance) = settings.balance {
        info.balance = v1::Balance::try_from(balance)
            .map_err(|_| Error::invalid("balance must be count or load"))?
            .into();
    }
    within("load_window_ms", settings.load_window_ms, 1200..=DAY_MS, &mut 0)?;
    info.load_window_ms = settings.load_window_ms.or(info.load_window_ms);
    info.min_load = settings.min_load.or(info.min_load);
    info.paused = settings.paused.unwrap_or(info.paused);
    Ok(())
}

/// Stores `value` in `field` if it is given, and refuses it if it is outside `range`.
fn within<T>(
    name: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
    field: &mut T,
) -> std::result::Result<(), Error>
where
    T: PartialOrd + std::fmt::Display,
{
    let Some(value) = value else { return Ok(()) };
    if !range.contains(&value) {
        return Err(Error::invalid(format!(
            "{name} must be from {} to {}, not {value}",
            range.start(),
            range.end()
        )));
    }
    *field = value;
    Ok(())
}
