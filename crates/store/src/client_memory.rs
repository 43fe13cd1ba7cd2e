//! The memory that a node has for its clients' requests and replies.
//!
//! All that connections hold counts toward one limit, past which they are closed. So that clients which do nothing wrong stay
//! below it, large requests and large replies first wait for *room* in a part of it, and a write is refused if its reply would not fit.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use prometheus_client::metrics::counter::Counter;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The limit, on a machine that can spare it.
pub const CLIENT_BYTES: usize = 512 << 20;
/// A request or a reply of up to this size needs no room, unless memory is short.
pub(crate) const SMALL_BYTES: usize = 1 << 20;
/// How long a client, or another node, may take to send a request or to read a reply. It then counts as slow, and loses its room.
pub(crate) const PATIENCE: Duration = Duration::from_secs(2);
/// What each connection may hold without it being counted.
const FREE_BYTES: usize = 32 << 10;

pub(crate) struct ClientMemory {
    pub requests: Pool,
    pub replies: Pool,
    limit: usize,
    used: AtomicUsize,
}

/// A part of that memory, which large requests or large replies take turns in.
pub(crate) struct Pool {
    free: Arc<Semaphore>,
    total_bytes: usize,
    waits: Counter,
}

/// What one connection holds.
pub(crate) struct Share<'a> {
    memory: &'a ClientMemory,
    bytes: usize,
}

impl ClientMemory {
    pub fn new(limit: usize, waits: &Counter) -> Self {
        let pool = |total_bytes| Pool {
            free: Semaphore::new(total_bytes).into(),
            total_bytes,
            waits: waits.clone(),
        };
        Self { requests: pool(limit / 8), replies: pool(limit / 2), limit, used: 0.into() }
    }

    pub fn share(&self) -> Share<'_> {
        Share { memory: self, bytes: 0 }
    }

    /// Whether the connections are on their way to the limit.
    pub fn is_short(&self) -> bool {
        self.used.load(Relaxed) > self.limit / 4
    }

    /// The largest request or reply that needs no room now, beside `unanswered` bytes of replies that have not reached their connections yet.
    pub fn small_bytes(&self, unanswered: usize) -> usize {
        if self.is_short() || unanswered > self.limit / 16 { FREE_BYTES } else { SMALL_BYTES }
    }

    /// Whether a connection could hold a reply of this size, beside those that are on their way to others.
    pub fn could_hold(&self, bytes: usize) -> bool {
        bytes <= FREE_BYTES || self.used.load(Relaxed) + self.counted(bytes) <= self.limit / 8 * 7
    }

    /// One connection counts for at most half of the limit, so that the largest command and reply work on any machine.
    fn counted(&self, bytes: usize) -> usize {
        bytes.saturating_sub(FREE_BYTES).min(self.limit / 2)
    }
}

impl Pool {
    /// Waits for room for so many bytes, or for all that it has.
    pub async fn take(&self, bytes: usize) -> OwnedSemaphorePermit {
        if let Some(room) = self.try_take(bytes) {
            return room;
        }
        self.waits.inc();
        self.free.clone().acquire_many_owned(self.permits(bytes)).await.expect("a pool is never closed")
    }

    /// The same, if that room is free and nobody waits.
    pub fn try_take(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.free.clone().try_acquire_many_owned(self.permits(bytes)).ok()
    }

    fn permits(&self, bytes: usize) -> u32 {
        bytes.min(self.total_bytes) as u32
    }
}

impl Share<'_> {
    /// Records what the connection holds now, and tells whether that fits within the limit.
    pub fn set(&mut self, bytes: usize) -> bool {
        let new = self.memory.counted(bytes);
        let old = std::mem::replace(&mut self.bytes, new);
        if old == 0 && new == 0 {
            return true;
        }
        let change = new.wrapping_sub(old);
        self.memory.used.fetch_add(change, Relaxed).wrapping_add(change) <= self.memory.limit || new == 0
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.set(0);
    }
}
