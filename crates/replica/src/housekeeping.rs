//! A node's housekeeping: sets its clock, publishes its status, watches its disk, and notices when Raft or the disk has failed.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use openraft::{
    Instant as _, RaftMetrics, ServerState, async_runtime::WatchReceiver, metrics::RaftServerMetrics,
};
use shardwright_host::blocking;
use tokio::time::{Instant, sleep};

use crate::{
    clock::MAX_SKEW_MS,
    compactor::Compactor,
    core::Core,
    error::Fault,
    health::Backlog,
    level::Level,
    pb,
    raft::types::{LogId, Types},
    refill,
    status::{Member, Status},
};

const DISK_CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) async fn run(core: Arc<Core>) {
    let mut changes = core.raft.server_metrics();
    let mut compactor = Compactor::new();
    let mut next_disk_check = Instant::now();
    loop {
        let metrics = core.raft_metrics();
        // First, so that a new leader has the right time before it is known to lead.
        set_clock(&core, &metrics);
        publish(&core, &metrics);
        if let Err(stopped) = &metrics.running_state {
            return core.fail_storage(stopped);
        }
        if let Some(fault) = core.disk.fault().or(core.host.has_lost_task().then_some(Fault::LostTask)) {
            return core.fail(fault);
        }
        if Instant::now() >= next_disk_check {
            next_disk_check = Instant::now() + DISK_CHECK_INTERVAL;
            check_disk(&core, &metrics, compactor.is_idle());
            core.log.save_notes();
            core.loans.end_forgotten();
            if let Err(error) = note_other_members(&core) {
                return core.fail(error.into());
            }
        }
        compactor.step(&core, &metrics).await;
        // A new leader is not in touch with a quorum until its first replies come, and nothing signals those.
        let awaiting_quorum = metrics.state == ServerState::Leader && !core.status.borrow().is_leader();
        let pause = if awaiting_quorum { core.settings.heartbeat / 10 } else { core.settings.heartbeat };
        // Each append that a follower gets is a change too, and matters only while it is catching up.
        let is_caught_up = core.status.borrow().is_caught_up;
        let is_news = |now: &RaftServerMetrics<Types>| {
            !is_caught_up
                || (now.vote, now.state, now.current_leader)
                    != (metrics.vote, metrics.state, metrics.current_leader)
                || now.membership_config.log_id() != metrics.membership_config.log_id()
        };
        let news = async {
            loop {
                changes.changed().await.ok()?;
                if is_news(&changes.borrow_watched()) {
                    return Some(());
                }
            }
        };
        tokio::select! {
            news = news => if news.is_none() {
                let cause = core.raft.is_initialized().await.err().map(|fatal| fatal.to_string());
                return core.fail_storage(&cause.unwrap_or_default());
            },
            () = core.refresh.notified() => {}
            () = sleep(pause) => {}
        }
    }
}

/// The members are part of the state, so a node whose state is damaged needs another record of them.
fn note_other_members(core: &Core) -> io::Result<()> {
    let mut sources = pb::Membership::from(&core.membership()).members;
    sources.retain(|member| member.id != core.identity.node);
    let mut note = core.refill_note.lock();
    if core.levels.applied() < Level::THREE || note.sources == sources || core.fault.borrow().is_some() {
        return Ok(());
    }
    note.sources = sources;
    refill::write_note(&*core.disk, &note)
}

fn set_clock(core: &Core, metrics: &RaftMetrics<Types>) {
    if metrics.state == ServerState::Leader {
        let voters: Vec<_> = metrics.membership_config.voter_ids().collect();
        core.clock.follow_majority(&voters, core.log_millis.load(Relaxed));
    }
    let skew_ms = core.clock.skew_of(metrics.id).unwrap_or(0);
    let seconds_before = core.metrics.clock_skew_seconds.set(skew_ms as f64 / 1000.0);
    if skew_ms.unsigned_abs() > MAX_SKEW_MS && seconds_before.abs() * 1000.0 <= MAX_SKEW_MS as f64 {
        tracing::warn!(skew_ms, "this node's clock differs from the cluster's, and is not used");
    }
    core.metrics.time_ahead_seconds.set(core.time_ahead_ms() as f64 / 1000.0);
}

/// Tells whether the node is caught up.
fn note_progress(core: &Core, metrics: &RaftMetrics<Types>, in_touch: bool) -> bool {
    let index = |id: Option<LogId>| id.map_or(0, |id| id.index);
    let applied = index(metrics.last_applied);
    core.vote_guard.learn(metrics.local_committed);
    let committed = core.vote_guard.committed().filter(|_| in_touch);
    let mut progress = core.progress.lock();
    progress.observe(core.log.backlog(), Backlog { done: applied, wanted: index(metrics.local_committed) });
    progress.compare(applied, committed.map(|id| id.index))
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
    let followers = core.followers.with_full_disks();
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
    let moved = core.moved.lock().clone();
    let members = membership.nodes().map(|(&id, peer)| Member {
        id,
        address: moved.get(&id).unwrap_or(&peer.address).clone(),
        voter: voter(id),
    });
    let status = Status {
        id: metrics.id,
        cluster: core.identity.cluster(),
        term: metrics.current_term,
        leader: metrics.current_leader.filter(|_| in_touch && metrics.running_state.is_ok()),
        is_caught_up: note_progress(core, metrics, in_touch),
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
