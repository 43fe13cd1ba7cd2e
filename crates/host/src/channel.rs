//! The connection that gRPC calls travel on.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::BoxFuture;
use http::{Request, Response};
use tonic::body::Body;

/// Why a request got no response. Retrying safely depends on telling these apart.
#[derive(Debug, thiserror::Error)]
pub enum NetError {
    /// The request never left this process.
    #[error("{0}")]
    NotSent(String),
    /// The server may have received it.
    #[error("{0}")]
    Broken(String),
}

/// Carries HTTP requests to one server.
#[async_trait]
pub trait Exchange: Send + Sync + 'static {
    async fn send(&self, request: Request<Body>) -> Result<Response<Body>, NetError>;
}

/// An [`Exchange`] in the form that tonic's clients take.
#[derive(Clone)]
pub struct Channel(Arc<dyn Exchange>);

impl Channel {
    pub fn new(exchange: impl Exchange) -> Self {
        Self(Arc::new(exchange))
    }
}

impl tower::Service<Request<Body>> for Channel {
    type Response = Response<Body>;
    type Error = NetError;
    type Future = BoxFuture<'static, Result<Response<Body>, NetError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), NetError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let exchange = self.0.clone();
        Box::pin(async move { exchange.send(request).await })
    }
}

struct Holding<G> {
    bytes: Bytes,
    _guard: G,
}

impl<G> AsRef<[u8]> for Holding<G> {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Keeps `guard`, such as a part of a memory budget, until the last of `bytes` has been sent.
pub fn bytes_holding(bytes: Bytes, guard: impl Send + 'static) -> Bytes {
    Bytes::from_owner(Holding { bytes, _guard: guard })
}
