//! The target's side of copying a shard: it pulls chunks from the holder, and logs them into a staged copy.
//!
//! During the first pass over the shard, pulling runs ahead of logging by a window of chunks, and the chunks that are
//! waiting share one log entry. After that, each chunk is logged before the next is pulled. So when the holder is asked
//! for the chunk after the last, it knows that the whole copy is committed.
//!
//! Each entry also records where the copy has got to. After an election in either group it goes on from there.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures::future::try_join;
use prost::Message;
use shardwright_redis::data::layout;
use shardwright_replica::{Level, decode};
use tokio::{
    sync::{Mutex, Semaphore, mpsc, oneshot},
    time::{Instant, sleep, sleep_until, timeout},
};

use super::topology::TopologyTracker;
use crate::{
    node::StoreNode,
    pb::{
        Chunk, Cursor, Progress, Pull, chunk::Phase, peer_reply::Answer, peer_request::Call, transition::Step,
    },
    peers::{NOT_LEADER, call_peer},
    scripts,
};

/// How much of the first pass may wait to be logged, and so how much can share an entry.
const WINDOW_BYTES: usize = 1 << 20;
/// An entry takes no more chunks beyond this size while clients are writing, because their writes queue behind it.
const BUSY_ENTRY_BYTES: usize = 256 << 10;
/// Chunks with no rows are not logged, but the holder needs its log, or the chunks, until a later one is.
const MAX_UNLOGGED_CHUNKS: u64 = 16;
/// How long a holder may be out of reach before the copy fails, so that its order shows why.
const SOURCE_SILENCE: Duration = Duration::from_secs(10);
/// Each try for a chunk waits twice as long as the one before, because a chunk may hold a very large value.
const FIRST_PULL_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_PULL_TIMEOUT: Duration = Duration::from_secs(8);
const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// How often a finished copy says so again, in case the holder has a new leader.
const CONFIRM_INTERVAL: Duration = Duration::from_millis(100);

/// What all the copies into this group share.
pub(super) struct Copier {
    pub node: Arc<StoreNode>,
    pub tracker: Arc<TopologyTracker>,
    /// First passes take turns, an entry at a time, so that clients' writes queue behind one at most. It holds
    /// the time before which the rate limit allows no more.
    next_entry_at: Mutex<Instant>,
}

/// One copy that is under way. It is on the group's report for as long as this exists.
struct ShardCopy<'a> {
    copier: &'a Copier,
    source: &'a str,
    shard: u32,
    /// The number that `shard` goes by.
    shards: usize,
    epoch: u64,
    transfer: u64,
    /// The number of the first chunk that is not committed.
    committed: AtomicU64,
}

/// Which chunk comes next.
#[derive(Clone, Default)]
struct Position {
    number: u64,
    cursor: Option<Cursor>,
}

/// Why a copy ended early.
enum Failure {
    /// This transfer cannot go on, but a new one may succeed.
    Refused(String),
    Other(String),
}

impl Copier {
    pub fn new(node: Arc<StoreNode>, tracker: Arc<TopologyTracker>) -> Self {
        Self { node, tracker, next_entry_at: Mutex::new(Instant::now()) }
    }

    /// Copies until the holder has frozen the shard and knows that its last changes are here. Signals `caught_up` on
    /// the way, once little is left.
    pub async fn copy(
        &self,
        (shard, shards): (u32, usize),
        epoch: u64,
        source: &str,
        caught_up: oneshot::Sender<()>,
    ) -> Result<(), String> {
        let mut caught_up = Some(caught_up);
        let staged = self.node.published.latest().state.shards.get(shard as usize).and_then(|it| it.staged);
        let mut earlier = staged.filter(|it| it.epoch == epoch);
        loop {
            let transfer = earlier.map_or_else(|| self.node.host.random(), |it| it.transfer);
            let copy =
                ShardCopy { copier: self, source, shard, shards, epoch, transfer, committed: 0.into() };
            let ended = match earlier {
                Some(staged) if staged.sealed => {
                    return copy.confirm(copy.stored_position(), caught_up).await;
                }
                _ => copy.run(earlier.is_some(), &mut caught_up).await,
            };
            match ended {
                Ok(end) => return copy.confirm(end, caught_up).await,
                Err(Failure::Refused(_)) if earlier.take().is_some() => {}
                Err(Failure::Refused(reason) | Failure::Other(reason)) => return Err(reason),
            }
        }
    }

    /// Loads the scripts that a shard's last holder has, because its clients will call them here. A client that gets
    /// NOSCRIPT loads its script again, so a failure costs no hand-off.
    pub async fn copy_scripts(&self, source: &str, limit: Duration) {
        let copying =
            async { scripts::copy_from(&self.node, source, &self.tracker.leader_of(source).await).await };
        timeout(limit, copying).await.ok();
    }

    /// Under a rate limit, an entry holds no more than a tenth of a second's worth, so that the copy flows evenly.
    fn entry_bytes(&self) -> usize {
        let most = if self.node.has_busy_clients() { BUSY_ENTRY_BYTES } else { WINDOW_BYTES };
        self.node.settings.migration_rate.map_or(most, |rate| most.min(rate as usize / 10))
    }

    async fn throttle(&self, bytes: u64) -> impl Sized {
        let mut next_entry_at = self.next_entry_at.lock().await;
        if let Some(rate) = self.node.settings.migration_rate {
            sleep_until(*next_entry_at).await;
            *next_entry_at = Instant::now() + Duration::from_secs_f64(bytes as f64 / rate as f64);
        }
        next_entry_at
    }
}

impl ShardCopy<'_> {
    /// Commits every chunk, and gives the position after the last.
    async fn run(
        &self,
        is_resumed: bool,
        caught_up: &mut Option<oneshot::Sender<()>>,
    ) -> Result<Position, Failure> {
        // This also waits for any entry that an earlier run left in flight.
        self.copier
            .node
            .step(self.shards, self.shard, self.epoch, Step::Stage(self.transfer))
            .await
            .map_err(Failure::Other)?;
        let mut next = self.stored_position();
        if is_resumed && next.number == 0 {
            // Asking for chunk 0 would start the holder afresh, on top of any rows that were logged at level 1.
            return Err(Failure::Refused("no progress was recorded".to_owned()));
        }

        let mut phase = self.first_pass(&mut next).await?;
        while phase != Phase::Last {
            caught_up.take_if(|_| phase == Phase::CaughtUp).map(|signal| signal.send(()));
            let chunk = self.pull(&mut next).await?;
            phase = chunk.phase();
            let is_empty = chunk.rows.is_empty() && chunk.dropped.is_empty();
            if !is_empty || phase == Phase::Last || next.number - self.committed() >= MAX_UNLOGGED_CHUNKS {
                self.log(chunk).await?;
            }
        }
        Ok(next)
    }

    fn stored_position(&self) -> Position {
        let (node, rows) = (&self.copier.node, self.copier.node.published.latest().rows.clone());
        let read = || {
            let number = decode(rows.get(&layout::next_chunk(self.shard))?.unwrap_or_default())?;
            Ok(Position {
                number,
                cursor: rows.get(&layout::copy_cursor(self.shard))?.map(decode).transpose()?,
            })
        };
        let position = node.or_fail(read()).unwrap_or_default();
        self.committed.store(position.number, Ordering::Relaxed);
        position
    }

    /// Asking for one more chunk is what tells the holder. It may already have heard, and dropped the shard.
    async fn confirm(&self, end: Position, caught_up: Option<oneshot::Sender<()>>) -> Result<(), String> {
        caught_up.map(|signal| signal.send(()));
        while self.pull(&mut end.clone()).await.is_ok() && end.cursor.is_some() {
            sleep(CONFIRM_INTERVAL).await;
        }
        Ok(())
    }

    fn committed(&self) -> u64 {
        self.committed.load(Ordering::Relaxed)
    }

    /// Commits chunks up to the first of a later phase, and gives that phase.
    async fn first_pass(&self, next: &mut Position) -> Result<Phase, Failure> {
        let window = &Semaphore::new(WINDOW_BYTES);
        let (queue, mut pulled) = mpsc::unbounded_channel();
        let pull_ahead = async move {
            loop {
                let chunk = self.pull(next).await?;
                let phase = chunk.phase();
                let room = window.acquire_many(chunk.encoded_len().min(WINDOW_BYTES) as u32).await;
                if queue.send((chunk, room)).is_err() || phase != Phase::Copying {
                    return Ok(phase);
                }
            }
        };
        let log = async {
            while let Some((mut joined, _)) = pulled.recv().await {
                self.copier.node.replica.require_room().map_err(|full| Failure::Other(full.to_string()))?;
                let mut bytes = joined.encoded_len();
                while bytes < self.copier.entry_bytes()
                    && let Ok((chunk, _)) = pulled.try_recv()
                {
                    bytes += chunk.encoded_len();
                    joined = join(joined, chunk);
                }
                let _throttled = self.copier.throttle(bytes as u64).await;
                self.log(joined).await?;
            }
            Ok(())
        };
        Ok(try_join(pull_ahead, log).await?.0)
    }

    async fn log(&self, chunk: Chunk) -> Result<(), Failure> {
        let Self { copier, shard, epoch, .. } = *self;
        let (bytes, total, next) = (chunk.encoded_len() as u64, chunk.total_bytes, chunk.next);
        copier.node.step(self.shards, shard, epoch, Step::Fill(chunk)).await.map_err(Failure::Other)?;
        self.committed.store(next, Ordering::Relaxed);

        let mut copies = copier.tracker.copies.lock();
        let progress = copies.entry(shard).or_insert(Progress { shard, epoch, ..Progress::default() });
        progress.copied += bytes;
        progress.total = progress.total.max(total);
        Ok(())
    }

    /// Gets the next chunk from whichever node leads the holder, and moves `next` past it.
    async fn pull(&self, next: &mut Position) -> Result<Chunk, Failure> {
        let Self { copier, source, shard, epoch, transfer, .. } = *self;
        let level = copier.node.replica.level();
        let call = Call::Pull(Pull {
            shard,
            epoch,
            transfer,
            number: next.number,
            level: level.to_field(),
            uncommitted: next.number - self.committed(),
            cursor: next.cursor.clone(),
            max_bytes: if level >= Level::THREE { copier.entry_bytes() as u64 } else { 0 },
            unix_millis: if level >= Level::THREE { copier.node.replica.now() } else { 0 },
        });
        let (mut limit, deadline) = (FIRST_PULL_TIMEOUT, Instant::now() + SOURCE_SILENCE);
        loop {
            let found = timeout(SOURCE_SILENCE, copier.tracker.leader_of(source)).await;
            let address = found
                .map_err(|_| Failure::Other(format!("group {source} has not said where its nodes are")))?;
            let obstacle = match call_peer(&copier.node, source, &address, call.clone(), limit).await {
                Ok(Ok(Answer::Chunk(chunk))) => {
                    *next = Position { number: next.number + 1, cursor: chunk.cursor.clone() };
                    return Ok(Chunk { next: next.number, ..chunk });
                }
                Ok(Err(reason)) if reason == NOT_LEADER => reason,
                Ok(answer) => {
                    let reason = answer.err().unwrap_or_default();
                    return Err(Failure::Refused(format!("{source} gave no data: {reason}")));
                }
                Err(error) => {
                    limit = MAX_PULL_TIMEOUT.min(limit * 2);
                    error.to_string()
                }
            };
            if Instant::now() >= deadline {
                return Err(Failure::Other(format!("cannot reach {source} at {address}: {obstacle}")));
            }
            sleep(RETRY_PAUSE).await;
            // Its leader may have changed, and news of that may be slow to come through the controller.
            copier.tracker.ask(source).await;
        }
    }
}

impl Drop for ShardCopy<'_> {
    fn drop(&mut self) {
        self.copier
            .tracker
            .copies
            .lock()
            .retain(|_, copy| (copy.shard, copy.epoch) != (self.shard, self.epoch));
    }
}

/// One chunk that does what the two do in turn.
fn join(mut earlier: Chunk, mut later: Chunk) -> Chunk {
    earlier.rows.append(&mut later.rows);
    earlier.dropped.append(&mut later.dropped);
    Chunk { rows: earlier.rows, dropped: earlier.dropped, ..later }
}
