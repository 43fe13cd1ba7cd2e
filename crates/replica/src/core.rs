//! What the parts of a running node share.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use futures::future::BoxFuture;
use openraft::{Config, Instant as _, RaftMetrics, SnapshotPolicy, async_runtime::WatchReceiver};
use parking_lot::Mutex;
use shardwright_host::{Host, blocking};
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use crate::{
    audit::Audits,
    caller::Caller,
    clock::Clock,
    disk::{Disk, Usage},
    error::Fault,
    followers::Followers,
    health::Progress,
    identity::{Identity, founding_level},
    level::{Level, Levels},
    machine::AnyMachine,
    metrics::Metrics,
    neighbours,
    outbound::Network,
    pb,
    raft::{
        Raft,
        log::Log,
        state::StateMachine,
        types::{Membership, Types},
    },
    refill::{self, Loans, Refill},
    rollback::VoteGuard,
    settings::{Origin, Settings},
    status::{NodeId, Status},
};

pub(crate) struct Core {
    pub host: Host,
    pub settings: Settings,
    pub identity: Arc<Identity>,
    pub disk: Arc<dyn Disk>,
    pub levels: Arc<Levels>,
    pub raft: Raft,
    pub log: Log,
    pub caller: Caller,
    pub clock: Arc<Clock>,
    pub log_millis: Arc<AtomicU64>,
    pub vote_guard: Arc<VoteGuard>,
    pub progress: Mutex<Progress>,
    /// The members that were found at other addresses than their recorded ones.
    pub moved: Mutex<BTreeMap<NodeId, String>>,
    /// Whether this node, if it has no cluster, joins the first that invites it.
    pub takes_invitations: AtomicBool,
    pub audits: Arc<Audits>,
    pub metrics: Metrics,
    pub applied_bytes: Arc<AtomicU64>,
    pub is_archived: AtomicBool,
    /// An archive still needs the entries after this one.
    pub archived_index: AtomicU64,
    /// As of housekeeping's last look.
    pub usage: Mutex<Usage>,
    /// On the leader: the members, itself included, that answer and whose disks are nearly full.
    pub full_members: Mutex<Vec<NodeId>>,
    pub followers: Followers,
    pub status: watch::Sender<Status>,
    pub fault: watch::Sender<Option<Fault>>,
    /// Asks for the status to be brought up to date now.
    pub refresh: Notify,
    /// Held for the length of a change of members.
    pub changing_members: tokio::sync::Mutex<()>,
    pub loans: Loans,
    /// As it is on the disk.
    pub refill_note: Mutex<pb::Refill>,
    /// When this node last refilled its state, or 0.
    pub repaired_at_ms: u64,
    /// Whether Raft's messages are let in.
    open: AtomicBool,
    leader_heard: Mutex<Option<Instant>>,
}

fn raft_config(settings: &Settings) -> Result<Config, Fault> {
    let heartbeat = settings.heartbeat.as_millis() as u64;
    let config = Config {
        heartbeat_interval: heartbeat,
        election_timeout_min: heartbeat * 3,
        election_timeout_max: heartbeat * 6,
        enable_pre_vote: Some(true),
        // A restarted leader's state may be behind what it acknowledged, so it has to be elected again.
        enable_leader_restore: Some(false),
        // openraft counts entries, and ours differ a millionfold in size. Housekeeping compacts by bytes.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        // A follower may come back from an older copy of its disk. `rollback` says why that is safe to allow.
        allow_log_reversion: Some(true),
        backoff: Some("20ms 40ms ...200ms".to_owned()),
        ..Config::default()
    };
    config.validate().map_err(|error| Fault::Mismatch(format!("--heartbeat cannot be used: {error}")))
}

impl Core {
    /// Recovers from `disk` and starts Raft, which stays passive until the node has a cluster.
    ///
    /// An `async fn` is compiled in each crate that awaits it, with all that it calls and spawns: here, all of openraft.
    /// Behind a box it is compiled once, in this crate and with this crate's optimization.
    pub fn start(
        host: Host,
        settings: Settings,
        disk: Arc<dyn Disk>,
        machine: Box<dyn AnyMachine>,
    ) -> BoxFuture<'static, Result<Self, Fault>> {
        Box::pin(Self::recover(host, settings, disk, machine))
    }

    async fn recover(
        host: Host,
        mut settings: Settings,
        disk: Arc<dyn Disk>,
        machine: Box<dyn AnyMachine>,
    ) -> Result<Self, Fault> {
        let config = Arc::new(raft_config(&settings)?);
        if disk.format() > settings.max_level {
            return Err(Fault::NewerFormat { place: disk.place(), found: disk.format() });
        }
        let levels = Levels::new(disk.clone());
        let identity = Arc::new(Identity::open(disk.clone(), &settings, &host)?);
        let planned = identity.get().planned.into_iter().map(|founder| (founder.id, founder.address));
        if matches!(settings.origin, Origin::Alone) && planned.len() > 0 {
            settings.origin = Origin::Founders(planned.collect());
        }
        let metrics = Metrics::default();
        let mut log = Log::open(disk.clone(), levels.clone(), metrics.fsync_seconds.clone())?;
        let clock = Arc::new(Clock::new(host.clone(), identity.node));
        let caller = Caller::new(host.clone(), identity.clone(), levels.clone(), clock.clone());
        let mut note = refill::read_note(&*disk)?;
        match disk.fault() {
            Some(Fault::DamagedState(reason)) if !note.sources.is_empty() => note.reason = reason,
            fault => fault.map_or(Ok(()), Err)?,
        }
        if !note.reason.is_empty() {
            Refill { disk: &*disk, log: &log, levels: &levels, caller: &caller }.run(note).await?;
        }
        let refill_note = Mutex::new(refill::read_note(&*disk)?);
        let repaired_at_ms = refill_note.lock().unix_millis;
        let state = blocking(|| StateMachine::open(disk.clone(), levels.clone(), machine))
            .map_err(|error| refill::ask_if_damaged(&*disk, &refill_note.lock(), error.into()))?;
        log.check_reaches(state.last_applied())?;
        if let Some(applied) = state.last_applied() {
            log.catch_up_with(applied).await?;
        }
        // A crash may have come between raising the format and storing the entry that it was raised for.
        levels.lower_format(log.highest_level().max(founding_level(&identity.get().founders)))?;

        let audits = state.audits.clone();
        let applied_bytes = state.applied_bytes.clone();
        let log_millis = state.log_millis.clone();
        let vote_guard = Arc::<VoteGuard>::default();
        vote_guard.learn(log.committed());
        if levels.format() == Level::ONE {
            let founders = identity.get().founders.into_iter();
            let members = state
                .members()
                .chain(founders)
                .filter(|it| it.id != identity.node)
                .map(|member| (member.id, member.address));
            neighbours::check(&caller, &settings, members).await?;
        }
        let status = watch::Sender::new(Status { id: identity.node, ..Status::default() });
        let network = Network {
            caller: caller.clone(),
            status: status.subscribe(),
            vote_guard: vote_guard.clone(),
            log: log.clone(),
            followers: Followers::default(),
        };
        let followers = network.followers.clone();
        let raft = Raft::new(identity.node, config, network, log.clone(), state).await;
        Ok(Self {
            raft: raft.map_err(|error| disk.fault().unwrap_or_else(|| Fault::Storage(error.to_string())))?,
            usage: Mutex::new(disk.usage()),
            full_members: Mutex::default(),
            followers,
            status,
            fault: watch::Sender::new(None),
            refresh: Notify::new(),
            changing_members: tokio::sync::Mutex::new(()),
            open: AtomicBool::new(false),
            leader_heard: Mutex::new(None),
            progress: Mutex::new(Progress::new()),
            moved: Mutex::default(),
            takes_invitations: matches!(settings.origin, Origin::Learner).into(),
            log,
            clock,
            log_millis,
            vote_guard,
            host,
            settings,
            identity,
            disk,
            levels,
            caller,
            audits,
            metrics,
            applied_bytes,
            is_archived: false.into(),
            archived_index: u64::MAX.into(),
            loans: Loans::default(),
            refill_note,
            repaired_at_ms,
        })
    }

    /// Records the first fault, which ends the process.
    pub fn fail(&self, fault: Fault) {
        let note = self.refill_note.lock();
        if self.fault.borrow().is_none() {
            self.fault.send_replace(Some(refill::ask_if_damaged(&*self.disk, &note, fault)));
        }
    }

    /// Stops the node, so that it copies its state from one of `sources` when it starts again.
    pub fn stop_to_refill(&self, reason: String, sources: Vec<pb::Member>) {
        self.refill_note.lock().sources = sources;
        self.fail(Fault::DamagedState(reason));
    }

    /// For a failure that is known only by its text. The disk may know the cause, and so the right advice.
    pub fn fail_storage(&self, cause: &impl ToString) {
        self.fail(self.disk.fault().unwrap_or_else(|| Fault::Storage(cause.to_string())));
    }

    pub fn open(&self) {
        self.open.store(true, Ordering::Release);
    }

    /// Stops the node before Raft can overwrite the committed entries that its leader lacks.
    pub fn fail_diverged(&self) -> Fault {
        self.open.store(false, Ordering::Release);
        let fault = Fault::Diverged(self.disk.place());
        self.fail(fault.clone());
        fault
    }

    /// How far the log's time is ahead of the cluster's clock, in milliseconds.
    pub fn time_ahead_ms(&self) -> u64 {
        self.log_millis.load(Ordering::Relaxed).saturating_sub(self.clock.now())
    }

    pub fn is_open(&self) -> bool {
        self.open.load(Ordering::Acquire)
    }

    /// A copy, because holding openraft's own would block the node.
    pub fn raft_metrics(&self) -> RaftMetrics<Types> {
        self.raft.metrics().borrow_watched().clone()
    }

    pub fn membership(&self) -> Membership {
        self.raft.server_metrics().borrow_watched().membership_config.membership().clone()
    }

    pub fn heard_from_leader(&self, now: Instant) {
        if !self.is_recent(self.leader_heard.lock().replace(now)) {
            self.refresh.notify_one();
        }
    }

    pub fn hears_leader(&self) -> bool {
        self.is_recent(*self.leader_heard.lock())
    }

    fn is_recent(&self, moment: Option<Instant>) -> bool {
        moment.is_some_and(|moment| moment.elapsed() < self.settings.silence_limit())
    }

    /// On the leader, whether `node` has answered lately.
    pub fn reaches(&self, metrics: &RaftMetrics<Types>, node: NodeId) -> bool {
        let answered = metrics.heartbeat.as_ref().and_then(|acks| *acks.get(&node)?);
        node == self.identity.node
            || answered.is_some_and(|at| at.elapsed() < self.settings.silence_limit() * 2)
    }
}
