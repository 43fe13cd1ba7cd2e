//! Which controller node to ask next.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use shardwright_host::Host;
use shardwright_proto::Connection;
use tokio::{sync::Notify, time::Instant};

/// After a node fails, the client ignores followers that name it as the leader for this long. Its advertised address
/// may be one that only the other nodes can reach.
const AVOID_FOR: Duration = Duration::from_secs(10);
/// How many leader addresses learnt from followers are kept, beyond the endpoints given.
const MAX_LEARNT: usize = 16;

pub(crate) struct Node {
    pub address: String,
    pub connection: Connection,
    /// Tells the calls that wait on this node that another call found it silent.
    pub hung: Notify,
    failed_at: Mutex<Option<Instant>>,
}

pub(crate) struct Nodes {
    host: Host,
    given: usize,
    /// All known nodes, and the one in use.
    known: Mutex<(Vec<Arc<Node>>, Arc<Node>)>,
}

fn node(host: &Host, address: &str) -> Arc<Node> {
    let connection = Connection::new(host.channel(address));
    Arc::new(Node {
        address: address.to_owned(),
        connection,
        hung: Notify::new(),
        failed_at: Mutex::new(None),
    })
}

impl Nodes {
    /// Gives `None` if there are no endpoints.
    pub fn new(host: Host, endpoints: &[String]) -> Option<Self> {
        let all: Vec<_> = endpoints.iter().map(|address| node(&host, address)).collect();
        let first = all.first()?.clone();
        Some(Self { host, given: all.len(), known: Mutex::new((all, first)) })
    }

    pub fn current(&self) -> Arc<Node> {
        self.known.lock().1.clone()
    }

    pub fn count(&self) -> usize {
        self.known.lock().0.len()
    }

    /// Records that `node` failed. If it is the one in use, switches to the node whose last failure is longest ago.
    pub fn failed(&self, node: &Arc<Node>) {
        *node.failed_at.lock() = Some(Instant::now());
        let (all, current) = &mut *self.known.lock();
        let others = all.iter().filter(|other| !Arc::ptr_eq(other, node));
        if Arc::ptr_eq(current, node)
            && let Some(next) = others.min_by_key(|other| *other.failed_at.lock())
        {
            *current = next.clone();
        }
    }

    /// Switches to the leader that a follower named, unless that node failed recently.
    pub fn follow(&self, leader: &str) {
        let (all, current) = &mut *self.known.lock();
        match all.iter().find(|node| node.address == leader) {
            Some(node) if node.failed_at.lock().is_some_and(|at| at.elapsed() < AVOID_FOR) => {}
            Some(node) => *current = node.clone(),
            None => {
                if all.len() == self.given + MAX_LEARNT {
                    all.remove(self.given);
                }
                *current = node(&self.host, leader);
                all.push(current.clone());
            }
        }
    }
}
