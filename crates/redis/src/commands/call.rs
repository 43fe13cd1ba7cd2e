//! Runs a command, or the commands of a transaction, on a keyspace.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use bytes::Bytes;
use shardwright_rows::{MemoryRows, Txn};

use super::{
    args::SYNTAX,
    table::{self, Spec},
};
use crate::{
    data::{Failure, Keyspace},
    limits::PANICKED,
    resp::Reply,
};

const PASSED_LIMIT: &str =
    "ERR a command passed the limit of 256 MiB on what it holds, and nothing was written";

/// The leader knew the command, so skipping it would make this replica differ.
fn too_new() -> io::Error {
    io::Error::other("the log has a command from a newer release")
}

/// A refusal is a reply. Afterwards the keyspace's `reply_bytes` have grown by the reply's size.
pub fn call(space: &mut Keyspace<'_>, args: &[Bytes]) -> io::Result<Reply> {
    call_resolved(space, table::resolve(args).map_err(|_| too_new())?, args)
}

/// The same, for a caller that has looked the command up.
pub fn call_resolved(space: &mut Keyspace<'_>, spec: &Spec, args: &[Bytes]) -> io::Result<Reply> {
    let (handler, writes) = spec.handler(space.database.is_some()).ok_or_else(too_new)?;
    let (counted, written) = (space.reply_bytes, space.writes());
    space.forget_objects();
    let lookups = (space.tally.hits, space.tally.misses);
    let mut result = catch_unwind(AssertUnwindSafe(|| handler(space, args))).unwrap_or_else(|_| {
        space.spoilt = Some(PANICKED);
        Err(PANICKED.into())
    });
    if matches!(result, Err(Failure::Refused(_))) && space.writes() != written {
        space.spoilt.get_or_insert(PASSED_LIMIT);
    }
    if writes {
        (space.tally.hits, space.tally.misses) = lookups;
    }
    if writes && result.is_ok() {
        space.note_level(spec.level)?;
    }
    if !space.is_replay {
        // What it read to make the reply is gone, and the reply may have one value many times.
        space.reply_bytes = counted;
        result = result.and_then(|reply| {
            let size = reply.size();
            if writes {
                space.reply_bytes += size
            } else {
                space.count_reply_bytes(size as u64)?
            }
            Ok(reply)
        });
        space.reply_bytes = if result.is_ok() { space.reply_bytes } else { counted };
    }
    result.or_else(Failure::into_reply)
}

pub fn call_all<'a>(space: &mut Keyspace<'_>, calls: impl Iterator<Item = &'a [Bytes]>) -> io::Result<Reply> {
    calls.map(|args| call(space, args)).collect::<io::Result<_>>().map(Reply::Array)
}

/// The error for a command whose arguments are so wrong that its keys cannot be found. Any node can give it.
pub fn refusal_without_keys(args: &[Bytes]) -> Reply {
    let mut txn = Txn::new(Arc::new(MemoryRows::default()));
    match call(&mut Keyspace::new(&mut txn, 0, 0), args) {
        Ok(error @ Reply::Error(_)) => error,
        _ => Reply::error(SYNTAX),
    }
}
