//! The cluster's clock: the time that a majority of its nodes agree on.
//!
//! The leader stamps each log entry with this time, and the log's time never goes back. So a single stamp from a wrong
//! clock would expire every key, and then stop time for good. Two rules keep such a stamp out:
//!
//! 1. A node does not believe a step of its own wall clock until the step has lasted a minute. Meanwhile it counts on
//!    from before the step, on its monotonic clock. That is its *steady* clock.
//! 2. Nodes put their steady clocks in their replies. The leader keeps the cluster's clock no later than a majority of
//!    them say, and no earlier than a majority say. So a minority cannot move it, however long they stay wrong.
//!
//! The second rule needs feature level 2. Each clock is kept as its *offset*: what it reads, less this node's uptime.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicI64, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use shardwright_host::{Bug, Host};

use crate::{pb, status::NodeId};

/// A clock that differs from the cluster's by more than this is reported as wrong.
pub const MAX_SKEW_MS: u64 = 2000;
/// A wall clock this close to the cluster's is used as it is.
const CLOSE_MS: u64 = 100;
/// A larger change between two readings is a step.
const STEP_MS: u64 = 1000;
const STEP_PROBATION: Duration = Duration::from_secs(60);
/// A reply that took longer says too little about the clocks in it.
const MAX_ROUND_TRIP: Duration = Duration::from_secs(1);
const READING_LIFE: Duration = Duration::from_secs(10);
const UNKNOWN: i64 = i64::MIN;

pub(crate) struct Clock {
    host: Host,
    me: NodeId,
    /// The offset of the cluster's clock.
    offset: AtomicI64,
    own: Mutex<Steady>,
    others: Mutex<BTreeMap<NodeId, Reading>>,
}

/// The offsets of one node's clocks, and the uptime at which they were read.
#[derive(Clone, Copy)]
struct Reading {
    wall: i64,
    steady: i64,
    at: Duration,
}

struct Steady {
    offset: i64,
    /// The offset that the wall clock has stepped to, and when it did.
    step: Option<(i64, Duration)>,
}

impl Steady {
    /// A step to what the cluster's clock says is believed at once.
    fn follow(&mut self, wall: i64, cluster: i64, now: Duration) {
        let is_near = |offset: i64| wall.abs_diff(offset) <= STEP_MS;
        let step = self.step.filter(|&(offset, _)| is_near(offset)).unwrap_or((wall, now));
        if is_near(self.offset) || is_near(cluster) || now.saturating_sub(step.1) >= STEP_PROBATION {
            *self = Self { offset: wall, step: None };
        } else {
            self.step = Some(step);
        }
    }
}

fn offset_of(unix_millis: u64, uptime: Duration) -> i64 {
    (unix_millis as i64).saturating_sub(uptime.as_millis() as i64)
}

fn time_at(offset: i64, uptime: Duration) -> u64 {
    offset.saturating_add(uptime.as_millis() as i64).max(0) as u64
}

impl Clock {
    pub fn new(host: Host, me: NodeId) -> Self {
        let own = Steady { offset: offset_of(host.unix_millis(), host.uptime()), step: None };
        Self { host, me, offset: UNKNOWN.into(), own: own.into(), others: Mutex::default() }
    }

    /// In Unix milliseconds. Until this node has learnt the cluster's time, it gives its own steady clock's.
    pub fn now(&self) -> u64 {
        let offset = Some(self.offset.load(Relaxed)).filter(|&it| it != UNKNOWN);
        let wall = self.host.unix_millis();
        let agreed = time_at(offset.unwrap_or_else(|| self.own.lock().offset), self.host.uptime());
        if Bug::TrustOwnClock.passes(wall.abs_diff(agreed) <= CLOSE_MS) { wall } else { agreed }
    }

    fn read_own(&self) -> Reading {
        let unix_millis = self.host.unix_millis();
        let at = self.host.uptime();
        let wall = offset_of(unix_millis, at);
        let mut own = self.own.lock();
        own.follow(wall, self.offset.load(Relaxed), at);
        Reading { wall, steady: own.offset, at }
    }

    fn reading(&self, node: NodeId) -> Option<Reading> {
        if node == self.me {
            return Some(self.read_own());
        }
        let reading = self.others.lock().get(&node).copied();
        reading.filter(|reading| self.host.uptime().saturating_sub(reading.at) < READING_LIFE)
    }

    /// This node's clocks, for a reply.
    pub fn report(&self) -> pb::Clocks {
        let Reading { wall, steady, at } = self.read_own();
        pb::Clocks { wall: time_at(wall, at), steady: time_at(steady, at) }
    }

    /// Takes in the clocks in `node`'s reply to a request that was sent at the uptime `asked`.
    pub fn record(&self, node: NodeId, clocks: pb::Clocks, asked: Duration) {
        let at = self.host.uptime();
        if at.saturating_sub(asked) <= MAX_ROUND_TRIP {
            let reading =
                Reading { wall: offset_of(clocks.wall, at), steady: offset_of(clocks.steady, at), at };
            self.others.lock().insert(node, reading);
        }
    }

    /// On a follower: the leader has just said what time it is.
    pub fn follow_leader(&self, unix_millis: u64) {
        self.offset.store(offset_of(unix_millis, self.host.uptime()), Relaxed);
    }

    /// On a leader: brings the cluster's clock within what a majority of `voters` say. If it was not known, it starts
    /// from `log_millis`, the log's time.
    pub fn follow_majority(&self, voters: &[NodeId], log_millis: u64) {
        let mut offsets: Vec<_> = voters.iter().filter_map(|&id| Some(self.reading(id)?.steady)).collect();
        offsets.sort_unstable();
        let majority = voters.len() / 2 + 1;
        let Some(spare) = offsets.len().checked_sub(majority) else { return };
        let known = Some(self.offset.load(Relaxed)).filter(|&it| it != UNKNOWN);
        let before = known.unwrap_or_else(|| offset_of(log_millis, self.host.uptime()));
        self.offset.store(before.clamp(offsets[spare], offsets[majority - 1]), Relaxed);
    }

    /// How far `node`'s wall clock is ahead of the cluster's, in milliseconds. Only a leader knows that of other nodes.
    pub fn skew_of(&self, node: NodeId) -> Option<i64> {
        let wall = self.reading(node)?.wall;
        Some(wall.saturating_sub(offset_of(self.now(), self.host.uptime())))
    }
}
