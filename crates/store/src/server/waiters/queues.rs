//! The task that keeps the waiters in their queues, and runs those that can be answered.
//!
//! Waiters that share a key are run as one batch, and that key has no other until this one is answered. Batches of other
//! keys go on meanwhile, so a slow script delays only the waiters of the keys that it has claimed.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Relaxed, Release},
        },
    },
    time::Duration,
};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use itertools::Itertools;
use shardwright_redis::resp::Reply;
use shardwright_replica::Txn;
use tokio::{
    sync::{mpsc, oneshot},
    task::yield_now,
    time::{Instant, sleep, sleep_until},
};

use crate::{
    job::{Job, Outcome},
    machine::{self, BATCH_REPLY_BYTES, Moment, Snapshot},
    node::StoreNode,
    server::{
        retrier::Retrier,
        routing::{LONG_WAIT, RouteWait, Router, Routing},
    },
};

/// How often waiters are looked at while there is no leader, or while their keys are in another group.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const RETRY_PAUSE: Duration = Duration::from_millis(10);
const MAX_BATCH: usize = 1024;

pub(super) enum Message {
    Join(u64, Box<Waiter>),
    Leave(u64),
}

/// How a waiter came out of its queues.
pub(crate) enum Exit {
    Answered(Box<Outcome>),
    /// It left after it had been tried, and had found nothing.
    Waited,
    /// It left before that.
    Untried,
}

pub(super) struct Waiter {
    job: Job,
    /// As they are stored.
    keys: BTreeSet<Bytes>,
    /// The type of key that wakes it.
    awaited: &'static str,
    /// It has not been tried yet, so any error is its answer.
    is_new: bool,
    exit: oneshot::Sender<Exit>,
}

impl Waiter {
    pub fn new(job: Job, keys: BTreeSet<Bytes>, awaited: &'static str, exit: oneshot::Sender<Exit>) -> Self {
        Self { job, keys, awaited, is_new: true, exit }
    }
}

/// A waiter to look at, with the key whose queue is to be gone through from there, if there is one.
type Due = (u64, Option<Bytes>);
/// The waiters of a batch, and the replies of as many as were run.
type Served = (Vec<u64>, Vec<Outcome>);

/// The waiters that are likely to be answered.
#[derive(Default)]
struct Ready {
    ids: BTreeSet<u64>,
    /// Their replies are held until the last has come.
    reply_bytes: usize,
}

pub(super) struct Queues {
    node: Arc<StoreNode>,
    retrier: Arc<Retrier>,
    queued: Arc<AtomicU64>,
    /// Ids rise in order of arrival.
    waiters: BTreeMap<u64, Waiter>,
    by_key: BTreeMap<Bytes, BTreeSet<u64>>,
    due: BTreeSet<Due>,
    /// Due, but behind a batch that is running.
    postponed: BTreeSet<Due>,
    batches: FuturesUnordered<BoxFuture<'static, Served>>,
    /// The waiters in those, each with whether its client has stopped waiting.
    running: BTreeMap<u64, Arc<AtomicBool>>,
    running_keys: BTreeSet<Bytes>,
    /// Since when some waiter has had no leader, or no local copy of its keys.
    unrouted_since: Option<Instant>,
}

impl Queues {
    /// It adds to `queued` for each waiter that has reached its queues.
    pub fn new(node: Arc<StoreNode>, retrier: Arc<Retrier>, queued: Arc<AtomicU64>) -> Self {
        Self {
            node,
            retrier,
            queued,
            waiters: BTreeMap::new(),
            by_key: BTreeMap::new(),
            due: BTreeSet::new(),
            postponed: BTreeSet::new(),
            batches: FuturesUnordered::new(),
            running: BTreeMap::new(),
            running_keys: BTreeSet::new(),
            unrouted_since: None,
        }
    }

    pub async fn run(mut self, mut messages: mpsc::UnboundedReceiver<Message>) {
        let node = self.node.clone();
        let (mut routing, mut status) = (node.published.routing.subscribe(), node.replica.watch_status());
        let mut next_poll = Instant::now();
        loop {
            tokio::select! {
                biased;
                Some(served) = self.batches.next() => self.finish(served),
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
            while let Some(Some(served)) = self.batches.next().now_or_never() {
                self.finish(served);
            }
            // Clients that were answered in the last round may be back by now.
            yield_now().await;
            std::iter::from_fn(|| messages.try_recv().ok()).for_each(|message| self.take(message));
            node.published.awaited.take_changed().iter().for_each(|key| self.mark(key));
            let ready = self.find_ready(&node.published.latest());
            let ready = node.or_fail(ready).into_iter().flatten().map(|id| (id, &self.waiters[&id].keys));
            sharing_keys(ready).into_iter().for_each(|batch| self.start(batch));
        }
    }

    fn take(&mut self, message: Message) {
        match message {
            Message::Leave(id) => match self.running.get(&id) {
                Some(has_left) => has_left.store(true, Relaxed),
                None => self.let_go(id),
            },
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
        let mut ready = Ready::default();
        // Of the waiters that are postponed, which later ones must not pass.
        let mut held_keys = BTreeSet::new();
        self.due.append(&mut self.postponed);
        while let Some((id, key)) = self.due.pop_first() {
            if let Some(Waiter { keys, .. }) = self.waiters.get(&id)
                && !ready.ids.contains(&id)
                && !(keys.is_disjoint(&self.running_keys) && keys.is_disjoint(&held_keys))
            {
                held_keys.extend(keys.iter().cloned());
                self.postponed.insert((id, key));
                continue;
            }
            let goes_on =
                ready.ids.contains(&id) || self.examine(id, snapshot, &mut scratch, moment, &mut ready)?;
            let next = key.as_ref().and_then(|key| self.by_key.get(key)?.range(id + 1..).next());
            if let Some(&next) = next.filter(|_| goes_on) {
                self.due.insert((next, key));
            }
            if ready.ids.len() >= MAX_BATCH || ready.reply_bytes >= BATCH_REPLY_BYTES {
                break;
            }
        }
        Ok(ready.ids)
    }

    /// Adds a waiter to `ready` if it should be run. Tells whether those behind it could get anything.
    fn examine(
        &mut self,
        id: u64,
        snapshot: &Snapshot,
        scratch: &mut Txn,
        moment: Moment,
        ready: &mut Ready,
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
            self.answer(id, error.into());
            return Ok(true);
        }
        let (state, request) = (&snapshot.state, &waiter.job.request);
        let (Some((areas, _)), Some(executed)) =
            (state.served_copy(request.slot), machine::run(state, scratch, moment, request)?)
        else {
            // This group has handed its standalone store on, so only trying can tell.
            self.unrouted_since.get_or_insert_with(Instant::now);
            ready.ids.insert(id);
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
        ready.reply_bytes += executed.result.size();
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
        ready.ids.extend(is_ready.then_some(id));
        self.waiters.entry(id).and_modify(|waiter| waiter.is_new &= is_ready);
        Ok(goes_on)
    }

    fn answer(&mut self, id: u64, outcome: Outcome) {
        if let Some(waiter) = self.remove(id) {
            waiter.exit.send(Exit::Answered(outcome.into())).ok();
            // It may have been served from another key than was foreseen.
            waiter.keys.iter().for_each(|key| self.mark(key));
        }
    }

    fn let_go(&mut self, id: u64) {
        if let Some(waiter) = self.remove(id) {
            waiter.exit.send(if waiter.is_new { Exit::Untried } else { Exit::Waited }).ok();
        }
    }

    fn start(&mut self, ids: Vec<u64>) {
        self.running.extend(ids.iter().map(|&id| (id, Arc::default())));
        let job = |id| Job { has_left: self.running.get(id).cloned(), ..self.waiters[id].job.clone() };
        let mut jobs: Vec<_> = ids.iter().map(job).collect();
        self.running_keys.extend(ids.iter().flat_map(|id| self.waiters[id].keys.iter().cloned()));
        let retrier = self.retrier.clone();
        self.batches.push(Box::pin(async move {
            let (mut served, mut wait) = (Vec::<Outcome>::new(), RouteWait::long());
            while let rest @ [_, ..] = &mut jobs[served.len()..] {
                // It must not wait for room while it holds some. So the rest go in a later batch, unless they may have run.
                match served.last_mut().filter(|last| last.room.is_some()) {
                    Some(last) if rest[0].is_in_doubt => last.room = None,
                    Some(_) => break,
                    None => {}
                }
                let outcomes = retrier.run(rest, &mut wait).await;
                if outcomes.is_empty() {
                    sleep(RETRY_PAUSE).await;
                    break;
                }
                served.extend(outcomes);
            }
            (ids, served)
        }));
    }

    fn finish(&mut self, (ids, outcomes): Served) {
        let mut outcomes = outcomes.into_iter();
        for id in ids {
            self.waiters[&id].keys.iter().for_each(|key| _ = self.running_keys.remove(key));
            let has_left = self.running.remove(&id).is_some_and(|it| it.load(Relaxed));
            match outcomes.next() {
                Some(outcome) if !outcome.reply.is_null() => self.answer(id, outcome),
                Some(_) => {}
                None => drop(self.due.insert((id, None))),
            }
            if has_left {
                self.let_go(id);
            }
        }
    }
}

/// Divides waiters into the most batches that share no key. Each batch is in order of arrival.
fn sharing_keys<'a>(waiters: impl Iterator<Item = (u64, &'a BTreeSet<Bytes>)>) -> Vec<Vec<u64>> {
    let mut keys_of: BTreeMap<_, _> = waiters.collect();
    let mut by_key =
        keys_of.iter().flat_map(|(&id, &keys)| keys.iter().map(move |key| (key, id))).into_group_map();
    let mut batches = Vec::new();
    while let Some((first, keys)) = keys_of.pop_first() {
        let (mut batch, mut unseen) = (vec![first], Vec::from_iter(keys));
        while let Some(key) = unseen.pop() {
            for id in by_key.remove(key).into_iter().flatten() {
                if let Some(keys) = keys_of.remove(&id) {
                    batch.push(id);
                    unseen.extend(keys);
                }
            }
        }
        batch.sort_unstable();
        batches.push(batch);
    }
    batches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiters_are_in_one_batch_if_any_chain_of_keys_joins_them() {
        let keys = ["a", "b", "c", "d b", "a d", "c"].map(|it| it.split(' ').map(Bytes::from).collect());
        assert_eq!(sharing_keys((1..).zip(&keys)), [vec![1, 2, 4, 5], vec![3, 6]]);
    }
}
