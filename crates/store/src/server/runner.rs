//! Runs jobs on this node, which leads and serves their keys.
//!
//! A batch with a write becomes one command in the Raft log, and a batch of reads shares one read barrier.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use shardwright_replica::{Txn, WriteError};
use tokio::time::Instant;

use crate::{
    job::{Access, Attempt, Job, Outcome, batch_len},
    machine::{self, Answer, BATCH_REPLY_BYTES, Executed, Moment, State},
    node::StoreNode,
    pb::{self, command::Kind},
    pubsub::Hub,
    resp::Reply,
    scripts::Scripts,
};

const OVERLOADED: &str = "ERR too many writes are waiting; this one was not applied";

pub(super) struct Runner {
    node: Arc<StoreNode>,
    pub scripts: Scripts,
}

impl Runner {
    pub fn new(node: Arc<StoreNode>, hub: Arc<Hub>) -> Self {
        Self { scripts: Scripts::new(node.clone(), hub), node }
    }

    /// Runs the batch at the front of `jobs`. Nothing is run if this node has lost its leadership or the shard.
    pub async fn run(&self, jobs: &[Job]) -> Attempt {
        let batch = &jobs[..batch_len(jobs)];
        if batch.last().is_some_and(Job::may_write) {
            *self.node.last_client_write.lock() = Some(Instant::now());
        }
        let attempt = match batch.last().map(|job| job.access) {
            None => Attempt::NOT_RUN,
            Some(Access::Script) => Box::pin(self.scripts.run(batch)).await,
            Some(Access::Write) => self.write(batch).await,
            Some(_) => Attempt::Ran(self.read(batch).await),
        };
        if let Attempt::Ran(outcomes) = &attempt {
            batch[..outcomes.len()]
                .iter()
                .for_each(|job| _ = self.node.commands_run[usize::from(job.slot())].fetch_add(1, Relaxed));
        }
        attempt
    }

    /// Logs the batch, with any reads that lie between its writes.
    async fn write(&self, batch: &[Job]) -> Attempt {
        let requests = batch.iter().map(|job| job.request.clone()).collect();
        let _admitted = self.scripts.admit_write().await;
        let replies = match self.node.write(Kind::Requests(pb::Requests { requests })).await {
            Ok(Answer::Replies(replies)) => {
                return Attempt::Ran(
                    replies.into_iter().map(|(reply, took)| Outcome { took, ..reply.into() }).collect(),
                );
            }
            Err(WriteError::NotLeader) => Vec::new(),
            Err(WriteError::LevelTooLow(error)) => vec![Reply::Error(format!("ERR {error}")); batch.len()],
            // An earlier attempt may have been applied, so its sender tries again.
            Err(WriteError::Overloaded)
                if batch[0].request.once.as_ref().is_some_and(|once| once.internal) =>
            {
                Vec::new()
            }
            Err(WriteError::Overloaded) => vec![Reply::error(OVERLOADED); batch.len()],
            _ => return Attempt::Unknown,
        };
        Attempt::Ran(replies.into_iter().map(Outcome::from).collect())
    }

    /// Answers the batch from one snapshot.
    async fn read(&self, batch: &[Job]) -> Vec<Outcome> {
        let (level, seed) = (self.node.replica.level(), self.node.seed());
        let look = |snapshot: Arc<machine::Snapshot>, local_now| {
            let moment = Moment { now: snapshot.unix_millis, local_now, seed };
            self.node.replica.read(snapshot.rows.clone(), batch, move |rows, batch| {
                read_batch(&snapshot.state, Txn::at_level(rows, level), moment, batch)
            })
        };
        self.node.read(look).await.unwrap_or_default()
    }
}

/// Gives `None` if a key has expired by the node's clock but not yet by the log's time. See [`StoreNode::read`].
fn read_batch(
    state: &State,
    mut txn: Txn,
    mut moment: Moment,
    batch: &[Job],
) -> io::Result<Option<Vec<Outcome>>> {
    let mut outcomes = Vec::with_capacity(batch.len());
    let mut reply_bytes = 0;
    for Job { request, access, .. } in batch {
        moment.seed = moment.seed.wrapping_add(1);
        let started = Instant::now();
        let executed = match access {
            Access::Watch => machine::watch(state, &mut txn, moment, request)?
                .map(|it| it.map(|watches| Outcome { watches, ..Reply::OK.into() })),
            Access::StreamIds => {
                machine::stream_ids(state, &mut txn, moment, request)?.map(|it| it.map(Outcome::from))
            }
            _ => machine::run(state, &mut txn, moment, request)?.map(|it| it.map(Outcome::from)),
        };
        let Some(Executed { result, needs_later_time }) = executed else { break };
        if needs_later_time {
            return Ok(None);
        }
        reply_bytes += result.reply.size();
        outcomes.push(Outcome { took: started.elapsed(), ..result });
        if reply_bytes >= BATCH_REPLY_BYTES {
            break;
        }
    }
    Ok(Some(outcomes))
}
