//! Makes a copy's chunks as release 0.2 does, for as long as either group is at feature level 2.
//!
//! Such a log does not name rows, and such a target stores no cursor. So this node notes the key of every row that changes,
//! and keeps the chunks that the target may ask for again. If those are lost, or grow too many, the copy starts again.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use bytes::Bytes;
use parking_lot::Mutex;
use shardwright_host::{Bug, blocking};
use shardwright_redis::data::read_stats;
use shardwright_replica::{Changes, Level};
use tokio::time::{Instant, timeout_at};

use super::{
    CATCH_UP_BYTES, FORGET_AFTER, LOST_TRACK, NOT_SERVED, PULL_WAIT, Pulled, ROW_OVERHEAD_BYTES, Source,
    TARGET_TOO_OLD, changed_row, dropped_range, locate,
};
use crate::{
    machine::Snapshot,
    pb::{
        Areas, Chunk, Cursor, Pull,
        chunk::{Phase, Range},
    },
};

const CHUNK_BYTES: usize = 64 << 10;
/// With no more changed rows than this waiting, the shard may be frozen.
const SMALL_BACKLOG_ROWS: usize = 1024;
/// The most chunks that a target may have pulled and not committed.
const MAX_UNCOMMITTED: u64 = 256;
const MAX_NOTED_BYTES: usize = 64 << 20;

/// By shard.
#[derive(Default)]
pub(crate) struct Transfers(Mutex<BTreeMap<u32, Arc<Transfer>>>);

struct Transfer {
    id: u64,
    epoch: u64,
    areas: Areas,
    notes: Mutex<Notes>,
    /// Held while a chunk is made.
    sender: Mutex<Sender>,
}

struct Notes {
    /// Every change up to this snapshot has been noted.
    snapshot: Arc<Snapshot>,
    keys: BTreeSet<Bytes>,
    dropped: Vec<Range>,
    bytes: usize,
    last_pull: Instant,
    /// The number of the last chunk, once it has been made.
    last_chunk: Option<u64>,
}

#[derive(Default)]
struct Sender {
    cursor: Cursor,
    /// The chunks that the target may ask for again, because a reply was lost or its leader changed.
    sent: VecDeque<Chunk>,
    /// The number of the chunk after those.
    next: u64,
    /// Rows were read and not sent, so the transfer can never be completed.
    is_refused: bool,
}

impl Transfers {
    pub fn clear(&self) {
        self.0.lock().clear();
    }

    /// Notes `changes`, and runs `publish` with no transfer able to start in between.
    pub fn track<T>(&self, snapshot: &Arc<Snapshot>, changes: &Changes, publish: impl FnOnce() -> T) -> T {
        let mut transfers = self.0.lock();
        transfers.retain(|&number, transfer| transfer.note(number, snapshot, changes));
        publish()
    }

    /// Asking for the chunk after the last says that the whole copy is committed.
    pub(super) fn is_delivered(&self, pull: &Pull) -> bool {
        let transfer = self.0.lock().get(&pull.shard).filter(|it| it.id == pull.transfer).cloned();
        transfer.and_then(|it| it.notes.lock().last_chunk).is_some_and(|last| pull.number > last)
    }

    pub(super) async fn pull(&self, source: &Source<'_>, pull: Pull) -> Pulled {
        let transfer = match self.open(source, &pull) {
            Ok(transfer) => transfer,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let (mut applied, deadline) = (source.applied.subscribe(), Instant::now() + PULL_WAIT);
        while transfer.has_no_news(&pull) && timeout_at(deadline, applied.changed()).await.is_ok() {}
        blocking(|| transfer.chunk(&pull))
    }

    fn open(&self, source: &Source<'_>, pull: &Pull) -> Result<Arc<Transfer>, &'static str> {
        let mut transfers = self.0.lock();
        match transfers.get(&pull.shard) {
            Some(it) if (it.id, it.epoch) == (pull.transfer, pull.epoch) => return Ok(it.clone()),
            Some(it) if it.epoch > pull.epoch => return Err("a later hand-off has begun"),
            _ if pull.number > 0 => return Err(LOST_TRACK),
            _ => {}
        }
        let snapshot = source.latest();
        let shard = snapshot.state.shards.get(pull.shard as usize).filter(|shard| shard.epoch < pull.epoch);
        let areas = shard.and_then(|shard| shard.served()).ok_or(NOT_SERVED)?;
        if areas.is_shared {
            return Err(TARGET_TOO_OLD);
        }
        let (keys, dropped, bytes, last_chunk) = Default::default();
        let notes = Notes { snapshot, keys, dropped, bytes, last_pull: Instant::now(), last_chunk }.into();
        let transfer = Arc::new(Transfer {
            id: pull.transfer,
            epoch: pull.epoch,
            areas,
            notes,
            sender: Mutex::default(),
        });
        transfers.insert(pull.shard, transfer.clone());
        Ok(transfer)
    }
}

impl Notes {
    fn frozen_at(&self, pull: &Pull) -> Option<u64> {
        self.snapshot.state.shards[pull.shard as usize].frozen_at(pull.epoch)
    }
}

impl Transfer {
    /// Tells whether the transfer can go on.
    fn note(&self, number: u32, snapshot: &Arc<Snapshot>, changes: &Changes) -> bool {
        let shard = &snapshot.state.shards[number as usize];
        if shard.live.is_none_or(|live| live.keys != self.areas.keys || live.is_shared)
            || shard.epoch > self.epoch
        {
            return false;
        }
        let notes = &mut *self.notes.lock();
        for key in changes.rows.keys().filter(|key| locate(self.areas, key).is_some()) {
            notes.bytes += usize::from(notes.keys.insert(key.clone())) * (key.len() + ROW_OVERHEAD_BYTES);
        }
        notes
            .dropped
            .extend(changes.dropped.iter().filter_map(|it| dropped_range(self.areas, &it.start, &it.end)));
        notes.snapshot = snapshot.clone();
        notes.bytes + notes.dropped.len() * ROW_OVERHEAD_BYTES <= MAX_NOTED_BYTES
            && notes.last_pull.elapsed() < FORGET_AFTER
    }

    fn has_no_news(&self, pull: &Pull) -> bool {
        let is_next =
            self.sender.try_lock().is_some_and(|it| it.cursor.has_passed_all() && it.next == pull.number);
        let notes = self.notes.lock();
        is_next && notes.keys.is_empty() && notes.frozen_at(pull).is_none()
    }

    fn chunk(&self, pull: &Pull) -> Pulled {
        let mut sender = self.sender.lock();
        self.notes.lock().last_pull = Instant::now();
        let first_kept = sender.next - sender.sent.len() as u64;
        if sender.is_refused {
            return Ok(Err(TARGET_TOO_OLD));
        }
        if !(first_kept..=sender.next).contains(&pull.number) || pull.uncommitted > MAX_UNCOMMITTED {
            return Ok(Err("the request is out of order"));
        }
        if let Some(chunk) = sender.sent.get((pull.number - first_kept) as usize) {
            return Ok(Ok(chunk.clone()));
        }

        let mut chunk = Chunk { transfer: self.id, ..Default::default() };
        let is_first_pass = !sender.cursor.has_passed_all();
        if is_first_pass {
            let snapshot = self.notes.lock().snapshot.clone();
            sender.cursor.read_on(&snapshot, self.areas, None, CHUNK_BYTES, &mut chunk)?;
        }
        let mut bytes = 0;
        let mut notes = self.notes.lock();
        while !is_first_pass
            && bytes < CATCH_UP_BYTES
            && let Some(key) = notes.keys.pop_first()
        {
            // A key is taken together with a snapshot that has every change noted for it so far.
            notes.bytes -= key.len() + ROW_OVERHEAD_BYTES;
            let snapshot = notes.snapshot.clone();
            drop(notes);
            let row = changed_row(&snapshot, self.areas, &key)?;
            bytes += row.size();
            Bug::MissLateChanges.skips_if(true, || chunk.rows.push(row));
            notes = self.notes.lock();
        }
        // Every range that was dropped before those rows were read goes with them, and no later row lies in one.
        chunk.dropped = std::mem::take(&mut notes.dropped);
        let phase = match notes.frozen_at(pull) {
            _ if !sender.cursor.has_passed_all() => Phase::Copying,
            Some(time) if notes.keys.is_empty() && !is_first_pass => {
                notes.last_chunk.get_or_insert(pull.number);
                chunk.clock_floor = time;
                Phase::Last
            }
            _ if notes.keys.len() <= SMALL_BACKLOG_ROWS => Phase::CaughtUp,
            _ => Phase::CatchingUp,
        };
        chunk.set_phase(phase);
        // Checked after the rows were read, so that it covers every one of them.
        let snapshot = notes.snapshot.clone();
        drop(notes);
        let level_of = |area| read_stats(&*snapshot.rows, area).map(|stats| Level::new(stats.level));
        if level_of(self.areas.keys)?.max(level_of(self.areas.retries)?) > Level::new(pull.level) {
            sender.is_refused = true;
            return Ok(Err(TARGET_TOO_OLD));
        }
        let committed = sender.sent.len().saturating_sub(pull.uncommitted as usize);
        sender.sent.drain(..committed);
        sender.sent.push_back(chunk.clone());
        sender.next += 1;
        Ok(Ok(chunk))
    }
}
