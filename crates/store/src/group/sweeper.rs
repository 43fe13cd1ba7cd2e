//! Proposes the deletion of expired keys and of rows that nothing refers to any more.
//!
//! Each sweep starts with a scan, so a round takes what was due when it began, and lets the rest add up for the next.
//!
//! Sweeps go one at a time, with rests, so that clients hardly notice when many keys expire at once. But clients may leave
//! work faster than that. So while any is due, what they add is matched with further sweeps.

use std::{convert::Infallible, io, sync::atomic::Ordering::Relaxed, time::Duration};

use futures::future::join_all;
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
/// One more sweep is run for each so many keys that clients leave. It deletes about twice as many, so a backlog shrinks.
const KEYS_PER_SWEEP: u64 = 64;
/// One sweep has room for more unlinked objects than this.
const FEW_OBJECTS: u64 = 256;
/// Writes wait behind the sweeps that are sent together, so more than this many are spread over several turns.
const USUAL_FURTHER_SWEEPS: u64 = 256;
/// Each turn then takes one in so many of those that are owed.
const OWED_SHARE: u64 = 8;

pub(super) async fn sweep(node: &StoreNode) -> Infallible {
    let mut next = 0;
    node.left_to_sweep.store(0, Relaxed);
    loop {
        let mut shards: Vec<_> = node.published.latest().state.served().map(|(shard, _)| shard).collect();
        shards.retain(|&shard| shard >= next);
        next = shards.get(SHARDS_PER_ROUND).copied().unwrap_or(0);
        shards.truncate(SHARDS_PER_ROUND);
        // Only shards that were due stay on the list, and the list is made anew after a while.
        let round_ends = Instant::now() + IDLE_PAUSE;
        let (now, mut had_little) = (node.replica.now().max(node.published.latest().unix_millis), false);
        while Instant::now() < round_ends {
            let (snapshot, mut work) = (node.published.latest(), Work::default());
            blocking(|| {
                shards.retain(|&shard| {
                    let own = node.or_fail(work_of(&snapshot, shard, now)).unwrap_or_default();
                    work = work.and(own);
                    !own.is_none()
                });
            });
            if (work.is_none() || had_little && work.is_little()) && snapshot.state.meta.dropped_areas == 0 {
                drop(snapshot);
                tokio::time::sleep_until(round_ends).await;
                node.left_to_sweep.store(0, Relaxed);
                break;
            }
            had_little = work.is_little();
            let started = Instant::now();
            let further = further_sweeps(node.left_to_sweep.load(Relaxed));
            node.left_to_sweep.fetch_sub(further * KEYS_PER_SWEEP, Relaxed);
            let sweeps = (0..=further).map(|_| {
                // The first shard may take all of a sweep, so they take turns.
                let turn = shards.len().min(1);
                shards.rotate_left(turn);
                node.command(Kind::Sweep(Sweep { shards: shards.clone() }))
            });
            join_all(sweeps).await;
            if further == 0 {
                // Clients get at least half of the log's time.
                sleep(started.elapsed().max(Duration::from_millis(1))).await;
            }
        }
    }
}

/// It has no upper limit, because deep pipelines can leave any number of keys between two turns.
fn further_sweeps(keys_left: u64) -> u64 {
    let owed = keys_left / KEYS_PER_SWEEP;
    owed.min(USUAL_FURTHER_SWEEPS.max(owed / OWED_SHARE))
}

#[derive(Clone, Copy, Default)]
struct Work {
    has_due_keys: bool,
    unlinked_objects: u64,
}

impl Work {
    fn and(self, other: Self) -> Self {
        Self {
            has_due_keys: self.has_due_keys || other.has_due_keys,
            unlinked_objects: self.unlinked_objects + other.unlinked_objects,
        }
    }

    fn is_none(self) -> bool {
        !self.has_due_keys && self.unlinked_objects == 0
    }

    fn is_little(self) -> bool {
        !self.has_due_keys && self.unlinked_objects <= FEW_OBJECTS
    }
}

fn work_of(snapshot: &Snapshot, shard: u32, now: u64) -> io::Result<Work> {
    let Some(areas) = snapshot.state.shards[shard as usize].served() else { return Ok(Work::default()) };
    let work = |area, now| {
        read_stats(&*snapshot.rows, area)
            .map(|it| Work { has_due_keys: it.has_keys_to_sweep(now), unlinked_objects: it.unlinked })
    };
    let keys = work(areas.keys, if snapshot.state.meta.is_importing { 0 } else { now })?;
    Ok(keys.and(work(areas.retries, now)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sweeps_keep_up_however_many_keys_clients_leave_between_two_turns() {
        for added in [100, 64_000, 10_000_000] {
            let mut left = 0;
            for _ in 0..1000 {
                left += added;
                left -= further_sweeps(left) * KEYS_PER_SWEEP;
                assert!(left <= OWED_SHARE * added, "{added}");
            }
        }
    }
}
