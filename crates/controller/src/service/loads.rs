//! Load reports. They live only in the leader's memory, so a new leader starts with none.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use shardwright_placement::{Name, Shard, Window, load::ROUNDS};
use shardwright_proto::{model::Mode, v1};
use tokio::time::Instant;

use crate::state::{Map, State};

/// By map number.
#[derive(Default)]
pub(super) struct Loads(Mutex<BTreeMap<u64, Reports>>);

struct Reports {
    window: Window,
    round_ends: Instant,
    /// In a named map, whose load each number has, so that a new shard does not get that of a removed one.
    names: BTreeMap<Shard, Name>,
    /// The newest version whose removed shards have been forgotten.
    version: u64,
    /// How many shards the window goes by, unless the map is named.
    shards: u32,
}

impl Reports {
    fn follow_growth(&mut self, map: &Map) {
        if !map.info.named && self.shards < map.info.shards {
            self.window.divide(map.info.shards / std::mem::replace(&mut self.shards, map.info.shards));
        }
    }

    fn forget_removed(&mut self, map: &Map) {
        if self.version < map.info.version {
            self.version = map.info.version;
            let removed =
                self.names.extract_if(.., |&shard, name| map.config.shard_name(shard) != Some(name));
            removed.for_each(|(shard, _)| self.window.forget(shard));
        }
    }
}

pub(super) fn round(map: &Map) -> Duration {
    Duration::from_millis(map.load_window_ms()) / ROUNDS as u32
}

impl Loads {
    pub fn record(&self, map: &Map, loads: impl IntoIterator<Item = (Shard, u32)>) {
        let mut loads = loads.into_iter().peekable();
        if loads.peek().is_none() {
            return;
        }
        let mut all = self.0.lock();
        let reports = all.entry(map.number).or_insert_with(|| Reports {
            window: Window::default(),
            round_ends: Instant::now() + round(map),
            names: BTreeMap::new(),
            version: 0,
            shards: map.info.shards,
        });
        reports.follow_growth(map);
        for (shard, load) in loads {
            if let Some(name) = map.config.shard_name(shard)
                && reports.names.insert(shard, name.clone()).is_some_and(|old| old != *name)
            {
                reports.window.forget(shard);
            }
            reports.window.report(shard, load);
        }
    }

    /// A copy of the map's window, which is cheap, to work on without keeping renewals waiting.
    pub fn window(&self, map: &Map) -> Option<Window> {
        let mut all = self.0.lock();
        // A caller that is behind a growth would get loads by the wrong numbers.
        let reports = all.get_mut(&map.number).filter(|it| map.info.named || it.shards <= map.info.shards)?;
        reports.follow_growth(map);
        reports.forget_removed(map);
        Some(reports.window.clone())
    }

    pub fn note_moves(&self, map: &Map, count: usize) {
        self.0.lock().entry(map.number).and_modify(|reports| reports.window.note_moves(count));
    }

    pub fn forget_all(&self) {
        self.0.lock().clear();
    }

    /// Ends the rounds that are due, and gives the numbers of their maps.
    pub fn end_rounds(&self, state: &State) -> Vec<u64> {
        let mut all = self.0.lock();
        let now = Instant::now();
        if all.values().all(|reports| reports.round_ends > now) {
            return Vec::new();
        }
        let maps: BTreeMap<_, &Map> = state.maps.values().map(|map| (map.number, &**map)).collect();
        all.retain(|number, _| maps.contains_key(number) || *number > state.meta.counter);
        let due = all.iter_mut().filter(|(_, reports)| reports.round_ends <= now);
        let end = |(number, reports): (&u64, &mut Reports)| {
            let map = *maps.get(number)?;
            reports.window.end_round();
            // Loads are not what they will be once a worker that has stopped is back, or has been given up.
            if map.mode == Mode::Leased && map.weighted().any(|(_, it)| it.is_down()) {
                reports.window.restart();
            }
            reports.round_ends = now + round(map);
            Some(*number)
        };
        due.filter_map(end).collect()
    }
}

/// The shard that a report is about, if the map has it.
pub(super) fn shard_of(map: &Map, load: &v1::ShardLoad) -> Option<Shard> {
    match &*load.name {
        "" => Some(load.shard),
        name if map.config.is_named() => map.config.shard_named(name),
        number => number.trim().parse().ok(),
    }
    .filter(|&shard| map.config.has_shard(shard))
}
