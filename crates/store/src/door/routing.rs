//! Whether a slot's commands run here, go elsewhere, or wait.
//!
//! Stock clients do not agree on what to do with TRYAGAIN, so during an election or a hand-off a command is held.
//! The old holder holds it until it has a route at least as new as its own release, and the target from the moment
//! that it has the last changes. So neither sends a client back to the other.

use std::time::Duration;

use shardwright_replica::Status;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use crate::{
    machine::State,
    pb::{self, Report},
    resp::Reply,
    shared::Shared,
};

/// Shorter than any stock client waits before it sends a command again.
const HOLD: Duration = Duration::from_millis(1500);
/// A leader that is passing leadership on refuses writes with no change in its status, so a hold also polls.
const HOLD_POLL: Duration = Duration::from_millis(10);

pub(super) enum Way {
    Here,
    Moved(Reply),
    /// With the error to give if that takes too long.
    Hold(&'static str),
}

pub(super) const NO_LEADER: &str = "CLUSTERDOWN The cluster is down";
const NOT_SERVED: &str = "CLUSTERDOWN Hash slot not served";

impl State {
    pub(super) fn group(&self, name: &str) -> Option<&Report> {
        self.topology.groups.iter().find(|report| report.store_group == name)
    }

    /// The group that the controller last named for a shard, and its epoch.
    pub(super) fn route(&self, shard: u32) -> Option<(&Report, u64)> {
        let pb::Topology { groups, holders, epochs } = &*self.topology;
        Some((
            groups.get((*holders.get(shard as usize)? as usize).checked_sub(1)?)?,
            *epochs.get(shard as usize)?,
        ))
    }
}

pub(super) fn way(state: &State, own: &str, status: &Status, slot: u16) -> Way {
    let moved = |node: Option<&pb::Node>| match node.filter(|node| !node.redis.is_empty()) {
        Some(node) => {
            Way::Moved(Reply::Error(format!("MOVED {slot} {}", node.redis.replace(['[', ']'], ""))))
        }
        None => Way::Hold(NO_LEADER),
    };
    let Some((number, shard)) = state.shard_of(slot) else { return Way::Hold(NOT_SERVED) };
    if shard.serving != 0 {
        return if status.is_leader() {
            Way::Here
        } else {
            moved(state.group(own).and_then(|it| it.node(status.leader?)))
        };
    }
    // A node that is cut off has routes of any age, and two such nodes could send a client to and fro for ever.
    if status.leader.is_none() {
        return Way::Hold(NO_LEADER);
    }
    let sealed_at = shard.staged.filter(|staged| staged.sealed).map_or(0, |staged| staged.epoch + 1);
    match state.route(number) {
        Some((group, epoch)) if group.store_group != own && epoch >= shard.released.max(sealed_at) => {
            moved(group.node(group.leader))
        }
        _ => Way::Hold(NOT_SERVED),
    }
}

/// The wait of one lot of commands.
#[derive(Default)]
pub(super) struct Hold(Option<(Instant, watch::Receiver<()>, watch::Receiver<Status>)>);

impl Hold {
    /// Returns when the way may have changed. Gives false once the commands have been held long enough.
    pub async fn wait(&mut self, shared: &Shared) -> bool {
        let Some((deadline, routing, status)) = &mut self.0 else {
            // Look again at once: a change may have come before this subscription.
            self.0 = Some((
                Instant::now() + HOLD,
                shared.published.routing.subscribe(),
                shared.replica.watch_status(),
            ));
            return true;
        };
        if Instant::now() >= *deadline {
            return false;
        }
        tokio::select! {
            biased;
            _ = routing.changed() => {}
            _ = status.changed() => {}
            () = sleep_until(Instant::now() + HOLD_POLL) => {}
        }
        true
    }
}
