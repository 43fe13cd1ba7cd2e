//! Takes a connection's jobs to where they run.
//!
//! Consecutive jobs form a batch. The next batch starts only when this one is answered, which is what keeps a pipeline
//! in order. In a cluster a job runs on this node or is redirected. In a standalone store it is relayed to the leader.

use std::{collections::VecDeque, sync::Arc};

use futures::future::join_all;
use shardwright_replica::Level;

use super::{
    relay::Relay,
    routing::{NO_LEADER, RouteWait, Router, Routing, unknown_outcome},
    runner::Runner,
};
use crate::{
    job::{Attempt, Job, Outcome, batch_len},
    node::StoreNode,
    pb::{self, forwarded},
    pubsub::Hub,
    resp::Reply,
    scripts::Scripts,
};

pub(crate) struct Executor {
    node: Arc<StoreNode>,
    runner: Arc<Runner>,
    pub(super) relay: Arc<Relay>,
}

impl Executor {
    pub fn new(node: Arc<StoreNode>, hub: Arc<Hub>) -> Self {
        let runner = Arc::new(Runner::new(node.clone(), hub));
        Self { relay: Arc::new(Relay::new(node.clone(), runner.clone())), runner, node }
    }

    pub fn scripts(&self) -> &Scripts {
        &self.runner.scripts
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
            return self.relay.run(jobs, wait).await;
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
                Routing::Here => match self.runner.run(&jobs[..count]).await {
                    Attempt::Unknown => {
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

    /// Runs what another node has passed on, as far as this one serves it.
    pub async fn run_forwarded(&self, forwarded: pb::Forwarded) -> pb::ForwardedOutcomes {
        let run = async |batch: forwarded::Batch| {
            let job = |mut job: forwarded::Job| Job::of(job.request.take().unwrap_or_default(), job.access());
            let jobs: Vec<_> = batch.jobs.into_iter().map(job).collect();
            let (_, count) = self.served_here(&jobs, &Router::default());
            let mut attempt = pb::forwarded_outcomes::Attempt::from(self.runner.run(&jobs[..count]).await);
            if self.node.replica.level() < Level::THREE {
                attempt.outcomes.iter_mut().for_each(|outcome| outcome.micros = 0);
            }
            attempt
        };
        pb::ForwardedOutcomes { attempts: join_all(forwarded.batches.into_iter().map(run)).await }
    }
}
