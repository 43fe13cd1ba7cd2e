//! Passes the controller's orders on, to the watchdog or to the upstream, and follows what the watchdog says.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use futures::future::try_join_all;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::json;
use shardwright_client::{BoxError, Follow, Growth, Order, Shards};
use tokio::sync::{mpsc, oneshot};

use super::{
    descendants::cpu_millis,
    hooks::Environment,
    messages::{Inbox, ToWatchdog, ToWorker},
    repeats::{Repeats, Results},
    state_dir::StateDir,
    upstream::Upstream,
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

impl Children {
    /// Resolves once nothing that the shard's command started runs.
    pub fn stop(
        &mut self,
        shard: u32,
        watchdog: &mpsc::UnboundedSender<ToWatchdog>,
    ) -> oneshot::Receiver<()> {
        let (waiter, stopped) = oneshot::channel();
        if watchdog.send(ToWatchdog::Stop { shard }).is_ok() {
            self.stopping.entry(shard).or_default().push_back(waiter);
        }
        stopped
    }
}

pub struct Service {
    pub watchdog: mpsc::UnboundedSender<ToWatchdog>,
    pub children: Arc<Mutex<Children>>,
    pub repeats: Repeats,
    pub state: Option<StateDir>,
    /// With one, no shard has a child.
    pub upstream: Option<Arc<Upstream>>,
    pub environment: Environment,
    pub client_options: Vec<String>,
    pub grows: bool,
}

impl Service {
    /// Stops all that runs for one shard.
    async fn stop(&self, shard: u32) -> Result<(), BoxError> {
        // A later acquire at this epoch must start the command again, even if this call is cut short.
        self.children.lock().started.entry(shard).and_modify(|epoch| *epoch = 0);
        self.repeats.stop(shard).await;
        if self.upstream.is_none() {
            let stopped = self.children.lock().stop(shard, &self.watchdog);
            stopped.await?;
        }
        self.children.lock().started.remove(&shard);
        Ok(())
    }

    async fn tell_upstream(&self, order: &Order) -> Result<(), BoxError> {
        let Some(upstream) = &self.upstream else { return Ok(()) };
        upstream.carry_out(order).await
    }
}

impl Shards for Service {
    fn report(&self) -> String {
        let proxy =
            |it: &Arc<Upstream>| json!({"upstream": it.caller.upstream.to_string(), "outage": it.outage()});
        self.upstream.as_ref().map(|it| json!({"proxy": proxy(it)}).to_string()).unwrap_or_default()
    }

    async fn prepare(&self, order: &Order) -> Result<(), BoxError> {
        self.repeats.hooks.prepare(order).await?;
        self.tell_upstream(order).await
    }

    async fn acquire(&self, order: &Order) -> Result<(), BoxError> {
        let Order { shard, epoch, .. } = *order;
        // A child that was not ready in time is left running.
        if self.children.lock().started.insert(shard, epoch) != Some(epoch) {
            tracing::info!(shard, epoch, "acquired");
            if self.upstream.is_none() {
                self.watchdog.send(ToWatchdog::Start(order.into()))?;
            }
        }
        self.tell_upstream(order).await?;
        self.repeats.hooks.until_ready(order, || self.children.lock().failing.contains(&shard)).await?;
        self.repeats.keep_asking_if_alive(order).await;
        Ok(())
    }

    async fn release(&self, order: &Order) -> Result<(), BoxError> {
        self.stop(order.shard).await?;
        self.tell_upstream(order).await?;
        tracing::info!(shard = order.shard, "released");
        Ok(())
    }

    async fn drop_shard(&self, order: &Order) -> Result<(), BoxError> {
        self.tell_upstream(order).await
    }

    fn grows(&self) -> bool {
        self.grows
    }

    async fn grow(&self, growth: Growth) -> Result<(), BoxError> {
        let parents: Vec<_> = self.children.lock().started.keys().copied().collect();
        try_join_all(parents.into_iter().map(|shard| self.stop(shard))).await?;
        if let Some(upstream) = &self.upstream {
            upstream.grow(growth).await?;
        }
        tracing::info!(from = growth.from, to = growth.to, "the map has grown");
        Ok(())
    }

    fn follows(&self) -> bool {
        self.repeats.hooks.can_follow() || self.upstream.is_some()
    }

    async fn follow(&self, order: &Follow) -> Result<(), BoxError> {
        if let Some(upstream) = &self.upstream {
            upstream.follow(&self.environment.group, order).await?;
        }
        self.repeats.follow(order).await
    }

    async fn unfollow(&self, order: &Follow) -> Result<(), BoxError> {
        self.upstream.iter().for_each(|upstream| upstream.unfollow(order.shard));
        self.repeats.stop(order.shard).await;
        Ok(())
    }

    /// An upstream's load is the count of its requests, which the library keeps.
    fn work_done(&self) -> Option<BTreeMap<u32, u64>> {
        let running = self.children.lock().running.clone();
        self.upstream.is_none().then(|| cpu_millis(&running))
    }

    fn attached(&self, incarnation: u64) {
        // With a state directory the lease is left to run, because a successor is to take the shards back.
        let Some(state) = &self.state else {
            let (Environment { map, group, .. }, options) =
                (self.environment.clone(), self.client_options.clone());
            return drop(self.watchdog.send(ToWatchdog::Attached { options, map, group, incarnation }));
        };
        if let Err(error) = state.save(Some(incarnation)) {
            tracing::warn!(%error, "cannot write in --state-dir; after a crash, this worker will wait for its lease");
        }
    }

    fn leased_until(&self, uptime: Duration) {
        self.children.lock().leased_until = uptime;
        if self.upstream.is_none() {
            self.watchdog.send(ToWatchdog::LeasedUntil(uptime)).ok();
        }
    }
}

/// Handles the watchdog's messages. If the watchdog dies, this kills the children that it left, and returns.
pub async fn follow_watchdog(
    mut inbox: Inbox,
    children: &Mutex<Children>,
    upstream: Option<&Upstream>,
    results: &Results,
) {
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
                match (error, upstream) {
                    (Some(error), Some(upstream)) => {
                        upstream.has_died(format!("the upstream is down: {error}"))
                    }
                    (Some(error), None) => {
                        children.failing.insert(shard);
                        results.send((shard, Err(error.into()))).ok();
                    }
                    (None, _) => {}
                }
            }
            ToWorker::Recovered { shard } => {
                if children.failing.remove(&shard) {
                    results.send((shard, Ok(()))).ok();
                }
            }
        }
    }
    children.lock().running.values().for_each(|&group| _ = kill_process_group(group, Signal::KILL));
}
