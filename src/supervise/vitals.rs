//! What a worker's probes and metrics show.

use std::sync::Arc;

use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};
use shardwright_host::Host;
use shardwright_proxy::Metrics;

use super::{service::Children, upstream::Upstream};
use crate::probes::Subject;

#[derive(Clone)]
pub struct Vitals {
    pub host: Host,
    pub children: Arc<Mutex<Children>>,
    pub front: Option<(Arc<Upstream>, Metrics)>,
}

impl Subject for Vitals {
    fn check_ready(&self) -> Result<(), &'static str> {
        let children = self.children.lock();
        match &self.front {
            Some((upstream, _)) if upstream.outage().is_some() => Err("its upstream is down"),
            _ if children.leased_until <= self.host.uptime() => Err("it has no lease"),
            _ if !children.failing.is_empty() => Err("a child keeps failing"),
            _ => Ok(()),
        }
    }

    fn register(&self, registry: &mut Registry) {
        let children = self.children.lock();
        if let Some((upstream, metrics)) = &self.front {
            metrics.register(registry);
            registry.register(
                "worker_upstream_up",
                "1 while its upstream answers",
                ConstGauge::new(i64::from(upstream.outage().is_none())),
            );
        }
        let registry = registry.sub_registry_with_prefix("worker");
        for (name, help, value) in [
            ("has_lease", "1 while it may serve", usize::from(children.leased_until > self.host.uptime())),
            ("shards", "Shards that it holds", children.started.len()),
            ("children", "Children that are running", children.running.len()),
            ("failing_children", "Children that keep exiting", children.failing.len()),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        registry.register("child_exits", "Children that ended unasked", ConstCounter::new(children.exits));
    }
}
