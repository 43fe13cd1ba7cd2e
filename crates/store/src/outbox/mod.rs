//! The holder's side of copying a shard while it is still served.
//!
//! The target pulls chunks. They make one pass over the shard's rows, and bring the rows that have changed since they
//! were sent, until the shard is frozen and none is left. So what remains to be sent after the freeze is one round's
//! writes, however large the shard is.
//!
//! | Module | Finds the changed rows |
//! |---|---|
//! | `tail` | in the log |
//! | `noted` | by noting them in memory, while either group is at feature level 2 |
//!
//! `part` picks a shard's rows from an area that it shares with others.

mod noted;
mod part;
mod tail;

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use bytes::{Buf, Bytes};
use parking_lot::RwLock;
use shardwright_redis::data::{layout, read_stats};
use shardwright_replica::{Level, LogHold, Replica, prefix_end, successor};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use crate::{
    machine::{Snapshot, StoreMachine},
    pb::{
        Areas, Chunk, Cursor, Pull,
        chunk::{Phase, Range, Row},
    },
};

/// Changed rows go in large chunks, so that they cannot fall behind the writes that change them.
const CATCH_UP_BYTES: usize = 4 << 20;
/// What a changed row counts for, beside its bytes.
const ROW_OVERHEAD_BYTES: usize = 64;
/// How long a pull waits for something to change.
const PULL_WAIT: Duration = Duration::from_millis(200);
/// A target that has not pulled for this long has given up, at least for now.
const ABANDONED_AFTER: Duration = Duration::from_secs(2);
const FORGET_AFTER: Duration = Duration::from_secs(60);
/// How long a write waits for the copy of its shard to catch up.
const MAX_WRITE_DELAY: Duration = Duration::from_millis(100);
/// How much a small shard may grow during its first pass before its writes are slowed.
const FREE_GROWTH_BYTES: u64 = 4 << 20;

const NOT_SERVED: &str = "it does not serve the shard";
const LOST_TRACK: &str = "it has lost track of what changed, so the copy must start again";
const TARGET_TOO_OLD: &str =
    "the shard has data of a higher feature level than this group is at; run `shardwright upgrade finish`";

/// A chunk, or why there is none.
type Pulled = io::Result<Result<Chunk, &'static str>>;

/// Where a copy's rows come from.
pub(crate) struct Source<'a> {
    pub replica: &'a Replica<StoreMachine>,
    pub latest: &'a RwLock<Arc<Snapshot>>,
    pub applied: &'a watch::Sender<()>,
}

impl Source<'_> {
    fn latest(&self) -> Arc<Snapshot> {
        self.latest.read().clone()
    }
}

#[derive(Default)]
pub(crate) struct Outbox {
    /// By shard.
    pub progress: watch::Sender<BTreeMap<u32, Progress>>,
    pub noted: noted::Transfers,
    pub parts: part::Parts,
}

/// What this node has seen of one copy.
pub(crate) struct Progress {
    pub epoch: u64,
    pub last_pull: Instant,
    /// Of the last chunk that was sent.
    pub phase: Phase,
    /// The target has committed the final chunk.
    pub is_delivered: bool,
    /// The target's clock when it first said so, or 0.
    pub delivered_at_ms: u64,
    /// The shard's writes come faster than the target takes them.
    is_behind: bool,
    /// The size that the shard may reach during the first pass: twice its first, and half of what has been sent.
    allowed_bytes: Option<u64>,
    _hold: LogHold,
}

impl Progress {
    fn sent(&mut self, chunk: &Chunk) {
        (self.phase, self.is_behind) = (chunk.phase(), chunk.cursor.as_ref().is_some_and(|it| it.is_behind));
        if self.phase == Phase::Copying && !self.is_behind {
            let allowed = self.allowed_bytes.get_or_insert(2 * chunk.total_bytes + FREE_GROWTH_BYTES);
            *allowed += chunk.rows.iter().map(Row::size).sum::<usize>() as u64 / 2;
            self.is_behind = chunk.total_bytes > *allowed;
        }
    }
}

impl Outbox {
    pub async fn pull(&self, source: &Source<'_>, pull: Pull) -> Pulled {
        let (shard, epoch) = (pull.shard, pull.epoch);
        let both_log_rows = source.replica.level().min(Level::new(pull.level)) >= Level::THREE;
        let uses_log = pull.cursor.is_some() || (both_log_rows && pull.number == 0);
        let is_delivered = match &pull.cursor {
            Some(cursor) => cursor.is_final,
            None => self.noted.is_delivered(&pull),
        };
        self.note(source, shard, epoch, |it| {
            if is_delivered && !it.is_delivered {
                (it.is_delivered, it.delivered_at_ms) = (true, pull.unix_millis);
            }
        });
        let pulled = if uses_log {
            tail::pull(source, &self.parts, pull).await
        } else {
            self.noted.pull(source, pull).await
        }?;
        if let Ok(chunk) = &pulled {
            self.note(source, shard, epoch, |it| it.sent(chunk));
        }
        Ok(pulled)
    }

    fn note(&self, source: &Source<'_>, shard: u32, epoch: u64, change: impl FnOnce(&mut Progress)) {
        self.progress.send_modify(|all| {
            let last_pull = Instant::now();
            if all.get(&shard).is_none_or(|it| it.epoch < epoch) {
                let (phase, _hold) = (Phase::Copying, source.replica.hold_log());
                all.insert(
                    shard,
                    Progress {
                        epoch,
                        last_pull,
                        phase,
                        is_delivered: false,
                        delivered_at_ms: 0,
                        is_behind: false,
                        allowed_bytes: None,
                        _hold,
                    },
                );
            }
            if let Some(progress) = all.get_mut(&shard).filter(|it| it.epoch == epoch) {
                progress.last_pull = last_pull;
                change(progress);
            }
        });
    }

    /// Lets go of the copies that are over.
    pub fn tidy(&self, snapshot: &Snapshot) {
        let goes_on = |shard: &u32, it: &mut Progress| {
            let held = snapshot.state.shards.get(*shard as usize).filter(|held| held.live.is_some());
            held.is_some_and(|held| held.epoch <= it.epoch) && it.last_pull.elapsed() < FORGET_AFTER
        };
        self.progress.send_if_modified(|all| {
            all.retain(goes_on);
            if all.is_empty() {
                self.parts.forget_idle();
            }
            false
        });
    }

    /// Whether a shard is being copied to another group.
    pub fn is_sending(&self, snapshot: &Snapshot) -> bool {
        // A late pull may have named a hand-off that is over.
        self.tidy(snapshot);
        self.progress.borrow().values().any(|it| it.last_pull.elapsed() < ABANDONED_AFTER)
    }

    /// Slows the writes to a shard whose copy is falling behind them, so that every copy ends.
    pub async fn pace(&self, shard: impl Fn() -> u32) {
        let is_behind = |all: &BTreeMap<u32, Progress>| {
            !all.is_empty()
                && all
                    .get(&shard())
                    .is_some_and(|it| it.is_behind && it.last_pull.elapsed() < ABANDONED_AFTER)
        };
        if is_behind(&self.progress.borrow()) {
            let mut progress = self.progress.subscribe();
            Box::pin(timeout(MAX_WRITE_DELAY, progress.wait_for(|all| !is_behind(all)))).await.ok();
        }
    }
}

/// Which of a copy's areas a row is in: whether it is that of the retries, and its key within it.
fn locate(areas: Areas, key: &Bytes) -> Option<(bool, Bytes)> {
    let (prefix, _) = key.split_at_checked(layout::AREA_PREFIX_BYTES)?;
    let area = u64::from_be_bytes(prefix.strip_prefix(layout::AREAS)?.try_into().ok()?);
    [areas.keys, areas.retries].contains(&area).then(|| (area == areas.retries, key.slice(prefix.len()..)))
}

fn changed_row(snapshot: &Snapshot, areas: Areas, key: &Bytes) -> io::Result<Row> {
    let (retries, within) = locate(areas, key).unwrap_or_default();
    Ok(Row { retries, key: within, value: snapshot.rows.get(key)? })
}

/// A served area is only ever dropped in parts: an object at a time.
fn dropped_range(areas: Areas, start: &Bytes, end: &Bytes) -> Option<Range> {
    let ((retries, start), (_, end)) = locate(areas, start).zip(locate(areas, end))?;
    Some(Range { retries, start, end })
}

impl Row {
    fn size(&self) -> usize {
        self.key.len() + self.value.as_ref().map_or(0, Bytes::len) + ROW_OVERHEAD_BYTES
    }
}

impl Cursor {
    fn has_passed_all(&self) -> bool {
        self.pass >= 2
    }

    fn has_passed(&self, retries: bool, key: &Bytes) -> bool {
        (u32::from(retries), key) < (self.pass, &self.from)
    }

    /// Adds the next rows of the first pass to `chunk`.
    fn read_on(
        &mut self,
        snapshot: &Snapshot,
        areas: Areas,
        part: Option<&part::Part>,
        mut room: usize,
        chunk: &mut Chunk,
    ) -> io::Result<()> {
        while room > 0 && !self.has_passed_all() {
            let retries = self.pass == 1;
            let place = |key: &[u8]| areas.place(retries, key);
            let area = place(&[]);
            let (start, end, then) = match part.filter(|_| !retries).map(|part| part.next_run(&self.from)) {
                None => (place(&self.from), prefix_end(&area), None),
                Some(Some(run)) => (place(&run.start), place(&run.end), Some(run.end)),
                Some(None) => {
                    (self.pass, self.from) = (self.pass + 1, Bytes::new());
                    continue;
                }
            };
            let rows = snapshot.rows.chunk(&start, &end, room)?;
            room = room.saturating_sub(rows.iter().map(|(key, value)| key.len() + value.len()).sum());
            match (rows.last(), then) {
                (Some((last, _)), _) if room == 0 => self.from = successor(&last[area.len()..]).into(),
                (_, Some(next)) => (self.from, room) = (next.into(), room.saturating_sub(ROW_OVERHEAD_BYTES)),
                _ => (self.pass, self.from) = (self.pass + 1, Bytes::new()),
            }
            let row = |(mut key, value): (Bytes, _)| {
                key.advance(area.len());
                Row { retries, key, value: Some(value) }
            };
            chunk.rows.extend(rows.into_iter().map(row));
        }
        let sharing = part
            .map_or(1, |_| snapshot.state.served().filter(|(_, it)| it.keys == areas.keys).count().max(1));
        chunk.total_bytes = read_stats(&*snapshot.rows, areas.keys)?.bytes / sharing as u64;
        Ok(())
    }
}
