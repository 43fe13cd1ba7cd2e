//! The group's state with the changes that are not committed yet, and the entries that are made of them.

use std::{collections::VecDeque, io, mem, sync::Arc};

use prost::Message;
use shardwright_host::{Bug, blocking, offload_if_large};
use shardwright_redis::data::{rebase, reserve_objects};
use shardwright_replica::{Changes, Level, Txn, View};

use super::{result::Done, run::Basis};
use crate::{
    job::{Job, Outcome},
    machine::{Answer, Snapshot, State, once, rows_of_entry},
    pb::{self, command::Kind},
};

/// What the next entry may rely on.
#[derive(Clone, Copy)]
pub(super) struct Footing {
    pub level: Level,
    /// At level 2: the term in which this executor is the only writer.
    pub term: u64,
    /// From level 3: the id of its last entry.
    pub head: u64,
}

impl Footing {
    /// At level 2 the log holds the commands that wrote, and each replica runs them again. Nothing ties such an entry to
    /// the one before it, so there is one at a time.
    pub fn logs_commands(&self) -> bool {
        self.level < Level::THREE
    }

    pub fn holds(&self, snapshot: &Snapshot, term: u64) -> bool {
        if self.logs_commands() {
            term == self.term
        } else {
            snapshot.state.head.is_some_and(|it| it.id == self.head)
        }
    }
}

pub(super) struct Draft {
    pub footing: Footing,
    pub state: Arc<State>,
    pub now: u64,
    /// The entries that are not known to be applied, by id, oldest first.
    proposed: VecDeque<(u64, Arc<Changes>)>,
    /// The committed rows, with those entries.
    below: View,
    /// For the next entry.
    open: Arc<Changes>,
    requests: Vec<pb::Request>,
    /// It fills a staged copy. Replicas may have other rows there than this node, so no row can be logged as an edit.
    fills_a_copy: bool,
    /// Roughly the size of the next entry.
    pub bytes: usize,
}

/// Changes that are ready for [`Draft::keep`].
pub(super) struct Step {
    pub changes: Changes,
    bytes: usize,
}

impl From<Txn> for Step {
    fn from(txn: Txn) -> Self {
        Self { bytes: txn.changed_bytes(), changes: txn.into_changes() }
    }
}

/// Runs work on so many rows: in place, unless that would hold up heartbeats.
fn offload_if_many<T>(rows: usize, work: impl FnOnce() -> T) -> T {
    if rows > 8192 { blocking(work) } else { work() }
}

impl Draft {
    pub fn new(footing: Footing, snapshot: &Snapshot) -> Self {
        Self {
            footing,
            state: snapshot.state.clone().into(),
            now: snapshot.unix_millis,
            proposed: VecDeque::new(),
            below: snapshot.rows.clone(),
            open: Arc::default(),
            requests: Vec::new(),
            fills_a_copy: false,
            bytes: 0,
        }
    }

    fn rows(&self) -> View {
        self.open.clone().over(self.below.clone())
    }

    fn txn(&self) -> Txn {
        Txn::at_level(self.rows(), self.footing.level)
    }

    /// What the next job runs on.
    pub fn basis(&self, seed: u64) -> Basis {
        Basis { state: self.state.clone(), rows: self.rows(), level: self.footing.level, now: self.now, seed }
    }

    /// The same for a job that runs beside others, with the changes that make room for it.
    pub fn basis_apart(&self, job: &Job, seed: u64) -> io::Result<(Basis, Step)> {
        let mut txn = self.txn();
        if let Some((areas, _)) = self.state.served_copy(job.request.slot).filter(|_| job.has_writes()) {
            reserve_objects(&mut txn, areas.keys)?;
        }
        Ok((self.basis(seed), txn.into()))
    }

    /// Makes the result of a job that ran on `basis` right for the rows as they are now. The keys that it used must be
    /// the same in both.
    pub fn catch_up(&self, job: &Job, basis: &Basis, done: &mut Done) -> io::Result<()> {
        if let Some(once) = &job.request.once
            && let Some(reply) = once::recall(&mut self.txn(), done.areas, self.now, once, &job.request.args)?
        {
            *done = Done::recalled(done.areas, reply);
        }
        if done.changes.is_empty() {
            return Ok(());
        }
        rebase(&mut done.changes, done.areas.keys, self.state.is_standalone(), &*basis.rows, &*self.rows())
    }

    /// Completes a job with what only the executor may do: a flush of all keys, and the record for a retry.
    pub fn conclude(&mut self, job: &Job, mut done: Done) -> io::Result<(Step, Outcome)> {
        let (request, mut retry) = (&job.request, None);
        let once = request.once.as_ref().filter(|_| !done.is_recalled);
        if done.flushes || once.is_some() {
            let mut txn = self.txn();
            if done.flushes {
                done.outcome.reply = Arc::make_mut(&mut self.state).flush_all(&mut txn, self.now)?;
            }
            if let Some(once) = once {
                offload_if_large(done.outcome.reply.size(), || {
                    let record = retry.insert(once::record(once, &request.args, &done.outcome.reply));
                    once::remember(&mut txn, done.areas, self.now, once, record)
                })?;
            }
            done.bytes += txn.changed_bytes();
            done.changes.extend(txn.into_changes());
        }
        if self.footing.logs_commands() {
            let effects =
                pb::Effects { term: self.footing.term, area: done.areas.keys, retry, ..done.effects };
            self.bytes += effects.encoded_len();
            let (slot, once, effects) = (request.slot, once.cloned(), Some(Box::new(effects)));
            self.requests.push(if done.flushes {
                request.clone()
            } else {
                pb::Request { slot, once, effects, ..Default::default() }
            });
        }
        Ok((Step { changes: done.changes, bytes: done.bytes }, done.outcome))
    }

    /// Does the group's own work.
    ///
    /// A freeze changes this draft's state at once. So every write before it is in the same entry or an earlier one, and
    /// is copied with the shard, and every job after it finds that the shard is not served.
    pub fn obey(&mut self, kind: Kind) -> io::Result<(Step, Answer)> {
        let (mut txn, mut state) = (self.txn(), State::clone(&self.state));
        let step = if let Kind::Transition(transition) = &kind { transition.step.as_ref() } else { None };
        let freezes = matches!(step, Some(pb::transition::Step::Freeze(_)));
        self.fills_a_copy |= matches!(step, Some(pb::transition::Step::Fill(_)));
        let answer = state.obey(&mut txn, self.now, kind)?;
        Bug::WriteAfterFreeze.skips_if(freezes, || self.state = state.into());
        Ok((txn.into(), answer))
    }

    pub fn keep(&mut self, Step { changes, bytes }: Step) {
        if !changes.is_empty() {
            self.bytes += bytes;
            // It is copied only if a slow job runs on it.
            offload_if_many(changes.rows.len(), || Arc::make_mut(&mut self.open).extend(changes));
        }
    }

    /// Gives the entry for all that was kept since the last one.
    pub fn seal(&mut self) -> Kind {
        self.bytes = 0;
        let open = mem::take(&mut self.open);
        if self.footing.logs_commands() {
            return Kind::Requests(pb::Requests { requests: mem::take(&mut self.requests) });
        }
        let before = (!mem::take(&mut self.fills_a_copy)).then_some(&*self.below);
        let rows = offload_if_many(open.rows.len(), || rows_of_entry(&open, before));
        let builds_on = self.footing.head;
        self.footing.head += 1;
        self.below = open.clone().over(self.below.clone());
        self.proposed.push_back((self.footing.head, open));
        Kind::Changes(pb::RowChanges { id: self.footing.head, builds_on, unix_millis: self.now, ..rows })
    }

    /// Lets go of the entries that `snapshot` has.
    pub fn advance(&mut self, snapshot: &Snapshot) {
        if self.footing.logs_commands() {
            *self = Self::new(self.footing, snapshot);
        }
        // Rows that anyone else has changed do not go together with these entries, which are about to be skipped.
        let is_head = |(id, _): &_| snapshot.state.head.is_some_and(|head| head.id == *id);
        if let Some(last) = self.proposed.iter().position(is_head) {
            self.proposed.drain(..=last);
            self.below = self
                .proposed
                .iter()
                .fold(snapshot.rows.clone(), |below, (_, entry)| entry.clone().over(below));
        }
    }
}
