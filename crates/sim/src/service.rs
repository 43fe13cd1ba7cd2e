//! The service that simulated workers run.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use parking_lot::Mutex;
use shardwright_client::{BoxError, Follow, Growth, Order, Shards, Step};
use shardwright_testkit::guarantee;
use tokio::time::sleep;

/// A service whose callbacks only sleep briefly, unless a test makes them hang or fail.
#[derive(Clone, Default)]
pub struct Service {
    /// Every order that any worker has begun.
    pub begun: Arc<Mutex<Vec<Order>>>,
    /// While this is set, that group's callback for that step hangs.
    pub stall: Arc<Mutex<Option<(String, Step)>>>,
    /// While this is set, that group's callback for that step fails.
    pub fail: Arc<Mutex<Option<(String, Step)>>>,
    /// While this is set, that group fails to follow.
    pub cannot_follow: Arc<Mutex<Option<String>>>,
    /// A worker of this group that starts while it is set cannot grow.
    pub cannot_grow: Arc<Mutex<String>>,
    /// How long a standby takes to catch up. `None` if the service does not follow.
    pub(crate) catch_up: Option<Duration>,
    /// Whether a shard is acquired only after a prepare or a follow in the same process, as in a leased map.
    pub(crate) checks_copies: bool,
    /// These are one process's own.
    group: String,
    copies: Arc<Mutex<BTreeSet<u32>>>,
    following: Arc<Mutex<BTreeSet<u32>>>,
}

impl Service {
    /// The same service in a new process, which has no copies.
    pub(crate) fn started_as(&self, group: &str) -> Self {
        Self { group: group.to_owned(), copies: Arc::default(), following: Arc::default(), ..self.clone() }
    }

    async fn step(&self, order: &Order) -> Result<(), BoxError> {
        guarantee!(
            "one role",
            !self.following.lock().contains(&order.shard),
            "it still follows at {order:?}"
        );
        self.begun.lock().push(order.clone());
        let this = Some((order.group.to_string(), order.step));
        sleep(Duration::from_millis(5)).await;
        while *self.stall.lock() == this {
            sleep(Duration::from_millis(5)).await;
        }
        if *self.fail.lock() == this { Err("the disk is on fire".into()) } else { Ok(()) }
    }
}

impl Shards for Service {
    async fn prepare(&self, order: &Order) -> Result<(), BoxError> {
        self.step(order).await?;
        self.copies.lock().insert(order.shard);
        Ok(())
    }

    async fn acquire(&self, order: &Order) -> Result<(), BoxError> {
        let is_warm = !self.checks_copies || self.copies.lock().contains(&order.shard);
        guarantee!("warm start", is_warm, "it has neither prepared nor followed before {order:?}");
        self.step(order).await
    }

    async fn release(&self, order: &Order) -> Result<(), BoxError> {
        self.step(order).await
    }

    async fn drop_shard(&self, order: &Order) -> Result<(), BoxError> {
        self.copies.lock().remove(&order.shard);
        self.step(order).await
    }

    fn grows(&self) -> bool {
        *self.cannot_grow.lock() != self.group
    }

    async fn grow(&self, growth: Growth) -> Result<(), BoxError> {
        guarantee!("one role", self.following.lock().is_empty(), "it still follows at {growth:?}");
        sleep(Duration::from_millis(5)).await;
        let mut copies = self.copies.lock();
        *copies = copies.iter().flat_map(|&parent| growth.children(parent)).collect();
        Ok(())
    }

    fn follows(&self) -> bool {
        self.catch_up.is_some()
    }

    async fn follow(&self, order: &Follow) -> Result<(), BoxError> {
        guarantee!("one role", self.following.lock().insert(order.shard), "it already follows at {order:?}");
        sleep(self.catch_up.unwrap_or_default()).await;
        if self.cannot_follow.lock().as_ref() == Some(&self.group) {
            return Err("the primary refuses".into());
        }
        self.copies.lock().insert(order.shard);
        Ok(())
    }

    async fn unfollow(&self, order: &Follow) -> Result<(), BoxError> {
        self.following.lock().remove(&order.shard);
        Ok(())
    }
}
