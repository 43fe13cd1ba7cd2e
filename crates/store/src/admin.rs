//! What a store node answers on its own port, beside other nodes.
//!
//! It takes the controller's RPCs for members, upgrades, the clock, audits and backups, about its own group. `GetRoutes`
//! gives the epoch at which the group serves each shard. Only the leader answers those; a follower says `unavailable`,
//! and names it.

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use futures::TryStreamExt;
use prometheus_client::{metrics::gauge::ConstGauge, registry::Registry};
use shardwright_proto::{
    BACKUP_PATH, Code, Error, Rpc,
    access::{Caller, Need},
    v1,
};
use shardwright_replica::api;
use tonic::server::Grpc;
use tonic_prost::ProstCodec;

use crate::{
    machine,
    node::{Standing, StoreNode},
    server::RedisServer,
};

const MAX_REQUEST_BYTES: usize = 4096;

pub(crate) fn router(node: Arc<StoreNode>, server: Arc<RedisServer>) -> Router {
    let routes = Router::new().route("/healthz", get(healthy)).route("/readyz", get(ready));
    let routes = routes.route("/metrics", get(move |state, headers| metrics(state, headers, server.clone())));
    let routes = rpc(routes, false, |node, _: v1::ClusterRequest| async move {
        let mut cluster = api::describe(&node.replica);
        cluster.is_lone_store = node.is_lone;
        // A shard brings its time along from its last holder.
        let floor = node.published.latest().state.served().map(|(_, areas)| areas.clock_floor).max();
        cluster.time_ahead_ms =
            cluster.time_ahead_ms.max(floor.unwrap_or(0).saturating_sub(node.replica.now()));
        if cluster.leader.is_none_or(|leader| leader == cluster.id) {
            Ok(cluster)
        } else {
            Err(not_leader(()))
        }
    });
    let routes =
        rpc(routes, false, |node, _: v1::NodeRequest| async move { Ok(api::node_state(&node.replica)) });
    let routes = rpc(routes, false, |node, _: v1::RoutesRequest| async move {
        node.replica.barrier().await.map_err(not_leader)?;
        let epochs = node.published.latest().state.epochs();
        Ok(v1::Routes { epochs, ..Default::default() })
    });
    let routes = rpc(routes, true, |node, request: v1::MembersRequest| async move {
        api::change_members(&node.replica, &request).await
    });
    let routes = rpc(routes, true, |node, _: v1::AuditRequest| async move {
        api::audit(&node.replica).await.map_err(not_leader)
    });
    let routes = rpc(routes, false, |node, _: v1::UpgradeStatusRequest| async move {
        Ok(api::upgrade_status(&node.replica).await)
    });
    let routes = rpc(routes, true, |node, _: v1::FinishUpgradeRequest| async move {
        api::finish_upgrade(&node.replica).await
    });
    let routes =
        rpc(
            routes,
            true,
            |node, _: v1::ResetClockRequest| async move { api::reset_clock(&node.replica).await },
        );
    let routes = routes.route(BACKUP_PATH, post(backup));
    if !node.is_lone {
        return routes.with_state(node);
    }
    // It stands where a controller would, so the commands that cover every map ask it too.
    let routes = rpc(routes, false, |_, _: v1::ListMapsRequest| async { Ok(v1::MapList::default()) });
    routes.fallback(has_no_maps).with_state(node)
}

async fn has_no_maps(headers: HeaderMap) -> Response {
    let error = Error::new(
        Code::NotFound,
        "this is a standalone store with no controller, so it has no maps and no dashboard",
    );
    match headers.get(header::CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"application/grpc")) {
        true => {
            tonic::Status::from(error.with_help("use `status`, `check`, `member`, `backup` or `upgrade`"))
                .into_http()
        }
        false => (StatusCode::NOT_FOUND, error.message).into_response(),
    }
}

fn not_leader<T>(_: T) -> Error {
    Error::new(Code::Unavailable, "this node does not lead its group")
}

fn admit(node: &StoreNode, headers: &HeaderMap, need: Need<'_>) -> Result<Caller, Error> {
    if headers.contains_key(header::ORIGIN) {
        return Err(Error::new(Code::Forbidden, "requests from web pages are refused"));
    }
    let caller = Caller::authenticate(&node.settings.tokens, headers)?;
    caller.authorize(need).map(|()| caller)
}

fn rpc<R: Rpc, F>(
    routes: Router<Arc<StoreNode>>,
    admin_only: bool,
    answer: fn(Arc<StoreNode>, R) -> F,
) -> Router<Arc<StoreNode>>
where
    F: Future<Output = Result<R::Reply, Error>> + Send + 'static,
{
    let handler = move |State(node): State<Arc<StoreNode>>, request: Request| async move {
        let need = if admin_only { Need::Admin } else { Need::Read(&node.settings.map) };
        if let Err(error) = admit(&node, request.headers(), need) {
            return tonic::Status::from(error).into_http();
        }
        let service = tower::service_fn(|request: tonic::Request<R>| {
            let answered = answer(node.clone(), request.into_inner());
            async move { Ok(tonic::Response::new(answered.await?)) }
        });
        let mut grpc = Grpc::new(ProstCodec::default()).max_decoding_message_size(MAX_REQUEST_BYTES);
        let mut response = grpc.unary(service, request).await;
        api::name_leader(&node.replica, response.headers_mut());
        response
    };
    routes.route(R::PATH, post(handler))
}

async fn backup(State(node): State<Arc<StoreNode>>, request: Request) -> Response {
    let caller = match admit(&node, request.headers(), Need::Admin) {
        Ok(caller) => caller,
        Err(error) => return tonic::Status::from(error).into_http(),
    };
    let service = tower::service_fn(move |_: tonic::Request<v1::BackupRequest>| {
        let (node, caller) = (node.clone(), caller.clone());
        async move {
            *node.last_backup.lock() = Some(tokio::time::Instant::now());
            let export = node.replica.export().await.map_err(not_leader)?;
            let epochs =
                node.or_fail(machine::State::load(&*export.view)).ok_or_else(|| not_leader(()))?.epochs();
            Ok(tonic::Response::new(
                caller.while_allowed(None, api::backup_chunks(export, epochs)).err_into(),
            ))
        }
    });
    Grpc::new(ProstCodec::default())
        .max_decoding_message_size(MAX_REQUEST_BYTES)
        .server_streaming(service, request)
        .await
        .into_response()
}

async fn healthy(State(node): State<Arc<StoreNode>>) -> impl IntoResponse {
    api::probe(node.replica.check_health())
}

async fn ready(State(node): State<Arc<StoreNode>>) -> impl IntoResponse {
    let own = match (node.standing.read().clone(), node.published.latest().state.meta.binding) {
        (Standing::RolledBack(_), _) => Err("its data is from an older copy of its disk"),
        (_, None) => Err("not registered with the controller"),
        (Standing::Unchecked, _) => Err("starting"),
        (Standing::Current, _) => Ok(()),
    };
    api::probe(if node.closing.is_cancelled() {
        Err("stopping")
    } else {
        node.replica.check_ready().and(own)
    })
}

async fn metrics(
    State(node): State<Arc<StoreNode>>,
    headers: HeaderMap,
    server: Arc<RedisServer>,
) -> Response {
    if let Err(error) = admit(&node, &headers, Need::Read(&node.settings.map)) {
        return (StatusCode::from_u16(error.code.http_status()).unwrap_or_default(), error.message)
            .into_response();
    }
    let mut registry = Registry::with_prefix("shardwright");
    node.replica.register_metrics(&mut registry);
    let store = registry.sub_registry_with_prefix("store");
    let snapshot = node.published.latest();
    let (keys, bytes) = node.or_fail(snapshot.stored_totals()).unwrap_or_default();
    for (name, help, value) in [
        ("keys", "Keys in the shards that this group serves", keys),
        ("data_bytes", "Their size, with their values", bytes),
        ("shards", "Shards that this group serves", snapshot.state.served().count() as u64),
        (
            "rolled_back",
            "1 while its data is known to be an older copy",
            node.standing.read().evidence().is_some().into(),
        ),
        ("connections", "Redis clients that are connected", server.clients.connections() as u64),
        ("blocked_clients", "Those of them that wait in a blocking command", server.clients.blocked() as u64),
        (
            "subscriptions",
            "Channels and patterns that have a subscriber here",
            server.hub.subscriptions() as u64,
        ),
        (
            "tracking_clients",
            "Clients that cache keys with CLIENT TRACKING",
            node.published.tracked.totals().0 as u64,
        ),
        (
            "importing",
            "1 while import-mode keeps expired keys from being deleted",
            snapshot.state.meta.is_importing.into(),
        ),
        ("scripts", "Scripts that are loaded", snapshot.state.scripts.len() as u64),
    ] {
        store.register(name, help, ConstGauge::new(value as i64));
    }
    node.counters.register(store);
    ([(header::CONTENT_TYPE, api::METRICS_TYPE)], api::render_metrics(&registry)).into_response()
}
