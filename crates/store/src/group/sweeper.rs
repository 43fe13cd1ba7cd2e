//! Proposes the deletion of expired keys and of rows that nothing refers to any more.

use std::{convert::Infallible, io, time::Duration};

use shardwright_host::blocking;
use shardwright_redis::data::read_stats;
use tokio::time::{Instant, sleep};

use crate::{
    machine::Snapshot,
    node::StoreNode,
    pb::{Sweep, command::Kind},
};

const IDLE_PAUSE: Duration = Duration::from_millis(500);
/// The shards that one round looks at, so that a round costs the same in a map of any size.
const SHARDS_PER_ROUND: usize = 1024;

pub(super) async fn sweep(node: &StoreNode) -> Infallible {
    let mut next = 0;
    loop {
        let mut shards: Vec<_> = node.published.latest().state.served().map(|(shard, _)| shard).collect();
        shards.retain(|&shard| shard >= next);
        next = shards.get(SHARDS_PER_ROUND).copied().unwrap_or(0);
        shards.truncate(SHARDS_PER_ROUND);
        // Only shards that were due stay on the list, and the list is made anew after a while.
        let round_ends = Instant::now() + IDLE_PAUSE;
        while Instant::now() < round_ends {
            let snapshot = node.published.latest();
            let now = node.replica.now().max(snapshot.unix_millis);
            blocking(|| shards.retain(|&shard| node.or_fail(is_due(&snapshot, shard, now)).unwrap_or(false)));
            if shards.is_empty() && snapshot.state.meta.dropped_areas == 0 {
                drop(snapshot);
                tokio::time::sleep_until(round_ends).await;
                break;
            }
            let started = Instant::now();
            node.command(Kind::Sweep(Sweep { shards: shards.clone() })).await.ok();
            // Clients get at least half of the log's time.
            sleep(started.elapsed().max(Duration::from_millis(1))).await;
        }
    }
}

fn is_due(snapshot: &Snapshot, shard: u32, now: u64) -> io::Result<bool> {
    let Some(areas) = snapshot.state.shards[shard as usize].served() else { return Ok(false) };
    let needs_sweep = |area, now| read_stats(&*snapshot.rows, area).map(|stats| stats.needs_sweep(now));
    Ok(needs_sweep(areas.keys, if snapshot.state.meta.is_importing { 0 } else { now })?
        || needs_sweep(areas.retries, now)?)
}
