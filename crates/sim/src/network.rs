//! Carries requests and replies between processes, and loses, delays and duplicates them as the world's faults say.

use std::{io, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream;
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use shardwright_host::{Exchange, NetError};
use tokio::{sync::mpsc, time::sleep};
use tonic::body::Body;
use tower::ServiceExt;

use crate::world::{Listener, World};

/// How long a stream may take to notice a partition. It stands in for HTTP/2's pings.
const STREAM_PATIENCE: Duration = Duration::from_millis(500);
/// The longest that a client's connection can be dead before its pings show that.
const FAILED_PING: Duration = Duration::from_secs(5);
const DUPLICATE_DELAY_MS: u64 = 2000;

/// A connection from one process to whatever listens at an address.
#[derive(Clone)]
pub(crate) struct Link {
    pub world: World,
    pub from: String,
    pub address: String,
}

impl Link {
    /// Waits for as long as a message takes, and tells whether it arrives.
    async fn carry(&self, from: &str, to: &str) -> bool {
        let faults = *self.world.0.faults.lock();
        sleep(Duration::from_millis(1 + self.world.pick(0..=faults.delay.as_millis() as u64))).await;
        self.world.record(&[from.as_bytes(), to.as_bytes()]);
        !self.world.is_cut(from, to) && !self.world.chance(faults.loss)
    }

    /// What the caller sees of a lost message: a broken connection, at once or after `silence`.
    async fn lost(&self, silence: Duration) -> NetError {
        if self.world.chance(0.5) {
            sleep(silence).await;
        }
        NetError::Broken("the connection was reset".to_owned())
    }

    /// One request and its reply. The request is handled even if the caller has stopped waiting.
    async fn exchange<T, F>(
        &self,
        silence: Duration,
        handle: impl Fn(Listener) -> F + Send + Sync + Clone + 'static,
    ) -> Result<T, NetError>
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        let listener = self.world.0.listeners.lock().get(&self.address).filter(|it| !(it.is_dead)()).cloned();
        let Some(listener) = listener else {
            sleep(Duration::from_millis(1)).await;
            return Err(NetError::NotSent(format!("{} refused the connection", self.address)));
        };
        let deliver = |after_ms| {
            let link = self.clone();
            let listener = listener.clone();
            let handle = handle.clone();
            tokio::spawn(async move {
                if after_ms > 0 {
                    sleep(Duration::from_millis(after_ms)).await;
                }
                let Listener { name, host, is_dead, .. } = listener.clone();
                (link.carry(&link.from, &name).await && !is_dead()).then_some(())?;
                let reply = host.spawn(handle(listener)).await.ok()?;
                link.carry(&name, &link.from).await.then_some(reply)
            })
        };
        let duplication = self.world.0.faults.lock().duplication;
        if self.world.chance(duplication) {
            deliver(self.world.pick(1..DUPLICATE_DELAY_MS));
        }
        match deliver(0).await {
            Ok(Some(reply)) => Ok(reply),
            _ => Err(self.lost(silence).await),
        }
    }

    pub async fn call_peer(&self, request: Bytes) -> io::Result<Bytes> {
        self.world.record(&[&request]);
        let handle = move |listener: Listener| {
            let request = request.clone();
            async move { listener.peers.answer(request).await }
        };
        self.exchange(Duration::MAX, handle).await.map_err(io::Error::other)?
    }

    /// Passes a response's body on from inside the server's process, so that it ends with that process.
    fn relay(self, listener: &Listener, mut body: axum::body::Body) -> Body {
        let (frames, received) = mpsc::channel(1);
        let server = listener.name.clone();
        listener.host.spawn(async move {
            let relaying = async {
                while let Some(frame) = body.frame().await {
                    frames.send(frame).await.ok()?;
                }
                Some(())
            };
            let severed = async {
                while !self.world.is_cut(&server, &self.from) {
                    sleep(STREAM_PATIENCE).await;
                }
            };
            tokio::select! {
                biased;
                () = severed => {}
                _ = relaying => {}
                () = frames.closed() => {}
            }
        });
        let frames = stream::unfold(received, async |mut received| Some((received.recv().await?, received)));
        Body::new(StreamBody::new(frames))
    }
}

#[async_trait]
impl Exchange for Link {
    async fn send(&self, request: Request<Body>) -> Result<Response<Body>, NetError> {
        let (head, body) = request.into_parts();
        let body = body.collect().await.map_err(|error| NetError::NotSent(error.to_string()))?.to_bytes();
        self.world.record(&[&body]);
        let link = self.clone();
        self.exchange(FAILED_PING, move |listener: Listener| {
            let link = link.clone();
            let request = Request::from_parts(head.clone(), axum::body::Body::from(body.clone()));
            async move {
                let Ok(response) = listener.http.clone().oneshot(request).await;
                response.map(|body| link.relay(&listener, body))
            }
        })
        .await
    }
}
