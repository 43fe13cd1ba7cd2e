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

/// The least that is written between two syncs.
const MIN_STEP_BYTES: u64 = 512 << 10;
/// On a disk where even the quickest sync is slow, steps are large enough for this many bytes a microsecond.
const LEAST_RATE: u64 = 256;
/// One flush and one merge run at a time, and either may be a few tables ahead of the other.
const NEWEST_TABLES: u64 = 4;

/// Each flush or merge has a clone.
#[derive(Clone, Default)]
pub(super) struct Writeback {
    folder: PathBuf,
    next_table: SequenceNumberCounter,
    synced: Arc<Mutex<Synced>>,
    /// How much this clone is told of before it looks at the files again.
    bytes_left: u64,
}

#[derive(Default)]
struct Synced {
    /// The size that each of the newest tables had at its last sync.
    sizes: BTreeMap<u64, u64>,
    quickest: Option<Duration>,
}

impl Synced {
    fn step_bytes(&self) -> u64 {
        MIN_STEP_BYTES.max(self.quickest.unwrap_or_default().as_micros() as u64 * LEAST_RATE)
    }

    /// Tells whether a table has grown enough for a sync, which the caller then makes.
    fn is_due(&mut self, table: u64, size: u64) -> bool {
        let is_due = size >= self.sizes.get(&table).unwrap_or(&0) + self.step_bytes() / 2;
        self.sizes.extend(is_due.then_some((table, size)));
        self.sizes.retain(|other, _| other + NEWEST_TABLES > table);
        is_due
    }
}

impl Writeback {
    pub fn new(folder: PathBuf, next_table: SequenceNumberCounter) -> Self {
        Self { folder, next_table, bytes_left: MIN_STEP_BYTES, ..Self::default() }
    }

    /// Call it for each row that goes into a table.
    pub fn count(&mut self, bytes: usize) -> io::Result<()> {
        self.bytes_left = self.bytes_left.saturating_sub(bytes as u64);
        if self.bytes_left > 0 {
            return Ok(());
        }
        let next = self.next_table.get();
        for table in next.saturating_sub(NEWEST_TABLES)..next {
            // A merge may have removed it.
            let Ok(file) = File::open(self.folder.join(table.to_string())) else { continue };
            let size = file.metadata()?.len();
            if self.synced.lock().is_due(table, size) {
                let started = Instant::now();
                file.sync_data()?;
                let quickest = &mut self.synced.lock().quickest;
                *quickest = Some(started.elapsed().min(quickest.unwrap_or(Duration::MAX)));
            }
        }
        self.bytes_left = self.synced.lock().step_bytes();
        Ok(())
    }
}
