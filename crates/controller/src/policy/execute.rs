//! Runs an operation of any kind, for real or as a trial.

use std::{collections::BTreeMap, io, sync::Arc};

use bytes::Bytes;
use prost::Message;
use shardwright_proto::{
    Error, map_name,
    stored::{self, operation::Kind},
    v1::*,
};
use shardwright_replica::{Level, Stamp, Txn};

use super::edit::Executor;
use crate::{
    failure::{Failure, Result},
    state::{Snapshot, State, garbage, retries::refusal},
    view::Heard,
};

/// A batch that may visit every shard of a map larger than this runs as blocking work.
const HEAVY_SHARDS: u32 = 4096;

/// Runs operations on a copy of the state.
pub(crate) struct Trial<'a> {
    pub snapshot: &'a Snapshot,
    pub level: Level,
    pub term: u64,
    pub heard: &'a Heard,
}

impl Trial<'_> {
    pub fn run(&self, operation: Kind, load_moves: Option<stored::LoadMoves>) -> (State, Result<Bytes>) {
        let mut state = self.snapshot.state.clone();
        let mut txn = Txn::at_level(self.snapshot.rows.clone(), self.level);
        let stamp = Stamp { unix_millis: self.heard.unix_millis, term: self.term, ..Stamp::default() };
        // A permit that is refused is never logged, so it may go by what was heard at any level.
        let heard =
            (self.level >= Level::THREE || matches!(operation, Kind::Permit(_))).then_some(self.heard);
        let executor = Executor::new(&mut state, &mut txn, stamp);
        let result = Executor { load_moves: load_moves.map(Arc::new), heard, ..executor }.execute(operation);
        (state, result)
    }
}

pub(crate) fn map_of(operation: &Kind) -> &str {
    map_name(match operation {
        Kind::Batch(BatchRequest { map, .. })
        | Kind::CreateMap(CreateMapRequest { map, .. })
        | Kind::UpdateMap(UpdateMapRequest { map, .. })
        | Kind::DeleteMap(DeleteMapRequest { map, .. })
        | Kind::Compact(CompactRequest { map, .. })
        | Kind::Attach(AttachRequest { map, .. })
        | Kind::Ack(AckRequest { map, .. })
        | Kind::Detach(DetachRequest { map, .. })
        | Kind::Abandon(AbandonRequest { map, .. })
        | Kind::Retry(RetryRequest { map, .. })
        | Kind::Permit(PermitRequest { map, .. })
        | Kind::LeaseEvents(stored::LeaseEvents { map, .. })
        | Kind::Remedies(stored::Remedies { map, .. })
        | Kind::Tick(stored::Tick { map }) => map,
    })
}

/// Whether the operation may be slow enough that it should run as blocking work.
pub(crate) fn is_heavy(state: &State, operation: &Kind) -> bool {
    use change::Kind::{Grow, Move, Shards};
    match operation {
        Kind::Batch(batch) => match &batch.changes[..] {
            [Change { kind: Some(Move(_)) }] => false,
            changes if changes.iter().any(|it| matches!(it.kind, Some(Shards(_) | Grow(_)))) => true,
            _ => state.map(&batch.map).is_ok_and(|map| map.config.shard_count() > HEAVY_SHARDS),
        },
        Kind::Ack(ack) => ack.acks.len() > 256,
        _ => true,
    }
}

/// Turns a success or a refusal into a reply. `Err` is a fault of this node alone.
pub(crate) fn to_reply(result: Result<Bytes>) -> io::Result<stored::Reply> {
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
    pub fn execute(&mut self, kind: Kind) -> Result<Bytes> {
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
            Kind::Tick(request) => encoded(self.tick(&request.map)),
        }
    }

    /// Fires the ledger timers that are due. At level 3 each map has ticks of its own, and one with no map does nothing.
    fn tick(&mut self, name: &str) -> Result<()> {
        let now = self.stamp.unix_millis;
        let maps =
            self.state.maps.values().filter(|map| self.txn.level() < Level::THREE || *map.name == *name);
        for map in maps
            .filter(|map| map.ledger.next_timer().is_some_and(|time| time <= now))
            .cloned()
            .collect::<Vec<_>>()
        {
            self.save(self.edit_from(map));
        }
        if name.is_empty() {
            garbage::sweep(self.txn, &mut self.state.meta)?;
        }
        Ok(())
    }
}

/// Whether the operation uses anything that release 0.2 would ignore, or not know.
pub(crate) fn needs_level_three(operation: &Kind) -> bool {
    let has_labels = |groups: &BTreeMap<String, Group>| groups.values().any(|it| !it.labels.is_empty());
    match operation {
        Kind::Batch(batch) => batch.changes.iter().any(|change| match &change.kind {
            Some(change::Kind::Join(join)) => has_labels(&join.groups),
            Some(change::Kind::Update(update)) => !update.labels.is_empty(),
            kind => matches!(kind, Some(change::Kind::Rules(_) | change::Kind::Grow(_))),
        }),
        Kind::CreateMap(create) => {
            create.from.as_ref().is_some_and(|it| has_labels(&it.groups) || !it.rules.is_empty())
        }
        Kind::Attach(attach) => !attach.labels.is_empty(),
        _ => false,
    }
}
