//! This node's replica, and what it has heard as the leader: linearizable reads, dry runs, and writes to the log.

use std::{sync::Arc, time::Duration};

use prost::Message;
use shardwright_host::{Host, blocking};
use shardwright_proto::{
    Code, Error,
    stored::{self, operation::Kind, reply},
};
use shardwright_replica::{Fault, Replica, Settings, WriteError, decode, disk::Disk};
use tokio::time::{Instant, timeout};

use super::{leases::Leases, loads::Loads};
use crate::{
    failure::{Failure, Result},
    machine::{Applied, Command, ControllerMachine, Expected, Request},
    policy::{ByLoad, Trial, map_of, plan_by_load, to_reply},
    state::{Map, Published, Snapshot},
    view::Heard,
};

/// How long a node that has lost touch with the quorum still waits for a write that is already under way.
pub(super) const LOST_TOUCH_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct ReplicatedState {
    pub host: Host,
    pub replica: Replica<ControllerMachine>,
    pub published: Arc<Published>,
    pub(super) expected: Arc<Expected>,
    pub(super) leases: Leases,
    pub(super) loads: Loads,
}

impl ReplicatedState {
    pub async fn start(
        host: &Host,
        settings: Settings,
        disk: Arc<dyn Disk>,
    ) -> std::result::Result<Self, Fault> {
        let machine = ControllerMachine::default();
        let (published, expected) = (machine.published.clone(), machine.expected.clone());
        let replica = Replica::start(host, settings, disk, machine).await?;
        Ok(Self {
            host: host.clone(),
            replica,
            published,
            expected,
            leases: Leases::default(),
            loads: Loads::default(),
        })
    }

    pub fn heard(&self, map: Option<&Map>) -> Heard {
        let term = self.replica.status().term;
        Heard {
            groups: map.map(|map| self.leases.words(term, map)).unwrap_or_default(),
            first_own_session: self.leases.first_own_session(term),
            loads: map.and_then(|map| self.loads.window(map)),
            at: Instant::now(),
            unix_millis: self.replica.now().max(self.local().unix_millis),
        }
    }

    /// Runs `work` with all that policy needs to know of `map`.
    pub(super) fn with_trial<T>(&self, map: &str, work: impl FnOnce(&Trial<'_>) -> T) -> T {
        let (snapshot, term) = (self.local(), self.replica.status().term);
        let heard = self.heard(snapshot.state.maps.get(map).map(|map| &**map));
        work(&Trial { snapshot: &snapshot, level: self.replica.level(), term, heard: &heard })
    }

    pub(super) fn plan_by_load(&self, operation: &Kind) -> Option<ByLoad> {
        self.local().state.maps.get(map_of(operation)).filter(|map| map.balances_load())?;
        blocking(|| self.with_trial(map_of(operation), |trial| plan_by_load(trial, operation)))
    }

    /// The state as far as this node has applied the log. It may be out of date.
    pub fn local(&self) -> Arc<Snapshot> {
        self.published.latest()
    }

    /// The error that a caller gets for `failure`. A storage fault also stops the node.
    pub fn to_error(&self, failure: Failure) -> Error {
        match failure {
            Failure::Refused(error) => error,
            Failure::NotLeader => Error::new(
                Code::Unavailable,
                "the controller has no leader that this node can reach; nothing was changed",
            )
            .with_help("check that a majority of its nodes are running: `shardwright member list`"),
            Failure::Fault(error) => {
                self.replica.fail(error.into());
                Error::new(Code::Unavailable, "this node's storage has failed, and it is stopping")
            }
        }
    }

    /// The state with every write that was acknowledged before this call, and the term that this node leads in.
    pub async fn read_in_term(&self) -> Result<(Arc<Snapshot>, u64)> {
        let term = self.replica.barrier().await?;
        if !self.published.latest().state.is_ready() {
            self.tick().await.map_err(|_| Failure::NotLeader)?;
        }
        Ok((self.published.latest(), term))
    }

    pub async fn read(&self) -> Result<Arc<Snapshot>> {
        Ok(self.read_in_term().await?.0)
    }

    /// Logs an entry that makes a new or restored controller ready, and sweeps some garbage.
    pub async fn tick(&self) -> Result<()> {
        let operation = Kind::Tick(stored::Tick::default());
        let request = Request {
            operation,
            id: None,
            actor: String::new(),
            nonce: self.host.random(),
            load_moves: None,
        };
        self.log(Command::operation(request)).await.map(drop)
    }

    pub(super) async fn log(&self, command: Command) -> Result<Applied> {
        let mut write = std::pin::pin!(self.replica.write(command));
        // A write on a leader that is cut off never returns by itself.
        let written = tokio::select! {
            biased;
            written = &mut write => written,
            () = self.deposed() => timeout(LOST_TOUCH_WAIT, write).await.unwrap_or(Err(WriteError::Unknown)),
        };
        Ok(written?)
    }

    /// What `operation` would reply if it were logged now.
    pub async fn dry_run<T: Message + Default>(
        &self,
        operation: Kind,
        load_moves: Option<stored::LoadMoves>,
    ) -> Result<T> {
        self.read().await?;
        let name = map_of(&operation).to_owned();
        decode_reply(to_reply(blocking(|| {
            self.with_trial(&name, |trial| trial.run(operation, load_moves).1)
        }))?)
    }

    /// Resolves once this node no longer believes that it leads.
    pub async fn deposed(&self) {
        self.replica.watch_status().wait_for(|status| !status.is_leader()).await.ok();
    }
}

pub(super) fn decode_reply<T: Message + Default>(reply: stored::Reply) -> Result<T> {
    match reply.result {
        Some(reply::Result::Refused(refusal)) => Err(Error::from(refusal).into()),
        Some(reply::Result::Done(encoded)) => Ok(decode(encoded)?),
        None => Ok(T::default()),
    }
}
