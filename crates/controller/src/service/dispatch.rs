//! Gets a request to where it can be answered: here if this node leads, and otherwise at the leader.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use shardwright_host::Host;
use shardwright_proto::{
    CallError, Code, Connection, Error, Rpc,
    access::{Caller, Need, Token},
    headers,
    stored::{self, operation::Kind, reply},
    v1::RequestId,
};
use shardwright_replica::{Replica, WriteError, decode};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;
use tonic::metadata::{MetadataMap, MetadataValue};

use super::{counters::Counters, leases::Leases};
use crate::{
    failure::{Failure, Result},
    machine::{ControllerMachine, Published, Snapshot},
};

/// How long a request waits for there to be a leader.
const ELECTION_WAIT: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(25);
/// How long a node that has lost touch goes on waiting for a write that is already under way.
const LOST_TOUCH_WAIT: Duration = Duration::from_secs(1);
const MAX_WATCHES: usize = 100_000;

/// A request that the service can answer.
pub(crate) trait Handle: Rpc {
    fn need(&self) -> Need<'_>;

    /// The answer, if it does not take the leader to give it.
    fn answer_anywhere(&self, _: &Service) -> Option<Result<Self::Reply>> {
        None
    }

    /// Runs on a node that believes that it leads.
    fn answer(&self, service: &Service, caller: &Caller) -> impl Future<Output = Result<Self::Reply>> + Send;

    /// The last word of the node that the caller asked, whichever one answered.
    fn amend(_: &Service, answer: Result<Self::Reply>) -> Result<Self::Reply> {
        answer
    }
}

pub(crate) struct Service {
    pub host: Host,
    pub replica: Replica<ControllerMachine>,
    pub tokens: Vec<Token>,
    /// Cancelled when the node is about to stop.
    pub closing: CancellationToken,
    pub(super) published: Arc<Published>,
    pub(super) leases: Leases,
    pub(super) counters: Counters,
    pub(super) watches: Arc<Semaphore>,
    connections: Mutex<BTreeMap<String, Connection>>,
}

impl Service {
    pub fn new(
        host: Host,
        replica: Replica<ControllerMachine>,
        published: Arc<Published>,
        tokens: Vec<Token>,
    ) -> Self {
        Self {
            host,
            replica,
            tokens,
            published,
            closing: CancellationToken::new(),
            leases: Leases::default(),
            counters: Counters::default(),
            watches: Arc::new(Semaphore::new(MAX_WATCHES)),
            connections: Mutex::default(),
        }
    }

    pub fn is_ready(&self) -> bool {
        self.replica.status().leader.is_some() && !self.closing.is_cancelled()
    }

    pub async fn call<R: Handle>(&self, caller: &Caller, request: R) -> std::result::Result<R::Reply, Error> {
        let result =
            R::amend(self, self.route(caller, request).await).map_err(|failure| self.explain(failure));
        self.counters.count(R::PATH, result.as_ref().err());
        result
    }

    async fn route<R: Handle>(&self, caller: &Caller, request: R) -> Result<R::Reply> {
        caller.authorize(request.need())?;
        if let Some(answer) = request.answer_anywhere(self) {
            return answer;
        }
        let deadline = Instant::now() + ELECTION_WAIT;
        loop {
            let leads = self.replica.status().is_leader();
            let attempt = match leads {
                true => request.answer(self, caller).await,
                false if caller.forwarded => return Err(Failure::NotLeader),
                false => self.forward(caller, &request).await,
            };
            if !matches!(attempt, Err(Failure::NotLeader)) || Instant::now() >= deadline {
                return attempt;
            }
            let mut status = self.replica.watch_status();
            timeout_at(deadline.min(Instant::now() + RETRY_PAUSE), status.changed()).await.ok();
        }
    }

    async fn forward<R: Rpc>(&self, caller: &Caller, request: &R) -> Result<R::Reply> {
        let (leader, connection) = {
            let status = self.replica.status();
            let address = status.leader_address().ok_or(Failure::NotLeader)?;
            let mut connections = self.connections.lock();
            let open = || Connection::new(self.host.channel(address));
            (status.leader, connections.entry(address.to_owned()).or_insert_with(open).clone())
        };
        let mut metadata = MetadataMap::from_headers(caller.credentials.clone());
        metadata.insert(headers::FORWARDED, MetadataValue::from_static("1"));
        let replaced = async {
            self.replica.watch_status().wait_for(|status| status.leader != leader).await.ok();
            if R::WRITES {
                tokio::time::sleep(LOST_TOUCH_WAIT).await;
            }
            CallError::Lost("the leader stopped answering".to_owned())
        };
        let error = tokio::select! {
            biased;
            answer = connection.call(request.clone(), metadata) => match answer {
                Ok(reply) => return Ok(reply.into_inner()),
                Err(status) => CallError::from(status).into_error(R::WRITES),
            },
            lost = replaced => lost.into_error(R::WRITES),
        };
        Err(if error.code == Code::Unavailable { Failure::NotLeader } else { error.into() })
    }

    pub(super) fn explain(&self, failure: Failure) -> Error {
        match failure {
            Failure::Refused(error) => error,
            Failure::NotLeader => Error::new(
                Code::Unavailable,
                "the controller has no leader that this node can reach; nothing was changed",
            )
            .with_help("check that a majority of its nodes are running: `shardwright member list`"),
            Failure::Fault(error) => {
                self.replica.fail(error.into());
                Error::new(Code::Unavailable, "this node's storage has failed, and it is stopping")
            }
        }
    }

    /// The state with every write that was acknowledged before this call, and the term that this node leads in.
    pub(super) async fn read_in_term(&self) -> Result<(Arc<Snapshot>, u64)> {
        let term = self.replica.barrier().await?;
        if !self.published.latest().state.is_ready() {
            self.tick().await.map_err(|_| Failure::NotLeader)?;
        }
        Ok((self.published.latest(), term))
    }

    pub(super) async fn read(&self) -> Result<Arc<Snapshot>> {
        Ok(self.read_in_term().await?.0)
    }

    pub(super) async fn tick(&self) -> Result<()> {
        self.propose("", None, encode(Kind::Tick(stored::Tick {}))).await
    }

    /// Logs an operation, and gives its reply.
    pub(super) async fn propose<T: Message + Default>(
        &self,
        actor: &str,
        request: Option<RequestId>,
        operation: Bytes,
    ) -> Result<T> {
        let command =
            stored::Command { request, actor: actor.to_owned(), nonce: self.host.random(), operation };
        let mut write = std::pin::pin!(self.replica.write(command.encode_to_vec().into()));
        // A write on a leader that is cut off never returns by itself.
        let written = tokio::select! {
            biased;
            written = &mut write => written,
            () = self.deposed() => timeout(LOST_TOUCH_WAIT, write).await.unwrap_or(Err(WriteError::Unknown)),
        };
        match written {
            Ok(reply) => open(reply),
            Err(WriteError::NotLeader) => Err(Failure::NotLeader),
            Err(error @ WriteError::Overloaded) => {
                Err(Error::new(Code::Overloaded, format!("{error}; nothing was changed"))
                    .with_help("try again")
                    .into())
            }
            Err(error @ WriteError::Unknown) => {
                Err(Error::new(Code::Unknown, format!("{error}, but may still take effect"))
                    .with_help("retry it with the same Idempotency-Key, or look in the history")
                    .into())
            }
        }
    }

    /// Resolves once this node no longer believes that it leads.
    pub(super) async fn deposed(&self) {
        self.replica.watch_status().wait_for(|status| !status.is_leader()).await.ok();
    }
}

pub(super) fn encode(kind: Kind) -> Bytes {
    stored::Operation { kind: Some(kind) }.encode_to_vec().into()
}

pub(super) fn open<T: Message + Default>(reply: stored::Reply) -> Result<T> {
    match reply.result {
        Some(reply::Result::Refused(refusal)) => Err(Error::from(refusal).into()),
        Some(reply::Result::Done(encoded)) => Ok(decode(encoded)?),
        None => Ok(T::default()),
    }
}
