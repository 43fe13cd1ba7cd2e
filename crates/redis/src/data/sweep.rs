//! Deletes an area's expired keys and unlinked objects, a little at a time.

use bytes::Bytes;
use shardwright_rows::{Level, Row, Rows, Txn, prefix_end, successor};

use super::{
    failure::Result,
    keyspace::Keyspace,
    layout::{self, RowKind},
};
use crate::pb::{Record, Stats};

/// What deleting a row counts for, beside its bytes.
const ROW_COST: usize = 256;

impl Stats {
    pub(super) fn note_deadline(&mut self, deadline: u64) {
        self.next_expiry = if self.next_expiry == 0 { deadline } else { deadline.min(self.next_expiry) };
    }

    pub fn has_keys_to_sweep(&self, now: u64) -> bool {
        self.departed > 0 || (1..now).contains(&self.next_expiry)
    }
}

/// Deletes the rows under `prefix`, and then `marker`. Tells whether it finished.
///
/// From feature level 2 that is one step. At level 1 it deletes rows until `budget` is spent, and `marker` remembers how
/// far it got, so that the next call skips the tombstones.
pub fn clear(
    txn: &mut Txn,
    marker: Bytes,
    from: &[u8],
    prefix: &[u8],
    budget: &mut usize,
) -> std::io::Result<bool> {
    if txn.level() >= Level::TWO {
        *budget = budget.saturating_sub(ROW_COST);
        txn.drop_range(prefix.to_vec(), prefix_end(prefix));
        txn.delete(marker);
        return Ok(true);
    }
    let mut keys = Vec::new();
    let mut finished = true;
    for row in txn.scan(&[prefix, from].concat(), &prefix_end(prefix)) {
        let (key, value) = row?;
        *budget = budget.saturating_sub(ROW_COST + value.len());
        keys.push(key);
        if *budget == 0 {
            finished = false;
            break;
        }
    }
    *budget = budget.saturating_sub(ROW_COST);
    match keys.last() {
        Some(last) if !finished => txn.put(marker, successor(&last[prefix.len()..])),
        _ => txn.delete(marker),
    }
    keys.into_iter().for_each(|key| txn.delete(key));
    Ok(finished)
}

impl Keyspace<'_> {
    /// Up to `count` rows of a kind, from the number `from` on.
    pub(super) fn first_rows(&self, kind: RowKind, from: u64, count: usize) -> std::io::Result<Vec<Row>> {
        let [start, end] = [from, u64::MAX].map(|number| layout::row(self.area, kind, number, &[]));
        self.txn.scan(&start, &end).take(count).collect()
    }

    pub fn sweep(&mut self, budget: &mut usize) -> Result<()> {
        while *budget > 0 && (1..self.expiry_time()).contains(&self.stats()?.next_expiry) {
            let from = self.stats()?.next_expiry;
            let rows = self.first_rows(RowKind::Expiries, from, *budget / (4 * ROW_COST) + 1)?;
            self.stats()?.next_expiry = 0;
            // A key that lives on is due again, perhaps before the next of these rows.
            let mut due_again = u64::MAX;
            for (deadline, key) in rows.iter().map(|(row, _)| layout::parts(row)) {
                self.stats()?.next_expiry = deadline.min(due_again);
                if deadline >= self.now {
                    break;
                }
                let mut due = self.stored_entry(key)?;
                let Some(record) = due.record().filter(|it| it.due() == deadline) else {
                    self.correct_index(&due, deadline)?;
                    match due.record().map(Record::due) {
                        None => drop(self.remove(&mut due)?),
                        Some(0) => {}
                        Some(later) => due_again = due_again.min(later),
                    }
                    *budget = budget.saturating_sub(4 * ROW_COST);
                    continue;
                };
                self.packed.look_up(record)?;
                let fields = self.sweep_fields(&mut due, (*budget / ROW_COST + 1) as u64)?;
                self.tally.expired_fields += fields;
                due_again =
                    due_again.min(due.record().map(Record::due).filter(|&it| it != 0).unwrap_or(u64::MAX));
                *budget = budget.saturating_sub((4 + fields as usize) * ROW_COST);
                if *budget == 0 {
                    // It may have more, and is then the first that is due.
                    break;
                }
            }
        }
        // These keys live on in another group, so subscribers must not hear that they were deleted.
        let replaced = self.replaced.take();
        self.sweep_departed(budget, 4 * ROW_COST)?;
        self.replaced = replaced;
        let count = (self.stats()?.unlinked as usize).min(budget.div_ceil(ROW_COST));
        for (marker, from) in self.first_rows(RowKind::Unlinked, 0, count)? {
            if *budget == 0 {
                break;
            }
            let object = layout::parts(&marker).0;
            if clear(self.txn, marker, &from, &layout::row(self.area, RowKind::Objects, object, &[]), budget)?
            {
                self.stats()?.unlinked -= 1;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rand::{RngExt, SeedableRng, rngs::SmallRng};
    use shardwright_rows::MemoryRows;

    use super::*;
    use crate::{
        commands::call,
        rdb::{Part, payload},
    };

    #[test]
    fn every_field_that_expires_is_swept_and_leaves_no_row() {
        for seed in 0..20 {
            let (mut rng, mut txn) =
                (SmallRng::seed_from_u64(seed), Txn::at_level(Arc::new(MemoryRows::default()), Level::THREE));
            let mut space = Keyspace::new(&mut txn, 1, 10);
            let stale: Vec<_> =
                (0..99).map(|it: u8| Part::Field(vec![it; 20].into(), "v".into(), 5)).collect();
            call(&mut space, &["RESTORE".into(), "stale".into(), "0".into(), payload(&stale)]).unwrap();
            for field in 0..rng.random_range(5..200) {
                let words =
                    format!("HSETEX k{} PXAT {} FIELDS 1 {field} v", field % 5, rng.random_range(11..1000));
                call(&mut space, &words.split(' ').map(|it| it.to_owned().into()).collect::<Vec<_>>())
                    .unwrap();
            }
            for now in (10..1100).step_by(37) {
                space.now = now;
                while space.stats().map(|it| it.unlinked > 0 || it.has_keys_to_sweep(now)).unwrap() {
                    space.forget_objects();
                    space.sweep(&mut rng.random_range(1..40 * ROW_COST)).unwrap();
                }
            }
            assert_eq!(space.stats().unwrap().keys, 0, "seed {seed}");
            let changes = txn.into_changes();
            let is_left = |(row, value): (&Bytes, &Option<Bytes>)| {
                value.is_some()
                    && row[layout::AREA_PREFIX_BYTES] == RowKind::Objects as u8
                    && !changes.dropped.iter().any(|it| it.contains(row))
            };
            assert!(!changes.rows.iter().any(is_left), "seed {seed}");
        }
    }
}
