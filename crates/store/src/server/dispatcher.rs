//! Takes a connection's jobs to where they run.
//!
//! Consecutive jobs form a batch. The next batch starts only when this one is answered, which is what keeps a pipeline
//! in order. In a cluster a job runs on this node or is redirected. In a standalone store it goes to the leader.

use std::{
    collections::VecDeque,
    iter,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use shardwright_redis::resp::Reply;
use shardwright_replica::Level;
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, timeout_at},
};

use super::{
    local::LocalRunner,
    retrier::Retrier,
    routing::{NO_LEADER, RouteWait, Router, Routing, unknown_outcome},
};
use crate::{
    job::{Access, Attempt, Job, Outcome, batch_len},
    node::StoreNode,
    pb::{self, forwarded},
    pubsub::Hub,
    scripts::Scripts,
    submission::Submissions,
};

/// The answer to a call from another node takes no further reply once it is this large.
const CALL_REPLY_BYTES: usize = 48 << 20;
/// The least that a call waits for its other batches, once one has ended.
const STRAGGLER_TIME: Duration = Duration::from_millis(20);

type WithRoom<T> = (T, Option<OwnedSemaphorePermit>);

pub(crate) struct Dispatcher {
    node: Arc<StoreNode>,
    hub: Arc<Hub>,
    local: Arc<LocalRunner>,
    pub(super) retrier: Arc<Retrier>,
}

impl Dispatcher {
    pub fn new(node: Arc<StoreNode>, hub: Arc<Hub>, submissions: Submissions) -> Self {
        let local = Arc::new(LocalRunner::new(node.clone(), hub.clone(), submissions));
        Self { retrier: Arc::new(Retrier::new(node.clone(), local.clone())), local, hub, node }
    }

    pub fn scripts(&self) -> &Scripts {
        &self.local.scripts
    }

    /// Gives the outcomes of one or more jobs at the front of `jobs`.
    pub(super) async fn run_batch(
        &self,
        jobs: &mut VecDeque<Job>,
        router: &mut Router,
        wait: &mut RouteWait,
    ) -> Vec<Outcome> {
        let jobs = jobs.make_contiguous();
        if self.node.settings.standalone {
            // The leader sends out what a script publishes, and that must not pass the client's earlier messages.
            if jobs[0].access == Access::Script && !self.node.replica.status().is_leader() {
                Box::pin(self.hub.links.flushed()).await;
            }
            return self.retrier.run(jobs, wait).await;
        }
        if jobs[0].is_keyless {
            match Box::pin(self.scripts().run_keyless(&jobs[0])).await {
                Ok(outcome) => return vec![outcome],
                Err(slot) => (jobs[0].request.slot, jobs[0].is_keyless) = (slot.into(), false),
            }
        }
        let error = loop {
            let (routing, count) = self.served_here(jobs, router);
            let error_if_late = match routing {
                Routing::Refuse(error) => break error,
                Routing::Elsewhere(peer) => break peer.redirect(jobs[0].slot()),
                Routing::Wait(error) => error,
                Routing::Here => match self.local.run(&jobs[..count]).await {
                    Attempt::Unknown | Attempt::InDoubt(_) => {
                        return (0..batch_len(&jobs[..count])).map(|_| unknown_outcome(&self.node)).collect();
                    }
                    Attempt::Ran(outcomes) if outcomes.is_empty() => NO_LEADER,
                    Attempt::Ran(outcomes) => return outcomes,
                },
            };
            if !wait.until_change(&self.node).await {
                break Reply::error(error_if_late);
            }
        };
        router.note_refusal(jobs[0].slot(), &error);
        vec![error.into()]
    }

    /// Routes the first job, and counts how many in a row this node can run.
    fn served_here(&self, jobs: &[Job], router: &Router) -> (Routing, usize) {
        let snapshot = self.node.published.latest();
        let mut routings = jobs
            .iter()
            .take_while(|job| !job.is_keyless)
            .map(|job| router.route(&self.node, &snapshot.state, job.slot()));
        match routings.next() {
            Some(Routing::Here) => {
                (Routing::Here, 1 + routings.take_while(|it| matches!(it, Routing::Here)).count())
            }
            other => (other.unwrap_or(Routing::Wait(NO_LEADER)), 0),
        }
    }

    /// Runs what another node has passed on, as far as this one serves it. Also gives the room that large replies hold.
    pub async fn run_forwarded(
        &self,
        forwarded: pb::Forwarded,
    ) -> (pb::ForwardedOutcomes, Vec<OwnedSemaphorePermit>) {
        let reply_bytes = AtomicUsize::new(0);
        let run = async |batch: forwarded::Batch| {
            let job = |mut job: forwarded::Job| Job::of(job.request.take().unwrap_or_default(), job.access());
            let jobs: Vec<_> = batch.jobs.into_iter().map(job).collect();
            let (_, count) = self.served_here(&jobs, &Router::default());
            let Attempt::Ran(mut outcomes) = self.local.run(&jobs[..count]).await else {
                return (Attempt::Unknown.into(), None);
            };
            // The sender asks again, in a call of its own, and a write's reply is then recalled.
            if reply_bytes.fetch_add(outcomes.iter().map(|it| it.reply.size()).sum(), Relaxed)
                > CALL_REPLY_BYTES
            {
                return (Attempt::Unknown.into(), None);
            }
            // A script's messages go out before its reply, so that the client's next PUBLISH cannot overtake them.
            if outcomes.iter().any(|outcome| outcome.has_published) {
                self.hub.links.flushed().await;
            }
            if self.node.replica.level() < Level::THREE {
                outcomes.iter_mut().for_each(|outcome| outcome.took = Default::default());
            }
            let room = outcomes.iter_mut().find_map(|outcome| outcome.room.take());
            (Attempt::Ran(outcomes).into(), room)
        };
        let ended = without_stragglers(forwarded.batches.into_iter().map(run)).await;
        let (attempts, rooms): (_, Vec<_>) =
            ended.into_iter().map(|it| it.unwrap_or_else(|| (Attempt::Unknown.into(), None))).unzip();
        (pb::ForwardedOutcomes { attempts }, rooms.into_iter().flatten().collect())
    }
}

/// Gives up on the batches of a call that take far longer than its first, so that a slow command holds up no other
/// client's reply. The sender asks for each again, in a call of its own.
async fn without_stragglers<T>(
    batches: impl Iterator<Item = impl Future<Output = WithRoom<T>>>,
) -> Vec<Option<WithRoom<T>>> {
    let mut running: FuturesUnordered<_> =
        batches.enumerate().map(|(place, batch)| batch.map(move |it| (place, it))).collect();
    let mut ended: Vec<_> = iter::repeat_with(|| None).take(running.len()).collect();
    let (started, mut deadline) = (Instant::now(), None::<Instant>);
    let mut next = running.next().await;
    while let Some((place, (result, room))) = next {
        // The others may be waiting for this very room.
        let patience = if room.is_some() { Duration::ZERO } else { 4 * started.elapsed() };
        let own = Instant::now() + patience.max(STRAGGLER_TIME);
        let deadline = *deadline.insert(deadline.map_or(own, |it| it.min(own)));
        ended[place] = Some((result, room));
        next = timeout_at(deadline, running.next()).await.ok().flatten();
    }
    ended
}
