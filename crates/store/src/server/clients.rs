//! The limits that all of a node's Redis connections are under together, and the counts that are kept of them.

use std::{
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use prometheus_client::metrics::counter::Counter;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::Instant,
};

/// The memory that requests and unread replies may take, beyond [`FREE_BYTES`] for each connection.
const BUFFER_BUDGET_BYTES: usize = 512 << 20;
const FREE_BYTES: usize = 32 << 10;

pub(crate) struct Clients {
    pub commands: Counter,
    max_connections: usize,
    connection_slots: Semaphore,
    last_id: AtomicU64,
    buffered_bytes: AtomicUsize,
    started: Instant,
}

impl Clients {
    pub fn new(max_connections: usize) -> Self {
        Self {
            commands: Counter::default(),
            max_connections,
            connection_slots: Semaphore::new(max_connections),
            last_id: AtomicU64::new(0),
            buffered_bytes: AtomicUsize::new(0),
            started: Instant::now(),
        }
    }

    pub fn connections(&self) -> usize {
        self.max_connections - self.connection_slots.available_permits()
    }

    /// How long clients have been served.
    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    /// Gives `None` if the node has all the connections that it takes.
    pub(super) fn admit(&self) -> Option<SemaphorePermit<'_>> {
        self.connection_slots.try_acquire().ok()
    }

    pub(super) fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }
}

/// One connection's part of the memory budget.
pub(super) struct MemoryUse<'a> {
    total_bytes: &'a AtomicUsize,
    own_bytes: usize,
}

impl<'a> MemoryUse<'a> {
    pub fn new(clients: &'a Clients) -> Self {
        Self { total_bytes: &clients.buffered_bytes, own_bytes: 0 }
    }

    /// Records what the connection holds now, and tells whether that fits in the budget.
    pub fn set(&mut self, bytes: usize) -> bool {
        let new = bytes.saturating_sub(FREE_BYTES);
        let old = std::mem::replace(&mut self.own_bytes, new);
        if old == 0 && new == 0 {
            return true;
        }
        let change = new.wrapping_sub(old);
        self.total_bytes.fetch_add(change, Relaxed).wrapping_add(change) <= BUFFER_BUDGET_BYTES || new == 0
    }
}

impl Drop for MemoryUse<'_> {
    fn drop(&mut self) {
        self.set(0);
    }
}
