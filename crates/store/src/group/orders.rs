//! Carries out the controller's orders.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use shardwright_client::{Order, Step, internal::Duty};
use shardwright_host::{Bug, Task};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::copy::Copier;
use crate::{machine::outbox::Progress, pb::transition::Step as Logged};

/// A large copy leaves the target's disks writing and merging tables, and a freeze would wait behind that at each of
/// its fsyncs. So the target only follows changes for this fraction of the copy's time before it says it is ready.
const SETTLING_DIVISOR: u32 = 8;
const MAX_SETTLING: Duration = Duration::from_secs(10);
/// How long a holder waits, still serving, for its target to catch up.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(10);
/// A target that has not pulled for this long is taken for gone. It is less than a client's request is held, so
/// that an abort can thaw the shard before anyone sees an error.
const TARGET_SILENCE: Duration = Duration::from_secs(1);

pub(super) struct Orders {
    copier: Arc<Copier>,
    /// A copy outlives its prepare: it goes on until the holder has released.
    copies: Mutex<BTreeMap<u32, Task>>,
}

impl Orders {
    pub fn new(copier: Copier) -> Self {
        Self { copier: Arc::new(copier), copies: Mutex::default() }
    }

    async fn prepare(&self, Order { shard, epoch, peer, .. }: Order) -> Result<(), String> {
        let Some(source) = peer else { return Ok(()) };
        let (copier, (signal, caught_up), (failure, failed)) =
            (self.copier.clone(), oneshot::channel(), oneshot::channel());
        let copying = async move { drop(failure.send(copier.copy(shard, epoch, &source, signal).await)) };
        self.copies.lock().insert(shard, self.copier.shared.host.task(copying));
        let started = Instant::now();
        let settled = async {
            caught_up.await.ok()?;
            sleep(MAX_SETTLING.min(started.elapsed() / SETTLING_DIVISOR)).await;
            Some(())
        };
        tokio::select! {
            biased;
            Some(()) = settled => Ok(()),
            ended = failed => ended.unwrap_or_else(|_| Err("the copy was stopped".to_owned())),
        }
    }

    async fn release(&self, Order { shard, epoch, .. }: Order) -> Result<(), String> {
        let transfer = self.copier.shared.published.outbox.find(shard, epoch);
        let mut progress = transfer
            .as_ref()
            .ok_or("the record of what changed during the copy was lost")?
            .progress
            .subscribe();
        let is_ready = |it: &Progress| it.is_nearly_done() && it.last_pull.elapsed() < TARGET_SILENCE;
        let caught_up = timeout(CATCH_UP_TIMEOUT, progress.wait_for(is_ready)).await.is_ok();
        if !caught_up {
            return Err("the target is not keeping up".to_owned());
        }
        self.copier.step(shard, epoch, Logged::Freeze(true)).await?;
        let frozen = Instant::now();
        loop {
            let (delivered, last_pull) = {
                let now = progress.borrow_and_update();
                (now.delivered, now.last_pull)
            };
            if delivered {
                if Bug::DeleteBeforeInstall.is_planted() {
                    self.copier.step(shard, epoch, Logged::Drop(true)).await?;
                }
                return Ok(());
            }
            let heard = timeout_at(last_pull.max(frozen) + TARGET_SILENCE, progress.changed()).await;
            heard.map_err(|_| "the target did not take the last changes")?.ok();
        }
    }
}

impl Duty for Orders {
    fn perform(self: Arc<Self>, order: Order) -> BoxFuture<'static, Result<(), String>> {
        Box::pin(async move {
            self.copies.lock().remove(&order.shard);
            match order.step {
                Step::Prepare => self.prepare(order).await,
                Step::Release => self.release(order).await,
                Step::Acquire => {
                    self.copier.step(order.shard, order.epoch, Logged::Acquire(order.peer.is_some())).await
                }
                Step::Drop => self.copier.step(order.shard, order.epoch, Logged::Drop(true)).await,
            }
        })
    }

    fn renewed(&self, _: Duration) {
        *self.copier.atlas.last_renewal.lock() = Some(Instant::now());
    }

    fn report(&self) -> String {
        self.copier.shared.report.borrow().as_ref().map(|report| report.to_json()).unwrap_or_default()
    }
}
