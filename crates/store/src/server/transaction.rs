//! MULTI, EXEC and WATCH: the commands that wrap other commands into one request.

use std::collections::BTreeMap;

use bytes::Bytes;
use shardwright_redis::{
    commands::{
        args::word,
        table::{Action, Local, Spec},
    },
    limits::{ARGUMENT_OVERHEAD_BYTES, MAX_COMMAND_BYTES},
    resp::Reply,
};
use shardwright_replica::Level;

use crate::{
    job::{Access, Job, access_of, common_slot},
    pb::{self, transaction::Call},
};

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

/// A command of a transaction that names no key. The connection runs it once the others have been run.
pub(super) struct LocalCall {
    pub command: Local,
    pub args: Vec<Bytes>,
    /// Its place in the transaction, unless the job has the command too and gives its reply.
    pub place: Option<usize>,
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
    pub fn watch(&self, database: Option<u8>, keys: Vec<Bytes>) -> Result<Job, Reply> {
        if self.watched_bytes > MAX_COMMAND_BYTES {
            return Err(Reply::error("ERR the watched keys are past the limit of 64 MiB"));
        }
        Ok(Job::new(common_slot(database, keys.iter())?.unwrap_or(0), keys, Access::Watch))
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

    /// How many commands are queued, if it is open, and how many keys are watched.
    pub fn counts(&self) -> (Option<usize>, usize) {
        (self.queued.as_ref().map(Vec::len), self.watched.len())
    }

    pub fn unwatch(&mut self) {
        self.watched.clear();
        self.watched_bytes = 0;
    }

    pub fn queue(&mut self, spec: &'static Spec, args: Vec<Bytes>, is_standalone: bool) -> Result<(), Reply> {
        let is_local = matches!(spec.action, Action::Local(local) if !matches!(local, Local::Hello | Local::Auth | Local::Monitor));
        // These would take effect only after the transaction's reads, which a client would then cache for good.
        let is_about_cache = spec.name == "client" && matches!(&*word(&args[1]), "tracking" | "caching");
        if is_about_cache || !is_local && access_of(spec, is_standalone).is_none() {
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

    /// Turns the queued commands into one job, unless the connection runs them all itself.
    pub fn exec(self, database: Option<u8>, level: Level) -> Result<(Option<Job>, Vec<LocalCall>), Reply> {
        let queued = self.queued.unwrap_or_default();
        let keys = queued.iter().flat_map(|(spec, args)| spec.keys.of(args));
        let slot = common_slot(database, keys.chain(self.watched.keys().filter(|_| database.is_none())))?;
        if self.is_aborted {
            return Err(Reply::error("EXECABORT Transaction discarded because of previous errors."));
        }
        let (mut calls, mut local_calls, mut access) = (Vec::new(), Vec::new(), Access::Read);
        // Its messages keep their order only if the executor sends them all.
        let job_publishes =
            level >= Level::THREE && queued.iter().any(|(spec, _)| matches!(spec.action, Action::Eval(_)));
        for (place, (spec, args)) in queued.into_iter().enumerate() {
            if job_publishes && matches!(spec.action, Action::Local(Local::Publish(_))) {
                calls.push(Call { args });
                continue;
            }
            let needed = access_of(spec, database.is_some());
            if let Action::Local(command) = spec.action {
                local_calls.push(LocalCall {
                    command,
                    args: args.clone(),
                    place: needed.is_none().then_some(place),
                });
            }
            if let Some(needed) = needed {
                access = access.max(needed);
                calls.push(Call { args });
            }
        }
        if calls.is_empty() && self.watched.is_empty() {
            return Ok((None, local_calls));
        }
        let mut job = Job::new(slot.unwrap_or(0), Vec::new(), access);
        job.is_keyless = slot.is_none() && access == Access::Script;
        job.request.transaction =
            Some(Box::new(pb::Transaction { calls, watches: self.watched.into_values().collect() }));
        Ok((Some(job), local_calls))
    }
}
