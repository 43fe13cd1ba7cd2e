//! Makes a retried write run only once, by recording each client's latest request number and the reply that it got.
//!
//! Records expire by the log's time, long after any client has stopped retrying. A full table refuses new clients
//! and never evicts, because evicting could run a request twice.

use std::io;

use prost::Message;
use shardwright_placement::excerpt;
use shardwright_proto::{
    Code, Error,
    stored::{self, decision::Answer},
    v1::RequestId,
};
use shardwright_replica::{Rows, Txn, decode, prefix_end};

use super::keys;

const KEEP_MS: u64 = 3_600_000;
const MAX_RECORDS: u64 = 2_000_000;
/// So many may expire for each one that is recorded, so that expiry keeps up.
const EXPIRIES_AT_A_TIME: usize = 8;

pub(crate) fn refusal(error: Error) -> stored::Reply {
    stored::Reply { result: Some(stored::reply::Result::Refused(error.into())) }
}

/// The reply to the request's first attempt, or a refusal. `None` if it should run. `fingerprint` is its operation's.
pub(crate) fn look_up(
    txn: &dyn Rows,
    meta: &stored::Meta,
    id: &RequestId,
    fingerprint: u64,
) -> io::Result<Option<stored::Reply>> {
    let record = txn.get(&keys::retry(id.client.as_bytes()))?.map(decode::<stored::Retry>).transpose()?;
    let request = || format!("request {} of client {}", id.number, excerpt(&id.client));
    let error = match record {
        None if meta.retry_records < MAX_RECORDS => return Ok(None),
        None => Error::new(Code::Overloaded, format!("{MAX_RECORDS} clients have written in the last hour"))
            .with_help("reuse client ids with rising request numbers, or try again later"),
        Some(record) if id.number > record.number => return Ok(None),
        Some(record) if id.number < record.number => Error::new(
            Code::Conflict,
            format!("{} came after its request {}, so it was not run", request(), record.number),
        ),
        Some(record) if record.fingerprint != fingerprint => {
            Error::new(Code::Conflict, format!("{} was already used for a different request", request()))
                .with_help("use a new Idempotency-Key or request number for each new request")
        }
        Some(record) => return Ok(Some(record.reply.unwrap_or_default())),
    };
    Ok(Some(refusal(error)))
}

pub(crate) fn record(txn: &mut Txn, meta: &mut stored::Meta, answer: Answer, now: u64) -> io::Result<()> {
    let Answer { request, fingerprint, reply } = answer;
    let id = request.unwrap_or_default();
    let key = keys::retry(id.client.as_bytes());
    if txn.get(&key)?.is_none() {
        admit(txn, meta, &id, now);
    }
    txn.put(key, stored::Retry { number: id.number, fingerprint, unix_millis: now, reply }.encode_to_vec());
    Ok(())
}

/// Counts a client's first record, and schedules its expiry.
fn admit(txn: &mut Txn, meta: &mut stored::Meta, id: &RequestId, now: u64) {
    txn.put(keys::retry_expiry(now + KEEP_MS, id.client.as_bytes()), Vec::new());
    // After a reset of the clock, the older records expire later than this one.
    if meta.retry_records == 0 || meta.next_retry_expiry > now + KEEP_MS {
        meta.next_retry_expiry = now + KEEP_MS;
    }
    meta.retry_records += 1;
}

/// Deletes a few expired records. If a client has written since its expiry was scheduled, the expiry is put off.
pub(crate) fn expire(txn: &mut Txn, meta: &mut stored::Meta, now: u64) -> io::Result<()> {
    for _ in 0..EXPIRIES_AT_A_TIME {
        if meta.retry_records == 0 || meta.next_retry_expiry > now {
            break;
        }
        // Scanning from the last expiry time skips the tombstones of the rows that were deleted before it.
        let start = keys::retry_expiry(meta.next_retry_expiry, &[]);
        let end = prefix_end(keys::RETRY_EXPIRIES);
        let Some((key, _)) = txn.scan(&start, &end).next().transpose()? else { break };
        let Some((time, client)) = key[keys::RETRY_EXPIRIES.len()..].split_first_chunk() else { break };
        meta.next_retry_expiry = u64::from_be_bytes(*time);
        if meta.next_retry_expiry > now {
            break;
        }
        txn.delete(key.clone());
        let record: stored::Retry = decode(txn.get(&keys::retry(client))?.unwrap_or_default())?;
        if record.unix_millis + KEEP_MS > now {
            txn.put(keys::retry_expiry(record.unix_millis + KEEP_MS, client), Vec::new());
        } else {
            txn.delete(keys::retry(client));
            meta.retry_records -= 1;
        }
    }
    Ok(())
}
