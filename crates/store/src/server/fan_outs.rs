//! Keeps FLUSHALL, KEYS and SCAN from silently missing a shard that moves.
//!
//! A cluster client *fans out* such a command: it sends it to one primary after another. A shard escapes if it leaves a
//! group before that group's turn. The group that it leaves is the one that can tell, so that group refuses:
//!
//! - while it is handing shards off, because the client may not know all the primaries that they go to;
//! - once after a shard has left, if other groups took more such calls just before than it did, because a fan-out was
//!   then under way;
//! - a SCAN cursor from before a shard left.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures::future::join_all;
use parking_lot::Mutex;
use shardwright_redis::data::{Result, refuse};
use shardwright_replica::Level;
use tokio::time::{Instant, sleep_until};
use xxhash_rust::xxh3::xxh3_64;

pub(super) use crate::pb::fan_out_query::Kind;
use crate::{
    machine::State,
    node::StoreNode,
    pb::{FanOutQuery, peer_reply::Answer, peer_request::Call},
    peers::call_peer,
    published::Tenure,
};

/// A call counts as part of a fan-out that may still be going on for this long after its last reply.
const PATIENCE: Duration = Duration::from_secs(300);
/// Longer than the pause between two hand-offs of one rebalance.
const QUIET: Duration = Duration::from_millis(200);
const CALL_TIMEOUT: Duration = Duration::from_secs(1);
const REMEMBERED_CALLS: usize = 1024;
/// The low bits of a cursor, which stand for the shards that had left the group when it was given.
pub(super) const STAMP_BITS: u32 = 18;

const MOVING: &str = "ERR shards are moving between groups, so this command could miss some, and did nothing. Send it \
                      to every primary again once `shardwright status --wait` returns";
const MOVED: &str = "ERR a shard has moved since this command was sent to another primary, so it could miss that shard, \
                     and did nothing. Send it to every primary again";
const OLD_CURSOR: &str = "ERR a shard has moved since this scan began, so it could miss keys. Scan every primary again, from cursor 0";

pub(crate) struct FanOuts {
    node: Arc<StoreNode>,
    /// By kind.
    histories: Mutex<[History; 3]>,
}

#[derive(Default)]
struct History {
    /// When each call began and was last answered, oldest first.
    calls: VecDeque<[Instant; 2]>,
    /// The last departure that the other groups have been asked about.
    checked: Option<Instant>,
}

impl FanOuts {
    pub(super) fn new(node: Arc<StoreNode>) -> Self {
        Self { node, histories: Mutex::default() }
    }

    /// Lets a call begin on the leader, or gives its error.
    pub(super) async fn admit(&self, kind: Kind) -> std::result::Result<(), &'static str> {
        let tenure = || *self.node.published.tenure.lock();
        let Tenure { since, last_departure } = tenure();
        if let Some(departure) = last_departure.filter(|at| at.elapsed() < QUIET && !self.is_handing_off()) {
            sleep_until(departure + QUIET).await;
        }
        if self.is_handing_off() || tenure().last_departure != last_departure {
            return Err(MOVING);
        }
        let is_unchecked = |at: &Instant| self.histories.lock()[kind as usize].checked != Some(*at);
        let Some((since, departure)) = since.zip(last_departure.filter(is_unchecked)) else { return Ok(()) };
        let [from_ms_ago, to_ms_ago] = [since, departure].map(|at| at.elapsed().as_millis() as u64);
        let query = FanOutQuery { kind: kind.into(), from_ms_ago, to_ms_ago };
        let is_behind = self.count(query) < self.most_elsewhere(query).await;
        self.histories.lock()[kind as usize].checked = Some(departure);
        if is_behind { Err(MOVED) } else { Ok(()) }
    }

    /// A copy that is left over from a hand-off which was called off does not count. It is about to be deleted.
    fn is_handing_off(&self) -> bool {
        let snapshot = self.node.published.latest();
        let state = &snapshot.state;
        let leftovers = state.superseded().filter(|(_, shard)| shard.is_between_groups()).count();
        state.shards.iter().filter(|shard| shard.is_between_groups()).count() > leftovers
            || self.node.published.outbox.is_sending(&snapshot)
    }

    async fn most_elsewhere(&self, query: FanOutQuery) -> u64 {
        let node = &self.node;
        let topology = node.published.latest().state.topology.clone();
        let others = (topology.groups.iter().chain(&topology.others))
            .filter(|it| it.store_group != *node.settings.group && node.replica.level() >= Level::THREE);
        let asking = others.filter_map(|group| {
            let leader = &group.node(group.leader)?.address;
            Some(call_peer(node, &group.store_group, leader, Call::FanOuts(query), CALL_TIMEOUT))
        });
        let answers = join_all(asking).await.into_iter();
        answers
            .map(|answer| if let Ok(Ok(Answer::Count(count))) = answer { count } else { 0 })
            .max()
            .unwrap_or(0)
    }

    /// Records a call that began at `began` or, with `None`, another page of the last scan.
    pub(super) fn note(&self, kind: Kind, began: Option<Instant>) {
        let calls = &mut self.histories.lock()[kind as usize].calls;
        calls.extend(began.map(|began| [began; 2]));
        calls.drain(..calls.len().saturating_sub(REMEMBERED_CALLS));
        calls.back_mut().into_iter().for_each(|[_, answered]| *answered = Instant::now());
    }

    pub fn count(&self, query: FanOutQuery) -> u64 {
        let ages = query.to_ms_ago.into()..=query.from_ms_ago.into();
        let calls = &self.histories.lock()[query.kind() as usize].calls;
        let counts = |[began, answered]: &&[Instant; 2]| {
            ages.contains(&began.elapsed().as_millis()) && answered.elapsed() < PATIENCE
        };
        calls.iter().filter(counts).count() as u64
    }
}

fn stamp(state: &State) -> u64 {
    // By slots, so that a growth does not change it.
    let weighted = |(number, shard): (_, &crate::pb::Shard)| {
        shard.released.wrapping_mul(state.slots_of(number).len() as u64)
    };
    let releases = (0..).zip(state.shards.iter()).map(weighted).fold(0, u64::wrapping_add);
    xxh3_64(&releases.to_be_bytes()) >> (64 - STAMP_BITS) | 1
}

/// The cursor for a scan that goes on at `position`.
pub(super) fn cursor(state: &State, position: u64) -> u64 {
    position >> STAMP_BITS << STAMP_BITS | stamp(state)
}

/// The position that a scan goes on at.
pub(super) fn position(state: &State, given: u64) -> Result<u64> {
    if given == 0 || given == cursor(state, given) {
        Ok(given >> STAMP_BITS << STAMP_BITS)
    } else {
        refuse(OLD_CURSOR)
    }
}
