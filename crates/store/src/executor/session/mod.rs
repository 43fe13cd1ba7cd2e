//! The executor's loop, from when work arrives until there is none left or an entry fails.
//!
//! A job may see changes that are not committed, and that never will be. So its reply is held with the entry that is
//! open when it ends, which commits only if all before it do. That goes for a job that changed nothing too: a read in a
//! transaction, an error, a SETNX that answers 0. Its entry's commit also proves that this node still led, as a read
//! barrier would.

mod away;

use std::{
    collections::{BTreeMap, VecDeque},
    io, mem,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures::{
    FutureExt, StreamExt,
    future::BoxFuture,
    stream::{FuturesOrdered, FuturesUnordered},
};
use shardwright_host::Bug;
use shardwright_redis::resp::Reply;
use shardwright_replica::WriteError;
use tokio::{task::yield_now, time::Instant};

use self::away::Event;
use super::{
    batch::{Batch, CommandReply, Work},
    claims::{Claims, Keys},
    draft::{Draft, Footing, Step},
    result::{Done, Halt},
    run::Allowance,
    surroundings::Surroundings,
};
use crate::{
    machine::{Answer, Snapshot},
    node::StoreNode,
    pb::{Chain, command::Kind, publications::Publication},
    pubsub::Hub,
    submission::Submissions,
};

/// An entry of this size is proposed without waiting for the one before it.
const ENTRY_BYTES: usize = 512 << 10;
/// No job starts while the changes and replies that wait for their commit are this large.
const UNCOMMITTED_BYTES: usize = 32 << 20;
/// With this many batches in it, an entry does not wait for more.
const FULL_ENTRY: usize = 16;
/// How long the executor keeps its thread.
const TIME_SLICE: Duration = Duration::from_millis(2);

const NO_MEMORY_FOR_REPLY: &str =
    "OOM the node's buffers for clients are too full for the reply, and nothing was written; try again";

/// What waits for one entry.
#[derive(Default)]
struct Held {
    batches: Vec<Batch>,
    /// Each with its answer, unless the entry's own is that.
    commands: Vec<(CommandReply, Option<Answer>)>,
    publications: Vec<Publication>,
    /// How many jobs it has, of these batches and of unfinished ones.
    jobs: usize,
    bytes: usize,
}

pub(super) struct Session<'a> {
    node: &'a StoreNode,
    hub: &'a Hub,
    surroundings: &'a Arc<Surroundings>,
    draft: Draft,
    ready: &'a mut VecDeque<Work>,
    /// It waits for a slow job to end.
    parked: VecDeque<Work>,
    claims: Claims,
    /// The batches whose rows are being fetched, whose slow job is running, or whose next reply waits for room.
    away: BTreeMap<u64, Batch>,
    last_away: u64,
    /// The last row that was fetched for a lone job.
    last_fetched: Bytes,
    events: FuturesUnordered<BoxFuture<'a, Event>>,
    open: Held,
    proposed: VecDeque<Held>,
    commits: FuturesOrdered<BoxFuture<'a, Result<Answer, WriteError>>>,
    /// The id of the last entry that has committed.
    committed: u64,
}

impl<'a> Session<'a> {
    pub fn new(
        node: &'a StoreNode,
        hub: &'a Hub,
        surroundings: &'a Arc<Surroundings>,
        footing: Footing,
        snapshot: &Snapshot,
        ready: &'a mut VecDeque<Work>,
    ) -> Self {
        Self {
            node,
            hub,
            surroundings,
            draft: Draft::new(footing, snapshot),
            ready,
            parked: VecDeque::new(),
            claims: Claims::default(),
            away: BTreeMap::new(),
            last_away: 0,
            last_fetched: Bytes::new(),
            events: FuturesUnordered::new(),
            open: Held::default(),
            proposed: VecDeque::new(),
            commits: FuturesOrdered::new(),
            committed: footing.head,
        }
    }

    /// Gives what the next session can rely on, if every entry was committed.
    pub async fn run(mut self, submissions: &mut Submissions) -> Option<Footing> {
        let error = match self.serve(submissions).await {
            Ok(None) => return Some(self.draft.footing),
            Ok(Some(error)) => error,
            Err(fault) => {
                self.node.replica.fail(fault.into());
                WriteError::Unknown
            }
        };
        // Entries that build on one that was never applied are all skipped.
        let sent = if error == WriteError::Unknown { self.proposed.len() as u64 } else { 0 };
        let chain = Chain { applied: self.committed, last: self.committed + sent };
        for held in self.proposed.into_iter().chain([self.open]) {
            held.batches.into_iter().for_each(|batch| batch.fail(chain));
            held.commands.into_iter().for_each(|(reply, _)| drop(reply.send(Err(error))));
        }
        self.away.into_values().for_each(|batch| batch.fail(chain));
        self.parked.into_iter().chain(self.ready.drain(..)).for_each(|work| work.fail(chain));
        None
    }

    /// Ends with the error of the first entry that fails, or with none when there is no work left.
    async fn serve(&mut self, submissions: &mut Submissions) -> io::Result<Option<WriteError>> {
        loop {
            // First, because new work may take all the room that a commit has made.
            while self.has_room()
                && let Some(Some(event)) = self.events.next().now_or_never()
            {
                self.take_back(event)?;
            }
            let is_done = self.run_time_slice(submissions)?;
            if self.proposed.is_empty() && !self.open.is_empty() {
                if is_done && self.open.batches.len() < FULL_ENTRY {
                    // Commands that are already on this node's sockets join in.
                    yield_now().await;
                    self.run_time_slice(submissions)?;
                }
                self.propose();
            }
            if self.proposed.is_empty() && self.away.is_empty() && self.ready.is_empty() {
                return Ok(None);
            }
            let has_room = self.has_room();
            tokio::select! {
                biased;
                Some(result) = self.commits.next() => if let Err(error) = self.settle(result) { return Ok(Some(error)) },
                Some(event) = self.events.next(), if has_room => self.take_back(event)?,
                () = yield_now(), if has_room && !(is_done && self.ready.is_empty()) => {}
                Some(work) = submissions.recv(), if has_room && is_done => self.ready.push_back(work.into()),
            }
        }
    }

    fn has_room(&self) -> bool {
        if self.draft.footing.logs_commands() {
            return self.proposed.is_empty() && self.draft.bytes + self.open.bytes < ENTRY_BYTES;
        }
        self.uncommitted_bytes() < UNCOMMITTED_BYTES
    }

    fn uncommitted_bytes(&self) -> usize {
        self.proposed.iter().chain([&self.open]).map(|held| held.bytes).sum::<usize>() + self.draft.bytes
    }

    /// Takes room for a large reply, if there is some now. Tells whether the reply has all that it needs.
    fn find_reply_room(&self, batch: &mut Batch, done: &Done) -> bool {
        let (memory, bytes) = (&self.node.client_memory, done.outcome.reply.size());
        if batch.room.is_some() || bytes <= memory.small_bytes(self.uncommitted_bytes()) {
            return true;
        }
        batch.room = memory.replies.try_take(bytes);
        batch.room.is_some()
    }

    /// Runs work for a short while. Tells whether none is left that could run now.
    fn run_time_slice(&mut self, submissions: &mut Submissions) -> io::Result<bool> {
        let ends = Instant::now() + TIME_SLICE;
        if !self.claims.has_all() {
            self.draft.now = self.draft.now.max(self.node.replica.now());
        }
        while self.has_room() {
            let Some(work) = self.ready.pop_front().or_else(|| submissions.try_recv().ok().map(Work::from))
            else {
                break;
            };
            match work {
                work if self.claims.has_all() => self.parked.push_back(work),
                Work::Jobs(batch) => self.run_batch(batch, ends, false)?,
                Work::Command(kind, reply) => self.run_command(kind, reply)?,
            }
            if self.draft.bytes >= ENTRY_BYTES && !self.draft.footing.logs_commands() {
                self.propose();
            }
            if Instant::now() >= ends {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn run_command(&mut self, kind: Box<Kind>, reply: CommandReply) -> io::Result<()> {
        if !self.draft.footing.logs_commands() {
            let (step, mut answer) = self.draft.obey(*kind)?;
            self.keep(step);
            if let Answer::Swept(tally, events) = &mut answer {
                self.node.counters.add(*tally);
                self.open.publications.append(events);
            }
            self.open.commands.push((reply, Some(answer)));
        } else if self.open.is_empty() {
            self.open.commands.push((reply, None));
            self.send(*kind);
        } else {
            self.ready.push_front(Work::Command(kind, reply));
            self.propose();
        }
        Ok(())
    }

    fn run_batch(&mut self, mut batch: Batch, turn_ends: Instant, may_read_disk: bool) -> io::Result<()> {
        while let Some(job) = batch.rest().first() {
            if batch.slow.is_some() {
                return self.start_slow(batch);
            }
            let allowance = Allowance::Quick { work: self.node.settings.quick_work, may_read_disk };
            let result = self.draft.basis(self.node.seed()).run(self.surroundings, job, &allowance);
            match result {
                Ok(done) => {
                    let written = (!self.claims.is_empty()).then(|| Keys::written_by(&done.changes));
                    if let Some(keys) = written.filter(|keys| self.claims.meet(keys)) {
                        self.park(batch, &keys);
                        return Ok(());
                    }
                    if !self.find_reply_room(&mut batch, &done) {
                        self.wait_for_reply_room(batch, &done);
                        return Ok(());
                    }
                    self.conclude(&mut batch, done)?;
                }
                Err(Halt::NeedsDisk(row)) => return self.go_to_disk(batch, row, turn_ends),
                Err(Halt::NeedsFullAllowance) => self.mark_slow(&mut batch),
                Err(Halt::NotServed | Halt::NeedsSlot(_)) => break,
                Err(Halt::Fault(error)) => return Err(error),
            }
            if !batch.rest().is_empty() && (!self.has_room() || Instant::now() >= turn_ends) {
                self.ready.push_back(Work::Jobs(batch));
                return Ok(());
            }
        }
        self.hold(batch);
        Ok(())
    }

    fn conclude(&mut self, batch: &mut Batch, mut done: Done) -> io::Result<()> {
        // Its client would be disconnected, and what the write has taken would be lost.
        if !done.changes.is_empty() && !self.node.client_memory.could_hold(done.outcome.reply.size()) {
            done = Done::without_changes(done.areas, Reply::error(NO_MEMORY_FOR_REPLY));
        }
        let is_recalled = done.is_recalled;
        let (step, mut outcome) = self.draft.conclude(batch.next_job(), done)?;
        self.keep(step);
        // Its first run may have, and the client's next message must not pass those.
        outcome.has_published = is_recalled || !outcome.publications.is_empty();
        self.open.bytes += outcome.publications.iter().map(|it| it.payload.len()).sum::<usize>();
        self.open.publications.append(&mut outcome.publications);
        outcome.entry = self.committed + self.proposed.len() as u64 + 1;
        self.open.bytes += batch.add(outcome);
        self.open.jobs += 1;
        Ok(())
    }

    fn keep(&mut self, step: Step) {
        self.claims.note(&step.changes);
        self.draft.keep(step);
    }

    fn hold(&mut self, batch: Batch) {
        let may_answer = Bug::ReplyBeforeCommit.passes(!batch.has_outcomes());
        if may_answer { batch.answer() } else { self.open.batches.push(batch) }
    }

    fn park(&mut self, batch: Batch, keys: &Keys) {
        self.claims.waiting.extend(keys);
        self.parked.push_back(Work::Jobs(batch));
    }

    fn propose(&mut self) {
        if !self.open.is_empty() {
            self.open.bytes += self.draft.bytes;
            let entry = self.draft.seal();
            self.send(entry);
        }
    }

    fn send(&mut self, entry: Kind) {
        if self.open.jobs > 0 {
            *self.node.last_client_write.lock() = Some(Instant::now());
        }
        self.proposed.push_back(mem::take(&mut self.open));
        self.commits.push_back(self.node.replica.write(entry).boxed());
    }

    /// Answers what waited for the oldest entry, if that was applied.
    fn settle(&mut self, result: Result<Answer, WriteError>) -> Result<(), WriteError> {
        let jobs = self.proposed.front().map_or(0, |held| held.jobs);
        let mut answer = match result {
            Ok(Answer::Refused(_)) if !self.draft.footing.logs_commands() => Err(WriteError::NotLeader),
            Ok(Answer::Replies(applied)) if applied.len() < jobs => {
                Err(if applied.is_empty() { WriteError::NotLeader } else { WriteError::Unknown })
            }
            Err(WriteError::Overloaded) => Err(WriteError::NotLeader),
            result => result.map(Some),
        }
        .inspect_err(|_| _ = self.node.counters.failed_entries.inc())?;
        let held = self.proposed.pop_front().unwrap_or_default();
        self.committed += 1;
        self.draft.advance(&self.node.published.latest());
        // Here, and not by each client's connection, so that messages go out in the order of their commits.
        held.publications.into_iter().for_each(|publication| _ = self.hub.publish(publication));
        held.batches.into_iter().for_each(Batch::answer);
        for (reply, own) in held.commands {
            reply.send(Ok(own.or_else(|| answer.take()).unwrap_or(Answer::Done))).ok();
        }
        // Under load a session never ends by itself, so this is where it hears of a new level.
        let is_raised = self.proposed.is_empty() && self.node.replica.level() != self.draft.footing.level;
        if is_raised { Err(WriteError::NotLeader) } else { Ok(()) }
    }
}

impl Held {
    fn is_empty(&self) -> bool {
        self.jobs == 0 && self.batches.is_empty() && self.commands.is_empty()
    }
}
