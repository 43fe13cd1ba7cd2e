//! The worker protocol's routes. `docs/worker-protocol.md` has the rules.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use shardwright_proto::{FEATURE_NAMES, model::*, v1};
use utoipa::{IntoParams, ToSchema};

use super::{
    bodies::ShardId,
    extract::{Api, Body, NoParams, Path, Query, Reply},
};
use crate::service::MAX_REPORT_BYTES;

type GroupPath = Path<(String, String)>;

#[derive(Deserialize, ToSchema, Default)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Attach {
    servers: Vec<String>,
    weight: Option<u32>,
    /// This process was attached before, and its lease lapsed.
    resume: bool,
    /// Durable maps: names the group's data.
    identity: String,
    /// Durable maps: the id of the map that the data belongs to.
    map_id: u64,
    /// Durable maps: the shards that the group has and has not released.
    holdings: Vec<Holding>,
    /// If absent, the group keeps the zone that it has.
    zone: String,
    /// "follow" if the process can keep warm copies, and "grow" if it can divide its shards.
    features: Vec<String>,
    /// If there are none, the group keeps the labels that it has.
    labels: BTreeMap<String, String>,
    /// Durable maps: the number of shards that `holdings` go by, if that may not be the map's.
    shards: u32,
}

/// Become the group's process.
#[utoipa::path(post, path = "/v1/maps/{map}/groups/{group}/attach", request_body = Attach, responses((status = 200, body = Attachment)))]
pub(super) async fn attach(
    api: Api,
    Path((map, group)): GroupPath,
    _: NoParams,
    Body(body): Body<Attach>,
) -> Reply<Attachment> {
    let Attach { servers, weight, resume, identity, map_id, holdings, zone, mut features, labels, shards } =
        body;
    // Only older gRPC clients lack named shards, so a worker over HTTP always gets that feature.
    if api.service.state.local().state.map(&map).is_ok_and(|map| map.info.named) {
        features.push(FEATURE_NAMES.to_owned());
    }
    let holdings = holdings
        .iter()
        .map(|it| v1::Holding {
            shard: it.shard,
            epoch: it.epoch,
            name: it.name.as_ref().map(ToString::to_string).unwrap_or_default(),
        })
        .collect();
    api.call(v1::AttachRequest {
        map,
        group,
        request: None,
        servers,
        weight,
        resume,
        identity,
        map_id,
        holdings,
        zone,
        features,
        labels,
        shards,
    })
    .await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Renew {
    incarnation: u64,
    /// Up to 4 KiB of anything, for status and for other workers.
    #[schema(value_type = Option<Object>)]
    report: Option<Box<RawValue>>,
    /// Every shard that the process holds and cannot serve now.
    #[serde(default)]
    failing: Vec<ShardFailure>,
    /// The loads of shards that the process holds, by number, or by name in a named map.
    #[serde(default)]
    loads: BTreeMap<String, u32>,
}

fn shard_loads(loads: BTreeMap<String, u32>) -> Vec<v1::ShardLoad> {
    loads.into_iter().map(|(name, load)| v1::ShardLoad { shard: u32::MAX, load, name }).collect()
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ShardFailure {
    shard: u32,
    /// The epoch at which it is held.
    epoch: u64,
    error: String,
    /// How many attempts in a row have failed.
    #[serde(default)]
    attempts: u32,
}

/// A report's size counts without its spaces. One that is far too large is not parsed, and is passed on only to be dropped.
fn compact(report: &RawValue) -> String {
    let parsed = (report.get().len() <= 16 * MAX_REPORT_BYTES)
        .then(|| serde_json::from_str::<Value>(report.get()).ok());
    parsed.flatten().map_or_else(|| " ".repeat(MAX_REPORT_BYTES + 1), |report| report.to_string())
}

/// Extend the lease.
#[utoipa::path(post, path = "/v1/maps/{map}/groups/{group}/renew", request_body = Renew, responses((status = 200, body = Standing)))]
pub(super) async fn renew(
    api: Api,
    Path((map, group)): GroupPath,
    _: NoParams,
    Body(body): Body<Renew>,
) -> Reply<Standing> {
    let report = body.report.as_deref().map(compact).unwrap_or_default();
    let failure =
        |ShardFailure { shard, epoch, error, attempts }| v1::ShardFailure { shard, epoch, error, attempts };
    let failing = body.failing.into_iter().map(failure).collect();
    api.call(v1::RenewRequest {
        map,
        group,
        incarnation: body.incarnation,
        report,
        failing,
        loads: shard_loads(body.loads),
        ..Default::default()
    })
    .await
}

#[derive(Deserialize, IntoParams, Default)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct OrdersParams {
    /// Absent for a script or an observer.
    incarnation: Option<u64>,
    /// From the last reply. Absent: every pending order.
    cursor: Option<u64>,
    /// How long to wait for an order or a change of place; at most 60,000.
    wait_ms: Option<u64>,
    /// The place in the last reply.
    place: Option<Place>,
}

impl OrdersParams {
    fn request(self, map: String, group: String) -> v1::OrdersRequest {
        let [incarnation, cursor, wait_ms] =
            [self.incarnation, self.cursor, self.wait_ms].map(Option::unwrap_or_default);
        v1::OrdersRequest { map, group, incarnation, cursor, wait_ms, place: self.place.map(Into::into) }
    }
}

/// Wait for the group's orders.
#[utoipa::path(get, path = "/v1/maps/{map}/groups/{group}/orders", params(OrdersParams), responses((status = 200, body = Orders)))]
pub(super) async fn orders(
    api: Api,
    Path((map, group)): GroupPath,
    Query(params): Query<OrdersParams>,
) -> Reply<Orders> {
    api.call(params.request(map, group)).await
}

/// List the pending orders of all groups.
#[utoipa::path(get, path = "/v1/maps/{map}/orders", params(OrdersParams), responses((status = 200, body = Orders)))]
pub(super) async fn all_orders(
    api: Api,
    Path(map): Path<String>,
    Query(params): Query<OrdersParams>,
) -> Reply<Orders> {
    api.call(params.request(map, String::new())).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Ack {
    shard: u32,
    epoch: u64,
    step: Step,
    /// Present if the step failed.
    error: Option<String>,
    /// The order's own.
    shards: Option<u32>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Acks {
    /// Absent for a script.
    #[serde(default)]
    incarnation: u64,
    acks: Vec<Ack>,
}

/// Report orders as done or failed.
#[utoipa::path(post, path = "/v1/maps/{map}/groups/{group}/ack", request_body = Acks, responses((status = 200, body = Acked)))]
pub(super) async fn ack(
    api: Api,
    Path((map, group)): GroupPath,
    _: NoParams,
    Body(body): Body<Acks>,
) -> Reply<Acked> {
    let ack = |Ack { shard, epoch, step, error, shards }| v1::Ack {
        shard,
        epoch,
        step: step.into(),
        error,
        shards,
    };
    let acks = body.acks.into_iter().map(ack).collect();
    api.call(v1::AckRequest { map, group, incarnation: body.incarnation, acks, request: None }).await
}

#[derive(Deserialize, ToSchema, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum DetachMode {
    Leave,
    Restart,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Detach {
    incarnation: u64,
    mode: DetachMode,
}

/// Start leaving the map, or end the incarnation for a restart.
#[utoipa::path(post, path = "/v1/maps/{map}/groups/{group}/detach", request_body = Detach, responses((status = 200, body = Standing)))]
pub(super) async fn detach(
    api: Api,
    Path((map, group)): GroupPath,
    _: NoParams,
    Body(body): Body<Detach>,
) -> Reply<Standing> {
    api.call(v1::DetachRequest {
        map,
        group,
        incarnation: body.incarnation,
        restart: body.mode == DetachMode::Restart,
    })
    .await
}

#[derive(Deserialize, ToSchema, Default)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Abandon {
    /// Without this, the reply says what would happen and nothing does.
    accept_data_loss: bool,
    reason: String,
}

/// Give up on a group of a durable map, and on the data that only it has.
#[utoipa::path(post, path = "/v1/maps/{map}/groups/{group}/abandon", request_body = Abandon, responses((status = 200, body = Abandoned)))]
pub(super) async fn abandon(
    api: Api,
    Path((map, group)): GroupPath,
    _: NoParams,
    Body(body): Body<Abandon>,
) -> Reply<Abandoned> {
    let Abandon { accept_data_loss, reason } = body;
    api.call(v1::AbandonRequest { map, group, request: None, accept_data_loss, reason }).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ReportsParams {
    /// From the last reply. Absent: every report.
    cursor: Option<u64>,
    /// How long to wait for a new one; at most 60,000.
    wait_ms: Option<u64>,
}

/// Read what workers have published with their renewals.
#[utoipa::path(get, path = "/v1/maps/{map}/reports", params(ReportsParams), responses((status = 200, body = Reports)))]
pub(super) async fn reports(
    api: Api,
    Path(map): Path<String>,
    Query(params): Query<ReportsParams>,
) -> Reply<Reports> {
    api.call(v1::ReportsRequest {
        map,
        cursor: params.cursor.unwrap_or(0),
        wait_ms: params.wait_ms.unwrap_or(0),
    })
    .await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Retry {
    shard: ShardId,
}

/// Forget a shard's failures, and grant it again at once if it is parked.
#[utoipa::path(post, path = "/v1/maps/{map}/retry", request_body = Retry, responses((status = 200, body = Retried)))]
pub(super) async fn retry(
    api: Api,
    Path(map): Path<String>,
    _: NoParams,
    Body(body): Body<Retry>,
) -> Reply<Retried> {
    let (shard, name) = body.shard.into_fields();
    api.call(v1::RetryRequest { map, request: None, shard, name }).await
}

#[derive(Deserialize, ToSchema, Default)]
#[serde(default, deny_unknown_fields)]
pub(super) struct AskPermit {
    /// When the permit ends if the group is not ready again by then. 0 means 10 minutes.
    timeout_ms: u64,
    /// Give the group's permit back instead.
    cancel: bool,
}

/// Ask whether a group may restart now.
#[utoipa::path(post, path = "/v1/maps/{map}/groups/{group}/permit", request_body = AskPermit, responses((status = 200, body = Permit)))]
pub(super) async fn permit(
    api: Api,
    Path((map, group)): GroupPath,
    _: NoParams,
    Body(AskPermit { timeout_ms, cancel }): Body<AskPermit>,
) -> Reply<Permit> {
    api.call(v1::PermitRequest { map, request: None, group, timeout_ms, cancel }).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Loads {
    /// A rate for each shard, by number, or by name in a named map.
    loads: BTreeMap<String, u32>,
}

/// Report the loads of shards.
#[utoipa::path(post, path = "/v1/maps/{map}/loads", request_body = Loads, responses((status = 200, body = LoadsTaken)))]
pub(super) async fn loads(
    api: Api,
    Path(map): Path<String>,
    _: NoParams,
    Body(body): Body<Loads>,
) -> Reply<LoadsTaken> {
    api.call(v1::LoadsRequest { map, loads: shard_loads(body.loads) }).await
}
