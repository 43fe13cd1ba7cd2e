//! Clients that keep working while a test does something to their cluster, and then check what they saw.

use std::{cell::Cell, time::Duration};

use futures::join;
use rand::{SeedableRng, rngs::SmallRng};
use shardwright_client::Map;
use tokio::time::sleep;

use super::{ConfigHistory, KeyHistory};
use crate::{redis::ClusterClient, waiting::eventually};

const PAUSE: Duration = Duration::from_millis(100);

/// Reads and writes keys of every shard during `procedure`, and checks that their history is linearizable.
pub async fn using_keys<T>(mut redis: ClusterClient, procedure: impl Future<Output = T>) -> T {
    let keys = KeyHistory::new((0..4).map(|number| format!("key{number}")));
    let operator = async {
        eventually("the clients are at work", async || (keys.counts().0 > 10).then_some(())).await;
        let result = procedure.await;
        keys.stop();
        result
    };
    let (result, ()) = join!(operator, keys.run(|| redis.fork(), 0, PAUSE));
    keys.check(&mut redis).await;
    result
}

/// The same, with changes to `map` and queries of it.
pub async fn changing<T>(map: Map, procedure: impl Future<Output = T>) -> T {
    let configs = ConfigHistory::new(&map).await;
    let is_over = Cell::new(false);
    let changes = async {
        let mut rng = SmallRng::seed_from_u64(0);
        while !is_over.get() {
            configs.change(&map, configs.any_change(&["a", "b", "c"], &mut rng)).await;
            configs.query(&map).await;
            sleep(PAUSE / 2).await;
        }
    };
    let ((), (result, ())) = join!(changes, async { (procedure.await, is_over.set(true)) });
    assert!(configs.check(&map).await > 0, "no change was made");
    result
}
