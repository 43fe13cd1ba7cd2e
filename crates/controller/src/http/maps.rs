//! Routes for maps, for where their shards are, and for the controller's nodes.

use axum::response::Response;
use serde::Deserialize;
use shardwright_placement::Name;
use shardwright_proto::{
    Error, FromWire,
    model::*,
    v1::{self, routes_event::Kind},
};
use utoipa::{IntoParams, ToSchema};

use super::{
    events::{event, events},
    extract::{Api, Body, NoBody, NoParams, Path, Query, Refused, Reply},
};
use crate::service;

/// Declares request bodies that include the map's settings. It is a macro because serde cannot flatten a struct into
/// one that refuses unknown fields.
macro_rules! with_settings {
    ($($name:ident { $($fields:tt)* })*) => {$(
        #[derive(Deserialize, ToSchema)]
        #[serde(deny_unknown_fields)]
        pub(super) struct $name {
            $($fields)*
            lease_ms: Option<u64>,
            grace_ms: Option<u64>,
            release_timeout_ms: Option<u64>,
            min_groups: Option<u32>,
            max_handoffs: Option<u32>,
            paused: Option<bool>,
            keep_serving: Option<bool>,
            standbys: Option<u32>,
            balance: Option<Balance>,
            min_load: Option<u64>,
            load_window_ms: Option<u64>,
        }

        impl $name {
            fn settings(&self) -> Option<v1::MapSettings> {
                let Self { lease_ms, grace_ms, release_timeout_ms, min_groups, max_handoffs, paused, keep_serving, .. } = *self;
                let Self { standbys, balance, min_load, load_window_ms, .. } = *self;
                Some(v1::MapSettings {
                    lease_ms, grace_ms, release_timeout_ms, min_groups, max_handoffs, paused, keep_serving,
                    standbys, balance: balance.map(Into::into), min_load, load_window_ms,
                })
            }
        }
    )*};
}

with_settings! {
    NewMap {
        name: Name,
        /// Needed unless the map is named.
        #[serde(default)]
        shards: u32,
        /// Its shards have names, and come and go.
        #[serde(default)]
        named: bool,
        mode: Option<Mode>,
        /// An assignment to adopt as version 1.
        #[schema(value_type = Option<Config>)]
        from: Option<ConfigInput>,
    }
    MapSettings {}
}

/// Create a map.
#[utoipa::path(post, path = "/v1/maps", request_body = NewMap, responses((status = 200, body = MapInfo)))]
pub(super) async fn create_map(api: Api, _: NoParams, Body(body): Body<NewMap>) -> Reply<MapInfo> {
    api.call(v1::CreateMapRequest {
        map: body.name.to_string(),
        request: None,
        shards: body.shards,
        named: body.named,
        mode: body.mode.unwrap_or(Mode::Table).into(),
        settings: body.settings(),
        from: body.from.map(|config| (&Config::from(config)).into()),
    })
    .await
}

/// List the maps that the token may read.
#[utoipa::path(get, path = "/v1/maps", responses((status = 200, body = MapList)))]
pub(super) async fn list_maps(api: Api, _: NoParams) -> Reply<MapList> {
    api.call(v1::ListMapsRequest {}).await
}

/// Read a map's settings.
#[utoipa::path(get, path = "/v1/maps/{map}", responses((status = 200, body = MapInfo)))]
pub(super) async fn get_map(api: Api, Path(map): Path<String>, _: NoParams) -> Reply<MapInfo> {
    api.call(v1::GetMapRequest { map }).await
}

/// Change a map's settings, or pause or resume its hand-offs.
#[utoipa::path(patch, path = "/v1/maps/{map}", request_body = MapSettings, responses((status = 200, body = MapInfo)))]
pub(super) async fn update_map(
    api: Api,
    Path(map): Path<String>,
    _: NoParams,
    Body(body): Body<MapSettings>,
) -> Reply<MapInfo> {
    api.call(v1::UpdateMapRequest { map, request: None, settings: body.settings() }).await
}

/// Delete a map and its history.
#[utoipa::path(delete, path = "/v1/maps/{map}", responses((status = 200, body = MapInfo)))]
pub(super) async fn delete_map(api: Api, Path(map): Path<String>, _: NoParams) -> Reply<MapInfo> {
    api.call(v1::DeleteMapRequest { map, request: None }).await
}

/// Compare holders with targets, and see what each hand-off waits for.
#[utoipa::path(get, path = "/v1/maps/{map}/status", responses((status = 200, body = Status)))]
pub(super) async fn status(api: Api, Path(map): Path<String>, _: NoParams) -> Reply<Status> {
    api.call(v1::StatusRequest { map }).await
}

/// Read each shard's holder and epoch, and each group's servers.
#[utoipa::path(get, path = "/v1/maps/{map}/routes", responses((status = 200, body = Routes)))]
pub(super) async fn routes(api: Api, Path(map): Path<String>, _: NoParams) -> Reply<Routes> {
    api.call(v1::RoutesRequest { map }).await
}

/// Get server-sent events: first all the routes, and then what changes.
#[utoipa::path(get, path = "/v1/maps/{map}/routes/watch",
    responses((status = 200, body = RouteChanges, content_type = "text/event-stream")))]
pub(super) async fn watch_routes(
    api: Api,
    Path(map): Path<String>,
    _: NoParams,
) -> Result<Response, Refused> {
    let routes = service::watch_routes(&api.service, &api.caller, v1::RoutesRequest { map }).await?;
    Ok(events(api.service, routes, |next| match next.kind {
        Some(Kind::Routes(routes)) => Ok(event(&Routes::from_wire(routes)?, "")),
        Some(Kind::Changes(changes)) => Ok(event(&RouteChanges::from_wire(changes)?, "")),
        None => Err(Error::invalid("an event is empty")),
    }))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct LocateParams {
    key: String,
}

/// Find a key's shard and its holder.
#[utoipa::path(get, path = "/v1/maps/{map}/locate", params(LocateParams), responses((status = 200, body = Location)))]
pub(super) async fn locate(
    api: Api,
    Path(map): Path<String>,
    Query(params): Query<LocateParams>,
) -> Reply<Location> {
    api.call(v1::LocateRequest { map, key: params.key.into() }).await
}

/// See every map's health and every cluster's nodes.
#[utoipa::path(get, path = "/v1/overview", responses((status = 200, body = Overview)))]
pub(super) async fn overview(api: Api, _: NoParams) -> Reply<Overview> {
    api.call(v1::OverviewRequest {}).await
}

/// List the controller's nodes.
#[utoipa::path(get, path = "/v1/cluster", responses((status = 200, body = Cluster)))]
pub(super) async fn cluster(api: Api, _: NoParams) -> Reply<Cluster> {
    api.call(v1::ClusterRequest {}).await
}

/// See what is wrong with the settings of the node that you ask.
#[utoipa::path(get, path = "/v1/node", responses((status = 200, body = NodeState)))]
pub(super) async fn node(api: Api, _: NoParams) -> Reply<NodeState> {
    api.call(v1::NodeRequest {}).await
}

/// Set the controller's time back to what its nodes' clocks say, after wrong clocks have taken it into the future.
#[utoipa::path(post, path = "/v1/cluster/reset-clock", responses((status = 200, body = Cluster)))]
pub(super) async fn reset_clock(api: Api, _: NoParams, _: NoBody) -> Reply<Cluster> {
    api.call(v1::ResetClockRequest {}).await
}

/// Read the controller's feature level, and the release that each of its nodes runs.
#[utoipa::path(get, path = "/v1/upgrade", responses((status = 200, body = Upgrade)))]
pub(super) async fn upgrade_status(api: Api, _: NoParams) -> Reply<Upgrade> {
    api.call(v1::UpgradeStatusRequest {}).await
}

/// Raise the controller to the highest feature level that its release knows. No node can go back after that.
#[utoipa::path(post, path = "/v1/upgrade/finish", responses((status = 200, body = Upgrade)))]
pub(super) async fn finish_upgrade(api: Api, _: NoParams, _: NoBody) -> Reply<Upgrade> {
    api.call(v1::FinishUpgradeRequest {}).await
}
