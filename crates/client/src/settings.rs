//! What a map is created with, and what can be changed later.

use std::time::Duration;

use shardwright_proto::{
    model::{Balance, Config, Mode},
    v1,
};

/// A map to create.
#[derive(Debug, Clone)]
#[must_use]
pub struct NewMap(pub(crate) v1::CreateMapRequest);

impl NewMap {
    /// A map of numbered shards. It can grow to a multiple of that number, and never shrinks.
    pub fn new(name: impl Into<String>, shards: u32, mode: Mode) -> Self {
        Self(v1::CreateMapRequest { map: name.into(), shards, mode: mode.into(), ..Default::default() })
    }

    /// A map whose shards have names, and come and go. It starts with none.
    pub fn named(name: impl Into<String>, mode: Mode) -> Self {
        Self(v1::CreateMapRequest { named: true, ..Self::new(name, 0, mode).0 })
    }

    /// Overrides default settings.
    pub fn settings(mut self, settings: MapSettings) -> Self {
        self.0.settings = Some(settings.0);
        self
    }

    /// Takes an existing assignment as version 1. In a durable map, its groups are the holders from the start.
    pub fn adopt(mut self, config: &Config) -> Self {
        self.0.from = Some(config.into());
        self
    }
}

/// A map's settings. Those that are not given stay as they are.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct MapSettings(pub(crate) v1::MapSettings);

fn millis(duration: Duration) -> Option<u64> {
    Some(duration.as_millis().try_into().unwrap_or(u64::MAX))
}

impl MapSettings {
    /// Changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long a worker may be silent. It applies to workers that attach from now on. The default is 10 seconds.
    pub fn lease(self, lease: Duration) -> Self {
        Self(v1::MapSettings { lease_ms: millis(lease), ..self.0 })
    }

    /// How long a restarting worker keeps its assignment. The default is 60 seconds.
    pub fn grace(self, grace: Duration) -> Self {
        Self(v1::MapSettings { grace_ms: millis(grace), ..self.0 })
    }

    /// How long a worker may take to release a shard before the hand-off is aborted. The default is 60 seconds.
    pub fn release_timeout(self, timeout: Duration) -> Self {
        Self(v1::MapSettings { release_timeout_ms: millis(timeout), ..self.0 })
    }

    /// Shards with no holder are granted only while this many groups are there. The default is 0.
    pub fn min_groups(self, count: u32) -> Self {
        Self(v1::MapSettings { min_groups: Some(count), ..self.0 })
    }

    /// The limit on hand-offs in flight for each group. The default is 16.
    pub fn max_handoffs(self, count: u32) -> Self {
        Self(v1::MapSettings { max_handoffs: Some(count), ..self.0 })
    }

    /// In a leased map, lets holders go on serving while no controller answers. A worker that is cut off then serves
    /// shards that another has been given, so use it only where that does no harm.
    pub fn keep_serving(self, keep_serving: bool) -> Self {
        Self(v1::MapSettings { keep_serving: Some(keep_serving), ..self.0 })
    }

    /// How many warm copies each shard has on other groups, from 0 to 4.
    pub fn standbys(self, count: u32) -> Self {
        Self(v1::MapSettings { standbys: Some(count), ..self.0 })
    }

    /// Whether the groups get even numbers of shards, which is the default, or even loads.
    pub fn balance(self, balance: Balance) -> Self {
        Self(v1::MapSettings { balance: Some(balance.into()), ..self.0 })
    }

    /// Nothing moves by load unless the busiest group has more than this. The default is 500.
    pub fn min_load(self, load: u64) -> Self {
        Self(v1::MapSettings { min_load: Some(load), ..self.0 })
    }

    /// How long a group must be out of balance before anything moves by load. The default is 2 minutes.
    pub fn load_window(self, window: Duration) -> Self {
        Self(v1::MapSettings { load_window_ms: millis(window), ..self.0 })
    }

    /// While a map is paused, no new hand-off starts. Failover goes on.
    pub fn paused(self, paused: bool) -> Self {
        Self(v1::MapSettings { paused: Some(paused), ..self.0 })
    }
}
