//! The target's side of copying a shard: it pulls chunks from the holder, and stores them in a staged copy.
//!
//! After the [`first_pass`] over the shard, each chunk is logged before the next is pulled. So when the holder is asked
//! for the chunk after the last, it knows that the whole copy is committed.
//!
//! Each entry also records where the copy has got to. After an election in either group it goes on from there.

mod first_pass;

use std::{sync::Arc, time::Duration};

use prost::Message;
use shardwright_redis::data::layout;
use shardwright_replica::{Level, decode};
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, sleep, timeout},
};

use self::first_pass::Turns;
use super::topology::TopologyTracker;
use crate::{
    node::StoreNode,
    pb::{
        Chunk, Cursor, Progress, Pull, chunk::Phase, peer_reply::Answer, peer_request::Call, transition::Step,
    },
    peers::{NOT_LEADER, call_peer},
    scripts,
};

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
    turns: Turns,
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
    committed: watch::Sender<u64>,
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
        Self { node, tracker, turns: Turns::new() }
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
            let copy = ShardCopy {
                copier: self,
                source,
                shard,
                shards,
                epoch,
                transfer,
                committed: watch::Sender::new(0),
            };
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

    /// Loads the scripts, libraries and settings that a shard's last holder has, because its clients will rely on them here.
    /// Fails unless the libraries and settings come. A client that gets NOSCRIPT loads its script again.
    pub async fn copy_scripts(&self, source: &str) -> Result<(), String> {
        let mut wants_libraries = self.node.replica.level() >= Level::THREE;
        let copying = async {
            loop {
                let address = self.tracker.leader_of(source).await;
                scripts::copy_from(&self.node, source, &address, &mut wants_libraries).await;
                if !wants_libraries {
                    return;
                }
                sleep(RETRY_PAUSE).await;
                self.tracker.ask(source).await;
            }
        };
        timeout(SOURCE_SILENCE, copying).await.ok();
        if wants_libraries {
            Err(format!("the functions and settings of {source} did not arrive"))
        } else {
            Ok(())
        }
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
        let start = self.stored_position();
        if is_resumed && start.number == 0 {
            // Asking for chunk 0 would start the holder afresh, on top of any rows that were logged at level 1.
            return Err(Failure::Refused("no progress was recorded".to_owned()));
        }

        let (mut next, mut phase) = self.first_pass(start).await?;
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
        self.committed.send_replace(position.number);
        position
    }

    /// Copies the scripts as they were at the freeze, and then tells the holder that all is here.
    ///
    /// Asking for one more chunk is what tells it. It may already have heard, and dropped the shard.
    async fn confirm(&self, end: Position, caught_up: Option<oneshot::Sender<()>>) -> Result<(), String> {
        caught_up.map(|signal| signal.send(()));
        self.copier.copy_scripts(self.source).await?;
        while self.pull(&mut end.clone()).await.is_ok() && end.cursor.is_some() {
            sleep(CONFIRM_INTERVAL).await;
        }
        Ok(())
    }

    fn committed(&self) -> u64 {
        *self.committed.borrow()
    }

    async fn log(&self, chunk: Chunk) -> Result<(), Failure> {
        let Self { copier, shard, epoch, .. } = *self;
        let (bytes, total, next) = (chunk.encoded_len() as u64, chunk.total_bytes, chunk.next);
        let copied = chunk.cursor.as_ref().map(|cursor| cursor.copied_bytes);
        copier.node.step(self.shards, shard, epoch, Step::Fill(chunk)).await.map_err(Failure::Other)?;
        self.committed.send_replace(next);

        let mut copies = copier.tracker.copies.lock();
        let progress = copies.entry(shard).or_insert(Progress { shard, epoch, ..Progress::default() });
        progress.copied = copied.unwrap_or(progress.copied + bytes);
        progress.total = progress.total.max(total);
        Ok(())
    }

    /// Gets the next chunk from whichever node leads the holder, and moves `next` past it.
    async fn pull(&self, next: &mut Position) -> Result<Chunk, Failure> {
        let Self { copier, source, shard, epoch, transfer, .. } = *self;
        let (level, ingest_bytes) = (copier.node.replica.level(), copier.ingest_bytes());
        let call = Call::Pull(Pull {
            shard,
            epoch,
            transfer,
            number: next.number,
            level: level.to_field(),
            uncommitted: next.number - self.committed(),
            cursor: next.cursor.clone(),
            max_bytes: if level >= Level::THREE { copier.chunk_bytes(ingest_bytes) as u64 } else { 0 },
            unix_millis: if level >= Level::THREE { copier.node.replica.now() } else { 0 },
        });
        let (mut limit, deadline) = (FIRST_PULL_TIMEOUT, Instant::now() + SOURCE_SILENCE);
        loop {
            let found = timeout(SOURCE_SILENCE, copier.tracker.leader_of(source)).await;
            let address = found
                .map_err(|_| Failure::Other(format!("group {source} has not said where its nodes are")))?;
            let obstacle = match call_peer(&copier.node, source, &address, call.clone(), limit).await {
                Ok(Ok(Answer::Chunk(mut chunk))) => {
                    let may_ingest = !chunk.is_part && ingest_bytes.is_some();
                    let bytes = chunk.encoded_len() as u64;
                    if let Some(cursor) = &mut chunk.cursor {
                        cursor.wants_all_changes |= may_ingest;
                        cursor.copied_bytes += bytes;
                    }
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
