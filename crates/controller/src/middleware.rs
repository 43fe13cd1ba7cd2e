//! The checks that run before a request's handler: its origin, its token, and bounds on the memory of its body and its
//! reply.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    body::{Body, HttpBody},
    extract::{DefaultBodyLimit, Request, State},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
};
use bytes::BytesMut;
use futures::StreamExt;
use http::{HeaderMap, header};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use shardwright_host::bytes_holding;
use shardwright_proto::{Code, Error, MAX_REQUEST_BYTES, Rpc, access::Caller, v1::RenewRequest};
use shardwright_replica::api;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

use crate::{
    http::Refused,
    origin::Origins,
    service::{FREE_BYTES, Service, overloaded},
};

/// The memory that all request bodies share. A body of up to `FREE_BYTES` does not count.
const BODY_BUDGET_BYTES: usize = 192 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// The limit on requests in flight. Long polls count, so it must allow for the most groups that a map can have.
const MAX_REQUESTS: usize = 150_000;

struct Middleware {
    service: Arc<Service>,
    origins: Origins,
    bodies: Semaphore,
    requests: Semaphore,
}

/// `guarded` routes need a token, and find a [`Caller`] among their extensions. `open` ones need none.
pub(crate) fn protect(guarded: Router, open: Router, service: Arc<Service>, origins: Origins) -> Router {
    let bodies = Semaphore::new(BODY_BUDGET_BYTES);
    let requests = Semaphore::new(MAX_REQUESTS);
    let middleware = Arc::new(Middleware { service, origins, bodies, requests });
    let guarded =
        guarded.layer(from_fn_with_state(middleware.clone(), guard)).layer(DefaultBodyLimit::disable());
    guarded.merge(open.layer(from_fn_with_state(middleware, check_origin_only))).fallback(no_such_route)
}

fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

fn refuse(grpc: bool, error: Error) -> Response {
    if grpc { tonic::Status::from(error).into_http() } else { Refused(error).into_response() }
}

async fn no_such_route(request: Request) -> Response {
    if is_grpc(request.headers()) {
        return tonic::Status::unimplemented("the controller has no such service").into_http();
    }
    let path = shardwright_placement::excerpt(request.uri().path());
    let error = Error::new(Code::NotFound, format!("there is no route {path}"));
    refuse(false, error.with_help("GET /openapi.json lists the routes"))
}

async fn check_origin_only(
    State(middleware): State<Arc<Middleware>>,
    request: Request,
    next: Next,
) -> Response {
    match middleware.origins.check(&request) {
        Ok(()) => next.run(request).await,
        Err(error) => refuse(is_grpc(request.headers()), error),
    }
}

async fn guard(State(middleware): State<Arc<Middleware>>, request: Request, next: Next) -> Response {
    let grpc = is_grpc(request.headers());
    let mut response = middleware.pass(request, next).await.unwrap_or_else(|error| refuse(grpc, error));
    if grpc {
        api::name_leader(middleware.service.node(), response.headers_mut());
    }
    response
}

/// Counts a large reply against the budget for replies, and breaks the reply off if the budget is spent. It cannot answer
/// `overloaded` instead: that code promises that nothing was changed, and the request has already run.
fn metered(body: Body, service: &Arc<Service>) -> Body {
    if body.size_hint().upper().is_some_and(|bytes| bytes <= FREE_BYTES as u64) {
        return body;
    }
    let service = service.clone();
    Body::new(StreamBody::new(BodyStream::new(body).map(move |frame| {
        let mut frame = frame?;
        if let Some(data) = frame.data_mut().filter(|data| data.len() > FREE_BYTES) {
            let memory = service.admission.reserve_reply(data.len())?;
            *data = bytes_holding(data.clone(), memory);
        }
        Ok::<_, axum::BoxError>(frame)
    })))
}

impl Middleware {
    async fn pass(&self, request: Request, next: Next) -> Result<Response, Error> {
        self.origins.check(&request)?;
        let caller = Caller::authenticate(&self.service.tokens, request.headers())?;
        // No crowd may cost a worker its lease.
        let is_renewal = ["/renew", RenewRequest::PATH].iter().any(|end| request.uri().path().ends_with(end));
        let slot = (!is_renewal).then(|| self.requests.try_acquire()).transpose();
        let _slot = slot.map_err(|_| overloaded("requests in flight"))?;
        let (mut parts, body) = request.into_parts();
        parts.extensions.insert(caller);
        let late = |_| Error::invalid("the request's body took more than a minute to arrive");
        let (body, _memory) =
            timeout(BODY_TIMEOUT, self.read(&parts.headers, body)).await.map_err(late)??;
        let response = next.run(Request::from_parts(parts, body)).await;
        Ok(response.map(|body| metered(body, &self.service)))
    }

    /// Reads a whole body into memory. The permit is the body's share of the budget.
    async fn read(
        &self,
        headers: &HeaderMap,
        mut body: Body,
    ) -> Result<(Body, Option<SemaphorePermit<'_>>), Error> {
        let too_large = || {
            Error::new(Code::TooLarge, format!("a request may be up to {} MiB", MAX_REQUEST_BYTES >> 20))
                .with_help("split it into several")
        };
        let declared =
            headers.get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
        if declared.is_some_and(|length| length > MAX_REQUEST_BYTES as u64) {
            return Err(too_large());
        }
        let mut whole = BytesMut::new();
        let mut memory = None::<SemaphorePermit<'_>>;
        while let Some(frame) = body.frame().await {
            let frame =
                frame.map_err(|error| Error::invalid(format!("the request's body broke off: {error}")))?;
            let Ok(data) = frame.into_data() else { continue };
            if whole.len() + data.len() > MAX_REQUEST_BYTES {
                return Err(too_large());
            }
            if whole.len() + data.len() > FREE_BYTES {
                let more = self
                    .bodies
                    .try_acquire_many(data.len() as u32)
                    .map_err(|_| overloaded("large requests"))?;
                match &mut memory {
                    Some(memory) => memory.merge(more),
                    None => memory = Some(more),
                }
            }
            whole.extend_from_slice(&data);
        }
        Ok((whole.freeze().into(), memory))
    }
}
