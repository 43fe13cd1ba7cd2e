//! What a service implements.

use std::collections::BTreeMap;

use shardwright_placement::{Growth, Name};
use shardwright_proto::model::Order;

/// Any error. Its text is shown in the map's status.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// An order to keep a warm copy of a shard.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Follow {
    /// The shard.
    pub shard: u32,
    /// Its name, in a named map.
    pub name: Option<Name>,
    /// Tells this order from others. It is not a fencing token, because a standby must not write.
    pub epoch: u64,
    /// The group that serves the shard.
    pub primary: Name,
    /// That group's addresses.
    pub servers: Vec<String>,
    /// How many shards the map has, unless it is named.
    pub shards: Option<u32>,
    /// The shard that this one was part of, in the first order for it after the map has grown.
    pub parent: Option<u32>,
}

/// What your service does when a shard comes or goes.
///
/// Calls for one shard never overlap; calls for different shards do. Any call may be repeated, so each must be safe
/// to run again. A call that fails, panics or outlasts its timeout is reported in the map's status and tried again.
pub trait Shards: Send + Sync + 'static {
    /// Get ready to serve `order.shard`. Guards are given out once this succeeds.
    ///
    /// If `prepare` ran for this epoch, serve what it staged. Otherwise serve what you already have, which for a standby
    /// is the copy that `follow` kept.
    fn acquire(&self, order: &Order) -> impl Future<Output = Result<(), BoxError>> + Send;

    /// Stop all work on `order.shard`. No guard for it exists any more. Fence your last writes with
    /// `order.held_epoch`, because `order.epoch` is the next holder's.
    ///
    /// In a hand-off, `order.peer` acquires it once this succeeds, so pass on your last changes first. With no
    /// peer the worker is stopping or has lost its lease, and another may already be serving. In a durable map the
    /// group is then still the holder, so keep the data.
    fn release(&self, order: &Order) -> impl Future<Output = Result<(), BoxError>> + Send;

    /// Warm up, or copy from `order.peer`, which still serves the shard. The future is dropped if the hand-off is
    /// cancelled.
    fn prepare(&self, _order: &Order) -> impl Future<Output = Result<(), BoxError>> + Send {
        async { Ok(()) }
    }

    /// Whether the service implements `follow`. If not, its standbys are cold, and a failover to one starts with `prepare`.
    fn follows(&self) -> bool {
        false
    }

    /// In a map with standbys: start keeping a copy in sync with `order.primary`, and return once it has caught up. The
    /// copy is then *ready*, and may be acquired with no `prepare`. The future is dropped if the order is withdrawn.
    ///
    /// It is called again when the primary changes. If the copy falls out of sync later, call
    /// [`Worker::report_failure`](crate::Worker::report_failure).
    fn follow(&self, _order: &Follow) -> impl Future<Output = Result<(), BoxError>> + Send {
        async { Ok(()) }
    }

    /// Stop what `follow` started, and keep the copy. It is called before any other call for the shard, and when the worker
    /// stops or loses its lease.
    fn unfollow(&self, _order: &Follow) -> impl Future<Output = Result<(), BoxError>> + Send {
        async { Ok(()) }
    }

    /// Whether the service implements `grow`. If not, its map cannot grow.
    fn grows(&self) -> bool {
        false
    }

    /// The map has grown. Stop all work on every shard, as `release` would, and divide each copy that you have among
    /// [`Growth::children`]: those that you served, staged, released or followed. No guard exists, and no other call
    /// runs meanwhile. `acquire` is then called for each child that you are to serve, with `order.parent` set.
    ///
    /// Shard 1 of the new count is not shard 1 of the old, so build the new state beside the old.
    fn grow(&self, _growth: Growth) -> impl Future<Output = Result<(), BoxError>> + Send {
        async { Ok(()) }
    }

    /// Your own measure of each shard's load: a running total of the work done for it, such as bytes or milliseconds of
    /// CPU. The worker reports how fast that rises, for each second. With `None`, the default, it counts guards.
    fn work_done(&self) -> Option<BTreeMap<u32, u64>> {
        None
    }

    /// Delete what `prepare` staged at this epoch, the copy that was released at this epoch, or the one that `follow` kept.
    fn drop_shard(&self, _order: &Order) -> impl Future<Output = Result<(), BoxError>> + Send {
        async { Ok(()) }
    }

    /// In a durable map: the epoch of each shard that your data says you serve. It is asked before each attach, and an
    /// error puts the attach off. A controller that was restored from a backup learns from it where the data is.
    ///
    /// With `Some`, each of those shards whose epoch the controller confirms is served again after an attach, with no
    /// call to `acquire`. With `None`, the default, `acquire` is called for each shard that the controller has on record
    /// for the group.
    fn holdings(&self) -> impl Future<Output = Result<Option<BTreeMap<u32, u64>>, BoxError>> + Send {
        async { Ok(None) }
    }

    /// Up to 4 KiB of JSON to publish with each renewal. It shows in the map's status and in
    /// [`Map::reports`](crate::Map::reports). An empty string keeps the last report.
    fn report(&self) -> String {
        String::new()
    }

    /// Called after each attach, before any order.
    #[doc(hidden)]
    fn attached(&self, _incarnation: u64) {}

    /// Called after each renewal with the time at which the lease ends, on the uptime clock, which counts suspend.
    #[doc(hidden)]
    fn leased_until(&self, _uptime: std::time::Duration) {}
}
