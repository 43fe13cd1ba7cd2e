//! Runs one request without scripts: a read, a trial of a blocked command, or a command of an older log.

use std::io;

use bytes::Bytes;
use shardwright_redis::{
    commands::{call, call_all, streams::read::with_fixed_ids},
    data::{Failure, Keyspace, Result, Tally, layout},
    events::{self, Classes},
    limits::MAX_REPLY_BYTES,
    resp::Reply,
};
use shardwright_replica::{Level, Txn};

use super::{once, state::State};
use crate::pb::{self, Areas, publications::Publication};

/// A run of requests stops once its replies are this large, and its connection sends the rest again.
pub(crate) const BATCH_REPLY_BYTES: usize = 4 << 20;

/// What a request takes from outside its rows. The fields are those of [`Keyspace`].
#[derive(Clone, Copy)]
pub(crate) struct Moment {
    pub now: u64,
    pub local_now: u64,
    pub seed: u64,
    pub reply_room: usize,
    pub is_replay: bool,
}

impl Moment {
    pub fn at(now: u64, seed: u64) -> Self {
        Self { now, local_now: now, seed, reply_room: MAX_REPLY_BYTES, is_replay: false }
    }
}

pub(crate) struct Executed<T> {
    pub result: T,
    /// The result may show a key that has expired by the reader's clock, though not yet by the log's time.
    pub needs_later_time: bool,
    pub tally: Tally,
}

impl<T> Executed<T> {
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Executed<U> {
        Executed { result: change(self.result), needs_later_time: self.needs_later_time, tally: self.tally }
    }
}

impl State {
    /// The keys of a copy, as a request for `slot` sees them.
    pub fn keyspace<'a>(&self, txn: &'a mut Txn, areas: Areas, slot: u32, moment: Moment) -> Keyspace<'a> {
        let mut space = Keyspace::new(txn, areas.keys, moment.now.max(areas.clock_floor));
        space.local_now = moment.local_now.max(space.now);
        (space.seed, space.reply_room, space.is_replay) = (moment.seed, moment.reply_room, moment.is_replay);
        space.database = self.is_standalone().then_some(slot as u8);
        space
    }

    pub fn watch_for_events(&self, space: &mut Keyspace<'_>) {
        space.replaced = Classes(self.meta.events).is_on().then(Vec::new);
    }

    /// The keyspace notifications for what the command `args` has just changed.
    pub fn take_events(&self, space: &mut Keyspace<'_>, args: &[Bytes]) -> Vec<Publication> {
        let Some(replaced) = space.replaced.as_mut().map(std::mem::take) else { return Vec::new() };
        let messages =
            events::of(args, replaced).into_iter().flat_map(|it| Classes(self.meta.events).messages(it));
        messages
            .map(|(channel, payload)| Publication { channel, payload, is_event: true, ..Default::default() })
            .collect()
    }
}

/// Gives `None` if the request's shard is not served here.
pub(crate) fn run(
    state: &State,
    txn: &mut Txn,
    moment: Moment,
    request: &pb::Request,
) -> io::Result<Option<Executed<Reply>>> {
    let Some((areas, epoch)) = state.served_copy(request.slot) else { return Ok(None) };
    let (mut needs_later_time, mut tally) = (false, Tally::default());
    let result = once::at_most_once(txn, areas, moment.now, request, |txn| {
        let mut space = state.keyspace(txn, areas, request.slot, moment);
        let reply = match &request.transaction {
            Some(transaction) if are_unchanged(&mut space, (epoch, areas.keys), &transaction.watches)? => {
                call_all(&mut space, transaction.calls.iter().map(|call| &call.args[..]))
            }
            Some(_) => Ok(Reply::NullArray),
            None => call(&mut space, &request.args),
        };
        (needs_later_time, tally) = (space.needs_later_time, space.tally);
        space.finish();
        reply
    })?;
    Ok(Some(Executed { result, needs_later_time, tally }))
}

/// Reads the version of each key that is an argument of `request`, for WATCH. Gives `None` as [`run`] does.
pub(crate) fn watch(
    state: &State,
    txn: &mut Txn,
    moment: Moment,
    request: &pb::Request,
) -> io::Result<Option<Executed<Vec<pb::Watch>>>> {
    let Some((areas, epoch)) = state.served_copy(request.slot) else { return Ok(None) };
    let mut space = state.keyspace(txn, areas, request.slot, moment);
    let mut watches = Vec::with_capacity(request.args.len());
    for key in &request.args {
        let entry = space.stored_entry(layout::stored_key(space.database, key))?;
        let version = space.version(&entry)?;
        let deletions = space.deletion_count(&entry)?;
        // The key is copied, because a slice would keep the connection's whole input buffer alive.
        watches.push(pb::Watch {
            key: entry.key.to_vec().into(),
            area: areas.keys,
            version,
            epoch,
            deletions,
        });
    }
    Ok(Some(Executed { result: watches, needs_later_time: space.needs_later_time, tally: Tally::default() }))
}

/// Gives the arguments of an XREAD that is about to wait, or its error. Gives `None` as [`run`] does.
pub(crate) fn stream_ids(
    state: &State,
    txn: &mut Txn,
    moment: Moment,
    request: &pb::Request,
) -> io::Result<Option<Executed<Reply>>> {
    let Some((areas, _)) = state.served_copy(request.slot) else { return Ok(None) };
    let mut space = state.keyspace(txn, areas, request.slot, moment);
    let result = with_fixed_ids(&mut space, &request.args).map(Reply::array).or_else(Failure::into_reply)?;
    Ok(Some(Executed { result, needs_later_time: space.needs_later_time, tally: Tally::default() }))
}

/// Whether a transaction's watched keys are as they were. `copy` is the epoch and the area that are served now.
pub(crate) fn are_unchanged(
    space: &mut Keyspace<'_>,
    copy: (u64, u64),
    watches: &[pb::Watch],
) -> Result<bool> {
    for watch in watches {
        let entry = space.stored_entry(watch.key.clone())?;
        let is_unchanged = match watch.deletions {
            _ if watch.epoch != copy.0 => false,
            // A large flush starts a new area, and leaves no record of which keys it deleted.
            _ if watch.area != copy.1 && space.level() >= Level::THREE => false,
            _ if watch.area == copy.1 && watch.version == space.version(&entry)? => true,
            Some(count) => space.has_stayed_missing(&entry, if watch.area == copy.1 { count } else { 0 })?,
            None => false,
        };
        if !is_unchanged {
            return Ok(false);
        }
    }
    Ok(true)
}
