//! The read barrier: Raft's ReadIndex, shared by the reads that arrive together.
//!
//! A read joins only a round that starts after it arrived. One that is already under way may have confirmed the
//! leader before a write that the read must see.

use std::{iter, sync::Arc, time::Duration};

use openraft::ReadPolicy;
use shardwright_host::Task;
use tokio::{
    sync::{mpsc, oneshot},
    task::yield_now,
    time::timeout,
};

use crate::{core::Core, error::NotLeader};

const QUEUE: usize = 16_384;
const ROUND_TIMEOUT: Duration = Duration::from_secs(1);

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
    while queued.recv_many(&mut round, QUEUE).await > 0 {
        // Reads that are already on this node's sockets join in.
        yield_now().await;
        round.extend(iter::from_fn(|| queued.try_recv().ok()).take(QUEUE));
        let result = timeout(ROUND_TIMEOUT, confirm(&core, applied)).await.ok().flatten().ok_or(NotLeader);
        round.drain(..).for_each(|waiter| _ = waiter.send(result));
    }
}

/// Gives the term in which a quorum has just confirmed this node as its leader.
async fn confirm(core: &Core, applied: Applied) -> Option<u64> {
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
