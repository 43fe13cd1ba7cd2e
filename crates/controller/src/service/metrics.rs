//! The controller's Prometheus metrics.

use prometheus_client::{
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};
use shardwright_proto::model::{Mode, Step};

use super::dispatch::Service;

impl Service {
    /// The metrics in the text format. Those of maps come from the leader alone, so sums over nodes are right.
    pub fn render_metrics(&self) -> String {
        let mut registry = Registry::with_prefix("shardwright");
        self.replica.register_metrics(&mut registry);
        registry.register("requests", "Requests by method and result", self.counters.requests.clone());
        registry.register(
            "lease_expiries",
            "Groups whose lease this node ended",
            self.counters.lease_expiries.clone(),
        );
        let mut gauges = |name, help| {
            let family = Family::<Vec<(&'static str, String)>, Gauge>::default();
            registry.register(name, help, family.clone());
            family
        };
        let version = gauges("map_version", "The newest version");
        let unsettled =
            gauges("unsettled_shards", "Shards that are not yet with their target, or owe a drop");
        let unserved = gauges("unserved_shards", "Shards that have a target and are served by nobody");
        let down = gauges("groups_down", "Groups that hold shards and are silent or restarting");
        let handoffs = gauges("handoffs", "Orders that have not been acknowledged, by step");
        let oldest = gauges("handoff_oldest_seconds", "The age of the oldest such order, by step");

        let (snapshot, now, leads) =
            (self.published.latest(), self.host.unix_millis(), self.replica.status().is_leader());
        for map in snapshot.state.maps.values().filter(|_| leads) {
            // Names hold nothing that a label would have to escape.
            let label = vec![("map", map.name.to_string())];
            version.get_or_create(&label).set(map.info.version as i64);
            if map.mode == Mode::Table {
                continue;
            }
            let entries = || map.ledger.unsettled().filter_map(|shard| map.ledger.entry(shard));
            unsettled.get_or_create(&label).set(entries().count() as i64);
            unserved
                .get_or_create(&label)
                .set(entries().filter(|it| it.target.is_some() && !it.is_served()).count() as i64);
            down.get_or_create(&label)
                .set(map.ledger.parties().filter(|(_, it)| it.is_down() && it.has_shards()).count() as i64);
            for step in [Step::Prepare, Step::Release, Step::Acquire, Step::Drop] {
                let times = || {
                    entries().flat_map(|entry| entry.orders()).filter(|it| it.step == step).map(|it| it.since)
                };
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
