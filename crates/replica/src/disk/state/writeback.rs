//! Sends tables to the disk while they are being written.
//!
//! lsm-tree syncs a table once it is whole. The disk then has megabytes to write at once, and the log's next sync, and so every
//! client, waits behind them. lsm-tree does not lend its open files, but it names them by a counter.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, ErrorKind::NotFound},
    path::PathBuf,
    sync::Arc,
};

use lsm_tree::SequenceNumberCounter;
use parking_lot::Mutex;

const SYNC_BYTES: u64 = 512 << 10;
/// One flush and one merge run at a time, and either may be a few tables ahead of the other.
const NEWEST_TABLES: u64 = 4;

/// Each flush or merge has a clone.
#[derive(Clone, Default)]
pub(super) struct Writeback {
    folder: PathBuf,
    next_table: SequenceNumberCounter,
    /// The size that each of the newest tables had when it was last synced.
    synced: Arc<Mutex<BTreeMap<u64, u64>>>,
    /// What this clone has been told of since it last looked.
    bytes: u64,
}

impl Writeback {
    pub fn new(folder: PathBuf, next_table: SequenceNumberCounter) -> Self {
        Self { folder, next_table, ..Self::default() }
    }

    /// Call it for each row that goes into a table.
    pub fn count(&mut self, bytes: usize) -> io::Result<()> {
        self.bytes += bytes as u64;
        if self.bytes < SYNC_BYTES {
            return Ok(());
        }
        self.bytes = 0;
        let (mut synced, next) = (self.synced.lock(), self.next_table.get());
        let newest = next.saturating_sub(NEWEST_TABLES)..next;
        synced.retain(|table, _| newest.contains(table));
        for table in newest {
            let file = match File::open(self.folder.join(table.to_string())) {
                Err(error) if error.kind() == NotFound => continue,
                file => file?,
            };
            let (size, last) = (file.metadata()?.len(), synced.entry(table).or_default());
            if size >= *last + SYNC_BYTES / 2 {
                file.sync_data()?;
                *last = size;
            }
        }
        Ok(())
    }
}
