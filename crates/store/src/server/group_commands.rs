//! DBSIZE, KEYS, SCAN, RANDOMKEY and FLUSHALL in a cluster, where they are about all the shards that this group serves.
//! Also the totals that INFO shows.
//!
//! They are linearizable. There is no slot to redirect by, so a follower passes the reads on to its leader.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use shardwright_host::blocking;
use shardwright_placement::keys::SLOTS;
use shardwright_redis::{
    commands::{
        args::{NOT_AN_INTEGER, word},
        keyspace,
        table::{self, Action, GroupCommand},
    },
    data::{DATABASES, Expiring, Failure, Keyspace, Result, count_expiring, layout::HASH_BITS, refuse},
    resp::{self, Reply},
};
use shardwright_replica::{Level, LevelTooLow, Txn, View, WriteError};
use tokio::{sync::Semaphore, time::Instant};

use super::{
    fan_outs::{self, FanOuts},
    routing::{LONG_WAIT, NO_LEADER, ROLLED_BACK, RouteWait},
};
use crate::{
    machine::{Answer, Moment, Snapshot},
    node::{Standing, StoreNode},
    pb::{self, Flush, command::Kind, peer_reply, peer_request::Call},
    peers::call_peer,
};

/// Counting deadlines reads them all, so a count is shown for this many times as long as it took.
const COUNT_LIFETIME: u32 = 50;
/// A count that took less is always made anew.
const QUICK_COUNT: Duration = Duration::from_millis(2);

type Deadlines = [Expiring; DATABASES as usize];

/// Whether `args` are CLUSTER COUNTKEYSINSLOT or GETKEYSINSLOT, which are run here too.
pub(super) fn is_about_slot(args: &[Bytes]) -> bool {
    matches!(args, [name, subcommand, rest @ ..] if name.eq_ignore_ascii_case(b"cluster")
        && matches!((&*word(subcommand), rest.len()), ("countkeysinslot", 1) | ("getkeysinslot", 2)))
}

/// Gives `None` for a command about a slot.
fn command_of(args: &[Bytes]) -> Option<GroupCommand> {
    if let Action::Group(command) = table::resolve(args).ok()?.action { Some(command) } else { None }
}

pub(crate) struct GroupCommands {
    node: Arc<StoreNode>,
    pub fan_outs: FanOuts,
    /// KEYS reads all of a group's keys, so only one runs at a time.
    keys_turn: Semaphore,
    /// The last count, and when the next may be made.
    deadlines: Mutex<(Deadlines, Instant)>,
}

impl GroupCommands {
    pub fn new(node: Arc<StoreNode>) -> Self {
        Self {
            fan_outs: FanOuts::new(node.clone()),
            node,
            keys_turn: Semaphore::new(1),
            deadlines: Mutex::new((Deadlines::default(), Instant::now())),
        }
    }

    /// The keys that have a deadline, in each database of this node's copy.
    pub(super) fn deadlines(&self) -> Deadlines {
        let started = Instant::now();
        match &mut *self.deadlines.lock() {
            (last, next) if started < *next => return *last,
            // Meanwhile, others get the last count.
            (_, next) => *next = started + Duration::from_secs(3600),
        }
        let (snapshot, mut totals) = (self.node.published.latest(), Deadlines::default());
        let count = |area| count_expiring(&*snapshot.rows, area, snapshot.state.is_standalone(), &mut totals);
        let areas: BTreeSet<_> = snapshot.state.served().map(|(_, areas)| areas.keys).collect();
        self.node.or_fail(blocking(|| areas.into_iter().try_for_each(count)));
        *self.deadlines.lock() =
            (totals, started + started.elapsed().saturating_sub(QUICK_COUNT) * COUNT_LIFETIME);
        totals
    }

    /// Also gives the time spent running it.
    pub async fn run(&self, args: &[Bytes]) -> (Reply, Duration) {
        let mut wait = RouteWait::new(&self.node);
        loop {
            let status = self.node.replica.status().clone();
            let answered = match status.leader_address() {
                None => None,
                Some(_) if status.is_leader() => self.run_as_leader(args).await,
                Some(leader) => self.forward(leader, args).await.map(|reply| (reply, Duration::ZERO)),
            };
            match answered {
                Some(answered) => return answered,
                None if wait.until_change(&self.node).await => {}
                None => return (Reply::error(NO_LEADER), Duration::ZERO),
            }
        }
    }

    /// Gives `None` if this node does not lead.
    pub async fn run_forwarded(&self, args: Vec<Bytes>) -> Option<Reply> {
        let is_read = command_of(&args).map_or(is_about_slot(&args), |it| it != GroupCommand::Flush);
        let leads = self.node.replica.status().is_leader();
        if is_read && leads { Some(self.run_as_leader(&args).await?.0) } else { None }
    }

    async fn forward(&self, leader: &str, args: &[Bytes]) -> Option<Reply> {
        let (node, current) = (&self.node, self.node.replica.level());
        if command_of(args) == Some(GroupCommand::Flush) {
            return Some(Reply::error("READONLY You can't write against a read only replica."));
        }
        if current < Level::THREE {
            let needs = LevelTooLow { needed: Level::THREE, current };
            return Some(Reply::Error(format!("ERR send this to the primary. On a replica {needs}")));
        }
        let call = Call::ReadGroup(pb::transaction::Call { args: args.to_vec() });
        let mut status = node.replica.watch_status();
        let replaced = async { status.wait_for(|now| now.leader_address() != Some(leader)).await.is_ok() };
        tokio::select! {
            biased;
            answer = call_peer(node, &node.settings.group, leader, call, LONG_WAIT) => match answer {
                Ok(Ok(peer_reply::Answer::Reply(reply))) => Some(reply.into()),
                _ => None,
            },
            _ = replaced => None,
        }
    }

    /// Gives `None` if it should be tried again.
    async fn run_as_leader(&self, args: &[Bytes]) -> Option<(Reply, Duration)> {
        let refused = |error| Some((Reply::error(error), Duration::ZERO));
        match *self.node.standing.read() {
            Standing::Current => {}
            Standing::Unchecked => return None,
            Standing::RolledBack(_) => return refused(ROLLED_BACK),
        }
        let command = command_of(args);
        let kind = command.and_then(|command| match command {
            GroupCommand::Flush => Some(fan_outs::Kind::Flush),
            GroupCommand::Keys => Some(fan_outs::Kind::Keys),
            GroupCommand::Scan => Some(fan_outs::Kind::Scan),
            GroupCommand::DbSize | GroupCommand::RandomKey | GroupCommand::Swap => None,
        });
        let _turn =
            if command == Some(GroupCommand::Keys) { self.keys_turn.acquire().await.ok() } else { None };
        let begins = command != Some(GroupCommand::Scan) || resp::integer(&args[1]) == Some(0);
        if let Some(kind) = kind.filter(|_| begins)
            && let Err(error) = self.fan_outs.admit(kind).await
        {
            return refused(error);
        }
        let began = Instant::now();
        let answered = match command {
            Some(GroupCommand::Flush) => (self.flush(args).await?, Duration::ZERO),
            _ => self.read(command, args).await?,
        };
        if let Some(kind) = kind.filter(|_| !matches!(answered.0, Reply::Error(_))) {
            self.fan_outs.note(kind, begins.then_some(began));
        }
        Some(answered)
    }

    async fn read(&self, command: Option<GroupCommand>, args: &[Bytes]) -> Option<(Reply, Duration)> {
        let look = |snapshot: Arc<Snapshot>, local_now| {
            let moment = Moment { local_now, ..Moment::at(snapshot.unix_millis, self.node.seed()) };
            self.node.replica.read(snapshot.rows.clone(), args, move |rows, args| {
                let started = Instant::now();
                let reply = match read(&snapshot, rows, moment, command, args) {
                    Ok(reply) => reply,
                    Err(Failure::Refused(error)) => Some(Reply::Error(error)),
                    Err(Failure::Fault(error)) => return Err(error),
                };
                Ok(reply.map(|reply| (reply, started.elapsed())))
            })
        };
        self.node.read(look).await
    }

    async fn flush(&self, args: &[Bytes]) -> Option<Reply> {
        if let Err(Failure::Refused(error)) = keyspace::check_flush(args) {
            return Some(Reply::Error(error));
        }
        match self.node.executor.command(Kind::Flush(Flush {})).await {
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
    command: Option<GroupCommand>,
    args: &[Bytes],
) -> Result<Option<Reply>> {
    let state = &snapshot.state;
    let (cursor, options) = match command {
        Some(GroupCommand::Scan | GroupCommand::Keys) => keyspace::scan_arguments(args)?,
        Some(GroupCommand::RandomKey) => return random_key(snapshot, rows, moment),
        Some(_) => return Ok(Some(state.totals(&*rows)?.0.into())),
        None => return keys_in_slot(snapshot, rows, moment, &args[2], args.get(3)).map(Some),
    };
    let from = fan_outs::position(state, cursor)?;
    let mut txn = Txn::new(rows);
    let (mut budget, mut keys, mut bytes, mut next) = (options.count, Vec::new(), 0, None);
    let first_slot = (from >> HASH_BITS).min(SLOTS.into()) as u16;
    for (shard, areas) in state.served().filter(|&(shard, _)| state.slots_of(shard).end > first_slot) {
        let mut space = state.keyspace(&mut txn, areas, 0, moment);
        space.slots = state.slots_of(shard);
        (space.reply_bytes, space.cursor_shift) = (bytes, fan_outs::STAMP_BITS);
        next = keyspace::collect(&mut space, from, &options, &mut budget, &mut keys)?;
        bytes = space.reply_bytes;
        if space.needs_later_time {
            return Ok(None);
        }
        if next.is_some() {
            break;
        }
    }
    Ok(Some(keyspace::scan_reply(args, next.map(|next| fan_outs::cursor(state, next)), keys)))
}

/// CLUSTER COUNTKEYSINSLOT, or with `most` GETKEYSINSLOT.
fn keys_in_slot(
    snapshot: &Snapshot,
    rows: View,
    moment: Moment,
    slot: &[u8],
    most: Option<&Bytes>,
) -> Result<Reply> {
    let (slot, limit) = match (resp::integer(slot), most.map_or(Some(i64::MAX), |most| resp::integer(most))) {
        (Some(slot), Some(limit @ 0..)) if (0..SLOTS.into()).contains(&slot) => (slot as u16, limit as usize),
        (Some(_), Some(_)) if most.is_some() => return refuse("ERR Invalid slot or number of keys"),
        (Some(_), Some(_)) => return refuse("ERR Invalid slot"),
        _ => return refuse(NOT_AN_INTEGER),
    };
    let (mut count, mut keys, mut txn) = (0u64, Vec::new(), Txn::new(rows));
    if let Some((areas, _)) = snapshot.state.served_copy(slot.into()) {
        snapshot.state.keyspace(&mut txn, areas, 0, moment).visit_slot(slot, limit, |key| {
            count += 1;
            keys.extend(most.map(|_| key));
        })?;
    }
    Ok(if most.is_some() { Reply::array(keys) } else { count.into() })
}

/// Picks a shard by how many keys it has, and goes on to the next if they have all expired.
fn random_key(snapshot: &Snapshot, rows: View, moment: Moment) -> Result<Option<Reply>> {
    let state = &snapshot.state;
    let mut txn = Txn::new(rows.clone());
    let mut picker = Keyspace::new(&mut txn, 0, 0);
    picker.seed = moment.seed;
    let sizes = state.sizes(&*rows)?;
    let mut skipped = picker.random(sizes.values().map(|(keys, _)| keys).sum::<u64>().max(1));
    let area =
        sizes.iter().find(|(_, (keys, _))| skipped.checked_sub(*keys).map(|rest| skipped = rest).is_none());
    let mut shards: Vec<_> = state.served().collect();
    let sharing: Vec<_> =
        (0..shards.len()).filter(|&it| area.is_some_and(|(&area, _)| area == shards[it].1.keys)).collect();
    shards.rotate_left(sharing.get(skipped as usize % sharing.len().max(1)).copied().unwrap_or(0));
    for (shard, areas) in shards {
        let mut space = state.keyspace(&mut txn, areas, 0, Moment { seed: !moment.seed, ..moment });
        space.slots = state.slots_of(shard);
        let key = space.random_key()?;
        if key.is_some() || space.needs_later_time {
            return Ok((!space.needs_later_time).then(|| key.into()));
        }
    }
    Ok(Some(Reply::Null))
}
