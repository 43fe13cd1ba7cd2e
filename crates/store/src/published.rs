//! How the rest of a node sees its state machine: the latest snapshot, and signals of what has changed.

use std::sync::Arc;

use parking_lot::RwLock;
use shardwright_replica::Changes;
use tokio::sync::watch;

use crate::{
    machine::{Publisher, Snapshot},
    outbox::Outbox,
};

#[derive(Default)]
pub(crate) struct Published {
    latest: RwLock<Arc<Snapshot>>,
    /// Signals each change of ownership or topology. Commands that wait for their shard listen to it.
    pub routing: watch::Sender<()>,
    pub outbox: Outbox,
}

impl Published {
    pub fn latest(&self) -> Arc<Snapshot> {
        self.latest.read().clone()
    }
}

impl Publisher for Published {
    fn publish(&self, snapshot: Snapshot, changes: &Changes) {
        let next = Arc::new(snapshot);
        let replace = || std::mem::replace(&mut *self.latest.write(), next.clone());
        let last = self.outbox.track(&next, changes, replace);
        if !Arc::ptr_eq(&last.state.shards, &next.state.shards)
            || !Arc::ptr_eq(&last.state.topology, &next.state.topology)
        {
            self.routing.send_replace(());
        }
    }

    fn reset(&self) {
        self.outbox.clear();
    }
}
