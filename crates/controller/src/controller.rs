//! One running controller node.

use std::{io, sync::Arc};

use futures::future::BoxFuture;
use shardwright_host::{Host, Task};
use shardwright_proto::{access::Tokens, v1};
use shardwright_replica::{
    Fault, Node, Settings,
    backup::{Rebuild, Restore, Source},
    disk::Disk,
};

use crate::{
    grpc, http,
    machine::{ControllerMachine, mark_restored},
    middleware,
    origin::Origins,
    service::{ReplicatedState, Service, all_orders, lead, survey},
};

/// The purpose that a controller's [`Settings`] must have.
pub const PURPOSE: &str = "controller";
/// The recommended size of a controller's log.
pub const LOG_BYTES: u64 = 4 << 20;
/// The recommended size of a controller's cache.
pub const CACHE_BYTES: u64 = 16 << 20;

/// A controller node, without its socket: whoever starts it serves [`Controller::router`] and the node's peers.
pub struct Controller {
    service: Arc<Service>,
    tasks: [Task; 2],
}

impl Controller {
    /// Starts a node on `disk`. With no `tokens`, every caller is an administrator.
    pub fn start(
        host: &Host,
        settings: Settings,
        disk: Arc<dyn Disk>,
        tokens: Tokens,
    ) -> BoxFuture<'_, Result<Self, Fault>> {
        // Boxed, so that it is compiled here and not in each crate that awaits it.
        Box::pin(async move {
            let service = Arc::new(Service::new(ReplicatedState::start(host, settings, disk).await?, tokens));
            Ok(Self {
                tasks: [host.task(lead(service.clone())), host.task(survey(service.clone()))],
                service,
            })
        })
    }

    /// The gRPC and HTTP routes.
    pub fn router(&self, origins: Origins) -> axum::Router {
        let guarded = http::api(self.service.clone()).merge(grpc::api(self.service.clone()));
        let open = http::open(self.service.clone()).merge(grpc::standard_services(self.service.clone()));
        middleware::protect(guarded, open, self.service.clone(), origins)
    }

    pub fn node(&self) -> &Node {
        self.service.node()
    }

    /// The orders of `map` that are pending as far as this node has applied.
    pub fn pending_orders(&self, map: &str) -> Vec<v1::Order> {
        let snapshot = self.service.state.local();
        snapshot.state.map(map).map(|map| all_orders(map, 0).orders).unwrap_or_default()
    }

    /// The first half of a planned stop: passes leadership on, and ends watches so that they resume elsewhere.
    pub async fn step_down(&self) {
        self.node().step_down().await;
        self.service.closing.cancel();
    }

    pub async fn stop(&self) -> Result<(), Fault> {
        self.service.closing.cancel();
        self.tasks.iter().for_each(Task::abort);
        self.node().stop().await
    }
}

/// Makes a new controller's storage from an old one's. The new controller never reissues an epoch, and forgets the
/// recorded holders, which may have changed since.
pub fn restore(restore: Restore) -> Result<(), Fault> {
    let is_from_archive = matches!(restore.source, Source::Rebuilt(_));
    restore.run(ControllerMachine::default(), |txn| mark_restored(txn, is_from_archive))
}

/// Starts to make a controller's state again, on empty storage.
pub fn rebuild(disk: Arc<dyn Disk>) -> io::Result<Rebuild> {
    Rebuild::new(disk, ControllerMachine::default())
}
