//! A node's housekeeping: publishes its status, watches its disk, and notices when Raft or the disk has failed.

use std::{sync::Arc, time::Duration};

use openraft::{Instant as _, RaftMetrics, ServerState, async_runtime::WatchReceiver};
use shardwright_host::blocking;
use tokio::time::{Instant, sleep};

use crate::{
    compactor::Compactor,
    core::Core,
    raft::types::Types,
    status::{Member, Status},
};

const DISK_CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) async fn run(core: Arc<Core>) {
    let mut changes = core.raft.server_metrics();
    let mut compactor = Compactor::new();
    let mut next_disk_check = Instant::now();
    loop {
        let metrics = core.raft_metrics();
        publish(&core, &metrics);
        if let Err(stopped) = &metrics.running_state {
            return core.fail_storage(stopped);
        }
        if let Some(fault) = core.disk.fault() {
            return core.fail(fault);
        }
        if Instant::now() >= next_disk_check {
            next_disk_check = Instant::now() + DISK_CHECK_INTERVAL;
            check_disk(&core, &metrics, compactor.is_idle());
        }
        compactor.step(&core, &metrics).await;
        // A new leader is not in touch with a quorum until its first replies come, and nothing signals those.
        let awaiting_quorum = metrics.state == ServerState::Leader && !core.status.borrow().is_leader();
        let pause = if awaiting_quorum { core.settings.heartbeat / 10 } else { core.settings.heartbeat };
        tokio::select! {
            changed = changes.changed() => if changed.is_err() {
                let cause = core.raft.is_initialized().await.err().map(|fatal| fatal.to_string());
                return core.fail_storage(&cause.unwrap_or_default());
            },
            () = core.refresh.notified() => {}
            () = sleep(pause) => {}
        }
    }
}

fn check_disk(core: &Core, metrics: &RaftMetrics<Types>, is_idle: bool) {
    // These wait for a commit that is under way.
    let usage = blocking(|| {
        core.disk.set_idle(is_idle);
        core.disk.usage()
    });
    core.metrics.disk.set(usage);
    let before = std::mem::replace(&mut *core.usage.lock(), usage);
    if usage.is_nearly_full && !before.is_nearly_full {
        tracing::warn!(
            free_bytes = usage.free_bytes,
            "the disk is nearly full; only reads and deletes are taken"
        );
    }
    let followers = core.full_followers.lock().clone();
    let own = usage.is_nearly_full.then_some(metrics.id);
    *core.full_members.lock() =
        followers.into_iter().filter(|&id| core.reaches(metrics, id)).chain(own).collect();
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
