//! What all of a node's connections share: the node, and the limits that they are under together.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use prometheus_client::metrics::counter::Counter;
use tokio::sync::Semaphore;

use crate::shared::Shared;

/// The memory that requests and unread replies may take, beyond a small allowance for each connection.
const BUFFER_BUDGET_BYTES: usize = 512 << 20;
const FREE_BYTES: usize = 32 << 10;

pub(crate) struct Door {
    shared: Arc<Shared>,
    pub commands: Counter,
    pub unknown_outcomes: Counter,
    pub(super) slots: Semaphore,
    /// KEYS reads a whole group, and several at once would fill the lane that every connection runs in.
    pub(super) listing: Semaphore,
    pub(super) last_id: AtomicU64,
    pub(super) started: Duration,
    buffered: AtomicUsize,
}

impl Door {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            commands: Counter::default(),
            unknown_outcomes: Counter::default(),
            slots: Semaphore::new(shared.settings.max_connections),
            listing: Semaphore::new(1),
            last_id: AtomicU64::new(0),
            started: shared.host.uptime(),
            buffered: AtomicUsize::new(0),
            shared,
        }
    }

    pub fn connections(&self) -> usize {
        self.settings.max_connections - self.slots.available_permits()
    }
}

impl Deref for Door {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.shared
    }
}

/// One connection's part of the memory budget.
pub(super) struct Share<'a> {
    door: &'a Door,
    bytes: usize,
}

impl<'a> Share<'a> {
    pub fn new(door: &'a Door) -> Self {
        Self { door, bytes: 0 }
    }

    /// Records what the connection holds now, and tells whether that fits.
    pub fn set(&mut self, bytes: usize) -> bool {
        let (old, new) = (self.bytes, bytes.saturating_sub(FREE_BYTES));
        if old == 0 && new == 0 {
            return true;
        }
        self.bytes = new;
        let change = new.wrapping_sub(old);
        self.door.buffered.fetch_add(change, Relaxed).wrapping_add(change) <= BUFFER_BUDGET_BYTES || new == 0
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.set(0);
    }
}
