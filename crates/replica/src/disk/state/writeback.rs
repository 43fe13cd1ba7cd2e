//! Sends tables to the disk while they are being written.
//!
//! lsm-tree syncs a table once it is whole. The disk then has megabytes to write at once, and the log's next sync, and so every
//! client, waits behind them. lsm-tree does not lend its open files, but it names them by a counter.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    ops::Range,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use lsm_tree::SequenceNumberCounter;
use parking_lot::Mutex;
use shardwright_host::Bulk;

/// On a disk where even the quickest sync is slow, steps are large enough for this many bytes a microsecond.
const LEAST_RATE: u64 = 256;
/// A merge's table is among this many, unless several runs were added since it began that.
const NEWEST_TABLES: u64 = 4;

/// How much is sent to the disk at a time. Clients wait for one step, and small steps make writing slower.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Step {
    Small,
    Usual,
    /// The writer goes on while the disk takes a step, so many may be queued. For when no client is writing.
    Unawaited,
}

impl Step {
    fn bytes(self) -> u64 {
        match self {
            Self::Small => 128 << 10,
            Self::Usual => 512 << 10,
            Self::Unawaited => 2 << 20,
        }
    }
}

pub(super) struct Writeback {
    folder: PathBuf,
    next_table: SequenceNumberCounter,
    quickest: Mutex<Option<Duration>>,
}

/// The writeback of one flush, ingest or merge.
pub(super) struct Pacer {
    writeback: Arc<Writeback>,
    step: Step,
    /// The numbers that its tables may have.
    tables: Range<u64>,
    /// The size that each of the newest had at its last step.
    sizes: BTreeMap<u64, u64>,
    /// How much more it is told of before it looks at the files again.
    bytes_left: u64,
    bulk: Bulk,
}

impl Writeback {
    pub fn new(folder: PathBuf, next_table: SequenceNumberCounter) -> Self {
        Self { folder, next_table, quickest: Mutex::default() }
    }

    /// Call it before the writer begins its first table.
    pub fn pacer(self: &Arc<Self>, step: Step) -> Pacer {
        let (tables, bulk) = (self.next_table.get()..u64::MAX, Bulk::default());
        Pacer {
            writeback: self.clone(),
            step,
            tables,
            sizes: BTreeMap::new(),
            bytes_left: step.bytes(),
            bulk,
        }
    }
}

impl Pacer {
    /// Leaves the tables that are begun from now on to other writers.
    pub fn ignore_later_tables(&mut self) {
        self.tables.end = self.writeback.next_table.get();
    }

    /// Call it for each row that goes into a table.
    pub fn count(&mut self, bytes: usize) -> io::Result<()> {
        self.bulk.after_row(bytes);
        self.bytes_left = self.bytes_left.saturating_sub(bytes as u64);
        if self.bytes_left > 0 {
            return Ok(());
        }
        let quickest = self.writeback.quickest.lock().unwrap_or_default();
        self.bytes_left = self.step.bytes().max(quickest.as_micros() as u64 * LEAST_RATE);
        self.send_grown(self.bytes_left / 2)
    }

    /// Takes a step for each of the newest tables that has grown by `bytes`.
    fn send_grown(&mut self, bytes: u64) -> io::Result<()> {
        let Writeback { folder, next_table, quickest } = &*self.writeback;
        let end = next_table.get().min(self.tables.end);
        let newest = end.saturating_sub(NEWEST_TABLES).max(self.tables.start)..end;
        self.sizes.retain(|table, _| newest.contains(table));
        for table in newest {
            // A merge may have removed it.
            let Ok(file) = File::open(folder.join(table.to_string())) else { continue };
            let (size, sent) = (file.metadata()?.len(), self.sizes.get(&table).copied().unwrap_or(0));
            if size < sent + bytes {
                continue;
            }
            self.sizes.insert(table, size);
            if self.step == Step::Unawaited {
                // Linux starts to write the dirty pages, and keeps them in its cache.
                #[cfg(target_os = "linux")]
                rustix::fs::fadvise(&file, sent, None, rustix::fs::Advice::DontNeed).ok();
            } else {
                let started = Instant::now();
                file.sync_data()?;
                let mut quickest = quickest.lock();
                *quickest = Some(started.elapsed().min(quickest.unwrap_or(Duration::MAX)));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two writers begin a table each, and then both tables grow by half of the first one's step at a time.
    fn steps_sent(step: Step) -> Vec<[Option<u64>; 2]> {
        let folder = tempfile::TempDir::new().unwrap();
        let writeback = Arc::new(Writeback::new(folder.path().into(), SequenceNumberCounter::new(0)));
        *writeback.quickest.lock() = Some(Duration::ZERO);
        let begin = || {
            let mut pacer = writeback.pacer(step);
            let table = File::create(folder.path().join(writeback.next_table.next().to_string())).unwrap();
            pacer.ignore_later_tables();
            (pacer, table)
        };
        let ((mut pacer, own), (_, other)) = (begin(), begin());
        let grow = |halves| {
            [&own, &other].iter().for_each(|table| table.set_len(halves * step.bytes() / 2).unwrap());
            pacer.count(step.bytes() as usize / 2).unwrap();
            [0, 1].map(|table| pacer.sizes.get(&table).map(|size| size / step.bytes()))
        };
        (1..=4).map(grow).collect()
    }

    #[test]
    fn a_writer_sends_its_own_table_once_for_each_step_that_it_grows() {
        for step in [Step::Small, Step::Unawaited] {
            assert_eq!(steps_sent(step), [[None, None], [Some(1), None], [Some(1), None], [Some(2), None]]);
        }
    }
}
