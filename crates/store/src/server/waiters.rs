//! The commands that are blocked on this node.
//!
//! A waiter is only a place in a queue, and nothing about it is logged. When one of its keys changes, one task runs the
//! waiters on a scratch copy of the latest state, oldest first, to see which would get something. Those are then run for
//! real, as one batch. One that gets nothing after all keeps its place. A command that finds something in its first key, and
//! nobody ahead of it, is tried once before it joins a queue.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    time::Duration,
};

use bytes::Bytes;
use shardwright_host::Task;
use shardwright_redis::{commands::table::Spec, data::layout, resp::Reply};
use shardwright_replica::Txn;
use tokio::{
    sync::{mpsc, oneshot},
    task::yield_now,
    time::{Instant, sleep, sleep_until},
};

use super::{
    retrier::Retrier,
    routing::{LONG_WAIT, RouteWait, Router, Routing},
};
use crate::{
    job::{Job, Outcome},
    machine::{self, Moment, Snapshot},
    node::StoreNode,
};

/// How often waiters are looked at while there is no leader, or while their keys are in another group.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const RETRY_PAUSE: Duration = Duration::from_millis(10);
const MAX_BATCH: usize = 1024;

pub(super) struct Waiters {
    node: Arc<StoreNode>,
    retrier: Arc<Retrier>,
    messages: mpsc::UnboundedSender<Message>,
    last_id: AtomicU64,
    /// How many of those have reached their queues.
    queued: Arc<AtomicU64>,
    _task: Task,
}

enum Message {
    Join(u64, Box<Waiter>),
    Leave(u64),
}

struct Waiter {
    job: Job,
    /// As they are stored.
    keys: BTreeSet<Bytes>,
    /// The type of key that wakes it.
    awaited: &'static str,
    /// It has not been tried yet, so any error is its answer.
    is_new: bool,
    reply: oneshot::Sender<Reply>,
}

/// A connection's blocked command. Dropping it takes the command out of the queue.
pub(super) struct Waiting<'a> {
    waiters: &'a Waiters,
    id: u64,
    pub reply: oneshot::Receiver<Reply>,
}

impl Waiters {
    pub fn new(node: Arc<StoreNode>, retrier: Arc<Retrier>) -> Self {
        let (messages, received) = mpsc::unbounded_channel();
        let queued = Arc::<AtomicU64>::default();
        let queues = Queues {
            node: node.clone(),
            retrier: retrier.clone(),
            queued: queued.clone(),
            waiters: BTreeMap::new(),
            by_key: BTreeMap::new(),
            due: BTreeSet::new(),
            unrouted_since: None,
        };
        Self {
            _task: node.host.task(queues.run(received)),
            node,
            retrier,
            messages,
            last_id: 0.into(),
            queued,
        }
    }

    /// Gives the reply of a command that does not have to wait.
    pub async fn run_at_once(&self, spec: &Spec, job: &Job) -> Option<Reply> {
        if !self.node.or_fail(self.may_skip_the_queue(spec, job))? {
            return None;
        }
        Some(self.run_with_ticket(job).await?.reply).filter(|reply| !reply.is_null())
    }

    /// Runs a command outside the queues, so that an election cannot lose what it takes. Gives `None` if it was not run.
    pub async fn run_with_ticket(&self, job: &Job) -> Option<Outcome> {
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
        let (id, (reply, replied)) = (self.last_id.fetch_add(1, Relaxed) + 1, oneshot::channel());
        self.messages
            .send(Message::Join(
                id,
                Box::new(Waiter { job, keys, awaited: spec.awaited_type(), is_new: true, reply }),
            ))
            .ok();
        Waiting { waiters: self, id, reply: replied }
    }
}

impl Waiting<'_> {
    /// Gives the reply if the command was being run just then.
    pub async fn leave(mut self) -> Option<Reply> {
        self.waiters.messages.send(Message::Leave(self.id)).ok();
        (&mut self.reply).await.ok()
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.waiters.messages.send(Message::Leave(self.id)).ok();
    }
}

struct Queues {
    node: Arc<StoreNode>,
    retrier: Arc<Retrier>,
    queued: Arc<AtomicU64>,
    /// Ids rise in order of arrival.
    waiters: BTreeMap<u64, Waiter>,
    by_key: BTreeMap<Bytes, BTreeSet<u64>>,
    /// The waiters to look at next, each with the key whose queue is to be gone through from there, if there is one.
    due: BTreeSet<(u64, Option<Bytes>)>,
    /// Since when some waiter has had no leader, or no local copy of its keys.
    unrouted_since: Option<Instant>,
}

impl Queues {
    async fn run(mut self, mut messages: mpsc::UnboundedReceiver<Message>) {
        let node = self.node.clone();
        let (mut routing, mut status) = (node.published.routing.subscribe(), node.replica.watch_status());
        let mut next_poll = Instant::now();
        loop {
            tokio::select! {
                biased;
                () = sleep_until(next_poll), if self.unrouted_since.is_some() => {
                    next_poll = Instant::now() + POLL_INTERVAL;
                    self.reroute();
                }
                _ = routing.changed(), if !self.waiters.is_empty() => self.reroute(),
                _ = status.changed(), if !self.waiters.is_empty() => self.reroute(),
                Some(message) = messages.recv() => self.take(message),
                () = std::future::ready(()), if !self.due.is_empty() => {}
                () = node.published.awaited.signal.notified() => {}
            }
            // Clients that were answered in the last round may be back by now.
            yield_now().await;
            std::iter::from_fn(|| messages.try_recv().ok()).for_each(|message| self.take(message));
            node.published.awaited.take_changed().iter().for_each(|key| self.mark(key));
            let ready = self.find_ready(&node.published.latest());
            self.serve(node.or_fail(ready).into_iter().flatten().collect()).await;
        }
    }

    fn take(&mut self, message: Message) {
        match message {
            Message::Leave(id) => drop(self.remove(id)),
            Message::Join(id, waiter) => {
                for key in &waiter.keys {
                    self.node.published.awaited.add(key.clone());
                    self.by_key.entry(key.clone()).or_default().insert(id);
                }
                self.due.insert((id, None));
                self.waiters.insert(id, *waiter);
                self.queued.fetch_add(1, Release);
            }
        }
    }

    fn remove(&mut self, id: u64) -> Option<Waiter> {
        let waiter = self.waiters.remove(&id)?;
        for key in &waiter.keys {
            if self.by_key.get_mut(key).is_some_and(|queue| queue.remove(&id) && queue.is_empty()) {
                self.by_key.remove(key);
                self.node.published.awaited.remove(key);
            }
        }
        Some(waiter)
    }

    /// Has a key's queue looked at, from its front.
    fn mark(&mut self, key: &Bytes) {
        self.due
            .extend(self.by_key.get(key).and_then(BTreeSet::first).map(|&first| (first, Some(key.clone()))));
    }

    /// Has every waiter looked at, because the leader or the shards may have changed.
    fn reroute(&mut self) {
        let since = self.unrouted_since.take();
        self.due.extend(self.waiters.keys().map(|&id| (id, None)));
        let snapshot = self.node.published.latest();
        let is_unrouted = |waiter: &Waiter| matches!(self.route(&snapshot, waiter), Routing::Wait(_));
        self.unrouted_since = since.filter(|_| self.waiters.values().any(is_unrouted));
    }

    fn route(&self, snapshot: &Snapshot, waiter: &Waiter) -> Routing {
        Router::default().route(&self.node, &snapshot.state, waiter.job.slot())
    }

    /// Goes through what is due, and gives the waiters that are likely to be answered, oldest first.
    fn find_ready(&mut self, snapshot: &Snapshot) -> io::Result<BTreeSet<u64>> {
        let mut scratch = Txn::at_level(snapshot.rows.clone(), self.node.replica.level());
        let now = self.node.replica.now().max(snapshot.unix_millis);
        let moment = Moment::at(now, 0);
        // A waiter can come up more than once, and none that is in here is looked at again.
        let mut ready = BTreeSet::new();
        while let Some((id, key)) = self.due.pop_first() {
            let goes_on =
                ready.contains(&id) || self.examine(id, snapshot, &mut scratch, moment, &mut ready)?;
            let next = key.as_ref().and_then(|key| self.by_key.get(key)?.range(id + 1..).next());
            if let Some(&next) = next.filter(|_| goes_on) {
                self.due.insert((next, key));
            }
            if ready.len() >= MAX_BATCH {
                break;
            }
        }
        Ok(ready)
    }

    /// Adds a waiter to `ready` if it should be run. Tells whether those behind it could get anything.
    fn examine(
        &mut self,
        id: u64,
        snapshot: &Snapshot,
        scratch: &mut Txn,
        moment: Moment,
        ready: &mut BTreeSet<u64>,
    ) -> io::Result<bool> {
        let Some(waiter) = self.waiters.get(&id) else { return Ok(true) };
        let refusal = match self.route(snapshot, waiter) {
            Routing::Here => None,
            Routing::Elsewhere(_) if self.node.settings.standalone => None,
            Routing::Wait(_)
                if self.unrouted_since.get_or_insert_with(Instant::now).elapsed() < LONG_WAIT =>
            {
                return Ok(true);
            }
            Routing::Wait(error) => Some(Reply::error(error)),
            routing => routing.refusal(waiter.job.slot()),
        };
        if let Some(error) = refusal {
            self.answer(id, error);
            return Ok(true);
        }
        let (state, request) = (&snapshot.state, &waiter.job.request);
        let (Some((areas, _)), Some(executed)) =
            (state.served_copy(request.slot), machine::run(state, scratch, moment, request)?)
        else {
            // This group has handed its standalone store on, so only trying can tell.
            self.unrouted_since.get_or_insert_with(Instant::now);
            ready.insert(id);
            return Ok(true);
        };
        let mut space = state.keyspace(scratch, areas, request.slot, moment);
        let mut types = Vec::new();
        for key in waiter
            .keys
            .iter()
            .filter(|_| matches!(executed.result, Reply::Error(_)) || executed.result.is_null())
        {
            types.extend(space.stored_entry(key.clone())?.value().map(|value| value.type_name()));
        }
        let is_ready = match executed.result {
            // As in Redis, a key of another type does not wake it. A stream's group that is gone does.
            Reply::Error(_) => {
                waiter.is_new
                    || waiter.job.may_write() && waiter.awaited == "stream"
                    || types.contains(&waiter.awaited)
            }
            reply => !reply.is_null(),
        };
        let goes_on = is_ready || waiter.awaited == "stream" || !types.is_empty();
        ready.extend(is_ready.then_some(id));
        self.waiters.entry(id).and_modify(|waiter| waiter.is_new &= is_ready);
        Ok(goes_on)
    }

    fn answer(&mut self, id: u64, reply: Reply) {
        if let Some(waiter) = self.remove(id) {
            waiter.reply.send(reply).ok();
            // It may have been served from another key than was foreseen.
            waiter.keys.iter().for_each(|key| self.mark(key));
        }
    }

    async fn serve(&mut self, ids: Vec<u64>) {
        let mut jobs: Vec<_> = ids.iter().map(|id| self.waiters[id].job.clone()).collect();
        let (mut done, mut wait) = (0, RouteWait::long());
        while done < ids.len() {
            let outcomes = self.retrier.run(&mut jobs[done..], &mut wait).await;
            if outcomes.is_empty() {
                self.due.extend(ids[done..].iter().map(|&id| (id, None)));
                return sleep(RETRY_PAUSE).await;
            }
            for outcome in outcomes {
                if !outcome.reply.is_null() {
                    self.answer(ids[done], outcome.reply);
                }
                done += 1;
            }
        }
    }
}
