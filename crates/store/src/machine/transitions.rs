//! A shard's steps through a hand-off, on this group's side.
//!
//! Each names its epoch. One that is older than the last that was obeyed is refused, and a repeat changes nothing.
//! A staged copy is invisible until it is installed, and installing replaces; it never merges.

use std::{io, ops::Range};

use bytes::Bytes;
use prost::Message;
use shardwright_host::Bug;
use shardwright_redis::data::{Keyspace, layout};
use shardwright_replica::{Level, Txn};

use super::{requests::Moment, state::State};
use crate::pb::{Areas, Chunk, Shard, chunk::Phase, shard::Staged, transition::Step};

/// The storage engine panics on a longer key. No shard has one, so only a faulty peer could send it.
const MAX_ROW_KEY_BYTES: usize = 32 << 10;
/// A flush of up to this many keys deletes them one by one, which lets WATCH tell which keys there were.
const SMALL_FLUSH_KEYS: u64 = 1024;

impl State {
    /// The inner error is a refusal.
    pub(super) fn transition(
        &mut self,
        txn: &mut Txn,
        now: u64,
        number: u32,
        epoch: u64,
        step: Step,
    ) -> io::Result<Result<(), &'static str>> {
        let Some(&before) = self.shards.get(number as usize) else {
            return Ok(Err("there is no such shard"));
        };
        let rank = match step {
            Step::Stage(_) | Step::Fill(_) => 1,
            Step::Freeze(_) => 2,
            Step::Acquire(_) => 3,
            Step::Drop(_) => 4,
        };
        if (epoch, rank) < (before.epoch, before.step) {
            return Ok(Err("the order is out of date"));
        }
        let mut shard = Shard { epoch, step: rank, ..before };
        let staged = shard.staged.filter(|staged| staged.epoch == epoch);
        match step {
            Step::Stage(_) if staged.is_some_and(|staged| staged.sealed) => {
                return Ok(Err("its copy is already complete"));
            }
            Step::Stage(transfer)
                if txn.level() >= Level::TWO && staged.is_some_and(|it| it.transfer == transfer) => {}
            Step::Stage(transfer) => {
                let fresh = Staged { epoch, transfer, areas: Some(self.new_areas()), sealed: false };
                self.discard_staged(txn, number, shard.staged.replace(fresh))?;
            }
            Step::Fill(chunk) => match check_chunk(staged, &chunk) {
                Ok(staged) => shard.staged = Some(fill(txn, number, staged, chunk)?),
                Err(refusal) => return Ok(Err(refusal)),
            },
            Step::Freeze(_) => {
                let Some(live) = &mut shard.live else { return Ok(Err("it has no copy to release")) };
                live.clock_floor = live.clock_floor.max(now);
                shard.serving = 0;
                shard.released = epoch;
                shard.restored = 0;
            }
            Step::Acquire(_) if shard.serving == epoch => {}
            Step::Acquire(has_source) => {
                match staged {
                    Some(Staged { sealed: true, areas, .. }) => {
                        self.discard(txn, number, std::mem::replace(&mut shard.live, areas))?;
                        shard.staged = None;
                    }
                    _ if has_source || staged.is_some() => {
                        return Ok(Err("it has no complete copy to serve"));
                    }
                    _ => shard.live = shard.live.or_else(|| Some(self.new_areas())),
                }
                shard.serving = epoch;
                shard.restored = 0;
            }
            Step::Drop(_) => {
                self.discard_staged(txn, number, shard.staged.take())?;
                let was_released_now = shard.released == epoch;
                self.discard(txn, number, shard.live.take_if(|_| was_released_now))?;
            }
        }
        let transfer_of = |shard: Shard| shard.staged.map(|staged| staged.transfer);
        if txn.level() >= Level::TWO && transfer_of(shard) != transfer_of(before) {
            txn.delete(layout::next_chunk(number));
            if txn.level() >= Level::THREE {
                txn.delete(layout::copy_cursor(number));
            }
        }
        if shard != before {
            self.put_shard(txn, number, shard);
        }
        Ok(Ok(()))
    }

    /// Empties every served shard. Retry records stay. Tells whether it could: not while a shard is frozen, because
    /// its keys would be neither here nor at its next holder to be flushed.
    pub(super) fn flush(&mut self, txn: &mut Txn, now: u64) -> io::Result<bool> {
        if self.shards.iter().any(Shard::is_between_groups) {
            return Ok(false);
        }
        if txn.level() >= Level::THREE
            && self.served().all(|(_, areas)| !areas.is_shared)
            && self.totals(txn)?.0 <= SMALL_FLUSH_KEYS
        {
            for (_, areas) in self.served() {
                let mut space = self.keyspace(txn, areas, 0, Moment::at(now, 0));
                space.empty_all_databases()?;
                space.finish();
            }
            return Ok(true);
        }
        for (number, areas) in self.served().collect::<Vec<_>>() {
            self.leave_area(txn, number, areas.keys, false)?;
            let live = Some(Areas { keys: self.new_area(), is_shared: false, ..areas });
            self.put_shard(txn, number, Shard { live, ..self.shards[number as usize] });
        }
        Ok(true)
    }

    fn new_areas(&mut self) -> Areas {
        Areas { keys: self.new_area(), retries: self.new_area(), ..Areas::default() }
    }

    /// Replicas may differ in an unsealed copy, so its rows go in the same entry, and not with a later sweep.
    pub(super) fn discard_staged(
        &mut self,
        txn: &mut Txn,
        shard: u32,
        staged: Option<Staged>,
    ) -> io::Result<()> {
        match staged {
            Some(staged) if !staged.sealed && txn.level() >= Level::THREE => {
                staged.unsettled().for_each(|rows| txn.drop_range(rows.start, rows.end));
                Ok(())
            }
            _ => self.discard(txn, shard, staged.and_then(|it| it.areas)),
        }
    }

    pub(super) fn discard(&mut self, txn: &mut Txn, shard: u32, areas: Option<Areas>) -> io::Result<()> {
        let mut both = areas.into_iter().flat_map(|areas| [(areas.keys, true), (areas.retries, false)]);
        both.try_for_each(|(area, has_keys)| self.leave_area(txn, shard, area, has_keys))
    }
}

impl Staged {
    /// The rows of a copy that is not complete. An ingest may have reached only some replicas.
    pub(super) fn unsettled(self) -> impl Iterator<Item = Range<Bytes>> {
        let areas = self.areas.filter(|_| !self.sealed).into_iter().flat_map(|it| [it.keys, it.retries]);
        areas.map(|area| layout::in_area(area, &[]).into()..layout::in_area(area + 1, &[]).into())
    }
}

impl Areas {
    /// The key that a row of a chunk has in this copy.
    pub(crate) fn place(self, retries: bool, key: &[u8]) -> Vec<u8> {
        layout::in_area(if retries { self.retries } else { self.keys }, key)
    }
}

fn check_chunk(staged: Option<Staged>, chunk: &Chunk) -> Result<Staged, &'static str> {
    let is_open =
        |it: &Staged| it.transfer == chunk.transfer && !it.sealed && !it.areas.is_some_and(|it| it.is_shared);
    let staged = staged.filter(is_open).ok_or("the copy was started again")?;
    let bounds = chunk.dropped.iter().flat_map(|range| [&range.start, &range.end]);
    if chunk.rows.iter().map(|row| &row.key).chain(bounds).any(|key| key.len() > MAX_ROW_KEY_BYTES) {
        return Err("a row's key is too long");
    }
    Ok(staged)
}

fn fill(txn: &mut Txn, shard: u32, staged: Staged, chunk: Chunk) -> io::Result<Staged> {
    let areas = staged.areas.unwrap_or_default();
    let sealed = chunk.phase() == Phase::Last;
    for range in chunk.dropped {
        txn.drop_range(areas.place(range.retries, &range.start), areas.place(range.retries, &range.end));
    }
    if chunk.next > 0 {
        txn.put(layout::next_chunk(shard), chunk.next.encode_to_vec());
    }
    if let Some(cursor) = &chunk.cursor {
        txn.put(layout::copy_cursor(shard), cursor.encode_to_vec());
    }
    let (adopted, plain) = chunk.rows.into_iter().partition::<Vec<_>, _>(|row| chunk.is_part && !row.retries);
    let mut space = Keyspace::new(txn, areas.keys, 0);
    adopted.into_iter().try_for_each(|row| space.adopt(&row.key, row.value))?;
    space.finish();
    for row in plain {
        let key = areas.place(row.retries, &row.key);
        Bug::LeaveRetriesBehind.skips_if(row.retries, || txn.write(key, row.value));
    }
    Ok(Staged { sealed, areas: Some(Areas { clock_floor: chunk.clock_floor, ..areas }), ..staged })
}
