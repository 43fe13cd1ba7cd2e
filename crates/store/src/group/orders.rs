//! Carries out the controller's orders.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use shardwright_client::{BoxError, Client, Growth, Order, Shards};
use shardwright_host::Task;
use shardwright_replica::Level;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};

use super::{binding::find_map, copy::Copier};
use crate::{
    machine::State,
    outbox::Progress,
    pb::{chunk::Phase, transition::Step as Logged},
};

/// How long a holder waits, still serving, for its target to catch up.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(10);
/// A target that has not pulled for this long is taken for gone. It is less than a client's request is held, so
/// that an abort can thaw the shard before anyone sees an error.
const TARGET_SILENCE: Duration = Duration::from_secs(1);
/// A backup needs a moment at which each shard is served by one group, and tries until it finds one. So after each of
/// its tries, no shard is released for this long.
const BACKUP_HOLD: Duration = Duration::from_secs(1);
const MAX_CLOCK_WAIT: Duration = Duration::from_secs(10);

pub(super) struct Orders {
    controller: Client,
    copier: Arc<Copier>,
    /// A copy outlives its prepare: it goes on until the holder has released.
    copies: Mutex<BTreeMap<u32, Task>>,
    /// How many shards the group had when its worker started.
    shards: usize,
}

impl Orders {
    pub fn new(controller: Client, copier: Copier, shards: usize) -> Self {
        Self { controller, copier: Arc::new(copier), copies: Mutex::default(), shards }
    }

    /// A group whose data is out of date neither serves it nor passes it on.
    fn check_standing(&self) -> Result<(), &'static str> {
        let is_rolled_back = self.copier.node.standing.read().evidence().is_some();
        if is_rolled_back { Err("the group's data is from an older copy of its disks") } else { Ok(()) }
    }

    /// The number of shards that an order goes by.
    fn shards_of(&self, order: &Order) -> usize {
        order.shards.map_or_else(|| self.copier.node.published.latest().state.shards.len(), |it| it as usize)
    }

    async fn step(&self, order: &Order, step: Logged) -> Result<(), String> {
        self.copier.node.step(self.shards_of(order), order.shard, order.epoch, step).await
    }

    fn stop_copying(&self, shard: u32) {
        self.copies.lock().remove(&shard);
    }

    /// Starts a copy in the background. The future resolves once it has nearly caught up with the holder.
    fn start_copying(
        &self,
        (shard, shards): (u32, usize),
        epoch: u64,
        source: String,
    ) -> impl Future<Output = Result<(), String>> + use<> {
        let copier = self.copier.clone();
        let (signal, caught_up) = oneshot::channel();
        let (failure, failed) = oneshot::channel();
        let copying =
            async move { drop(failure.send(copier.copy((shard, shards), epoch, &source, signal).await)) };
        self.copies.lock().insert(shard, self.copier.node.host.task(copying));
        async {
            tokio::select! {
                biased;
                Ok(()) = caught_up => Ok(()),
                ended = failed => ended.unwrap_or_else(|_| Err("the copy was stopped".to_owned())),
            }
        }
    }

    /// Goes on with the copies that an earlier leader left unfinished. If their prepares were acknowledged, no order
    /// will ask for that.
    fn resume_copies(&self, state: &State) {
        for (shard, record) in (0..).zip(state.shards.iter()) {
            if let Some(staged) = record
                .staged
                .filter(|it| it.epoch == record.epoch && !it.areas.is_some_and(|it| it.is_shared))
                && let Some((holder, _)) = state.holder(shard)
                && !self.copies.lock().contains_key(&shard)
            {
                drop(self.start_copying(
                    (shard, state.shards.len()),
                    staged.epoch,
                    holder.store_group.clone(),
                ));
            }
        }
    }

    /// A restore cuts each group's log at one time, by that group's clock. So a drop must have a later time than the
    /// target's last chunk, or a cut could fall where neither has the shard.
    async fn wait_for_targets_clock(&self, shard: u32) {
        let node = &self.copier.node;
        let delivered_at_ms =
            node.published.outbox.progress.borrow().get(&shard).map_or(0, |it| it.delivered_at_ms);
        let ahead_ms = (delivered_at_ms + 1).saturating_sub(node.replica.now());
        if ahead_ms > 0 && node.replica.archive().is_some() {
            sleep(Duration::from_millis(ahead_ms).min(MAX_CLOCK_WAIT)).await;
        }
    }

    /// Waits for the target to catch up, stops serving the shard, and waits for the target to commit the last changes.
    async fn freeze_and_deliver(&self, order: &Order) -> Result<(), String> {
        let Order { shard, epoch, .. } = *order;
        let held_until = || self.copier.node.last_backup.lock().map(|at| at + BACKUP_HOLD);
        while let Some(end) = held_until().filter(|&end| end > Instant::now()) {
            sleep_until(end).await;
        }
        let node = &self.copier.node;
        let mut progress = node.published.outbox.progress.subscribe();
        // An earlier leader may have got this far.
        if node.published.latest().state.shards.get(shard as usize).is_none_or(|it| it.released != epoch) {
            let is_ready = |it: &Progress| {
                it.epoch == epoch && it.phase >= Phase::CaughtUp && it.last_pull.elapsed() < TARGET_SILENCE
            };
            let caught_up = progress.wait_for(|all| all.get(&shard).is_some_and(is_ready));
            timeout(CATCH_UP_TIMEOUT, caught_up).await.map(drop).or(Err("the target is not keeping up"))?;
        }
        self.step(order, Logged::Freeze(true)).await?;
        let frozen = Instant::now();
        loop {
            let last_pull = match progress.borrow_and_update().get(&shard).filter(|it| it.epoch == epoch) {
                Some(Progress { is_delivered: true, .. }) => return Ok(()),
                seen => seen.map_or(frozen, |it| it.last_pull.max(frozen)),
            };
            let heard = timeout_at(last_pull + TARGET_SILENCE, progress.changed()).await;
            heard.map_err(|_| "the target did not take the last changes")?.ok();
        }
    }
}

impl Shards for Orders {
    async fn prepare(&self, order: &Order) -> Result<(), BoxError> {
        self.check_standing()?;
        self.stop_copying(order.shard);
        let Some(source) = &order.peer else { return Ok(()) };
        self.start_copying((order.shard, self.shards_of(order)), order.epoch, source.to_string()).await?;
        // Now, so that few are left to copy while the shard's clients wait.
        Ok(self.copier.copy_scripts(source).await?)
    }

    async fn release(&self, order: &Order) -> Result<(), BoxError> {
        // With no peer, only the attachment has ended. The group still has the only copy, and goes on serving it.
        if order.peer.is_none() {
            return Ok(());
        }
        self.check_standing()?;
        self.stop_copying(order.shard);
        Ok(self.freeze_and_deliver(order).await?)
    }

    async fn acquire(&self, order: &Order) -> Result<(), BoxError> {
        self.check_standing()?;
        self.stop_copying(order.shard);
        Ok(self.step(order, Logged::Acquire(order.peer.is_some())).await?)
    }

    async fn drop_shard(&self, order: &Order) -> Result<(), BoxError> {
        self.stop_copying(order.shard);
        self.wait_for_targets_clock(order.shard).await;
        Ok(self.step(order, Logged::Drop(true)).await?)
    }

    fn grows(&self) -> bool {
        let node = &self.copier.node;
        !node.settings.standalone && node.replica.level() >= Level::THREE
    }

    /// The group serves by its own log and not by the worker's guards, so no key is unserved meanwhile.
    async fn grow(&self, growth: Growth) -> Result<(), BoxError> {
        Ok(self.copier.node.grow(growth.to).await?)
    }

    async fn holdings(&self) -> Result<Option<BTreeMap<u32, u64>>, BoxError> {
        let node = &self.copier.node;
        find_map(node, &self.controller).await?;
        // A deposed leader must not take the attachment back from its successor.
        node.replica.barrier().await?;
        let snapshot = node.published.latest();
        if snapshot.state.shards.len() != self.shards {
            return Err("the map has grown".into());
        }
        self.resume_copies(&snapshot.state);
        let epochs = snapshot.state.shards.iter().map(|shard| shard.serving.max(shard.restored));
        Ok(Some((0..).zip(epochs).filter(|&(_, epoch)| epoch > 0).collect()))
    }

    fn work_done(&self) -> Option<BTreeMap<u32, u64>> {
        let node = &self.copier.node;
        let state = &node.published.latest().state;
        let commands = |shard| {
            state.slots_of(shard).map(|slot| node.commands_run[usize::from(slot)].load(Relaxed)).sum()
        };
        Some(state.served().map(|(shard, _)| (shard, commands(shard))).collect())
    }

    fn report(&self) -> String {
        self.copier.node.report.borrow().as_ref().map(|report| report.to_json()).unwrap_or_default()
    }
}
