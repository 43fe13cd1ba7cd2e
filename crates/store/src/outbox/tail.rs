//! Makes a copy's chunks from the latest snapshot and the tail of the log.
//!
//! A [`Cursor`] says how far the first pass has got, and which entries have been covered. A chunk has the rows that later
//! entries name, with the values that they have now: those that the pass has sent, or all if the target asks for all. Then it
//! has the next rows of the pass.
//!
//! The target stores the cursor with each chunk. So this node remembers nothing, its memory does not grow with the shard or
//! its writes, and the next leader of either group goes on from the same place.

use std::{collections::BTreeSet, io};

use bytes::Bytes;
use shardwright_host::{Bug, blocking};
use shardwright_replica::{LoggedEntry, decode};
use tokio::time::{Instant, timeout_at};

use super::{
    CATCH_UP_BYTES, LOST_TRACK, NOT_SERVED, PULL_WAIT, Pulled, Source, changed_row, dropped_range, locate,
    part::Parts,
};
use crate::{
    machine::Snapshot,
    pb::{self, Areas, Chunk, Cursor, Pull, chunk::Phase, command::Kind},
};

/// The most of the log that is read for one chunk.
const LOG_BYTES: usize = 16 << 20;
const MIN_PASS_BYTES: u64 = 16 << 10;
const MAX_PASS_BYTES: u64 = 1 << 20;

pub(super) async fn pull(source: &Source<'_>, parts: &Parts, mut pull: Pull) -> Pulled {
    let mut applied = source.applied.subscribe();
    let deadline = Instant::now() + PULL_WAIT;
    loop {
        let chunk = match blocking(|| next_chunk(source, parts, &pull))? {
            Ok(chunk)
                if chunk.phase() == Phase::CaughtUp && chunk.rows.is_empty() && chunk.dropped.is_empty() =>
            {
                chunk
            }
            pulled => return Ok(pulled),
        };
        // The target waits for the end of the first pass, but has no use for a later chunk with nothing in it.
        let is_news = !pull.cursor.as_ref().is_some_and(|it| it.has_passed_all() && !it.is_behind);
        if is_news || timeout_at(deadline, applied.changed()).await.is_err() || Instant::now() >= deadline {
            return Ok(Ok(chunk));
        }
        pull.cursor = chunk.cursor;
    }
}

fn next_chunk(source: &Source<'_>, parts: &Parts, pull: &Pull) -> Pulled {
    let shared = |snapshot: &Snapshot| {
        let live = snapshot.state.shards.get(pull.shard as usize)?.live.filter(|it| it.is_shared)?;
        Some((live.keys, snapshot.state.slots_of(pull.shard)))
    };
    let place = shared(&source.latest());
    let part = place.as_ref().map(|(area, slots)| parts.open(*area, slots, || source.latest()));
    let (part, snapshot) = (part.transpose()?, &*source.latest());
    let part = part.as_deref();
    if shared(snapshot) != place {
        return Ok(Err(LOST_TRACK));
    }
    let shard = snapshot.state.shards.get(pull.shard as usize).copied().unwrap_or_default();
    let frozen_at = shard.frozen_at(pull.epoch);
    let is_open = shard.serving != 0 && shard.epoch < pull.epoch;
    let Some(areas) = shard.live.filter(|_| is_open || frozen_at.is_some()) else {
        return Ok(Err(NOT_SERVED));
    };
    let head = snapshot.state.head.unwrap_or_default().id;
    let start = Cursor { area: areas.keys, index: snapshot.index, head, ..Default::default() };
    let mut cursor = pull.cursor.clone().unwrap_or(start);
    let mut chunk = Chunk { transfer: pull.transfer, is_part: part.is_some(), ..Default::default() };
    if cursor.area != areas.keys || cursor.index > snapshot.index {
        return Ok(Err(LOST_TRACK));
    }

    let mut tail =
        Tail { snapshot, areas, cursor: &mut cursor, chunk: &mut chunk, sent: BTreeSet::new(), bytes: 0 };
    if !tail.cover(source)? || (cursor.index == snapshot.index && cursor.head != head) {
        return Ok(Err(LOST_TRACK));
    }
    chunk.rows.retain(|row| part.is_none_or(|part| part.wants(row)));
    cursor.is_behind = cursor.index < snapshot.index;
    if !cursor.is_behind && !cursor.has_passed_all() {
        let room = pull.max_bytes.clamp(MIN_PASS_BYTES, MAX_PASS_BYTES);
        let changed_rows = chunk.rows.len();
        cursor.read_on(snapshot, areas, part, room as usize, &mut chunk)?;
        chunk.first_pass_rows = (chunk.rows.len() - changed_rows) as u32;
    }
    chunk.set_phase(match frozen_at {
        _ if !cursor.has_passed_all() => Phase::Copying,
        _ if cursor.is_behind => Phase::CatchingUp,
        Some(_) => Phase::Last,
        None => Phase::CaughtUp,
    });
    (cursor.is_final, chunk.clock_floor) = (chunk.phase() == Phase::Last, frozen_at.unwrap_or(0));
    Ok(Ok(Chunk { cursor: Some(cursor), ..chunk }))
}

/// The changed rows of one chunk, while they are gathered.
struct Tail<'a> {
    snapshot: &'a Snapshot,
    areas: Areas,
    cursor: &'a mut Cursor,
    chunk: &'a mut Chunk,
    sent: BTreeSet<Bytes>,
    bytes: usize,
}

impl Tail<'_> {
    /// Covers as many entries as fit. Tells whether the log shows every row that has changed since the cursor.
    fn cover(&mut self, source: &Source<'_>) -> io::Result<bool> {
        let (covered, last) = (self.cursor.index, self.snapshot.index);
        if let Some(entry) = source.replica.logged(covered..covered + 1, 1)?.first() {
            if ![0, entry.mark].contains(&self.cursor.mark) {
                return Ok(false);
            }
            self.cursor.mark = entry.mark;
        }
        let entries = source.replica.logged(covered + 1..last + 1, LOG_BYTES)?;
        if covered < last && entries.first().is_none_or(|first| first.index != covered + 1) {
            return Ok(false);
        }
        for mut entry in entries {
            let mut all = Vec::new();
            for command in entry.commands.drain(..) {
                // Just after the level is raised, the executor may log one more command. That names none of its rows.
                let Some(Kind::Changes(changes)) = decode::<pb::Command>(command)?.kind else {
                    return Ok(false);
                };
                all.push(changes);
            }
            if !self.take(entry, all)? {
                break;
            }
        }
        Ok(true)
    }

    /// Tells whether all of the entry fitted.
    fn take(&mut self, entry: LoggedEntry, all: Vec<pb::RowChanges>) -> io::Result<bool> {
        let (mut head, mut rows, mut dropped) = (self.cursor.head, Vec::new(), Vec::new());
        for changes in all {
            if changes.follows(head) {
                head = changes.id;
                rows.extend(changes.rows);
                dropped.extend(changes.dropped);
            }
        }
        for row in rows.into_iter().skip(self.cursor.rows_done as usize) {
            if self.bytes >= CATCH_UP_BYTES {
                return Ok(false);
            }
            self.cursor.rows_done += 1;
            let wants_all = !Bug::ForgetFailedIngest.passes(!self.cursor.wants_all_changes);
            let was_sent = locate(self.areas, &row.key)
                .is_some_and(|(retries, key)| wants_all || self.cursor.has_passed(retries, &key));
            if was_sent && self.sent.insert(row.key.clone()) {
                let row = changed_row(self.snapshot, self.areas, &row.key)?;
                self.bytes += row.size();
                Bug::MissLateChanges.skips_if(true, || self.chunk.rows.push(row));
            }
        }
        self.chunk
            .dropped
            .extend(dropped.iter().filter_map(|it| dropped_range(self.areas, &it.start, &it.end)));
        (self.cursor.index, self.cursor.mark, self.cursor.head, self.cursor.rows_done) =
            (entry.index, entry.mark, head, 0);
        Ok(true)
    }
}
