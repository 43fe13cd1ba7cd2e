//! openraft's network.

use std::{io, sync::Arc, time::Duration};

use futures::{
    Stream, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use openraft::{
    RaftNetworkFactory, RaftNetworkV2,
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::{RPCOption, stream_append_sequential},
    raft::{
        AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
        TransferLeaderResponse, VoteRequest, VoteResponse,
    },
};
use shardwright_rows::View;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::{
    caller::{CALL_TIMEOUT, Caller, unexpected},
    chunks::Chunks,
    followers::{Followers, SPARE_LINGER},
    pb::{self, reply::Answer, request::Call},
    raft::{
        log::Log,
        state::{Snapshot, SnapshotRows, read_applied},
        types::{Peer, Types, Vote},
    },
    rollback::VoteGuard,
    status::{NodeId, Status},
};

/// The last chunk's reply waits for the receiver to sync and load the whole snapshot.
const INSTALL_TIMEOUT: Duration = Duration::from_secs(10);

/// How long news of a commit waits for the next entry, to travel with it.
const COMMIT_LINGER: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub(crate) struct Network {
    pub caller: Caller,
    pub status: watch::Receiver<Status>,
    pub vote_guard: Arc<VoteGuard>,
    pub log: Log,
    pub followers: Followers,
}

pub(crate) struct Link {
    network: Network,
    node: NodeId,
    peer: Peer,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, node: NodeId, peer: &Peer) -> Link {
        Link { network: self.clone(), node, peer: peer.clone() }
    }
}

fn unreachable(error: io::Error) -> Unreachable<Types> {
    Unreachable::new(&error)
}

impl Link {
    /// openraft keeps a link when its member's address changes.
    fn peer(&self) -> Peer {
        let status = self.network.status.borrow();
        let listed = status.members.iter().find(|member| member.id == self.node);
        Peer { address: listed.map_or(&self.peer.address, |member| &member.address).clone(), ..self.peer }
    }

    async fn call(&self, call: Call) -> Result<Answer, Unreachable<Types>> {
        self.network.caller.call(self.node, &self.peer(), call, CALL_TIMEOUT).await.map_err(unreachable)
    }

    async fn request_vote(
        &self,
        rpc: VoteRequest<Types>,
        pre_vote: bool,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.network.vote_guard.check(rpc.last_log_id).map_err(unreachable)?;
        let vote = Some(rpc.vote.into());
        let last = rpc.last_log_id.map(Into::into);
        let asked =
            pb::RequestVote { vote, last, pre_vote, transfer: rpc.leadership_transfer_from.is_some() };
        let Answer::VoteReply(reply) = self.call(Call::RequestVote(asked)).await? else {
            return Err(unreachable(unexpected()).into());
        };
        let vote = Vote::from(reply.vote.unwrap_or_default());
        Ok(VoteResponse::new(vote, reply.last.map(Into::into), reply.granted))
    }

    async fn send_snapshot(&self, vote: Vote, view: View) -> io::Result<Vote> {
        let mut hold = None;
        let transfer = self.network.caller.host.random();
        let applied = read_applied(&view)?;
        let mut chunks = Chunks::new(view);
        // Chunk 0 is empty, so that a follower that is down costs no reading, and does not hold the log.
        let mut number = 0;
        let mut rows = Vec::new();
        let mut end = None;
        loop {
            let time_limit = if end.is_some() { INSTALL_TIMEOUT } else { CALL_TIMEOUT * 2 };
            let chunk = pb::SnapshotChunk { vote: Some(vote.into()), transfer, number, rows, end };
            let call = Call::Snapshot(chunk.clone());
            match self
                .network
                .caller
                .call_for_chunk(self.node, &self.peer(), call, time_limit, number == 0)
                .await?
            {
                Answer::Installed(vote) => return Ok(vote.into()),
                Answer::Done(_) if chunk.end.is_none() => {}
                _ => return Err(unexpected()),
            }
            // Without the entries that follow the snapshot, its receiver would only need another.
            hold.get_or_insert_with(|| self.network.log.hold());
            number += 1;
            rows = chunks.read()?.into_iter().map(pb::Row::from).collect();
            end = rows.is_empty().then(|| applied.clone());
        }
    }
}

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = SnapshotRows;

    async fn append_entries(
        &mut self,
        rpc: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let starts_log = rpc.entries.first().is_some_and(|first| first.log_id.index == 0);
        if starts_log && !self.network.caller.identity.began_like(self.peer.disk) {
            // The compactor is about to purge that entry, and this member then gets a snapshot.
            return Err(unreachable(io::Error::other("the log lacks the restored rows")).into());
        }
        // A read on the leader has to see whatever a follower may have shown already.
        self.network.vote_guard.learn(rpc.leader_commit);
        let append = pb::Append {
            vote: Some(rpc.vote.into()),
            previous: rpc.prev_log_id.map(Into::into),
            entries: rpc.entries.iter().map(Into::into).collect(),
            committed: rpc.leader_commit.map(Into::into),
            ..Default::default()
        };
        let Answer::Appended(appended) = self.call(Call::Append(append)).await? else {
            return Err(unreachable(unexpected()).into());
        };
        self.network.followers.note_answer(self.node, appended);
        Ok(match (appended.higher_vote, rpc.prev_log_id.filter(|_| appended.conflict)) {
            (Some(vote), _) => Err(AppendError::HigherVote(vote.into())),
            (_, Some(log_id)) => Err(AppendError::Conflict { log_id, hint: None }),
            _ => {
                let status = self.network.status.borrow();
                self.network.followers.note_stored(self.node, &rpc.entries, &status.members);
                Ok(rpc.entries.last().map(|entry| entry.log_id).or(rpc.prev_log_id))
            }
        })
    }

    /// openraft follows each entry with an empty append that says it is committed. Under load the next entry would
    /// queue behind that, and says the same.
    fn stream_append<'s, S>(
        &'s mut self,
        appends: S,
        option: RPCOption,
    ) -> BoxFuture<'s, Result<BoxStream<'s, Result<AppendResult<Types>, RPCError<Types>>>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let (followers, node) = (self.network.followers.clone(), self.node);
        let merged = stream::unfold(appends.fuse(), move |mut appends| {
            let is_spare = followers.take_is_spare(node);
            async move {
                if is_spare {
                    sleep(SPARE_LINGER).await;
                }
                let mut append = appends.next().await?;
                if append.entries.is_empty()
                    && let Ok(Some(next)) = timeout(COMMIT_LINGER, appends.next()).await
                {
                    append = next;
                }
                Some((append, appends))
            }
        });
        stream_append_sequential(self, Box::pin(merged), option)
    }

    async fn vote(
        &mut self,
        rpc: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.request_vote(rpc, false).await
    }

    async fn pre_vote(
        &mut self,
        rpc: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.request_vote(rpc, true).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let SnapshotRows::Outgoing(view) = snapshot.snapshot else {
            return Err(unreachable(unexpected()).into());
        };
        tokio::select! {
            closed = cancel => Err(closed.into()),
            sent = self.send_snapshot(vote, view) => Ok(SnapshotResponse::new(sent.map_err(unreachable)?)),
        }
    }

    async fn transfer_leader(
        &mut self,
        rpc: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let from = Some((*rpc.from_leader()).into());
        let last = rpc.last_log_id().map(|&id| id.into());
        self.call(Call::TransferLeader(pb::TransferLeader { from, to: *rpc.to_node_id(), last })).await?;
        Ok(Ok(()))
    }
}
