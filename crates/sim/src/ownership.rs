//! Checks that no two store groups serve one shard.
//!
//! What a group serves is read from the newest state that any of its nodes has applied. A node that lags does not
//! count, because it admits nothing before the read barrier or the log has brought it up to date.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;
use shardwright_replica::{
    applied_index,
    disk::{Disk, MemoryDisk},
};
use shardwright_store::inventory;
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
    epochs: BTreeMap<u32, u64>,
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
            *known = Served { index, epochs: inventory(&*view).unwrap().served };
            for shard in groups[&group].epochs.keys().filter(|_| self.is_enforced.load(Ordering::Relaxed)) {
                let owners: Vec<_> =
                    groups.iter().filter_map(|(name, it)| Some((name, it.epochs.get(shard)?))).collect();
                guarantee!("one owner", owners.len() == 1, "shard {shard} is served by {owners:?}");
            }
        }
    }
}
