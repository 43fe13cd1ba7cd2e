//! How the rest of a node sees its state machine: the latest snapshot, and signals of what has changed.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use shardwright_placement::keys::slot_of_key;
use shardwright_redis::data::layout;
use shardwright_replica::{Changes, Replica};
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use crate::{
    machine::{Publisher, Snapshot, State, StoreMachine},
    outbox::{Outbox, Source},
    tracked_keys::TrackedKeys,
};

#[derive(Default)]
pub(crate) struct Published {
    latest: RwLock<Arc<Snapshot>>,
    /// Signals each change of ownership or topology. Commands that wait for their shard listen to it.
    pub routing: watch::Sender<()>,
    /// Signals each new snapshot.
    pub applied: watch::Sender<()>,
    pub outbox: Outbox,
    pub awaited: AwaitedKeys,
    pub tracked: TrackedKeys,
    pub tenure: Mutex<Tenure>,
}

/// When shards came and went, as far as this process has seen.
#[derive(Default, Clone, Copy)]
pub(crate) struct Tenure {
    /// When the group began to serve, after having no shard.
    pub since: Option<Instant>,
    /// When it last deleted a shard that it had handed off.
    pub last_departure: Option<Instant>,
}

impl Tenure {
    fn note(&mut self, before: &State, after: &State) {
        if before.served().next().is_none() && after.served().next().is_some() {
            self.since = Some(Instant::now());
        }
        if before
            .shards
            .iter()
            .zip(after.shards.iter())
            .any(|(old, new)| old.live.is_some() && new.live.is_none())
        {
            self.last_departure = Some(Instant::now());
        }
    }
}

/// The stored keys that blocked commands wait for.
#[derive(Default)]
pub(crate) struct AwaitedKeys {
    /// Each key with whether it has changed, and those that have.
    keys: Mutex<(BTreeMap<Bytes, bool>, Vec<Bytes>)>,
    pub signal: Notify,
}

impl AwaitedKeys {
    pub fn add(&self, key: Bytes) {
        self.keys.lock().0.entry(key).or_default();
    }

    pub fn contains(&self, key: &Bytes) -> bool {
        self.keys.lock().0.contains_key(key)
    }

    pub fn remove(&self, key: &Bytes) {
        self.keys.lock().0.remove(key);
    }

    /// Those that have changed since the last call.
    pub fn take_changed(&self) -> Vec<Bytes> {
        let (marks, changed) = &mut *self.keys.lock();
        changed.retain(|key| marks.get_mut(key).map(std::mem::take).is_some());
        std::mem::take(changed)
    }

    fn note(&self, changes: &Changes) {
        let (marks, changed) = &mut *self.keys.lock();
        if marks.is_empty() {
            return;
        }
        for key in changes.rows.keys().filter_map(|row| Some(row.slice_ref(layout::key_of(row)?))) {
            if marks.get_mut(&key).is_some_and(|mark| !std::mem::replace(mark, true)) {
                changed.push(key);
                self.signal.notify_one();
            }
        }
    }
}

impl Published {
    pub fn latest(&self) -> Arc<Snapshot> {
        self.latest.read().clone()
    }

    pub fn source<'a>(&'a self, replica: &'a Replica<StoreMachine>) -> Source<'a> {
        Source { replica, latest: &self.latest, applied: &self.applied }
    }
}

/// The key whose record a row is, as clients name it. Retries have records too, in another area.
fn key_in_served_copy<'a>(state: &State, row: &'a Bytes) -> Option<&'a [u8]> {
    let key = layout::key_of(row)?.get(usize::from(state.is_standalone())..)?;
    let (areas, _) = state.served_copy(slot_of_key(key).into())?;
    row.starts_with(&layout::in_area(areas.keys, &[])).then_some(key)
}

impl Publisher for Published {
    fn publish(&self, snapshot: Snapshot, changes: &Changes) {
        let next = Arc::new(snapshot);
        let before = self.latest();
        if !Arc::ptr_eq(&before.state.shards, &next.state.shards) {
            self.tenure.lock().note(&before.state, &next.state);
        }
        let replace = || std::mem::replace(&mut *self.latest.write(), next.clone());
        let last = self.outbox.noted.track(&next, changes, || self.outbox.parts.track(changes, replace));
        self.outbox.tidy(&next);
        self.applied.send(()).ok();
        self.awaited.note(changes);
        let copies =
            |state: &State| state.served().map(|(shard, areas)| (shard, areas.keys)).collect::<Vec<_>>();
        // A shard has come or gone, or a flush has replaced its keys.
        if !Arc::ptr_eq(&last.state.shards, &next.state.shards) && copies(&last.state) != copies(&next.state)
        {
            self.tracked.flush();
        }
        let key_of = |row| key_in_served_copy(&next.state, row);
        self.tracked.note_changes(changes.rows.keys().filter_map(key_of));
        if !Arc::ptr_eq(&last.state.shards, &next.state.shards)
            || !Arc::ptr_eq(&last.state.topology, &next.state.topology)
        {
            self.routing.send_replace(());
        }
    }

    fn reset(&self) {
        self.outbox.noted.clear();
        self.outbox.parts.clear();
        self.tracked.flush();
    }
}
