//! Storage for tests and the simulator: syncs take virtual time, and a crash loses what was not synced.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    io,
    ops::Range,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use shardwright_host::{Bug, Host};
use shardwright_rows::{Changes, Level, MemoryRows, Row, View};

use super::device::{Disk, Ingest, LogWrite, Staging, Synced, Usage};
use crate::error::Fault;

/// A disk that outlives the processes that use it. Clones are the same disk.
#[derive(Clone, Default)]
pub struct MemoryDisk(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    format: Level,
    identity: Option<Bytes>,
    refill_note: Option<Bytes>,
    log: BTreeMap<u64, Bytes>,
    marks: Option<Bytes>,
    unsynced_log: VecDeque<(LogWrite, Synced)>,
    /// The longest that a sync takes.
    latency: Duration,
    rows: MemoryRows,
    synced_rows: MemoryRows,
    receipts: BTreeSet<u64>,
    snapshots_installed: u64,
    is_nearly_full: bool,
    fault: Option<Fault>,
}

impl Contents {
    fn sync_one(&mut self) -> Option<Synced> {
        let (write, synced) = self.unsynced_log.pop_front()?;
        if let Some((first, _)) = write.entries.first() {
            self.log.split_off(first);
        }
        self.log.extend(write.entries);
        if let Some(index) = write.discard_before {
            self.log = self.log.split_off(&index);
        }
        self.marks = Some(write.marks);
        Some(synced)
    }
}

impl MemoryDisk {
    /// Makes each sync of the log take between half of `latency` and all of it.
    pub fn set_latency(&self, latency: Duration) {
        self.0.lock().latency = latency;
    }

    pub fn set_nearly_full(&self, is_nearly_full: bool) {
        self.0.lock().is_nearly_full = is_nearly_full;
    }

    /// Cuts the power, once the process that used the disk is dead. `seed` decides how much of what was never
    /// synced had reached the disk anyway.
    pub fn crash(&self, seed: u64) {
        let mut contents = self.0.lock();
        for _ in 0..(seed / 2) % (contents.unsynced_log.len() as u64 + 1) {
            contents.sync_one();
        }
        contents.unsynced_log.clear();
        // Only damage is still there for the next process to find.
        contents.fault.take_if(|fault| !matches!(fault, Fault::DamagedState(_)));
        match seed % 2 {
            0 => contents.rows = contents.synced_rows.clone(),
            _ => contents.synced_rows = contents.rows.clone(),
        }
    }

    /// Another disk, with what this one has synced.
    pub fn copy(&self) -> Self {
        let copy = Self::default();
        copy.overwrite_with(self);
        copy
    }

    /// Replaces all that is stored here with what `source` has synced.
    pub fn overwrite_with(&self, source: &Self) {
        let Contents { format, identity, log, marks, synced_rows, receipts, .. } = &*source.0.lock();
        let mut contents = self.0.lock();
        *contents = Contents {
            format: *format,
            identity: identity.clone(),
            refill_note: None,
            log: log.clone(),
            marks: marks.clone(),
            rows: synced_rows.clone(),
            synced_rows: synced_rows.clone(),
            receipts: receipts.clone(),
            unsynced_log: VecDeque::new(),
            fault: None,
            ..*contents
        };
    }

    /// The number of entries in the log.
    pub fn log_len(&self) -> usize {
        self.0.lock().log.len()
    }

    pub fn snapshots_installed(&self) -> u64 {
        self.0.lock().snapshots_installed
    }

    /// How many the present state has taken.
    pub fn ingests(&self) -> usize {
        self.0.lock().receipts.len()
    }

    async fn sync_log(self, host: Host) {
        loop {
            let (count, latency) = {
                let contents = self.0.lock();
                (contents.unsynced_log.len(), contents.latency)
            };
            tokio::time::sleep(host.jitter(latency)).await;
            let mut contents = self.0.lock();
            (0..count).filter_map(|_| contents.sync_one()).for_each(|synced| synced(Ok(())));
            if contents.unsynced_log.is_empty() {
                return;
            }
        }
    }
}

impl Disk for MemoryDisk {
    fn place(&self) -> String {
        "the disk in memory".to_owned()
    }

    fn format(&self) -> Level {
        self.0.lock().format
    }

    fn set_format(&self, level: Level) -> io::Result<()> {
        Bug::KeepOldFormat.skips_if(level > Level::TWO, || self.0.lock().format = level);
        Ok(())
    }

    fn identity(&self) -> io::Result<Option<Bytes>> {
        Ok(self.0.lock().identity.clone())
    }

    fn set_identity(&self, identity: Bytes) -> io::Result<()> {
        self.0.lock().identity = Some(identity);
        Ok(())
    }

    fn refill_note(&self) -> io::Result<Option<Bytes>> {
        Ok(self.0.lock().refill_note.clone())
    }

    fn set_refill_note(&self, note: Bytes) -> io::Result<()> {
        self.0.lock().refill_note = Some(note);
        Ok(())
    }

    fn log_marks(&self) -> Option<Bytes> {
        self.0.lock().marks.clone()
    }

    fn read_log(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Bytes>> {
        let mut total = 0;
        let fits = |entry: &Bytes| {
            total += entry.len();
            total - entry.len() < max_bytes
        };
        Ok(self.0.lock().log.range(range).map(|(_, entry)| entry.clone()).take_while(fits).collect())
    }

    fn write_log(&self, write: LogWrite, mut synced: Synced) {
        if !write.entries.is_empty() && Bug::AckBeforeFsync.passes(false) {
            std::mem::replace(&mut synced, Box::new(drop))(Ok(()));
        }
        let mut contents = self.0.lock();
        contents.unsynced_log.push_back((write, synced));
        match Host::current() {
            Some(host) if contents.unsynced_log.len() == 1 => {
                drop(host.spawn(self.clone().sync_log(host.clone())))
            }
            Some(_) => {}
            None => contents.sync_one().into_iter().for_each(|synced| synced(Ok(()))),
        }
    }

    fn view(&self) -> View {
        Arc::new(self.0.lock().rows.clone())
    }

    fn commit(&self, changes: &Changes) -> io::Result<()> {
        self.0.lock().rows.apply(changes);
        Ok(())
    }

    fn sync_state(&self) -> io::Result<()> {
        let mut contents = self.0.lock();
        contents.synced_rows = contents.rows.clone();
        Ok(())
    }

    fn ingest(&self, ingest: Ingest) -> io::Result<bool> {
        let mut contents = self.0.lock();
        let is_wanted = Bug::IngestLate.passes(ingest.is_wanted_by(&contents.rows)?);
        if is_wanted {
            let changes = ingest.rows.into_iter().collect();
            contents.rows.apply(&changes);
            contents.synced_rows.apply(&changes);
            contents.receipts.insert(ingest.id);
        }
        Ok(is_wanted)
    }

    fn has_ingested(&self, id: u64) -> bool {
        self.0.lock().receipts.contains(&id)
    }

    fn usage(&self) -> Usage {
        let Contents { log, is_nearly_full, .. } = &*self.0.lock();
        let log_bytes = log.values().map(|entry| entry.len() as u64).sum();
        let spare_bytes = if *is_nearly_full { 0 } else { u64::MAX };
        Usage { log_bytes, spare_bytes, is_nearly_full: *is_nearly_full, ..Usage::default() }
    }

    fn set_idle(&self, _: bool) {}

    fn fault(&self) -> Option<Fault> {
        self.0.lock().fault.clone()
    }

    fn set_fault(&self, fault: Fault) {
        self.0.lock().fault = Some(fault);
    }

    fn stage(&self) -> io::Result<Box<dyn Staging>> {
        Ok(Box::new((self.clone(), MemoryRows::default())))
    }
}

impl Staging for (MemoryDisk, MemoryRows) {
    fn add(&mut self, rows: Vec<Row>) -> io::Result<()> {
        self.1.apply(&rows.into_iter().collect());
        Ok(())
    }

    fn install(self: Box<Self>) -> io::Result<()> {
        let (disk, rows) = *self;
        disk.0.lock().rows = rows;
        disk.0.lock().fault = None;
        disk.0.lock().receipts.clear();
        disk.0.lock().snapshots_installed += 1;
        disk.sync_state()
    }
}
