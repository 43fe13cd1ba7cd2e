//! Deletes expired keys, and rows that nothing refers to any more.

use std::io;

use shardwright_redis::data::{Failure, Keyspace, Tally, clear, layout};
use shardwright_replica::{Rows, Txn, prefix_end};

use super::{obey::Answer, state::State};

/// Roughly the bytes of rows that one sweep deletes.
const SWEEP_BUDGET: usize = 128 << 10;

impl State {
    pub(super) fn sweep(&mut self, txn: &mut Txn, now: u64, shards: &[u32]) -> io::Result<Answer> {
        let (mut tally, mut publications) = (Tally::default(), Vec::new());
        let mut budget = SWEEP_BUDGET;
        // A frozen shard is left alone: its last changes may already have been sent.
        for areas in shards.iter().filter_map(|&shard| self.shards.get(shard as usize)?.served()) {
            for area in [areas.keys, areas.retries] {
                let mut space = Keyspace::new(txn, area, now.max(areas.clock_floor));
                space.database = (area == areas.keys && self.is_standalone()).then_some(0);
                if area == areas.keys {
                    (space.tally, space.is_import) = (tally, self.meta.is_importing);
                    self.watch_for_events(&mut space);
                }
                if let Err(Failure::Fault(error)) = space.sweep(&mut budget) {
                    return Err(error);
                }
                if area == areas.keys {
                    tally = space.tally;
                    publications.extend(self.take_events(&mut space, &[]));
                }
                space.finish();
            }
        }
        let mut budget = SWEEP_BUDGET;
        let mut area = 0;
        while budget > 0 && self.meta.dropped_areas > 0 {
            let first = txn.scan(&layout::dropped(area), &prefix_end(layout::DROPPED)).next().transpose()?;
            let Some((marker, from)) = first else { break };
            area = marker.last_chunk().map_or(0, |number| u64::from_be_bytes(*number));
            if clear(txn, marker, &from, &layout::in_area(area, &[]), &mut budget)? {
                self.meta.dropped_areas -= 1;
            }
        }
        Ok(Answer::Swept(tally, publications))
    }
}
