//! The client side of gRPC: one HTTP/2 connection, reopened when it breaks.

use std::{error::Error, time::Duration};

use async_trait::async_trait;
use http::{Request, Response, Uri};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::sync::Mutex;
use tonic::body::Body;

use super::security::Security;
use crate::channel::{Exchange, NetError};

/// Pings find a server that is stopped or cut off while a watch waits on it.
const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Http2 {
    address: String,
    security: Security,
    connection: Mutex<Option<SendRequest<Body>>>,
}

impl Http2 {
    pub fn new(address: &str, security: Security) -> Self {
        Self { address: address.to_owned(), security, connection: Mutex::new(None) }
    }

    async fn sender(&self) -> Result<SendRequest<Body>, Box<dyn Error + Send + Sync>> {
        let mut connection = self.connection.lock().await;
        if let Some(sender) = connection.as_ref().filter(|sender| !sender.is_closed()) {
            return Ok(sender.clone());
        }
        let stream = self.security.connect_http2(&self.address).await?;
        let (sender, driver) = Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .handshake(TokioIo::new(stream))
            .await?;
        tokio::spawn(driver);
        Ok(connection.insert(sender).clone())
    }
}

#[async_trait]
impl Exchange for Http2 {
    async fn send(&self, mut request: Request<Body>) -> Result<Response<Body>, NetError> {
        let not_sent =
            |error: &dyn Error| NetError::NotSent(format!("cannot reach {}: {error}", self.address));
        let scheme = if self.security.tls.is_some() { "https" } else { "http" };
        let uri = Uri::builder().scheme(scheme).authority(self.address.as_str());
        *request.uri_mut() = uri.path_and_query(request.uri().path()).build().map_err(|e| not_sent(&e))?;

        let mut sender = self.sender().await.map_err(|error| not_sent(&*error))?;
        match sender.try_send_request(request).await {
            Ok(response) => Ok(response.map(Body::new)),
            Err(mut failure) => Err(match failure.take_message() {
                Some(_) => not_sent(failure.error()),
                None => {
                    NetError::Broken(format!("lost the connection to {}: {}", self.address, failure.error()))
                }
            }),
        }
    }
}
