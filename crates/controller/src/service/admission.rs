//! Admits requests by their cost, so that what one map's users do cannot hold up another's.
//!
//! Requests wait here, where waiting takes no processor time, and not in the runtime's queue, where a renewal would wait
//! behind them. Each map has its own queues. Large requests then pass through one more that all maps share, which keeps
//! them from taking every core. Renewals and long polls wait in none.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    thread::available_parallelism,
    time::Duration,
};

use parking_lot::Mutex;
use shardwright_host::blocking;
use shardwright_proto::{Code, Error};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use crate::state::Map;

/// A request's or reply's bytes count against no budget up to this size.
pub(crate) const FREE_BYTES: usize = 16 << 10;
/// The memory that all replies share until their clients have read them.
const REPLY_BUDGET_BYTES: usize = 256 << 20;
/// Work is measured in shards visited. A request that does up to this much is small.
const SMALL_WORK: usize = 2048;
/// The work that may run at once for every two cores. A running request takes one of the few slots that renewals need
/// too, so long ones must not be able to take them all.
const WORK_PER_TWO_CORES: usize = 1 << 18;
const SHARDS_PER_GROUP: usize = 64;
const BYTES_PER_SHARD: usize = 16;
const SMALL_REQUESTS_PER_MAP: usize = 512;
const MAX_WAIT: Duration = Duration::from_secs(30);

/// What a request's work grows with, beside its own size.
#[derive(Clone, Copy)]
pub(crate) enum Cost {
    /// It must not wait, or it mostly waits for something else.
    Exempt,
    Constant,
    WholeMap,
    Shards(u32),
}

/// One `T` for each map, which lives for as long as somebody holds it.
pub(super) struct PerMap<T>(Mutex<BTreeMap<u64, Weak<T>>>);

impl<T> Default for PerMap<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> PerMap<T> {
    /// `map_number` is any number that no other map has.
    pub fn get_or(&self, map_number: u64, new: impl FnOnce() -> T) -> Arc<T> {
        let mut all = self.0.lock();
        all.get(&map_number).and_then(Weak::upgrade).unwrap_or_else(|| {
            if all.len().is_power_of_two() {
                all.retain(|_, held| held.strong_count() > 0);
            }
            let made = Arc::new(new());
            all.insert(map_number, Arc::downgrade(&made));
            made
        })
    }
}

struct Queues {
    small: Arc<Semaphore>,
    large: Arc<Semaphore>,
}

pub(crate) struct Admission {
    capacity: usize,
    queues: PerMap<Queues>,
    large: Arc<Semaphore>,
    replies: Arc<Semaphore>,
}

/// Lets a request run until this is dropped.
#[derive(Default)]
pub(crate) struct Pass {
    _own_map: Option<(Arc<Queues>, OwnedSemaphorePermit)>,
    all_maps: Option<OwnedSemaphorePermit>,
}

pub(crate) fn overloaded(what: &str) -> Error {
    Error::new(Code::Overloaded, format!("this node has too many {what}; nothing was changed"))
        .with_help("try again")
}

impl Default for Admission {
    fn default() -> Self {
        let capacity =
            available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)) * WORK_PER_TWO_CORES;
        Self {
            capacity,
            queues: PerMap::default(),
            large: Arc::new(Semaphore::new(capacity)),
            replies: Arc::new(Semaphore::new(REPLY_BUDGET_BYTES)),
        }
    }
}

impl Admission {
    /// Waits until a request is admitted. The requests that are about no map, or about a missing one, share their queues.
    pub fn admit(
        &self,
        map: Option<&Map>,
        cost: Cost,
        bytes: usize,
    ) -> impl Future<Output = Result<Pass, Error>> + use<'_> {
        let whole = |map: &Map| {
            map.config.shard_count() as usize * (map.info.standbys as usize + 1)
                + map.config.group_count() * SHARDS_PER_GROUP
        };
        let shards = match cost {
            Cost::Exempt => None,
            Cost::Constant => Some(0),
            Cost::WholeMap => Some(map.map_or(0, whole)),
            Cost::Shards(shards) => Some(shards as usize),
        };
        let map_number = map.map_or(0, |map| map.number);
        self.admit_work(map_number, shards.map(|shards| shards + bytes / BYTES_PER_SHARD))
    }

    /// `work` is in shards. With `None` there is no wait.
    pub async fn admit_work(&self, map_number: u64, work: Option<usize>) -> Result<Pass, Error> {
        let Some(work) = work else { return Ok(Pass::default()) };
        timeout(MAX_WAIT, self.wait(map_number, work)).await.map_err(|_| overloaded("requests waiting"))
    }

    async fn wait(&self, map_number: u64, work: usize) -> Pass {
        let queues = self.queues.get_or(map_number, || Queues {
            small: Arc::new(Semaphore::new(SMALL_REQUESTS_PER_MAP)),
            large: Arc::new(Semaphore::new(self.capacity)),
        });
        let take = async |queue: &Arc<Semaphore>, work: usize| {
            queue
                .clone()
                .acquire_many_owned(work.min(WORK_PER_TWO_CORES) as u32)
                .await
                .expect("it is never closed")
        };
        let is_small = work <= SMALL_WORK;
        let own = if is_small { take(&queues.small, 1).await } else { take(&queues.large, work).await };
        let mut pass = Pass { _own_map: Some((queues, own)), all_maps: None };
        if !is_small {
            pass.all_maps = Some(take(&self.large, work).await);
        }
        pass
    }

    /// Counts a reply's bytes against the budget, until the permit is dropped.
    pub fn reserve_reply(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Error> {
        let reserved = self.replies.clone().try_acquire_many_owned(bytes.min(REPLY_BUDGET_BYTES) as u32);
        reserved.map_err(|_| overloaded("replies that have not been read"))
    }
}

impl Pass {
    /// Runs part of the request's work. If that is large, it does not delay the other tasks of this thread.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        if self.all_maps.is_some() { blocking(work) } else { work() }
    }
}
