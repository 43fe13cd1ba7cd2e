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

pub(crate) struct Barrier {
    queue: mpsc::Sender<Waiter>,
    _task: Task,
}

impl Barrier {
    pub fn start(core: Arc<Core>) -> Self {
        let (queue, queued) = mpsc::channel(QUEUE);
        Self { queue, _task: core.host.clone().task(run(core, queued)) }
    }

    pub async fn pass(&self) -> Result<u64, NotLeader> {
        let (waiter, passed) = oneshot::channel();
        self.queue.send(waiter).await.map_err(|_| NotLeader)?;
        passed.await.unwrap_or(Err(NotLeader))
    }
}

async fn run(core: Arc<Core>, mut queued: mpsc::Receiver<Waiter>) {
    let mut round = Vec::new();
    while queued.recv_many(&mut round, QUEUE).await > 0 {
        // Reads that are already on this node's sockets join in.
        yield_now().await;
        round.extend(iter::from_fn(|| queued.try_recv().ok()).take(QUEUE));
        let result = match timeout(ROUND_TIMEOUT, core.raft.ensure_linearizable(ReadPolicy::ReadIndex)).await
        {
            Ok(Ok(read)) => Ok(read.committed_leader_id().term),
            _ => Err(NotLeader),
        };
        round.drain(..).for_each(|waiter| _ = waiter.send(result));
    }
}
