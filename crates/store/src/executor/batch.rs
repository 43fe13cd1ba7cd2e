//! Work on its way through the executor.

use shardwright_redis::{commands::table, data::layout, lua::KillSwitch};
use shardwright_replica::WriteError;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::claims::Keys;
use crate::{
    job::{Attempt, Doubt, Job, Outcome},
    machine::{Answer, BATCH_REPLY_BYTES},
    pb::{Chain, command::Kind},
    submission::Submission,
};

/// A slow job whose keys keep changing under it gets the executor to itself after this many runs.
const SHARED_RUNS: u32 = 3;
const FETCHES: u32 = 4;

pub(super) type CommandReply = oneshot::Sender<Result<Answer, WriteError>>;

pub(super) enum Work {
    Jobs(Batch),
    Command(Box<Kind>, CommandReply),
}

/// Part of one client's pipeline. Its jobs run in order.
pub(super) struct Batch {
    jobs: Vec<Job>,
    outcomes: Vec<Outcome>,
    reply_bytes: usize,
    reply: oneshot::Sender<Attempt>,
    /// How many more times it may leave to fetch rows. After that, one that is still missing is read in place.
    pub fetches_left: u32,
    /// Present once its next job has turned out to be slow.
    pub slow: Option<Slow>,
    /// That job is on another thread.
    pub is_running: bool,
    /// For its next job's reply.
    pub room: Option<OwnedSemaphorePermit>,
}

pub(super) struct Slow {
    pub claim: Keys,
    /// Taken before the job's turn, so that no SCRIPT KILL can miss it.
    pub killed: KillSwitch,
    runs: u32,
}

impl From<Submission> for Work {
    fn from(submission: Submission) -> Self {
        match submission {
            Submission::Command(kind, reply) => Self::Command(kind, reply),
            Submission::Jobs(jobs, reply) => Self::Jobs(Batch {
                outcomes: Vec::with_capacity(jobs.len()),
                jobs,
                reply_bytes: 0,
                reply,
                fetches_left: FETCHES,
                slow: None,
                is_running: false,
                room: None,
            }),
        }
    }
}

impl Work {
    /// Answers work that will not be committed. `chain` is as for [`Batch::fail`].
    pub fn fail(self, chain: Chain) {
        match self {
            Self::Jobs(batch) => batch.fail(chain),
            Self::Command(_, reply) => drop(reply.send(Err(WriteError::NotLeader))),
        }
    }
}

impl Batch {
    /// The jobs that are still to run. It ends early once its replies are large, or nobody waits for them.
    pub fn rest(&self) -> &[Job] {
        if self.reply_bytes >= BATCH_REPLY_BYTES || self.reply.is_closed() {
            &[]
        } else {
            &self.jobs[self.outcomes.len()..]
        }
    }

    /// The first job without an outcome, of which there must be one.
    pub fn next_job(&self) -> &Job {
        &self.jobs[self.outcomes.len()]
    }

    pub fn has_fetched(&self) -> bool {
        self.fetches_left < FETCHES
    }

    pub fn has_outcomes(&self) -> bool {
        !self.outcomes.is_empty()
    }

    /// Records an outcome. A slow job or a reply with room ends the batch, so that the replies so far do not wait for later jobs.
    pub fn add(&mut self, outcome: Outcome) -> usize {
        let (bytes, is_last) = (outcome.reply.size(), self.slow.take().is_some() || self.room.is_some());
        self.reply_bytes += bytes;
        self.outcomes.push(Outcome { room: self.room.take(), ..outcome });
        if is_last {
            self.jobs.truncate(self.outcomes.len());
        }
        bytes
    }

    /// `database` is set in a standalone store.
    pub fn mark_slow(&mut self, database: Option<u8>, killed: KillSwitch, is_alone: bool) {
        let (job, mut claim) = (self.next_job(), Keys::default());
        if job.has_writes() {
            for args in job.calls() {
                let keys = table::find(&args[0]).into_iter().flat_map(|spec| spec.keys.of(args));
                keys.for_each(|key| claim.add(&layout::stored_key(database, key)));
            }
            claim.is_all = is_alone;
        }
        self.slow = Some(Slow { claim, killed, runs: 0 });
    }

    /// Its slow job has to run again, because one of `keys` changed.
    pub fn note_conflict(&mut self, keys: &Keys) {
        if let Some(slow) = &mut self.slow {
            slow.runs += 1;
            slow.claim.extend(keys);
            slow.claim.is_all |= slow.runs >= SHARED_RUNS;
        }
    }

    pub fn answer(self) {
        self.reply.send(Attempt::Ran(self.outcomes)).ok();
    }

    /// The entries before `chain` are committed, and those after it never will be.
    pub fn fail(self, chain: Chain) {
        let is_in_doubt = self.outcomes.iter().any(|it| chain.applied < it.entry && it.entry <= chain.last);
        let doubt = Doubt { chain, outcomes: self.outcomes };
        let attempt = match is_in_doubt {
            true => Attempt::InDoubt(doubt.into()),
            false => Attempt::Ran(doubt.outcomes_through(chain.applied)),
        };
        self.reply.send(attempt).ok();
    }
}
