//! The checks that run before a request's handler: its origin, its token, and bounds on the memory of its body and its
//! reply.

use std::{net::IpAddr, sync::Arc, time::Duration};

use axum::{
    Router,
    body::{Body, HttpBody},
    extract::{DefaultBodyLimit, Request, State},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
};
use bytes::{Bytes, BytesMut};
use futures::StreamExt;
use http::{HeaderMap, HeaderValue, header, uri::Authority};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use shardwright_proto::{Code, Error, MAX_REQUEST_BYTES, access::Caller};
use shardwright_replica::api;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit},
    time::timeout,
};

use crate::{http::Refused, service::Service};

/// The memory that all request bodies share. A body of up to `FREE_BODY_BYTES` does not count.
const BODY_BUDGET_BYTES: usize = 192 << 20;
const FREE_BODY_BYTES: usize = 16 << 10;
/// The memory that all replies share until their clients have read them.
const REPLY_BUDGET_BYTES: usize = 256 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// The limit on requests in flight. Long polls count, so it must allow for the most groups that a map can have.
const MAX_REQUESTS: usize = 150_000;

struct Middleware {
    service: Arc<Service>,
    names: Option<Vec<String>>,
    bodies: Semaphore,
    replies: Arc<Semaphore>,
    requests: Semaphore,
}

/// `guarded` routes need a token, and find a [`Caller`] among their extensions. `open` ones need none.
pub(crate) fn protect(
    guarded: Router,
    open: Router,
    service: Arc<Service>,
    names: Option<Vec<String>>,
) -> Router {
    let bodies = Semaphore::new(BODY_BUDGET_BYTES);
    let requests = Semaphore::new(MAX_REQUESTS);
    let middleware = Arc::new(Middleware {
        service,
        names,
        bodies,
        replies: Semaphore::new(REPLY_BUDGET_BYTES).into(),
        requests,
    });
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
    match middleware.check_origin(&request) {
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

fn overloaded(what: &str) -> Error {
    Error::new(Code::Overloaded, format!("this node has too many {what}; nothing was changed"))
        .with_help("try again")
}

/// Part of a reply, which counts against the budget until it has been sent.
struct Unsent {
    data: Bytes,
    _memory: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

/// Counts a large reply against `budget`, and breaks the reply off if the budget is spent. It cannot answer
/// `overloaded` instead: that code promises that nothing was changed, and the request has already run.
fn metered(body: Body, budget: &Arc<Semaphore>) -> Body {
    if body.size_hint().upper().is_some_and(|bytes| bytes <= FREE_BODY_BYTES as u64) {
        return body;
    }
    let budget = budget.clone();
    Body::new(StreamBody::new(BodyStream::new(body).map(move |frame| {
        let mut frame = frame?;
        if let Some(data) = frame.data_mut().filter(|data| data.len() > FREE_BODY_BYTES) {
            let memory = budget.clone().try_acquire_many_owned(data.len().min(REPLY_BUDGET_BYTES) as u32)?;
            *data = Bytes::from_owner(Unsent { data: data.clone(), _memory: memory });
        }
        Ok::<_, axum::BoxError>(frame)
    })))
}

impl Middleware {
    async fn pass(&self, request: Request, next: Next) -> Result<Response, Error> {
        self.check_origin(&request)?;
        let caller = Caller::authenticate(&self.service.tokens, request.headers())?;
        let _slot = self.requests.try_acquire().map_err(|_| overloaded("requests in flight"))?;
        let (mut parts, body) = request.into_parts();
        parts.extensions.insert(caller);
        let late = |_| Error::invalid("the request's body took more than a minute to arrive");
        let (body, _memory) =
            timeout(BODY_TIMEOUT, self.read(&parts.headers, body)).await.map_err(late)??;
        let response = next.run(Request::from_parts(parts, body)).await;
        Ok(response.map(|body| metered(body, &self.replies)))
    }

    /// A page on another origin may neither change nor read the controller.
    fn check_origin(&self, request: &Request) -> Result<(), Error> {
        let text = |name| request.headers().get(name).and_then(|value: &HeaderValue| value.to_str().ok());
        let host = request.uri().authority().map(Authority::as_str).or(text(header::HOST));
        let origin =
            text(header::ORIGIN).map(|origin| origin.split_once("://").map_or(origin, |(_, rest)| rest));
        if origin.is_some() && origin != host {
            return Err(Error::new(
                Code::Forbidden,
                "requests from a web page on another origin are refused",
            ));
        }
        let (Some(names), Some(host)) = (&self.names, host) else { return Ok(()) };
        let known = host.parse::<Authority>().is_ok_and(|authority| {
            let name = authority.host().trim_matches(['[', ']']);
            name.parse::<IpAddr>().is_ok() || names.iter().any(|known| known.eq_ignore_ascii_case(name))
        });
        if known {
            return Ok(());
        }
        Err(Error::new(Code::Forbidden, "a controller with no token answers only to its own names")
            .with_help("use its IP address or its --advertise name, or give it a token"))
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
            if whole.len() + data.len() > FREE_BODY_BYTES {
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
