//! The first pass over a shard, which brings nearly all of its bytes. It goes in pieces, two at a time.
//!
//! A piece's rows are [ingested](shardwright_replica::Node::ingest): each replica writes them straight to a table. Only its
//! cursor, and the rows that have changed, go through the log. Where that is not possible, or fails, all of the piece does.
//!
//! A failed ingest may leave its rows in some replicas. They are equal again by the end of the copy:
//! - A replica takes a piece only while the stored cursor has not gone past the piece's start.
//! - From the stored cursor on, the holder sends every row that changes, whether the pass has come to it or not.
//! - So a row that has changed since such a piece was read is logged after it. Any other is the same in every piece.

use std::{iter, sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use futures::{FutureExt, TryStreamExt, stream};
use prost::Message;
use shardwright_host::offload_if_large;
use shardwright_redis::data::layout;
use tokio::{
    sync::{Mutex, OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep_until},
};

use super::{Copier, Failure, Position, ShardCopy};
use crate::pb::{Chunk, Cursor, chunk::Phase};

/// An entry takes no more chunks beyond this size.
const ENTRY_BYTES: usize = 1 << 20;
/// The same while clients are writing, because their writes queue behind it.
const BUSY_ENTRY_BYTES: usize = 256 << 10;
/// How many pieces for ingests all the copies may have in memory.
const LARGE_PIECES: usize = 4;
/// A piece with less than this share of an ingest's usual size is not worth a table.
const SMALLEST_SHARE: usize = 16;
/// After an ingest has failed, copies use the log for this long.
const INGEST_BACKOFF: Duration = Duration::from_secs(5);

/// What the first passes of all the copies share.
pub(super) struct Turns {
    /// They log an entry at a time, so that clients' writes queue behind one at most. This holds the time before which the
    /// rate limit allows no more.
    next_entry_at: Mutex<Instant>,
    next_ingest_at: parking_lot::Mutex<Instant>,
    large_pieces: Arc<Semaphore>,
}

/// Chunks in a row.
struct Piece {
    /// The number of the first.
    number: u64,
    chunks: Vec<Chunk>,
    for_ingest: Option<ForIngest>,
}

struct ForIngest {
    /// The cursors that may be stored while the piece is ingested: those from the start of the piece before, to its own.
    cursors: Vec<Option<Cursor>>,
    fewest_bytes: usize,
    _room: OwnedSemaphorePermit,
}

impl Turns {
    pub fn new() -> Self {
        let (now, large_pieces) = (Instant::now(), Semaphore::new(LARGE_PIECES).into());
        Self { next_entry_at: now.into(), next_ingest_at: now.into(), large_pieces }
    }
}

impl Copier {
    /// Under a rate limit, an entry holds no more than a tenth of a second's worth, so that the copy flows evenly.
    fn entry_bytes(&self) -> usize {
        let most = if self.node.has_busy_clients() { BUSY_ENTRY_BYTES } else { ENTRY_BYTES };
        self.node.settings.migration_rate.map_or(most, |rate| most.min(rate as usize / 10))
    }

    /// Absent while copies must use the log. They do under a rate limit, because ingests come in bursts.
    pub(super) fn ingest_bytes(&self) -> Option<usize> {
        let is_due = Instant::now() >= *self.turns.next_ingest_at.lock();
        self.node.replica.ingest_bytes().filter(|_| is_due && self.node.settings.migration_rate.is_none())
    }

    pub(super) fn chunk_bytes(&self, ingest_bytes: Option<usize>) -> usize {
        self.entry_bytes().min(ingest_bytes.unwrap_or(usize::MAX))
    }

    async fn throttle(&self, bytes: usize) -> impl Sized {
        let mut next_entry_at = self.turns.next_entry_at.lock().await;
        if let Some(rate) = self.node.settings.migration_rate {
            sleep_until(*next_entry_at).await;
            *next_entry_at = Instant::now() + Duration::from_secs_f64(bytes as f64 / rate as f64);
        }
        next_entry_at
    }
}

impl ShardCopy<'_> {
    /// Commits chunks up to the first of a later phase. Gives the position after that one, and its phase.
    pub(super) async fn first_pass(&self, start: Position) -> Result<(Position, Phase), Failure> {
        let start = (vec![start.cursor.clone()], start, Phase::Copying);
        let stores = stream::try_unfold(start, async |(cursors, mut next, phase)| {
            if phase != Phase::Copying {
                return Ok(None);
            }
            let first = next.cursor.clone();
            let (piece, phase) = self.pull_piece(&mut next, cursors).await?;
            let cursors = iter::once(first).chain(piece.chunks.iter().map(|it| it.cursor.clone())).collect();
            let end = (next.clone(), phase);
            let stored = async move { self.store(piece).await.and(Ok(end)) };
            Ok(Some((stored.boxed(), (cursors, next, phase))))
        });
        stores.try_buffered(2).try_fold(Default::default(), async |_, end| Ok(end)).boxed().await
    }

    async fn pull_piece(
        &self,
        next: &mut Position,
        cursors: Vec<Option<Cursor>>,
    ) -> Result<(Piece, Phase), Failure> {
        let number = next.number;
        let first = self.pull(next).await?;
        // A copy that has stored no cursor is never resumed, so only the cursors that it does store must ask for all changes.
        let is_safe = cursors.iter().flatten().chain(&first.cursor).all(|it| it.wants_all_changes);
        let ingest_bytes = self.copier.ingest_bytes().filter(|_| is_safe && first.cursor.is_some());
        let mut for_ingest = None;
        if let Some(bytes) = ingest_bytes
            && let Ok(_room) = self.copier.turns.large_pieces.clone().acquire_owned().await
        {
            for_ingest = Some(ForIngest { cursors, fewest_bytes: bytes / SMALLEST_SHARE, _room });
        }
        let (mut bytes, mut phase, mut chunks) = (first.encoded_len(), first.phase(), vec![first]);
        while phase == Phase::Copying && bytes < ingest_bytes.unwrap_or_else(|| self.copier.entry_bytes()) {
            let chunk = self.pull(next).await?;
            (bytes, phase) = (bytes + chunk.encoded_len(), chunk.phase());
            chunks.push(chunk);
        }
        Ok((Piece { number, chunks, for_ingest }, phase))
    }

    async fn store(&self, mut piece: Piece) -> Result<(), Failure> {
        self.copier.node.replica.require_room().map_err(|full| Failure::Other(full.to_string()))?;
        if self.ingest(&piece).await.is_some() {
            piece.chunks.iter_mut().for_each(|chunk| chunk.rows.truncate(chunk.changed_rows()));
        }
        self.committed.subscribe().wait_for(|next| *next == piece.number).await.ok();
        let mut chunks = piece.chunks.into_iter();
        while let Some(mut entry) = chunks.next() {
            while entry.encoded_len() < self.copier.entry_bytes()
                && let Some(chunk) = chunks.next()
            {
                entry = join(entry, chunk);
            }
            let _turn = self.copier.throttle(entry.encoded_len()).await;
            self.log(entry).await?;
        }
        Ok(())
    }

    /// Gives `None` unless every replica now has the piece's rows of the first pass.
    async fn ingest(&self, piece: &Piece) -> Option<()> {
        let (node, ForIngest { cursors, fewest_bytes, .. }) = (&self.copier.node, piece.for_ingest.as_ref()?);
        let shard = *node.published.latest().state.shards.get(self.shard as usize)?;
        let areas = shard.staged.filter(|it| it.transfer == self.transfer && !it.sealed)?.areas?;
        let rows = piece.chunks.iter().flat_map(|chunk| &chunk.rows[chunk.changed_rows()..]);
        let bytes = rows.clone().map(|row| row.key.len() + row.value.as_ref().map_or(0, Bytes::len)).sum();
        if bytes <= *fewest_bytes || areas.is_shared || piece.chunks.iter().any(|chunk| chunk.is_part) {
            return None;
        }
        let prefixes = [false, true].map(|retries| areas.place(retries, &[]));
        // One allocation for all of them, because rows may be small.
        let mut keys =
            BytesMut::with_capacity(rows.clone().map(|row| layout::AREA_PREFIX_BYTES + row.key.len()).sum());
        let placed = rows.filter_map(|row| {
            let value = row.value.clone()?;
            keys.extend_from_slice(&prefixes[usize::from(row.retries)]);
            keys.extend_from_slice(&row.key);
            Some((keys.split().freeze(), value))
        });
        let rows = offload_if_large(bytes, || placed.collect());
        let stored =
            |cursor: &Option<Cursor>| cursor.as_ref().map(Message::encode_to_vec).unwrap_or_default();
        let guards = cursors.iter().map(|cursor| (layout::copy_cursor(self.shard), stored(cursor)));
        let guards = guards.chain([(layout::shard(self.shard), shard.encode_to_vec())]);
        let guards = guards.map(|(key, value)| (key.into(), value.into())).collect();
        if let Err(error) = node.replica.ingest(rows, guards, node.has_busy_clients()).await {
            tracing::warn!(shard = self.shard, %error, "a node did not take rows directly, so they go through the log");
            *self.copier.turns.next_ingest_at.lock() = Instant::now() + INGEST_BACKOFF;
            return None;
        }
        Some(())
    }
}

impl Chunk {
    /// How many of its rows come before those of the first pass.
    fn changed_rows(&self) -> usize {
        self.rows.len().saturating_sub(self.first_pass_rows as usize)
    }
}

/// One chunk that does what the two do in turn.
fn join(mut earlier: Chunk, mut later: Chunk) -> Chunk {
    earlier.rows.append(&mut later.rows);
    earlier.dropped.append(&mut later.dropped);
    Chunk { rows: earlier.rows, dropped: earlier.dropped, ..later }
}
