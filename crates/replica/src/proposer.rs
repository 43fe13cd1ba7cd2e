//! Packs the commands that arrive together into one entry, and hands each writer its own reply.
//!
//! While an entry is in flight, new commands queue and become the next one. So an idle node adds no delay, and a
//! busy one pays for Raft and for fsync once a round, however many writers there are.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream::FuturesUnordered};
use openraft::errors::{ClientWriteError, RaftError};
use prost::Message;
use shardwright_host::Task;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot},
    task::yield_now,
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::{core::Core, error::WriteError, machine::Replies, pb, raft::types::Payload};

/// The bytes that may be queued or in flight. Beyond that, writes are refused.
const BUDGET_BYTES: usize = 256 << 20;
/// What a command costs beside its bytes.
const OVERHEAD_BYTES: usize = 1024;
/// An entry takes no further command once it is this large.
const ENTRY_BYTES: usize = 512 << 10;
/// How long the queue waits for the entry before it. Without a quorum, that entry never returns.
const STALL: Duration = Duration::from_millis(50);
/// After this, a write's outcome is reported as unknown.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(20);

/// With this many commands waiting, an entry does not wait for more.
const FULL_BATCH: usize = 16;

/// A deposed leader waits for a few of these, because the real reply comes if its successor commits the entry.
const LEADERSHIP_CHECK: Duration = Duration::from_millis(500);
const LEADERLESS_CHECKS: u32 = 3;

/// For each run beyond these that waits for a merge, every entry is held back a little longer.
const TOLERATED_RUNS: u64 = 16;
const DELAY_PER_RUN: Duration = Duration::from_millis(1);

type Waiter<R> = oneshot::Sender<Result<R, WriteError>>;

struct Proposal<R> {
    command: Bytes,
    waiter: Waiter<R>,
    budget: OwnedSemaphorePermit,
}

pub(crate) struct Proposer<R> {
    queue: mpsc::UnboundedSender<Proposal<R>>,
    budget: Arc<Semaphore>,
    _task: Task,
}

impl<R: Send + 'static> Proposer<R> {
    /// If it `gathers`, an entry waits for the commands that are already on this node's sockets.
    pub fn start(core: Arc<Core>, gathers: bool) -> Self {
        let (queue, queued) = mpsc::unbounded_channel();
        Self {
            queue,
            budget: Arc::new(Semaphore::new(BUDGET_BYTES)),
            _task: core.host.clone().task(run(core, gathers, queued)),
        }
    }

    pub async fn write(&self, command: Bytes) -> Result<R, WriteError> {
        let cost = u32::try_from(command.len() + OVERHEAD_BYTES).map_err(|_| WriteError::Overloaded)?;
        let budget = self.budget.clone().try_acquire_many_owned(cost).map_err(|_| WriteError::Overloaded)?;
        let (waiter, replied) = oneshot::channel();
        self.queue.send(Proposal { command, waiter, budget }).map_err(|_| WriteError::NotLeader)?;
        replied.await.unwrap_or(Err(WriteError::Unknown))
    }
}

async fn run<R: 'static>(core: Arc<Core>, gathers: bool, mut queued: mpsc::UnboundedReceiver<Proposal<R>>) {
    let mut in_flight = FuturesUnordered::new();
    let mut stalled_at = Instant::now();
    loop {
        let may_send = in_flight.is_empty() || Instant::now() >= stalled_at;
        tokio::select! {
            biased;
            Some(()) = in_flight.next() => {}
            first = queued.recv(), if may_send => {
                let Some(first) = first else { return };
                let excess_runs = core.usage.lock().unmerged_runs.saturating_sub(TOLERATED_RUNS);
                if excess_runs > 0 {
                    core.metrics.disk.delayed_entries.inc();
                    sleep(DELAY_PER_RUN * excess_runs as u32).await;
                }
                if gathers && queued.len() < FULL_BATCH { yield_now().await; }
                let mut bytes = first.command.len();
                let mut entry = vec![first];
                while bytes < ENTRY_BYTES && let Ok(next) = queued.try_recv() {
                    bytes += next.command.len();
                    entry.push(next);
                }
                in_flight.push(send(&core, entry));
                stalled_at = Instant::now() + STALL;
            }
            () = sleep_until(stalled_at), if !may_send => {}
        }
    }
}

async fn send<R: 'static>(core: &Core, entry: Vec<Proposal<R>>) {
    let (commands, waiters): (Vec<_>, Vec<_>) =
        entry.into_iter().map(|p| (p.command, (p.waiter, p.budget))).unzip();
    core.metrics.commands.inc_by(commands.len() as u64);
    let committed = tokio::select! {
        biased;
        committed = commit(core, stamped(core, pb::Batch { commands, ..Default::default() })) => committed,
        () = deposed_for_a_while(core) => Err(WriteError::Unknown),
    };
    let mut replies = committed.and_then(|(_, replies)| match replies.map(|it| it.downcast::<Vec<R>>()) {
        Some(Ok(replies)) => Ok(replies.into_iter()),
        _ => Err(WriteError::Unknown),
    });
    for (waiter, _budget) in waiters {
        let reply =
            replies.as_mut().map_err(|error| *error).and_then(|all| all.next().ok_or(WriteError::Unknown));
        waiter.send(reply).ok();
    }
}

async fn deposed_for_a_while(core: &Core) {
    let mut leaderless = 0;
    while leaderless < LEADERLESS_CHECKS {
        sleep(LEADERSHIP_CHECK).await;
        leaderless += u32::from(!core.status.borrow().is_leader());
    }
}

/// Stamps `batch` with the cluster's clock.
pub(crate) fn stamped(core: &Core, batch: pb::Batch) -> Payload {
    let unix_millis = core.clock.now();
    Payload::Batch(pb::Batch { unix_millis, ..batch }.encode_to_vec().into())
}

/// Runs one entry through Raft. Gives its index and, for a batch, its replies.
pub(crate) async fn commit(core: &Core, payload: Payload) -> Result<(u64, Option<Replies>), WriteError> {
    let started = Instant::now();
    match timeout(COMMIT_TIMEOUT, core.raft.client_write(payload)).await {
        Ok(Ok(applied)) => {
            core.metrics.commit_seconds.observe(started.elapsed().as_secs_f64());
            Ok((applied.log_id.index, applied.data))
        }
        // The one error that means that the entry was never appended.
        Ok(Err(RaftError::APIError(ClientWriteError::ForwardToLeader(_)))) => Err(WriteError::NotLeader),
        _ => Err(WriteError::Unknown),
    }
}
