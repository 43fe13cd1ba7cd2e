//! Decides whether a request may be served, with a few atomic operations, one clock reading and no lock.
//!
//! Each shard has a gate, which is open while this worker holds the shard. A request is admitted only if the gate is
//! open and the lease has not run out. The gate counts the [`Guard`]s that it gave out, so that a release can wait for
//! them.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use shardwright_host::Host;
use tokio::sync::Notify;

/// Why a request must be turned away. The caller should look the shard up again, and retry.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NotServing {
    /// This worker does not hold the shard, or is handing it off.
    #[error("this worker does not hold the shard")]
    NotHeld,
    /// This worker has not reached the controller for a whole lease, so another may hold the shard by now.
    #[error("this worker's lease has lapsed")]
    LeaseLapsed,
}

/// Permission to do one request's work on a shard. A hand-off waits until it is dropped.
///
/// It shows that this worker alone held the shard when the guard was made. A process can be paused for longer than
/// its lease at any point after that, so pass [`Guard::epoch`] to whatever you write to, and have it refuse an
/// epoch lower than the highest that it has seen.
#[must_use]
pub struct Guard {
    gates: Arc<Gates>,
    shard: u32,
    epoch: u64,
}

#[derive(Default)]
struct Gate {
    /// The epoch at which this worker holds the shard. Zero while the gate is closed.
    epoch: AtomicU64,
    guards: AtomicU32,
}

pub(super) struct Gates {
    host: Host,
    gates: Box<[Gate]>,
    /// When the lease runs out, in microseconds of uptime.
    valid_until: AtomicU64,
    drained: Notify,
}

impl Gates {
    pub fn new(host: Host, shards: u32) -> Self {
        let gates = (0..shards).map(|_| Gate::default()).collect();
        Self { host, gates, valid_until: AtomicU64::new(0), drained: Notify::new() }
    }

    pub fn count(&self) -> u32 {
        self.gates.len() as u32
    }

    fn gate(&self, shard: u32) -> Option<&Gate> {
        self.gates.get(shard as usize)
    }

    pub fn set_valid_until(&self, uptime: Duration) {
        self.valid_until.store(uptime.as_micros().try_into().unwrap_or(u64::MAX), SeqCst);
    }

    pub fn time_left(&self) -> Duration {
        Duration::from_micros(self.valid_until.load(SeqCst)).saturating_sub(self.host.uptime())
    }

    pub fn admit(self: &Arc<Self>, shard: u32) -> Result<Guard, NotServing> {
        let gate = self.gate(shard).ok_or(NotServing::NotHeld)?;
        // Count the guard before reading the epoch. Then either a task that closes the gate sees this guard and waits
        // for it, or this call sees the closed gate.
        gate.guards.fetch_add(1, SeqCst);
        let guard = Guard { gates: self.clone(), shard, epoch: gate.epoch.load(SeqCst) };
        let lapsed = self.time_left().is_zero();
        // Read the epoch again. The worker may have lost its lease and attached anew since the first read, and the old
        // epoch must not be admitted under the new lease.
        match gate.epoch.load(SeqCst) {
            epoch if epoch == 0 || epoch != guard.epoch => Err(NotServing::NotHeld),
            _ if lapsed => Err(NotServing::LeaseLapsed),
            _ => Ok(guard),
        }
    }

    /// Opens the shard's gate at `epoch`, or closes it if `epoch` is 0.
    pub fn set(&self, shard: u32, epoch: u64) {
        if let Some(gate) = self.gate(shard) {
            gate.epoch.store(epoch, SeqCst);
        }
    }

    /// Waits until every guard of a closed gate has been dropped.
    pub async fn drain(&self, shard: u32) {
        loop {
            let drained = self.drained.notified();
            if self.gate(shard).is_none_or(|gate| gate.guards.load(SeqCst) == 0) {
                return;
            }
            drained.await;
        }
    }
}

impl Guard {
    /// The shard.
    pub fn shard(&self) -> u32 {
        self.shard
    }

    /// The fencing token. Every later holder of the shard has a higher one.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some(gate) = self.gates.gate(self.shard)
            && gate.guards.fetch_sub(1, SeqCst) == 1
            && gate.epoch.load(SeqCst) == 0
        {
            self.gates.drained.notify_waiters();
        }
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").field("shard", &self.shard).field("epoch", &self.epoch).finish()
    }
}
