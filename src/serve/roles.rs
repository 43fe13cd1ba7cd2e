//! Starts a node of either role, and stops it in good order.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use futures::future::{join_all, select_all};
use shardwright_controller::{CACHE_BYTES, Controller, LOG_BYTES, Origins, PURPOSE};
use shardwright_host::{
    Secret, Task,
    net::{Address, Server},
};
use shardwright_replica::Node;
use shardwright_store::{Store, StoreSettings};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{
    node::{Prepared, Role, prepare},
    ports::{bind, connection_limit, is_loopback, is_wildcard},
    reload,
};
use crate::{
    args::{ControllerArgs, Global, StoreArgs},
    log,
    process::{self, Signals},
};

/// After passing leadership on, a store node keeps answering MOVED for this long, so that clients learn of its
/// successor before their connections close.
const STORE_LINGER: Duration = Duration::from_millis(1500);
/// The part of a store node's open files for clients that its Redis port gets, when they are short.
const REDIS_PERCENT: usize = 75;

enum Kind {
    Controller(Controller),
    Store(Arc<Store>),
}

pub struct Running {
    kind: Kind,
    stop: CancellationToken,
    ports: Vec<Task>,
    reloadable: Vec<reload::Source>,
}

pub async fn controller(global: &Global, args: ControllerArgs) -> Result<()> {
    serve(global, start_controller(global, &args)).await
}

pub async fn store(global: &Global, args: StoreArgs) -> Result<()> {
    serve(global, start_store(global, &args)).await
}

/// Runs the one node of this process.
async fn serve(global: &Global, start: impl Future<Output = Result<Running>>) -> Result<()> {
    let mut signals = process::begin(global.json, log::FILTER)?;
    let hangups = signal(SignalKind::hangup())?;
    let mut node = tokio::select! {
        biased;
        node = start => node?,
        () = signals.next() => return Ok(()),
    };
    let _reloading = Task::new(tokio::spawn(reload::follow(std::mem::take(&mut node.reloadable), hangups)));
    run(vec![node], &mut signals).await
}

pub async fn start_controller(global: &Global, args: &ControllerArgs) -> Result<Running> {
    let purpose = PURPOSE.to_owned();
    let short_name = PURPOSE.to_owned();
    let role =
        Role { purpose, short_name, default_port: 7400, log_bytes: LOG_BYTES, cache_bytes: CACHE_BYTES };
    let Prepared { host, security, tokens, reloadable, settings, disk, listener, bound, names } =
        prepare(global, &args.node, role).await?;
    let max_connections = connection_limit(&bound, args.node.max_connections, 100);
    let address = settings.address.clone();
    let controller = Controller::start(&host, settings, disk, tokens).await?;
    tracing::info!(node = controller.node().status().id, address, "the controller is listening");

    let http = controller
        .router(Origins { names, public: args.public_origin.clone().map(|list| list.0).unwrap_or_default() });
    let peers = controller.node().peer_service();
    let server = Server { http, peers, security, max_connections };
    let stop = CancellationToken::new();
    Ok(Running {
        ports: vec![host.task(server.run(listener, stop.clone()))],
        kind: Kind::Controller(controller),
        reloadable,
        stop,
    })
}

pub async fn start_store(global: &Global, args: &StoreArgs) -> Result<Running> {
    let group = args.group.clone();
    let map = global.map_or("kv").parse()?;
    let role = Role {
        purpose: shardwright_store::purpose(&map, &group),
        short_name: format!("{map}-{group}"),
        default_port: 7401,
        log_bytes: shardwright_store::LOG_BYTES,
        cache_bytes: args.cache.as_u64(),
    };
    ensure!(role.cache_bytes >= 8 << 20, "--cache must be at least 8MiB");
    let password = args.password()?.or(global.admin_token()?).map(Secret::new);
    let (redis_listener, redis_bound) =
        bind(&args.redis, "--redis", args.node.insecure || password.is_some()).await?;
    let Prepared { host, security, tokens, reloadable, settings, disk, listener, bound, .. } =
        prepare(global, &args.node, role).await?;
    let address: Address = settings.address.parse()?;
    let mut redis = args.advertise_redis.clone().unwrap_or(redis_bound.clone());
    if is_wildcard(&redis) {
        ensure!(
            !is_loopback(&address),
            "Redis clients are redirected to each node's address, and {redis} does not say what that is. Add \
             --advertise-redis HOST:{}",
            redis.port
        );
        redis.host.clone_from(&address.host);
    }
    if is_wildcard(&bound) && is_loopback(&address) {
        tracing::warn!(
            "other groups are told to reach this node at {address}. If any is on another host, set --advertise"
        );
    }

    // It shares this node's certificates, so that it follows a change of authority.
    let controller = global.client_builder()?.host(host.clone()).build()?;
    let own = StoreSettings {
        map,
        group,
        standalone: args.standalone,
        redis: redis.to_string(),
        password,
        tokens,
        migration_rate: args.migration_rate.map(|rate| rate.as_u64()).filter(|&rate| rate > 0),
        max_connections: connection_limit(&redis_bound, args.node.max_connections, REDIS_PERCENT),
        accept_rollback: args.accept_rollback,
    };
    let store = Arc::new(Store::start(&host, settings, disk, own, controller).await?);
    tracing::info!(group = %args.group, node = store.node().status().id, %address, %redis, "the store is listening");

    let server = Server {
        http: store.router(),
        peers: store.peer_service(),
        security: security.clone(),
        max_connections: connection_limit(&bound, args.node.max_connections, 100 - REDIS_PERCENT),
    };
    let stop = CancellationToken::new();
    let redis_port = store.clone().listen(redis_listener, security, stop.clone());
    Ok(Running {
        ports: vec![host.task(server.run(listener, stop.clone())), host.task(redis_port)],
        kind: Kind::Store(store),
        reloadable,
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
        match &self.kind {
            Kind::Controller(controller) => controller.node(),
            Kind::Store(store) => store.node(),
        }
    }

    async fn step_down(&self) {
        match &self.kind {
            Kind::Controller(controller) => controller.step_down().await,
            Kind::Store(store) => store.step_down(STORE_LINGER).await,
        }
    }

    async fn stop(self) -> Result<()> {
        self.stop.cancel();
        join_all(self.ports).await;
        match self.kind {
            Kind::Controller(controller) => Ok(controller.stop().await?),
            Kind::Store(store) => Ok(store.stop().await?),
        }
    }
}
