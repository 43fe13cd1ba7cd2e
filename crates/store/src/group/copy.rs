//! The target's side of copying a shard: it pulls chunks from the holder, and logs them into a staged copy.
//!
//! During the first pass over the shard, pulling runs ahead of logging by a window of chunks, and the chunks that are
//! waiting share one log entry. After that, each chunk is logged before the next is pulled. So when the holder is asked
//! for the chunk after the last, it knows that the whole copy is committed.
//!
//! From feature level 2, each entry also records the number of the next chunk, and a new leader goes on from there.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures::future::try_join;
use prost::Message;
use shardwright_replica::decode;
use tokio::{
    sync::{Mutex, Semaphore, mpsc, oneshot},
    time::{Instant, sleep, sleep_until, timeout},
};

use super::topology::TopologyTracker;
use crate::{
    data::layout,
    node::StoreNode,
    pb::{
        Chunk, Progress, Pull, Transition, chunk::Phase, command::Kind, peer_reply::Answer,
        peer_request::Call, transition::Step,
    },
    peers::call_peer,
    scripts,
};

/// How much of the first pass may wait to be logged, and so how much can share an entry.
const WINDOW_BYTES: usize = 1 << 20;
/// An entry takes no more chunks beyond this size while clients are writing, because their writes queue behind it.
const BUSY_ENTRY_BYTES: usize = 256 << 10;
/// Chunks with no rows are not logged, but the holder keeps them until a later one is.
const MAX_UNLOGGED_CHUNKS: u64 = 64;
const FIND_SOURCE_TIMEOUT: Duration = Duration::from_secs(5);
/// Each try for a chunk waits twice as long as the one before, because a chunk may hold a very large value.
const FIRST_PULL_TIMEOUT: Duration = Duration::from_millis(500);
const PULL_ATTEMPTS: u32 = 5;
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// What all the copies into this group share.
pub(super) struct Copier {
    pub node: Arc<StoreNode>,
    pub tracker: Arc<TopologyTracker>,
    /// First passes take turns, an entry at a time, so that clients' writes queue behind one at most. It holds
    /// the time before which the rate limit allows no more.
    turn: Mutex<Instant>,
}

/// One copy that is under way. It is on the group's report for as long as this exists.
struct ShardCopy<'a> {
    copier: &'a Copier,
    source: &'a str,
    address: String,
    shard: u32,
    epoch: u64,
    transfer: u64,
    /// The number of the first chunk that is not committed.
    committed: AtomicU64,
}

/// Why a copy ended early.
enum Failure {
    /// This transfer cannot go on, but a new one may succeed.
    Refused(String),
    Other(String),
}

impl Copier {
    pub fn new(node: Arc<StoreNode>, tracker: Arc<TopologyTracker>) -> Self {
        Self { node, tracker, turn: Mutex::new(Instant::now()) }
    }

    pub async fn step(&self, shard: u32, epoch: u64, step: Step) -> Result<(), String> {
        self.node.command(Kind::Transition(Transition { shard, epoch, step: Some(step) })).await
    }

    /// Copies until the holder has frozen the shard and knows that its last changes are here. Signals `caught_up` on
    /// the way, once little is left.
    pub async fn copy(
        &self,
        shard: u32,
        epoch: u64,
        source: &str,
        caught_up: oneshot::Sender<()>,
    ) -> Result<(), String> {
        let mut caught_up = Some(caught_up);
        let staged = self.node.published.latest().state.shards.get(shard as usize).and_then(|it| it.staged);
        let mut earlier = staged.filter(|it| it.epoch == epoch).map(|it| it.transfer);
        loop {
            let found = timeout(FIND_SOURCE_TIMEOUT, self.tracker.leader_of(source)).await;
            let address = found.map_err(|_| format!("group {source} has not said where its nodes are"))?;
            let transfer = earlier.unwrap_or_else(|| self.node.host.random());
            let copy =
                ShardCopy { copier: self, source, address, shard, epoch, transfer, committed: 0.into() };
            match copy.run(earlier.is_some(), &mut caught_up).await {
                Ok(()) => return Ok(()),
                Err(Failure::Refused(_)) if earlier.take().is_some() => {}
                Err(Failure::Refused(reason) | Failure::Other(reason)) => {
                    // Its leader may have changed, and news of that may be slow to come through the controller.
                    self.tracker.ask(source).await;
                    return Err(reason);
                }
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

    async fn take_turn(&self, bytes: u64) -> impl Sized {
        let mut turn = self.turn.lock().await;
        if let Some(rate) = self.node.settings.migration_rate {
            sleep_until(*turn).await;
            *turn = Instant::now() + Duration::from_secs_f64(bytes as f64 / rate as f64);
        }
        turn
    }
}

impl ShardCopy<'_> {
    async fn run(
        &self,
        is_resumed: bool,
        caught_up: &mut Option<oneshot::Sender<()>>,
    ) -> Result<(), Failure> {
        let node = &self.copier.node;
        // This also waits for any entry that an earlier run left in flight.
        self.copier.step(self.shard, self.epoch, Step::Stage(self.transfer)).await.map_err(Failure::Other)?;
        let row = node.published.latest().rows.get(&layout::next_chunk(self.shard));
        let first = node.or_fail(row.and_then(|row| decode(row.unwrap_or_default()))).unwrap_or(0);
        if is_resumed && first == 0 {
            // Asking for chunk 0 would start the holder afresh, on top of any rows that were logged at level 1.
            return Err(Failure::Refused("no progress was recorded".to_owned()));
        }
        self.committed.store(first, Ordering::Relaxed);

        let (mut next, mut phase) = self.first_pass(first).await?;
        while phase != Phase::Last {
            caught_up.take_if(|_| phase == Phase::CaughtUp).map(|signal| signal.send(()));
            let chunk = self.pull(next).await?;
            phase = chunk.phase();
            next += 1;
            let is_empty = chunk.rows.is_empty() && chunk.dropped.is_empty();
            if !is_empty || phase == Phase::Last || next - self.committed() >= MAX_UNLOGGED_CHUNKS {
                self.log(chunk, next).await?;
            }
        }
        // Asking for one more is what tells the holder. It may already have heard, and dropped the shard.
        self.pull(next).await.ok();
        Ok(())
    }

    fn committed(&self) -> u64 {
        self.committed.load(Ordering::Relaxed)
    }

    /// Commits chunks up to the first of a later phase. Gives the number of the chunk after that, and that phase.
    async fn first_pass(&self, first: u64) -> Result<(u64, Phase), Failure> {
        let window = &Semaphore::new(WINDOW_BYTES);
        let (queue, mut pulled) = mpsc::unbounded_channel();
        let pull_ahead = async move {
            for number in first.. {
                let chunk = self.pull(number).await?;
                let phase = chunk.phase();
                let room = window.acquire_many(chunk.encoded_len().min(WINDOW_BYTES) as u32).await;
                if queue.send((chunk, room)).is_err() || phase != Phase::Copying {
                    break;
                }
            }
            Ok(())
        };
        let log = async {
            let mut next = first;
            let mut phase = Phase::Copying;
            while let Some((mut joined, _)) = pulled.recv().await {
                self.copier.node.replica.require_room().map_err(|full| Failure::Other(full.to_string()))?;
                let mut bytes = joined.encoded_len();
                next += 1;
                while bytes < self.copier.entry_bytes()
                    && let Ok((chunk, _)) = pulled.try_recv()
                {
                    bytes += chunk.encoded_len();
                    next += 1;
                    joined = join(joined, chunk);
                }
                phase = joined.phase();
                let _turn = self.copier.take_turn(bytes as u64).await;
                self.log(joined, next).await?;
            }
            Ok((next, phase))
        };
        Ok(try_join(pull_ahead, log).await?.1)
    }

    async fn log(&self, mut chunk: Chunk, next: u64) -> Result<(), Failure> {
        let Self { copier, shard, epoch, .. } = *self;
        let bytes = chunk.encoded_len() as u64;
        let total = chunk.total_bytes;
        chunk.next = next;
        copier.step(shard, epoch, Step::Fill(chunk)).await.map_err(Failure::Other)?;
        self.committed.store(next, Ordering::Relaxed);

        let mut copies = copier.tracker.copies.lock();
        let progress = copies.entry(shard).or_insert(Progress { shard, epoch, ..Progress::default() });
        progress.copied += bytes;
        progress.total = progress.total.max(total);
        Ok(())
    }

    async fn pull(&self, number: u64) -> Result<Chunk, Failure> {
        let Self { copier, source, ref address, shard, epoch, transfer, .. } = *self;
        let uncommitted = number - self.committed();
        let level = copier.node.replica.level().to_field();
        let call = Call::Pull(Pull { shard, epoch, transfer, number, level, uncommitted });
        let mut attempt = 0;
        loop {
            match call_peer(&copier.node, source, address, call.clone(), FIRST_PULL_TIMEOUT * (1 << attempt))
                .await
            {
                Ok(Ok(Answer::Chunk(chunk))) => return Ok(chunk),
                Ok(answer) => {
                    let reason = answer.err().unwrap_or_default();
                    return Err(Failure::Refused(format!("{source} gave no data: {reason}")));
                }
                Err(error) if attempt + 1 == PULL_ATTEMPTS => {
                    return Err(Failure::Other(format!("cannot reach {source} at {address}: {error}")));
                }
                Err(_) => attempt += 1,
            }
            sleep(RETRY_PAUSE).await;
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
