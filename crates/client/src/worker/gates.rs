//! Decides whether a request may be served, with a few atomic operations, one clock reading and no lock.
//!
//! Each shard has a gate, which is open while this worker holds the shard. A request is admitted only if the gate is
//! open and the lease has not run out. The gate counts the [`Guard`]s that it gave out, so that a release can wait for
//! them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use shardwright_host::Host;
use shardwright_placement::{Growth, Name, keys::shard_of_key, limits::MAX_SHARDS};
use shardwright_proto::model::Order;
use tokio::{sync::Notify, time::timeout};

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
    incarnation: u64,
}

#[derive(Default)]
struct Gate {
    /// The epoch at which this worker holds the shard. Zero while the gate is closed.
    epoch: AtomicU64,
    /// In the low half, how many guards exist. In the high half, how many were ever asked for, which wraps around.
    guards: AtomicU64,
}

const ONE_ASKED_FOR: u64 = 1 << 32;
const PAGE_GATES: usize = 1024;

pub(super) struct Gates {
    host: Host,
    /// A page is made when one of its gates first opens.
    pages: Box<[OnceLock<Box<[Gate]>>]>,
    /// How many shards the gates go by. Zero in a named map.
    shards: AtomicU32,
    /// In a named map, the shards that this worker has acquired and not released.
    numbers: RwLock<BTreeMap<Name, u32>>,
    /// When the lease runs out, in microseconds of uptime.
    valid_until: AtomicU64,
    drained: Notify,
    /// Counts this worker's attachments. A guard is no good under a later one's lease.
    incarnation: AtomicU64,
    /// The acquire order of each open gate.
    pub open: Mutex<BTreeMap<u32, Order>>,
    /// The shards that have been prepared or are being acquired, and whose gates have not opened yet.
    arriving: Mutex<BTreeSet<Id>>,
    arrived: Notify,
}

/// What a request knows a shard by.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Id {
    Number(u32),
    Name(Vec<u8>),
}

impl From<&Order> for Id {
    fn from(order: &Order) -> Self {
        order.name.as_ref().map_or(Self::Number(order.shard), |name| Self::Name(name.as_bytes().to_vec()))
    }
}

impl Gates {
    pub fn new(host: Host, shards: Option<u32>) -> Self {
        let pages = (0..(MAX_SHARDS as usize).div_ceil(PAGE_GATES)).map(|_| OnceLock::new()).collect();
        Self {
            host,
            pages,
            shards: shards.unwrap_or(0).into(),
            numbers: RwLock::default(),
            valid_until: AtomicU64::new(0),
            drained: Notify::new(),
            incarnation: AtomicU64::new(0),
            open: Mutex::default(),
            arriving: Mutex::default(),
            arrived: Notify::new(),
        }
    }

    /// `None` in a named map.
    pub fn shards(&self) -> Option<u32> {
        Some(self.shards.load(SeqCst)).filter(|&shards| shards > 0)
    }

    /// Call it while every gate is closed. A request that waits for a parent goes on waiting for its child.
    pub fn resize(&self, shards: u32) {
        let mut arriving = self.arriving.lock();
        let growth = Growth { from: self.shards.swap(shards, SeqCst), to: shards };
        let parents =
            arriving.iter().filter_map(|id| if let Id::Number(shard) = id { Some(*shard) } else { None });
        *arriving = parents.flat_map(|parent| growth.children(parent)).map(Id::Number).collect();
    }

    fn gate(&self, shard: u32) -> Option<&Gate> {
        self.pages.get(shard as usize / PAGE_GATES)?.get()?.get(shard as usize % PAGE_GATES)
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
        gate.guards.fetch_add(ONE_ASKED_FOR + 1, SeqCst);
        let guard = Guard {
            gates: self.clone(),
            shard,
            incarnation: self.incarnation.load(SeqCst),
            epoch: gate.epoch.load(SeqCst),
        };
        let lapsed = self.time_left().is_zero();
        // Read the epoch again. The worker may have lost its lease and attached anew since the first read, and the old
        // epoch must not be admitted under the new lease.
        match gate.epoch.load(SeqCst) {
            epoch if epoch == 0 || epoch != guard.epoch => Err(NotServing::NotHeld),
            _ if lapsed => Err(NotServing::LeaseLapsed),
            _ => Ok(guard),
        }
    }

    pub fn admit_key(self: &Arc<Self>, key: &[u8]) -> Result<Guard, NotServing> {
        if let Some(shards) = self.shards() {
            // If the map has grown meanwhile, that gate is another shard's.
            let guard = self.admit(shard_of_key(key, shards))?;
            return if self.shards() == Some(shards) { Ok(guard) } else { Err(NotServing::NotHeld) };
        }
        // The lock is held throughout, so that the number cannot pass to another name meanwhile.
        let numbers = self.numbers.read();
        self.admit(*str::from_utf8(key).ok().and_then(|name| numbers.get(name)).ok_or(NotServing::NotHeld)?)
    }

    pub async fn admit_on_arrival(
        self: &Arc<Self>,
        key: &[u8],
        limit: Duration,
    ) -> Result<Guard, NotServing> {
        let id =
            || self.shards().map_or_else(|| Id::Name(key.to_vec()), |it| Id::Number(shard_of_key(key, it)));
        let arrival = async {
            while let arrived = self.arrived.notified()
                && self.arriving.lock().contains(&id())
            {
                arrived.await;
            }
        };
        if let Ok(guard) = self.admit_key(key) {
            return Ok(guard);
        }
        timeout(limit, arrival).await.ok();
        self.admit_key(key)
    }

    pub fn set_arriving(&self, order: &Order, is_arriving: bool) {
        if is_arriving {
            self.arriving.lock().insert(order.into());
        } else if self.arriving.lock().remove(&order.into()) {
            self.arrived.notify_waiters();
        }
    }

    /// Call it between two incarnations, while every gate is closed.
    pub fn end_incarnation(&self) {
        self.set_valid_until(Duration::ZERO);
        self.incarnation.fetch_add(1, SeqCst);
        self.arriving.lock().clear();
        self.arrived.notify_waiters();
    }

    pub fn open(&self, order: &Order) {
        self.open.lock().insert(order.shard, order.clone());
        self.numbers.write().extend(order.name.clone().map(|name| (name, order.shard)));
        if let Some(page) = self.pages.get(order.shard as usize / PAGE_GATES) {
            let page = page.get_or_init(|| (0..PAGE_GATES).map(|_| Gate::default()).collect());
            page[order.shard as usize % PAGE_GATES].epoch.store(order.epoch, SeqCst);
        }
        self.set_arriving(order, false);
    }

    pub fn close(&self, order: &Order) {
        self.gate(order.shard).inspect(|gate| gate.epoch.store(0, SeqCst));
        self.open.lock().remove(&order.shard);
        let mut numbers = self.numbers.write();
        // A name that was removed and added again may already be open under another number.
        if let Some(name) = order.name.as_ref().filter(|&name| numbers.get(name) == Some(&order.shard)) {
            numbers.remove(name);
        }
    }

    /// How many guards were ever asked for, if the gate is open.
    pub fn requests(&self, shard: u32) -> Option<u64> {
        self.gate(shard)
            .filter(|gate| gate.epoch.load(SeqCst) != 0)
            .map(|gate| gate.guards.load(SeqCst) / ONE_ASKED_FOR)
    }

    /// Waits until every guard of a closed gate has been dropped.
    pub async fn drain(&self, shard: u32) {
        loop {
            let drained = self.drained.notified();
            if self.gate(shard).is_none_or(|gate| gate.guards.load(SeqCst).is_multiple_of(ONE_ASKED_FOR)) {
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

    /// Whether the lease that it was given under still runs. Check it before you answer after slow work.
    pub fn is_valid(&self) -> bool {
        !self.gates.time_left().is_zero() && self.gates.incarnation.load(SeqCst) == self.incarnation
    }

    /// Whether the worker is waiting for this guard, to give the shard up. A long stream should end then.
    pub fn is_recalled(&self) -> bool {
        self.gates.gate(self.shard).is_none_or(|gate| gate.epoch.load(SeqCst) != self.epoch)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some(gate) = self.gates.gate(self.shard)
            && gate.guards.fetch_sub(1, SeqCst) % ONE_ASKED_FOR == 1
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
