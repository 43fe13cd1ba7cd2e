//! Routes that change and read a map's configs.

use axum::response::Response;
use serde::Deserialize;
use shardwright_proto::{FromWire, model::*, v1};
use utoipa::{IntoParams, ToSchema};

use super::{
    bodies::*,
    events::{event, events},
    extract::{Api, Body, NoParams, Path, Query, Refused, Reply},
};
use crate::service;

async fn change(api: Api, map: String, params: ChangeParams, changes: Vec<Change>) -> Reply<Outcome> {
    let changes = changes.into_iter().map(Into::into).collect();
    api.call(v1::BatchRequest { map, options: Some(params.into()), request: None, changes }).await
}

macro_rules! single_changes {
    ($($(#[$doc:meta])* $name:ident: $path:literal, $body:ident => $variant:ident;)*) => {$(
        $(#[$doc])*
        #[utoipa::path(post, path = $path, params(ChangeParams), request_body = $body, responses((status = 200, body = Outcome)))]
        pub(super) async fn $name(
            api: Api,
            Path(map): Path<String>,
            Query(params): Query<ChangeParams>,
            Body(body): Body<$body>,
        ) -> Reply<Outcome> {
            change(api, map, params, vec![Change::$variant(body)]).await
        }
    )*};
}

single_changes! {
    /// Add groups, and rebalance once.
    join: "/v1/maps/{map}/join", Join => Join;
    /// Remove groups, and rebalance once.
    leave: "/v1/maps/{map}/leave", Leave => Leave;
    /// Reassign one shard and nothing else.
    move_shard: "/v1/maps/{map}/move", MoveShard => Move;
    /// End a shard's pin.
    unpin: "/v1/maps/{map}/unpin", Unpin => Unpin;
    /// Change a group's servers, weight, zone or labels.
    update: "/v1/maps/{map}/update", Update => Update;
    /// Even out the map.
    rebalance: "/v1/maps/{map}/rebalance", Rebalance => Rebalance;
    /// Add a version equal to an older one.
    revert: "/v1/maps/{map}/revert", Revert => Revert;
    /// Add and remove shards of a named map.
    shards: "/v1/maps/{map}/shards", Shards => Shards;
    /// Add, replace and remove rules for where shards may go, and rebalance once.
    rules: "/v1/maps/{map}/rules", Rules => Rules;
    /// Divide each shard. No key changes group.
    grow: "/v1/maps/{map}/grow", Grow => Grow;
}

/// Make several changes as one version, with at most one rebalance.
#[utoipa::path(post, path = "/v1/maps/{map}/batch", params(ChangeParams), request_body = Batch, responses((status = 200, body = Outcome)))]
pub(super) async fn batch(
    api: Api,
    Path(map): Path<String>,
    Query(params): Query<ChangeParams>,
    Body(body): Body<Batch>,
) -> Reply<Outcome> {
    change(api, map, params, body.changes).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ConfigParams {
    /// Absent, -1 or above the newest: the newest.
    version: Option<i64>,
}

/// Read one version.
#[utoipa::path(get, path = "/v1/maps/{map}/config", params(ConfigParams), responses((status = 200, body = Config)))]
pub(super) async fn config(
    api: Api,
    Path(map): Path<String>,
    Query(params): Query<ConfigParams>,
) -> Reply<Config> {
    api.call(v1::QueryRequest { map, version: params.version }).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct WatchParams {
    /// Absent: the newest version. A `Last-Event-ID` header overrides it.
    after: Option<u64>,
    /// Fail unless the map is of this generation.
    generation: Option<u64>,
}

/// Get a server-sent event for each version, in order.
#[utoipa::path(get, path = "/v1/maps/{map}/watch", params(WatchParams),
    responses((status = 200, body = Event, content_type = "text/event-stream")))]
pub(super) async fn watch(
    api: Api,
    Path(map): Path<String>,
    Query(params): Query<WatchParams>,
) -> Result<Response, Refused> {
    let request =
        v1::WatchRequest { map, after: api.last_event_id.or(params.after), generation: params.generation };
    let versions = service::watch_configs(&api.service, &api.caller, request).await?;
    Ok(events(api.service, versions, |version| {
        Event::from_wire(version).map(|it| event(&it, &format!("id: {}\n", it.version)))
    }))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct HistoryParams {
    /// Only versions below this one.
    before: Option<u64>,
    /// Up to 1,000. The default is 100.
    limit: Option<u32>,
    /// Only what happened to this shard.
    shard: Option<u32>,
    /// The same, by name, in a named map.
    name: Option<String>,
}

/// List versions, newest first.
#[utoipa::path(get, path = "/v1/maps/{map}/history", params(HistoryParams), responses((status = 200, body = HistoryPage)))]
pub(super) async fn history(
    api: Api,
    Path(map): Path<String>,
    Query(params): Query<HistoryParams>,
) -> Reply<HistoryPage> {
    let HistoryParams { before, limit, shard, name } = params;
    api.call(v1::HistoryRequest {
        map,
        before,
        limit: limit.unwrap_or(0),
        shard,
        name: name.unwrap_or_default(),
    })
    .await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct DiffParams {
    from: u64,
    to: u64,
}

/// Compare two versions.
#[utoipa::path(get, path = "/v1/maps/{map}/diff", params(DiffParams), responses((status = 200, body = Difference)))]
pub(super) async fn diff(
    api: Api,
    Path(map): Path<String>,
    Query(params): Query<DiffParams>,
) -> Reply<Difference> {
    api.call(v1::DiffRequest { map, from: params.from, to: params.to }).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Compact {
    before: u64,
}

/// Forget the versions before one.
#[utoipa::path(post, path = "/v1/maps/{map}/compact", request_body = Compact, responses((status = 200, body = MapInfo)))]
pub(super) async fn compact(
    api: Api,
    Path(map): Path<String>,
    _: NoParams,
    Body(body): Body<Compact>,
) -> Reply<MapInfo> {
    api.call(v1::CompactRequest { map, request: None, before: body.before }).await
}
