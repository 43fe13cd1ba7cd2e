//! Starts a node of either role, and stops it in good order.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use futures::future::{join_all, select_all};
use shardwright_archive::{Archiver, Source};
use shardwright_controller::{CACHE_BYTES, Controller, LOG_BYTES, Origins, PURPOSE};
use shardwright_host::{
    Task,
    net::{Address, Server},
};
use shardwright_replica::{Fault, Node};
use shardwright_store::{LONE_PURPOSE, Store, StoreSettings};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    credentials::Credentials,
    node::{Prepared, Role, prepare},
    ports::{bind, connection_limit, is_loopback, is_wildcard},
    reload::Files,
    users::UsersFile,
};
use crate::{
    args::{ControllerArgs, Global, StoreArgs},
    log,
    process::{self, Signals},
};

/// After passing leadership on, a store node keeps answering MOVED for this long, so that clients learn of its
/// successor before their connections close.
const STORE_LINGER: Duration = Duration::from_millis(1500);
const QUORUM_POLL: Duration = Duration::from_millis(500);
/// The part of a store node's open files for clients that its Redis port gets, when they are short.
const REDIS_PERCENT: usize = 75;

enum Kind {
    Controller(Controller),
    Store(Arc<Store>),
}

impl Source for Kind {
    fn node(&self) -> &Node {
        match self {
            Self::Controller(controller) => controller.node(),
            Self::Store(store) => store.node(),
        }
    }

    fn handoff_mark(&self) -> u64 {
        if let Self::Store(store) = self { store.handoff_mark() } else { 0 }
    }
}

pub struct Running {
    kind: Arc<Kind>,
    archiver: Option<Archiver>,
    stop: CancellationToken,
    ports: Vec<Task>,
    /// Taken by the task that reloads them.
    files: Option<Files>,
    quorum_wait: Option<Duration>,
}

pub async fn controller(global: &Global, args: ControllerArgs) -> Result<()> {
    serve(global, start_controller(global, &args)).await
}

pub async fn store(global: &Global, args: StoreArgs) -> Result<()> {
    serve(global, start_store(global, &args)).await
}

/// Runs the one node of this process.
async fn serve(global: &Global, start: impl Future<Output = Result<Running>>) -> Result<()> {
    let ended = serve_once(global, start).await;
    if let Some(Fault::NeedsRefill(reason)) = ended.as_ref().err().and_then(|error| error.downcast_ref()) {
        tracing::error!("{reason}; restarting to copy the state from another node");
        process::restart();
    }
    ended
}

async fn serve_once(global: &Global, start: impl Future<Output = Result<Running>>) -> Result<()> {
    let mut signals = process::begin(global.json, log::FILTER)?;
    let hangups = signal(SignalKind::hangup())?;
    let mut node = tokio::select! {
        biased;
        node = start => node?,
        () = signals.next() => return Ok(()),
    };
    let _reloading = node.files.take().map(|files| Task::new(tokio::spawn(files.follow(hangups))));
    run(vec![node], &mut signals).await
}

pub async fn start_controller(global: &Global, args: &ControllerArgs) -> Result<Running> {
    let purpose = PURPOSE.to_owned();
    let short_name = PURPOSE.to_owned();
    let role =
        Role { purpose, short_name, default_port: 7400, log_bytes: LOG_BYTES, cache_bytes: CACHE_BYTES };
    let Prepared { host, security, files, settings, disk, listener, bound, names, archive } =
        prepare(global, &args.node, role, Credentials::load(global, &args.node, None)?).await?;
    let max_connections = connection_limit(&bound, args.node.max_connections, 100);
    let address = settings.address.clone();
    let controller = Controller::start(&host, settings, disk, files.credentials.tokens.clone()).await?;
    files.credentials.check_can_call(controller.node().status().members.len())?;
    tracing::info!(node = controller.node().status().id, address, "the controller is listening");

    let http = controller
        .router(Origins { names, public: args.public_origin.clone().map(|list| list.0).unwrap_or_default() });
    let peers = controller.node().peer_service();
    let server = Server { http, peers, security, max_connections };
    let stop = CancellationToken::new();
    let kind = Arc::new(Kind::Controller(controller));
    Ok(Running {
        ports: vec![host.task(server.run(listener, stop.clone()))],
        archiver: archive.map(|(bucket, keep)| Archiver::start(&host, kind.clone(), bucket, keep)),
        kind,
        files: Some(files),
        quorum_wait: args.node.quorum_wait,
        stop,
    })
}

/// It leaves most of the memory to clients, to the kernel's cache of the tables, and to other nodes on the host.
fn default_cache() -> ByteSize {
    ByteSize::b(shardwright_host::memory_limit().unwrap_or(0) / 8).clamp(ByteSize::mib(64), ByteSize::gib(4))
}

/// A large request or reply is in memory more than once on its way, so clients get only a part of it.
fn client_bytes() -> usize {
    let share = shardwright_host::memory_limit().map_or(usize::MAX, |bytes| (bytes / 4) as usize);
    share.clamp(128 << 20, shardwright_store::CLIENT_BYTES)
}

pub async fn start_store(global: &Global, args: &StoreArgs) -> Result<Running> {
    let is_lone = args.group.is_none();
    ensure!(
        !is_lone || args.standalone,
        "a store needs --standalone, to be one plain Redis server, or --group, to be part of a cluster under a controller"
    );
    let group = args.group.clone().map_or_else(|| "standalone".parse(), Ok)?;
    let map = global.map_or("kv").parse()?;
    let cache = args.cache.unwrap_or_else(default_cache);
    let role = Role {
        purpose: if is_lone { LONE_PURPOSE.to_owned() } else { shardwright_store::purpose(&map, &group) },
        short_name: if is_lone { group.to_string() } else { format!("{map}-{group}") },
        // Client commands look there by default.
        default_port: if is_lone { 7400 } else { 7401 },
        log_bytes: shardwright_store::LOG_BYTES,
        cache_bytes: cache.as_u64(),
    };
    ensure!(role.cache_bytes >= 8 << 20, "--cache must be at least 8MiB");
    let credentials = Credentials::load(global, &args.node, Some(args.password(global)))?;
    let users = args.acl_file.clone().map(UsersFile::load).transpose()?;
    let needs_password =
        credentials.passwords.is_some() || users.as_ref().is_some_and(UsersFile::needs_passwords);
    let (redis_listener, redis_bound) =
        bind(&args.redis, "--redis", args.node.insecure || needs_password).await?;
    let Prepared { host, security, mut files, settings, disk, listener, bound, archive, .. } =
        prepare(global, &args.node, role, credentials).await?;
    files.users = users;
    let address: Address = settings.address.parse()?;
    let mut redis = args.advertise_redis.clone().unwrap_or(redis_bound.clone());
    if is_wildcard(&redis) {
        ensure!(
            args.standalone || !is_loopback(&address),
            "Redis clients are redirected to each node's address, and {redis} does not say what that is. Add \
             --advertise-redis HOST:{}",
            redis.port
        );
        redis.host.clone_from(&address.host);
    }
    if is_wildcard(&bound) && is_loopback(&address) && !is_lone {
        tracing::warn!(
            "other groups are told to reach this node at {address}. If any is on another host, set --advertise"
        );
    }

    // It shares this node's certificates, if there are any, so that it follows a change of authority.
    let builder = global.client_builder()?;
    let controller = if security.tls.is_some() { builder.host(host.clone()) } else { builder };
    let controller = (!is_lone).then(|| controller.build()).transpose()?;
    let own = StoreSettings {
        map,
        group: group.clone(),
        users: files.users.as_ref().map(|file| file.users.clone()),
        standalone: args.standalone,
        redis: redis.to_string(),
        passwords: files.credentials.passwords.clone(),
        tokens: files.credentials.tokens.clone(),
        migration_rate: args.migration_rate.map(|rate| rate.as_u64()).filter(|&rate| rate > 0),
        max_connections: connection_limit(&redis_bound, args.node.max_connections, REDIS_PERCENT),
        accept_rollback: args.accept_rollback,
        client_bytes: client_bytes(),
        quick_work: shardwright_store::QUICK_WORK,
    };
    let store = Arc::new(Store::start(&host, settings, disk, own, controller).await?);
    tracing::info!(%group, node = store.node().status().id, %address, %redis, %cache, "the store is listening");

    let server = Server {
        http: store.router(),
        peers: store.peer_service(),
        security: security.clone(),
        max_connections: connection_limit(&bound, args.node.max_connections, 100 - REDIS_PERCENT),
    };
    let stop = CancellationToken::new();
    let redis_port = store.clone().listen(redis_listener, security, stop.clone());
    let kind = Arc::new(Kind::Store(store));
    Ok(Running {
        ports: vec![host.task(server.run(listener, stop.clone())), host.task(redis_port)],
        archiver: archive.map(|(bucket, keep)| Archiver::start(&host, kind.clone(), bucket, keep)),
        kind,
        files: Some(files),
        quorum_wait: args.node.quorum_wait,
        stop,
    })
}

/// Serves until a signal comes or a node fails.
pub async fn run(nodes: Vec<Running>, signals: &mut Signals) -> Result<()> {
    tokio::select! {
        (fault, ..) = select_all(nodes.iter().map(|running| Box::pin(running.node().failed()))) => return Err(fault.into()),
        () = signals.next() => {}
    }
    // When the whole cluster stops together there is nobody to pass leadership to.
    let planned = async {
        if let [only] = &nodes[..] {
            only.step_down().await;
        }
    };
    tokio::select! {
        () = planned => {}
        () = signals.next() => {}
    }
    join_all(nodes.into_iter().map(Running::stop)).await.into_iter().collect()
}

impl Running {
    pub fn node(&self) -> &Node {
        self.kind.node()
    }

    async fn step_down(&self) {
        if let Some(limit) = self.quorum_wait {
            timeout(limit, until_spare(self.node())).await.ok();
        }
        match &*self.kind {
            Kind::Controller(controller) => controller.step_down().await,
            Kind::Store(store) => store.step_down(STORE_LINGER).await,
        }
    }

    async fn stop(self) -> Result<()> {
        self.stop.cancel();
        join_all(self.ports).await;
        if let Some(archiver) = self.archiver {
            archiver.finish().await;
        }
        match &*self.kind {
            Kind::Controller(controller) => Ok(controller.stop().await?),
            Kind::Store(store) => Ok(store.stop().await?),
        }
    }
}

/// Waits while stopping would cost the cluster its quorum, and the return of another node would mend that.
async fn until_spare(node: &Node) {
    let mut has_warned = false;
    loop {
        let status = node.status().clone();
        let is_other_voter = |id| id != status.id && status.members.iter().any(|it| it.id == id && it.voter);
        let voters = status.members.iter().filter(|it| it.voter).count();
        let others = node
            .releases()
            .await
            .iter()
            .filter(|(it, level)| is_other_voter(it.id) && level.is_some())
            .count();
        if voters < 3 || others != voters / 2 {
            break;
        }
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!(
                "still serving, because the cluster has no quorum without this node. Signal again to stop now"
            );
        }
        sleep(QUORUM_POLL).await;
    }
    // Nodes that were all told to stop at once then find each other up, and none waits.
    sleep(QUORUM_POLL * 4).await;
}
