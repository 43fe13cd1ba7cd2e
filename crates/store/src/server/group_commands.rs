//! DBSIZE, KEYS, SCAN, RANDOMKEY and FLUSHALL in a cluster, where they are about all the shards that this group serves.
//! Also the totals that INFO shows.
//!
//! On the leader they are linearizable. A follower answers the reads from its own copy, as a Redis replica
//! does, because there is no slot to redirect by.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use shardwright_host::blocking;
use shardwright_placement::keys::{SLOTS, slots_of_shard};
use shardwright_replica::{Txn, View, WriteError};
use tokio::{sync::Semaphore, time::Instant};

use super::routing::{NO_LEADER, ROLLED_BACK, RouteWait};
use crate::{
    commands::{args::NOT_AN_INTEGER, keyspace, table::GroupCommand},
    data::{
        DATABASES, Expiring, Failure, Keyspace, Result, count_expiring, layout::HASH_BITS, read_stats, refuse,
    },
    machine::{self, Answer, Moment, Snapshot},
    node::{Standing, StoreNode},
    pb::{Flush, command::Kind},
    resp::{self, Reply},
};

/// Counting deadlines reads them all, so a count is shown for this many times as long as it took.
const COUNT_LIFETIME: u32 = 50;
/// A count that took less is always made anew.
const QUICK_COUNT: Duration = Duration::from_millis(2);

type Deadlines = [Expiring; DATABASES as usize];

pub(super) struct GroupCommands {
    node: Arc<StoreNode>,
    /// KEYS reads all of a group's keys, so only one runs at a time.
    keys_turn: Semaphore,
    /// The last count, and when the next may be made.
    deadlines: Mutex<(Deadlines, Instant)>,
}

impl GroupCommands {
    pub fn new(node: Arc<StoreNode>) -> Self {
        Self {
            node,
            keys_turn: Semaphore::new(1),
            deadlines: Mutex::new((Deadlines::default(), Instant::now())),
        }
    }

    /// The keys that have a deadline, in each database of this node's copy.
    pub fn deadlines(&self) -> Deadlines {
        let started = Instant::now();
        match &mut *self.deadlines.lock() {
            (last, next) if started < *next => return *last,
            // Meanwhile, others get the last count.
            (_, next) => *next = started + Duration::from_secs(3600),
        }
        let (snapshot, mut totals) = (self.node.published.latest(), Deadlines::default());
        let count = |(_, areas): (_, crate::pb::Areas)| {
            count_expiring(&*snapshot.rows, areas.keys, snapshot.state.is_standalone(), &mut totals)
        };
        self.node.or_fail(blocking(|| snapshot.state.served().try_for_each(count)));
        *self.deadlines.lock() =
            (totals, started + started.elapsed().saturating_sub(QUICK_COUNT) * COUNT_LIFETIME);
        totals
    }

    /// CLUSTER COUNTKEYSINSLOT, or with `most` GETKEYSINSLOT, from this node's copy.
    pub fn keys_in_slot(&self, slot: &[u8], most: Option<&Bytes>) -> Reply {
        let snapshot = self.node.published.latest();
        let look = || {
            let (slot, limit) =
                match (resp::integer(slot), most.map_or(Some(i64::MAX), |most| resp::integer(most))) {
                    (Some(slot), Some(limit @ 0..)) if (0..SLOTS.into()).contains(&slot) => {
                        (slot as u16, limit as usize)
                    }
                    (Some(_), Some(_)) => {
                        return refuse(if most.is_some() {
                            "ERR Invalid slot or number of keys"
                        } else {
                            "ERR Invalid slot"
                        });
                    }
                    _ => return refuse(NOT_AN_INTEGER),
                };
            let (mut count, mut keys, mut txn) = (0u64, Vec::new(), Txn::new(snapshot.rows.clone()));
            if let Some((areas, _)) = snapshot.state.served_copy(slot.into()) {
                let moment =
                    Moment { now: snapshot.unix_millis, local_now: self.node.replica.now(), seed: 0 };
                snapshot.state.keyspace(&mut txn, areas, 0, moment).visit_slot(slot, limit, |key| {
                    count += 1;
                    keys.extend(most.map(|_| key));
                })?;
            }
            Ok(if most.is_some() { Reply::array(keys) } else { count.into() })
        };
        self.node.or_fail(machine::answer(blocking(look))).unwrap_or(Reply::error(NO_LEADER))
    }

    pub async fn run(&self, command: GroupCommand, args: Vec<Bytes>) -> Reply {
        let look = |snapshot: Arc<Snapshot>, local_now| {
            let moment = Moment { now: snapshot.unix_millis, local_now, seed: self.node.seed() };
            self.node.replica.read(snapshot.rows.clone(), &args, move |rows, args| {
                match read(&snapshot, rows, moment, command, args) {
                    Ok(reply) => Ok(reply),
                    Err(Failure::Refused(error)) => Ok(Some(Reply::Error(error))),
                    Err(Failure::Fault(error)) => Err(error),
                }
            })
        };
        let _turn = if command == GroupCommand::Keys { self.keys_turn.acquire().await.ok() } else { None };
        let mut wait = RouteWait::new(&self.node);
        loop {
            let leads =
                Some(self.node.replica.status()).and_then(|status| status.leader.map(|_| status.is_leader()));
            let standing = self.node.standing.read().clone();
            let reply = match (command, leads) {
                _ if standing.evidence().is_some() => Some(Reply::error(ROLLED_BACK)),
                _ if standing == Standing::Unchecked => None,
                (_, None) => None,
                (GroupCommand::Flush, Some(true)) => self.flush(&args).await,
                (GroupCommand::Flush, Some(false)) => {
                    Some(Reply::error("READONLY You can't write against a read only replica."))
                }
                (_, Some(true)) => self.node.read(look).await,
                (_, Some(false)) => self.node.or_fail(look(self.node.published.latest(), 0).await).flatten(),
            };
            match reply {
                Some(reply) => return reply,
                None if wait.until_change(&self.node).await => {}
                None => return Reply::error(NO_LEADER),
            }
        }
    }

    async fn flush(&self, args: &[Bytes]) -> Option<Reply> {
        if let Err(Failure::Refused(error)) = keyspace::check_flush(args) {
            return Some(Reply::Error(error));
        }
        match self.node.write(Kind::Flush(Flush {})).await {
            Ok(Answer::Done) => Some(Reply::OK),
            Err(WriteError::Unknown) => {
                Some(Reply::error("UNKNOWN the flush may or may not have taken effect"))
            }
            _ => None,
        }
    }
}

/// Gives `None` if the time must be committed first.
fn read(
    snapshot: &Snapshot,
    rows: View,
    moment: Moment,
    command: GroupCommand,
    args: &[Bytes],
) -> Result<Option<Reply>> {
    let state = &snapshot.state;
    let (from, options) = match command {
        GroupCommand::Scan | GroupCommand::Keys => keyspace::scan_arguments(args)?,
        GroupCommand::RandomKey => return random_key(snapshot, rows, moment),
        _ => return Ok(Some(state.totals(&*rows)?.0.into())),
    };
    let mut txn = Txn::new(rows);
    let (mut budget, mut keys, mut bytes, mut next) = (options.count, Vec::new(), 0, None);
    let first_slot = (from >> HASH_BITS).min(SLOTS.into()) as u16;
    for (_, areas) in
        state.served().filter(|&(shard, _)| slots_of_shard(shard, state.shards.len() as u32).end > first_slot)
    {
        let mut space = state.keyspace(&mut txn, areas, 0, moment);
        space.reply_bytes = bytes;
        next = keyspace::collect(&mut space, from, &options, &mut budget, &mut keys)?;
        bytes = space.reply_bytes;
        if space.needs_later_time {
            return Ok(None);
        }
        if next.is_some() {
            break;
        }
    }
    Ok(Some(keyspace::scan_reply(args, next, keys)))
}

/// Picks a shard by how many keys it has, and goes on to the next if they have all expired.
fn random_key(snapshot: &Snapshot, rows: View, moment: Moment) -> Result<Option<Reply>> {
    let state = &snapshot.state;
    let mut txn = Txn::new(rows.clone());
    let mut picker = Keyspace::new(&mut txn, 0, 0);
    picker.seed = moment.seed;
    let mut skipped = picker.random(state.totals(&*rows)?.0.max(1));
    let mut shards: Vec<_> = state.served().collect();
    for (place, (_, areas)) in shards.clone().into_iter().enumerate() {
        let Some(rest) = skipped.checked_sub(read_stats(&*rows, areas.keys)?.keys) else {
            shards.rotate_left(place);
            break;
        };
        skipped = rest;
    }
    for (shard, areas) in shards {
        let mut space = state.keyspace(&mut txn, areas, 0, Moment { seed: !moment.seed, ..moment });
        let key = space.random_key(slots_of_shard(shard, state.shards.len() as u32))?;
        if key.is_some() || space.needs_later_time {
            return Ok((!space.needs_later_time).then(|| key.into()));
        }
    }
    Ok(Some(Reply::Null))
}
