//! Keeps the log short: syncs the state, and purges the entries that it covers.

use std::{sync::atomic::Ordering, time::Duration};

use openraft::RaftMetrics;
use tokio::time::Instant;

use crate::{core::Core, raft::types::Types};

/// While the log is held, it is purged only when it has grown by this many times its usual size.
const HELD_ALLOWANCE: u64 = 32;
/// A node is idle once it takes longer than this for its log to grow by a small share of its usual size.
const IDLE_AFTER: Duration = Duration::from_secs(8);
const BUSY_SHARE: u64 = 64;

/// The byte counts are readings of [`Core::applied_bytes`].
pub(crate) struct Compactor {
    synced_at_bytes: u64,
    purged_at_bytes: u64,
    /// The index to purge through next time. It is left as it is while the log is held.
    horizon: Option<u64>,
    busy_at: Instant,
    busy_at_bytes: u64,
    next_idle_sync: Instant,
}

impl Compactor {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            synced_at_bytes: 0,
            purged_at_bytes: 0,
            horizon: None,
            busy_at: now,
            busy_at_bytes: 0,
            next_idle_sync: now,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.busy_at.elapsed() > IDLE_AFTER
    }

    pub async fn step(&mut self, core: &Core, metrics: &RaftMetrics<Types>) {
        let bytes = core.applied_bytes.load(Ordering::Relaxed);
        if bytes - self.busy_at_bytes > core.settings.log_bytes / BUSY_SHARE {
            self.busy_at = Instant::now();
            self.busy_at_bytes = bytes;
        }
        if metrics.state.is_leader() && metrics.purged.is_none() && core.identity.is_restored() {
            purge_first_entry(core, metrics).await;
        }
        self.compact_if_long(core, metrics, bytes).await;
        if self.is_idle() && Instant::now() >= self.next_idle_sync {
            self.next_idle_sync = Instant::now() + IDLE_AFTER;
            compact_while_idle(core, metrics).await;
        }
    }

    /// Each time the log has grown by its allowance, syncs the state and purges what the sync before covered.
    async fn compact_if_long(&mut self, core: &Core, metrics: &RaftMetrics<Types>, bytes: u64) {
        let allowance = core.settings.log_bytes;
        let may_wait = bytes - self.purged_at_bytes < allowance * HELD_ALLOWANCE && has_room(core);
        if core.log.is_held() && may_wait {
            self.synced_at_bytes = bytes;
        }
        // openraft purges no further than its last snapshot, whatever it is asked.
        let through = self.horizon.or(metrics.snapshot.map(|id| id.index));
        if bytes - self.synced_at_bytes < allowance
            || may_wait && through.is_some_and(|it| waits_for_archive(core, it))
        {
            return;
        }
        self.synced_at_bytes = bytes;
        self.purged_at_bytes = bytes;
        if let Some(index) = through {
            core.raft.trigger().purge_log(index).await.ok();
        }
        self.horizon = metrics.last_applied.map(|id| id.index);
        core.raft.trigger().snapshot().await.ok();
    }
}

/// Restored rows came from no entry. Once the log has lost its start, a new member gets them in a snapshot.
async fn purge_first_entry(core: &Core, metrics: &RaftMetrics<Types>) {
    if metrics.snapshot.is_some() {
        core.raft.trigger().purge_log(0).await.ok();
    } else if metrics.last_applied.is_some() {
        core.raft.trigger().snapshot().await.ok();
    }
}

/// Whether the disk has room to keep entries for someone who needs them.
fn has_room(core: &Core) -> bool {
    let usage = *core.usage.lock();
    usage.log_bytes < usage.spare_bytes
}

/// Whether a purge through `index` would take entries that an archive lacks, and the disk has room to keep them.
fn waits_for_archive(core: &Core, index: u64) -> bool {
    core.archived_index.load(Ordering::Relaxed) < index && has_room(core)
}

/// Syncs the state, so that the latest deletes reach the tables and can be merged. Purges a large log as far as the
/// sync before covered, but a leader keeps what any follower still lacks.
async fn compact_while_idle(core: &Core, metrics: &RaftMetrics<Types>) {
    let is_large = core.usage.lock().log_bytes > core.settings.log_bytes / 2;
    let stored = metrics.replication.iter().flat_map(|members| members.values().copied());
    if let Some(Some(through)) = stored.chain([metrics.snapshot]).min()
        && is_large
        && !core.log.is_held()
        && !waits_for_archive(core, through.index)
    {
        core.raft.trigger().purge_log(through.index).await.ok();
    }
    if metrics.last_applied > metrics.snapshot {
        core.raft.trigger().snapshot().await.ok();
    }
}
