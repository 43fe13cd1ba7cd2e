//! Runs jobs on this node, which leads and serves their keys.
//!
//! A batch with a write or a script goes to the executor, and a batch of reads shares one read barrier.

use std::{
    io::{self, ErrorKind},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use shardwright_host::{Task, in_turn};
use shardwright_redis::{limits::MAX_REPLY_BYTES, resp::Reply};
use shardwright_replica::Txn;
use tokio::time::Instant;

use crate::{
    client_memory::SMALL_BYTES,
    executor::{Surroundings, execute},
    job::{Access, Attempt, Job, Outcome, batch_len},
    machine::{self, Executed, Moment, State},
    node::StoreNode,
    pubsub::Hub,
    scripts::Scripts,
    submission::Submissions,
};

/// A read whose reply turns out not to be small waits for room of each of these sizes in turn.
const LARGE_REPLY_BYTES: [usize; 3] = [SMALL_BYTES, 32 << 20, MAX_REPLY_BYTES];

pub(super) struct LocalRunner {
    node: Arc<StoreNode>,
    pub scripts: Scripts,
    _executor: Task,
}

/// What a batch of reads gave.
enum Read {
    Outcomes(Vec<Outcome>),
    /// The first reply is.
    LargerThan(usize),
}

impl LocalRunner {
    pub fn new(node: Arc<StoreNode>, hub: Arc<Hub>, submissions: Submissions) -> Self {
        let (subscribers, disks) = (hub.clone(), node.clone());
        let surroundings = Arc::new(Surroundings {
            interpreters: Default::default(),
            kill_switch: Default::default(),
            counters: node.counters.clone(),
            audience: Box::new(move |publication| subscribers.audience(publication)),
            require_room: Box::new(move || disks.replica.require_room()),
        });
        // Jobs that run one after another, with no socket call between them, find their code in the processor's cache.
        let executor = in_turn(execute(node.clone(), hub, surroundings.clone(), submissions));
        Self { _executor: node.host.task(executor), scripts: Scripts::new(node.clone(), surroundings), node }
    }

    /// Runs the batch at the front of `jobs`. Nothing is run if this node has lost its leadership or the shard.
    pub async fn run(&self, jobs: &[Job]) -> Attempt {
        let batch = &jobs[..batch_len(jobs)];
        let attempt = match batch.last() {
            None => Attempt::NOT_RUN,
            Some(last) if last.access == Access::Script && !Box::pin(self.scripts.prepare(batch)).await => {
                Attempt::NOT_RUN
            }
            Some(last) if last.may_write() => {
                let published = &self.node.published;
                published
                    .outbox
                    .pace(|| published.latest().state.shard_of(last.slot()).unzip().0.unwrap_or(0))
                    .await;
                self.node.executor.jobs(batch.to_vec()).await
            }
            Some(_) => Attempt::Ran(match self.read(batch, None).await {
                Read::Outcomes(outcomes) => outcomes,
                Read::LargerThan(tried) => Box::pin(self.read_large(&batch[..1], tried)).await,
            }),
        };
        if let Attempt::Ran(outcomes) = &attempt {
            for (job, outcome) in batch.iter().zip(outcomes).filter(|(job, _)| job.access != Access::DryRun) {
                self.node.commands_run[usize::from(job.slot())].fetch_add(1, Relaxed);
                self.node.counters.add(outcome.tally);
                if outcome.tally.left_to_sweep > 0 {
                    self.node.left_to_sweep.fetch_add(outcome.tally.left_to_sweep, Relaxed);
                }
            }
        }
        attempt
    }

    /// The reply takes its room along, for its connection to release.
    async fn read_large(&self, job: &[Job], tried: usize) -> Vec<Outcome> {
        for bytes in LARGE_REPLY_BYTES.into_iter().filter(|&bytes| bytes > tried) {
            let mut room = self.node.client_memory.replies.take(bytes).await;
            if let Read::Outcomes(mut outcomes) = self.read(job, Some(bytes)).await {
                outcomes
                    .iter_mut()
                    .for_each(|it| it.room = room.split(it.reply.size().min(room.num_permits())));
                return outcomes;
            }
        }
        Vec::new()
    }

    /// Answers the batch from one snapshot, as far as its replies fit in `room`, or need none.
    async fn read(&self, batch: &[Job], room: Option<usize>) -> Read {
        let (level, seed) = (self.node.replica.level(), self.node.seed());
        let look = |snapshot: Arc<machine::Snapshot>, local_now| {
            let reply_room = room.unwrap_or_else(|| self.node.client_memory.small_bytes(0));
            let moment = Moment { local_now, reply_room, ..Moment::at(snapshot.unix_millis, seed) };
            self.node.replica.read(snapshot.rows.clone(), batch, move |rows, batch| {
                read_batch(&snapshot.state, Txn::at_level(rows, level), moment, batch)
            })
        };
        self.node.read(look).await.unwrap_or(Read::Outcomes(Vec::new()))
    }
}

/// Gives `None` if a key has expired by the node's clock but not yet by the log's time. See [`StoreNode::read`].
fn read_batch(state: &State, mut txn: Txn, mut moment: Moment, batch: &[Job]) -> io::Result<Option<Read>> {
    let mut outcomes = Vec::with_capacity(batch.len());
    let mut reply_bytes = 0;
    for Job { request, access, .. } in batch {
        moment.seed = moment.seed.wrapping_add(1);
        let started = Instant::now();
        let executed = match access {
            Access::Watch => machine::watch(state, &mut txn, moment, request)
                .map(|it| it.map(|it| it.map(|watches| Outcome { watches, ..Reply::OK.into() }))),
            Access::StreamIds => machine::stream_ids(state, &mut txn, moment, request).map(as_outcome),
            _ => machine::run(state, &mut txn, moment, request).map(as_outcome),
        };
        let Executed { result, needs_later_time, tally } = match executed {
            Ok(Some(executed)) => executed,
            Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
            Err(_) if outcomes.is_empty() => return Ok(Some(Read::LargerThan(moment.reply_room))),
            _ => break,
        };
        if needs_later_time {
            return Ok(None);
        }
        reply_bytes += result.reply.size();
        outcomes.push(Outcome { took: started.elapsed(), tally, ..result });
        if reply_bytes >= moment.reply_room {
            break;
        }
    }
    Ok(Some(Read::Outcomes(outcomes)))
}

fn as_outcome(executed: Option<Executed<Reply>>) -> Option<Executed<Outcome>> {
    executed.map(|it| it.map(Outcome::from))
}
