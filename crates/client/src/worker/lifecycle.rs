//! A worker's life: attach, serve, and after a lapse release everything and attach again.

use std::{sync::Arc, time::Duration};

use shardwright_proto::{
    Code, Error,
    model::{Mode, Place},
    v1,
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    gates::Gates,
    keeper::{Keeper, Timeouts},
    shards::Shards,
};
use crate::{
    client::Client,
    session::{Duty, Session},
    transport::Backoff,
};

/// tokio's timers do not count suspend, so the lease is looked at this often however far off its end is.
const LEASE_CHECK: Duration = Duration::from_millis(500);
const DETACH_AFTER_LAPSE: Duration = Duration::from_secs(1);

/// What the worker's owner wants. It only ever moves down this list.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Wish {
    Serve,
    Leave,
    Restart,
}

pub(super) struct Life<S> {
    pub client: Client,
    pub request: v1::AttachRequest,
    pub service: Arc<S>,
    pub gates: Arc<Gates>,
    pub timeouts: Timeouts,
    pub wish: watch::Receiver<Wish>,
}

enum End {
    /// The group has left, and holds and owes nothing.
    Left,
    Restart,
    Lapsed(String),
    Failed(Error),
}

impl<S: Shards> Life<S> {
    pub async fn run(mut self) -> Result<(), Error> {
        loop {
            let session = tokio::select! {
                biased;
                () = self.wished(Wish::Leave) => return Ok(()),
                session = self.attach() => session?,
            };
            let map = &session.attachment.map;
            if session.attachment.incarnation == 0 {
                return Ok(());
            }
            if self.gates.count() != map.shards {
                return Err(Error::new(
                    Code::Conflict,
                    format!("map {} was recreated with another size", map.name),
                ));
            }
            self.request.resume = true;
            if map.mode == Mode::Durable {
                self.request.map_id = map.id;
            }

            let lease = (map.mode == Mode::Leased).then(|| session.lease());
            let keeper =
                Arc::new(Keeper::new(self.service.clone(), self.gates.clone(), self.timeouts, lease));
            keeper.renewed(session.attached_at);
            let end = self.serve(&session, keeper.clone()).await;
            self.request.holdings = keeper.holdings();
            let released = keeper.release_all().await;
            match end {
                End::Failed(error) => return Err(error),
                End::Left => return self.goodbye(&session, false).await,
                End::Restart if released => return self.goodbye(&session, true).await,
                End::Restart => {
                    return Err(Error::new(
                        Code::Conflict,
                        "a shard could not be released, so the lease must run out",
                    ));
                }
                // Its own leaving ended the incarnation, and another call heard of that first.
                End::Lapsed(_) if *self.wish.borrow() >= Wish::Leave && self.request.holdings.is_empty() => {}
                End::Lapsed(cause) => {
                    tracing::warn!(group = self.request.group, cause, "the worker lost its shards")
                }
            }
            // If the controller has not ended the lease yet, this keeps the assignment and spares the wait.
            if released {
                timeout(DETACH_AFTER_LAPSE, session.detach(true)).await.ok();
            }
        }
    }

    async fn wished(&self, at_least: Wish) {
        self.wish.clone().wait_for(|wish| *wish >= at_least).await.ok();
    }

    async fn attach(&self) -> Result<Session, Error> {
        let host = &self.client.transport().host;
        let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(500));
        let mut complaint = String::new();
        loop {
            match Session::attach(&self.client, self.request.clone()).await {
                Ok(session) => return Ok(session),
                // A conflict is another process under this name, whose lease has yet to end.
                Err(error) if error.is_transient() || error.code == Code::Conflict => {
                    if std::mem::replace(&mut complaint, error.message.clone()) != error.message {
                        tracing::warn!(%error, "waiting to attach");
                    }
                    backoff.pause(host).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn serve(&self, session: &Session, duty: Arc<dyn Duty>) -> End {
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
            () = self.wished(Wish::Restart) => End::Restart,
            () = lapse => End::Lapsed("its lease ran out before the controller renewed it".to_owned()),
            left = self.until_left(session) => left.map_or_else(ended, |()| End::Left),
            error = session.run(duty, session.resumed()) => ended(error),
        }
    }

    /// Resolves when the group is out of the map with nothing left to hand off, whoever asked for that.
    async fn until_left(&self, session: &Session) -> Result<(), Error> {
        let mut place = session.place.subscribe();
        // A durable group that is not in the config is a spare, and stays until it is told to stop.
        let is_leased = session.attachment.map.mode == Mode::Leased;
        tokio::select! {
            biased;
            () = self.wished(Wish::Leave) => {}
            _ = place.wait_for(|place| *place == Place::Left), if is_leased => return Ok(()),
        }
        loop {
            match session.detach(false).await {
                Ok(Place::Left) => return Ok(()),
                // Asked again if an operator joins the group meanwhile.
                Ok(_) => drop(place.changed().await),
                Err(error) if error.is_transient() => {}
                Err(error) => return Err(error),
            }
        }
    }

    async fn goodbye(&self, session: &Session, restart: bool) -> Result<(), Error> {
        match session.detach(restart).await {
            Err(error) if restart && error.code != Code::LeaseLost => Err(error),
            _ => Ok(()),
        }
    }
}
