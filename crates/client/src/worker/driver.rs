//! Carries out one incarnation's orders by calling the service's [`Shards`] methods. An incarnation is one attachment
//! of this process to its group.
//!
//! A shard's gate, which admits requests, opens only after `acquire` has succeeded. In a hand-off it closes, and the
//! requests that it admitted finish, before `release` is called.

use std::{collections::BTreeMap, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{join, join_all, try_join_all},
};
use parking_lot::Mutex;
use shardwright_host::Bug;
use shardwright_placement::Growth;
use shardwright_proto::{
    MAX_FAILING,
    model::{Order, Step},
    v1,
};
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{
    gates::Gates,
    loads::Meter,
    shards::{BoxError, Follow, Shards},
};

const ENDED: &str = "the incarnation has ended";

#[derive(Debug, Clone, Copy)]
pub(super) struct Timeouts {
    pub prepare: Duration,
    pub step: Duration,
}

/// Shared between a `Worker` and its incarnations: what goes with renewals, and when they are sent.
#[derive(Default)]
pub(super) struct Renewals {
    pub requested: Notify,
    pub last_success: Mutex<Option<Instant>>,
    /// What the service has said is failing, by shard: the latest error, and how many there have been.
    pub failing: Mutex<BTreeMap<u32, (String, u32)>>,
}

pub(super) struct ShardDriver<S> {
    pub service: Arc<S>,
    gates: Arc<Gates>,
    pub renewals: Arc<Renewals>,
    timeouts: Timeouts,
    /// How long the worker may serve, counted from when it sent a renewal that succeeded. `None` in a durable map,
    /// where no timer can take a shard away.
    validity: Option<Duration>,
    /// The acquire order of each shard that the service may be working on. Absent once the incarnation has ended.
    held: Mutex<Option<BTreeMap<u32, Order>>>,
    /// The order of each shard that the service may be following. Absent once the incarnation has ended.
    followed: Mutex<Option<BTreeMap<u32, Follow>>>,
    meter: Mutex<Meter>,
    /// Held while the service divides its shards.
    growing: tokio::sync::Mutex<()>,
    /// Shared by the orders that are under way. An aborted task runs on until it next yields, which may take long.
    performing: tokio::sync::RwLock<()>,
}

/// Runs one of the service's callbacks, and turns an error, a panic or a timeout into a message.
async fn bounded(limit: Duration, call: impl Future<Output = Result<(), BoxError>>) -> Result<(), String> {
    match timeout(limit, AssertUnwindSafe(call).catch_unwind()).await {
        Ok(Ok(result)) => result.map_err(|error| error.to_string()),
        Ok(Err(_)) => Err("it panicked".to_owned()),
        Err(_) => Err(format!("it took more than {limit:?}")),
    }
}

impl<S: Shards> ShardDriver<S> {
    pub fn new(
        service: Arc<S>,
        gates: Arc<Gates>,
        renewals: Arc<Renewals>,
        timeouts: Timeouts,
        lease: Option<Duration>,
    ) -> Self {
        // The margin covers clocks that run at slightly different rates.
        let validity = lease.map(|lease| lease - lease / 10);
        let (held, followed) = (Mutex::new(Some(BTreeMap::new())), Mutex::new(Some(BTreeMap::new())));
        Self {
            service,
            gates,
            renewals,
            timeouts,
            validity,
            held,
            followed,
            meter: Mutex::default(),
            growing: Default::default(),
            performing: Default::default(),
        }
    }

    /// Runs `change` unless the incarnation has ended. A task that was aborted may still run briefly, and must not open
    /// a gate then.
    fn while_attached(&self, change: impl FnOnce(&mut BTreeMap<u32, Order>)) -> Result<(), String> {
        self.held.lock().as_mut().map(change).ok_or_else(|| ENDED.to_owned())
    }

    /// Opens the gate of a shard that the service says it already serves.
    pub fn resume(&self, order: Order) {
        self.gates.open(&order);
        self.while_attached(|held| drop(held.insert(order.shard, order))).ok();
    }

    async fn acquire(&self, order: &Order) -> Result<(), String> {
        self.while_attached(|held| {
            if held.insert(order.shard, order.clone()).is_none_or(|old| old.epoch != order.epoch) {
                self.renewals.failing.lock().remove(&order.shard);
            }
        })?;
        bounded(self.timeouts.step, async { self.service.acquire(order).await }).await?;
        self.while_attached(|_| self.gates.open(order))
    }

    async fn release(&self, order: &Order) -> Result<(), String> {
        self.while_attached(|_| self.gates.close(order))?;
        let drained = timeout(self.timeouts.step, self.gates.drain(order.shard)).await;
        drained.map_err(|_| format!("a guard was still held after {:?}", self.timeouts.step))?;
        bounded(self.timeouts.step, async { self.service.release(order).await }).await?;
        self.while_attached(|held| drop(held.remove(&order.shard)))
    }

    /// If the map has grown to `shards`, stops serving every parent and has the service divide them. It must come before
    /// any order for a child, because the controller takes that order's acknowledgement to mean so.
    async fn keep_up_with(&self, shards: Option<u32>) -> Result<(), String> {
        let growth = || Some(Growth { from: self.gates.shards()?, to: shards? }).filter(|it| it.to > it.from);
        if growth().is_none() {
            return Ok(());
        }
        let _lock = self.growing.lock().await;
        let Some(growth) = growth() else { return Ok(()) };
        let followed: Vec<_> = self.followed.lock().iter().flatten().map(|(&shard, _)| shard).collect();
        try_join_all(followed.into_iter().map(|shard| self.unfollow(shard))).await?;
        let mut parents = Vec::new();
        self.while_attached(|held| {
            for order in held.values() {
                self.gates.set_arriving(order, true);
                Bug::ServeParentAfterGrowth.skips_if(true, || self.gates.close(order));
                parents.push(order.shard);
            }
        })?;
        let drained =
            timeout(self.timeouts.step, join_all(parents.into_iter().map(|it| self.gates.drain(it)))).await;
        drained.map_err(|_| format!("a guard was still held after {:?}", self.timeouts.step))?;
        bounded(self.timeouts.step, async { self.service.grow(growth).await }).await?;
        self.while_attached(|held| {
            held.clear();
            self.gates.resize(growth.to);
        })
    }

    async fn follow(&self, order: Order) -> Result<(), String> {
        let Order { shard, name, epoch, peer, servers, shards, parent, .. } = order;
        let primary = peer.ok_or("the order names no primary")?;
        let order = Follow { shard, name, epoch, primary, servers, shards, parent };
        self.followed.lock().as_mut().ok_or(ENDED)?.insert(shard, order.clone());
        bounded(self.timeouts.prepare, async { self.service.follow(&order).await }).await
    }

    /// Stops following the shard, if the service may be.
    async fn unfollow(&self, shard: u32) -> Result<(), String> {
        let Some(order) = self.followed.lock().as_ref().and_then(|all| all.get(&shard)).cloned() else {
            return Ok(());
        };
        bounded(self.timeouts.step, async { self.service.unfollow(&order).await }).await?;
        self.followed.lock().as_mut().map(|all| all.remove(&shard));
        self.renewals.failing.lock().remove(&shard);
        Ok(())
    }

    /// The shards held and their epochs. The next attach sends them, in case the controller was restored from a backup.
    pub fn holdings(&self) -> Vec<v1::Holding> {
        let held = self.held.lock();
        held.iter()
            .flatten()
            .map(|(&shard, order)| v1::Holding {
                shard,
                epoch: order.epoch,
                name: order.name.as_ref().map(ToString::to_string).unwrap_or_default(),
            })
            .collect()
    }

    /// Ends the incarnation: closes every gate, and has the service release every shard. Tells whether all of that
    /// succeeded, and so whether it is safe to say that this process serves nothing.
    pub async fn release_all(&self) -> bool {
        let held = self.held.lock().take().unwrap_or_default();
        held.values().for_each(|order| self.gates.close(order));
        let _alone = self.performing.write().await;
        let releases = held.into_values().map(|mut order| async move {
            order.step = Step::Release;
            order.held_epoch = Some(order.epoch);
            order.peer = None;
            order.servers = Vec::new();
            let drained = timeout(self.timeouts.step, self.gates.drain(order.shard)).await;
            let released = bounded(self.timeouts.step, async { self.service.release(&order).await }).await;
            if let Err(error) = &released {
                tracing::error!(shard = order.shard, error, "a shard could not be released");
            }
            drained.is_ok() && released.is_ok()
        });
        let followed = self.followed.lock().take().unwrap_or_default();
        let unfollows = followed.values().map(|order| async move {
            if let Err(error) =
                bounded(self.timeouts.step, async { self.service.unfollow(order).await }).await
            {
                tracing::error!(shard = order.shard, error, "a shard could not be unfollowed");
            }
        });
        join(join_all(releases), join_all(unfollows)).await.0.into_iter().all(|released| released)
    }

    /// Carries out one order. An error is shown in the map's status.
    pub async fn perform(&self, order: Order) -> Result<(), String> {
        let _performing = self.performing.read().await;
        self.keep_up_with(order.shards).await?;
        self.unfollow(order.shard).await?;
        if order.step != Step::Follow {
            self.gates.set_arriving(&order, order.step == Step::Acquire);
        }
        match order.step {
            Step::Follow => self.follow(order).await,
            Step::Prepare => {
                bounded(self.timeouts.prepare, async { self.service.prepare(&order).await }).await?;
                self.while_attached(|_| self.gates.set_arriving(&order, true))
            }
            Step::Release => self.release(&order).await,
            Step::Acquire => self.acquire(&order).await,
            Step::Drop => bounded(self.timeouts.step, async { self.service.drop_shard(&order).await }).await,
        }
    }

    /// The loads to send with the next renewal. There are none until they are due.
    pub fn loads(&self) -> Vec<v1::ShardLoad> {
        if !self.meter.lock().due_in().is_zero() {
            return Vec::new();
        }
        let own = self.service.work_done();
        let total = |(&shard, order): (&u32, &Order)| {
            let requests = self.gates.requests(shard)?;
            Some((shard, (order.epoch, own.as_ref().map_or(Some(requests), |own| own.get(&shard).copied())?)))
        };
        let totals = self.held.lock().iter().flatten().filter_map(total).collect();
        self.meter.lock().read(totals)
    }

    /// How long until loads are due, given that the controller wants them every `interval`.
    pub fn loads_due_in(&self, interval: Duration) -> Duration {
        let mut meter = self.meter.lock();
        meter.interval = interval;
        meter.due_in()
    }

    /// The shards that are held and cannot be served.
    pub fn failing(&self) -> Vec<v1::ShardFailure> {
        let (held, followed) = (self.held.lock(), self.followed.lock());
        let mut failing = self.renewals.failing.lock();
        let epoch_of = |shard: &u32| {
            held.as_ref()?
                .get(shard)
                .map(|it| it.epoch)
                .or_else(|| Some(followed.as_ref()?.get(shard)?.epoch))
        };
        failing.retain(|shard, _| epoch_of(shard).is_some());
        let describe = |(shard, (error, attempts)): (&u32, &(String, u32))| {
            Some(v1::ShardFailure {
                shard: *shard,
                epoch: epoch_of(shard)?,
                error: error.clone(),
                attempts: *attempts,
            })
        };
        failing.iter().take(MAX_FAILING).filter_map(describe).collect()
    }

    /// A renewal has succeeded. `sent` is the uptime at which it was sent.
    pub fn renewed(&self, sent: Duration, keep_serving: bool) {
        let until = self.validity.filter(|_| !keep_serving).map_or(Duration::MAX, |validity| sent + validity);
        self.gates.set_valid_until(until);
        self.service.leased_until(until);
        *self.renewals.last_success.lock() = Some(Instant::now());
    }
}
