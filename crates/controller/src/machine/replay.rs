//! Runs an operation that was logged as it was asked for, as all are below feature level 3.
//!
//! Every replica must get the rows and the reply that the release which logged it got. So nothing here has heard from any
//! worker, and `policy` takes no step that is new since level 2 unless it has. The tests in `golden` hold it to that.

use std::{io, sync::Arc};

use shardwright_host::blocking;
use shardwright_proto::stored::{self, decision::Answer, operation::Kind};
use shardwright_replica::{Level, decode};
use xxhash_rust::xxh3::xxh3_64;

use super::command::is_final;
use crate::{
    policy::{Executor, is_heavy, to_reply},
    state::retries,
};

pub(super) fn run(executor: Executor<'_>, command: stored::Command) -> io::Result<stored::Reply> {
    let stored::Command { request, actor, nonce, operation, load_moves, .. } = command;
    let mut executor = Executor { actor: &actor, nonce, load_moves: load_moves.map(Arc::new), ..executor };
    let fingerprint = xxh3_64(&operation);
    if let Some(id) = &request
        && let Some(reply) = retries::look_up(executor.txn, &executor.state.meta, id, fingerprint)?
    {
        return Ok(reply);
    }
    let kind = decode::<stored::Operation>(operation)?.kind;
    let kind = kind.ok_or_else(|| io::Error::other("the log has a command from a newer release"))?;
    let is_attach = matches!(kind, Kind::Attach(_));
    let reply = to_reply(if is_heavy(executor.state, &kind) {
        blocking(|| executor.execute(kind))
    } else {
        executor.execute(kind)
    })?;
    if request.is_some() && (executor.txn.level() < Level::THREE || is_final(is_attach, &reply)) {
        let answer = Answer { request, fingerprint, reply: Some(reply.clone()) };
        retries::record(executor.txn, &mut executor.state.meta, answer, executor.stamp.unix_millis)?;
    }
    Ok(reply)
}
