//! The holder's side of copying a shard while it is still served.
//!
//! A transfer makes one pass over the shard's rows, each chunk from the latest snapshot, and meanwhile notes the key
//! of every row that changes. Then it sends those rows, again and again, until the shard is frozen and none is left.
//! So what remains to be sent after the freeze is one round's writes, however large the shard is.
//!
//! The noted keys live only in this node's memory. If they are lost, or grow too many, the transfer is refused and
//! the copy starts again: nothing is ever guessed.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    io,
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use shardwright_host::{Bug, blocking};
use shardwright_replica::{Changes, Level, prefix_end, successor};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use crate::{
    data::{layout, read_stats},
    machine::Snapshot,
    pb::{
        Areas, Chunk, Pull,
        chunk::{Phase, Range, Row},
    },
};

const CHUNK_BYTES: usize = 64 << 10;
/// Changed rows go in larger chunks, so that they cannot fall behind the writes that change them.
const CATCH_UP_BYTES: usize = 4 << 20;
/// With no more changed rows than this waiting, the shard may be frozen.
const SMALL_BACKLOG_ROWS: usize = 1024;
/// The most chunks that a target may have pulled and not committed.
const MAX_UNCOMMITTED: u64 = 256;
const MAX_NOTED_BYTES: usize = 64 << 20;
const NOTE_OVERHEAD_BYTES: usize = 64;
/// How long a pull waits for something to change.
const PULL_WAIT: Duration = Duration::from_millis(200);
/// A target that has not pulled for this long has given up, at least for now.
const ABANDONED_AFTER: Duration = Duration::from_secs(2);
const FORGET_AFTER: Duration = Duration::from_secs(600);

const TARGET_TOO_OLD: &str =
    "the shard has data of a higher feature level than this group is at; run `shardwright upgrade finish`";

#[derive(Default)]
pub(crate) struct Outbox(Mutex<BTreeMap<u32, Arc<Transfer>>>);

pub(crate) struct Transfer {
    id: u64,
    epoch: u64,
    areas: Areas,
    pub progress: watch::Sender<Progress>,
    /// Held for the length of a pull.
    sender: tokio::sync::Mutex<Sender>,
}

pub(crate) struct Progress {
    /// Every change up to this snapshot has been noted.
    snapshot: Arc<Snapshot>,
    noted: BTreeSet<Bytes>,
    /// The ranges that were dropped and are still to be sent.
    dropped: Vec<Range>,
    noted_bytes: usize,
    /// Once the shard is frozen: its time then.
    frozen_at: Option<u64>,
    first_pass_done: bool,
    pub last_pull: Instant,
    /// The target has committed the last chunk.
    pub delivered: bool,
}

struct Sender {
    /// The areas that the first pass has yet to finish, last first, each with the key to go on from.
    unread: Vec<(u64, Vec<u8>)>,
    /// The chunks that the target may ask for again, because a reply was lost or its leader changed.
    sent: VecDeque<Chunk>,
    /// The number of the chunk after those.
    next: u64,
    /// Rows were read and not sent, so the transfer can never be completed.
    is_refused: bool,
}

impl Progress {
    pub fn is_nearly_done(&self) -> bool {
        self.first_pass_done && self.noted.len() <= SMALL_BACKLOG_ROWS
    }
}

impl Outbox {
    pub(super) fn clear(&self) {
        self.0.lock().clear();
    }

    /// Whether a shard is being copied to another group.
    pub fn is_sending(&self) -> bool {
        self.0
            .lock()
            .values()
            .any(|transfer| transfer.progress.borrow().last_pull.elapsed() < ABANDONED_AFTER)
    }

    pub fn find(&self, shard: u32, epoch: u64) -> Option<Arc<Transfer>> {
        self.0.lock().get(&shard).filter(|transfer| transfer.epoch == epoch).cloned()
    }

    /// Notes `changes`, and runs `publish` with no transfer able to start in between.
    pub(super) fn track<T>(
        &self,
        snapshot: &Arc<Snapshot>,
        changes: &Changes,
        publish: impl FnOnce() -> T,
    ) -> T {
        let mut transfers = self.0.lock();
        transfers.retain(|&number, transfer| transfer.note(number, snapshot, changes));
        publish()
    }

    /// `latest` gives the published snapshot.
    pub async fn pull(
        &self,
        pull: Pull,
        latest: impl FnOnce() -> Arc<Snapshot>,
    ) -> io::Result<Result<Chunk, &'static str>> {
        match self.open(pull, latest) {
            Ok(transfer) => transfer.chunk(pull).await,
            Err(refusal) => Ok(Err(refusal)),
        }
    }

    fn open(
        &self,
        pull: Pull,
        latest: impl FnOnce() -> Arc<Snapshot>,
    ) -> Result<Arc<Transfer>, &'static str> {
        let mut transfers = self.0.lock();
        match transfers.get(&pull.shard) {
            Some(transfer) if (transfer.id, transfer.epoch) == (pull.transfer, pull.epoch) => {
                return Ok(transfer.clone());
            }
            Some(transfer) if transfer.epoch > pull.epoch => return Err("a later hand-off has begun"),
            _ if pull.number > 0 => {
                return Err("it has lost track of what changed, so the copy must start again");
            }
            _ => {}
        }
        let snapshot = latest();
        let shard = snapshot.state.shards.get(pull.shard as usize).filter(|shard| shard.epoch < pull.epoch);
        let areas = shard.and_then(|shard| shard.served()).ok_or("it does not serve the shard")?;
        let progress = watch::Sender::new(Progress {
            snapshot,
            noted: BTreeSet::new(),
            dropped: Vec::new(),
            noted_bytes: 0,
            frozen_at: None,
            first_pass_done: false,
            last_pull: Instant::now(),
            delivered: false,
        });
        let unread = [areas.retries, areas.keys].map(|area| (area, layout::in_area(area, &[]))).into();
        let sender = Sender { unread, sent: VecDeque::new(), next: 0, is_refused: false }.into();
        let transfer = Arc::new(Transfer { id: pull.transfer, epoch: pull.epoch, areas, progress, sender });
        transfers.insert(pull.shard, transfer.clone());
        Ok(transfer)
    }
}

impl Transfer {
    /// Tells whether the transfer can go on.
    fn note(&self, number: u32, snapshot: &Arc<Snapshot>, changes: &Changes) -> bool {
        let shard = &snapshot.state.shards[number as usize];
        let Some(live) = shard.live.filter(|live| live.keys == self.areas.keys && shard.epoch <= self.epoch)
        else {
            return false;
        };
        self.progress.send_if_modified(|progress| {
            let before = (progress.noted.len(), progress.frozen_at);
            for area in [live.keys, live.retries] {
                let start = layout::in_area(area, &[]);
                let end = layout::in_area(area + 1, &[]);
                for (key, _) in
                    changes.rows.range::<[u8], _>((Bound::Included(&start[..]), Bound::Excluded(&end[..])))
                {
                    if progress.noted.insert(key.clone()) {
                        progress.noted_bytes += key.len() + NOTE_OVERHEAD_BYTES;
                    }
                }
            }
            for dropped in changes.dropped.iter() {
                // A served area is only ever dropped in parts: an object at a time.
                for (retries, area) in [(false, live.keys), (true, live.retries)] {
                    if dropped.start.starts_with(&layout::in_area(area, &[])) {
                        let [start, end] =
                            [&dropped.start, &dropped.end].map(|key| key.slice(layout::AREA_PREFIX_BYTES..));
                        progress.dropped.push(Range { retries, start, end });
                        progress.noted_bytes += 2 * NOTE_OVERHEAD_BYTES;
                    }
                }
            }
            progress.snapshot = snapshot.clone();
            let is_frozen =
                shard.released == self.epoch || (Bug::IgnoreEpoch.is_planted() && shard.released != 0);
            progress.frozen_at = is_frozen.then_some(live.clock_floor);
            before != (progress.noted.len(), progress.frozen_at)
        });
        let progress = self.progress.borrow();
        progress.noted_bytes <= MAX_NOTED_BYTES && progress.last_pull.elapsed() < FORGET_AFTER
    }

    async fn chunk(&self, pull: Pull) -> io::Result<Result<Chunk, &'static str>> {
        let mut sender = self.sender.lock().await;
        let first_kept = sender.next - sender.sent.len() as u64;
        if sender.is_refused {
            return Ok(Err(TARGET_TOO_OLD));
        }
        if !(first_kept..=sender.next).contains(&pull.number) || pull.uncommitted > MAX_UNCOMMITTED {
            return Ok(Err("the request is out of order"));
        }
        if let Some(chunk) = sender.sent.get((pull.number - first_kept) as usize) {
            self.progress.send_modify(|progress| progress.last_pull = Instant::now());
            return Ok(Ok(chunk.clone()));
        }
        let delivered = sender.sent.back().is_some_and(|chunk| chunk.phase() == Phase::Last);
        self.progress.send_modify(|progress| {
            progress.last_pull = Instant::now();
            progress.delivered = delivered;
        });
        if sender.unread.is_empty() && !delivered {
            let mut progress = self.progress.subscribe();
            timeout(PULL_WAIT, progress.wait_for(|it| !it.noted.is_empty() || it.frozen_at.is_some()))
                .await
                .ok();
        }
        // No await from here on: keys that are taken off the list must reach `sent`.
        let mut chunk = blocking(|| {
            if sender.unread.is_empty() { self.changed_rows() } else { self.next_rows(&mut sender) }
        })?;
        // Every range that was dropped before those rows were read goes with them, and no later row lies in one.
        self.progress.send_if_modified(|progress| {
            chunk.dropped = std::mem::take(&mut progress.dropped);
            progress.noted_bytes -= chunk.dropped.len() * 2 * NOTE_OVERHEAD_BYTES;
            false
        });
        // Checked after the rows were read, so that it covers every one of them.
        let snapshot = self.progress.borrow().snapshot.clone();
        let needed = Level::new(read_stats(&*snapshot.rows, self.areas.keys)?.level);
        if needed > Level::new(pull.level) {
            sender.is_refused = true;
            return Ok(Err(TARGET_TOO_OLD));
        }
        chunk.transfer = self.id;
        if Bug::LeaveRetriesBehind.is_planted() {
            chunk.rows.retain(|row| !row.retries);
        }
        let committed = sender.sent.len().saturating_sub(pull.uncommitted as usize);
        sender.sent.drain(..committed);
        sender.sent.push_back(chunk.clone());
        sender.next += 1;
        Ok(Ok(chunk))
    }

    fn row(&self, key: &Bytes, value: Option<Bytes>) -> Row {
        Row {
            retries: key.starts_with(&layout::in_area(self.areas.retries, &[])),
            key: key.slice(layout::AREA_PREFIX_BYTES..),
            value,
        }
    }

    fn next_rows(&self, sender: &mut Sender) -> io::Result<Chunk> {
        let snapshot = self.progress.borrow().snapshot.clone();
        let mut chunk = Chunk::default();
        let mut room = CHUNK_BYTES;
        while let Some((area, from)) = sender.unread.last_mut().filter(|_| room > 0) {
            let rows = snapshot.rows.chunk(from, &prefix_end(&layout::in_area(*area, &[])), room)?;
            room = room.saturating_sub(rows.iter().map(|(key, value)| key.len() + value.len()).sum());
            match rows.last() {
                Some((last, _)) if room == 0 => *from = successor(last),
                _ => drop(sender.unread.pop()),
            }
            chunk.rows.extend(rows.into_iter().map(|(key, value)| self.row(&key, Some(value))));
        }
        chunk.total_bytes = read_stats(&*snapshot.rows, self.areas.keys)?.bytes;
        self.progress.send_modify(|progress| progress.first_pass_done = sender.unread.is_empty());
        if self.progress.borrow().is_nearly_done() {
            chunk.set_phase(Phase::CaughtUp);
        }
        Ok(chunk)
    }

    fn changed_rows(&self) -> io::Result<Chunk> {
        let mut chunk = Chunk::default();
        let mut bytes = 0;
        loop {
            // A key is taken together with a snapshot that has every change noted for it so far.
            let mut next = None;
            self.progress.send_if_modified(|progress| {
                let key = if bytes < CATCH_UP_BYTES { progress.noted.pop_first() } else { None };
                progress.noted_bytes -= key.as_ref().map_or(0, |key| key.len() + NOTE_OVERHEAD_BYTES);
                next = key.map(|key| (key, progress.snapshot.clone()));
                chunk.clock_floor = progress.frozen_at.unwrap_or(0);
                chunk.set_phase(match progress.frozen_at {
                    Some(_) if progress.noted.is_empty() => Phase::Last,
                    _ if progress.is_nearly_done() => Phase::CaughtUp,
                    _ => Phase::CatchingUp,
                });
                next.is_none()
            });
            let Some((key, snapshot)) = next else { return Ok(chunk) };
            let value = snapshot.rows.get(&key)?;
            bytes += key.len() + value.as_ref().map_or(0, Bytes::len) + NOTE_OVERHEAD_BYTES;
            chunk.rows.push(self.row(&key, value));
        }
    }
}
