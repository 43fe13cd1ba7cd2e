//! Runs the commands that name keys.
//!
//! A connection queues such a command as a [`Job`]. Consecutive jobs that this node serves form a batch. A batch with
//! a write becomes one command in the Raft log, and a batch of reads shares one read barrier. The next batch starts
//! only when this one is answered, which is what keeps a pipeline in order.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use prometheus_client::metrics::counter::Counter;
use shardwright_placement::keys::slot_of_key;
use shardwright_replica::{Txn, View, WriteError};

use tokio::time::Instant;

use super::routing::{NO_LEADER, RouteWait, Router, Routing};
use crate::{
    limits::MAX_KEY_BYTES,
    machine::{self, Answer, BATCH_REPLY_BYTES, Executed, Snapshot},
    node::StoreNode,
    pb::{self, command::Kind},
    resp::Reply,
};

const UNKNOWN: &str = "UNKNOWN the write was not confirmed by a quorum, and may or may not have taken effect";
const OVERLOADED: &str = "ERR too many writes are waiting; this one was not applied";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Read,
    /// A read that may take long. It never joins a batch of writes, where it would hold up the whole log.
    Scan,
    Write,
    /// The request's arguments are the keys of a WATCH. Such a job is always alone in its batch.
    Watch,
}

/// One command or one transaction, on keys of one slot.
pub(super) struct Job {
    pub request: pb::Request,
    pub access: Access,
    /// In a transaction: the replies of its commands that name no key, each with its place in the transaction.
    pub local_replies: Vec<(usize, Reply)>,
}

/// The result of one job.
pub(super) enum Outcome {
    Reply(Reply),
    /// The version of each key of a WATCH.
    Watched(Vec<pb::Watch>),
}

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

impl Job {
    pub fn new(slot: u16, args: Vec<Bytes>, access: Access) -> Self {
        let request = pb::Request { slot: slot.into(), args, ..Default::default() };
        Self { request, access, local_replies: Vec::new() }
    }

    fn slot(&self) -> u16 {
        self.request.slot as u16
    }

    /// Puts a transaction's local replies among those that the state machine gave.
    fn complete(self, mut outcome: Outcome) -> Outcome {
        if let Outcome::Reply(Reply::Array(replies)) = &mut outcome
            && !self.local_replies.is_empty()
        {
            let mut logged = std::mem::take(replies).into_iter();
            for (place, local) in self.local_replies {
                replies.extend(logged.by_ref().take(place - replies.len()).chain([local]));
            }
            replies.extend(logged);
        }
        outcome
    }
}

pub(crate) struct Executor {
    node: Arc<StoreNode>,
    pub unknown_outcomes: Counter,
}

impl Executor {
    pub fn new(node: Arc<StoreNode>) -> Self {
        Self { node, unknown_outcomes: Counter::default() }
    }

    /// Takes one batch, of at least one job, off the front of `jobs`, and returns the outcomes of its jobs.
    pub(super) async fn run_batch(
        &self,
        jobs: &mut VecDeque<Job>,
        router: &mut Router,
        wait: &mut RouteWait,
    ) -> Vec<Outcome> {
        let error = loop {
            let (routing, count) = self.next_batch(jobs, router);
            let error_if_late = match routing {
                Routing::Refuse(error) => break error,
                Routing::Wait(error) => error,
                Routing::Here => {
                    let batch = &jobs.make_contiguous()[..count];
                    let before_scan = batch.iter().take_while(|job| job.access != Access::Scan).count();
                    let outcomes =
                        match batch[..before_scan].iter().rposition(|job| job.access == Access::Write) {
                            Some(last_write) => self.write(&batch[..=last_write]).await,
                            None => self.read(batch).await,
                        };
                    if !outcomes.is_empty() {
                        let count = |job: &Job| {
                            _ = self.node.commands_run[usize::from(job.slot())].fetch_add(1, Relaxed)
                        };
                        let answered = jobs.drain(..outcomes.len()).inspect(count);
                        return answered.zip(outcomes).map(|(job, outcome)| job.complete(outcome)).collect();
                    }
                    // Nothing ran: this node has lost its leadership or the shard since the jobs were routed.
                    NO_LEADER
                }
            };
            if !wait.until_change(&self.node).await {
                break Reply::error(error_if_late);
            }
        };
        if let Some(job) = jobs.pop_front() {
            router.note_refusal(job.slot(), &error);
        }
        vec![Outcome::Reply(error)]
    }

    /// Routes the first queued job, and counts how many in a row this node can run.
    fn next_batch(&self, jobs: &VecDeque<Job>, router: &Router) -> (Routing, usize) {
        let snapshot = self.node.published.latest();
        let mut routings = jobs.iter().map(|job| router.route(&self.node, &snapshot.state, job.slot()));
        match routings.next() {
            Some(Routing::Here) => {
                (Routing::Here, 1 + routings.take_while(|it| matches!(it, Routing::Here)).count())
            }
            other => (other.unwrap_or(Routing::Wait(NO_LEADER)), 0),
        }
    }

    /// Logs the batch, with any reads that lie between its writes. Jobs that certainly did not run get no outcome.
    async fn write(&self, batch: &[Job]) -> Vec<Outcome> {
        *self.node.last_client_write.lock() = Some(Instant::now());
        let requests = batch.iter().map(|job| job.request.clone()).collect();
        let replies = match self.node.write(Kind::Requests(pb::Requests { requests })).await {
            Ok(Answer::Replies(replies)) => replies,
            Err(WriteError::NotLeader) => Vec::new(),
            Err(WriteError::LevelTooLow(error)) => vec![Reply::Error(format!("ERR {error}")); batch.len()],
            Err(WriteError::Overloaded) => vec![Reply::error(OVERLOADED); batch.len()],
            _ => {
                self.unknown_outcomes.inc_by(batch.len() as u64);
                vec![Reply::error(UNKNOWN); batch.len()]
            }
        };
        replies.into_iter().map(Outcome::Reply).collect()
    }

    /// Answers the reads at the front of the batch from one snapshot. Jobs that were not run get no outcome.
    async fn read(&self, batch: &[Job]) -> Vec<Outcome> {
        let reads = batch.iter().take_while(|job| job.access != Access::Write);
        let batch: Arc<[_]> = reads.map(|job| (job.request.clone(), job.access)).collect();
        let look = |snapshot: Arc<Snapshot>, local_now| {
            let batch = batch.clone();
            self.node
                .replica
                .read(snapshot.rows.clone(), move |rows| read_batch(&snapshot, rows, local_now, &batch))
        };
        self.node.read(look).await.unwrap_or_default()
    }
}

/// Gives `None` if a key has expired by `local_now` but not yet by the log's time. See [`StoreNode::read`].
fn read_batch(
    snapshot: &Snapshot,
    rows: View,
    local_now: u64,
    batch: &[(pb::Request, Access)],
) -> io::Result<Option<Vec<Outcome>>> {
    let Snapshot { state, unix_millis: now, .. } = snapshot;
    let mut txn = Txn::new(rows);
    let mut outcomes = Vec::with_capacity(batch.len());
    let mut reply_bytes = 0;
    for (request, access) in batch {
        let executed = match access {
            Access::Watch => {
                machine::watch(state, &mut txn, *now, local_now, request)?.map(|it| it.map(Outcome::Watched))
            }
            _ => machine::run(state, &mut txn, *now, local_now, request)?.map(|it| it.map(Outcome::Reply)),
        };
        let Some(Executed { result, needs_later_time }) = executed else { break };
        if needs_later_time {
            return Ok(None);
        }
        if let Outcome::Reply(reply) = &result {
            reply_bytes += reply.size();
        }
        outcomes.push(result);
        if reply_bytes >= BATCH_REPLY_BYTES {
            break;
        }
    }
    Ok(Some(outcomes))
}
