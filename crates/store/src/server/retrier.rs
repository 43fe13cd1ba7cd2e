//! Runs jobs wherever the leader is, and exactly once.
//!
//! A job that is sent to another node carries a *ticket*: a `ONCE` id that this node makes up. So when an attempt's outcome
//! is not known, the job is sent again, and whoever leads by then runs it or recalls its reply.
//!
//! A job that runs here needs none, which saves a row for each write. This node has its reply already, and only has to ask
//! the next leader whether its entry was applied. That takes entries with ids, which there are from feature level 3.
//!
//! A standalone store does this for every job. A cluster does it for blocked commands, which would otherwise lose the
//! element that they had taken.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use shardwright_redis::resp::Reply;
use tokio::time::timeout;

use super::{
    forwarder::Forwarder,
    local::LocalRunner,
    routing::{LONG_WAIT, NO_LEADER, Peer, RouteWait, Router, Routing, unknown_outcome},
};
use crate::{
    job::{Attempt, Job, Outcome, batch_len},
    node::StoreNode,
    pb::{Chain, Once, peer_reply::Answer, peer_request::Call},
    peers::call_peer,
};

/// A batch takes no further job once it is this large.
const BATCH_BYTES: usize = 16 << 20;
/// The time spent on this many unanswered attempts does not count as time without a leader.
const LOST_CALLS: u32 = 3;
/// A question that goes unanswered still ends the chain, so a later one does not wait for a commit.
const QUESTION_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Retrier {
    node: Arc<StoreNode>,
    local: Arc<LocalRunner>,
    forwarder: Forwarder,
    /// Tickets that were used and answered. An id is used again with the next number, so that its one record is replaced.
    spare_tickets: Mutex<Vec<Once>>,
}

impl Retrier {
    pub fn new(node: Arc<StoreNode>, local: Arc<LocalRunner>) -> Self {
        Self { forwarder: Forwarder::new(node.clone()), node, local, spare_tickets: Mutex::default() }
    }

    /// Gives the outcomes of some jobs at the front of `jobs`. In a cluster that is none, if this node did not run them.
    pub async fn run(&self, jobs: &mut [Job], wait: &mut RouteWait) -> Vec<Outcome> {
        let sizes_so_far = jobs
            .iter()
            .scan(0, |bytes, job| Some(std::mem::replace(bytes, *bytes + job.request.encoded_len())));
        let fitting = sizes_so_far.take_while(|&before| before < BATCH_BYTES).count();
        let len = batch_len(&jobs[..fitting]);
        let batch = &mut jobs[..len];
        let outcomes = self.deliver(batch, wait).await;
        let used = batch[..outcomes.len()]
            .iter_mut()
            .filter_map(|job| job.request.once.take_if(|once| once.internal));
        self.spare_tickets.lock().extend(used);
        outcomes
    }

    fn ticket(&self) -> Once {
        let new = || {
            let id = [self.node.host.random(), self.node.host.random()].map(u64::to_be_bytes);
            Once { client: Bytes::from(id.concat()), number: 0, internal: true }
        };
        let spare = self.spare_tickets.lock().pop().unwrap_or_else(new);
        Once { number: spare.number + 1, ..spare }
    }

    async fn deliver(&self, batch: &mut [Job], wait: &mut RouteWait) -> Vec<Outcome> {
        let (is_logged, mut failures) = (batch[batch.len() - 1].may_write(), 0);
        let error = loop {
            let may_leave = self.node.settings.standalone || batch[0].is_in_doubt;
            let (routing, entries_have_ids) = {
                let state = &self.node.published.latest().state;
                (Router::default().route(&self.node, state, batch[0].slot()), state.head.is_some())
            };
            let needs_tickets = match routing {
                Routing::Here => !entries_have_ids,
                Routing::Elsewhere(_) => may_leave,
                Routing::Refuse(_) | Routing::Wait(_) => false,
            };
            if is_logged && needs_tickets {
                // A read between writes needs one too, or a second attempt would show it the writes that follow it.
                batch.iter_mut().for_each(|job| _ = job.request.once.get_or_insert_with(|| self.ticket()));
            }
            let may_repeat = !is_logged || batch.iter().all(|job| job.request.once.is_some());
            let mut attempt = match &routing {
                Routing::Here => self.local.run(batch).await,
                Routing::Elsewhere(peer) if may_leave => self.forward(peer, batch, failures, is_logged).await,
                Routing::Refuse(error) if may_leave => break error.clone(),
                _ => Attempt::NOT_RUN,
            };
            if !may_repeat && let Attempt::InDoubt(doubt) = attempt {
                let end = Box::pin(self.end_of(doubt.chain)).await;
                attempt = end.map_or(Attempt::Unknown, |end| Attempt::Ran(doubt.outcomes_through(end)));
                *wait = RouteWait::long();
            }
            match attempt {
                Attempt::Ran(outcomes) if !outcomes.is_empty() || !may_leave => {
                    *wait = RouteWait::long();
                    return outcomes;
                }
                Attempt::Ran(_) => {}
                _ if !may_repeat => return batch.iter().map(|_| unknown_outcome(&self.node)).collect(),
                _ => {
                    failures += 1;
                    batch.iter_mut().for_each(|job| job.is_in_doubt = is_logged);
                    if failures <= LOST_CALLS {
                        *wait = RouteWait::long();
                    }
                }
            }
            if !wait.until_change(&self.node).await {
                break Reply::error(if let Routing::Wait(error) = routing { error } else { NO_LEADER });
            }
        };
        batch
            .iter()
            .map(|job| if job.is_in_doubt { unknown_outcome(&self.node) } else { error.clone().into() })
            .collect()
    }

    /// Large replies need room on this node too. Those that find none are dropped, and asked for again once there is some.
    async fn forward(&self, peer: &Peer, batch: &mut [Job], failures: u32, is_logged: bool) -> Attempt {
        let (memory, mut room, mut has_waited) = (&self.node.client_memory, None, false);
        loop {
            let mut outcomes = match self.forwarder.send(peer, batch, failures).await {
                Attempt::Ran(outcomes) => outcomes,
                unknown => return unknown,
            };
            let bytes = outcomes.iter().map(|it| it.reply.size()).sum();
            let Some(last) = outcomes.last_mut().filter(|_| bytes > memory.small_bytes(0)) else {
                return Attempt::Ran(outcomes);
            };
            last.room = if has_waited { room } else { memory.replies.try_take(bytes) };
            if has_waited || last.room.is_some() {
                return Attempt::Ran(outcomes);
            }
            drop(outcomes);
            // The leader has the replies of writes under their tickets, but not for ever.
            batch.iter_mut().for_each(|job| job.is_in_doubt = is_logged);
            room = Box::pin(timeout(LONG_WAIT, memory.replies.take(bytes))).await.ok();
            has_waited = true;
        }
    }

    /// Asks whoever leads this node's group for [`StoreNode::end_of`].
    async fn end_of(&self, chain: Chain) -> Option<u64> {
        let (node, group, mut wait) = (&*self.node, &self.node.settings.group, RouteWait::long());
        while wait.until_change(node).await {
            let status = node.replica.status().clone();
            let recorded = node.published.latest().state.end_of(chain);
            let end = match status.leader_address().filter(|_| recorded.is_none()) {
                None => recorded,
                Some(_) if status.is_leader() => node.end_of(chain).await,
                Some(leader) => {
                    let asked = call_peer(node, group, leader, Call::ChainEnd(chain), QUESTION_TIMEOUT).await;
                    if let Ok(Ok(Answer::Count(end))) = asked { Some(end) } else { None }
                }
            };
            if let Some(end) = end {
                return (end != 0).then_some(end);
            }
        }
        None
    }
}
