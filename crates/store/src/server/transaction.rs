//! MULTI, EXEC, WATCH and ONCE: the commands that wrap other commands into one request.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::executor::{Access, Job, common_slot};
use crate::{
    commands::table::{self, Action, Local, Spec},
    limits::{ARGUMENT_OVERHEAD_BYTES, MAX_COMMAND_BYTES},
    pb::{self, transaction::Call},
    resp::{self, Reply},
};

const MAX_CLIENT_ID_BYTES: usize = 256;

/// A connection's watched keys, and the commands that it has queued since MULTI.
#[derive(Default)]
pub(super) struct Transaction {
    /// Present between MULTI and EXEC.
    queued: Option<Vec<(&'static Spec, Vec<Bytes>)>>,
    queued_bytes: usize,
    /// A command was refused since MULTI, so EXEC must not run the others.
    is_aborted: bool,
    watched: BTreeMap<Bytes, pb::Watch>,
    watched_bytes: usize,
}

/// What a connection does about one command.
pub(super) enum Step {
    Run(Job),
    Reply(Reply),
}

impl Transaction {
    pub fn is_open(&self) -> bool {
        self.queued.is_some()
    }

    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.queued_bytes + self.watched_bytes
    }

    pub fn begin(&mut self) {
        self.queued = Some(Vec::new());
    }

    /// Makes EXEC fail, if a transaction is open.
    pub fn abort(&mut self) {
        self.is_aborted = self.is_open();
    }

    pub fn discard(&mut self) -> Result<(), Reply> {
        if !self.is_open() {
            return Err(Reply::error("ERR DISCARD without MULTI"));
        }
        *self = Self::default();
        Ok(())
    }

    /// The job that reads the versions of `keys`, to be passed to [`Self::add_watches`].
    pub fn watch(&self, keys: Vec<Bytes>) -> Result<Job, Reply> {
        if self.watched_bytes > MAX_COMMAND_BYTES {
            return Err(Reply::error("ERR the watched keys are past the limit of 64 MiB"));
        }
        Ok(Job::new(common_slot(keys.iter())?.unwrap_or(0), keys, Access::Watch))
    }

    /// A key that is already watched keeps its first version.
    pub fn add_watches(&mut self, watches: Vec<pb::Watch>) {
        for watch in watches {
            self.watched.entry(watch.key.clone()).or_insert_with(|| {
                self.watched_bytes += watch.key.len() + 4 * ARGUMENT_OVERHEAD_BYTES;
                watch
            });
        }
    }

    pub fn unwatch(&mut self) {
        self.watched.clear();
        self.watched_bytes = 0;
    }

    pub fn queue(&mut self, spec: &'static Spec, args: Vec<Bytes>) -> Result<(), Reply> {
        if matches!(
            spec.action,
            Action::Group(_) | Action::Control(_) | Action::Local(Local::Hello | Local::Auth)
        ) {
            return Err(Reply::Error(format!(
                "ERR Command '{}' not allowed inside a transaction",
                spec.name
            )));
        }
        let bytes = args.iter().map(|arg| arg.len() + ARGUMENT_OVERHEAD_BYTES).sum::<usize>();
        if self.bytes() + bytes > MAX_COMMAND_BYTES {
            return Err(Reply::error("ERR the transaction is larger than the limit of 64 MiB"));
        }
        self.queued_bytes += bytes;
        self.queued.get_or_insert_default().push((spec, args));
        Ok(())
    }

    /// Takes the open transaction for EXEC, and leaves nothing queued or watched.
    pub fn take(&mut self) -> Result<Self, Reply> {
        if self.is_open() { Ok(std::mem::take(self)) } else { Err(Reply::error("ERR EXEC without MULTI")) }
    }

    /// Turns the queued commands into one job. Those that name no key are answered now, by `run_local`.
    pub fn exec(self, mut run_local: impl FnMut(Local, &[Bytes]) -> Reply) -> Result<Step, Reply> {
        let queued = self.queued.unwrap_or_default();
        let keys = queued.iter().flat_map(|(spec, args)| spec.keys.of(args));
        let slot = common_slot(keys.chain(self.watched.keys()))?;
        if self.is_aborted {
            return Err(Reply::error("EXECABORT Transaction discarded because of previous errors."));
        }
        let mut job = Job::new(slot.unwrap_or(0), Vec::new(), Access::Read);
        let mut calls = Vec::new();
        for (place, (spec, args)) in queued.into_iter().enumerate() {
            if matches!(spec.action, Action::Write(_)) {
                job.access = Access::Write;
            }
            match spec.action {
                Action::Local(local) => job.local_replies.push((place, run_local(local, &args))),
                _ => calls.push(Call { args }),
            }
        }
        if slot.is_none() {
            return Ok(Step::Reply(Reply::Array(
                job.local_replies.into_iter().map(|(_, reply)| reply).collect(),
            )));
        }
        job.request.transaction =
            Some(pb::Transaction { calls, watches: self.watched.into_values().collect() });
        Ok(Step::Run(job))
    }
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
    let (Action::Read(_) | Action::Write(_), Some(slot)) = (spec.action, common_slot(spec.keys.of(&inner))?)
    else {
        return Err(Reply::error("ERR ONCE takes a command that reads or writes keys"));
    };
    let mut job = Job::new(slot, inner, Access::Write);
    job.request.once = Some(pb::Once { client: args.swap_remove(1), number });
    Ok(job)
}
