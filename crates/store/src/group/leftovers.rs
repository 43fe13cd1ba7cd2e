//! Deletes the copies that no order will ever drop.
//!
//! A controller that is restored from a backup knows nothing of the hand-offs that were under way. Their staged and
//! released copies would stay for ever.

use std::{convert::Infallible, time::Duration};

use shardwright_client::{Client, Worker};
use tokio::time::sleep;

use super::rollback::Ledger;
use crate::{
    node::{Standing, StoreNode},
    pb::transition::Step,
};

const CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub(super) async fn drop_leftovers(node: &StoreNode, controller: &Client, worker: &Worker) -> Infallible {
    loop {
        sleep(CHECK_INTERVAL).await;
        let snapshot = node.published.latest();
        let suspects: Vec<_> = snapshot.state.superseded().map(|(number, shard)| (number, *shard)).collect();
        let shards = snapshot.state.shards.len();
        drop(snapshot);
        // Until a restored group has attached, the controller speaks of the data that it is to replace.
        if suspects.is_empty()
            || worker.since_renewal().is_none()
            || *node.standing.read() != Standing::Current
        {
            continue;
        }
        let Ok(ledger) = Ledger::read(node, controller, shards).await else { continue };
        for (number, shard) in suspects {
            // A group serves the shard at a later epoch and owes nobody a step, so this copy can never be wanted.
            let Some((holder, _)) = ledger.settled(number).filter(|&(_, epoch)| epoch > shard.epoch) else {
                continue;
            };
            let is_frozen = shard.live != shard.served();
            if is_frozen && *holder == node.settings.group {
                continue;
            }
            // A drop deletes a live copy only at the epoch of its release. An order that has come meanwhile has a
            // higher epoch, so these are then refused.
            for step in is_frozen.then_some(Step::Freeze(true)).into_iter().chain([Step::Drop(true)]) {
                let epoch = shard.epoch + u64::from(is_frozen);
                node.step(shards, number, epoch, step).await.ok();
            }
        }
    }
}
