//! What the parts of a store node share.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use shardwright_host::{Host, Reloadable, Secrets};
use shardwright_placement::Name;
use shardwright_proto::access::Tokens;
use shardwright_redis::acl::Users;
use shardwright_replica::{Fault, Level, Replica, WriteError};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use crate::{
    client_memory::ClientMemory,
    counters::Counters,
    machine::{Answer, Snapshot, StoreMachine},
    pb::{self, Transition, command::Kind, transition::Step},
    published::Published,
    submission::Submitter,
};

/// Clients count as busy for this long after a write.
const BUSY_FOR: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// What a store node is told, beyond what any replica is.
#[derive(Debug, Clone)]
pub struct StoreSettings {
    pub map: Name,
    pub group: Name,
    /// It holds a whole keyspace and appears as a plain Redis server, instead of as part of a Redis Cluster.
    pub standalone: bool,
    /// Where Redis clients reach this node.
    pub redis: String,
    /// What `AUTH` takes. Absent if clients need no password.
    pub passwords: Option<Secrets>,
    /// Absent if there is only the default user.
    pub users: Option<Reloadable<Users>>,
    /// For the node's own port: metrics, and changes of members.
    pub tokens: Tokens,
    /// The bytes a second that this group may copy in.
    pub migration_rate: Option<u64>,
    pub max_connections: usize,
    /// The memory for clients' requests and replies.
    pub client_bytes: usize,
    /// Serve even if the data turns out to be from an older copy of the group's disks.
    pub accept_rollback: bool,
    /// A write that does more work than this is run off the executor. It is `QUICK_WORK`, but in the simulator.
    pub quick_work: u64,
}

/// Whether the group's data is as new as the controller knows it to be.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Standing {
    /// The node has only just started, and serves nothing yet.
    Unchecked,
    /// Nothing says otherwise.
    Current,
    /// It is from an older copy of the disks, as this sentence shows. The group serves nothing.
    RolledBack(String),
}

impl Standing {
    pub fn evidence(&self) -> Option<&str> {
        if let Self::RolledBack(evidence) = self { Some(evidence) } else { None }
    }
}

pub(crate) struct StoreNode {
    pub host: Host,
    pub replica: Replica<StoreMachine>,
    pub published: Arc<Published>,
    pub executor: Submitter,
    pub settings: StoreSettings,
    /// It is a standalone store that has no controller.
    pub is_lone: bool,
    pub standing: RwLock<Standing>,
    pub counters: Counters,
    pub client_memory: ClientMemory,
    /// How many commands this node has run, by slot.
    pub commands_run: Box<[AtomicU64]>,
    /// What clients have left to sweep, and the sweeper has not yet matched with sweeps.
    pub left_to_sweep: AtomicU64,
    /// How many seeds it has given out.
    pub seeds: AtomicU64,
    /// The group's latest report, while this node leads.
    pub report: watch::Sender<Option<pb::Report>>,
    /// Cancelled when the node is about to stop.
    pub closing: CancellationToken,
    /// When a client last wrote through this node.
    pub last_client_write: Mutex<Option<Instant>>,
    /// When a backup of this node last began.
    pub last_backup: Mutex<Option<Instant>>,
}

impl StoreNode {
    /// The name of the group's data, to the controller.
    pub fn identity(&self) -> String {
        format!("{:016x}", self.replica.status().cluster)
    }

    /// Logs a step of a hand-off. `shards` is the number that `shard` goes by.
    pub async fn step(&self, shards: usize, shard: u32, epoch: u64, step: Step) -> Result<(), String> {
        let shards = if self.replica.level() >= Level::THREE { shards as u32 } else { 0 };
        self.command(Kind::Transition(Transition { shard, epoch, step: Some(step), shards })).await
    }

    /// Divides the group's shards, unless it has this many already.
    pub async fn grow(&self, shards: u32) -> Result<(), String> {
        let has_fewer = self.published.latest().state.shards.len() < shards as usize;
        if has_fewer { self.command(Kind::Grow(shards)).await } else { Ok(()) }
    }

    /// Logs a command that has no reply but success or a reason, for work that is cancelled when this node's term ends.
    pub async fn command(&self, kind: Kind) -> Result<(), String> {
        loop {
            match self.executor.command(kind.clone()).await {
                // A leader says so too while its quorum is slow, and that should not cost it a long copy.
                Err(WriteError::NotLeader) => sleep(RETRY_PAUSE).await,
                Err(error) => return Err(error.to_string()),
                Ok(Answer::Refused(reason)) => return Err(reason.to_owned()),
                Ok(_) => return Ok(()),
            }
        }
    }

    /// A linearizable read. Gives `None` if this node cannot prove that it leads.
    ///
    /// The barrier asks a quorum, so no clock decides who leads. The executor's changes are not visible here until they
    /// are committed, and no client has heard of them before that.
    ///
    /// Only the log's time decides whether a key has expired, and that time stands still while nobody writes. So `look`
    /// also gets the cluster's clock, and gives `None` if it meets a key that has expired by that clock alone. The node
    /// then logs that clock's time and looks again. The key stays expired from then on, whatever any clock says later.
    pub async fn read<T, F>(&self, look: impl Fn(Arc<Snapshot>, u64) -> F) -> Option<T>
    where
        F: Future<Output = io::Result<Option<T>>>,
    {
        self.replica.barrier().await.ok()?;
        if let Some(found) = self.or_fail(look(self.published.latest(), self.replica.now()).await)? {
            return Some(found);
        }
        Box::pin(self.executor.command(Kind::Requests(pb::Requests::default()))).await.ok()?;
        self.or_fail(look(self.published.latest(), 0).await)?
    }

    /// The id of the last entry of `chain` that will ever be applied, or 0 if that is forgotten. Gives `None` if only the
    /// leader can tell.
    pub async fn end_of(&self, chain: pb::Chain) -> Option<u64> {
        let recorded = || self.published.latest().state.end_of(chain);
        if recorded().is_none() {
            // An executor that has failed goes on with a new chain, as a new leader's does. So this entry ends the old one.
            self.executor.command(Kind::Requests(pb::Requests::default())).await.ok()?;
        }
        Some(recorded().unwrap_or(0))
    }

    /// For random picks. The next 2^24 numbers are the caller's too.
    pub fn seed(&self) -> u64 {
        self.seeds.fetch_add(1 << 24, Relaxed)
    }

    /// Fails if the data was written by the other form of store, whose keys are laid out differently.
    pub fn check_form(&self) -> Result<(), Fault> {
        let StoreSettings { group, standalone, .. } = &self.settings;
        match self.published.latest().state.meta.binding.map(|binding| binding.standalone) {
            Some(true) if !standalone => {
                Err(Fault::Mismatch(format!("group {group} is a standalone store. Add --standalone")))
            }
            Some(false) if *standalone => Err(Fault::Mismatch(format!(
                "group {group} is part of a cluster. Remove --standalone, or start a new store and `shardwright copy` the data to it"
            ))),
            _ => Ok(()),
        }
    }

    pub fn has_busy_clients(&self) -> bool {
        self.last_client_write.lock().is_some_and(|at| at.elapsed() < BUSY_FOR)
    }

    /// This node, as its group reports it. The leader adds the address, which it knows from Raft.
    pub fn describe_self(&self) -> pb::Node {
        let id = self.replica.status().id;
        let redis = self.settings.redis.clone();
        pb::Node { id, address: String::new(), redis, up: !self.closing.is_cancelled() }
    }

    /// Stops the node if a read outside the log failed.
    pub fn or_fail<T>(&self, read: io::Result<T>) -> Option<T> {
        read.map_err(|error| self.replica.fail(error.into())).ok()
    }
}
