//! A running node, apart from its machine's commands.

use std::{collections::BTreeMap, io, sync::Arc};

use futures::future::join_all;
use prometheus_client::{
    metrics::{gauge::ConstGauge, info::Info},
    registry::Registry,
};
use shardwright_host::{Bug, PeerService, Task, blocking};
use tokio::sync::watch;

use crate::{
    NodeId,
    backup::Export,
    barrier::Barrier,
    core::Core,
    error::{DiskFull, Fault, MemberError, NotLeader, WriteError},
    formation, housekeeping,
    level::{Level, LevelTooLow, RELEASE},
    membership::{self, MemberChange, MemberReport},
    pb::{reply::Answer, request::Call},
    peer::{
        caller::CALL_TIMEOUT,
        inbound::{AUDIT_WAIT, Inbound},
    },
    proposer,
    raft::types::Peer,
    readers::Readers,
    rows::View,
    status::Status,
    upgrade::{self, MemberRelease},
};

/// How many times the leader asks for a replica's hash while it is being computed, which makes an hour.
const AUDIT_POLLS: usize = 720;

/// One member of a Raft cluster.
pub struct Node {
    core: Arc<Core>,
    inbound: Arc<Inbound>,
    barrier: Barrier,
    readers: Readers,
    tasks: [Task; 3],
}

impl Node {
    pub(crate) fn start(core: Arc<Core>) -> Self {
        let host = &core.host;
        let forming = core.clone();
        let tasks = [
            host.task(
                async move { formation::form(&forming).await.unwrap_or_else(|fault| forming.fail(fault)) },
            ),
            host.task(housekeeping::run(core.clone())),
            host.task(membership::repair(core.clone())),
        ];
        Self {
            inbound: Arc::new(Inbound::new(core.clone())),
            barrier: Barrier::start(core.clone()),
            readers: Readers::default(),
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
        if Bug::ReadWithoutBarrier.is_planted() && self.status().is_leader() {
            return Ok(self.status().term);
        }
        self.barrier.pass().await
    }

    /// Runs a client's read of `view` on a thread where it holds up no other. `read` may be called more than once, and
    /// must pass on any error that it gets from the rows.
    pub async fn read<T: Send + 'static>(
        &self,
        view: View,
        read: impl Fn(View) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.readers.run(view, read).await
    }

    /// The members that are known to have nearly full disks. Only a leader knows of others than itself.
    pub fn full_members(&self) -> Vec<NodeId> {
        self.core.full_members.lock().clone()
    }

    /// Call it before proposing a command that adds data.
    pub fn require_room(&self) -> Result<(), DiskFull> {
        self.core.full_members.lock().first().map_or(Ok(()), |&id| Err(DiskFull(id)))
    }

    /// The state with every write that was acknowledged before this call, for a program that can write backups up to
    /// `max_format`.
    pub async fn export(&self, max_format: Level) -> Result<Export, NotLeader> {
        self.barrier().await?;
        // The view is taken first, so that its level is at most the one that is read next.
        let view = self.core.disk.view();
        Ok(Export::new(self.core.identity.get(), view, self.core.levels.format(), max_format))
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
    pub async fn releases(&self) -> Vec<MemberRelease> {
        upgrade::releases(&self.core).await
    }

    /// Raises the cluster to this binary's highest level, unless a member is older or cannot be reached.
    pub async fn finish_upgrade(&self) -> Result<(), MemberError> {
        self.core.host.enter(upgrade::finish(&self.core)).await
    }

    pub async fn change_members(&self, change: MemberChange) -> Result<(), MemberError> {
        self.core.host.enter(membership::change(&self.core, change)).await
    }

    /// Each member's health. Empty unless this node leads.
    pub fn member_reports(&self) -> Vec<MemberReport> {
        membership::report(&self.core)
    }

    /// Has every member hash its state at one log index. Gives that index, and each one's hash or why it has none.
    pub async fn audit(&self) -> Result<(u64, BTreeMap<NodeId, Result<u64, String>>), WriteError> {
        let (index, _) = proposer::commit(&self.core, proposer::batch(&self.core, Vec::new(), true)).await?;
        let membership = self.core.membership();
        let hashes =
            membership.nodes().map(|(&id, peer)| async move { (id, self.hash_of(id, peer, index).await) });
        Ok((index, join_all(hashes).await.into_iter().collect()))
    }

    async fn hash_of(&self, id: NodeId, peer: &Peer, index: u64) -> Result<u64, String> {
        for _ in 0..AUDIT_POLLS {
            let answer = self.core.caller.call(id, peer, Call::Audit(index), CALL_TIMEOUT + AUDIT_WAIT).await;
            if let Answer::Hash(hash) = answer.map_err(|error| error.to_string())? {
                return Ok(hash);
            }
        }
        Err("it did not finish hashing".to_owned())
    }

    pub fn register_metrics(&self, registry: &mut Registry) {
        self.core.metrics.register(registry);
        let gauge = |level: Level| ConstGauge::new(i64::from(level.number()));
        registry.register(
            "feature_level",
            "The feature level that this node has applied",
            gauge(self.level()),
        );
        registry.register("max_feature_level", "The highest that its binary knows", gauge(self.max_level()));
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
