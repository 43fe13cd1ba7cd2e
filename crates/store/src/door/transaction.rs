//! MULTI, EXEC and ONCE: commands that turn others into one request.

use bytes::Bytes;
use shardwright_placement::keys::slot_of_key;

use super::{
    jobs::{Effect, Job},
    routing::Way,
    session::Session,
    shared::Door,
};
use crate::{
    commands::table::{self, Local, Run, Spec},
    limits::{ARGUMENT_OVERHEAD_BYTES, MAX_COMMAND_BYTES, MAX_KEY_BYTES},
    pb::{self, transaction::Call},
    resp::{self, Reply},
};

const MAX_CLIENT_ID_BYTES: usize = 256;

/// The one slot that all of `keys` are in, if there are any.
pub(super) fn common_slot<'a>(keys: impl Iterator<Item = &'a Bytes>) -> Result<Option<u16>, Reply> {
    let mut common = None;
    for key in keys {
        if key.len() > MAX_KEY_BYTES {
            return Err(Reply::error("ERR a key is larger than the limit of 16 KiB"));
        }
        let slot = slot_of_key(key);
        if *common.get_or_insert(slot) != slot {
            return Err(Reply::error("CROSSSLOT Keys in request don't hash to the same slot"));
        }
    }
    Ok(common)
}

/// `ONCE client number COMMAND ARG…`
pub(super) fn once(mut args: Vec<Bytes>) -> Result<Job, Reply> {
    let inner = args.split_off(3);
    let number = resp::integer(&args[2]).and_then(|number| u64::try_from(number).ok());
    let number = number
        .ok_or_else(|| Reply::error("ERR the request number of ONCE must be an integer, 0 or higher"))?;
    if args[1].len() > MAX_CLIENT_ID_BYTES {
        return Err(Reply::Error(format!(
            "ERR the client id of ONCE may be up to {MAX_CLIENT_ID_BYTES} bytes"
        )));
    }
    let spec = table::resolve(&inner).map_err(Reply::Error)?;
    let (Run::Read(_) | Run::Write(_), Some(slot)) = (spec.run, common_slot(spec.keys.of(&inner))?) else {
        return Err(Reply::error("ERR ONCE takes a command that reads or writes keys"));
    };
    let mut job = Job::new(slot, inner, Effect::Writes);
    job.request.once = Some(pb::Once { client: args.swap_remove(1), number });
    Ok(job)
}

impl Door {
    /// Adds a command to the open transaction.
    pub(super) fn queue(
        &self,
        session: &mut Session,
        spec: &'static Spec,
        args: Vec<Bytes>,
    ) -> Result<(), Reply> {
        if matches!(spec.run, Run::Group(_) | Run::Control(_) | Run::Local(Local::Hello | Local::Auth)) {
            return Err(Reply::Error(format!(
                "ERR Command '{}' not allowed inside a transaction",
                spec.name
            )));
        }
        let slot = common_slot(spec.keys.of(&args))?;
        if let Some(Way::Moved(moved)) = slot.map(|slot| self.way(session, &self.published.latest(), slot)) {
            session.turned_away.extend(slot.map(|slot| (slot, moved.clone())));
            return Err(moved);
        }
        let queued = session.queued.get_or_insert_default();
        let bytes = queued.bytes + args.iter().map(|arg| arg.len() + ARGUMENT_OVERHEAD_BYTES).sum::<usize>();
        if bytes + session.watched.bytes > MAX_COMMAND_BYTES {
            return Err(Reply::error("ERR the transaction is larger than the limit of 64 MiB"));
        }
        queued.bytes = bytes;
        queued.commands.push((spec, args));
        Ok(())
    }

    /// The open transaction as a job; or its reply, if it needs no data or must not run.
    pub(super) fn exec(&self, session: &mut Session) -> Result<Job, Reply> {
        let queued = session.queued.take().ok_or_else(|| Reply::error("ERR EXEC without MULTI"))?;
        let watches: Vec<_> = std::mem::take(&mut session.watched).keys.into_values().collect();
        let keys = queued.commands.iter().flat_map(|(spec, args)| spec.keys.of(args));
        let slot = common_slot(keys.chain(watches.iter().map(|watch| &watch.key)))?;
        if queued.spoilt {
            return Err(Reply::error("EXECABORT Transaction discarded because of previous errors."));
        }
        let (mut job, mut calls) = (Job::new(slot.unwrap_or(0), Vec::new(), Effect::Reads), Vec::new());
        for (place, (spec, args)) in queued.commands.into_iter().enumerate() {
            match spec.run {
                Run::Local(local) => job.local_replies.push((place, self.local(session, local, &args))),
                run => {
                    job.effect = if matches!(run, Run::Write(_)) { Effect::Writes } else { job.effect };
                    calls.push(Call { args });
                }
            }
        }
        if slot.is_none() {
            return Err(Reply::Array(job.local_replies.into_iter().map(|(_, reply)| reply).collect()));
        }
        job.request.transaction = Some(pb::Transaction { calls, watches });
        Ok(job)
    }
}
