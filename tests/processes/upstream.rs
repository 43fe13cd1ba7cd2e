//! An HTTP server for a worker to stand in front of, which records what reaches it, and a client for the worker's port.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    body::Body,
    http::{HeaderMap, Request, Response, StatusCode},
};
use bytes::Bytes;
use futures::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::{
    body::{Frame, Incoming},
    client::conn,
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto::Builder,
};
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::sleep,
};
use tokio_util::task::AbortOnDropHandle;

#[derive(Debug, Clone)]
pub struct Seen {
    pub upstream: String,
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Seen {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |it| it.to_str().unwrap())
    }
}

/// What all of a test's upstreams have seen, in order.
pub type Journal = Arc<Mutex<Vec<Seen>>>;

/// It dies when this is dropped.
pub async fn serve(name: &str, address: &str, journal: &Journal) -> AbortOnDropHandle<()> {
    let (listener, name, journal) =
        (TcpListener::bind(address).await.unwrap(), name.to_owned(), journal.clone());
    AbortOnDropHandle::new(tokio::spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((socket, _)) = listener.accept().await {
            let (name, journal) = (name.clone(), journal.clone());
            let service = service_fn(move |request| answer(name.clone(), journal.clone(), request));
            connections.spawn(async {
                Builder::new(TokioExecutor::new())
                    .serve_connection_with_upgrades(TokioIo::new(socket), service)
                    .await
            });
        }
    }))
}

async fn answer(
    upstream: String,
    journal: Journal,
    mut request: Request<Incoming>,
) -> Result<Response<Body>, hyper::Error> {
    let response = Response::builder().header("x-upstream", &upstream).header("keep-alive", "timeout=5");
    let (path, headers) = (request.uri().path().to_owned(), request.headers().clone());
    let response = match &*path {
        "/socket" => {
            let upgrade = hyper::upgrade::on(&mut request);
            tokio::spawn(async {
                let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await.ok()?));
                tokio::io::copy(&mut from, &mut to).await.ok()
            });
            response
                .status(101)
                .header("connection", "upgrade")
                .header("upgrade", "websocket")
                .body(Body::empty())
        }
        "/events" => {
            let tick = async |event| {
                sleep(Duration::from_millis(20)).await;
                Ok::<_, Infallible>(event)
            };
            response.body(Body::from_stream(stream::repeat("data: tick\n\n").then(tick)))
        }
        "/echo.Echo/Chat" => {
            let status = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 7.into())]);
            let messages = request
                .into_body()
                .into_data_stream()
                .map(|data| Ok::<_, Infallible>(Frame::data(data.unwrap_or_default())));
            response
                .body(Body::new(StreamBody::new(messages.chain(stream::iter([Ok(Frame::trailers(status))])))))
        }
        _ => {
            let body = request.into_body().collect().await?.to_bytes();
            journal.lock().push(Seen {
                upstream: upstream.clone(),
                path: path.clone(),
                headers,
                body: body.clone(),
            });
            match &*path {
                "/hooks/prepare" if upstream == "broken" => response.status(500).body("no room".into()),
                "/hooks/acquire" if upstream == "torn" && is_torn(&journal, &body) => {
                    response.status(500).body("torn file".into())
                }
                "/hooks/release" if upstream == "fenced" => response.status(500).body("too late".into()),
                "/hooks/drop" => response.status(404).body(Body::empty()),
                "/elsewhere" => response.status(421).body(Body::empty()),
                _ => response.body(body.into()),
            }
        }
    };
    Ok(response.unwrap())
}

/// On a connection of its own. A request with an absolute target goes by HTTP/2. `None` if the port is closed.
pub async fn send(address: &str, mut request: Request<Body>) -> Option<Response<Incoming>> {
    let socket = TokioIo::new(TcpStream::connect(address).await.ok()?);
    if request.uri().scheme().is_some() {
        let (mut sender, driver) = conn::http2::handshake(TokioExecutor::new(), socket).await.unwrap();
        tokio::spawn(driver);
        return Some(sender.send_request(request).await.unwrap());
    }
    request.headers_mut().entry("host").or_insert("service".parse().unwrap());
    let (mut sender, driver) = conn::http1::handshake(socket).await.unwrap();
    tokio::spawn(driver.with_upgrades());
    Some(sender.send_request(request).await.unwrap())
}

pub async fn post(
    address: &str,
    target: &str,
    headers: &[(&str, &str)],
    body: impl Into<Body>,
) -> Option<(StatusCode, HeaderMap, String)> {
    let request =
        headers.iter().fold(Request::post(target), |request, (name, value)| request.header(*name, *value));
    let (head, body) = send(address, request.body(body.into()).unwrap()).await?.into_parts();
    Some((
        head.status,
        head.headers,
        String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap(),
    ))
}

/// Whether the order is for shard 0, which fails until `/mend` has been called.
fn is_torn(journal: &Journal, order: &[u8]) -> bool {
    serde_json::from_slice::<serde_json::Value>(order).unwrap()["shard"] == 0
        && journal.lock().iter().all(|it| it.path != "/mend")
}
