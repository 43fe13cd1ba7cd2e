//! How many subscribers the other nodes of a standalone store have, so that PUBLISH and PUBSUB count as one server would.
//!
//! Each node tells the others of every change before it confirms it to its client, and repeats that it is there once a
//! second. Its subscribers stop counting when it falls silent.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use shardwright_host::Task;
use shardwright_redis::{commands::table::Topic, limits::ARGUMENT_OVERHEAD_BYTES};
use shardwright_replica::Level;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use crate::{
    node::StoreNode,
    pb::{Subscriptions, peer_reply::Answer, peer_request::Call, subscriptions::Count},
    peers::{call_peer, relink},
};

const HEARTBEAT: Duration = Duration::from_secs(1);
const SILENCE: Duration = Duration::from_secs(3);
const CALL_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const MESSAGE_BYTES: usize = 1 << 20;

/// For each kind of topic, the number of subscribers by name.
pub(super) type Counts = [BTreeMap<Bytes, u64>; 4];
/// By group and address.
type Links = BTreeMap<(String, String), (Arc<Link>, Task)>;

pub(super) struct Census {
    own: Arc<Own>,
    /// By sender.
    heard: Mutex<BTreeMap<u64, Heard>>,
    _task: Task,
}

struct Heard {
    at: Instant,
    number: u64,
    counts: Counts,
}

/// This node's side.
struct Own {
    node: Arc<StoreNode>,
    /// Its counts, and a link to each other node.
    state: Mutex<(Counts, Links)>,
    /// How many changes there have been.
    changes: watch::Sender<u64>,
}

#[derive(Default)]
struct Link {
    unsent: Mutex<BTreeSet<(usize, Bytes)>>,
    /// How many of the changes the other node has. All of them count as sent while it cannot be reached.
    sent: watch::Sender<u64>,
}

impl Census {
    pub fn new(node: Arc<StoreNode>) -> Self {
        let host = node.host.clone();
        let own = Arc::new(Own { node, state: Mutex::default(), changes: Default::default() });
        Self { _task: host.task(own.clone().keep_links()), own, heard: Mutex::default() }
    }

    /// Records how many subscribers a name now has on this node.
    pub fn set(&self, topic: Topic, name: &Bytes, subscribers: usize) {
        let (counts, links) = &mut *self.own.state.lock();
        set(counts, topic as usize, name.clone(), subscribers as u64);
        links.values().for_each(|(link, _)| _ = link.unsent.lock().insert((topic as usize, name.clone())));
        self.own.changes.send_modify(|changes| *changes += 1);
    }

    /// Waits until the nodes that can be reached know of every change so far.
    pub async fn announced(&self) {
        let changes = *self.own.changes.borrow();
        let links: Vec<_> = self.own.state.lock().1.values().map(|(link, _)| link.sent.subscribe()).collect();
        for mut sent in links {
            sent.wait_for(|&sent| sent >= changes).await.ok();
        }
    }

    /// Gives false if a message before this one is missing, so that the sender starts over.
    pub fn receive(&self, Subscriptions { sender, number, starts_over, counts }: Subscriptions) -> bool {
        let mut all = self.heard.lock();
        all.retain(|_, heard| heard.at.elapsed() < SILENCE);
        let last = all.get(&sender).map(|heard| heard.number);
        if starts_over && last < Some(number) {
            all.insert(sender, Heard { at: Instant::now(), number, counts: Counts::default() });
        } else if last.map(|last| last + 1) != Some(number) {
            return false;
        }
        all.entry(sender).and_modify(|heard| {
            (heard.at, heard.number) = (Instant::now(), number);
            for Count { topic, name, subscribers } in
                counts.into_iter().filter(|count| count.topic <= Topic::Monitor as u32)
            {
                // A slice would keep the whole message alive.
                set(&mut heard.counts, topic as usize, name.to_vec().into(), subscribers);
            }
        });
        true
    }

    /// Visits the counts of each other node.
    pub fn each_node(&self, visit: impl FnMut(&Counts)) {
        self.heard
            .lock()
            .values()
            .filter(|heard| heard.at.elapsed() < SILENCE)
            .map(|heard| &heard.counts)
            .for_each(visit);
    }
}

impl Drop for Census {
    /// The links' tasks hold what holds them.
    fn drop(&mut self) {
        self.own.state.lock().1.clear();
    }
}

fn set(counts: &mut Counts, topic: usize, name: Bytes, subscribers: u64) {
    _ = if subscribers == 0 { counts[topic].remove(&name) } else { counts[topic].insert(name, subscribers) };
}

impl Own {
    /// Keeps a link to each other node.
    async fn keep_links(self: Arc<Self>) {
        let mut routing = self.node.published.routing.subscribe();
        loop {
            if self.node.replica.level() >= Level::THREE {
                let topology = self.node.published.latest().state.topology.clone();
                relink(&self.node, &topology, &mut self.state.lock().1, |peer| {
                    let link = Arc::<Link>::default();
                    (link.clone(), self.node.host.task(self.clone().tell(peer, link)))
                });
            }
            // The level can rise with no other change.
            timeout(HEARTBEAT, routing.changed()).await.ok();
        }
    }

    async fn tell(self: Arc<Self>, (group, address): (String, String), link: Arc<Link>) {
        let (mut changes, mut starts_over) = (self.changes.subscribe(), true);
        let sender = self.node.host.random();
        for number in 1.. {
            let so_far = *changes.borrow_and_update();
            let (counts, is_all) = self.take_unsent(&link, starts_over);
            let news = Subscriptions { sender, number, starts_over, counts };
            let answer =
                call_peer(&self.node, &group, &address, Call::Subscriptions(news), CALL_TIMEOUT).await;
            starts_over = !matches!(answer, Ok(Ok(Answer::Done(true))));
            if !matches!(answer, Ok(Ok(_))) {
                link.sent.send_replace(u64::MAX);
                sleep(RETRY_PAUSE).await;
            } else if !starts_over && is_all {
                link.sent.send_replace(so_far);
                timeout(HEARTBEAT, changes.changed()).await.ok();
            }
        }
    }

    /// As many of the counts that the other node lacks as fit in a message, and whether that is all of them.
    fn take_unsent(&self, link: &Link, starts_over: bool) -> (Vec<Count>, bool) {
        let (counts, _) = &*self.state.lock();
        let mut unsent = link.unsent.lock();
        if starts_over {
            let names = counts
                .iter()
                .enumerate()
                .flat_map(|(topic, names)| names.keys().map(move |it| (topic, it.clone())));
            *unsent = names.collect();
        }
        let (mut taken, mut bytes) = (Vec::new(), 0);
        while bytes < MESSAGE_BYTES
            && let Some((topic, name)) = unsent.pop_first()
        {
            bytes += name.len() + ARGUMENT_OVERHEAD_BYTES;
            taken.push(Count {
                topic: topic as u32,
                subscribers: counts[topic].get(&name).copied().unwrap_or(0),
                name,
            });
        }
        (taken, unsent.is_empty())
    }
}
