//! What a store node answers on its own port, beside other nodes.
//!
//! It takes the controller's RPCs for members, audits and backups, about its own group. `GetRoutes` gives the epoch at
//! which the group serves each shard. Only the leader answers those; a follower says `unavailable`, and names it.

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

use crate::{door::Door, machine, shared::Shared};

const MAX_REQUEST_BYTES: usize = 4096;

pub(crate) fn router(shared: Arc<Shared>, door: Arc<Door>) -> Router {
    let routes = Router::new().route("/healthz", get("ok\n")).route("/readyz", get(ready));
    let routes = routes.route("/metrics", get(move |state, headers| metrics(state, headers, door.clone())));
    let routes = rpc(routes, false, |shared, _: v1::ClusterRequest| async move {
        let cluster = api::describe(&shared.replica);
        if cluster.leader.is_none_or(|leader| leader == cluster.id) {
            Ok(cluster)
        } else {
            Err(not_leader(()))
        }
    });
    let routes = rpc(routes, false, |shared, _: v1::RoutesRequest| async move {
        shared.replica.barrier().await.map_err(not_leader)?;
        let epochs = shared.published.latest().state.epochs();
        Ok(v1::Routes { epochs, ..Default::default() })
    });
    let routes = rpc(routes, true, |shared, request: v1::MembersRequest| async move {
        api::change_members(&shared.replica, &request).await
    });
    let routes = rpc(routes, true, |shared, _: v1::AuditRequest| async move {
        api::audit(&shared.replica).await.map_err(not_leader)
    });
    routes.route(BACKUP_PATH, post(backup)).with_state(shared)
}

fn not_leader<T>(_: T) -> Error {
    Error::new(Code::Unavailable, "this node does not lead its group")
}

fn admit(shared: &Shared, headers: &HeaderMap, need: Need<'_>) -> Result<(), Error> {
    if headers.contains_key(header::ORIGIN) {
        return Err(Error::new(Code::Forbidden, "requests from web pages are refused"));
    }
    Caller::authenticate(&shared.settings.tokens, headers)?.authorize(need)
}

fn rpc<R: Rpc, F>(
    routes: Router<Arc<Shared>>,
    admin_only: bool,
    answer: fn(Arc<Shared>, R) -> F,
) -> Router<Arc<Shared>>
where
    F: Future<Output = Result<R::Reply, Error>> + Send + 'static,
{
    let handler = move |State(shared): State<Arc<Shared>>, request: Request| async move {
        let need = if admin_only { Need::Admin } else { Need::Read(&shared.settings.map) };
        if let Err(error) = admit(&shared, request.headers(), need) {
            return tonic::Status::from(error).into_http();
        }
        let service = tower::service_fn(|request: tonic::Request<R>| {
            let answered = answer(shared.clone(), request.into_inner());
            async move { Ok(tonic::Response::new(answered.await?)) }
        });
        let mut grpc = Grpc::new(ProstCodec::default()).max_decoding_message_size(MAX_REQUEST_BYTES);
        let mut response = grpc.unary(service, request).await;
        api::name_leader(&shared.replica, response.headers_mut());
        response
    };
    routes.route(R::PATH, post(handler))
}

async fn backup(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    if let Err(error) = admit(&shared, request.headers(), Need::Admin) {
        return tonic::Status::from(error).into_http();
    }
    let service = tower::service_fn(move |_: tonic::Request<v1::BackupRequest>| {
        let shared = shared.clone();
        async move {
            let export = shared.replica.export().await.map_err(not_leader)?;
            let epochs =
                shared.or_fail(machine::State::load(&*export.view)).ok_or_else(|| not_leader(()))?.epochs();
            Ok(tonic::Response::new(api::backup_chunks(export, epochs).err_into()))
        }
    });
    Grpc::new(ProstCodec::default())
        .max_decoding_message_size(MAX_REQUEST_BYTES)
        .server_streaming(service, request)
        .await
        .into_response()
}

async fn ready(State(shared): State<Arc<Shared>>) -> (StatusCode, &'static str) {
    match (shared.replica.status().leader, shared.published.latest().state.meta.binding) {
        _ if shared.closing.is_cancelled() => (StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
        (None, _) => (StatusCode::SERVICE_UNAVAILABLE, "no leader\n"),
        (_, None) => (StatusCode::SERVICE_UNAVAILABLE, "not registered with the controller\n"),
        _ => (StatusCode::OK, "ok\n"),
    }
}

async fn metrics(State(shared): State<Arc<Shared>>, headers: HeaderMap, door: Arc<Door>) -> Response {
    if let Err(error) = admit(&shared, &headers, Need::Read(&shared.settings.map)) {
        return (StatusCode::from_u16(error.code.http_status()).unwrap_or_default(), error.message)
            .into_response();
    }
    let mut registry = Registry::with_prefix("shardwright");
    shared.replica.register_metrics(&mut registry);
    let (store, snapshot) = (registry.sub_registry_with_prefix("store"), shared.published.latest());
    let (keys, bytes) = shared.or_fail(snapshot.totals()).unwrap_or_default();
    for (name, help, value) in [
        ("keys", "Keys in the shards that this group serves", keys),
        ("data_bytes", "Their size, with their values", bytes),
        ("shards", "Shards that this group serves", snapshot.state.served().count() as u64),
        ("connections", "Redis clients that are connected", door.connections() as u64),
    ] {
        store.register(name, help, ConstGauge::new(value as i64));
    }
    store.register("commands", "Redis commands received", door.commands.clone());
    store.register("unknown_outcomes", "Writes that were answered UNKNOWN", door.unknown_outcomes.clone());
    ([(header::CONTENT_TYPE, api::METRICS_TYPE)], api::render_metrics(&registry)).into_response()
}
