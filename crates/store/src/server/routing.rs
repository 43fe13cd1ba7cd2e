//! Decides whether a slot's commands run on this node, run elsewhere, or wait.
//!
//! Stock clients do not agree on what to do with TRYAGAIN, so during an election or a hand-off a command waits here
//! instead. During a hand-off, the old holder lets it wait until it knows a route at least as new as its own release.
//! The target lets it wait from the moment that it has the last changes. So neither sends a client back to the other.

use std::{collections::BTreeMap, time::Duration};

use shardwright_redis::resp::Reply;
use shardwright_replica::Status;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::clients::Client;
use crate::{
    job::Outcome,
    machine::State,
    node::{Standing, StoreNode},
    pb,
};

/// Shorter than any stock client waits before it sends a command again.
const MAX_WAIT: Duration = Duration::from_millis(1500);
/// For clients that cannot be redirected, and have nowhere better to go.
pub(super) const LONG_WAIT: Duration = Duration::from_secs(30);
/// A leader that is passing leadership on refuses writes with no change in its status, so a wait also polls.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(super) const NO_LEADER: &str = "CLUSTERDOWN The cluster is down";
pub(super) const ROLLED_BACK: &str =
    "CLUSTERDOWN This group was started from an older copy of its data; see `shardwright status`";
const NOT_SERVED: &str = "CLUSTERDOWN Hash slot not served";

pub(super) enum Routing {
    Here,
    Elsewhere(Peer),
    /// The client gets this error.
    Refuse(Reply),
    /// Nobody is known to serve the slot yet. The client gets this error if that lasts too long.
    Wait(&'static str),
}

/// The leader that serves a slot, as far as this node knows.
#[derive(Clone, PartialEq)]
pub(super) struct Peer {
    pub group: String,
    pub node: pb::Node,
}

impl Peer {
    pub fn redirect(&self, slot: u16) -> Reply {
        Reply::Error(moved(slot, &self.node.redis))
    }
}

impl Routing {
    /// The error for a client of a cluster, if it should not wait.
    pub fn refusal(self, slot: u16) -> Option<Reply> {
        match self {
            Self::Elsewhere(peer) => Some(peer.redirect(slot)),
            Self::Refuse(error) => Some(error),
            Self::Here | Self::Wait(_) => None,
        }
    }
}

pub(super) fn unknown_outcome(node: &StoreNode) -> Outcome {
    node.counters.unknown_outcomes.inc();
    Reply::error("UNKNOWN the write was not confirmed by a quorum, and may or may not have taken effect")
        .into()
}

/// redis-py answers one CLUSTERDOWN by sending its whole pipeline again, with the writes that other groups took. After
/// a redirect it sends only that command again, and now and then reloads its routes. So it is redirected to this node.
pub(super) fn without_clusterdown(node: &StoreNode, client: &Client, slot: Option<u16>, error: &mut String) {
    let Some(cause) = error.strip_prefix("CLUSTERDOWN ").filter(|_| !node.settings.standalone) else {
        return;
    };
    if ["redis-py", "valkey-py"].iter().any(|name| client.details.lock().library.starts_with(name)) {
        *error = match slot {
            _ if error == ROLLED_BACK => format!("ERR {cause}"),
            Some(slot) => moved(slot, &node.settings.redis),
            None => format!("TRYAGAIN {cause}"),
        };
    }
}

fn moved(slot: u16, address: &str) -> String {
    format!("MOVED {slot} {}", address.replace(['[', ']'], ""))
}

/// Routes the commands of one connection.
#[derive(Default)]
pub(super) struct Router {
    /// The error that a command of the current pipeline got, by slot. The pipeline's later commands for that slot get
    /// the same error. Otherwise they could take effect before the client has sent the first one again.
    refused: BTreeMap<u16, Reply>,
}

impl Router {
    pub fn route(&self, node: &StoreNode, state: &State, slot: u16) -> Routing {
        match self.refused.get(&slot) {
            Some(error) => Routing::Refuse(error.clone()),
            None => route(state, &node.settings.group, &node.replica.status(), &node.standing.read(), slot),
        }
    }

    pub fn note_refusal(&mut self, slot: u16, error: &Reply) {
        self.refused.insert(slot, error.clone());
    }

    pub fn end_pipeline(&mut self) {
        self.refused.clear();
    }
}

fn route(state: &State, own_group: &str, status: &Status, standing: &Standing, slot: u16) -> Routing {
    let node_of = |group: &pb::Report, id| match group.node(id).filter(|node| !node.redis.is_empty()) {
        Some(node) => Routing::Elsewhere(Peer { group: group.store_group.clone(), node: node.clone() }),
        None => Routing::Wait(NO_LEADER),
    };
    let Some((number, shard)) = state.shard_of(slot) else { return Routing::Wait(NOT_SERVED) };
    if shard.serving != 0 && status.is_leader() {
        return match (standing, state.holder(number)) {
            (Standing::Current, _) => Routing::Here,
            (Standing::Unchecked, _) => Routing::Wait(NOT_SERVED),
            (Standing::RolledBack(_), Some((group, epoch)))
                if group.store_group != own_group && epoch > shard.epoch =>
            {
                node_of(group, group.leader)
            }
            (Standing::RolledBack(_), _) => Routing::Refuse(Reply::error(ROLLED_BACK)),
        };
    }
    // A node that is cut off has routes of any age, and two such nodes could send a client to and fro for ever.
    let Some(leader) = status.leader else { return Routing::Wait(NO_LEADER) };
    if shard.serving != 0 {
        return state.group(own_group).map_or(Routing::Wait(NO_LEADER), |group| node_of(group, leader));
    }
    // A route below this epoch is from before a hand-off that this group is part of.
    let incoming = shard.staged.filter(|staged| staged.sealed).map_or(0, |staged| staged.epoch + 1);
    let lowest_epoch = shard.released.max(incoming);
    match state.holder(number) {
        Some((group, epoch)) if group.store_group != own_group && epoch >= lowest_epoch => {
            node_of(group, group.leader)
        }
        _ => Routing::Wait(NOT_SERVED),
    }
}

/// The time that commands have spent waiting for a leader or for their shard.
pub(super) struct RouteWait {
    limit: Duration,
    waiting: Option<Waiting>,
}

struct Waiting {
    deadline: Instant,
    routing: watch::Receiver<()>,
    status: watch::Receiver<Status>,
}

impl RouteWait {
    pub fn new(node: &StoreNode) -> Self {
        if node.settings.standalone { Self::long() } else { Self { limit: MAX_WAIT, waiting: None } }
    }

    pub fn long() -> Self {
        Self { limit: LONG_WAIT, waiting: None }
    }

    /// Returns true when the routing may have changed, and false once the commands have waited long enough.
    pub async fn until_change(&mut self, node: &StoreNode) -> bool {
        let Some(Waiting { deadline, routing, status }) = &mut self.waiting else {
            self.waiting = Some(Waiting {
                deadline: Instant::now() + self.limit,
                routing: node.published.routing.subscribe(),
                status: node.replica.watch_status(),
            });
            // The caller looks again at once, because a change may have come just before these subscriptions.
            return true;
        };
        if Instant::now() >= *deadline {
            return false;
        }
        tokio::select! {
            biased;
            _ = routing.changed() => {}
            _ = status.changed() => {}
            () = sleep(POLL_INTERVAL) => {}
        }
        true
    }
}
