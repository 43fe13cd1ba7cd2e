//! Passes batches of jobs to another node. Those that come together share one call.

use std::{sync::Arc, time::Duration};

use shardwright_host::Task;
use tokio::{
    sync::{mpsc, oneshot},
    task::yield_now,
    time::{Instant, timeout},
};

use super::routing::{LONG_WAIT, Peer, Router, Routing};
use crate::{
    job::{Access, Attempt, Job},
    node::StoreNode,
    pb::{Forwarded, forwarded, peer_reply::Answer, peer_request::Call},
    peers::call_peer,
};

/// How long an answer is first waited for. It doubles with each failure.
const PATIENCE: Duration = Duration::from_secs(2);
/// The same for scripts and scans.
const LONG_PATIENCE: Duration = Duration::from_secs(8);
/// While it waits, a sender checks this often that the other node still leads.
const ROUTE_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// How long the next call waits for the one before it.
const STALL: Duration = Duration::from_millis(5);
const MAX_BATCHES_PER_CALL: usize = 512;

pub(super) struct Forwarder {
    node: Arc<StoreNode>,
    /// One for each kind of batch, so that a read does not wait for an fsync or a scan.
    queues: [(mpsc::UnboundedSender<Parcel>, Task); 4],
}

struct Parcel {
    peer: Peer,
    batch: forwarded::Batch,
    reply: oneshot::Sender<Attempt>,
}

impl Forwarder {
    pub fn new(node: Arc<StoreNode>) -> Self {
        let queue = |_| {
            let (queue, queued) = mpsc::unbounded_channel();
            (queue, node.host.task(gather(node.clone(), queued)))
        };
        Self { queues: std::array::from_fn(queue), node }
    }

    /// `failures` are the attempts at this batch whose outcome was not known.
    pub async fn send(&self, peer: &Peer, batch: &[Job], failures: u32) -> Attempt {
        let (kind, patience) = match batch.iter().map(|job| job.access).max() {
            Some(Access::Scan) => (0, LONG_PATIENCE),
            Some(Access::Script) => (1, LONG_PATIENCE),
            Some(Access::Write) => (2, PATIENCE),
            _ => (3, PATIENCE),
        };
        self.node.counters.forwarded_commands.inc_by(batch.len() as u64);
        let jobs = batch
            .iter()
            .map(|job| forwarded::Job { request: Some(job.request.clone()), access: job.access.into() })
            .collect();
        let (reply, mut replied) = oneshot::channel();
        let parcel = Parcel { peer: peer.clone(), batch: forwarded::Batch { jobs }, reply };
        if failures == 0 {
            self.queues[kind].0.send(parcel).ok();
        } else {
            // Another batch of its call may have been the trouble.
            self.node.host.spawn(call(self.node.clone(), vec![parcel]));
        }
        let deadline = Instant::now() + patience * (1 << failures.min(4));
        loop {
            if let Ok(attempt) = timeout(ROUTE_CHECK_INTERVAL, &mut replied).await {
                return attempt.unwrap_or(Attempt::Unknown);
            }
            let routing =
                Router::default().route(&self.node, &self.node.published.latest().state, batch[0].slot());
            if Instant::now() >= deadline
                || !matches!(routing, Routing::Elsewhere(now) if now.node.address == peer.node.address)
            {
                return Attempt::Unknown;
            }
        }
    }
}

async fn gather(node: Arc<StoreNode>, mut queued: mpsc::UnboundedReceiver<Parcel>) {
    let mut parcels = Vec::new();
    while !parcels.is_empty() || queued.recv_many(&mut parcels, 1).await > 0 {
        // Commands that are already on this node's sockets join in.
        yield_now().await;
        parcels.extend(std::iter::from_fn(|| queued.try_recv().ok()).take(MAX_BATCHES_PER_CALL));
        let peer = parcels[0].peer.clone();
        let together = parcels.extract_if(.., |parcel| parcel.peer == peer).collect();
        timeout(STALL, node.host.spawn(call(node.clone(), together))).await.ok();
    }
}

async fn call(node: Arc<StoreNode>, parcels: Vec<Parcel>) {
    let Peer { group, node: leader } = parcels[0].peer.clone();
    let (batches, replies): (_, Vec<_>) =
        parcels.into_iter().map(|parcel| (parcel.batch, parcel.reply)).unzip();
    match call_peer(&node, &group, &leader.address, Call::Forward(Forwarded { batches }), LONG_WAIT).await {
        Ok(Ok(Answer::Outcomes(outcomes))) => replies
            .into_iter()
            .zip(outcomes.attempts)
            .for_each(|(reply, attempt)| drop(reply.send(attempt.into()))),
        Ok(Err(_refused)) => replies.into_iter().for_each(|reply| drop(reply.send(Attempt::NOT_RUN))),
        // Dropping the replies says that the outcome is unknown.
        _ => {}
    }
}
