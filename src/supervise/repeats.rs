//! The commands that run again and again: `--follow` for a standby's copy, and `--alive` for a shard that is served.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use shardwright_client::{BoxError, Follow, Order};
use tokio::{sync::mpsc, task::JoinHandle, time::sleep};

use super::hooks::Hooks;

const ALIVE_INTERVAL: Duration = Duration::from_secs(2);

/// Takes each shard that has failed, or that works again.
pub type Results = mpsc::UnboundedSender<(u32, Result<(), BoxError>)>;

pub struct Repeats {
    pub hooks: Arc<Hooks>,
    repeating: Mutex<BTreeMap<u32, JoinHandle<()>>>,
    results: Results,
}

impl Repeats {
    pub fn new(hooks: Arc<Hooks>, results: Results) -> Self {
        Self { hooks, repeating: Mutex::default(), results }
    }

    pub async fn follow(&self, order: &Follow) -> Result<(), BoxError> {
        if !self.hooks.can_follow() {
            return Ok(());
        }
        self.hooks.follow(order).await?;
        let (hooks, results, shard, mut order) =
            (self.hooks.clone(), self.results.clone(), order.shard, order.clone());
        order.parent = None;
        let repeat = async move {
            loop {
                sleep(hooks.follow_every).await;
                if let Err(error) = hooks.follow(&order).await {
                    return drop(results.send((shard, Err(error))));
                }
            }
        };
        self.repeating.lock().insert(shard, tokio::spawn(repeat));
        Ok(())
    }

    pub async fn keep_asking_if_alive(&self, order: &Order) {
        self.stop(order.shard).await;
        let (hooks, results, shard, order) =
            (self.hooks.clone(), self.results.clone(), order.shard, order.clone());
        let repeat = async move {
            let mut had_failed = false;
            loop {
                sleep(ALIVE_INTERVAL).await;
                let result = hooks.check_alive(&order).await;
                if std::mem::replace(&mut had_failed, result.is_err()) || had_failed {
                    results.send((shard, result)).ok();
                }
            }
        };
        self.repeating.lock().extend(self.hooks.asks_if_alive().then(|| (shard, tokio::spawn(repeat))));
    }

    /// Kills a run that is under way.
    pub async fn stop(&self, shard: u32) {
        let task = self.repeating.lock().remove(&shard);
        if let Some(task) = task {
            task.abort();
            task.await.ok();
        }
    }
}
