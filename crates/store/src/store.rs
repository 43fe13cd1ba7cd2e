//! One running store node.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::future::BoxFuture;
use shardwright_client::Client;
use shardwright_host::{
    Host, PeerService, Task,
    net::{ClientScheduler, Port, Security, Stream},
    vitals::REFUSED_CONNECTIONS,
};
use shardwright_placement::Name;
use shardwright_replica::{
    Fault, Node, Replica, Settings,
    backup::{Rebuild, Restore, Source},
    disk::Disk,
};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    admin,
    client_memory::ClientMemory,
    counters::Counters,
    group::lead,
    machine::{Leftovers, StoreMachine, prepare_restored},
    node::{Standing, StoreNode, StoreSettings},
    peer_service::Peers,
    published::Published,
    server::{Endpoints, RedisServer, serve},
    submission::Submitter,
};

/// A fitting size for a store's log: seconds of writes at full speed, so a restarted node needs no snapshot.
pub const LOG_BYTES: u64 = 64 << 20;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const TOO_MANY_CLIENTS: &[u8] = b"-ERR max number of clients reached\r\n";
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// The purpose that a store node's [`Settings`] must have. Directories and backups store it, so it never changes.
pub fn purpose(map: &Name, group: &Name) -> String {
    format!("store group {group} of map {map}")
}

/// The same, for a standalone store that has no controller.
pub const LONE_PURPOSE: &str = "standalone store";

pub fn is_purpose_of(purpose: &str, group: &Name) -> bool {
    let map = purpose.rsplit(' ').next().and_then(|map| Name::new(map).ok());
    map.is_some_and(|map| purpose == self::purpose(&map, group))
}

/// Makes a new group's storage from an old one's. It serves nothing until the controller grants it its shards.
pub fn restore(restore: Restore) -> Result<(), Fault> {
    let leftovers = match restore.source {
        Source::Backup(..) => Leftovers::Drop,
        Source::Node(_) => Leftovers::Keep,
        Source::Rebuilt(_) => Leftovers::Claim,
    };
    restore.run(StoreMachine::new(Arc::new(Published::default())), |txn| prepare_restored(txn, leftovers))
}

/// Starts to make a group's state again, on empty storage.
pub fn rebuild(disk: Arc<dyn Disk>) -> std::io::Result<Rebuild> {
    Rebuild::new(disk, StoreMachine::new(Arc::new(Published::default())))
}

/// A store node, without its sockets.
pub struct Store {
    node: Arc<StoreNode>,
    server: Arc<RedisServer>,
    leading: Task,
    ticking: Task,
}

// The large futures are boxed, so that they are compiled here and not in each crate that awaits them.
impl Store {
    /// Only a standalone store may have no `controller`.
    pub fn start(
        host: &Host,
        replica: Settings,
        disk: Arc<dyn Disk>,
        settings: StoreSettings,
        controller: Option<Client>,
    ) -> BoxFuture<'_, Result<Self, Fault>> {
        Box::pin(Self::recover(host, replica, disk, settings, controller))
    }

    async fn recover(
        host: &Host,
        replica: Settings,
        disk: Arc<dyn Disk>,
        settings: StoreSettings,
        controller: Option<Client>,
    ) -> Result<Self, Fault> {
        let published = Arc::new(Published::default());
        let replica = Replica::start(host, replica, disk, StoreMachine::new(published.clone())).await?;
        let report = watch::Sender::new(None);
        let closing = CancellationToken::new();
        let (executor, submissions) = Submitter::new();
        let counters = Counters::default();
        let node = Arc::new(StoreNode {
            is_lone: controller.is_none(),
            executor,
            commands_run: (0..shardwright_placement::keys::SLOTS).map(|_| Default::default()).collect(),
            client_memory: ClientMemory::new(settings.client_bytes, &counters.memory_waits),
            counters,
            left_to_sweep: 0.into(),
            seeds: host.random().into(),
            host: host.clone(),
            replica,
            published,
            settings,
            standing: Standing::Unchecked.into(),
            report,
            closing,
            last_client_write: None.into(),
            last_backup: None.into(),
        });
        node.check_form()?;
        let server = Arc::new(RedisServer::new(node.clone(), submissions));
        Ok(Self {
            ticking: host.task(server.clone().tick()),
            server,
            leading: host.task(lead(node.clone(), controller)),
            node,
        })
    }

    pub fn node(&self) -> &Node {
        &self.node.replica
    }

    /// What the node's port must pass other nodes' requests to, whichever group they are of.
    pub fn peer_service(&self) -> Arc<dyn PeerService> {
        Arc::new(Peers(self.server.clone()))
    }

    /// A number that changes with every step of a hand-off, and is 0 while the group has no copy of any shard.
    pub fn handoff_mark(&self) -> u64 {
        let shards = self.node.published.latest().state.shards.clone();
        let copies = shards.iter().filter(|it| it.live.is_some() || it.staged.is_some());
        copies.fold(0, |mark, it| {
            mark.wrapping_mul(31).wrapping_add(it.epoch << 3 | u64::from(it.step)) | 1 << 63
        })
    }

    /// Signals whenever this node applies a change of who serves what.
    pub fn routing_changes(&self) -> watch::Receiver<()> {
        self.node.published.routing.subscribe()
    }

    /// Health, metrics and administration, for the node's port.
    pub fn router(&self) -> axum::Router {
        admin::router(self.node.clone(), self.server.clone())
    }

    /// Serves one Redis client until it goes, or until it is idle after `stop`.
    pub fn serve_redis(&self, stream: Box<dyn Stream>, stop: CancellationToken) -> BoxFuture<'static, ()> {
        Box::pin(serve(self.server.clone(), stream, Endpoints::default(), stop))
    }

    /// Serves Redis clients until `stop` is cancelled and their commands in flight are answered.
    pub fn listen(
        self: Arc<Self>,
        listener: TcpListener,
        security: Security,
        stop: CancellationToken,
    ) -> BoxFuture<'static, ()> {
        Box::pin(self.accept(listener, security, stop))
    }

    async fn accept(self: Arc<Self>, listener: TcpListener, security: Security, stop: CancellationToken) {
        let connections = TaskTracker::new();
        let scheduler = ClientScheduler::for_current_runtime();
        let mut port = Port::new(listener, self.node.settings.max_connections);
        let store = self.clone();
        let _revoking = self
            .node
            .host
            .task(async move { store.server.clients.close_revoked(&store.node.settings).await });
        while let Some((socket, seat)) = stop.run_until_cancelled(port.accept()).await {
            let server = self.server.clone();
            let security = security.clone();
            let stop = stop.child_token();
            REFUSED_CONNECTIONS.fetch_add(seat.is_spare().into(), Relaxed);
            connections.spawn(scheduler.clone().run(async move {
                // Boxed, so that the state of a connection that is being served lies close together.
                let greeting = Box::pin(seat.while_seated(greet(socket, &security, seat.is_spare())));
                if let Some(Ok(Some((stream, endpoints)))) = greeting.await {
                    serve(server, stream, endpoints, stop).await;
                }
            }));
        }
        drop(port);
        connections.close();
        timeout(DRAIN_TIMEOUT, connections.wait()).await.ok();
    }

    /// The first half of a planned stop: passes leadership on, and goes on redirecting for `linger`.
    pub async fn step_down(&self, linger: Duration) {
        self.node.closing.cancel();
        self.node().step_down().await;
        let has_others = self.node().status().members.len() > 1;
        if has_others {
            sleep(linger).await;
        }
    }

    pub async fn stop(&self) -> Result<(), Fault> {
        self.leading.abort();
        self.ticking.abort();
        self.node().stop().await
    }
}

/// Shakes hands. A client in a spare seat is then sent away.
async fn greet(
    socket: TcpStream,
    security: &Security,
    is_spare: bool,
) -> io::Result<Option<(Box<dyn Stream>, Endpoints)>> {
    let endpoints =
        Endpoints { client: socket.peer_addr()?.to_string(), server: socket.local_addr()?.to_string() };
    let (mut stream, _) = timeout(HANDSHAKE_TIMEOUT, security.handshake(socket)).await??;
    if is_spare {
        stream.write_all(TOO_MANY_CLIENTS).await?;
        return stream.shutdown().await.map(|()| None);
    }
    Ok(Some((stream, endpoints)))
}
