//! Runs one job on a snapshot, within its limits. That changes nothing, so it can be given up at any point.

use std::{
    io::ErrorKind,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use shardwright_host::has_other_threads;
use shardwright_redis::{
    commands::keyspace::empties_all_databases,
    limits::{MAX_CHANGED_BYTES, MAX_REPLY_BYTES, MAX_STORED_REPLY_BYTES, PANICKED},
    lua::{self, KillSwitch, Stop},
    resp::Reply,
};
use shardwright_replica::{Exceeded, Level, Limits, Txn, View};

use super::{
    calls::Calls,
    result::{Abort, Done, Halt},
    surroundings::Surroundings,
    tracked::Tracked,
};
use crate::{
    counters::Counters,
    job::{Access, Job},
    machine::{Moment, State, once},
    pb::Areas,
};

/// The work that a job may do while others wait behind it, which takes a few milliseconds. See [`Limits::work`].
pub const QUICK_WORK: u64 = 4096;
const QUICK_STEPS: u64 = 200_000;
const QUICK_REPLY_BYTES: usize = 1 << 20;
const SCRIPT_TIME: Duration = Duration::from_secs(5);
const COMMAND_TIME: Duration = Duration::from_secs(10);

const TOO_LONG: &str =
    "ERR the command ran for longer than the limit of 10 seconds, and wrote nothing; do the work in parts";
const TOO_MANY_CHANGES: &str =
    "ERR the command would change more than the limit of 128 MiB, and wrote nothing; do the work in parts";
const REPLY_NOT_STORED: &str = "ERR the reply would be larger than the limit of 64 MiB for a write that can be retried, and nothing was written";

/// What a job runs on.
#[derive(Clone)]
pub(crate) struct Basis {
    pub state: Arc<State>,
    pub rows: View,
    pub level: Level,
    pub now: u64,
    pub seed: u64,
}

pub(crate) enum Allowance {
    /// Others wait behind it.
    Quick { work: u64, may_read_disk: bool },
    /// Up to the stated limits, or until SCRIPT KILL.
    Full(KillSwitch),
}

impl Basis {
    pub fn run(&self, surroundings: &Surroundings, job: &Job, allowance: &Allowance) -> Result<Done, Halt> {
        let started = tokio::time::Instant::now();
        let (areas, epoch) = match self.state.served_copy(job.request.slot) {
            _ if job.is_keyless => Default::default(),
            copy => copy.ok_or(Halt::NotServed)?,
        };
        let tracked = match allowance {
            Allowance::Quick { may_read_disk: true, .. } => None,
            Allowance::Quick { .. } => Some(Arc::new(Tracked::InMemory(self.rows.clone(), OnceLock::new()))),
            Allowance::Full(_) => Some(Arc::new(Tracked::Noting(self.rows.clone(), Mutex::default()))),
        };
        let rows = tracked.clone().map_or_else(|| self.rows.clone(), |tracked| tracked as View);
        let (limits, script_limits, reply_room) = allowance.limits(job);
        let mut txn = Txn::at_level(rows, self.level).limited(limits);
        let moment = Moment { reply_room, ..Moment::at(self.now, self.seed) };
        let attempt = || self.attempt(surroundings, job, &mut txn, (areas, epoch), moment, script_limits);
        let result = catch_unwind(AssertUnwindSafe(attempt)).unwrap_or(Err(Abort::Refused(PANICKED)));

        if let Some(row) = tracked.as_ref().and_then(|it| it.missed()) {
            return Err(Halt::NeedsDisk(row));
        }
        let is_quick = matches!(allowance, Allowance::Quick { .. });
        let refusal = match (txn.exceeded(), result) {
            (None, Ok(mut done)) => {
                done.outcome.took = started.elapsed();
                done.keys.extend(&tracked.map(|it| it.take_keys()).unwrap_or_default());
                return Ok(Done { bytes: txn.changed_bytes(), changes: txn.into_changes(), ..done });
            }
            (Some(_), _) | (_, Err(Abort::Stopped(_))) if is_quick => return Err(Halt::NeedsFullAllowance),
            (Some(Exceeded::Changes), _) => TOO_MANY_CHANGES,
            (Some(_), _) if job.access == Access::Script => surroundings.stopped(Stop::Time),
            (Some(_), _) => TOO_LONG,
            (_, Err(Abort::Stopped(stop))) => surroundings.stopped(stop),
            (_, Err(Abort::Refused(error))) => error,
            (_, Err(Abort::NeedsSlot(slot))) => return Err(Halt::NeedsSlot(slot)),
            (_, Err(Abort::Failed(error))) if is_quick && error.kind() == ErrorKind::OutOfMemory => {
                return Err(Halt::NeedsFullAllowance);
            }
            (_, Err(Abort::Failed(error))) => return Err(Halt::Fault(error)),
        };
        let Counters { panicked_commands, stopped_commands, .. } = &surroundings.counters;
        (if refusal == PANICKED { panicked_commands } else { stopped_commands }).inc();
        let mut done = Done::without_changes(areas, Reply::error(refusal));
        done.outcome.took = started.elapsed();
        Ok(done)
    }

    /// Leaves the changes in `txn`.
    fn attempt(
        &self,
        surroundings: &Surroundings,
        job: &Job,
        txn: &mut Txn,
        (areas, epoch): (Areas, u64),
        moment: Moment,
        limits: lua::Limits,
    ) -> Result<Done, Abort> {
        let request = &job.request;
        txn.spend(job.calls().flatten().map(|arg| arg.len() as u64 + 256).sum::<u64>() >> 10)?;
        if let Some(once) = &request.once
            && let Some(reply) = once::recall(txn, areas, self.now, once, &request.args)?
        {
            return Ok(Done::recalled(areas, reply));
        }
        if job.has_left.as_ref().is_some_and(|it| it.load(Relaxed)) {
            return Ok(Done::without_changes(areas, Reply::NullArray));
        }
        if self.state.is_standalone()
            && empties_all_databases(txn, areas.keys, request.slot as u8, &request.args)?
        {
            let mut done = Done { flushes: true, ..Done::without_changes(areas, Reply::OK) };
            done.keys.is_all = true;
            return Ok(done);
        }
        let space = self.state.keyspace(txn, areas, request.slot, moment);
        let mut calls = Calls::new(surroundings, &self.state, space, job, limits);
        let reply = calls.request(request, (epoch, areas.keys))?;
        // A standalone follower would have sent it with a ticket, and every node is to answer alike.
        if (request.once.is_some() || self.state.is_standalone()) && reply.size() > MAX_STORED_REPLY_BYTES {
            return Err(Abort::Refused(REPLY_NOT_STORED));
        }
        let mut done = Done::without_changes(areas, reply);
        calls.finish(&mut done);
        Ok(done)
    }
}

impl Allowance {
    /// On its rows, on its scripts, and on the memory for its reply.
    fn limits(&self, job: &Job) -> (Limits, lua::Limits, usize) {
        let (work, steps, deadline, killed, reply_room) = match self {
            Self::Quick { work, .. } => (*work, QUICK_STEPS, None, None, QUICK_REPLY_BYTES),
            Self::Full(killed) => {
                let time = if job.access == Access::Script { SCRIPT_TIME } else { COMMAND_TIME };
                // The simulator has no real time.
                let deadline = has_other_threads().then(|| Instant::now() + time);
                (u64::MAX, u64::MAX, deadline, Some(killed.clone()), MAX_REPLY_BYTES)
            }
        };
        (
            Limits { work, deadline, changed_bytes: MAX_CHANGED_BYTES },
            lua::Limits { steps, deadline, killed },
            reply_room,
        )
    }
}
