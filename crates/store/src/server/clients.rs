//! The limits that all of a node's Redis connections are under together, and the counts that are kept of them.

use std::{
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use prometheus_client::metrics::counter::Counter;
use tokio::time::Instant;

/// The memory that requests and unread replies may take, beyond [`FREE_BYTES`] for each connection.
const BUFFER_BUDGET_BYTES: usize = 512 << 20;
const FREE_BYTES: usize = 32 << 10;

pub(crate) struct Clients {
    pub commands: Counter,
    connections: AtomicUsize,
    last_id: AtomicU64,
    buffered_bytes: AtomicUsize,
    started: Instant,
}

impl Clients {
    pub fn new() -> Self {
        Self {
            commands: Counter::default(),
            connections: AtomicUsize::new(0),
            last_id: AtomicU64::new(0),
            buffered_bytes: AtomicUsize::new(0),
            started: Instant::now(),
        }
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Relaxed)
    }

    /// How long clients have been served.
    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    pub(super) fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }
}

/// One connection's part of the memory budget. The connection is counted for as long as this lives.
pub(super) struct MemoryUse<'a> {
    clients: &'a Clients,
    own_bytes: usize,
}

impl<'a> MemoryUse<'a> {
    pub fn new(clients: &'a Clients) -> Self {
        clients.connections.fetch_add(1, Relaxed);
        Self { clients, own_bytes: 0 }
    }

    /// Records what the connection holds now, and tells whether that fits in the budget.
    pub fn set(&mut self, bytes: usize) -> bool {
        let new = bytes.saturating_sub(FREE_BYTES);
        let old = std::mem::replace(&mut self.own_bytes, new);
        if old == 0 && new == 0 {
            return true;
        }
        let change = new.wrapping_sub(old);
        self.clients.buffered_bytes.fetch_add(change, Relaxed).wrapping_add(change) <= BUFFER_BUDGET_BYTES
            || new == 0
    }
}

impl Drop for MemoryUse<'_> {
    fn drop(&mut self) {
        self.set(0);
        self.clients.connections.fetch_sub(1, Relaxed);
    }
}
