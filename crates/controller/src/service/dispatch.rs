//! Authorises a request and decides where it is answered: here if this node can, and otherwise at the leader.
//!
//! A request is forwarded at most one hop. It is tried again only after `NotLeader`, which means that nothing was done.

use std::{sync::Arc, time::Duration};

use shardwright_proto::{
    Error, Rpc,
    access::{Caller, Need, Tokens},
};
use shardwright_replica::Node;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{
    admission::{Admission, Cost, PerMap},
    feed::Feed,
    forward::Forwarder,
    metrics::Metrics,
    redact,
    replicated::ReplicatedState,
    writer::Writer,
};
use crate::{
    failure::{Failure, Result},
    view::problems::Onsets,
};

/// How long a request waits for there to be a leader.
const ELECTION_WAIT: Duration = Duration::from_secs(2);
const MAX_WATCHES: usize = 100_000;
const RETRY_PAUSE: Duration = Duration::from_millis(25);

/// A request that the service can answer. Each request type of the API implements it once, for both gRPC and HTTP.
pub(crate) trait Handle: Rpc {
    /// If false, [`answer`](Self::answer) is tried on any node, and a follower forwards only if it is told `NotLeader`.
    const NEEDS_LEADER: bool = true;

    /// What the caller's token must allow.
    fn need(&self) -> Need<'_>;

    fn cost(&self) -> Cost {
        Cost::Constant
    }

    /// The answer, if any node can give it.
    fn answer_anywhere(&self, _: &Service) -> Option<Result<Self::Reply>> {
        None
    }

    /// Runs on a node that believes that it leads.
    fn answer(&self, service: &Service, caller: &Caller) -> impl Future<Output = Result<Self::Reply>> + Send;

    /// Lets the node that the caller asked change the answer, whichever node gave it.
    fn amend(_: &Service, _: &Caller, answer: Result<Self::Reply>) -> Result<Self::Reply> {
        answer
    }
}

/// Implements [`Handle::need`], and [`Handle::cost`] if one is given, for a request where they never vary.
macro_rules! needs {
    ($need:ident $(($map:ident))? $(, $cost:ident)?) => {
        fn need(&self) -> shardwright_proto::access::Need<'_> {
            shardwright_proto::access::Need::$need$((&self.$map))?
        }
        $(fn cost(&self) -> $crate::service::admission::Cost {
            $crate::service::admission::Cost::$cost
        })?
    };
}
pub(super) use needs;

/// The parts of a controller node that requests use.
pub(crate) struct Service {
    pub state: Arc<ReplicatedState>,
    pub tokens: Tokens,
    pub metrics: Metrics,
    /// Cancelled when the node is about to stop.
    pub closing: CancellationToken,
    pub admission: Admission,
    pub(super) feeds: PerMap<Feed>,
    pub(super) writer: Writer,
    pub(super) onsets: Onsets,
    pub(super) watch_slots: Arc<Semaphore>,
    forwarder: Forwarder,
}

impl Service {
    pub fn new(state: ReplicatedState, tokens: Tokens) -> Self {
        let state = Arc::new(state);
        Self {
            writer: Writer::new(state.clone()),
            forwarder: Forwarder::new(state.host.clone()),
            state,
            tokens,
            metrics: Metrics::default(),
            closing: CancellationToken::new(),
            admission: Admission::default(),
            feeds: PerMap::default(),
            onsets: Onsets::default(),
            watch_slots: Arc::new(Semaphore::new(MAX_WATCHES)),
        }
    }

    pub fn node(&self) -> &Node {
        &self.state.replica
    }

    /// The metrics in Prometheus's text format.
    pub fn render_metrics(&self) -> String {
        self.metrics.render(&self.state)
    }

    pub fn check_ready(&self) -> std::result::Result<(), &'static str> {
        if self.closing.is_cancelled() { Err("stopping") } else { self.node().check_ready() }
    }

    pub async fn call<R: Handle>(&self, caller: &Caller, request: R) -> std::result::Result<R::Reply, Error> {
        self.call_and_encode(caller, request, Ok).await
    }

    /// Runs `encode` while the request has its pass, because it can cost more than the answer.
    pub async fn call_and_encode<R: Handle, T>(
        &self,
        caller: &Caller,
        request: R,
        encode: impl FnOnce(R::Reply) -> std::result::Result<T, Error>,
    ) -> std::result::Result<T, Error> {
        let result = async {
            caller.authorize(request.need())?;
            let map = request.need().map().and_then(|name| self.state.local().state.maps.get(name).cloned());
            let admitting = self.admission.admit(map.as_deref(), request.cost(), request.encoded_len());
            drop(map);
            let pass = admitting.await?;
            // A long poll ends with its token. A write runs on, because an error would promise that it did nothing.
            let answer = tokio::select! {
                biased;
                answer = self.route(caller, &request) => R::amend(self, caller, answer),
                error = caller.revoked(request.need()), if !R::WRITES => Err(error.into()),
            };
            let reply = answer.map_err(|failure| self.error_for(caller, failure))?;
            pass.run(|| encode(reply))
        };
        let result = result.await;
        self.metrics.count_request(R::PATH, result.as_ref().err());
        result
    }

    pub(super) fn error_for(&self, caller: &Caller, failure: Failure) -> Error {
        let error = self.state.to_error(failure);
        if caller.may_read_all() { error } else { redact::without_other_maps(error) }
    }

    async fn route<R: Handle>(&self, caller: &Caller, request: &R) -> Result<R::Reply> {
        if let Some(answer) = request.answer_anywhere(self) {
            return answer;
        }
        if !R::NEEDS_LEADER {
            match request.answer(self, caller).await {
                Err(Failure::NotLeader) => {}
                answer => return answer,
            }
        }
        let deadline = Instant::now() + ELECTION_WAIT;
        loop {
            let leads = self.node().status().is_leader();
            let attempt = match leads {
                true => request.answer(self, caller).await,
                false if caller.forwarded => return Err(Failure::NotLeader),
                false => self.forwarder.forward(self.node(), caller, request).await,
            };
            if !matches!(attempt, Err(Failure::NotLeader)) || Instant::now() >= deadline {
                return attempt;
            }
            let mut status = self.node().watch_status();
            timeout_at(deadline.min(Instant::now() + RETRY_PAUSE), status.changed()).await.ok();
        }
    }
}
