//! Sends tables to the disk while they are being written.
//!
//! lsm-tree syncs a table once it is whole. The disk then has megabytes to write at once, and the log's next sync, and so every
//! client, waits behind them. lsm-tree does not lend its open files, but it names them by a counter.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use lsm_tree::SequenceNumberCounter;
use parking_lot::Mutex;

/// On a disk where even the quickest sync is slow, steps are large enough for this many bytes a microsecond.
const LEAST_RATE: u64 = 256;
/// One run is added and one merge runs at a time, and either may be a few tables ahead of the other.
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
    /// The size that each of the newest tables had at its last step.
    sizes: Mutex<BTreeMap<u64, u64>>,
    quickest: Mutex<Option<Duration>>,
}

/// The writeback of one flush, ingest or merge.
pub(super) struct Pacer {
    writeback: Arc<Writeback>,
    step: Step,
    /// How much more it is told of before it looks at the files again.
    bytes_left: u64,
}

impl Writeback {
    pub fn new(folder: PathBuf, next_table: SequenceNumberCounter) -> Self {
        Self { folder, next_table, sizes: Mutex::default(), quickest: Mutex::default() }
    }

    pub fn pacer(self: &Arc<Self>, step: Step) -> Pacer {
        Pacer { writeback: self.clone(), step, bytes_left: step.bytes() }
    }

    /// Takes a step for each of the newest tables that has grown by `bytes`.
    fn send_grown(&self, bytes: u64, step: Step) -> io::Result<()> {
        let next = self.next_table.get();
        let newest = next.saturating_sub(NEWEST_TABLES)..next;
        self.sizes.lock().retain(|table, _| *table >= newest.start);
        for table in newest {
            // A merge may have removed it.
            let Ok(file) = File::open(self.folder.join(table.to_string())) else { continue };
            let size = file.metadata()?.len();
            let sent = self.sizes.lock().get(&table).copied().unwrap_or(0);
            if size < sent + bytes {
                continue;
            }
            self.sizes.lock().insert(table, size);
            if step == Step::Unawaited {
                // Linux starts to write the dirty pages, and keeps them in its cache.
                #[cfg(target_os = "linux")]
                rustix::fs::fadvise(&file, sent, None, rustix::fs::Advice::DontNeed).ok();
            } else {
                let started = Instant::now();
                file.sync_data()?;
                let mut quickest = self.quickest.lock();
                *quickest = Some(started.elapsed().min(quickest.unwrap_or(Duration::MAX)));
            }
        }
        Ok(())
    }
}

impl Pacer {
    /// Call it for each row that goes into a table.
    pub fn count(&mut self, bytes: usize) -> io::Result<()> {
        self.bytes_left = self.bytes_left.saturating_sub(bytes as u64);
        if self.bytes_left > 0 {
            return Ok(());
        }
        let quickest = self.writeback.quickest.lock().unwrap_or_default();
        self.bytes_left = self.step.bytes().max(quickest.as_micros() as u64 * LEAST_RATE);
        self.writeback.send_grown(self.bytes_left / 2, self.step)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_synced_once_for_each_step_that_it_grows() {
        let folder = tempfile::TempDir::new().unwrap();
        let writeback = Arc::new(Writeback::new(folder.path().into(), SequenceNumberCounter::new(1)));
        let (table, mut pacer) =
            (File::create(folder.path().join("0")).unwrap(), writeback.pacer(Step::Small));
        *writeback.quickest.lock() = Some(Duration::ZERO);
        let synced = (1..=4).map(|halves| {
            table.set_len(halves * Step::Small.bytes() / 2).unwrap();
            pacer.count(Step::Small.bytes() as usize / 2).unwrap();
            writeback.sizes.lock().get(&0).map_or(0, |size| size / Step::Small.bytes())
        });
        assert_eq!(synced.collect::<Vec<_>>(), [0, 1, 1, 2]);
    }
}
