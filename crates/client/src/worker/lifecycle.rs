//! The worker's main loop: attach, serve, and if the lease is lost, release every shard and attach again.
//!
//! Each attach starts a new incarnation. Every gate is closed before the next incarnation starts, and the worker tells
//! the controller that it has stopped for a restart only if every shard was released.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use shardwright_host::Backoff;
use shardwright_proto::{
    Code, Error,
    model::{Mode, Order, Place},
    v1,
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    driver::{Renewals, ShardDriver, Timeouts},
    gates::Gates,
    session::Session,
    shards::Shards,
};
use crate::client::Client;

/// tokio's timers stop while the machine is suspended, so the lease is checked at least this often.
const LEASE_CHECK: Duration = Duration::from_millis(500);
const DETACH_AFTER_LAPSE: Duration = Duration::from_secs(1);

/// Whether the service has asked the worker to stop, and how. It only ever changes to a later variant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum StopMode {
    KeepRunning,
    Leave,
    Restart,
}

pub(super) struct Lifecycle<S> {
    pub client: Client,
    pub request: v1::AttachRequest,
    pub service: Arc<S>,
    pub gates: Arc<Gates>,
    pub renewals: Arc<Renewals>,
    pub timeouts: Timeouts,
    /// The least request that stops it while it is not attached. A durable group must attach to hand its data off.
    pub stops_unattached: StopMode,
    /// An incarnation that serves nothing, and that the controller may still count as alive.
    pub ended_incarnation: Option<u64>,
    /// A receiver alone would also wake when the last `Worker` is dropped, and that must never look like a wish to leave.
    pub stop_mode: watch::Sender<StopMode>,
}

/// A new session, and what [`Shards::holdings`] gave for it.
type Attached = (Session, Option<BTreeMap<u32, u64>>);

/// Why an incarnation is over.
enum End {
    /// The group has left, and holds and owes nothing.
    Left,
    Restart,
    Lapsed(String),
    Failed(Error),
}

impl<S: Shards> Lifecycle<S> {
    pub async fn run(mut self) -> Result<(), Error> {
        loop {
            let (session, holdings) = tokio::select! {
                biased;
                () = self.stop_requested(self.stops_unattached) => {
                    timeout(DETACH_AFTER_LAPSE, self.end_last_incarnation()).await.ok();
                    return Ok(());
                }
                attached = self.attach() => attached?,
            };
            let map = &session.attachment.map;
            if session.attachment.incarnation == 0 {
                return Ok(());
            }
            if self.gates.shards() != session.shards()
                && !(self.service.grows() && self.gates.shards().is_some() && !map.named)
            {
                return Err(Error::new(
                    Code::Conflict,
                    format!("map {} now has another number of shards", map.name),
                ));
            }
            self.service.attached(session.attachment.incarnation);
            self.request.resume = true;
            if map.mode == Mode::Durable {
                self.request.map_id = map.id;
            }

            let lease = (map.mode == Mode::Leased).then(|| session.lease());
            let driver = Arc::new(ShardDriver::new(
                self.service.clone(),
                self.gates.clone(),
                self.renewals.clone(),
                self.timeouts,
                lease,
            ));
            driver.renewed(session.attached_at, map.keep_serving);
            // After a restore from before a growth. Where the map is larger, the first order divides the shards.
            session
                .shards()
                .filter(|&it| Some(it) < self.gates.shards())
                .into_iter()
                .for_each(|it| self.gates.resize(it));
            let mut to_acquire = session.resumed();
            if let Some(holdings) = holdings.filter(|_| self.gates.shards() == session.shards()) {
                // A shard that the service's data lacks stays closed. Acquiring it would serve it empty or stale.
                let confirmed = to_acquire.drain(..).filter(|it| holdings.get(&it.shard) == Some(&it.epoch));
                confirmed.for_each(|order| driver.resume(order));
            }
            let end = self.serve(&session, driver.clone(), to_acquire).await;
            self.request.holdings = driver.holdings();
            if matches!(end, End::Lapsed(_)) {
                self.gates.set_valid_until(Duration::ZERO);
            }
            let released = driver.release_all().await;
            self.gates.end_incarnation();
            match end {
                End::Failed(error) => return Err(error),
                End::Left => return self.detach(&session, false).await,
                End::Restart if released => return self.detach(&session, true).await,
                End::Restart => {
                    return Err(Error::new(
                        Code::Conflict,
                        "a shard could not be released, so the lease must run out",
                    ));
                }
                // The worker asked to leave and holds nothing, so this is no real loss: its detach ended the
                // incarnation, and another call got `lease_lost` before the detach returned.
                End::Lapsed(_)
                    if *self.stop_mode.borrow() >= StopMode::Leave && self.request.holdings.is_empty() =>
                {
                    self.stops_unattached = StopMode::Leave
                }
                End::Lapsed(cause) => {
                    tracing::warn!(group = self.request.group, cause, "the worker lost its shards")
                }
            }
            self.ended_incarnation = released.then_some(session.attachment.incarnation);
        }
    }

    /// If the controller has not expired the last lease yet, as after an outage of its own, this keeps the group's
    /// assignment and lets the next attach succeed at once.
    async fn end_last_incarnation(&self) -> Result<(), Error> {
        let Some(incarnation) = self.ended_incarnation else { return Ok(()) };
        let v1::AttachRequest { map, group, .. } = self.request.clone();
        match self.client.transport().call(v1::DetachRequest { map, group, incarnation, restart: true }).await
        {
            Err(error) if error.code != Code::LeaseLost => Err(error),
            _ => Ok(()),
        }
    }

    async fn stop_requested(&self, at_least: StopMode) {
        self.stop_mode.subscribe().wait_for(|stop_mode| *stop_mode >= at_least).await.ok();
    }

    async fn try_attach(&self) -> Result<Attached, Error> {
        self.end_last_incarnation().await?;
        let holdings = self.service.holdings().await;
        let holdings = holdings.map_err(|error| Error::new(Code::Unavailable, error.to_string()))?;
        let mut request = self.request.clone();
        request.shards = self.gates.shards().filter(|_| self.service.grows()).unwrap_or(0);
        if let Some(holdings) = &holdings {
            let mut names: BTreeMap<_, _> =
                request.holdings.into_iter().map(|it| ((it.shard, it.epoch), it.name)).collect();
            let named = |(&shard, &epoch)| v1::Holding {
                shard,
                epoch,
                name: names.remove(&(shard, epoch)).unwrap_or_default(),
            };
            request.holdings = holdings.iter().map(named).collect();
        }
        Ok((Session::attach(&self.client, request).await?, holdings))
    }

    async fn attach(&self) -> Result<Attached, Error> {
        let host = &self.client.transport().host;
        let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(250));
        let mut last_logged = String::new();
        loop {
            match self.try_attach().await {
                Ok(attached) => return Ok(attached),
                // A conflict is another process under this name, whose lease has yet to end.
                Err(error) if self.client.transport().may_pass(&error) || error.code == Code::Conflict => {
                    if std::mem::replace(&mut last_logged, error.message.clone()) != error.message {
                        tracing::warn!(%error, "waiting to attach");
                    }
                    backoff.pause(host).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Follows the protocol until the incarnation ends, and returns why it did.
    async fn serve(&self, session: &Session, driver: Arc<ShardDriver<S>>, first: Vec<Order>) -> End {
        let lapse = async {
            while !self.gates.time_left().is_zero() {
                sleep(self.gates.time_left().min(LEASE_CHECK)).await;
            }
        };
        let ended = |error: Error| {
            if error.code == Code::LeaseLost { End::Lapsed(error.message) } else { End::Failed(error) }
        };
        tokio::select! {
            biased;
            () = self.stop_requested(StopMode::Restart) => End::Restart,
            () = lapse => End::Lapsed("its lease ran out before the controller renewed it".to_owned()),
            left = self.until_left(session) => left.map_or_else(ended, |()| End::Left),
            error = session.run(driver, first) => ended(error),
        }
    }

    /// Resolves when the group is out of the map with nothing left to hand off, whoever asked for that.
    async fn until_left(&self, session: &Session) -> Result<(), Error> {
        let mut place = session.place.subscribe();
        // A durable group that is not in the config is a spare, and stays until it is told to stop.
        let is_leased = session.attachment.map.mode == Mode::Leased;
        tokio::select! {
            biased;
            () = self.stop_requested(StopMode::Leave) => {}
            _ = place.wait_for(|place| *place == Place::Left), if is_leased => return Ok(()),
        }
        loop {
            match session.pause_if_transient(session.detach(false).await).await? {
                Some(Place::Left) => return Ok(()),
                // Detach again whenever the group's place changes: it has finished leaving, or an operator has joined
                // it again.
                Some(_) => drop(place.changed().await),
                None => {}
            }
        }
    }

    async fn detach(&self, session: &Session, restart: bool) -> Result<(), Error> {
        match session.detach(restart).await {
            Err(error) if restart && error.code != Code::LeaseLost => Err(error),
            _ => Ok(()),
        }
    }
}
