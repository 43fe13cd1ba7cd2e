//! Connections to the upstream and to other workers.

use std::{collections::HashMap, fmt, io, mem, str::FromStr, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{
    HeaderValue, Method, Request, Response, StatusCode, Uri, Version,
    header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HOST, TRANSFER_ENCODING},
};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::{Body as _, Incoming},
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use shardwright_host::net::{Address, Security};
use tokio::time::{Instant, sleep};

use crate::replay::{Body, SHORT_BYTES};

/// A server closes an idle connection after as little as 2 s. A request that crossed that could not be sent again.
const MAX_IDLE: Duration = Duration::from_secs(1);
/// How many requests share an HTTP/2 connection. Servers should allow at least so many, and one past their limit would wait.
const MAX_STREAMS: usize = 100;
const MAX_ERROR_BYTES: usize = 2000;

/// The server that a worker stands in front of.
#[derive(Debug, Clone)]
pub struct Upstream {
    pub address: Arc<str>,
    /// It takes only HTTP/2. Otherwise only gRPC goes to it that way.
    pub is_http2: bool,
}

impl FromStr for Upstream {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_ascii_lowercase();
        let bare = text.strip_prefix("h2c://");
        let address = bare.unwrap_or(&text).parse::<Address>();
        let address = address.map_err(|_| "write http://HOST:PORT, or h2c://HOST:PORT for a server that takes only HTTP/2, with no path")?;
        Ok(Self { address: address.to_string().into(), is_http2: bare.is_some() })
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.address)
    }
}

#[derive(Debug)]
pub enum CallError {
    /// No connection took the request.
    NotSent(io::Error),
    Broken(hyper::Error),
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotSent(error) => write!(f, "cannot connect: {error}"),
            Self::Broken(error) => error.fmt(f),
        }
    }
}

#[derive(Default)]
struct Open {
    /// The one that was used last is last.
    idle: Vec<(http1::SendRequest<Body>, Instant)>,
    /// Each request that uses one holds a reference to it.
    shared: Vec<Arc<http2::SendRequest<Body>>>,
}

pub(crate) struct Pool {
    security: Security,
    open: Mutex<HashMap<Arc<str>, Open>>,
}

enum Sender {
    One(http1::SendRequest<Body>),
    Two(Arc<http2::SendRequest<Body>>),
}

/// A connection that is in use. Dropping it gives it back.
pub(crate) struct Connection {
    pool: Arc<Pool>,
    address: Arc<str>,
    sender: Option<Sender>,
}

impl Pool {
    pub fn new(security: Security) -> Arc<Self> {
        Arc::new(Self { security, open: Mutex::default() })
    }

    pub async fn connect(self: &Arc<Self>, address: &Arc<str>, is_http2: bool) -> io::Result<Connection> {
        let sender = match self.reuse(address, is_http2) {
            Some(sender) => sender,
            None => Box::pin(self.dial(address, is_http2)).await?,
        };
        Ok(Connection { pool: self.clone(), address: address.clone(), sender: Some(sender) })
    }

    fn reuse(&self, address: &str, is_http2: bool) -> Option<Sender> {
        let mut all = self.open.lock();
        let open = all.get_mut(address)?;
        if is_http2 {
            let has_room =
                |it: &&Arc<http2::SendRequest<_>>| !it.is_closed() && Arc::strong_count(it) <= MAX_STREAMS;
            return open.shared.iter().find(has_room).cloned().map(Sender::Two);
        }
        let place = open.idle.iter().rposition(|(sender, _)| sender.is_ready())?;
        let (sender, since) = open.idle.remove(place);
        (since.elapsed() < MAX_IDLE).then_some(Sender::One(sender))
    }

    async fn dial(&self, address: &Arc<str>, is_http2: bool) -> io::Result<Sender> {
        if is_http2 {
            let stream = TokioIo::new(self.security.connect_http2(address).await?);
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder
                .max_send_buf_size(SHORT_BYTES)
                .initial_stream_window_size(1 << 20)
                .initial_connection_window_size(1 << 30);
            let (sender, driver) = builder.handshake(stream).await.map_err(io::Error::other)?;
            tokio::spawn(driver);
            let sender = Arc::new(sender);
            self.open.lock().entry(address.clone()).or_default().shared.push(sender.clone());
            return Ok(Sender::Two(sender));
        }
        let stream = TokioIo::new(self.security.connect(address).await?);
        let (sender, driver) =
            http1::Builder::new().writev(false).handshake(stream).await.map_err(io::Error::other)?;
        tokio::spawn(driver.with_upgrades());
        Ok(Sender::One(sender))
    }

    /// It never returns.
    pub async fn close_idle(&self) {
        loop {
            sleep(MAX_IDLE).await;
            self.open.lock().retain(|_, open| {
                open.idle.retain(|(_, since)| since.elapsed() < MAX_IDLE);
                let mut is_first = true;
                open.shared
                    .retain(|it| !it.is_closed() && (mem::take(&mut is_first) || Arc::strong_count(it) > 1));
                !open.idle.is_empty() || !open.shared.is_empty()
            });
        }
    }
}

impl Connection {
    /// `request` is in the form of HTTP/1.1.
    pub async fn send(&mut self, mut request: Request<Body>) -> Result<Response<Incoming>, CallError> {
        let is_http2 = matches!(self.sender, Some(Sender::Two(_)));
        if is_http2 {
            let scheme = if self.pool.security.tls.is_some() { "https" } else { "http" };
            let host = request.headers_mut().remove(HOST).unwrap_or(HeaderValue::from_static("localhost"));
            let target = request.uri().path_and_query().map_or("/", |it| it.as_str());
            let uri = Uri::builder().scheme(scheme).authority(host.as_bytes()).path_and_query(target).build();
            (*request.uri_mut(), *request.version_mut()) =
                (uri.map_err(|it| CallError::NotSent(io::Error::other(it)))?, Version::HTTP_2);
            request.headers_mut().remove(CONNECTION);
        } else if !request.body().is_end_stream() && !request.headers().contains_key(CONTENT_LENGTH) {
            request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        for is_last in [false, true] {
            let sent = match &mut self.sender {
                Some(Sender::One(sender)) => sender.try_send_request(request).await,
                Some(Sender::Two(sender)) => {
                    http2::SendRequest::clone(sender).try_send_request(request).await
                }
                None => break,
            };
            let mut failure = match sent {
                Ok(response) => return Ok(response),
                Err(failure) => failure,
            };
            self.sender = None;
            request = failure.take_message().ok_or_else(|| CallError::Broken(failure.into_error()))?;
            if !is_last {
                self.sender = Some(
                    Box::pin(self.pool.dial(&self.address, is_http2)).await.map_err(CallError::NotSent)?,
                );
            }
        }
        Err(CallError::NotSent(io::ErrorKind::ConnectionReset.into()))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(Sender::One(sender)) = self.sender.take() {
            self.pool
                .open
                .lock()
                .entry(self.address.clone())
                .or_default()
                .idle
                .push((sender, Instant::now()));
        }
    }
}

/// Makes a worker's own requests to its upstream.
pub struct Caller {
    pub upstream: Upstream,
    pool: Arc<Pool>,
}

impl Caller {
    pub fn new(upstream: Upstream) -> Self {
        Self { upstream, pool: Pool::new(Security::client(None)) }
    }

    /// POSTs `json`, or else GETs. Gives the start of the reply's body too.
    pub async fn call(&self, path: &str, json: Option<String>) -> Result<(StatusCode, String), CallError> {
        let Upstream { address, is_http2 } = &self.upstream;
        let request = Request::builder().uri(path).header(HOST, &**address);
        let request = match json {
            Some(json) => request
                .method(Method::POST)
                .header(CONTENT_TYPE, "application/json")
                .header(CONTENT_LENGTH, json.len())
                .body(Full::new(Bytes::from(json)).map_err(Into::into).boxed_unsync()),
            None => request.body(Body::default()),
        };
        let request = request.map_err(|error| CallError::NotSent(io::Error::other(error)))?;
        let mut connection = self.pool.connect(address, *is_http2).await.map_err(CallError::NotSent)?;
        let (head, mut body) = connection.send(request).await?.into_parts();
        // These are rare, so their connections are not kept.
        connection.sender = None;
        let mut text = Vec::new();
        while text.len() < MAX_ERROR_BYTES
            && let Some(frame) = body.frame().await
        {
            text.extend(frame.map_err(CallError::Broken)?.into_data().unwrap_or_default());
        }
        Ok((head.status, String::from_utf8_lossy(&text).trim().to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures::stream;
    use http_body_util::StreamBody;
    use hyper::{body::Frame, server::conn::http2::Builder, service::service_fn};
    use tokio::{net::TcpListener, time::timeout};

    use super::*;

    #[tokio::test]
    async fn a_call_is_answered_however_many_streams_are_open_to_its_server() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address: Arc<str> = listener.local_addr().unwrap().to_string().into();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let endless = service_fn(async |_| {
                    let body = StreamBody::new(stream::pending::<Result<Frame<Bytes>, Infallible>>());
                    Ok::<_, Infallible>(Response::new(body))
                });
                let mut builder = Builder::new(TokioExecutor::new());
                tokio::spawn(
                    builder.max_concurrent_streams(100).serve_connection(TokioIo::new(socket), endless),
                );
            }
        });
        let (pool, mut streams) = (Pool::new(Security::client(None)), Vec::new());
        for _ in 0..250 {
            let mut connection = pool.connect(&address, true).await.unwrap();
            let response = timeout(Duration::from_secs(30), connection.send(Request::default())).await;
            streams.push((response.expect("it waits for a stream").unwrap(), connection));
        }
        assert_eq!(pool.open.lock()[&address].shared.len(), 3);
    }
}
