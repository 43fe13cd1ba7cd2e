//! Passes this node's messages to each other node of the store, over a link that has one batch in flight at a time.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use shardwright_host::Task;
use shardwright_redis::limits::ARGUMENT_OVERHEAD_BYTES;
use tokio::{
    sync::{mpsc, watch},
    time::{sleep, timeout},
};

use crate::{
    node::StoreNode,
    pb::{Publications, Topology, peer_request::Call, publications::Publication},
    peers::{call_peer, relink},
};

/// Publishers wait while a link that works has this much queued.
const BACKLOG_BYTES: usize = 4 << 20;
/// Beyond this, a link drops new messages.
const MAX_QUEUED_BYTES: usize = 64 << 20;
const BATCH_BYTES: usize = 1 << 20;
const CALL_TIMEOUT: Duration = Duration::from_secs(1);
/// A batch is dropped after this many tries, with all that is queued behind it.
const ATTEMPTS: u32 = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(50);
const BACKLOG_POLL: Duration = Duration::from_millis(1);

/// A node's group and address.
type Peer = (String, String);

pub(crate) struct Links {
    node: Arc<StoreNode>,
    /// With the topology that they were made for.
    links: Mutex<(Arc<Topology>, BTreeMap<Peer, Link>)>,
}

struct Link {
    queue: mpsc::UnboundedSender<Publication>,
    state: Arc<LinkState>,
    _task: Task,
}

#[derive(Default)]
struct LinkState {
    queued_bytes: AtomicUsize,
    /// The bytes that have ever left the queue.
    done_bytes: watch::Sender<usize>,
    is_failing: AtomicBool,
}

fn size(publication: &Publication) -> usize {
    publication.channel.len() + publication.payload.len() + 2 * ARGUMENT_OVERHEAD_BYTES
}

impl Links {
    pub fn new(node: Arc<StoreNode>) -> Self {
        Self { node, links: Mutex::default() }
    }

    /// A sharded message or an event goes only to this group's nodes, which is where its subscribers are.
    pub fn send(&self, publication: &Publication) {
        let StoreNode { settings, published, counters, .. } = &*self.node;
        let topology = published.latest().state.topology.clone();
        let (made_for, links) = &mut *self.links.lock();
        if !Arc::ptr_eq(made_for, &topology) {
            relink(&self.node, &topology, links, |peer| {
                let ((queue, queued), state) = (mpsc::unbounded_channel(), Arc::<LinkState>::default());
                let _task = self.node.host.task(run(self.node.clone(), peer, state.clone(), queued));
                Link { _task, queue, state }
            });
            *made_for = topology;
        }
        let is_for = |group: &str| {
            !(publication.sharded || publication.is_event) || settings.standalone || group == &*settings.group
        };
        for (_, link) in links.iter().filter(|((group, _), _)| is_for(group)) {
            if link.state.queued_bytes.load(Relaxed) > MAX_QUEUED_BYTES {
                counters.dropped_messages.inc();
                continue;
            }
            link.state.queued_bytes.fetch_add(size(publication), Relaxed);
            link.queue.send(publication.clone()).ok();
        }
    }

    /// Waits until the nodes that answer have been given what is queued now.
    pub async fn flushed(&self) {
        let goal = |link: &Link| {
            let done = link.state.done_bytes.borrow();
            (link.state.done_bytes.subscribe(), *done + link.state.queued_bytes.load(Relaxed))
        };
        let works = |link: &&Link| !link.state.is_failing.load(Relaxed);
        let goals: Vec<_> = self.links.lock().1.values().filter(works).map(goal).collect();
        for (mut done, goal) in goals {
            timeout(CALL_TIMEOUT, done.wait_for(|&done| done >= goal)).await.ok();
        }
    }

    pub async fn wait_for_room(&self) {
        let is_behind = |link: &Link| {
            link.state.queued_bytes.load(Relaxed) > BACKLOG_BYTES && !link.state.is_failing.load(Relaxed)
        };
        while self.links.lock().1.values().any(is_behind) {
            sleep(BACKLOG_POLL).await;
        }
    }
}

async fn run(
    node: Arc<StoreNode>,
    (group, address): Peer,
    state: Arc<LinkState>,
    mut queued: mpsc::UnboundedReceiver<Publication>,
) {
    let link = node.host.random();
    for number in 1.. {
        let Some(first) = queued.recv().await else { return };
        let (mut bytes, mut publications) = (size(&first), vec![first]);
        while bytes < BATCH_BYTES
            && let Ok(next) = queued.try_recv()
        {
            bytes += size(&next);
            publications.push(next);
        }
        let batch = Publications { link, number, publications };
        for attempt in 1..=ATTEMPTS {
            let sent =
                call_peer(&node, &group, &address, Call::Publish(batch.clone()), CALL_TIMEOUT * attempt)
                    .await;
            state.is_failing.store(!matches!(sent, Ok(Ok(_))), Relaxed);
            if !state.is_failing.load(Relaxed) {
                break;
            }
            sleep(RETRY_PAUSE).await;
        }
        if state.is_failing.load(Relaxed) {
            let stale: Vec<_> = std::iter::from_fn(|| queued.try_recv().ok()).collect();
            bytes += stale.iter().map(size).sum::<usize>();
            node.counters.dropped_messages.inc_by((batch.publications.len() + stale.len()) as u64);
        }
        state.done_bytes.send_modify(|done| {
            *done += bytes;
            state.queued_bytes.fetch_sub(bytes, Relaxed);
        });
    }
}
