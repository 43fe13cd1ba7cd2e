//! The keys of a [buffer](super::buffer) in order, for scans and for its flush.
//!
//! Writes do not keep this up. Keys are sorted later, many at a time, into runs that never change. So a scan keeps the runs that
//! it began with, and never waits for more than the newest keys to be sorted.

use std::{
    ops::{Deref, Range},
    sync::Arc,
};

use bytes::Bytes;
use itertools::Itertools;
use shardwright_rows::{Arena, Direction};

/// Runs are merged up to this length, which takes a few milliseconds.
const MAX_MERGED_KEYS: usize = 1 << 17;
/// Keys are copied side by side into blocks of this size.
const KEY_BLOCK_BYTES: usize = 16 << 10;

/// A key, and how many were added before it.
type Placed = (Bytes, u32);

#[derive(Default)]
pub(super) struct KeyOrder {
    /// Oldest first. Each is over twice as long as the next, unless the two are too long to merge.
    runs: Vec<Arc<Vec<Placed>>>,
    keys: Arena<KEY_BLOCK_BYTES>,
}

impl KeyOrder {
    pub fn len(&self) -> usize {
        self.runs.iter().map(|run| run.len()).sum()
    }

    /// `keys` are new, and in the order that they were added.
    pub fn extend(&mut self, keys: impl Iterator<Item = impl Deref<Target = [u8]>>) {
        let places = self.len() as u32..;
        let mut run: Vec<Placed> = keys.map(|key| self.keys.copy(&key)).zip(places).collect();
        if run.is_empty() {
            return;
        }
        run.sort_unstable();
        while let Some(older) = self
            .runs
            .pop_if(|older| older.len() <= 2 * run.len() && older.len() + run.len() <= MAX_MERGED_KEYS)
        {
            run = Arc::unwrap_or_clone(older).into_iter().merge(run).collect();
        }
        self.runs.push(run.into());
    }

    pub fn scan(&self, direction: Direction, range: &Range<Bytes>) -> impl Iterator<Item = Placed> + use<> {
        let within = |run: &Arc<Vec<Placed>>| {
            let start = run.partition_point(|(key, _)| *key < range.start);
            // Most runs have nothing for a short scan.
            run.get(start).filter(|(key, _)| *key < range.end)?;
            let (end, run) = (run.partition_point(|(key, _)| *key < range.end), run.clone());
            Some(direction.order((start..end).map(move |place| run[place].clone())))
        };
        let runs: Vec<_> = self.runs.iter().filter_map(within).collect();
        runs.into_iter()
            .kmerge_by(move |a: &Placed, b: &Placed| (a.0 < b.0) == (direction == Direction::Forward))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;

    #[test]
    fn a_scan_gives_what_a_sorted_map_had_when_it_began_and_the_runs_stay_few() {
        let mut rng = SmallRng::seed_from_u64(1);
        let (mut order, mut model) = (KeyOrder::default(), BTreeMap::new());
        let key = |rng: &mut SmallRng| Bytes::from(rng.random::<[u8; 8]>().to_vec());
        for round in 0..300 {
            let (direction, ends) =
                ([Direction::Forward, Direction::Backward][round % 2], [key(&mut rng), key(&mut rng)]);
            let [start, end] = if ends[0] < ends[1] { ends } else { [ends[1].clone(), ends[0].clone()] };
            let scan = order.scan(direction, &(start.clone()..end.clone()));
            let expected: Vec<_> = direction
                .order(model.range(start..end).map(|(key, place): (&Bytes, _)| (key.clone(), *place)))
                .collect();

            let new: Vec<_> = (0..rng.random_range(0..20)).map(|_| key(&mut rng)).collect();
            model.extend(new.iter().cloned().zip(model.len() as u32..));
            order.extend(new.into_iter());
            assert!(scan.eq(expected), "{round}");
            assert!(order.runs.len() <= 1 + order.len().max(1).ilog2() as usize);
        }
    }
}
