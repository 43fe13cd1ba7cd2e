//! A worker's port for probes and metrics. It shows only counts, so it needs no token.

use std::{io, sync::Arc};

use async_trait::async_trait;
use axum::{Router, http::header::CONTENT_TYPE, routing::get};
use bytes::Bytes;
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};
use shardwright_host::{Host, PeerService, net::Server};
use shardwright_replica::api::{METRICS_TYPE, probe, render_metrics};

use super::service::Children;

const MAX_CONNECTIONS: usize = 64;

struct NoPeers;

#[async_trait]
impl PeerService for NoPeers {
    async fn answer(&self, _: Bytes) -> io::Result<Bytes> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

pub fn server(host: Host, children: Arc<Mutex<Children>>) -> Server {
    let shared = Arc::new((host, children));
    let for_metrics = shared.clone();
    let ready = async move || probe(check_ready(&shared.0, &shared.1.lock()));
    let metrics =
        async move || ([(CONTENT_TYPE, METRICS_TYPE)], metrics(&for_metrics.0, &for_metrics.1.lock()));
    let http = Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics));
    Server { http, peers: Arc::new(NoPeers), security: Default::default(), max_connections: MAX_CONNECTIONS }
}

fn check_ready(host: &Host, children: &Children) -> Result<(), &'static str> {
    if children.leased_until <= host.uptime() {
        return Err("it has no lease");
    }
    if children.failing.is_empty() { Ok(()) } else { Err("a child keeps failing") }
}

fn metrics(host: &Host, children: &Children) -> String {
    let mut registry = Registry::with_prefix("shardwright_worker");
    for (name, help, value) in [
        ("has_lease", "1 while it may serve", usize::from(children.leased_until > host.uptime())),
        ("shards", "Shards that it holds", children.started.len()),
        ("children", "Children that are running", children.running.len()),
        ("failing_children", "Children that keep exiting", children.failing.len()),
    ] {
        registry.register(name, help, ConstGauge::new(value as i64));
    }
    registry.register("child_exits", "Children that ended unasked", ConstCounter::new(children.exits));
    render_metrics(&registry)
}
