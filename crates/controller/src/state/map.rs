//! The part of the state that is kept in memory.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use imbl::OrdMap;
use shardwright_placement::{Breach, Config, Growth, Name, Refusal, Shard, excerpt, some_of};
use shardwright_proto::{
    Code, DEFAULT_MAP, Error, FromWire, map_name,
    model::{Balance, Mode},
    stored, v1,
};

use crate::ledger::{GroupState, Ledger, Rules};

const DEFAULT_MIN_LOAD: u64 = 500;
const DEFAULT_LOAD_WINDOW_MS: u64 = 120_000;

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
    pub(crate) replay_bytes: u64,
    /// After a restore, a leased map grants no shard before this time. Zero for no limit.
    pub(crate) no_grants_until: u64,
    /// For each version that a restore went back to: the number of the one that follows it.
    pub(crate) skips: BTreeMap<u64, u64>,
    pub config: Config,
    /// Empty in a table map.
    pub ledger: Ledger,
    /// Those of `config`, found when they are first wanted.
    pub(crate) breaches: Arc<OnceLock<Vec<Breach>>>,
}

impl State {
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
    pub(crate) fn new(record: stored::Map) -> Result<Self, Error> {
        let info = record.info.unwrap_or_default();
        Ok(Self {
            name: Name::new(&info.name)?,
            mode: Mode::from_wire(info.mode)?,
            number: record.number,
            replay_bytes: record.replay_bytes,
            no_grants_until: record.no_grants_until,
            skips: record.skips,
            config: first_config(&info),
            ledger: Ledger::default(),
            breaches: Arc::default(),
            info,
        })
    }

    pub(crate) fn record(&self) -> stored::Map {
        let Self { number, replay_bytes, no_grants_until, .. } = *self;
        stored::Map {
            info: Some(self.info.clone()),
            number,
            replay_bytes,
            no_grants_until,
            skips: self.skips.clone(),
        }
    }

    /// The last version that is not above `number`, and the first that is not below it. They differ for a number that
    /// a restore has skipped.
    pub(crate) fn versions_around(&self, number: u64) -> (u64, u64) {
        let skip = self.skips.range(..number).next_back().filter(|&(_, &next)| number < next);
        skip.map_or((number, number), |(&last, &next)| (last, next))
    }

    pub(crate) fn rules(&self) -> Rules {
        let v1::Map { paused, min_groups, max_handoffs, release_timeout_ms, .. } = self.info;
        let durable = self.mode == Mode::Durable;
        let no_grants_until = self.no_grants_until;
        Rules { durable, paused, min_groups, max_handoffs, release_timeout_ms, no_grants_until }
    }

    pub fn breaches(&self) -> &[Breach] {
        self.breaches.get_or_init(|| self.config.breaches())
    }

    /// A sentence.
    pub fn describe(&self, Breach { name, rule, shards }: &Breach) -> String {
        let noun = if shards.len() == 1 { "shard" } else { "shards" };
        let listed = some_of(shards.iter().map(|&shard| self.label(shard)));
        match rule.prefer {
            true => format!("Rule {name}, which {rule}, has given way for {noun} {listed}."),
            false => format!("No group may serve {noun} {listed}, because rule {name} {rule}."),
        }
    }

    /// How many shards a map that is not named had at `version`.
    pub fn shards_at(&self, version: u64) -> u32 {
        let mut later = self.info.grown_from.iter().filter(|&(&grown, _)| grown > version);
        later.next().map_or(self.info.shards, |(_, &shards)| shards)
    }

    pub fn growth_since(&self, earlier: &Self) -> Option<Growth> {
        let (from, to) = (earlier.info.shards, self.info.shards);
        (from != to && !self.info.named).then_some(Growth { from, to })
    }

    pub fn last_growth(&self) -> Option<Growth> {
        self.info.grown_from.values().next_back().map(|&from| Growth { from, to: self.info.shards })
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
        match self.config.shard_count() {
            shards if shard < shards => Ok(()),
            _ if self.info.named => Err(self.error(Code::NotFound, Refusal::UnusedNumber(shard))),
            shards => Err(self.error(Code::Invalid, Refusal::UnknownShard { shard, shards })),
        }
    }

    /// The number of the shard that a request names, by `name` or else by `number`.
    pub fn find_shard(&self, number: Shard, name: &str) -> Result<Shard, Error> {
        match name {
            "" => Ok(number),
            _ if self.info.named => self.config.shard_named(name).ok_or_else(|| self.no_such_shard(name)),
            _ => Err(self
                .error(Code::Invalid, format!("has numbered shards, so none is called {}", excerpt(name)))),
        }
    }

    pub fn no_such_shard(&self, name: &str) -> Error {
        self.error(Code::NotFound, format!("has no shard {}", excerpt(name)))
            .with_help(format!("`shardwright shard list{}` lists its shards", self.flag()))
    }

    /// The shard's name, even if it was removed and is not yet dropped.
    pub fn shard_name(&self, shard: Shard) -> Option<&Name> {
        self.config.shard_name(shard).or_else(|| self.ledger.entry(shard)?.removed.as_ref())
    }

    /// What to call a shard in a message.
    pub fn label(&self, shard: Shard) -> String {
        self.shard_name(shard).map_or_else(|| shard.to_string(), Name::to_string)
    }

    /// The groups that the config gives weight.
    pub fn weighted(&self) -> impl Iterator<Item = (&Name, &GroupState)> {
        self.ledger.groups().filter(|(_, it)| it.weight > Some(0))
    }

    pub fn balances_load(&self) -> bool {
        self.info.balance == i32::from(Balance::Load)
    }

    pub fn min_load(&self) -> u64 {
        self.info.min_load.unwrap_or(DEFAULT_MIN_LOAD)
    }

    pub fn load_window_ms(&self) -> u64 {
        self.info.load_window_ms.unwrap_or(DEFAULT_LOAD_WINDOW_MS)
    }

    pub fn check_generation(&self, expected: Option<u64>) -> Result<(), Error> {
        let actual = self.info.generation;
        expected.filter(|&expected| expected != actual).map_or(Ok(()), |expected| {
            let problem = format!("was restored or recreated: its generation is {actual}, not {expected}");
            Err(self.error(Code::VersionConflict, problem).with_help("query it again, and go on from there"))
        })
    }

    pub fn check_may_have_standbys(&self, count: u32) -> Result<(), Error> {
        if self.mode != Mode::Durable || count == 0 {
            return Ok(());
        }
        Err(self
            .error(
                Code::Invalid,
                "is durable, so it cannot have standbys: a shard's only copy is with its holder",
            )
            .with_help("replicate within each group, or use a leased map"))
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

/// Version 0 of a map.
pub(crate) fn first_config(info: &v1::Map) -> Config {
    let shards = info.grown_from.values().next().unwrap_or(&info.shards);
    if info.named { Config::named() } else { Config::empty(*shards) }
}
