//! The read barrier: Raft's ReadIndex, shared by the reads that arrive together.
//!
//! A read joins only a round that starts after it arrived. One that is already under way may have confirmed the
//! leader before a write that the read must see.
//!
//! openraft's round sends every member a heartbeat, through Raft's own task on both sides. So a round
//! first takes a shorter way to the same proof: it asks just enough voters for a majority whether they have voted
//! in a later term. If none has, no later leader existed when the round began. openraft's round is for when that fails
//! or is slow, and for a change of members.

use std::{iter, pin::pin, sync::Arc, time::Duration};

use futures::{FutureExt, future::try_join_all};
use openraft::{ReadPolicy, async_runtime::WatchReceiver};
use shardwright_host::{Bug, Task};
use tokio::{
    sync::{mpsc, oneshot},
    task::yield_now,
    time::timeout,
};

use crate::{
    core::Core,
    error::NotLeader,
    pb::{reply::Answer, request::Call},
    raft::types::Vote,
};

const QUEUE: usize = 16_384;
/// With this many reads waiting, a round does not wait for more.
const FULL_ROUND: usize = 16;
const ROUND_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a round waits for the voters that it asked, before it asks them all.
const SHORT_WAY_TIME: Duration = Duration::from_millis(5);

type Waiter = oneshot::Sender<Result<u64, NotLeader>>;

/// What the machine has applied by the time that a barrier is passed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Applied {
    Everything,
    EarlierTerms,
}

pub(crate) struct Barrier {
    queue: mpsc::Sender<Waiter>,
    _task: Task,
}

impl Barrier {
    pub fn start(core: Arc<Core>, applied: Applied) -> Self {
        let (queue, queued) = mpsc::channel(QUEUE);
        Self { queue, _task: core.host.clone().task(run(core, applied, queued)) }
    }

    pub async fn pass(&self) -> Result<u64, NotLeader> {
        let (waiter, passed) = oneshot::channel();
        self.queue.send(waiter).await.map_err(|_| NotLeader)?;
        passed.await.unwrap_or(Err(NotLeader))
    }
}

async fn run(core: Arc<Core>, applied: Applied, mut queued: mpsc::Receiver<Waiter>) {
    let mut round = Vec::new();
    // How many voters to pass over. It moves on whenever those that were asked fail or are slow.
    let mut rotation = 0;
    while queued.recv_many(&mut round, QUEUE).await > 0 {
        // Reads that are already on this node's sockets join in.
        if round.len() < FULL_ROUND {
            yield_now().await;
        }
        round.extend(iter::from_fn(|| queued.try_recv().ok()).take(QUEUE));
        let term = timeout(ROUND_TIMEOUT, confirm(&core, applied, &mut rotation)).await.ok().flatten();
        round.drain(..).for_each(|waiter| _ = waiter.send(term.ok_or(NotLeader)));
    }
}

/// Gives the term in which a quorum has just confirmed this node as its leader.
async fn confirm(core: &Core, applied: Applied, rotation: &mut usize) -> Option<u64> {
    let committed = core.log.committed().max(core.vote_guard.committed());
    let mut short_way = pin!(ask_a_majority(core, *rotation).fuse());
    let term = match timeout(SHORT_WAY_TIME, &mut short_way).await {
        Ok(Some(term)) => term,
        _ => {
            *rotation += 1;
            tokio::select! {
                biased;
                Some(term) = short_way => term,
                term = ask_all(core, applied) => return term,
            }
        }
    };
    if applied == Applied::Everything {
        core.raft.watch_apply_progress().wait_until_ge(&committed).await.ok()?;
    }
    Some(term)
}

/// Gives `None` unless this node has applied an entry of its own term, and with that all that earlier leaders committed.
async fn ask_a_majority(core: &Core, rotation: usize) -> Option<u64> {
    let me = core.identity.node;
    let (vote, config) = {
        let metrics = core.raft.server_metrics();
        let metrics = metrics.borrow_watched();
        (metrics.vote, metrics.membership_config.clone())
    };
    let term = core.raft.watch_apply_progress().get()?.leader_id.term;
    let [voters] = &config.membership().get_joint_config()[..] else { return None };
    if vote != Vote::new_committed(term, me) || core.log.term() != term || !voters.contains(&me) {
        return None;
    }
    let others =
        voters.iter().filter(|&&id| id != me).cycle().skip(rotation % voters.len().saturating_sub(1).max(1));
    let ask = async |&id| {
        let peer = config.membership().get_node(&id).ok_or(())?;
        let answer = core.caller.call(id, peer, Call::ConfirmTerm(term), ROUND_TIMEOUT).await;
        if Bug::ReadWithoutQuorum.passes(matches!(answer, Ok(Answer::Done(_)))) { Ok(()) } else { Err(()) }
    };
    try_join_all(others.take(voters.len() / 2).map(ask)).await.ok().map(|_| term)
}

async fn ask_all(core: &Core, applied: Applied) -> Option<u64> {
    let mut linearizer = core.raft.get_read_linearizer(ReadPolicy::ReadIndex).await.ok()?;
    if applied == Applied::EarlierTerms {
        let state = linearizer.try_await_ready(&core.raft, Some(Duration::ZERO)).await.ok()?;
        let (Ok(state) | Err(state)) = state;
        let term = state.read_log_id().committed_leader_id().term;
        if state.applied().is_some_and(|last| last.leader_id.term == term) {
            return Some(term);
        }
        linearizer = core.raft.get_read_linearizer(ReadPolicy::ReadIndex).await.ok()?;
    }
    Some(linearizer.await_ready(&core.raft).await.ok()?.read_log_id().committed_leader_id().term)
}
