//! One attempt at one gRPC call. The client retries these, and a follower uses them to forward.

use std::error::Error as _;

use http::uri::PathAndQuery;
use prost::Message;
use shardwright_host::{Channel, NetError};
use tonic::{Request, Response, Streaming, client::Grpc, metadata::MetadataMap};
use tonic_prost::ProstCodec;

use crate::{
    error::{Code, Error},
    v1::*,
};

/// The limit on a request to the controller.
pub const MAX_REQUEST_BYTES: usize = 64 << 20;
/// The most orders in one reply.
pub const MAX_ORDERS: usize = 10_000;
/// The most failing shards in a renewal or a status.
pub const MAX_FAILING: usize = 1000;
/// What a worker may say of itself when it attaches.
pub const FEATURE_FOLLOW: &str = "follow";
pub const FEATURE_GROW: &str = "grow";
/// Its data is from a backup, and is to replace its group's.
pub const FEATURE_RESTORED: &str = "restored";
pub const FEATURE_NAMES: &str = "names";
/// The map that a new controller has.
pub const DEFAULT_MAP: &str = "default";
pub const BACKUP_PATH: &str = "/shardwright.v1.Controller/Backup";
/// Room for the largest config or routes.
const MAX_REPLY_BYTES: usize = 512 << 20;

/// The map that a request names.
pub fn map_name(text: &str) -> &str {
    if text.is_empty() { DEFAULT_MAP } else { text }
}

/// The metadata keys, and HTTP headers, of the API.
pub mod headers {
    /// In a request: who the caller says that it is, for the history.
    pub const USER: &str = "shardwright-user";
    /// In a request: a follower passed it on, so it must not be passed on again.
    pub const FORWARDED: &str = "shardwright-forwarded";
    /// In a reply or a refusal from a follower: the leader's address.
    pub const LEADER: &str = "shardwright-leader";
}

/// A request of the `Controller` service that has one reply.
pub trait Rpc: Message + Default + Clone + 'static {
    type Reply: Message + Default + 'static;
    const PATH: &'static str;
    /// Whether it may change anything.
    const WRITES: bool;

    /// Where its exactly-once id goes, if it takes one.
    fn request_id(&mut self) -> Option<&mut Option<RequestId>> {
        None
    }
}

macro_rules! rpcs {
    ($($method:literal: $request:ty => $reply:ty, writes: $writes:literal $(, id: $id:ident)?;)*) => {$(
        impl Rpc for $request {
            type Reply = $reply;
            const PATH: &'static str = concat!("/shardwright.v1.Controller/", $method);
            const WRITES: bool = $writes;

            $(fn request_id(&mut self) -> Option<&mut Option<RequestId>> {
                Some(&mut self.$id)
            })?
        }
    )*};
}

rpcs! {
    "Batch": BatchRequest => Outcome, writes: true, id: request;
    "Compact": CompactRequest => Map, writes: true, id: request;
    "CreateMap": CreateMapRequest => Map, writes: true, id: request;
    "UpdateMap": UpdateMapRequest => Map, writes: true, id: request;
    "DeleteMap": DeleteMapRequest => Map, writes: true, id: request;
    "Attach": AttachRequest => Attachment, writes: true, id: request;
    "Ack": AckRequest => Acked, writes: true, id: request;
    "Abandon": AbandonRequest => Abandoned, writes: true, id: request;
    "Retry": RetryRequest => Retried, writes: true, id: request;
    "GetPermit": PermitRequest => Permit, writes: true, id: request;
    "ReportLoads": LoadsRequest => LoadsTaken, writes: false;
    "Detach": DetachRequest => Standing, writes: true;
    "ChangeMembers": MembersRequest => Cluster, writes: true;
    "FinishUpgrade": FinishUpgradeRequest => Upgrade, writes: true;
    "ResetClock": ResetClockRequest => Cluster, writes: true;
    "GetUpgradeStatus": UpgradeStatusRequest => Upgrade, writes: false;
    "Query": QueryRequest => Config, writes: false;
    "History": HistoryRequest => HistoryPage, writes: false;
    "Diff": DiffRequest => Difference, writes: false;
    "GetMap": GetMapRequest => Map, writes: false;
    "ListMaps": ListMapsRequest => MapList, writes: false;
    "GetStatus": StatusRequest => Status, writes: false;
    "GetOverview": OverviewRequest => Overview, writes: false;
    "Locate": LocateRequest => Location, writes: false;
    "GetRoutes": RoutesRequest => Routes, writes: false;
    "Renew": RenewRequest => Standing, writes: false;
    "GetOrders": OrdersRequest => Orders, writes: false;
    "GetReports": ReportsRequest => Reports, writes: false;
    "GetCluster": ClusterRequest => Cluster, writes: false;
    "GetNode": NodeRequest => NodeState, writes: false;
    "AuditReplicas": AuditRequest => Audit, writes: false;
}

/// Why an attempt failed.
#[derive(Debug)]
pub enum CallError {
    /// A controller answered with this.
    Answered(Error),
    /// The request never left.
    NotSent(String),
    /// No answer came, but the request may have arrived.
    Lost(String),
}

impl From<tonic::Status> for CallError {
    fn from(status: tonic::Status) -> Self {
        match (Error::from_status(&status), status.source().and_then(|source| source.downcast_ref())) {
            (Some(error), _) => Self::Answered(error),
            (None, Some(NetError::NotSent(cause))) => Self::NotSent(cause.clone()),
            (None, _) if status.code() == tonic::Code::Unimplemented => Self::NotSent(
                "the server there is not a Shardwright controller, or is an older one".to_owned(),
            ),
            (None, _) => Self::Lost(status.message().to_owned()),
        }
    }
}

impl CallError {
    /// What the caller may conclude, given whether the request was a write.
    pub fn into_error(self, writes: bool) -> Error {
        match self {
            Self::Answered(error) => error,
            Self::Lost(cause) if writes => Error::new(Code::Unknown, cause),
            Self::Lost(cause) | Self::NotSent(cause) => Error::new(Code::Unavailable, cause),
        }
    }
}

/// A connection to one node.
#[derive(Clone)]
pub struct Connection(Grpc<Channel>);

impl Connection {
    pub fn new(channel: Channel) -> Self {
        Self(Grpc::new(channel).max_decoding_message_size(MAX_REPLY_BYTES))
    }

    /// A failure has metadata, as a reply does. [`CallError`] says what it means.
    pub async fn call<R: Rpc>(&self, request: R, metadata: MetadataMap) -> tonic::Result<Response<R::Reply>> {
        let request = Request::from_parts(metadata, Default::default(), request);
        self.0.clone().unary(request, PathAndQuery::from_static(R::PATH), ProstCodec::default()).await
    }

    /// Opens the stream at `path`.
    pub async fn open<R: Message + 'static, E: Message + Default + 'static>(
        &self,
        path: &'static str,
        request: R,
        metadata: MetadataMap,
    ) -> Result<Streaming<E>, CallError> {
        let request = Request::from_parts(metadata, Default::default(), request);
        let path = PathAndQuery::from_static(path);
        Ok(self.0.clone().server_streaming(request, path, ProstCodec::default()).await?.into_inner())
    }
}
