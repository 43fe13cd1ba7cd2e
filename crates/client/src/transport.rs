//! Sends calls to the controller, and retries them. A call is tried on one node after another until it has an answer or
//! its time is up. Every attempt has the same request id, so the controller runs a write at most once.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use prost::Message;
use shardwright_host::{Backoff, Host};
use shardwright_proto::{
    BACKUP_PATH, CallError, Code, Connection, Error, MAX_REQUEST_BYTES, Rpc, headers,
    v1::{self, RequestId},
};
use tokio::time::{Instant, sleep_until};
use tonic::{Response, Status, Streaming};

use crate::{
    credentials::Credentials,
    nodes::{Node, Nodes},
};

/// How long a first attempt may take. The limit doubles after each attempt that times out.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);

/// Calls to one controller.
pub struct Transport {
    pub host: Host,
    pub timeout: Duration,
    nodes: Nodes,
    credentials: Credentials,
    /// Client ids with no request outstanding, each with the last number that it used. The controller remembers only
    /// one request for each id, so concurrent calls need different ids.
    idle_ids: Mutex<Vec<RequestId>>,
}

impl Transport {
    pub(crate) fn new(host: Host, nodes: Nodes, credentials: Credentials, timeout: Duration) -> Self {
        Self { host, nodes, credentials, timeout, idle_ids: Mutex::default() }
    }

    /// Whether something that runs for ever should try again after `error`.
    pub(crate) fn may_pass(&self, error: &Error) -> bool {
        error.is_transient() || error.code == Code::Unauthenticated && self.credentials.can_change()
    }

    pub async fn call<R: Rpc>(&self, request: R) -> Result<R::Reply, Error> {
        self.call_within(request, ATTEMPT_TIMEOUT, self.timeout).await
    }

    /// A long poll: the controller may take up to `wait` before it answers.
    pub async fn poll<R: Rpc>(&self, request: R, wait: Duration) -> Result<R::Reply, Error> {
        self.call_within(request, wait + ATTEMPT_TIMEOUT, wait + self.timeout).await
    }

    /// Tries another node after `attempt_timeout`, and gives up after `timeout`.
    pub async fn call_within<R: Rpc>(
        &self,
        mut request: R,
        attempt_timeout: Duration,
        timeout: Duration,
    ) -> Result<R::Reply, Error> {
        if request.encoded_len() > MAX_REQUEST_BYTES {
            let limit =
                format!("a request may be up to {} MiB; nothing was changed", MAX_REQUEST_BYTES >> 20);
            return Err(Error::new(Code::TooLarge, limit).with_help("split it into several"));
        }
        let id = request.request_id().map(|slot| slot.insert(self.next_id()).clone());
        let attempt = |node: Arc<Node>| {
            let request = request.clone();
            async move {
                let answer = node.connection.call(request, self.credentials.metadata()).await;
                let metadata = answer.as_ref().map_or_else(Status::metadata, Response::metadata);
                if let Some(leader) = metadata.get(headers::LEADER).and_then(|value| value.to_str().ok()) {
                    self.nodes.follow(leader);
                }
                Ok(answer?.into_inner())
            }
        };
        let result = self.retry(attempt, Kind::of(R::WRITES, id.is_some()), attempt_timeout, timeout).await;
        self.idle_ids.lock().extend(id);
        result
    }

    /// Asks the node at `address` once. One that is too old to know the request counts as unavailable.
    pub async fn ask_node<R: Rpc>(&self, address: &str, request: R) -> Result<R::Reply, Error> {
        let connection = Connection::new(self.host.channel(address));
        tokio::time::timeout(ATTEMPT_TIMEOUT, connection.call(request, self.credentials.metadata()))
            .await
            .map_err(|_| Error::new(Code::Unavailable, format!("{address} did not answer in time")))?
            .map(Response::into_inner)
            .map_err(|status| CallError::from(status).into_error(R::WRITES))
    }

    /// Streams a backup of the leader's state. The stream cannot be resumed.
    pub async fn backup(&self, max_format: u32) -> Result<Streaming<v1::BackupChunk>, Error> {
        // Only the leader serves a backup. Any other call finds it, because a follower's reply names the leader.
        self.call(v1::ClusterRequest {}).await?;
        Ok(self.open(BACKUP_PATH, v1::BackupRequest { max_format }).await?.events)
    }

    /// Opens a stream on any node that will serve it.
    pub(crate) async fn open<R, E>(&self, path: &'static str, request: R) -> Result<Subscription<E>, Error>
    where
        R: Message + Clone + 'static,
        E: Message + Default + 'static,
    {
        let attempt = |node: Arc<Node>| {
            let request = request.clone();
            async move {
                Ok(Subscription {
                    events: node.connection.open(path, request, self.credentials.metadata()).await?,
                    node,
                })
            }
        };
        self.retry(attempt, Kind::Read, ATTEMPT_TIMEOUT, self.timeout).await
    }

    /// The next event, or `None` if the stream broke and should be opened again.
    pub(crate) async fn receive<E>(&self, subscription: &mut Subscription<E>) -> Result<Option<E>, Error> {
        let Subscription { node, events } = subscription;
        let received = tokio::select! {
            biased;
            received = events.message() => received,
            () = node.hung.notified() => Ok(None),
        };
        match received.map_err(|status| CallError::from(status).into_error(false)) {
            Ok(Some(event)) => return Ok(Some(event)),
            // Opening it again reads the token's file, and fails if that is no help.
            Err(error) if !error.is_transient() && error.code != Code::Unauthenticated => return Err(error),
            _ => self.nodes.failed(node),
        }
        Ok(None)
    }

    fn next_id(&self) -> RequestId {
        let fresh = || RequestId {
            client: format!("{:016x}{:016x}", self.host.random(), self.host.random()),
            number: 0,
        };
        let id = self.idle_ids.lock().pop().unwrap_or_else(fresh);
        RequestId { number: id.number + 1, ..id }
    }

    async fn retry<T, F: Future<Output = Result<T, CallError>>>(
        &self,
        attempt: impl Fn(Arc<Node>) -> F,
        kind: Kind,
        mut attempt_timeout: Duration,
        timeout: Duration,
    ) -> Result<T, Error> {
        let deadline = Instant::now() + timeout;
        let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(200));
        let mut in_doubt = None;
        let mut failures = 0;
        loop {
            let (node, token) = (self.nodes.current(), self.credentials.token());
            let began = Instant::now();
            let silent = || CallError::Lost(format!("{} did not answer in time", node.address));
            let result = tokio::select! {
                biased;
                result = attempt(node.clone()) => result,
                () = node.hung.notified() => Err(silent()),
                () = sleep_until(deadline.min(Instant::now() + attempt_timeout)) => {
                    if Instant::now() < deadline {
                        self.nodes.failed(&node);
                        node.hung.notify_waiters();
                    }
                    attempt_timeout *= 2;
                    Err(silent())
                }
            };
            let error = match result {
                Ok(reply) => return Ok(reply),
                Err(CallError::NotSent(cause)) if cause.contains("certificate") => Error::new(Code::Unavailable, cause)
                    .with_help("trust its authority (--tls-ca), and call it by a name that its certificate has"),
                Err(CallError::NotSent(cause)) => Error::new(Code::Unavailable, cause)
                    .with_help("start a controller with `shardwright dev` or `shardwright controller`, or check the endpoints"),
                Err(error) => error.into_error(kind != Kind::Read),
            };
            if error.code == Code::Unauthenticated
                && self.credentials.reload().is_ok()
                && self.credentials.token() != token
            {
                continue;
            }
            if kind.is_final(&error) {
                return Err(error);
            }
            if error.is_outcome_unknown() {
                in_doubt = Some(error.clone());
            }
            if error.code == Code::Unauthenticated && self.credentials.can_change() {
                // Another node may have read the new tokens already.
                self.nodes.failed(&node);
            }
            if error.is_transient() {
                self.nodes.failed(&node);
                failures += 1;
                if failures % self.nodes.count() == 0 {
                    tokio::time::timeout_at(deadline, backoff.pause(&self.host)).await.ok();
                }
            }
            // Do not start a write that the deadline would probably cut short: the caller would get "unknown" where it
            // can now be told "not applied".
            let next_takes =
                if in_doubt.is_none() && kind != Kind::Read { began.elapsed() } else { Duration::ZERO };
            // If an earlier attempt may have been logged, report that, because a later error does not prove otherwise.
            if !error.is_transient() || Instant::now() + next_takes >= deadline {
                return Err(in_doubt.unwrap_or(error));
            }
        }
    }
}

pub(crate) struct Subscription<E> {
    node: Arc<Node>,
    events: Streaming<E>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Read,
    /// A write that has no request id, because repeating it is harmless.
    Idempotent,
    ExactlyOnce,
}

impl Kind {
    fn of(writes: bool, has_id: bool) -> Self {
        match (writes, has_id) {
            (false, _) => Self::Read,
            (true, false) => Self::Idempotent,
            (true, true) => Self::ExactlyOnce,
        }
    }

    /// Whether `error` is the state machine's reply for this request id. If so, no earlier attempt took effect either.
    fn is_final(self, error: &Error) -> bool {
        let before_the_log = matches!(error.code, Code::Unauthenticated | Code::Forbidden | Code::TooLarge);
        self == Self::ExactlyOnce && !error.is_transient() && !before_the_log
    }
}
