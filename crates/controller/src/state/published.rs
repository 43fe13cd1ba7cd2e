//! How readers see the state machine: they take the latest snapshot, and can wait for a map or a group to change.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::{Mutex, RwLock};
use shardwright_placement::Name;
use shardwright_replica::{View, disk::MemoryRows};
use tokio::sync::watch;

use super::map::State;

/// The state, and the rows that it was derived from, as of one log index.
pub(crate) struct Snapshot {
    pub state: State,
    pub rows: View,
    /// The log's time.
    pub unix_millis: u64,
}

/// A part of the state that a reader can wait on.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Topic {
    Map(Name),
    /// One group of a map: its orders, its place and its session.
    Group(Name, Name),
}

pub(crate) struct Published {
    latest: RwLock<Arc<Snapshot>>,
    topics: Mutex<Topics>,
}

#[derive(Default)]
struct Topics {
    senders: BTreeMap<Topic, watch::Sender<()>>,
    /// When there are this many senders, those with no receiver are removed.
    prune_at: usize,
}

impl Default for Published {
    fn default() -> Self {
        let empty =
            Snapshot { state: State::default(), rows: Arc::new(MemoryRows::default()), unix_millis: 0 };
        Self { latest: RwLock::new(Arc::new(empty)), topics: Mutex::default() }
    }
}

impl Published {
    pub fn latest(&self) -> Arc<Snapshot> {
        self.latest.read().clone()
    }

    /// Signals each change to `topic`. To miss no change, subscribe before calling `latest`.
    pub fn subscribe(&self, topic: Topic) -> watch::Receiver<()> {
        let mut topics = self.topics.lock();
        if topics.senders.len() >= topics.prune_at {
            topics.senders.retain(|_, sender| sender.receiver_count() > 0);
            topics.prune_at = 64 + 2 * topics.senders.len();
        }
        topics.senders.entry(topic).or_default().subscribe()
    }

    /// Replaces the snapshot, and wakes the subscribers of each topic that changed.
    pub(crate) fn replace(&self, next: Snapshot) {
        let next = Arc::new(next);
        let last = std::mem::replace(&mut *self.latest.write(), next.clone());
        let topics = self.topics.lock();
        if topics.senders.is_empty() {
            return;
        }
        let wake = |topic: Topic| topics.senders.get(&topic).map(|sender| sender.send_replace(()));
        let old_maps = &last.state.maps;
        let new_maps = &next.state.maps;
        for name in new_maps.keys().chain(old_maps.keys().filter(|name| !new_maps.contains_key(*name))) {
            let old = old_maps.get(name);
            let new = new_maps.get(name);
            if old.zip(new).is_some_and(|(old, new)| Arc::ptr_eq(old, new)) {
                continue;
            }
            wake(Topic::Map(name.clone()));
            let [old, new] = [old, new].map(|map| map.map(|map| map.ledger.clone()).unwrap_or_default());
            for (group, _, _) in new.groups_since(&old) {
                wake(Topic::Group(name.clone(), group.clone()));
            }
        }
    }
}
