//! DBSIZE, KEYS, SCAN and FLUSHALL, which are about all the shards that this group serves.
//!
//! On the leader they are linearizable. A follower answers the three reads from its own copy, as a Redis replica
//! does, because there is no slot to redirect by.

use std::sync::Arc;

use bytes::Bytes;

use shardwright_placement::keys::{SLOTS, slots_of_shard};
use shardwright_replica::{Txn, View, WriteError};
use tokio::sync::Semaphore;

use super::routing::{NO_LEADER, ROLLED_BACK, RouteWait};
use crate::{
    commands::{
        args::{SYNTAX, word},
        scan::{self, ScanOptions},
        table::GroupCommand,
    },
    data::{Failure, Keyspace, Result, layout::HASH_BITS, refuse},
    limits::{ARGUMENT_OVERHEAD_BYTES, MAX_REPLY_BYTES},
    machine::{Answer, Snapshot},
    node::{Standing, StoreNode},
    pb::{Flush, command::Kind},
    resp::Reply,
};

pub(super) struct GroupCommands {
    node: Arc<StoreNode>,
    /// KEYS reads all of a group's keys, so only one runs at a time.
    keys_turn: Semaphore,
}

impl GroupCommands {
    pub fn new(node: Arc<StoreNode>) -> Self {
        Self { node, keys_turn: Semaphore::new(1) }
    }

    pub async fn run(&self, command: GroupCommand, args: Vec<Bytes>) -> Reply {
        let look = |snapshot: Arc<Snapshot>, local_now| {
            let args = args.clone();
            self.node.replica.read(snapshot.rows.clone(), move |rows| {
                match read(&snapshot, rows, local_now, command, &args) {
                    Ok(reply) => Ok(reply),
                    Err(Failure::Refused(error)) => Ok(Some(Reply::Error(error))),
                    Err(Failure::Fault(error)) => Err(error),
                }
            })
        };
        let _turn = if command == GroupCommand::Keys { self.keys_turn.acquire().await.ok() } else { None };
        let mut wait = RouteWait::default();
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
        if args.len() > 2
            || args.get(1).is_some_and(|option| !["sync", "async"].contains(&word(option).as_str()))
        {
            return Some(Reply::error(SYNTAX));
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
    local_now: u64,
    command: GroupCommand,
    args: &[Bytes],
) -> Result<Option<Reply>> {
    let (from, options) = match command {
        GroupCommand::Scan => (scan::cursor(&args[1])?, ScanOptions::parse(&args[2..], false)?),
        GroupCommand::Keys => {
            (0, ScanOptions { count: usize::MAX, pattern: Some(args[1].clone()), kind: None, values: false })
        }
        _ => return Ok(Some(snapshot.state.totals(&*rows)?.0.into())),
    };
    let mut txn = Txn::new(rows);
    let mut budget = options.count;
    let mut keys = Vec::new();
    let mut bytes = 0;
    let mut next = None;
    let shards = snapshot.state.shards.len() as u32;
    let first_slot = (from >> HASH_BITS).min(SLOTS.into()) as u16;
    for (_, areas) in
        snapshot.state.served().filter(|&(shard, _)| slots_of_shard(shard, shards).end > first_slot)
    {
        let mut space = Keyspace::new(&mut txn, areas.keys, snapshot.unix_millis.max(areas.clock_floor));
        space.local_now = local_now.max(space.now);
        next = space.scan_keys(from, &mut budget, |key, value| {
            if !options.matches(&key) || options.kind.as_ref().is_some_and(|kind| kind != value.type_name()) {
                return 0;
            }
            let size = key.len() + ARGUMENT_OVERHEAD_BYTES;
            bytes += size;
            keys.push(Reply::Bulk(key));
            size
        })?;
        if space.needs_later_time {
            return Ok(None);
        }
        if bytes > MAX_REPLY_BYTES {
            return refuse("ERR the reply would be larger than the limit of 256 MiB");
        }
        if next.is_some() {
            break;
        }
    }
    Ok(Some(if command == GroupCommand::Scan { scan::page(next, keys) } else { Reply::Array(keys) }))
}
