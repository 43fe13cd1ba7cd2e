//! The worker's public API: its settings, its guards, and the two ways to stop it.

use std::{sync::Arc, time::Duration};

use shardwright_host::Task;
use shardwright_proto::{
    Code, Error, FEATURE_FOLLOW, FEATURE_GROW, FEATURE_NAMES, FEATURE_RESTORED,
    model::{Mode, Order},
    v1,
};
use tokio::sync::watch;

use super::{
    driver::{Renewals, Timeouts},
    gates::{Gates, Guard, NotServing},
    lifecycle::{Lifecycle, StopMode},
    shards::Shards,
};
use crate::map::Map;

const MAX_ERROR_CHARS: usize = 500;

/// One process's membership of a leased or durable map, as one group. Clones are the same worker.
///
/// Stop it with [`Worker::leave`] or [`Worker::restart`]. Dropping the last clone is like a crash: the group's
/// shards wait for its lease to end.
///
/// ```no_run
/// use shardwright_client::{BoxError, Client, Order, Shards, Worker};
///
/// struct Service;
///
/// impl Shards for Service {
///     async fn acquire(&self, order: &Order) -> Result<(), BoxError> {
///         Ok(println!("serving shard {}", order.shard))
///     }
///     async fn release(&self, order: &Order) -> Result<(), BoxError> {
///         Ok(println!("done with shard {}", order.shard))
///     }
/// }
///
/// # async fn run() -> Result<(), BoxError> {
/// let map = Client::new(["127.0.0.1:7400"])?.map("jobs");
/// let worker = Worker::builder(map, "worker-a").servers(["10.0.0.1:8080"]).start(Service).await?;
///
/// // On each request:
/// let guard = worker.guard_key("user:42")?;
/// println!("writing with fencing token {}", guard.epoch());
/// drop(guard);
///
/// worker.leave().await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Worker {
    gates: Arc<Gates>,
    renewals: Arc<Renewals>,
    stop_mode: watch::Sender<StopMode>,
    ended: watch::Receiver<Option<Result<(), Error>>>,
    _lifecycle: Arc<Task>,
}

/// Settings for a [`Worker`].
#[must_use]
pub struct WorkerBuilder {
    map: Map,
    request: v1::AttachRequest,
    timeouts: Timeouts,
    predecessor: Option<u64>,
}

impl Worker {
    /// Returns a builder for a worker that will be the process of `group`.
    pub fn builder(map: Map, group: impl Into<String>) -> WorkerBuilder {
        let request =
            v1::AttachRequest { map: map.name().to_owned(), group: group.into(), ..Default::default() };
        let timeouts = Timeouts { prepare: Duration::from_secs(3600), step: Duration::from_secs(30) };
        WorkerBuilder { map, request, timeouts, predecessor: None }
    }

    /// Admits one request to `shard`, if this worker alone holds it now. It takes no lock and does no I/O.
    /// In a map that may grow, use [`Worker::guard_key`]: a number that was worked out earlier may be another shard's.
    pub fn guard(&self, shard: u32) -> Result<Guard, NotServing> {
        self.gates.admit(shard)
    }

    /// [`Worker::guard`] for the shard of `key`. In a named map the key is a shard's name, and finding it takes a read lock.
    pub fn guard_key(&self, key: impl AsRef<[u8]>) -> Result<Guard, NotServing> {
        self.gates.admit_key(key.as_ref())
    }

    /// As [`Worker::guard_key`], but if the shard is about to arrive here, this waits up to `limit` for it. Routes name a
    /// holder a moment before it serves, so without that a planned move turns requests away.
    pub async fn wait_guard(&self, key: impl AsRef<[u8]>, limit: Duration) -> Result<Guard, NotServing> {
        self.gates.admit_on_arrival(key.as_ref(), limit).await
    }

    /// Whether the worker is attached, with a lease that has not run out.
    pub fn is_attached(&self) -> bool {
        !self.gates.time_left().is_zero()
    }

    /// The shards that it serves now, each as the order that it acquired it by.
    pub fn held(&self) -> Vec<Order> {
        self.gates.open.lock().values().filter(|_| self.is_attached()).cloned().collect()
    }

    /// Says that the service cannot serve a shard that it has acquired. Call it after each failed attempt.
    ///
    /// The map is unhealthy until [`Worker::clear_failure`], or until the shard is released. In a leased map, a shard
    /// that goes on failing is tried on another group.
    ///
    /// For a shard that the worker follows, it says that the copy is no longer ready. `follow` is then called again.
    pub fn report_failure(&self, shard: u32, error: impl std::fmt::Display) {
        let mut failing = self.renewals.failing.lock();
        let (latest, attempts) = failing.entry(shard).or_default();
        *latest = error.to_string().chars().take(MAX_ERROR_CHARS).collect();
        *attempts = attempts.saturating_add(1);
        if *attempts == 1 {
            self.renew_now();
        }
    }

    /// Says that the shard is served again.
    pub fn clear_failure(&self, shard: u32) {
        if self.renewals.failing.lock().remove(&shard).is_some() {
            self.renew_now();
        }
    }

    /// Sends the next renewal at once, so that a new [`Shards::report`] is published without delay.
    pub fn renew_now(&self) {
        self.renewals.requested.notify_one();
    }

    /// How long ago the controller last accepted a renewal or an attach, if it ever has.
    pub fn since_renewal(&self) -> Option<Duration> {
        self.renewals.last_success.lock().map(|at| at.elapsed())
    }

    /// Leaves the map, and returns once every shard has been handed off. That waits on the other workers, so give
    /// it a timeout and call [`Worker::restart`] if that runs out.
    pub async fn leave(&self) -> Result<(), Error> {
        self.stop(StopMode::Leave).await
    }

    /// Releases every shard and detaches, but keeps the group's assignment for the map's grace period. A process that
    /// starts under the same name meanwhile gets the same shards, and nothing moves.
    pub async fn restart(&self) -> Result<(), Error> {
        self.stop(StopMode::Restart).await
    }

    async fn stop(&self, stop_mode: StopMode) -> Result<(), Error> {
        self.stop_mode.send_modify(|current| *current = stop_mode.max(*current));
        self.stopped().await
    }

    /// Waits until the worker has stopped: because it was asked to, because an operator made its group leave, or
    /// with the error that it could not go on from.
    pub async fn stopped(&self) -> Result<(), Error> {
        let ended = self.ended.clone().wait_for(Option::is_some).await.ok().and_then(|ended| ended.clone());
        ended.unwrap_or_else(|| Err(Error::new(Code::Unavailable, "the worker's runtime was shut down")))
    }
}

impl WorkerBuilder {
    /// The addresses that routers should send this group's requests to.
    pub fn servers(mut self, servers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.request.servers = servers.into_iter().map(Into::into).collect();
        self
    }

    /// The group's weight in a leased map. The default is 1.
    pub fn weight(mut self, weight: u32) -> Self {
        self.request.weight = Some(weight);
        self
    }

    /// The group's zone, in a leased map. A shard's copies are spread over zones.
    pub fn zone(mut self, zone: impl Into<String>) -> Self {
        self.request.zone = zone.into();
        self
    }

    /// A fact about the group that rules can require. If it is given none, a group keeps the labels that it has.
    pub fn label(mut self, label: impl Into<String>, value: impl Into<String>) -> Self {
        self.request.labels.insert(label.into(), value.into());
        self
    }

    /// In a durable map that may grow, the number of shards that you stored with the group's data. If the map has
    /// grown since, [`Shards::grow`] is then called before any order.
    pub fn shards(mut self, shards: u32) -> Self {
        self.request.shards = shards;
        self
    }

    /// In a durable map, a name for the group's data: make it at random, store it with the data, and keep two
    /// processes from opening that at once. A process with other data is then refused while the group holds shards.
    pub fn identity(mut self, identity: impl Into<String>) -> Self {
        self.request.identity = identity.into();
        self
    }

    /// In a durable map, the [`MapInfo::id`](crate::MapInfo::id) that you stored with the group's data. A controller
    /// whose map of this name is another one then refuses the worker.
    pub fn map_id(mut self, id: u64) -> Self {
        self.request.map_id = id;
        self
    }

    /// In a durable map, says that the group's data is from a backup, and has not been served since. Once the old
    /// process's lease has ended, every group is asked what it holds, and the shards are granted again.
    pub fn restored(mut self, is_restored: bool) -> Self {
        self.request.features.extend(is_restored.then(|| FEATURE_RESTORED.to_owned()));
        self
    }

    /// How long `prepare` or `follow` may take. The default is an hour.
    pub fn prepare_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.prepare = timeout;
        self
    }

    /// How long each other callback may take, and how long a release waits for guards. The default is 30 seconds.
    pub fn step_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.step = timeout;
        self
    }

    /// Vouches that this incarnation of the group serves nothing any more, so that its lease need not be waited for.
    #[doc(hidden)]
    pub fn after(mut self, incarnation: Option<u64>) -> Self {
        self.predecessor = incarnation;
        self
    }

    /// Checks that the map can have workers, and then attaches in the background. If another process has this
    /// group's name, the worker waits for that one's lease to end.
    pub async fn start(self, service: impl Shards) -> Result<Worker, Error> {
        let Self { map, mut request, timeouts, predecessor } = self;
        let orders = v1::OrdersRequest {
            map: request.map.clone(),
            group: request.group.clone(),
            ..Default::default()
        };
        map.client.transport().call(orders).await?;
        let host = map.client.transport().host.clone();
        let info = map.info().await?;
        request.features.extend(info.named.then(|| FEATURE_NAMES.to_owned()));
        request.features.extend(service.follows().then(|| FEATURE_FOLLOW.to_owned()));
        request.features.extend(service.grows().then(|| FEATURE_GROW.to_owned()));
        let shards = if request.shards > 0 { request.shards } else { info.shards };
        let gates = Arc::new(Gates::new(host.clone(), (!info.named).then_some(shards)));
        let stop_mode = watch::Sender::new(StopMode::KeepRunning);
        let (end, ended) = watch::channel(None);
        let renewals = Arc::new(Renewals::default());
        let lifecycle = Lifecycle {
            renewals: renewals.clone(),
            client: map.client,
            request,
            service: Arc::new(service),
            gates: gates.clone(),
            timeouts,
            stops_unattached: if info.mode == Mode::Durable { StopMode::Restart } else { StopMode::Leave },
            ended_incarnation: predecessor,
            stop_mode: stop_mode.clone(),
        };
        let lifecycle = host.task(async move { drop(end.send_replace(Some(lifecycle.run().await))) });
        Ok(Worker { gates, renewals, stop_mode, ended, _lifecycle: Arc::new(lifecycle) })
    }
}
