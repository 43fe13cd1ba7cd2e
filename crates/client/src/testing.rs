//! A real controller inside your own tests. It needs the `testing` feature.

use std::{io, sync::Arc};

use shardwright_controller::{Controller, LOG_BYTES, Origins, PURPOSE};
use shardwright_host::{
    System,
    net::{Security, Server},
};
use shardwright_replica::{Level, Origin, Settings, disk::MemoryDisk};
use tokio::net::TcpListener;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::client::Client;

/// A one-node controller on a free loopback port, with its state in memory. It stops when it is dropped.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> Result<(), shardwright_client::BoxError> {
/// let controller = shardwright_client::testing::TestController::start().await?;
/// assert_eq!(controller.client().map("default").query().await?.shards.len(), 10);
/// # Ok(())
/// # }
/// ```
pub struct TestController {
    address: String,
    client: Client,
    _stop: DropGuard,
}

impl TestController {
    /// Starts one on the current tokio runtime.
    pub async fn start() -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?.to_string();
        let settings = Settings {
            scrub_every: None,
            purpose: PURPOSE.to_owned(),
            id: None,
            address: address.clone(),
            origin: Origin::Alone,
            join_if_formed: false,
            heartbeat: Settings::HEARTBEAT,
            log_bytes: LOG_BYTES,
            max_level: Level::LATEST,
        };
        let host = System::host(Security::default());
        let disk = Arc::new(MemoryDisk::default());
        let controller =
            Controller::start(&host, settings, disk, Default::default()).await.map_err(io::Error::other)?;
        let http =
            controller.router(Origins { names: Some(vec!["localhost".to_owned()]), public: Vec::new() });
        let peers = controller.node().peer_service();
        let server = Server { http, peers, security: Security::default(), max_connections: 10_000 };
        let stop = CancellationToken::new();
        let serving = server.run(listener, stop.clone());
        host.spawn(async move {
            serving.await;
            controller.stop().await
        });
        Ok(Self {
            client: Client::new([&address]).map_err(io::Error::other)?,
            address,
            _stop: stop.drop_guard(),
        })
    }

    /// Its `HOST:PORT`, for gRPC and for HTTP.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// A client of it.
    pub fn client(&self) -> Client {
        self.client.clone()
    }
}
