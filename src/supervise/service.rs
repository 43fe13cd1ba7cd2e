//! The worker's view of its children: it passes the controller's orders on to the watchdog, and follows what that says.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use shardwright_client::{BoxError, Follow, Order, Shards, Worker};
use tokio::sync::{mpsc, oneshot};

use super::{
    descendants::cpu_millis,
    messages::{Inbox, ToWatchdog, ToWorker},
    standbys::Standbys,
    state_dir::StateDir,
};

#[derive(Default)]
pub struct Children {
    /// The epoch at which each shard's child has been started.
    pub started: BTreeMap<u32, u64>,
    /// The process group of each child that runs now.
    pub running: BTreeMap<u32, Pid>,
    pub failing: BTreeSet<u32>,
    /// How many times a child has ended unasked.
    pub exits: u64,
    /// The uptime at which the lease ends.
    pub leased_until: Duration,
    /// Who waits for each shard's child to stop. The watchdog answers every stop, in order.
    stopping: BTreeMap<u32, VecDeque<oneshot::Sender<()>>>,
}

pub struct Service {
    pub watchdog: mpsc::UnboundedSender<ToWatchdog>,
    pub children: Arc<Mutex<Children>>,
    pub standbys: Standbys,
    pub state: Option<StateDir>,
}

impl Shards for Service {
    async fn prepare(&self, order: &Order) -> Result<(), BoxError> {
        self.standbys.hooks.prepare(order).await
    }

    async fn acquire(&self, order: &Order) -> Result<(), BoxError> {
        let Order { shard, epoch, .. } = *order;
        // A child that was not ready in time is left running.
        if self.children.lock().started.insert(shard, epoch) != Some(epoch) {
            tracing::info!(shard, epoch, "acquired");
            self.watchdog.send(ToWatchdog::Start {
                shard,
                epoch,
                name: order.name.as_deref().map(str::to_owned),
            })?;
        }
        self.standbys.hooks.until_ready(order, || self.children.lock().failing.contains(&shard)).await
    }

    async fn release(&self, order: &Order) -> Result<(), BoxError> {
        let (waiter, stopped) = oneshot::channel();
        self.children.lock().started.remove(&order.shard);
        self.children.lock().stopping.entry(order.shard).or_default().push_back(waiter);
        self.watchdog.send(ToWatchdog::Stop { shard: order.shard })?;
        stopped.await?;
        tracing::info!(shard = order.shard, "released");
        Ok(())
    }

    fn follows(&self) -> bool {
        self.standbys.hooks.can_follow()
    }

    async fn follow(&self, order: &Follow) -> Result<(), BoxError> {
        self.standbys.follow(order).await
    }

    async fn unfollow(&self, order: &Follow) -> Result<(), BoxError> {
        self.standbys.unfollow(order.shard).await;
        Ok(())
    }

    fn work_done(&self) -> Option<BTreeMap<u32, u64>> {
        let running = self.children.lock().running.clone();
        Some(cpu_millis(&running))
    }

    fn attached(&self, incarnation: u64) {
        if let Some(Err(error)) = self.state.as_ref().map(|state| state.save(Some(incarnation))) {
            tracing::warn!(%error, "cannot write in --state-dir; after a crash, this worker will wait for its lease");
        }
    }

    fn leased_until(&self, uptime: Duration) {
        self.children.lock().leased_until = uptime;
        self.watchdog.send(ToWatchdog::LeasedUntil(uptime)).ok();
    }
}

/// Handles the watchdog's messages. If the watchdog dies, this kills the children that it left, and returns.
pub async fn follow_watchdog(mut inbox: Inbox, children: &Mutex<Children>, worker: &Worker) {
    while let Some(message) = inbox.next().await {
        let mut children = children.lock();
        match message {
            ToWorker::Running { shard, group } => match group.and_then(Pid::from_raw) {
                Some(group) => drop(children.running.insert(shard, group)),
                None => drop(children.running.remove(&shard)),
            },
            ToWorker::Stopped { shard } => {
                children.failing.remove(&shard);
                children.stopping.get_mut(&shard).and_then(VecDeque::pop_front).map(|waiter| waiter.send(()));
            }
            ToWorker::Exited { shard, error } => {
                children.exits += 1;
                if let Some(error) = error {
                    children.failing.insert(shard);
                    worker.report_failure(shard, error);
                }
            }
            ToWorker::Recovered { shard } => {
                children.failing.remove(&shard);
                worker.clear_failure(shard);
            }
        }
    }
    children.lock().running.values().for_each(|&group| _ = kill_process_group(group, Signal::KILL));
}
