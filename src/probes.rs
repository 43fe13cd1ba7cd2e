//! The port for probes and metrics of a process that is not a node. It shows only counts, so it needs no token.

use std::{io, sync::Arc};

use anyhow::Result;
use async_trait::async_trait;
use axum::{Router, http::header::CONTENT_TYPE, routing::get};
use bytes::Bytes;
use prometheus_client::registry::Registry;
use shardwright_host::{
    PeerService,
    net::{Address, Server},
};
use shardwright_replica::api::{METRICS_TYPE, probe, render_metrics};

use crate::serve::bind;

const MAX_CONNECTIONS: usize = 64;

pub trait Subject: Clone + Send + Sync + 'static {
    fn check_ready(&self) -> Result<(), &'static str>;

    fn register(&self, registry: &mut Registry);
}

struct NoPeers;

#[async_trait]
impl PeerService for NoPeers {
    async fn answer(&self, _: Bytes) -> io::Result<Bytes> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

pub async fn start(address: &Address, flag: &'static str, subject: impl Subject) -> Result<()> {
    let probed = subject.clone();
    let metrics = async move || {
        let mut registry = Registry::with_prefix("shardwright");
        subject.register(&mut registry);
        ([(CONTENT_TYPE, METRICS_TYPE)], render_metrics(&registry))
    };
    let http = Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(async move || probe(probed.check_ready())))
        .route("/metrics", get(metrics));
    let server = Server {
        http,
        peers: Arc::new(NoPeers),
        security: Default::default(),
        max_connections: MAX_CONNECTIONS,
    };
    tokio::spawn(server.run(bind(address, flag, true).await?.0, Default::default()));
    Ok(())
}
