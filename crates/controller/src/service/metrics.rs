//! The controller's Prometheus metrics.

use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};
use shardwright_placement::load::Balance;
use shardwright_proto::{
    Error,
    model::{Mode, Step},
};

use super::replicated::ReplicatedState;
use crate::{state::Map, view::MapView};

type Reading = fn(&Map, &MapView) -> usize;

#[rustfmt::skip]
const HEALTH_GAUGES: [(&str, &str, Reading); 13] = [
    ("map_healthy", "1 while the map's status says that it is healthy", |_, it| it.healthy.into()),
    ("unsettled_shards", "Shards that are not yet with their target, or owe a drop", |_, it| it.unsettled as usize),
    ("unserved_shards", "Shards that nobody serves, and that have a target or lack one because of a rule", |_, it| it.unserved as usize),
    ("failing_shards", "Shards that are failing or parked", |_, it| it.failing.len()),
    ("parked_shards", "Shards that have failed on so many groups that none is given them", |_, it| it.failing.values().filter(|it| it.parked).count()),
    ("stuck_handoffs", "Hand-offs whose step is overdue", |_, it| it.stuck as usize),
    ("short_shards", "Shards that have fewer ready copies than they should", |_, it| it.coverage.short.len()),
    ("one_zone_shards", "Shards with standbys that have all their ready copies in one zone", |_, it| it.coverage.one_zone.len()),
    ("unmet_rules", "Rules that have given way, or that leave a shard with no group", |map, _| map.breaches().len()),
    ("permits", "Groups that may restart now", |map, _| map.ledger.permit_holders().count()),
    ("groups_down", "Groups that have shards and cannot serve", |_, it| it.lost_groups as usize),
    ("groups_unheard", "Groups that have not renewed since the last election", |_, it| it.unheard_groups as usize),
    ("damped_groups", "Groups that wait for their share, because their processes keep dying or every shard failed on them",
        |map, _| map.ledger.groups().filter(|(_, it)| it.is_damped()).count()),
];

/// What a node counts as it runs. Every other metric is read from the state when it is asked for.
#[derive(Default)]
pub(crate) struct Metrics {
    requests: Family<[(&'static str, &'static str); 2], Counter>,
    pub lease_expiries: Counter,
    pub evictions: Counter,
    pub load_moves: Counter,
}

impl Metrics {
    pub fn count_request(&self, path: &'static str, error: Option<&Error>) {
        let method = path.rsplit('/').next().unwrap_or(path);
        let code = error.map_or("ok", |error| error.code.as_str());
        self.requests.get_or_create(&[("method", method), ("code", code)]).inc();
    }

    /// Only the leader reports the metrics of maps, so a sum over nodes is right.
    pub(super) fn render(&self, state: &ReplicatedState) -> String {
        let mut registry = Registry::with_prefix("shardwright");
        state.replica.register_metrics(&mut registry);
        registry.register("requests", "Requests by method and result", self.requests.clone());
        for (name, help, counter) in [
            ("lease_expiries", "Groups whose lease this node ended", &self.lease_expiries),
            ("evictions", "Shards taken from groups that they kept failing on", &self.evictions),
            ("load_moves", "Shards that this node moved to even out load", &self.load_moves),
        ] {
            registry.register(name, help, counter.clone());
        }
        let mut gauges = |name, help| {
            let family = Family::<Vec<(&'static str, String)>, Gauge>::default();
            registry.register(name, help, family.clone());
            family
        };
        let version = gauges("map_version", "The newest version");
        let of_health = HEALTH_GAUGES.map(|(name, help, value)| (gauges(name, help), value));
        let shards = gauges("map_shards", "How many shards the map has");
        let peak = gauges("peak_load_percent", "The busiest group's load, as a percentage of its share");
        let hot = gauges("hot_shards", "Shards that have more load than a group's share");
        let handoffs = gauges("handoffs", "Orders that have not been acknowledged, by step");
        let oldest = gauges("handoff_oldest_seconds", "The age of the oldest such order, by step");

        let snapshot = state.local();
        let now = state.replica.now();
        let leads = state.replica.status().is_leader();
        for map in snapshot.state.maps.values().filter(|_| leads) {
            // Names hold nothing that a label would have to escape.
            let label = vec![("map", map.name.to_string())];
            version.get_or_create(&label).set(map.info.version as i64);
            shards.get_or_create(&label).set(map.info.shards.into());
            let heard = state.heard(Some(map));
            if let Some(typical) = heard.loads.as_ref().map(|window| window.typical()) {
                let balance = Balance::new(&map.config, &typical, |_| false);
                let percent =
                    balance.groups().iter().filter_map(|it| (it.load * 100).checked_div(it.share)).max();
                peak.get_or_create(&label).set(percent.unwrap_or(0) as i64);
                hot.get_or_create(&label).set(balance.hot_count() as i64);
            }
            if map.mode == Mode::Table && map.info.standbys == 0 && !map.config.has_rules() {
                continue;
            }
            let entries = || map.ledger.unsettled().filter_map(|shard| map.ledger.entry(shard));
            let health = MapView::of(map, &heard);
            for (gauge, value) in &of_health {
                gauge.get_or_create(&label).set(value(map, &health) as i64);
            }
            for step in [Step::Prepare, Step::Release, Step::Acquire, Step::Drop, Step::Follow] {
                let orders = || entries().flat_map(|entry| entry.all_orders());
                let times = || orders().filter(|it| it.step == step).map(|it| it.since);
                let labels = [label.clone(), vec![("step", step.to_string())]].concat();
                handoffs.get_or_create(&labels).set(times().count() as i64);
                oldest
                    .get_or_create(&labels)
                    .set(times().min().map_or(0, |since| now.saturating_sub(since) / 1000) as i64);
            }
        }
        shardwright_replica::api::render_metrics(&registry)
    }
}
