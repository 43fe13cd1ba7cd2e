//! Answers the other nodes. Each message names the cluster, node and disk that it is meant for, and any other refuses it
//! before it touches Raft.

use std::{
    error::Error,
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use openraft::raft::{AppendEntriesRequest, AppendError, TransferLeaderRequest, VoteRequest};
use parking_lot::Mutex;
use prost::Message;
use shardwright_host::{PeerService, blocking, offload_if_large};
use shardwright_rows::decode;
use tokio::time::{Instant, timeout};

use crate::{
    caller::PROTOCOL,
    chunks::checked_rows,
    core::Core,
    disk::Staging,
    error::Fault,
    ingest,
    level::{Level, RELEASE},
    pb::{self, reply::Answer, request::Call},
    raft::{
        state::{Snapshot, SnapshotRows},
        types::{Types, Vote},
    },
    rollback::{append_diverges, snapshot_diverges},
    settings::Origin,
};

/// How long one request may wait for an audit. The leader asks again if the hashing has begun.
pub(crate) const AUDIT_WAIT: Duration = Duration::from_secs(5);

/// The reason goes back to the caller.
type Answered = Result<Answer, Box<dyn Error + Send + Sync>>;

pub(crate) struct Inbound {
    core: Arc<Core>,
    incoming: Mutex<Option<Incoming>>,
}

/// The snapshot being received.
struct Incoming {
    term: u64,
    transfer: u64,
    next: u64,
    staging: Box<dyn Staging>,
}

#[async_trait]
impl PeerService for Inbound {
    async fn answer(&self, request: Bytes) -> io::Result<Bytes> {
        let mut clocks = None;
        let answered = match request.first() {
            Some(&PROTOCOL) => {
                let request: pb::Request = offload_if_large(request.len(), || decode(request.slice(1..)))?;
                let level = Level::new(request.format);
                let answered = self.core.host.enter(self.dispatch(request)).await;
                clocks = (answered.is_ok() && level >= Level::TWO).then(|| self.core.clock.report());
                answered
            }
            _ => Err(format!("it is a node of the {}", self.core.settings.purpose).into()),
        };
        let answer = answered.unwrap_or_else(|reason| Answer::Refused(reason.to_string()));
        Ok(pb::Reply { answer: Some(answer), clocks }.encode_to_vec().into())
    }
}

fn vote(vote: Option<pb::Vote>) -> Vote {
    vote.unwrap_or_default().into()
}

impl Inbound {
    pub fn new(core: Arc<Core>) -> Self {
        Self { core, incoming: Mutex::new(None) }
    }

    async fn dispatch(&self, mut request: pb::Request) -> Answered {
        let max_level = self.core.settings.max_level;
        if Level::new(request.format) > max_level {
            return Err(
                format!("it reads formats up to {max_level}, not {}; upgrade it", request.format).into()
            );
        }
        let call = request.call.take().ok_or("it does not know this request; upgrade it")?;
        if !matches!(call, Call::Hello(_)) {
            self.check_addressee(&request)?;
        }
        let raft = &self.core.raft;
        match call {
            Call::Hello(hello) => self.introduce(&request, &hello),
            Call::Append(append) => self.append(append).await,
            Call::Snapshot(chunk) => self.receive(chunk).await,
            Call::RequestVote(asked) => {
                let mut rpc = VoteRequest::<Types>::new(vote(asked.vote), asked.last.map(Into::into));
                self.core.vote_guard.check(rpc.last_log_id)?;
                // A term has one leader, so the one that asked for this election is that of the term before.
                let own_vote = vote(self.core.log.marks().vote);
                let is_asked_for = asked.transfer && own_vote.leader_id.term + 1 == rpc.vote.leader_id.term;
                rpc.leadership_transfer_from = is_asked_for.then_some(own_vote);
                let cast = if asked.pre_vote { raft.pre_vote(rpc).await? } else { raft.vote(rpc).await? };
                let vote = Some(cast.vote.into());
                let last = cast.last_log_id.map(Into::into);
                Ok(Answer::VoteReply(pb::VoteReply { vote, last, granted: cast.vote_granted }))
            }
            Call::TransferLeader(pb::TransferLeader { from, to, last }) => {
                let rpc = TransferLeaderRequest::new(vote(from), to, last.map(Into::into));
                raft.handle_transfer_leader(rpc).await??;
                Ok(Answer::Done(pb::Done {}))
            }
            Call::ConfirmTerm(term) if self.core.log.term() <= term => Ok(Answer::Done(pb::Done {})),
            Call::ConfirmTerm(_) => Err("it knows of a later term".into()),
            Call::Refill(note) => {
                self.core.stop_to_refill(note.reason, note.sources);
                Ok(Answer::Done(pb::Done {}))
            }
            Call::Fetch(fetch) => {
                Ok(Answer::Chunk(self.core.loans.read(&self.core.disk, &self.core.log, fetch)?))
            }
            Call::Ingest(rows) => {
                ingest::receive(&self.core, rows).await?;
                Ok(Answer::Done(pb::Done {}))
            }
            Call::Audit(index) => match timeout(AUDIT_WAIT, self.core.audits.result(index)).await {
                Ok(hash) => {
                    Ok(Answer::Hash(hash.ok_or("it was catching up, or another check began; try again")??))
                }
                Err(_) if self.core.audits.has_reached(index) => Ok(Answer::Done(pb::Done {})),
                Err(_) => Err("it is behind; see `shardwright member list`".into()),
            },
        }
    }

    fn check_addressee(&self, request: &pb::Request) -> Result<(), String> {
        let Core { identity, settings, .. } = &*self.core;
        let cluster = identity.cluster();
        if request.node != identity.node {
            return Err(format!("it is node {}, not node {}", identity.node, request.node));
        }
        if cluster == 0 && request.disk != identity.disk_id && matches!(settings.origin, Origin::Learner) {
            self.core.fail(Fault::Wiped(identity.node));
        }
        if cluster != 0 && cluster != request.cluster {
            return Err(format!("it belongs to cluster {cluster:016x}, not {:016x}", request.cluster));
        }
        if request.disk != identity.disk_id {
            return Err("its data directory is not the one that the cluster knows".to_owned());
        }
        if self.core.is_open() { Ok(()) } else { Err("it is still starting".to_owned()) }
    }

    fn introduce(&self, request: &pb::Request, hello: &pb::Hello) -> Answered {
        let Core { identity, settings, .. } = &*self.core;
        let is_invited =
            hello.invitation != 0 && request.node == identity.node && hello.purpose == settings.purpose;
        if is_invited && self.core.takes_invitations.load(Relaxed) {
            blocking(|| identity.bind(hello.invitation, Vec::new(), hello.lineage))?;
            self.core.open();
        }
        let bootstrap = match &settings.origin {
            Origin::Founders(founders) => founders.keys().copied().collect(),
            _ => Vec::new(),
        };
        let members = pb::Membership::from(&self.core.membership()).members;
        Ok(Answer::Introduction(pb::Introduction {
            identity: Some(identity.get()),
            bootstrap,
            members,
            release: RELEASE.to_owned(),
            max_level: settings.max_level.number(),
            level: self.core.levels.applied().number(),
            committed: self.core.vote_guard.committed().map(Into::into),
        }))
    }

    async fn append(&self, append: pb::Append) -> Answered {
        let core = &self.core;
        if append_diverges(&core.log, &append).inspect_err(|error| core.fail_storage(error))? {
            return Err(core.fail_diverged().into());
        }
        core.vote_guard.learn(append.committed.map(Into::into));
        let term = append.vote.unwrap_or_default().term;
        // A snapshot that an earlier leader did not finish sending.
        if let Some(abandoned) =
            self.incoming.try_lock().and_then(|mut slot| slot.take_if(|it| it.term < term))
        {
            blocking(|| drop(abandoned));
        }
        if append.unix_millis != 0 && term >= core.status.borrow().term {
            core.clock.follow_leader(append.unix_millis);
            core.log.note_followed(pb::Leadership { term, process: append.process });
        }
        let rpc = AppendEntriesRequest::<Types> {
            vote: vote(append.vote),
            prev_log_id: append.previous.map(Into::into),
            entries: append.entries.into_iter().map(TryInto::try_into).collect::<io::Result<_>>()?,
            leader_commit: append.committed.map(Into::into),
        };
        let last = rpc.entries.last().map(|entry| entry.log_id).or(rpc.prev_log_id);
        let mut appended = match self.core.raft.append_entries(rpc).await? {
            Ok(stored) if stored == last => pb::Appended::default(),
            Ok(_) => return Err("it stored only some entries".into()),
            Err(AppendError::Conflict { .. }) => pb::Appended { conflict: true, ..Default::default() },
            Err(AppendError::HigherVote(vote)) => {
                pb::Appended { higher_vote: Some(vote.into()), ..Default::default() }
            }
        };
        if appended.higher_vote.is_none() {
            self.core.heard_from_leader(Instant::now());
        }
        appended.disk_nearly_full = self.core.usage.lock().is_nearly_full;
        if self.core.levels.applied() >= Level::THREE {
            appended.repaired_at_ms = self.core.repaired_at_ms;
        }
        Ok(Answer::Appended(appended))
    }

    async fn receive(&self, mut chunk: pb::SnapshotChunk) -> Answered {
        let leader = vote(chunk.vote);
        let end = chunk.end.take();
        let staged = blocking(|| self.stage(chunk, end.is_some()))?;
        let Some((staging, end)) = staged.zip(end) else { return Ok(Answer::Done(pb::Done {})) };
        if snapshot_diverges(&self.core.log, &end).inspect_err(|error| self.core.fail_storage(error))? {
            return Err(self.core.fail_diverged().into());
        }
        let raised = blocking(|| self.core.levels.raise_format(Level::new(end.level)));
        raised.inspect_err(|error| self.core.fail_storage(error))?;
        let snapshot = Snapshot { meta: end.try_into()?, snapshot: SnapshotRows::Incoming(staging) };
        let installed = self.core.raft.install_full_snapshot(leader, snapshot).await?;
        self.core.metrics.snapshots_installed.inc();
        Ok(Answer::Installed(installed.vote.into()))
    }

    /// Stores a chunk, and gives up the staged rows after the last.
    fn stage(&self, chunk: pb::SnapshotChunk, is_last: bool) -> io::Result<Option<Box<dyn Staging>>> {
        let fail = |error: &io::Error| self.core.fail_storage(error);
        let term = chunk.vote.unwrap_or_default().term;
        let transfer = chunk.transfer;
        let mut slot = self.incoming.lock();
        if chunk.number == 0 && slot.as_ref().is_none_or(|old| old.transfer != transfer && old.term <= term) {
            *slot = None;
            *slot = Some(Incoming {
                term,
                transfer,
                next: 0,
                staging: self.core.disk.stage().inspect_err(fail)?,
            });
        }
        let Some(incoming) = slot.as_mut().filter(|it| it.transfer == transfer && chunk.number <= it.next)
        else {
            return Err(io::Error::other("it is not receiving this snapshot"));
        };
        if chunk.number == incoming.next {
            incoming.staging.add(checked_rows(chunk.rows)?).inspect_err(fail)?;
            incoming.next += 1;
        }
        Ok(slot.take_if(|_| is_last).map(|incoming| incoming.staging))
    }
}
