//! Turns running totals of work into the rates that a worker reports as loads.

use std::{collections::BTreeMap, time::Duration};

use shardwright_proto::v1;
use tokio::time::Instant;

#[derive(Default)]
pub(super) struct Meter {
    /// How often the controller wants loads. Zero until it has said.
    pub interval: Duration,
    read_at: Option<Instant>,
    /// Each shard's epoch and total, at the last reading.
    totals: BTreeMap<u32, (u64, u64)>,
}

impl Meter {
    pub fn due_in(&self) -> Duration {
        match self.read_at {
            _ if self.interval.is_zero() => Duration::MAX,
            Some(read_at) => self.interval.saturating_sub(read_at.elapsed()),
            None => Duration::ZERO,
        }
    }

    /// Gives the rate of each shard that was served at the last reading too. Any other keeps its last load for now.
    pub fn read(&mut self, totals: BTreeMap<u32, (u64, u64)>) -> Vec<v1::ShardLoad> {
        let elapsed = self.read_at.replace(Instant::now()).map_or(0.0, |at| at.elapsed().as_secs_f64());
        let before = std::mem::replace(&mut self.totals, totals);
        let rate = |(&shard, &(epoch, total)): (&u32, &(u64, u64))| {
            let (_, earlier) = before.get(&shard).filter(|(then, _)| *then == epoch)?;
            let load = (total.checked_sub(*earlier)? as f64 / elapsed).round() as u32;
            Some(v1::ShardLoad { shard, load, name: String::new() })
        };
        self.totals.iter().filter_map(rate).collect()
    }
}
