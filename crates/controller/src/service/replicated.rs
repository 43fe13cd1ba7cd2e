//! Linearizable reads of the controller's state, and writes to it through the Raft log.

use std::{sync::Arc, time::Duration};

use prost::Message;
use shardwright_host::{Host, blocking};
use shardwright_proto::{
    Code, Error,
    stored::{self, operation::Kind, reply},
    v1::RequestId,
};
use shardwright_replica::{Replica, WriteError, decode};
use tokio::time::timeout;

use crate::{
    failure::{Failure, Result},
    machine::{Command, ControllerMachine, Published, Snapshot, level_of, preview},
};

/// How long a node that has lost touch with the quorum still waits for a write that is already under way.
pub(super) const LOST_TOUCH_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct ReplicatedState {
    pub host: Host,
    pub replica: Replica<ControllerMachine>,
    pub published: Arc<Published>,
}

impl ReplicatedState {
    /// The state as far as this node has applied the log. It may be out of date.
    pub fn local(&self) -> Arc<Snapshot> {
        self.published.latest()
    }

    /// The error that a caller gets for `failure`. A storage fault also stops the node.
    pub fn to_error(&self, failure: Failure) -> Error {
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
    pub async fn read_in_term(&self) -> Result<(Arc<Snapshot>, u64)> {
        let term = self.replica.barrier().await?;
        if !self.published.latest().state.is_ready() {
            self.tick().await.map_err(|_| Failure::NotLeader)?;
        }
        Ok((self.published.latest(), term))
    }

    pub async fn read(&self) -> Result<Arc<Snapshot>> {
        Ok(self.read_in_term().await?.0)
    }

    pub async fn tick(&self) -> Result<()> {
        self.propose("", None, Kind::Tick(stored::Tick {}), None).await
    }

    /// Logs an operation, and gives its reply.
    pub async fn propose<T: Message + Default>(
        &self,
        actor: &str,
        request: Option<RequestId>,
        operation: Kind,
        load_moves: Option<stored::LoadMoves>,
    ) -> Result<T> {
        if matches!(operation, Kind::Batch(_) | Kind::CreateMap(_)) && !actor.is_empty() {
            self.replica.require_room().map_err(|full| {
                Error::new(Code::Conflict, format!("{full}; nothing was changed"))
                    .with_help("`shardwright compact` deletes old history")
            })?;
        }
        let command =
            Command { request, actor: actor.to_owned(), nonce: self.host.random(), operation, load_moves };
        let mut write = std::pin::pin!(self.replica.write(command));
        // A write on a leader that is cut off never returns by itself.
        let written = tokio::select! {
            biased;
            written = &mut write => written,
            () = self.deposed() => timeout(LOST_TOUCH_WAIT, write).await.unwrap_or(Err(WriteError::Unknown)),
        };
        decode_reply(written?)
    }

    /// What `operation` would reply if it were logged now.
    pub async fn dry_run<T: Message + Default>(
        &self,
        operation: Kind,
        load_moves: Option<stored::LoadMoves>,
    ) -> Result<T> {
        self.replica.require_level(level_of(&operation)).await?;
        let snapshot = self.read().await?;
        decode_reply(blocking(|| preview(&snapshot, self.replica.level(), operation, load_moves))?)
    }

    /// Resolves once this node no longer believes that it leads.
    pub async fn deposed(&self) {
        self.replica.watch_status().wait_for(|status| !status.is_leader()).await.ok();
    }
}

fn decode_reply<T: Message + Default>(reply: stored::Reply) -> Result<T> {
    match reply.result {
        Some(reply::Result::Refused(refusal)) => Err(Error::from(refusal).into()),
        Some(reply::Result::Done(encoded)) => Ok(decode(encoded)?),
        None => Ok(T::default()),
    }
}
