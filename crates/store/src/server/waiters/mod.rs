//! The commands that are blocked on this node.
//!
//! A waiter is only a place in a queue, and nothing about it is logged. When one of its keys changes, one task runs the
//! waiters on a scratch copy of the latest state, oldest first, to see which would get something. Those are then run for
//! real. One that gets nothing after all keeps its place. A command that finds something in its first key, and
//! nobody ahead of it, is tried once before it joins a queue.

mod queues;

use std::{
    io,
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Relaxed},
        },
    },
};

use shardwright_host::Task;
use shardwright_redis::{commands::table::Spec, data::layout};
use shardwright_replica::Txn;
use tokio::sync::{mpsc, oneshot};

pub(super) use self::queues::Exit;
use self::queues::{Message, Queues, Waiter};
use super::{
    retrier::Retrier,
    routing::{RouteWait, Router, Routing},
};
use crate::{
    job::{Job, Outcome},
    machine::Moment,
    node::StoreNode,
};

pub(super) struct Waiters {
    node: Arc<StoreNode>,
    retrier: Arc<Retrier>,
    messages: mpsc::UnboundedSender<Message>,
    last_id: AtomicU64,
    /// How many of those have reached their queues.
    queued: Arc<AtomicU64>,
    _task: Task,
}

/// A connection's blocked command. Dropping it takes the command out of the queue.
pub(super) struct Waiting<'a> {
    waiters: &'a Waiters,
    id: u64,
    pub exit: oneshot::Receiver<Exit>,
}

impl Waiters {
    pub fn new(node: Arc<StoreNode>, retrier: Arc<Retrier>) -> Self {
        let (messages, received) = mpsc::unbounded_channel();
        let queued = Arc::<AtomicU64>::default();
        let queues = Queues::new(node.clone(), retrier.clone(), queued.clone());
        Self {
            _task: node.host.task(queues.run(received)),
            node,
            retrier,
            messages,
            last_id: 0.into(),
            queued,
        }
    }

    /// Gives the outcome of a command that does not have to wait.
    pub async fn run_at_once(&self, spec: &Spec, job: &Job) -> Option<Outcome> {
        if !self.node.or_fail(self.may_skip_the_queue(spec, job))? {
            return None;
        }
        self.run_exactly_once(job).await.filter(|outcome| !outcome.reply.is_null())
    }

    /// Runs a command outside the queues, so that an election cannot lose what it takes. Gives `None` if it was not run.
    pub async fn run_exactly_once(&self, job: &Job) -> Option<Outcome> {
        self.retrier.run(&mut [job.clone()], &mut RouteWait::long()).await.pop()
    }

    fn may_skip_the_queue(&self, spec: &Spec, job: &Job) -> io::Result<bool> {
        let (node, snapshot) = (&self.node, self.node.published.latest());
        let is_routed = match Router::default().route(node, &snapshot.state, job.slot()) {
            Routing::Elsewhere(_) => node.settings.standalone,
            routing => matches!(routing, Routing::Here),
        };
        let are_all_queued = self.last_id.load(Relaxed) == self.queued.load(Acquire);
        let Some((areas, _)) =
            snapshot.state.served_copy(job.request.slot).filter(|_| is_routed && are_all_queued)
        else {
            return Ok(false);
        };
        let mut txn = Txn::new(snapshot.rows.clone());
        let mut space =
            snapshot.state.keyspace(&mut txn, areas, job.request.slot, Moment::at(snapshot.unix_millis, 0));
        let keys: Vec<_> =
            spec.keys.of(&job.request.args).map(|key| layout::stored_key(space.database, key)).collect();
        // A later key may be where the element is to go.
        match keys.first().filter(|_| !keys.iter().any(|key| node.published.awaited.contains(key))) {
            Some(first) => Ok(space
                .stored_entry(first.clone())?
                .value()
                .is_some_and(|it| it.type_name() == spec.awaited_type())),
            None => Ok(false),
        }
    }

    pub fn join(&self, spec: &Spec, job: Job, database: Option<u8>) -> Waiting<'_> {
        let keys = spec.keys.of(&job.request.args).map(|key| layout::stored_key(database, key)).collect();
        let (id, (exit, exited)) = (self.last_id.fetch_add(1, Relaxed) + 1, oneshot::channel());
        self.messages
            .send(Message::Join(id, Box::new(Waiter::new(job, keys, spec.awaited_type(), exit))))
            .ok();
        Waiting { waiters: self, id, exit: exited }
    }
}

impl Waiting<'_> {
    /// It may still be answered, if it was being run just then.
    pub async fn leave(mut self) -> Exit {
        self.waiters.messages.send(Message::Leave(self.id)).ok();
        (&mut self.exit).await.unwrap_or(Exit::Waited)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.waiters.messages.send(Message::Leave(self.id)).ok();
    }
}
