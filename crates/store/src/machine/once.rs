//! Makes a request safe to send again, by remembering its reply.
//!
//! A client's record is a key with a deadline, in an area of its own that travels with the shard.

use std::io;

use bytes::{Bytes, BytesMut};
use prost::Message;
use shardwright_redis::{
    data::Keyspace,
    resp::{Protocol, Reply},
};
use shardwright_replica::{Txn, decode};
use xxhash_rust::xxh3::Xxh3;

use crate::pb::{self, Areas};

const KEEP_MS: u64 = 3_600_000;
/// A node's own records are rewritten all the time, so their deadlines move in steps of this.
const INTERNAL_STEP_MS: u64 = 600_000;
const MAX_RECORDS_PER_SHARD: u64 = 1_000_000;

/// Calls `run`, unless the request has a `once` that was used before.
pub(super) fn at_most_once(
    txn: &mut Txn,
    areas: Areas,
    now: u64,
    request: &pb::Request,
    run: impl FnOnce(&mut Txn) -> io::Result<Reply>,
) -> io::Result<Reply> {
    let Some(once) = &request.once else { return run(txn) };
    if let Some(reply) = recall(txn, areas, now, once, &request.args)? {
        return Ok(reply);
    }
    let reply = run(txn)?;
    remember(txn, areas, now, once, &record(once, &request.args, &reply))?;
    Ok(reply)
}

/// Hashes the command, to notice a request number that is used again. A node never does that, so its own requests get 0.
fn fingerprint(once: &pb::Once, args: &[Bytes]) -> u64 {
    if once.internal {
        return 0;
    }
    let mut hash = Xxh3::new();
    for (place, arg) in args.iter().enumerate() {
        hash.update(&(arg.len() as u64).to_be_bytes());
        if place == 0 { hash.update(&arg.to_ascii_lowercase()) } else { hash.update(arg) }
    }
    hash.digest()
}

/// The reply to a request that must not be run, or `None` for a new one.
pub(crate) fn recall(
    txn: &mut Txn,
    areas: Areas,
    now: u64,
    once: &pb::Once,
    args: &[Bytes],
) -> io::Result<Option<Reply>> {
    let mut records = Keyspace::new(txn, areas.retries, now.max(areas.clock_floor));
    // Release 0.2 stored replies of any size.
    records.reply_room = usize::MAX;
    let entry = records.entry(&once.client)?;
    Ok(Some(match records.text(&entry)?.map(decode::<pb::Retry>).transpose()? {
        None if !once.internal && records.stats()?.keys >= MAX_RECORDS_PER_SHARD => {
            Reply::error("ERR too many ONCE client ids were used on this shard in the last hour; reuse them")
        }
        None => return Ok(None),
        Some(last) if once.number > last.number => return Ok(None),
        Some(last) if once.number < last.number => Reply::Error(format!(
            "ERR ONCE request {} came after request {}, and was not run",
            once.number, last.number
        )),
        Some(last) if last.fingerprint != fingerprint(once, args) => {
            Reply::Error(format!("ERR ONCE request {} was already used for a different command", once.number))
        }
        Some(pb::Retry { reply: Some(reply), .. }) => reply.into(),
        Some(pb::Retry { resp2, resp3, .. }) => {
            Reply::Encoded(Box::new([resp2.clone(), if resp3.is_empty() { resp2 } else { resp3 }]))
        }
    }))
}

pub(crate) fn record(once: &pb::Once, args: &[Bytes], reply: &Reply) -> pb::Retry {
    let record =
        pb::Retry { number: once.number, fingerprint: fingerprint(once, args), ..Default::default() };
    if once.internal {
        return pb::Retry { reply: Some(reply.into()), ..record };
    }
    let [resp2, resp3] = [Protocol::Resp2, Protocol::Resp3].map(|protocol| {
        let mut encoded = BytesMut::new();
        reply.encode(protocol, &mut encoded);
        encoded.freeze()
    });
    pb::Retry { resp3: if resp3 == resp2 { Bytes::new() } else { resp3 }, resp2, ..record }
}

pub(crate) fn remember(
    txn: &mut Txn,
    areas: Areas,
    now: u64,
    once: &pb::Once,
    record: &pb::Retry,
) -> io::Result<()> {
    let mut records = Keyspace::new(txn, areas.retries, now.max(areas.clock_floor));
    let mut entry = records.entry(&once.client)?;
    let deadline = (records.now + KEEP_MS).next_multiple_of(if once.internal { INTERNAL_STEP_MS } else { 1 });
    records.set_text(&mut entry, record.encode_to_vec().into(), deadline)?;
    records.finish();
    Ok(())
}
