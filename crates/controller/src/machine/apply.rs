//! Applies a logged command, and produces its reply.
//!
//! The result may depend only on the rows, the command and its stamp, so that every replica reaches the same one.

use std::{io, sync::Arc};

use bytes::Bytes;
use prost::Message;
use shardwright_host::blocking;
use shardwright_placement::Config;
use shardwright_proto::{
    Error,
    stored::{self, operation::Kind},
};
use shardwright_replica::{Changes, ClockReset, Level, Machine, Rows, Stamp, Txn, View, decode};

use super::{
    command::Command,
    edit::Executor,
    garbage, keys,
    published::{Published, Snapshot},
    retries::{self, Seen, refusal},
    state::State,
};
use crate::failure::{Failure, Result};

/// A batch that may visit every shard of a map larger than this runs as blocking work, so that it does not delay Raft's
/// heartbeats.
const HEAVY_SHARDS: u32 = 4096;

pub(crate) struct ControllerMachine {
    state: State,
    published: Arc<Published>,
}

impl ControllerMachine {
    pub fn new(published: Arc<Published>) -> Self {
        Self { state: State::default(), published }
    }
}

impl Machine for ControllerMachine {
    type Command = Command;
    type Reply = stored::Reply;

    fn load(&mut self, view: &View) -> io::Result<()> {
        self.state = State::load(&**view)?;
        Ok(())
    }

    fn apply(&mut self, txn: &mut Txn, stamp: Stamp, command: Bytes) -> io::Result<stored::Reply> {
        let command: stored::Command = decode(command)?;
        let meta = self.state.meta;
        let now = stamp.unix_millis;
        let mut executor = Executor {
            actor: &command.actor,
            nonce: command.nonce,
            load_moves: command.load_moves.map(Arc::new),
            ..Executor::new(&mut self.state, txn, stamp)
        };
        if !executor.state.is_ready() {
            to_reply(blocking(|| executor.make_ready()).map(|()| Bytes::new()))?;
        }
        retries::expire(executor.txn, &mut executor.state.meta, now)?;

        let operation = &command.operation;
        let reply = match &command.request {
            None => executor.reply_to(operation)?,
            Some(id) => match retries::look_up(executor.txn, &executor.state.meta, id, operation)? {
                Seen::Answer(reply) => reply,
                Seen::New { known } => {
                    let reply = executor.reply_to(operation)?;
                    if executor.txn.level() < Level::THREE || retries::is_final(operation, &reply) {
                        retries::record(executor.txn, id, operation, now, &reply);
                        if !known {
                            retries::admit(executor.txn, &mut executor.state.meta, id, now);
                        }
                    }
                    reply
                }
            },
        };
        if self.state.meta != meta {
            txn.put(keys::META, self.state.meta.encode_to_vec());
        }
        Ok(reply)
    }

    fn reset_clock(&mut self, txn: &mut Txn, reset: ClockReset) {
        let stamp = Stamp { unix_millis: reset.to, ..Stamp::default() };
        let mut executor = Executor::new(&mut self.state, txn, stamp);
        for map in executor.state.maps.values().cloned().collect::<Vec<_>>() {
            let mut edit = executor.edit_from(map);
            edit.map.no_grants_until = reset.shift(edit.map.no_grants_until);
            blocking(|| edit.map.ledger.shift_times(|time| reset.shift(time)));
            executor.save(edit);
        }
        txn.put(keys::META, self.state.meta.encode_to_vec());
    }

    fn publish(&mut self, view: &View, _: &Changes, stamp: Stamp) {
        self.published.replace(Snapshot {
            state: self.state.clone(),
            rows: view.clone(),
            unix_millis: stamp.unix_millis,
        });
    }
}

/// What `operation` would reply if it were logged now.
pub(crate) fn preview(
    snapshot: &Snapshot,
    level: Level,
    operation: Kind,
    load_moves: Option<stored::LoadMoves>,
) -> io::Result<stored::Reply> {
    to_reply(try_out(snapshot, level, 0, operation, load_moves).1)
}

/// The config that `operation` would give `map` if it were logged now, in `term`, and moved no shard that can stay.
pub(crate) fn preview_config(
    snapshot: &Snapshot,
    level: Level,
    term: u64,
    operation: Kind,
    map: &str,
) -> Option<Config> {
    let (state, result) = try_out(snapshot, level, term, operation, Some(stored::LoadMoves::default()));
    result.ok().and(state.map(map).ok()).map(|map| map.config.clone())
}

fn try_out(
    snapshot: &Snapshot,
    level: Level,
    term: u64,
    operation: Kind,
    load_moves: Option<stored::LoadMoves>,
) -> (State, Result<Bytes>) {
    let mut state = snapshot.state.clone();
    let mut txn = Txn::at_level(snapshot.rows.clone(), level);
    let stamp = Stamp { unix_millis: snapshot.unix_millis, term, ..Stamp::default() };
    let load_moves = load_moves.map(Arc::new);
    let result = Executor { load_moves, ..Executor::new(&mut state, &mut txn, stamp) }.execute(operation);
    (state, result)
}

/// Marks the rows as restored from a backup, so that the first command forgets the holders that they record.
pub(crate) fn mark_restored(txn: &mut Txn) -> io::Result<()> {
    let meta: stored::Meta = decode(txn.get(keys::META)?.unwrap_or_default())?;
    txn.put(keys::META, stored::Meta { restored: true, ..meta }.encode_to_vec());
    Ok(())
}

/// Turns a success or a refusal into a reply, which every replica agrees on. `Err` is a fault of this node alone.
fn to_reply(result: Result<Bytes>) -> io::Result<stored::Reply> {
    match result {
        Ok(reply) => Ok(stored::Reply { result: Some(stored::reply::Result::Done(reply)) }),
        Err(Failure::Refused(Error { code, message, help, .. })) => {
            let mut error = Error::new(code, message + "; nothing was changed");
            error.help = help;
            Ok(refusal(error))
        }
        Err(Failure::Fault(error)) => Err(error),
        Err(Failure::NotLeader) => Err(io::Error::other("the machine asked for a leader")),
    }
}

impl Executor<'_> {
    fn reply_to(&mut self, operation: &Bytes) -> io::Result<stored::Reply> {
        let kind = decode::<stored::Operation>(operation.clone())?.kind;
        let kind = kind.ok_or_else(|| io::Error::other("the log has a command from a newer release"))?;
        to_reply(if self.is_heavy(&kind) { blocking(|| self.execute(kind)) } else { self.execute(kind) })
    }

    /// Whether the operation may be slow enough that it should run as blocking work.
    fn is_heavy(&self, kind: &Kind) -> bool {
        use shardwright_proto::v1::change::Kind::{Move, Shards};
        let map = match kind {
            Kind::Batch(batch) if matches!(&batch.changes[..], [one] if matches!(one.kind, Some(Move(_)))) => {
                return false;
            }
            Kind::Batch(batch) if batch.changes.iter().any(|it| matches!(it.kind, Some(Shards(_)))) => {
                return true;
            }
            Kind::Batch(batch) => &batch.map,
            Kind::Ack(ack) => return ack.acks.len() > 256,
            _ => return true,
        };
        self.state.map(map).is_ok_and(|map| map.config.shard_count() > HEAVY_SHARDS)
    }

    fn execute(&mut self, kind: Kind) -> Result<Bytes> {
        fn encoded(reply: Result<impl Message>) -> Result<Bytes> {
            reply.map(|reply| reply.encode_to_vec().into())
        }
        match kind {
            Kind::Batch(request) => encoded(self.batch(request)),
            Kind::CreateMap(request) => encoded(self.create_map(request)),
            Kind::UpdateMap(request) => encoded(self.update_map(request)),
            Kind::DeleteMap(request) => encoded(self.delete_map(request)),
            Kind::Compact(request) => encoded(self.compact(request)),
            Kind::Attach(request) => encoded(self.attach(request)),
            Kind::Ack(request) => encoded(self.ack(request)),
            Kind::Detach(request) => encoded(self.detach(request)),
            Kind::Abandon(request) => encoded(self.abandon(request)),
            Kind::LeaseEvents(request) => encoded(self.apply_lease_events(request)),
            Kind::Remedies(request) => encoded(self.apply_remedies(request)),
            Kind::Retry(request) => encoded(self.retry(request)),
            Kind::Permit(request) => encoded(self.permit(request)),
            Kind::Tick(_) => encoded(self.tick()),
        }
    }

    /// Fires the ledger timers that are due, and deletes some garbage.
    fn tick(&mut self) -> Result<()> {
        let now = self.stamp.unix_millis;
        let due =
            self.state.maps.values().filter(|map| map.ledger.next_timer().is_some_and(|time| time <= now));
        for map in due.cloned().collect::<Vec<_>>() {
            self.save(self.edit_from(map));
        }
        Ok(garbage::sweep(self.txn, &mut self.state.meta)?)
    }
}
