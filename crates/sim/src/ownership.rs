//! Checks that no two store groups serve one shard.
//!
//! What a group serves is read from the newest state that any of its nodes has applied. A node that lags does not
//! count, because it admits nothing before the read barrier or the log has brought it up to date.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;
use shardwright_placement::keys::slots_of_shard;
use shardwright_replica::{
    applied_index,
    disk::{Disk, MemoryDisk},
};
use shardwright_store::{Inventory, inventory};
use shardwright_testkit::guarantee;
use tokio::sync::watch;

#[derive(Default)]
pub(crate) struct Ownership {
    groups: Mutex<BTreeMap<String, Served>>,
    /// Some scenarios make a second owner on purpose, such as a group that was abandoned.
    is_enforced: AtomicBool,
}

#[derive(Default)]
struct Served {
    index: u64,
    /// The runs of slots that it serves. Groups may differ in how many shards they know of.
    slots: Vec<Range<u16>>,
}

impl Ownership {
    pub fn enforce(&self) {
        self.is_enforced.store(true, Ordering::Relaxed);
    }

    /// Looks at a node's rows after each change, before any virtual time has passed.
    pub async fn follow(self: Arc<Self>, group: String, disk: MemoryDisk, mut changes: watch::Receiver<()>) {
        while changes.changed().await.is_ok() {
            let view = disk.view();
            let mut groups = self.groups.lock();
            let index = applied_index(&view).unwrap();
            let known = groups.entry(group.clone()).or_default();
            if index <= known.index {
                continue;
            }
            let Inventory { shards, served, .. } = inventory(&*view).unwrap();
            *known =
                Served { index, slots: served.keys().map(|&shard| slots_of_shard(shard, shards)).collect() };
            for ours in groups[&group].slots.iter().filter(|_| self.is_enforced.load(Ordering::Relaxed)) {
                let overlaps = |theirs: &Range<u16>| theirs.start < ours.end && ours.start < theirs.end;
                let owners: Vec<_> = groups
                    .iter()
                    .filter(|(_, it)| it.slots.iter().any(overlaps))
                    .map(|(name, _)| name)
                    .collect();
                guarantee!("one owner", owners.len() == 1, "slots {ours:?} are served by {owners:?}");
            }
        }
    }
}
