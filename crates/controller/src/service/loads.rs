//! Load reports. They live only in the leader's memory, so a new leader starts with none.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use shardwright_placement::{Name, Shard, Window, load::ROUNDS};
use shardwright_proto::{
    access::{Caller, Need},
    v1,
};
use tokio::time::Instant;

use super::{
    admission::Cost,
    dispatch::{Handle, Service},
};
use crate::{
    failure::Result,
    machine::{Map, State},
};

const MAX_IGNORED_LISTED: usize = 1000;

/// By map number.
#[derive(Default)]
pub(super) struct Loads(Mutex<BTreeMap<u64, Reports>>);

struct Reports {
    window: Window,
    round_ends: Instant,
    /// In a named map, whose load each number has, so that a new shard does not get that of a removed one.
    names: BTreeMap<Shard, Name>,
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
        });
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
        self.0.lock().get(&map.number).map(|reports| reports.window.clone())
    }

    pub fn note_moves(&self, map: &Map, count: usize) {
        self.0.lock().entry(map.number).and_modify(|reports| reports.window.note_moves(count));
    }

    pub fn forget_all(&self) {
        self.0.lock().clear();
    }

    /// Ends the rounds that are due, and gives their maps.
    pub fn end_rounds<'a>(&self, state: &'a State) -> Vec<&'a Map> {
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
            let removed =
                reports.names.extract_if(.., |&shard, name| map.config.shard_name(shard) != Some(name));
            removed.for_each(|(shard, _)| reports.window.forget(shard));
            reports.window.end_round();
            reports.round_ends = now + round(map);
            Some(map)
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

impl Handle for v1::LoadsRequest {
    fn need(&self) -> Need<'_> {
        Need::Work(&self.map)
    }

    fn cost(&self) -> Cost {
        Cost::Shards(self.loads.len() as u32)
    }

    async fn answer(&self, service: &Service, _: &Caller) -> Result<v1::LoadsTaken> {
        let snapshot = service.state.read().await?;
        let map = snapshot.state.map(&self.map)?;
        let mut ignored = Vec::new();
        let mut known = Vec::new();
        for load in &self.loads {
            match shard_of(map, load) {
                Some(shard) => known.push((shard, load.load)),
                None if ignored.len() == MAX_IGNORED_LISTED => {}
                None => ignored.push(if load.name.is_empty() {
                    load.shard.to_string()
                } else {
                    load.name.clone()
                }),
            }
        }
        let accepted = known.len() as u32;
        service.loads.record(map, known);
        Ok(v1::LoadsTaken { accepted, ignored })
    }
}
