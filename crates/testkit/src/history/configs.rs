//! Changes to one map and queries of it. Each change has a unique reason, so the map's own history shows in the end
//! what became of it.

use std::{
    cell::RefCell,
    collections::{BTreeMap, btree_map::Entry},
};

use porcupine_rs::Model;
use rand::{RngExt, rngs::SmallRng};
use shardwright_client::{Batch, Config, Error, Group, Map, Outcome};

use super::linearizable::{Clock, NEVER, Timed, is_linearizable};
use crate::guarantee;

#[derive(Debug, Clone, Copy)]
enum Call {
    Made(u64),
    Saw(u64),
}

pub struct ConfigHistory {
    first: Config,
    clock: Clock,
    changes: RefCell<BTreeMap<String, Timed<Result<Outcome, Error>>>>,
    queries: RefCell<Vec<Timed<Config>>>,
}

impl ConfigHistory {
    pub async fn new(map: &Map) -> Self {
        let first = map.query().await.unwrap();
        Self { first, clock: Clock::default(), changes: RefCell::default(), queries: RefCell::default() }
    }

    /// A random Join, Leave or Move. Some are refused, such as the last group's leaving.
    pub fn any_change(&self, groups: &[&str], rng: &mut SmallRng) -> Batch {
        let group = groups[rng.random_range(0..groups.len())];
        match rng.random_range(0..5) {
            0 | 1 => Batch::new().join(group, Group::default()),
            2 => Batch::new().leave(group),
            _ => Batch::new().move_shard(rng.random_range(0..self.first.shards.len() as u32), group),
        }
    }

    pub async fn change(&self, map: &Map, batch: Batch) {
        let began = self.clock.tick();
        let reason = format!("change {began} after {}", self.first.version);
        let call = map.apply(batch.reason(&reason)).await;
        let ended =
            if call.as_ref().is_err_and(Error::is_outcome_unknown) { NEVER } else { self.clock.tick() };
        self.changes.borrow_mut().insert(reason, Timed { call, began, ended });
    }

    pub async fn query(&self, map: &Map) {
        let began = self.clock.tick();
        if let Ok(call) = map.query().await {
            self.queries.borrow_mut().push(Timed { call, began, ended: self.clock.tick() });
        }
    }

    /// Call it once the changes have stopped. Gives the number of versions that were made.
    pub async fn check(&self, map: &Map) -> u64 {
        let newest = map.query().await.unwrap().version;
        let mut changes = self.changes.take();
        let mut events = map.watch(Some(self.first.version)).await.unwrap();
        let mut calls = Vec::new();
        let mut reasons = BTreeMap::new();
        for version in self.first.version + 1..=newest {
            let event = events.next().await.unwrap();
            let twin =
                reasons.insert(event.reason.clone(), version).filter(|_| event.reason.starts_with("change "));
            guarantee!("a change runs once", twin.is_none(), "{event:?} repeats version {twin:?}");
            // A version that is none of ours came from a group that attached, at any time.
            let (began, ended) =
                changes.remove(&event.reason).map_or((-1, NEVER), |Timed { call, began, ended }| {
                    let fits = call
                        .as_ref()
                        .map_or(ended == NEVER, |it| (it.version, &it.delta) == (version, &event.delta));
                    guarantee!("one content for each version", fits, "{call:?} was the reply to {event:?}");
                    (began, ended)
                });
            calls.push(Timed { call: Call::Made(version), began, ended });
        }
        for Timed { call, began, ended } in changes.into_values() {
            let Ok(outcome) = call else { continue };
            guarantee!("linearizable configs", !outcome.changed, "{outcome:?} is not in the history");
            calls.push(Timed { call: Call::Saw(outcome.version), began, ended });
        }
        let mut contents = BTreeMap::new();
        for Timed { call: seen, began, ended } in self.queries.take() {
            if let Entry::Vacant(unread) = contents.entry(seen.version) {
                unread.insert(map.query_version(seen.version).await.unwrap());
            }
            let now = &contents[&seen.version];
            guarantee!("one content for each version", seen == *now, "{seen:?} has become {now:?}");
            calls.push(Timed { call: Call::Saw(seen.version), began, ended });
        }
        calls.push(Timed { call: Call::Saw(newest), began: self.clock.tick(), ended: self.clock.tick() });
        let since_first = |timed: &Timed<Call>| {
            let call = match timed.call {
                Call::Made(version) => Call::Made(version.wrapping_sub(self.first.version)),
                Call::Saw(version) => Call::Saw(version.wrapping_sub(self.first.version)),
            };
            Timed { call, ..*timed }
        };
        guarantee!(
            "linearizable configs",
            is_linearizable::<Versions>(calls.iter().map(since_first)),
            "{calls:?}"
        );
        newest - self.first.version
    }
}

#[derive(Clone)]
struct Versions;

impl Model for Versions {
    type State = u64;
    type Op = Call;
    type Metadata = ();

    fn init() -> u64 {
        0
    }

    fn step(newest: &u64, call: &Call) -> (bool, u64) {
        match *call {
            Call::Made(version) => (version == newest + 1, version),
            Call::Saw(version) => (version == *newest, version),
        }
    }
}
