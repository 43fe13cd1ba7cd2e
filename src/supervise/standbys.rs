//! Keeps a standby's copies in sync, by running `--follow` again and again.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use shardwright_client::{BoxError, Follow};
use tokio::{sync::mpsc, task::JoinHandle, time::sleep};

use super::hooks::Hooks;

pub struct Standbys {
    pub hooks: Arc<Hooks>,
    repeating: Mutex<BTreeMap<u32, JoinHandle<()>>>,
    /// Takes each shard whose copy has fallen out of sync, and why.
    stale: mpsc::UnboundedSender<(u32, BoxError)>,
}

impl Standbys {
    pub fn new(hooks: Arc<Hooks>, stale: mpsc::UnboundedSender<(u32, BoxError)>) -> Self {
        Self { hooks, repeating: Mutex::default(), stale }
    }

    pub async fn follow(&self, order: &Follow) -> Result<(), BoxError> {
        self.hooks.follow(order).await?;
        let (hooks, stale, shard, order) =
            (self.hooks.clone(), self.stale.clone(), order.shard, order.clone());
        let repeat = async move {
            loop {
                sleep(hooks.follow_every).await;
                if let Err(error) = hooks.follow(&order).await {
                    return drop(stale.send((shard, error)));
                }
            }
        };
        self.repeating.lock().insert(shard, tokio::spawn(repeat));
        Ok(())
    }

    /// Kills a run that is under way.
    pub async fn unfollow(&self, shard: u32) {
        let task = self.repeating.lock().remove(&shard);
        if let Some(task) = task {
            task.abort();
            task.await.ok();
        }
    }
}
