//! The worker's side of the protocol, for one incarnation: it renews the lease, fetches orders, carries them out and
//! acknowledges them. An incarnation is one attachment of a process to its group, from the attach until a detach or the
//! loss of the lease. An order tells the group to do one step of a hand-off: prepare, release, acquire or drop. Or it
//! tells the group to follow the shard, as a standby.
//!
//! Each shard has at most one order running, and the latest one waiting behind it. A newer order cancels a running
//! prepare or follow, which may take hours. It waits for any other step, which must not be left half done.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use futures::future::join_all;
use shardwright_host::{Backoff, Host, Task};
use shardwright_proto::{
    Error, FromWire,
    model::{Attachment, Holding, Order, Place, Step},
    v1,
};
use tokio::{
    sync::{mpsc, watch},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{driver::ShardDriver, shards::Shards};
use crate::client::Client;

const ORDERS_WAIT: Duration = Duration::from_secs(30);
const MAX_ACKS: usize = 10_000;
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// One incarnation of a group: what the controller answered to the attach, and the client to reach it with.
pub struct Session {
    client: Client,
    group: String,
    pub attachment: Attachment,
    /// The uptime from which the first lease counts.
    pub attached_at: Duration,
    /// Whether the group is joined, leaving or has left, as of the last reply that fetched orders.
    pub place: watch::Sender<Place>,
}

/// The task that carries out one shard's latest order.
struct Runner {
    superseded: CancellationToken,
    task: Task,
}

impl Session {
    pub async fn attach(client: &Client, request: v1::AttachRequest) -> Result<Self, Error> {
        let attached_at = client.transport().host.uptime();
        let group = request.group.clone();
        let attachment = client.call(request).await?;
        let place = watch::Sender::new(Place::Joined);
        Ok(Self { client: client.clone(), group, attachment, attached_at, place })
    }

    pub fn lease(&self) -> Duration {
        Duration::from_millis(self.attachment.lease_ms)
    }

    /// How many shards the map had at the attach, unless it is named.
    pub fn shards(&self) -> Option<u32> {
        (!self.attachment.map.named).then_some(self.attachment.map.shards)
    }

    fn names(&self) -> (String, String, u64) {
        (self.attachment.map.name.to_string(), self.group.clone(), self.attachment.incarnation)
    }

    fn host(&self) -> &Host {
        &self.client.transport().host
    }

    /// An acquire order for each shard that a durable group held before this process attached.
    pub fn resumed(&self) -> Vec<Order> {
        let shards = self.shards();
        let acquire = |&Holding { shard, epoch, ref name, .. }| {
            let name = name.as_deref().unwrap_or_default().to_owned();
            let group = self.group.clone();
            let step = Step::Acquire.into();
            Order::from_wire(v1::Order { group, shard, epoch, step, name, shards, ..Default::default() }).ok()
        };
        self.attachment.holdings.iter().filter_map(acquire).collect()
    }

    /// Carries out `first`, and follows the protocol until the controller ends the incarnation. Dropping this stops
    /// every running order.
    pub async fn run(&self, driver: Arc<ShardDriver<impl Shards>>, first: Vec<Order>) -> Error {
        let (done, to_ack) = mpsc::unbounded_channel();
        let Err(error) = tokio::select! {
            biased;
            ended = self.keep_renewing(&driver) => ended,
            ended = self.keep_acknowledging(to_ack) => ended,
            ended = self.keep_taking_orders(&driver, first, done) => ended,
        };
        error
    }

    pub async fn detach(&self, restart: bool) -> Result<Place, Error> {
        let (map, group, incarnation) = self.names();
        Place::from_wire(
            self.client.transport().call(v1::DetachRequest { map, group, incarnation, restart }).await?.place,
        )
    }

    /// After a transient error, pauses and returns `None` so that the caller tries again. Passes on any other result.
    pub async fn pause_if_transient<T>(&self, result: Result<T, Error>) -> Result<Option<T>, Error> {
        match result {
            Err(error) if error.is_transient() => sleep(self.host().jitter(RETRY_PAUSE)).await,
            Err(error) if self.client.transport().may_pass(&error) => {
                tracing::warn!(%error, "waiting for the token's file or the controller to change");
                sleep(self.host().jitter((self.lease() / 5).min(Duration::from_secs(1)))).await;
            }
            result => return result.map(Some),
        }
        Ok(None)
    }

    async fn keep_renewing(&self, driver: &ShardDriver<impl Shards>) -> Result<Infallible, Error> {
        let interval = self.lease() / 5;
        let mut has_warned = false;
        let attempt_timeout = interval.clamp(Duration::from_millis(250), Duration::from_secs(1));
        loop {
            let (map, group, incarnation) = self.names();
            let sent = self.host().uptime();
            let request = v1::RenewRequest {
                map,
                group,
                incarnation,
                report: driver.service.report(),
                failing: driver.failing(),
                loads: driver.loads(),
                ..Default::default()
            };
            let renewed =
                self.client.transport().call_within(request, attempt_timeout, attempt_timeout * 7).await;
            if let Some(standing) = self.pause_if_transient(renewed).await? {
                driver.renewed(sent, standing.keep_serving);
                if standing.report_dropped && !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!("the controller drops this worker's report, which may be up to 4 KiB");
                }
                let loads_due = driver.loads_due_in(Duration::from_millis(standing.load_interval_ms));
                let due = (sent + interval).saturating_sub(self.host().uptime());
                // Loads wait for a renewal that is due anyway, unless they are wanted more often than that.
                let is_urgent = u128::from(standing.load_interval_ms) < interval.as_millis();
                timeout(
                    if is_urgent { due.min(loads_due) } else { due },
                    driver.renewals.requested.notified(),
                )
                .await
                .ok();
            }
        }
    }

    async fn keep_acknowledging(
        &self,
        mut to_ack: mpsc::UnboundedReceiver<v1::Ack>,
    ) -> Result<Infallible, Error> {
        let mut acks = Vec::new();
        loop {
            if acks.is_empty() {
                to_ack.recv_many(&mut acks, MAX_ACKS).await;
            }
            let (map, group, incarnation) = self.names();
            let request = v1::AckRequest { map, group, incarnation, acks: acks.clone(), request: None };
            if self.pause_if_transient(self.client.transport().call(request).await).await?.is_some() {
                acks.clear();
            }
        }
    }

    /// Starts `orders`, and then long-polls for more. Each runs in its own task, which sends its result to `done`.
    async fn keep_taking_orders(
        &self,
        driver: &Arc<ShardDriver<impl Shards>>,
        mut orders: Vec<Order>,
        done: mpsc::UnboundedSender<v1::Ack>,
    ) -> Result<Infallible, Error> {
        let mut runners = BTreeMap::<u32, Runner>::new();
        let mut cursor = 0;
        let mut prune_at = 0;
        let mut shards = self.shards();
        loop {
            if runners.len() >= prune_at {
                runners.retain(|_, runner| !runner.task.is_finished());
                prune_at = 64 + 2 * runners.len();
            }
            for order in orders.drain(..) {
                let Order { shard, shards: now, .. } = order;
                if now > shards {
                    // The map has grown, so every order so far is for a parent.
                    shards = now;
                    runners.values().for_each(|old| old.superseded.cancel());
                    join_all(std::mem::take(&mut runners).into_values().map(|old| old.task)).await;
                }
                let superseded = CancellationToken::new();
                let before =
                    runners.remove(&shard).inspect(|old| old.superseded.cancel()).map(|old| old.task);
                let work = carry_out(
                    self.host().clone(),
                    driver.clone(),
                    before,
                    order,
                    superseded.clone(),
                    done.clone(),
                );
                runners.insert(shard, Runner { superseded, task: self.host().task(work) });
            }

            let (map, group, incarnation) = self.names();
            let place = Some((*self.place.borrow()).into());
            let wait_ms = ORDERS_WAIT.as_millis() as u64;
            let request = v1::OrdersRequest { map, group, incarnation, cursor, wait_ms, place };
            if let Some(reply) =
                self.pause_if_transient(self.client.transport().poll(request, ORDERS_WAIT).await).await?
            {
                for order @ v1::Order { shard, epoch, step, shards, .. } in reply.orders {
                    let error = Some("this worker is too old to know the step; upgrade it".to_owned());
                    match Step::from_wire(step) {
                        Ok(_) => orders.push(Order::from_wire(order)?),
                        Err(_) => drop(done.send(v1::Ack { shard, epoch, step, error, shards })),
                    }
                }
                cursor = reply.cursor;
                let now = Place::from_wire(reply.place)?;
                self.place.send_if_modified(|place| std::mem::replace(place, now) != now);
            }
        }
    }
}

/// Waits for the shard's previous order (`before`) to end, then performs `order` and sends its acknowledgement.
async fn carry_out(
    host: Host,
    driver: Arc<ShardDriver<impl Shards>>,
    before: Option<Task>,
    order: Order,
    superseded: CancellationToken,
    done: mpsc::UnboundedSender<v1::Ack>,
) {
    if let Some(before) = before {
        before.await.ok();
    }
    let Order { shard, epoch, step, shards, .. } = order;
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
    while !superseded.is_cancelled() {
        let performing = driver.perform(order.clone());
        let result = if matches!(step, Step::Prepare | Step::Follow) {
            superseded.run_until_cancelled(performing).await
        } else {
            Some(performing.await)
        };
        let Some(error) = result.map(Result::err) else { return };
        if let Some(error) = &error {
            tracing::warn!(shard, epoch, ?step, error, "a step failed");
        }
        // After a failed prepare or release, the controller cancels the hand-off. The worker retries any other step.
        let again = error.is_some() && !matches!(step, Step::Prepare | Step::Release);
        done.send(v1::Ack { shard, epoch, step: step.into(), error, shards }).ok();
        if !again {
            return;
        }
        superseded.run_until_cancelled(backoff.pause(&host)).await;
    }
}
