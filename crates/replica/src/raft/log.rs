//! openraft's log, on a [`Disk`].
//!
//! The newest entries stay in memory: they must be readable before they are synced, and they are the ones that
//! replication and applying ask for. Every change goes to the disk in the order that it was made here.

use std::{
    collections::VecDeque,
    fmt::Debug,
    io,
    ops::{Bound, Range, RangeBounds},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use openraft::{
    EntryPayload, LogState, RaftLogReader,
    storage::{IOFlushed, RaftLogStorage},
};
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;
use prost::Message;
use shardwright_host::blocking;
use shardwright_rows::decode;
use tokio::{sync::oneshot, time::Instant};

use super::types::{Entry, LogId, Payload, Types, Vote, level_of};
use crate::{
    disk::{Disk, LogWrite, Synced},
    error::Fault,
    health::Backlog,
    level::{Level, Levels},
    pb,
};

/// Synced entries leave memory once it holds more than this.
const TAIL_BYTES: usize = 2 << 20;
/// An append to a follower stops growing at this size.
const APPEND_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(crate) struct Log {
    disk: Arc<dyn Disk>,
    levels: Arc<Levels>,
    memory: Arc<Mutex<Memory>>,
    /// How many writes the disk has confirmed.
    synced_writes: Arc<AtomicU64>,
    fsync_seconds: Histogram,
    /// Every other hold is a clone of this one.
    holds: Arc<LogHold>,
}

/// While one exists the log may grow to many times its usual size, because someone needs its older entries.
#[derive(Clone, Default)]
pub struct LogHold(Arc<()>);

/// A committed entry, as a machine's own code may read it back.
pub struct LoggedEntry {
    pub index: u64,
    /// Differs between two entries that have had this index, even in a cluster that was started from older disks.
    pub mark: u64,
    pub commands: Vec<Bytes>,
}

impl TryFrom<Entry> for LoggedEntry {
    type Error = io::Error;

    fn try_from(Entry { log_id, payload }: Entry) -> io::Result<Self> {
        let batch: pb::Batch = match payload {
            EntryPayload::Normal(Payload::Batch(batch)) => decode(batch)?,
            _ => pb::Batch::default(),
        };
        let mark = (log_id.leader_id.term << 48) ^ batch.unix_millis;
        Ok(Self { index: log_id.index, mark, commands: batch.commands })
    }
}

struct Memory {
    marks: pb::LogMarks,
    /// Whether the marks have changed since the last write.
    has_unsaved_marks: bool,
    /// The last entry that this node holds and knows to be committed. At level 2 it is among the marks.
    committed: Option<LogId>,
    /// The end of the log. Each entry has the number of the write that stores it.
    tail: VecDeque<(u64, Entry)>,
    tail_bytes: usize,
    writes: u64,
}

/// Roughly what an entry takes, in memory or on disk.
pub(crate) fn size(entry: &Entry) -> usize {
    match &entry.payload {
        EntryPayload::Normal(Payload::Batch(batch)) => 128 + batch.len(),
        _ => 128,
    }
}

fn after(id: Option<pb::LogId>) -> u64 {
    id.map_or(0, |id| id.index + 1)
}

impl Memory {
    fn keep(&mut self, wanted: impl Fn(u64) -> bool) {
        self.tail.retain(|(_, entry)| wanted(entry.log_id.index));
        self.tail_bytes = self.tail.iter().map(|(_, entry)| size(entry)).sum();
    }
}

impl Log {
    pub fn open(disk: Arc<dyn Disk>, levels: Arc<Levels>, fsync_seconds: Histogram) -> io::Result<Self> {
        let marks: pb::LogMarks = decode(disk.log_marks().unwrap_or_default())?;
        let committed = marks.committed.map(Into::into);
        let memory = Memory {
            marks,
            has_unsaved_marks: false,
            committed,
            tail: VecDeque::new(),
            tail_bytes: 0,
            writes: 0,
        };
        Ok(Self {
            disk,
            levels,
            memory: Arc::new(Mutex::new(memory)),
            synced_writes: Arc::default(),
            holds: Arc::default(),
            fsync_seconds,
        })
    }

    pub fn hold(&self) -> LogHold {
        LogHold::clone(&self.holds)
    }

    pub fn is_held(&self) -> bool {
        Arc::strong_count(&self.holds.0) > 1
    }

    /// Records a vote for `node` in `term`, if this node has not heard of that term yet.
    pub async fn raise_term(&self, term: u64, node: u64) -> io::Result<()> {
        if term <= self.term() {
            return Ok(());
        }
        self.mark(|memory| memory.marks.vote = Some(pb::Vote { term, node, committed: false })).await
    }

    /// Squares the log with the state after a crash.
    ///
    /// An entry can be applied, on the word of a quorum, before this node's own copy is synced. The crash may then
    /// leave an older leader's entries at that index. They were never committed, so they go.
    pub async fn catch_up_with(&mut self, applied: LogId) -> io::Result<()> {
        self.note_committed(Some(applied));
        let purged = self.memory.lock().marks.purged;
        let stored = self.read(applied.index..applied.index + 1, 1)?.pop().map(|entry| entry.log_id);
        if after(purged) > applied.index || stored == Some(applied) {
            return Ok(());
        }
        self.memory.lock().marks.last = None;
        self.purge(applied).await
    }

    pub fn marks(&self) -> pb::LogMarks {
        self.memory.lock().marks
    }

    /// The term of this node's vote. It rises before the node tells anyone of a new vote, or follows a new leader.
    pub fn term(&self) -> u64 {
        self.memory.lock().marks.vote.map_or(0, |vote| vote.term)
    }

    pub fn committed(&self) -> Option<LogId> {
        self.memory.lock().committed
    }

    fn note_committed(&self, committed: Option<LogId>) {
        let mut memory = self.memory.lock();
        if committed > memory.committed {
            memory.committed = committed;
            memory.marks.committed = committed.map(Into::into);
            memory.has_unsaved_marks = true;
        }
    }

    pub fn note_followed(&self, leadership: pb::Leadership) {
        let mut memory = self.memory.lock();
        if memory.marks.followed.is_none_or(|it| it.term < leadership.term) {
            memory.marks.followed = Some(leadership);
            memory.has_unsaved_marks = true;
        }
    }

    /// What was only noted is stored with the next write. This makes one, for a log that has gone idle.
    pub fn save_notes(&self) {
        let mut memory = self.memory.lock();
        if memory.has_unsaved_marks && memory.writes == self.synced_writes.load(Ordering::Acquire) {
            self.store(&mut memory, &[], None, Box::new(drop));
        }
    }

    /// The writes that have been made, and those that are synced.
    pub fn backlog(&self) -> Backlog {
        Backlog { wanted: self.memory.lock().writes, done: self.synced_writes.load(Ordering::Acquire) }
    }

    /// Gives `None` if the log has no entry there.
    pub fn term_at(&self, index: u64) -> io::Result<Option<u64>> {
        Ok(self.read(index..index + 1, 1)?.pop().map(|entry| entry.log_id.leader_id.term))
    }

    /// The level of the last entry that raised it, whether or not that is committed.
    pub fn highest_level(&self) -> Level {
        Level::new(self.memory.lock().marks.raise_level)
    }

    /// Fails unless the log has every entry after `applied`.
    pub fn check_reaches(&self, applied: Option<LogId>) -> Result<(), Fault> {
        if applied >= self.memory.lock().marks.purged.map(Into::into) {
            return Ok(());
        }
        Err(Fault::Damaged(format!("the state in {} is older than its log reaches", self.disk.place())))
    }

    /// The entries of `range` that the log has, stopping once they reach `max_bytes`.
    pub fn read(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let mut bytes = 0;
        let mut next = range.start;
        loop {
            let memory = self.memory.lock();
            let first = after(memory.marks.purged);
            let end = range.end.min(after(memory.marks.last));
            if next < first {
                entries = Vec::new();
                next = first;
            }
            let tail_start = memory.tail.front().map_or(end, |(_, entry)| entry.log_id.index);
            if next >= end || bytes >= max_bytes {
                return Ok(entries);
            }
            if next >= tail_start {
                for (_, entry) in memory.tail.iter().skip((next - tail_start) as usize) {
                    if entry.log_id.index >= end || bytes >= max_bytes {
                        break;
                    }
                    bytes += size(entry);
                    entries.push(entry.clone());
                }
                return Ok(entries);
            }
            drop(memory);

            let stored = match blocking(|| self.disk.read_log(next..end.min(tail_start), max_bytes - bytes)) {
                Ok(stored) => stored,
                // Purged meanwhile.
                Err(_) if next < after(self.memory.lock().marks.purged) => continue,
                Err(error) => return Err(error),
            };
            if stored.is_empty() {
                next = tail_start;
            }
            for encoded in stored {
                let entry = Entry::try_from(decode::<pb::Entry>(encoded)?)?;
                bytes += size(&entry);
                next = entry.log_id.index + 1;
                entries.push(entry);
            }
        }
    }

    fn store(&self, memory: &mut Memory, entries: &[Entry], discard_before: Option<u64>, synced: Synced) {
        memory.writes += 1;
        memory.has_unsaved_marks = false;
        let number = memory.writes;
        let synced_writes = self.synced_writes.clone();
        let encode = |entry: &Entry| (entry.log_id.index, pb::Entry::from(entry).encode_to_vec().into());
        let entries = entries.iter().map(encode).collect();
        let write = LogWrite { entries, discard_before, marks: memory.marks.encode_to_vec().into() };
        let synced = move |result: io::Result<()>| {
            if result.is_ok() {
                synced_writes.store(number, Ordering::Release);
            }
            synced(result);
        };
        self.disk.write_log(write, Box::new(synced));
    }

    /// Waits until every entry so far is durable.
    pub async fn sync(&self) -> io::Result<()> {
        self.mark(|_| ()).await
    }

    /// Changes the marks, and waits until that is durable.
    async fn mark(&self, change: impl FnOnce(&mut Memory)) -> io::Result<()> {
        let (synced, done) = oneshot::channel();
        {
            let mut memory = self.memory.lock();
            change(&mut memory);
            self.store(&mut memory, &[], None, Box::new(|result| drop(synced.send(result))));
        }
        done.await.map_err(io::Error::other)?
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last + 1,
            Bound::Excluded(&end) => end,
            Bound::Unbounded => u64::MAX,
        };
        self.read(start..end, usize::MAX)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start..end, APPEND_BYTES)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.memory.lock().marks.vote.map(Into::into))
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let pb::LogMarks { purged, last, .. } = self.memory.lock().marks;
        Ok(LogState { last_purged_log_id: purged.map(Into::into), last_log_id: last.map(Into::into) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.mark(|memory| memory.marks.vote = Some((*vote).into())).await
    }

    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.note_committed(committed);
        Ok(())
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry, IntoIter: Send> + Send,
    {
        let entries: Vec<Entry> = entries.into_iter().collect();
        for entry in &entries {
            let level = level_of(entry);
            if level > self.highest_level().max(self.levels.applied()) {
                blocking(|| self.levels.raise_format(level))?;
                let marks = &mut self.memory.lock().marks;
                marks.raise_index = entry.log_id.index;
                marks.raise_level = level.number();
            }
        }
        let mut memory = self.memory.lock();
        memory.marks.last = entries.last().map(|entry| entry.log_id.into()).or(memory.marks.last);
        let started = Instant::now();
        let fsync_seconds = self.fsync_seconds.clone();
        let synced = move |result| {
            flushed.io_completed(result);
            fsync_seconds.observe(started.elapsed().as_secs_f64());
        };
        self.store(&mut memory, &entries, None, Box::new(synced));

        let Memory { tail, tail_bytes, writes, .. } = &mut *memory;
        let synced_writes = self.synced_writes.load(Ordering::Acquire);
        while *tail_bytes > TAIL_BYTES
            && let Some((_, oldest)) = tail.pop_front_if(|(write, _)| *write <= synced_writes)
        {
            *tail_bytes -= size(&oldest);
        }
        *tail_bytes += entries.iter().map(size).sum::<usize>();
        tail.extend(entries.into_iter().map(|entry| (*writes, entry)));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let last = last.map(pb::LogId::from);
        let mut loses_raise = false;
        self.mark(|memory| {
            if after(last) < after(memory.marks.last) {
                memory.marks.last =
                    if after(last) < after(memory.marks.purged) { memory.marks.purged } else { last };
                memory.keep(|index| index < after(last));
            }
            loses_raise = memory.marks.raise_level != 0 && memory.marks.raise_index >= after(last);
            if loses_raise {
                memory.marks = pb::LogMarks { raise_index: 0, raise_level: 0, ..memory.marks };
            }
        })
        .await?;
        if loses_raise { blocking(|| self.levels.lower_format(Level::ONE)) } else { Ok(()) }
    }

    /// Raft sends no heartbeat while it waits for this, so it does not wait for the disk. A crash only brings the
    /// entries back, and a failure shows in the next write.
    async fn purge(&mut self, through: LogId) -> io::Result<()> {
        let mut memory = self.memory.lock();
        memory.marks.purged = Some(through.into());
        if after(memory.marks.last) <= through.index + 1 {
            memory.marks.last = memory.marks.purged;
        }
        memory.keep(|index| index > through.index);
        self.store(&mut memory, &[], Some(through.index + 1), Box::new(drop));
        Ok(())
    }
}
