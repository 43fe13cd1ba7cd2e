//! A node's housekeeping: publishes its status, compacts its log, and notices when Raft has stopped.

use std::sync::{Arc, atomic::Ordering};

use openraft::{Instant as _, RaftMetrics, ServerState, async_runtime::WatchReceiver};
use tokio::time::sleep;

use crate::{
    core::Core,
    error::Fault,
    raft::types::Types,
    status::{Member, Status},
};

/// While a snapshot is being sent, the log may grow to this many times its usual size. Without the entries that
/// follow the snapshot, its receiver would only need another.
const SNAPSHOT_ALLOWANCE: u64 = 32;

pub(crate) async fn run(core: Arc<Core>) {
    let mut changes = core.raft.server_metrics();
    let mut compactor = Compactor::default();
    loop {
        let metrics = core.raft_metrics();
        publish(&core, &metrics);
        if let Err(stopped) = &metrics.running_state {
            return core.fail(Fault::Storage(stopped.to_string()));
        }
        compactor.step(&core, &metrics).await;
        // A new leader is not in touch with a quorum until its first replies come, and nothing signals those.
        let awaiting_quorum = metrics.state == ServerState::Leader && !core.status.borrow().is_leader();
        let pause = if awaiting_quorum { core.settings.heartbeat / 10 } else { core.settings.heartbeat };
        tokio::select! {
            changed = changes.changed() => if changed.is_err() {
                let cause = core.raft.is_initialized().await.err().map(|fatal| fatal.to_string());
                return core.fail(Fault::Storage(cause.unwrap_or_default()));
            },
            () = core.refresh.notified() => {}
            () = sleep(pause) => {}
        }
    }
}

fn publish(core: &Core, metrics: &RaftMetrics<Types>) {
    let membership = metrics.membership_config.membership();
    let leads = metrics.state == ServerState::Leader;
    let in_touch = if leads {
        membership.voter_ids().eq([metrics.id])
            || metrics.last_quorum_acked.is_some_and(|at| at.elapsed() < core.settings.silence_limit())
    } else {
        metrics.current_leader != Some(metrics.id) && core.hears_leader()
    };
    let voter = |id| membership.voter_ids().any(|voter| voter == id);
    let members =
        membership.nodes().map(|(&id, peer)| Member { id, address: peer.address.clone(), voter: voter(id) });
    let status = Status {
        id: metrics.id,
        cluster: core.identity.cluster(),
        term: metrics.current_term,
        leader: metrics.current_leader.filter(|_| in_touch && metrics.running_state.is_ok()),
        members: members.collect(),
    };

    let gauges = &core.metrics;
    gauges.has_leader.set(status.leader.is_some().into());
    gauges.is_leader.set(status.is_leader().into());
    gauges.term.set(status.term as i64);
    gauges.applied_index.set(metrics.last_applied.map_or(0, |id| id.index) as i64);
    let unreachable = status.members.iter().filter(|member| leads && !core.reaches(metrics, member.id));
    gauges.unreachable_members.set(unreachable.count() as i64);

    core.status.send_if_modified(|old| {
        match status.leader {
            leader if leader == old.leader => {}
            Some(leader) => {
                tracing::info!(node = status.id, leader, term = status.term, "the cluster has a leader")
            }
            None => tracing::info!(node = status.id, "the cluster has no leader that this node can reach"),
        }
        std::mem::replace(old, status.clone()) != status
    });
}

/// Each time the log has grown by its allowance, syncs the state and purges what the sync before covered.
#[derive(Default)]
struct Compactor {
    synced_at_bytes: u64,
    purged_at_bytes: u64,
    /// The index to purge through next time. It is left as it is while a snapshot is being sent.
    horizon: Option<u64>,
}

impl Compactor {
    async fn step(&mut self, core: &Core, metrics: &RaftMetrics<Types>) {
        let bytes = core.applied_bytes.load(Ordering::Relaxed);
        let allowance = core.settings.log_bytes;
        if core.is_sending_snapshot() && bytes - self.purged_at_bytes < allowance * SNAPSHOT_ALLOWANCE {
            self.synced_at_bytes = bytes;
        }
        if bytes - self.synced_at_bytes < allowance {
            return;
        }
        self.synced_at_bytes = bytes;
        self.purged_at_bytes = bytes;
        // openraft purges no further than its last snapshot, whatever it is asked.
        if let Some(index) = self.horizon.or(metrics.snapshot.map(|id| id.index)) {
            core.raft.trigger().purge_log(index).await.ok();
        }
        self.horizon = metrics.last_applied.map(|id| id.index);
        core.raft.trigger().snapshot().await.ok();
    }
}
