//! Finds out whether a whole group has been started from older copies of its disks.
//!
//! Raft cannot tell, but the controller can, if the group has taken part in a hand-off since the copy was made. A group
//! logs each step before it acknowledges it. So its log must have every step that the controller has seen acknowledged,
//! and a group whose log lacks one has lost writes as well.

use shardwright_client::{Client, Name, Status};
use shardwright_proto::{FromWire, model::Routes, v1};

use super::binding::AttachError;
use crate::{
    node::{Standing, StoreNode},
    pb::{Chunk, Shard, chunk::Phase, transition::Step},
};

/// Who holds each shard, as the controller has it.
pub(super) struct Ledger {
    routes: Routes,
    status: Status,
}

impl Ledger {
    pub async fn read(node: &StoreNode, controller: &Client, shards: usize) -> Result<Self, AttachError> {
        let map = controller.map(&*node.settings.map);
        // In this order, so that the status is at least as new as the routes.
        let request = v1::RoutesRequest { map: map.name().to_owned() };
        let routes = Routes::from_wire(controller.transport().call(request).await?)?;
        let status = map.status().await?;
        let state = &node.published.latest().state;
        if (status.map.generation, status.map.id) != (routes.generation, state.map_id())
            || [routes.epochs.len(), status.holders.len()] != [shards; 2]
        {
            return Err(AttachError::Retry("the map was replaced or has grown meanwhile".to_owned()));
        }
        Ok(Self { routes, status })
    }

    /// The holder and the epoch of a shard that no hand-off is under way for.
    pub fn settled(&self, shard: u32) -> Option<(&Name, u64)> {
        let (Self { routes, status }, place) = (self, shard as usize);
        let is_settled =
            status.holders[place] == routes.holders[place] && status.unsettled.binary_search(&shard).is_err();
        Some((routes.holders[place].as_ref().filter(|_| is_settled)?, routes.epochs[place]))
    }
}

/// Compares the group's shards with the controller's ledger, and sets the node's [`Standing`].
pub(super) async fn check(node: &StoreNode, controller: &Client) -> Result<(), AttachError> {
    let map = controller.map(&*node.settings.map);
    let own = &node.settings.group;
    // In this order, so that the shards are at least as new as the ledger.
    let count = node.published.latest().state.shards.len();
    let ledger = Ledger::read(node, controller, count).await?;
    let routes = &ledger.routes;
    node.replica.barrier().await.map_err(|error| AttachError::Retry(error.to_string()))?;
    let shards = node.published.latest().state.shards.clone();
    if shards.len() != count {
        return Err(AttachError::Retry("the map has grown meanwhile".to_owned()));
    }
    let was_adopted = map.history(Some(2), None).await?.events.iter().any(|event| event.reason == "adopted");

    let mut evidence = None;
    let mut repairs = Vec::new();
    for (number, shard) in (0..).zip(shards.iter()) {
        let place = number as usize;
        let epoch = routes.epochs[place];
        let Some(holder) = routes.holders[place].as_ref().filter(|_| epoch >= shard.epoch) else { continue };
        let transition = |epoch, step| (number, epoch, step);
        let is_settled = ledger.settled(number).is_some();
        // The first holders of an adopted map were never ordered to acquire anything.
        let was_acquired = holder == own && is_settled && !(was_adopted && shard.epoch == 0);
        if holder != own && shard.serving != 0 && epoch > shard.epoch {
            evidence = Some(format!("it still has shard {number}, which went to {holder} at epoch {epoch}"));
            repairs
                .extend([Step::Freeze(true), Step::Drop(true)].map(|step| transition(shard.epoch + 1, step)));
        } else if was_acquired && shard.serving != epoch {
            evidence.get_or_insert(format!("it has no record of taking shard {number} at epoch {epoch}"));
            repairs.extend(steps_to_serve(shard, epoch).into_iter().map(|step| transition(epoch, step)));
        }
    }

    let standing = match evidence {
        None => Standing::Current,
        Some(evidence) if node.settings.accept_rollback => {
            tracing::warn!(
                "serving from an older copy of the group's data, as --accept-rollback allows: {evidence}"
            );
            for (shard, epoch, step) in repairs {
                node.step(count, shard, epoch, step).await.map_err(AttachError::Retry)?;
            }
            Standing::Current
        }
        Some(evidence) => {
            tracing::error!(
                "this group was started from an older copy of its data, and serves nothing: {evidence}. Put the newest \
                 copy back, or restart it with --accept-rollback and lose the writes made since"
            );
            Standing::RolledBack(evidence)
        }
    };
    *node.standing.write() = standing;
    Ok(())
}

/// Serves whatever whole copy of the shard there is. Half a copy is replaced by an empty one.
fn steps_to_serve(shard: &Shard, epoch: u64) -> Vec<Step> {
    let Some(partial) = shard.staged.filter(|staged| staged.epoch == epoch && !staged.sealed) else {
        return vec![Step::Acquire(false)];
    };
    let transfer = !partial.transfer;
    let last = Chunk { transfer, phase: Phase::Last.into(), ..Chunk::default() };
    vec![Step::Stage(transfer), Step::Fill(last), Step::Acquire(true)]
}
