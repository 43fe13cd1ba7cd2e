//! Moves a slow command's changes from the rows that it ran on to later ones.
//!
//! The caller makes sure that no key which the command used has changed in between. What is left are the rows that all
//! of an area's keys share: its totals, and the buckets of deletions. Those are counters, so both sides' changes add up.

use std::io;

use prost::Message;
use shardwright_rows::{Changes, Rows, Txn, decode};

use super::{
    keyspace::{Keyspace, read_stats},
    layout::{self, RowKind},
    versions::RECENT_DELETIONS,
};
use crate::pb::{Deletions, Record, Stats};

/// More objects than fit in the changes of one command.
const RESERVED_OBJECTS: u64 = 1 << 23;

/// Leaves the next object ids to a command that runs on the rows as they were before this call.
pub fn reserve_objects(txn: &mut Txn, area: u64) -> io::Result<()> {
    let mut space = Keyspace::new(txn, area, 0);
    space.stats()?.last_object += RESERVED_OBJECTS;
    space.finish();
    Ok(())
}

/// `changes` were made on `then`, and become right for `now`.
pub fn rebase(
    changes: &mut Changes,
    area: u64,
    is_standalone: bool,
    then: &dyn Rows,
    now: &dyn Rows,
) -> io::Result<()> {
    let rows_of = |kind, first| -> std::ops::Range<bytes::Bytes> {
        layout::row(area, kind, first, &[]).into()..layout::row(area, kind, u64::MAX, &[]).into()
    };
    // A missing key has its bucket's version, which may have risen, and which a WATCH may have seen.
    // A key that the command left at its version stays there.
    for (row, value) in changes.rows.range_mut(rows_of(RowKind::Keys, 0)) {
        let Some(value) = value else { continue };
        let bucket = layout::deletions(area, layout::split(row).1, is_standalone);
        let (deletions, record) =
            (decode::<Deletions>(now.get(&bucket)?.unwrap_or_default())?, decode::<Record>(value.clone())?);
        if record.version <= deletions.version && version_in(then, row)? != Some(record.version) {
            *value = Record { version: deletions.version + 1, ..record }.encode_to_vec().into();
        }
    }
    // Those are the numbers of keys in each database.
    for (row, value) in changes.rows.range_mut(rows_of(RowKind::Stats, 1)) {
        let (before, ours, theirs) = versions_of::<u64>(row, value, then, now)?;
        *value = Some((theirs + ours - before).encode_to_vec().into());
    }
    for (row, value) in changes.rows.range_mut(rows_of(RowKind::Deletions, 0)) {
        let (before, ours, theirs) = versions_of::<Deletions>(row, value, then, now)?;
        let added = ours.count - before.count;
        let mut recent = theirs.recent;
        recent.extend(&ours.recent[ours.recent.len().saturating_sub(added as usize)..]);
        recent.drain(..recent.len().saturating_sub(RECENT_DELETIONS));
        let both =
            Deletions { version: ours.version.max(theirs.version) + 1, count: theirs.count + added, recent };
        *value = Some(both.encode_to_vec().into());
    }

    let row = layout::row(area, RowKind::Stats, 0, &[]);
    let (before, theirs) = (read_stats(then, area)?, read_stats(now, area)?);
    let ours: Stats = changes.rows.get(&row[..]).cloned().flatten().map_or(Ok(before), decode)?;
    let mut both = Stats {
        keys: theirs.keys + ours.keys - before.keys,
        bytes: theirs.bytes + ours.bytes - before.bytes,
        unlinked: theirs.unlinked + ours.unlinked - before.unlinked,
        level: theirs.level.max(ours.level),
        last_object: theirs.last_object.max(ours.last_object),
        next_expiry: theirs.next_expiry,
        departed: theirs.departed,
    };
    if let Some((first, _)) = changes.rows.range(rows_of(RowKind::Expiries, 0)).find(|(_, it)| it.is_some()) {
        both.note_deadline(layout::parts(first).0);
    }
    changes.rows.insert(row.into(), Some(both.encode_to_vec().into()));
    Ok(())
}

fn version_in(rows: &dyn Rows, key_row: &[u8]) -> io::Result<Option<u64>> {
    rows.get(key_row)?.map(|record| Ok(decode::<Record>(record)?.version)).transpose()
}

/// A row before both sides changed it, after the command did, and after the others did.
fn versions_of<M: Message + Default>(
    row: &[u8],
    ours: &Option<bytes::Bytes>,
    then: &dyn Rows,
    now: &dyn Rows,
) -> io::Result<(M, M, M)> {
    let read = |value: Option<_>| decode(value.unwrap_or_default());
    Ok((read(then.get(row)?)?, read(ours.clone())?, read(now.get(row)?)?))
}
