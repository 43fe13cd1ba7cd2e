//! Runs one request: a command, a command under `ONCE`, or a transaction. Reads outside the log use this too.

use std::io;

use bytes::{Bytes, BytesMut};
use prost::Message;
use shardwright_replica::{Txn, decode};
use xxhash_rust::xxh3::Xxh3;

use super::state::State;
use crate::{
    commands::table::{self, Action},
    data::{Failure, Keyspace, Result, refuse},
    pb::{self, Areas},
    resp::{Protocol, Reply},
};

/// A run of requests stops once its replies are this large, and its connection sends the rest again.
pub(crate) const BATCH_REPLY_BYTES: usize = 4 << 20;
const RETRY_KEEP_MS: u64 = 3_600_000;
const MAX_RETRY_RECORDS_PER_SHARD: u64 = 1_000_000;

pub(crate) struct Executed<T> {
    pub result: T,
    /// The result may show a key that has expired by the reader's clock, though not yet by the log's time.
    pub needs_later_time: bool,
}

impl<T> Executed<T> {
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Executed<U> {
        Executed { result: change(self.result), needs_later_time: self.needs_later_time }
    }
}

/// Gives `None` if the request's shard is not served here. `now` is the log's time.
pub(crate) fn run(
    state: &State,
    txn: &mut Txn,
    now: u64,
    local_now: u64,
    request: &pb::Request,
) -> io::Result<Option<Executed<Reply>>> {
    let Some((_, shard)) = state.shard_of(request.slot as u16) else { return Ok(None) };
    let Some(areas) = shard.served() else { return Ok(None) };
    let now = now.max(areas.clock_floor);
    if let Some(once) = &request.once {
        let reply = answer(run_once(txn, areas, now, once, &request.args))?;
        return Ok(Some(Executed { result: reply, needs_later_time: false }));
    }
    let mut space = Keyspace::new(txn, areas.keys, now);
    space.local_now = local_now.max(now);
    let reply = answer(match &request.transaction {
        Some(transaction) => run_transaction(&mut space, (shard.serving, areas.keys), transaction),
        None => call(&mut space, &request.args),
    })?;
    let needs_later_time = space.needs_later_time;
    space.finish();
    Ok(Some(Executed { result: reply, needs_later_time }))
}

/// Reads the version of each key that is an argument of `request`, for WATCH. Gives `None` as [`run`] does.
pub(crate) fn watch(
    state: &State,
    txn: &mut Txn,
    now: u64,
    local_now: u64,
    request: &pb::Request,
) -> io::Result<Option<Executed<Vec<pb::Watch>>>> {
    let Some((_, shard)) = state.shard_of(request.slot as u16) else { return Ok(None) };
    let Some(areas) = shard.served() else { return Ok(None) };
    let mut space = Keyspace::new(txn, areas.keys, now.max(areas.clock_floor));
    space.local_now = local_now.max(space.now);
    let mut watches = Vec::with_capacity(request.args.len());
    for key in &request.args {
        let entry = space.entry(key).map_err(|failure| match failure {
            Failure::Fault(error) => error,
            Failure::Refused(reason) => io::Error::other(reason),
        })?;
        let version = space.version(&entry)?;
        // The key is copied, because a slice would keep the connection's whole input buffer alive.
        watches.push(pb::Watch { key: key.to_vec().into(), area: areas.keys, version, epoch: shard.serving });
    }
    Ok(Some(Executed { result: watches, needs_later_time: space.needs_later_time }))
}

/// The leader knew the command, so skipping it would make this replica differ.
pub(super) fn too_new() -> io::Error {
    io::Error::other("the log has a command from a newer release")
}

fn answer(result: Result<Reply>) -> io::Result<Reply> {
    match result {
        Ok(reply) => Ok(reply),
        Err(Failure::Refused(message)) => Ok(Reply::Error(message)),
        Err(Failure::Fault(error)) => Err(error),
    }
}

fn call(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let spec = table::resolve(args).map_err(|_| too_new())?;
    match spec.action {
        Action::Read(handler) => handler(space, args),
        Action::Write(handler) => {
            let reply = handler(space, args)?;
            space.note_level(spec.level)?;
            Ok(reply)
        }
        _ => Err(too_new().into()),
    }
}

fn run_transaction(
    space: &mut Keyspace<'_>,
    copy: (u64, u64),
    transaction: &pb::Transaction,
) -> Result<Reply> {
    for watch in &transaction.watches {
        let entry = space.entry(&watch.key)?;
        if (watch.epoch, watch.area) != copy || watch.version != space.version(&entry)? {
            return Ok(Reply::NullArray);
        }
    }
    let replies = transaction.calls.iter().map(|one| answer(call(space, &one.args)));
    Ok(Reply::Array(replies.collect::<io::Result<_>>()?))
}

/// A client's record is a key with a deadline, in an area of its own that travels with the shard.
fn run_once(txn: &mut Txn, areas: Areas, now: u64, once: &pb::Once, args: &[Bytes]) -> Result<Reply> {
    let mut hash = Xxh3::new();
    for (place, arg) in args.iter().enumerate() {
        hash.update(&(arg.len() as u64).to_be_bytes());
        if place == 0 { hash.update(&arg.to_ascii_lowercase()) } else { hash.update(arg) }
    }
    let mut records = Keyspace::new(txn, areas.retries, now);
    let mut entry = records.entry(&once.client)?;
    match records.text(&entry)?.map(decode::<pb::Retry>).transpose()? {
        None if records.stats()?.keys >= MAX_RETRY_RECORDS_PER_SHARD => {
            return refuse(
                "ERR too many ONCE client ids were used on this shard in the last hour; reuse them",
            );
        }
        Some(last) if once.number < last.number => {
            return refuse(format!(
                "ERR ONCE request {} came after request {}, and was not run",
                once.number, last.number
            ));
        }
        Some(last) if once.number == last.number && last.fingerprint != hash.digest() => {
            return refuse(format!(
                "ERR ONCE request {} was already used for a different command",
                once.number
            ));
        }
        Some(pb::Retry { number, resp2, resp3, .. }) if once.number == number => {
            return Ok(Reply::Encoded(Box::new([
                resp2.clone(),
                if resp3.is_empty() { resp2 } else { resp3 },
            ])));
        }
        _ => {}
    }

    let mut space = Keyspace::new(txn, areas.keys, now);
    let reply = answer(call(&mut space, args))?;
    space.finish();
    let [resp2, resp3] = [Protocol::Resp2, Protocol::Resp3].map(|protocol| {
        let mut encoded = BytesMut::new();
        reply.encode(protocol, &mut encoded);
        encoded.freeze()
    });
    let resp3 = if resp3 == resp2 { Bytes::new() } else { resp3 };
    let record = pb::Retry { number: once.number, fingerprint: hash.digest(), resp2, resp3 };
    let mut records = Keyspace::new(txn, areas.retries, now);
    records.set_text(&mut entry, record.encode_to_vec().into(), now + RETRY_KEEP_MS)?;
    records.finish();
    Ok(reply)
}
