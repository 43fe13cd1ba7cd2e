//! Passes a response back to its caller, and both halves of a WebSocket.

use std::sync::Arc;

use http::{Response, StatusCode, Version};
use http_body_util::BodyExt;
use hyper::{body::Incoming, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio_util::task::TaskTracker;

use crate::{
    flights::{Direction, Flight, Guarded},
    headers,
    outcome::Refusal,
    pool::Connection,
    replay::Body,
};

/// `upgrade` is the caller's, if it asked for a WebSocket.
pub(crate) fn relay(
    mut response: Response<Incoming>,
    connection: Connection,
    flight: Option<Arc<Flight>>,
    upgrade: Option<OnUpgrade>,
    tasks: &TaskTracker,
) -> Result<Response<Body>, Refusal> {
    let is_websocket = response
        .headers()
        .get(http::header::UPGRADE)
        .is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"));
    headers::strip(response.headers_mut());
    *response.version_mut() = Version::HTTP_11;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Ok(response.map(|body| {
            Guarded { body, flight, direction: Direction::Response, _held: connection }.boxed_unsync()
        }));
    }
    let caller = upgrade
        .filter(|_| is_websocket)
        .ok_or_else(|| Refusal::unknown("the server switched to a protocol that was not asked for"))?;
    let server = hyper::upgrade::on(&mut response);
    headers::ask_for_websocket(response.headers_mut());
    let tunnel = async move {
        let (caller, server) = futures::future::try_join(caller, server).await.ok()?;
        tokio::io::copy_bidirectional(&mut TokioIo::new(caller), &mut TokioIo::new(server)).await.ok()
    };
    tasks.spawn(async move {
        match flight {
            Some(flight) => flight.unless_cut(tunnel).await.flatten(),
            None => tunnel.await,
        }
    });
    Ok(response.map(|_| Body::default()))
}
