//! The list of routes, which also makes the OpenAPI document.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::State,
    response::IntoResponse,
    routing::{MethodFilter, get, on},
};
use http::{Method, StatusCode, header};
use serde_json::{Value, json};
use shardwright_host::blocking;
use shardwright_proto::{Error, access::Need};
use shardwright_replica::api::{METRICS_TYPE, probe};
use utoipa::{OpenApi, Path, openapi::HttpMethod};

use super::{
    configs, dashboard,
    extract::{Api, ErrorBody, Refused},
    maps, workers,
};
use crate::service::Service;

fn filter(methods: Vec<HttpMethod>) -> MethodFilter {
    match methods.first() {
        Some(HttpMethod::Post) => MethodFilter::POST,
        Some(HttpMethod::Patch) => MethodFilter::PATCH,
        Some(HttpMethod::Delete) => MethodFilter::DELETE,
        _ => MethodFilter::GET,
    }
}

macro_rules! routes {
    ($($module:ident { $($handler:ident: $path:ident),* })*) => {
        #[derive(OpenApi)]
        #[openapi(
            info(title = "Shardwright controller", description = "Any node takes any request."),
            paths($($($module::$handler),*),*),
            components(schemas(ErrorBody)),
        )]
        struct Document;

        fn documented() -> Router<Arc<Service>> {
            Router::new()$($(.route(&$module::$path::path(), on(filter($module::$path::methods()), $module::$handler)))*)*
        }
    };
}

routes! {
    configs {
        join: __path_join, leave: __path_leave, move_shard: __path_move_shard, unpin: __path_unpin,
        update: __path_update, rebalance: __path_rebalance, revert: __path_revert, batch: __path_batch,
        config: __path_config, watch: __path_watch, history: __path_history, diff: __path_diff,
        compact: __path_compact, shards: __path_shards, rules: __path_rules, grow: __path_grow
    }
    maps {
        create_map: __path_create_map, list_maps: __path_list_maps, get_map: __path_get_map,
        update_map: __path_update_map, delete_map: __path_delete_map, status: __path_status,
        routes: __path_routes, watch_routes: __path_watch_routes, locate: __path_locate, cluster: __path_cluster,
        upgrade_status: __path_upgrade_status, finish_upgrade: __path_finish_upgrade, reset_clock: __path_reset_clock,
        overview: __path_overview, node: __path_node
    }
    workers {
        attach: __path_attach, renew: __path_renew, orders: __path_orders, all_orders: __path_all_orders,
        ack: __path_ack, detach: __path_detach, abandon: __path_abandon, reports: __path_reports,
        retry: __path_retry, permit: __path_permit, loads: __path_loads
    }
}

/// The routes that need a token.
pub(crate) fn api(service: Arc<Service>) -> Router {
    documented().route("/metrics", get(metrics)).method_not_allowed_fallback(wrong_method).with_state(service)
}

/// The routes that need none.
pub(crate) fn open(service: Arc<Service>) -> Router {
    Router::new()
        .route(
            "/healthz",
            get(async |State(service): State<Arc<Service>>| probe(service.node().check_health())),
        )
        .route("/readyz", get(async |State(service): State<Arc<Service>>| probe(service.check_ready())))
        .route("/openapi.json", get(async || Json(document())))
        .with_state(service)
        .merge(dashboard::routes())
}

async fn wrong_method(method: Method) -> impl IntoResponse {
    let error = Error::invalid(format!("this route does not take {method}"));
    (StatusCode::METHOD_NOT_ALLOWED, Refused(error.with_help("GET /openapi.json lists the routes")))
}

async fn metrics(api: Api) -> Result<impl IntoResponse, Refused> {
    api.caller.authorize(Need::ReadAll)?;
    Ok(([(header::CONTENT_TYPE, METRICS_TYPE)], blocking(|| api.service.render_metrics())))
}

/// The OpenAPI document: what utoipa generates, plus the security, errors and parameters that all routes share.
fn document() -> Value {
    let mut document = json!(Document::openapi());
    document["components"]["securitySchemes"] = json!({ "token": { "type": "http", "scheme": "bearer" } });
    document["security"] = json!([{}, { "token": [] }]);
    let error = json!({ "application/json": { "schema": { "$ref": "#/components/schemas/ErrorBody" } } });
    let parameter = |name, place| json!({ "name": name, "in": place, "required": place == "path", "schema": { "type": "string" } });
    for (path, item) in document["paths"].as_object_mut().into_iter().flatten() {
        for (method, operation) in item.as_object_mut().into_iter().flatten() {
            operation["responses"]["200"]["description"] = json!("Done.");
            operation["responses"]["default"] = json!({ "description": "Failed.", "content": error });
            let named = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
            let mut parameters: Vec<_> = named.map(|name| parameter(name, "path")).collect();
            parameters.extend((method != "get").then(|| parameter("Idempotency-Key", "header")));
            parameters.extend(operation["parameters"].as_array().into_iter().flatten().cloned());
            operation["parameters"] = parameters.into();
        }
    }
    document
}
