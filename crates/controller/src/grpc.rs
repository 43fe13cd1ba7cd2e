//! The gRPC API. Each method passes its request to `service`.

use std::sync::Arc;

use async_trait::async_trait;
use axum::Router;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use shardwright_proto::{
    Code, Error, MAX_REQUEST_BYTES,
    access::Caller,
    v1::{
        change::{self, Kind},
        controller_server::{Controller, ControllerServer},
        *,
    },
};
use tonic::{Request, Response, server::NamedService};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse,
    health_check_response::ServingStatus,
    health_server::{Health as HealthService, HealthServer},
};

use crate::service::{self, Handle, Service, SharedEvent};

type Reply<T> = Result<Response<T>, tonic::Status>;
type Stream<T> = BoxStream<'static, Result<T, tonic::Status>>;

struct Grpc(Arc<Service>);

fn route<S>(service: S) -> Router
where
    S: NamedService + Clone + Send + Sync + 'static,
    S: tower::Service<axum::extract::Request, Error = std::convert::Infallible, Future: Send>,
    S::Response: axum::response::IntoResponse,
{
    Router::new().route_service(&format!("/{}/{{method}}", S::NAME), service)
}

pub(crate) fn api(service: Arc<Service>) -> Router {
    route(ControllerServer::new(Grpc(service)).max_decoding_message_size(MAX_REQUEST_BYTES))
}

/// Health and reflection.
pub(crate) fn standard_services(service: Arc<Service>) -> Router {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(REFLECTION)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let built = "the descriptors were compiled with the program";
    route(HealthServer::new(Grpc(service)))
        .merge(route(reflection().build_v1().expect(built)))
        .merge(route(reflection().build_v1alpha().expect(built)))
}

/// Separates a request into its message and the caller that the middleware authenticated.
fn split<T>(request: Request<T>) -> Result<(Caller, T), Error> {
    let (_, mut extensions, message) = request.into_parts();
    let caller =
        extensions.remove().ok_or_else(|| Error::new(Code::Unauthenticated, "the caller is not known"))?;
    Ok((caller, message))
}

impl Grpc {
    async fn call<R: Handle>(&self, request: Request<R>) -> Reply<R::Reply> {
        let (caller, message) = split(request)?;
        Ok(Response::new(self.0.call(&caller, message).await?))
    }

    fn copies<T: Clone + Send + Sync + 'static>(
        &self,
        events: impl futures::Stream<Item = Result<Arc<SharedEvent<T>>, Error>> + Send + 'static,
    ) -> Response<Stream<T>> {
        let service = self.0.clone();
        let copy = move |event: Arc<SharedEvent<T>>| {
            let service = service.clone();
            async move { event.copy(&service.admission).await }
        };
        Response::new(events.and_then(copy).err_into().boxed())
    }
}

/// Each plain method is a call to the service, and each single change is a batch of one.
macro_rules! controller {
    (
        plain { $($method:ident($request:ty) -> $reply:ty;)* }
        changes { $($change:ident($single:ident { $($field:ident),* }) => $kind:expr;)* }
    ) => {
        #[async_trait]
        impl Controller for Grpc {
            type WatchStream = Stream<Event>;
            type WatchRoutesStream = Stream<RoutesEvent>;
            type BackupStream = Stream<BackupChunk>;

            $(async fn $method(&self, request: Request<$request>) -> Reply<$reply> {
                self.call(request).await
            })*

            $(async fn $change(&self, single: Request<$single>) -> Reply<Outcome> {
                self.call(single.map(|$single { map, options, request, $($field),* }| {
                    BatchRequest { map, options, request, changes: vec![Change { kind: Some($kind) }] }
                }))
                .await
            })*

            async fn watch(&self, request: Request<WatchRequest>) -> Reply<Stream<Event>> {
                let (caller, request) = split(request)?;
                Ok(self.copies(service::watch_configs(&self.0, &caller, request).await?))
            }

            async fn backup(&self, request: Request<BackupRequest>) -> Reply<Stream<BackupChunk>> {
                let (caller, _) = split(request)?;
                Ok(Response::new(service::backup(&self.0, &caller).await?.err_into().boxed()))
            }

            async fn watch_routes(&self, request: Request<RoutesRequest>) -> Reply<Stream<RoutesEvent>> {
                let (caller, request) = split(request)?;
                Ok(self.copies(service::watch_routes(&self.0, &caller, request).await?))
            }
        }
    };
}

controller! {
    plain {
        batch(BatchRequest) -> Outcome;
        query(QueryRequest) -> Config;
        history(HistoryRequest) -> HistoryPage;
        diff(DiffRequest) -> Difference;
        compact(CompactRequest) -> Map;
        create_map(CreateMapRequest) -> Map;
        update_map(UpdateMapRequest) -> Map;
        delete_map(DeleteMapRequest) -> Map;
        get_map(GetMapRequest) -> Map;
        list_maps(ListMapsRequest) -> MapList;
        get_status(StatusRequest) -> Status;
        get_overview(OverviewRequest) -> Overview;
        retry(RetryRequest) -> Retried;
        get_permit(PermitRequest) -> Permit;
        report_loads(LoadsRequest) -> LoadsTaken;
        locate(LocateRequest) -> Location;
        get_routes(RoutesRequest) -> Routes;
        attach(AttachRequest) -> Attachment;
        renew(RenewRequest) -> Standing;
        get_orders(OrdersRequest) -> Orders;
        ack(AckRequest) -> Acked;
        detach(DetachRequest) -> Standing;
        get_reports(ReportsRequest) -> Reports;
        abandon(AbandonRequest) -> Abandoned;
        get_cluster(ClusterRequest) -> Cluster;
        get_node(NodeRequest) -> NodeState;
        change_members(MembersRequest) -> Cluster;
        audit_replicas(AuditRequest) -> Audit;
        get_upgrade_status(UpgradeStatusRequest) -> Upgrade;
        finish_upgrade(FinishUpgradeRequest) -> Upgrade;
        reset_clock(ResetClockRequest) -> Cluster;
    }
    changes {
        join(JoinRequest { groups }) => Kind::Join(change::Join { groups });
        leave(LeaveRequest { groups }) => Kind::Leave(change::Leave { groups });
        r#move(MoveRequest { shard, group, pin, name }) => Kind::Move(change::Move { shard, group, pin, name });
        update(UpdateRequest { group, weight, servers, zone, labels }) => Kind::Update(change::Update { group, weight, servers, zone, labels });
        change_shards(ShardsRequest { add, remove, group }) => Kind::Shards(change::Shards { add, remove, group });
        rebalance(RebalanceRequest {}) => Kind::Rebalance(change::Rebalance {});
        change_rules(RulesRequest { add, remove }) => Kind::Rules(change::Rules { add, remove });
        grow(GrowRequest { shards }) => Kind::Grow(shards);
        revert(RevertRequest { version }) => Kind::Revert(version);
    }
}

impl Grpc {
    fn serving(service: &Service, name: &str) -> HealthCheckResponse {
        let status = match name {
            "" | ControllerServer::<Self>::NAME if service.check_ready().is_ok() => ServingStatus::Serving,
            "" | ControllerServer::<Self>::NAME => ServingStatus::NotServing,
            _ => ServingStatus::ServiceUnknown,
        };
        HealthCheckResponse { status: status.into() }
    }
}

#[async_trait]
impl HealthService for Grpc {
    type WatchStream = Stream<HealthCheckResponse>;

    async fn check(&self, request: Request<HealthCheckRequest>) -> Reply<HealthCheckResponse> {
        match Self::serving(&self.0, &request.get_ref().service) {
            unknown if unknown.status() == ServingStatus::ServiceUnknown => {
                Err(tonic::Status::not_found("no such service"))
            }
            health => Ok(Response::new(health)),
        }
    }

    async fn watch(&self, request: Request<HealthCheckRequest>) -> Reply<Self::WatchStream> {
        let mut status = self.0.node().watch_status();
        status.mark_changed();
        let start = (self.0.clone(), request.into_inner().service, status);
        let changes = futures::stream::unfold(start, |(service, name, mut status)| async move {
            service.closing.run_until_cancelled(status.changed()).await?.ok()?;
            Some((Ok(Self::serving(&service, &name)), (service, name, status)))
        });
        Ok(Response::new(changes.boxed()))
    }
}
