//! The Raft log, in raft-engine.
//!
//! One thread does all writing. Whatever queues up during one fsync shares the next.
//!
//! raft-engine cannot tell a torn last record from damage earlier in its last file: it cuts the file at either.
//! Cutting at damage would forget acknowledged entries, so writes are numbered, and after each fsync the number
//! goes into a side file. That file is never synced, so it can lag but never lead. A log that recovers to less
//! than it says has lost something durable.
//!
//! Two more habits of raft-engine shape this file. Its `sync` does nothing, so only a write makes anything durable.
//! And each thread remembers the last block that it read by its position alone, so a thread that reads two logs could
//! be given an entry of the wrong one.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::unix::fs::FileExt,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
        mpsc,
    },
    thread::{self, JoinHandle},
};

use bytes::Bytes;
use protobuf::well_known_types::BytesValue;
use raft_engine::{Command, Config, LogBatch, MessageExt, ReadableSize};

use super::{
    device::{LogWrite, Synced},
    files::{at, read_if_present, replace, seal, sync_parent, unseal},
    threads::on_new_thread,
    zeroed_ahead::ZeroedAhead,
};
use crate::error::Fault;

/// raft-engine holds many logs, and we use one.
const LOG: u64 = 1;
const MARKS: &[u8] = b"marks";
const WRITES: &[u8] = b"writes";
/// Each read has a new thread of this name, which has never read another log.
const READER: &str = "log reader";
const MAX_GROUP_BYTES: usize = 8 << 20;

/// An entry is stored as its index, in 8 bytes, and then its own encoding.
struct Indexed;

impl MessageExt for Indexed {
    type Entry = BytesValue;

    fn index(entry: &BytesValue) -> u64 {
        number(&entry.value)
    }
}

fn number(bytes: &[u8]) -> u64 {
    bytes.first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
}

type Engine = raft_engine::Engine<ZeroedAhead>;
type Queued = (LogWrite, Synced);

/// What the writer and the rest of the node tell each other.
#[derive(Default)]
struct Gauges {
    bytes: AtomicU64,
    is_idle: AtomicBool,
}

pub(super) struct LogFiles {
    path: PathBuf,
    engine: Arc<Engine>,
    gauges: Arc<Gauges>,
    writer: Option<(mpsc::Sender<Queued>, JoinHandle<io::Result<()>>)>,
}

impl LogFiles {
    pub const REQUIRED_FILE: &str = "log/synced";

    pub fn open(path: &Path, log_bytes: u64) -> Result<Self, Fault> {
        fs::create_dir_all(path).map_err(at(path))?;
        let side_path = path.join("synced");
        // On a disk that cannot sync this gives an error, where raft-engine would abort.
        sync_parent(&side_path).map_err(at(path))?;
        let side = read_if_present(&side_path)?;
        let synced_writes = side.as_deref().and_then(unseal).map_or(0, number);
        let engine = Arc::new(on_new_thread(READER, || recover(path, log_bytes, synced_writes))??);

        let writes = engine.get(LOG, WRITES).map_or(0, |bytes| number(&bytes));
        replace(&side_path, &seal(&synced_writes.to_be_bytes()))?;
        let side = File::options().write(true).open(&side_path).map_err(at(&side_path))?;
        let gauges = Arc::<Gauges>::default();
        let mut writer = Writer {
            path: path.to_owned(),
            engine: engine.clone(),
            side,
            writes,
            log_bytes,
            gauges: gauges.clone(),
        };
        // What a killed process left in the page cache now counts as stored, so it has to be.
        if let Err(error) = writer.write_or_fail(&[]) {
            std::mem::forget(engine);
            return Err(error.into());
        }
        let (queue, queued) = mpsc::channel();
        let thread = thread::Builder::new().name("log writer".into()).spawn(move || writer.run(&queued))?;
        Ok(Self { path: path.to_owned(), engine, gauges, writer: Some((queue, thread)) })
    }

    pub fn bytes(&self) -> u64 {
        self.gauges.bytes.load(Ordering::Relaxed)
    }

    pub fn set_idle(&self, is_idle: bool) {
        self.gauges.is_idle.store(is_idle, Ordering::Relaxed);
    }

    pub fn marks(&self) -> Option<Bytes> {
        self.engine.get(LOG, MARKS).map(Bytes::from)
    }

    pub fn read(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Bytes>> {
        let mut entries = Vec::new();
        let start = range.start.max(self.engine.first_index(LOG).unwrap_or(u64::MAX));
        if start >= range.end {
            return Ok(Vec::new());
        }
        let fetch =
            || self.engine.fetch_entries_to::<Indexed>(LOG, start, range.end, Some(max_bytes), &mut entries);
        on_new_thread(READER, fetch)?.map_err(|error| match error {
            raft_engine::Error::Corruption(_) => Fault::Damaged(at(&self.path)(error).to_string()).into(),
            error => at(&self.path)(error),
        })?;
        Ok(entries.into_iter().map(|entry| Bytes::from(entry.value).slice(8..)).collect())
    }

    /// The queue is bounded by the writes that the proposer, or the leader, keeps in flight.
    pub fn write(&self, write: LogWrite, synced: Synced) {
        if let Some((queue, _)) = &self.writer
            && let Err(mpsc::SendError((_, synced))) = queue.send((write, synced))
        {
            synced(Err(at(&self.path)("an earlier write failed")));
        }
    }
}

impl Drop for LogFiles {
    fn drop(&mut self) {
        let has_failed = self.writer.take().is_some_and(|(queue, thread)| {
            drop(queue);
            !matches!(thread.join(), Ok(Ok(())))
        });
        // Closing syncs each file, and a second panic would abort the process before it had said what is wrong.
        let sync = || {
            let mut batch = LogBatch::default();
            batch.put(LOG, WRITES.to_vec(), self.engine.get(LOG, WRITES).unwrap_or_default())?;
            self.engine.write(&mut batch, true)
        };
        // A failed write may have left a new, empty file. One more could then tear the file before it, which recovery
        // would take for damage.
        if has_failed || !catch_unwind(AssertUnwindSafe(sync)).is_ok_and(|synced| synced.is_ok()) {
            std::mem::forget(self.engine.clone());
        }
    }
}

/// Opens the engine and reads every entry, so that damage shows now and not when a follower needs one.
fn recover(path: &Path, log_bytes: u64, synced_writes: u64) -> Result<Engine, Fault> {
    let config = Config {
        dir: path.to_str().ok_or_else(|| at(path)("the path is not UTF-8"))?.to_owned(),
        batch_compression_threshold: ReadableSize(0),
        target_file_size: ReadableSize((log_bytes / 4).max(1 << 20)),
        // An idle log keeps about this much, mostly as files to be used again.
        purge_threshold: ReadableSize((log_bytes * 3 / 4).max(2 << 20)),
        recovery_threads: 1,
        ..Config::default()
    };
    let mut files: Vec<_> = fs::read_dir(path)?.flatten().map(|entry| entry.path()).collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "raftlog"));
    files.sort();
    let newest = files.last().map(|file| fs::read(file).map(|content| (file, content))).transpose()?;
    let damaged = |cause: &dyn ToString| {
        let names = files.iter().map(|file| file.display().to_string()).collect::<Vec<_>>().join(" or ");
        Fault::Damaged(format!("the log is damaged in {names}: {}", cause.to_string()))
    };

    let engine =
        Engine::open_with_file_system(config, Arc::new(ZeroedAhead)).map_err(|error| match error {
            raft_engine::Error::Io(error) => at(path)(error).into(),
            error => damaged(&error),
        })?;
    if engine.get(LOG, WRITES).map_or(0, |bytes| number(&bytes)) < synced_writes {
        drop(engine);
        let Some((file, content)) = newest else { return Err(damaged(&"its files are missing")) };
        // Undo the cut: what follows the damage may be the only copy.
        fs::write(file, content)?;
        return Err(Fault::Damaged(format!("{} is damaged before its last synced record", file.display())));
    }
    for index in engine.first_index(LOG).unwrap_or(1)..=engine.last_index(LOG).unwrap_or(0) {
        engine.get_entry::<Indexed>(LOG, index).map_err(|error| damaged(&error))?;
    }
    Ok(engine)
}

struct Writer {
    path: PathBuf,
    engine: Arc<Engine>,
    side: File,
    writes: u64,
    log_bytes: u64,
    gauges: Arc<Gauges>,
}

impl Writer {
    fn run(mut self, queue: &mpsc::Receiver<Queued>) -> io::Result<()> {
        while let Ok(first) = queue.recv() {
            let size = |write: &LogWrite| write.entries.iter().map(|(_, entry)| entry.len()).sum::<usize>();
            let mut bytes = size(&first.0);
            let mut writes = vec![first.0];
            let mut waiters = vec![first.1];
            while bytes < MAX_GROUP_BYTES
                && let Ok((write, synced)) = queue.try_recv()
            {
                bytes += size(&write);
                writes.push(write);
                waiters.push(synced);
            }
            let result = self.write_or_fail(&writes);
            for synced in waiters {
                synced(result.as_ref().map(|_| ()).map_err(|error| io::Error::other(error.to_string())));
            }
            result?;
        }
        Ok(())
    }

    fn write_or_fail(&mut self, writes: &[LogWrite]) -> io::Result<()> {
        // raft-engine panics when fsync fails.
        catch_unwind(AssertUnwindSafe(|| self.write(writes)))
            .unwrap_or_else(|_| Err(io::Error::other("the disk refused a write or an fsync").into()))
            .map_err(at(&self.path))
    }

    fn write(&mut self, writes: &[LogWrite]) -> raft_engine::Result<()> {
        let mut batch = LogBatch::default();
        for write in writes {
            let indexed = |(index, entry): &(u64, Bytes)| BytesValue {
                value: [&index.to_be_bytes(), &entry[..]].concat(),
                ..BytesValue::default()
            };
            batch.add_entries::<Indexed>(LOG, &write.entries.iter().map(indexed).collect::<Vec<_>>())?;
            if let Some(index) = write.discard_before {
                batch.add_command(LOG, Command::Compact { index });
            }
        }
        if let Some(last) = writes.last() {
            batch.put(LOG, MARKS.to_vec(), last.marks.to_vec())?;
        }
        self.writes += 1;
        batch.put(LOG, WRITES.to_vec(), self.writes.to_be_bytes().to_vec())?;
        self.engine.write(&mut batch, true)?;
        self.side.write_all_at(&seal(&self.writes.to_be_bytes()), 0)?;
        // raft-engine copies live entries out of the older files that it finds. So a busy log is purged only once its
        // older files hold none.
        let is_due = self.gauges.is_idle.load(Ordering::Relaxed)
            || self.engine.get_used_size() as u64 > 3 * self.log_bytes;
        if is_due && writes.iter().any(|write| write.discard_before.is_some()) {
            self.engine.purge_expired_files()?;
        }
        self.gauges.bytes.store(self.engine.get_used_size() as u64, Ordering::Relaxed);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_thread_can_read_two_logs() {
        let logs = ["a", "b"].map(|text| {
            let folder = tempfile::TempDir::new().unwrap();
            let log = LogFiles::open(folder.path(), 1 << 20).unwrap();
            let (synced, done) = mpsc::channel();
            let write =
                LogWrite { entries: vec![(1, text.into())], discard_before: None, marks: Bytes::new() };
            log.write(write, Box::new(move |result| synced.send(result).unwrap()));
            done.recv().unwrap().unwrap();
            (text, log, folder)
        });
        for (text, log, _) in &logs {
            assert_eq!(log.read(1..2, 100).unwrap(), [*text]);
        }
    }
}
