//! A running node, apart from its machine's commands.

use std::{collections::BTreeMap, io, ops::Range, sync::Arc};

use futures::future::BoxFuture;
use prometheus_client::{
    metrics::{counter::ConstCounter, gauge::ConstGauge, info::Info},
    registry::Registry,
};
use shardwright_host::{PeerService, Task, blocking};
use shardwright_proto::v1;
use shardwright_rows::{Row, View};
use tokio::sync::watch;

use crate::{
    addresses,
    audit::Pace,
    backup::{Export, Tap},
    barrier::{Applied, Barrier},
    clock::MAX_SKEW_MS,
    compare,
    core::Core,
    error::{DiskFull, Fault, MemberError, NotLeader, WriteError},
    formation, housekeeping,
    inbound::Inbound,
    ingest,
    level::{Level, LevelTooLow, RELEASE},
    membership::{self, MemberChange},
    pb, proposer,
    raft::log::{LogHold, LoggedEntry},
    readers::Readers,
    scrub,
    status::{NodeId, Status},
    upgrade,
};

/// One member of a Raft cluster.
pub struct Node {
    core: Arc<Core>,
    inbound: Arc<Inbound>,
    barrier: Barrier,
    leadership_barrier: Barrier,
    readers: Readers,
    tap: Tap,
    tasks: [Task; 6],
}

impl Node {
    pub(crate) fn start(core: Arc<Core>) -> Self {
        let host = &core.host;
        let tasks = [
            host.task(form(core.clone())),
            host.task(addresses::look_for_members(core.clone())),
            host.task(housekeeping::run(core.clone())),
            host.task(membership::repair(core.clone())),
            host.task(upgrade::leave_level_1(core.clone())),
            host.task(scrub::run(core.clone())),
        ];
        Self {
            inbound: Arc::new(Inbound::new(core.clone())),
            barrier: Barrier::start(core.clone(), Applied::Everything),
            leadership_barrier: Barrier::start(core.clone(), Applied::EarlierTerms),
            readers: Readers::default(),
            tap: Tap::new(core.clone()),
            tasks,
            core,
        }
    }

    /// What the node's port must pass the other nodes' requests to.
    pub fn peer_service(&self) -> Arc<dyn PeerService> {
        self.inbound.clone()
    }

    pub fn status(&self) -> watch::Ref<'_, Status> {
        self.core.status.borrow()
    }

    pub fn watch_status(&self) -> watch::Receiver<Status> {
        self.core.status.subscribe()
    }

    /// Proves that this node led at some moment after the call, and gives the term that it led in. The machine has
    /// by then published every write that was acknowledged before the call.
    pub async fn barrier(&self) -> Result<u64, NotLeader> {
        self.barrier.pass().await
    }

    /// The same proof, without waiting for writes of this term to be applied, which can take long.
    pub async fn confirm_leadership(&self) -> Result<u64, NotLeader> {
        self.leadership_barrier.pass().await
    }

    /// The cluster's clock, in Unix milliseconds. Use it wherever a wrong wall clock could do harm.
    pub fn now(&self) -> u64 {
        self.core.clock.now()
    }

    /// How far the log's time is ahead of the cluster's clock. It stands still until the clock reaches it.
    pub fn time_ahead_ms(&self) -> u64 {
        self.core.time_ahead_ms()
    }

    /// Sets the log's time to the cluster's clock, even if that takes it back.
    pub async fn reset_clock(&self) -> Result<(), MemberError> {
        self.barrier().await.map_err(|NotLeader| MemberError::NotLeader)?;
        let voters: Vec<_> = self.core.membership().voter_ids().collect();
        let agrees =
            |id: &&NodeId| self.core.clock.skew_of(**id).is_some_and(|it| it.unsigned_abs() <= MAX_SKEW_MS);
        if 2 * voters.iter().filter(agrees).count() <= voters.len() {
            return Err(MemberError::Refused(
                "the clocks of most nodes disagree, or were set less than a minute ago; put them right, wait a minute \
                 and try again"
                    .to_owned(),
            ));
        }
        let reset = proposer::stamped(&self.core, pb::Batch { reset_clock: true, ..Default::default() });
        proposer::commit(&self.core, reset).await?;
        Ok(())
    }

    /// Fails, with the reason, if the node is stuck in a way that other nodes cannot cause.
    pub fn check_health(&self) -> Result<(), &'static str> {
        if self.core.fault.borrow().is_some() || self.core.host.has_lost_task() {
            return Err("it has failed, and is stopping");
        }
        self.core.progress.lock().check()
    }

    /// Fails, with the reason, unless the node is healthy, in touch with a leader, and caught up with it.
    pub fn check_ready(&self) -> Result<(), &'static str> {
        self.check_health()?;
        let status = self.status();
        status.leader.ok_or("no leader")?;
        status.is_caught_up.then_some(()).ok_or("catching up")
    }

    /// Runs a client's read of `view` on a thread where it holds up no other. `read` may be called more than once, and
    /// must pass on any error that it gets from the rows.
    pub fn read<I: Clone + Send + 'static, T: Send + 'static>(
        &self,
        view: View,
        input: &[I],
        read: impl Fn(View, &[I]) -> io::Result<T> + Send + 'static,
    ) -> impl Future<Output = io::Result<T>> {
        self.readers.run(view, input, read)
    }

    /// The entries of `indexes` that the log still has, until they reach `max_bytes`. They must have been applied.
    pub fn logged(&self, indexes: Range<u64>, max_bytes: usize) -> io::Result<Vec<LoggedEntry>> {
        self.core.log.read(indexes, max_bytes)?.into_iter().map(TryInto::try_into).collect()
    }

    /// How many bytes suit one [`ingest`](Self::ingest), or `None` if rows must go through the log for now.
    pub fn ingest_bytes(&self) -> Option<usize> {
        ingest::is_possible(&self.core).then_some(self.core.settings.log_bytes as usize / 8)
    }

    /// Writes sorted rows straight to every replica's tables, within a range that is [unsettled](crate::Machine::unsettled).
    /// A replica takes them only while its [`guards`](crate::disk::Ingest::guards) hold, which they must not once the rows are stale.
    /// After a failure, some replicas may have the rows.
    pub fn ingest(&self, rows: Vec<Row>, guards: Vec<Row>, is_gentle: bool) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(ingest::send(&self.core, rows, guards, is_gentle))
    }

    pub fn hold_log(&self) -> LogHold {
        self.core.log.hold()
    }

    /// The members that are known to have nearly full disks. Only a leader knows of others than itself.
    pub fn full_members(&self) -> Vec<NodeId> {
        self.core.full_members.lock().clone()
    }

    /// Call it before proposing a command that adds data.
    pub fn require_room(&self) -> Result<(), DiskFull> {
        self.core.full_members.lock().first().map_or(Ok(()), |&id| Err(DiskFull(id)))
    }

    /// The state with every write that was acknowledged before this call.
    pub async fn export(&self) -> Result<Export, NotLeader> {
        self.barrier().await?;
        // The view is taken first, so that its level is at most the one that is read next.
        let view = self.core.disk.view();
        Ok(Export::new(self.core.identity.get(), view, self.core.levels.format()))
    }

    /// Commits an entry that does nothing.
    pub async fn log_nothing(&self) -> Result<(), WriteError> {
        proposer::commit(&self.core, proposer::stamped(&self.core, pb::Batch::default())).await.map(drop)
    }

    /// For a continuous backup.
    pub fn tap(&self) -> &Tap {
        &self.tap
    }

    /// Absent unless this node leads, and has an archive.
    pub fn archive(&self) -> Option<v1::Archive> {
        self.tap.describe()
    }

    /// Whether this node's first state came from a restore.
    pub fn is_restored(&self) -> bool {
        self.core.identity.is_restored()
    }

    /// The feature level that this node has applied. The cluster's is the same, or has only just become higher.
    pub fn level(&self) -> Level {
        self.core.levels.applied()
    }

    /// The highest feature level that this node's binary knows.
    pub fn max_level(&self) -> Level {
        self.core.settings.max_level
    }

    /// Fails unless the cluster is at `needed` or above.
    pub async fn require_level(&self, needed: Level) -> Result<(), WriteError> {
        if self.level() < needed {
            // A new leader may not have applied the raise yet.
            self.barrier().await.map_err(|NotLeader| WriteError::NotLeader)?;
        }
        let current = self.level();
        if current >= needed { Ok(()) } else { Err(LevelTooLow { needed, current }.into()) }
    }

    /// Asks each member which release it runs.
    pub async fn releases(&self) -> Vec<(v1::NodeRelease, Option<Level>)> {
        upgrade::releases(&self.core).await
    }

    /// Raises the cluster to this binary's highest level, unless a member is older, cannot be reached, or has other rows
    /// than the leader. Comparing those takes long in a large cluster, so this goes on if its caller gives up.
    pub async fn finish_upgrade(&self) -> Result<(), MemberError> {
        let core = self.core.clone();
        let finishing = self.core.host.spawn(async move { upgrade::finish(&core).await });
        finishing.await.unwrap_or(Err(MemberError::NotLeader))
    }

    pub async fn change_members(&self, change: MemberChange) -> Result<(), MemberError> {
        self.core.host.enter(membership::change(&self.core, change)).await
    }

    /// Each member's health. Empty unless this node leads.
    pub fn members(&self) -> Vec<v1::Member> {
        membership::report(&self.core, &self.full_members())
    }

    /// Has every member hash its state at one log index. Gives that index, and each one's hash or why it has none.
    /// One that differs from the majority is repaired.
    pub async fn audit(&self) -> Result<(u64, BTreeMap<NodeId, Result<u64, String>>), WriteError> {
        let (index, hashes) = compare::hashes(&self.core, Pace::Full).await?;
        if self.level() >= Level::THREE {
            compare::repair(&self.core, &hashes).await;
        }
        Ok((index, hashes))
    }

    pub fn register_metrics(&self, registry: &mut Registry) {
        self.core.metrics.register(registry);
        self.tap.register_metrics(registry);
        let gauge = |level: Level| ConstGauge::new(i64::from(level.number()));
        registry.register(
            "feature_level",
            "The feature level that this node has applied",
            gauge(self.level()),
        );
        registry.register("max_feature_level", "The highest that its binary knows", gauge(self.max_level()));
        let healthy = ConstGauge::new(i64::from(self.check_health().is_ok()));
        registry.register("healthy", "1 while /healthz passes", healthy);
        let refills = ConstCounter::new(self.core.refill_note.lock().count);
        registry.register("refills", "Times that this node has replaced its state with another's", refills);
        registry.register("build", "The release that this node runs", Info::new([("release", RELEASE)]));
    }

    /// Stops the node for a fault that was met outside Raft, such as a failed read.
    pub fn fail(&self, fault: Fault) {
        self.core.fail(fault);
    }

    /// Resolves when the node cannot go on. The process should then exit.
    pub async fn failed(&self) -> Fault {
        let mut fault = self.core.fault.subscribe();
        loop {
            if let Some(fault) = &*fault.borrow_and_update() {
                return fault.clone();
            }
            fault.changed().await.ok();
        }
    }

    /// The first half of a planned stop: stands for no more elections, and passes leadership on if it can.
    pub async fn step_down(&self) {
        self.core.raft.runtime_config().elect(false);
        if let Err(error) = membership::transfer_to_best_voter(&self.core).await {
            tracing::warn!(%error, "stopping without having passed leadership on");
        }
    }

    /// Stops Raft, and syncs the state so that the next start has nothing to replay.
    pub async fn stop(&self) -> Result<(), Fault> {
        self.tasks.iter().for_each(Task::abort);
        self.core.status.send_modify(|status| status.leader = None);
        self.core.raft.shutdown().await.ok();
        Ok(blocking(|| self.core.disk.sync_state())?)
    }
}

/// Finds or founds the node's cluster.
async fn form(core: Arc<Core>) {
    let Core { vote_guard, caller, identity, raft, .. } = &*core;
    let members = raft.with_raft_state(|state| state.membership_state.effective().membership().clone());
    let (members, identity) = (members.await.unwrap_or_default(), identity.get());
    let ((), formed) =
        tokio::join!(biased; vote_guard.ask(caller, &identity, &members), formation::form(&core));
    formed.unwrap_or_else(|fault| core.fail(fault));
}
