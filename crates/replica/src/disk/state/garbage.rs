//! Estimates how much of the tables is deleted or overwritten rows, and decides when to merge them all.
//!
//! lsm-tree merges by size alone. In a tree that has stopped growing, garbage would stay for ever, and every scan
//! would step over its tombstones.

/// A merge of all the tables holds up the ordinary ones, and so the writers. Larger tables wait until the node is idle.
const MAX_BUSY_MERGE_BYTES: u64 = 4 << 30;

#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub(super) struct Garbage {
    pub rows: u64,
    /// Before compression.
    pub bytes: u64,
}

/// What lsm-tree says of its tables.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct TableStats {
    pub bytes: u64,
    /// With garbage and tombstones.
    pub rows: u64,
    pub tombstones: u64,
    /// The flushes that no merge has taken in yet. A read may have to look in each.
    pub unmerged_runs: u64,
}

impl Garbage {
    /// A first guess, after a restart: each tombstone hides one row of the average size.
    pub fn guess(tables: TableStats) -> Self {
        let values = (tables.rows - tables.tombstones).max(1);
        Self { rows: 2 * tables.tombstones, bytes: tables.tombstones.min(values) * (tables.bytes / values) }
    }

    pub fn add(&mut self, rows: u64, bytes: u64) {
        self.rows += rows;
        self.bytes += bytes;
    }

    pub fn subtract(&mut self, freed: Self) {
        self.rows = self.rows.saturating_sub(freed.rows);
        self.bytes = self.bytes.saturating_sub(freed.bytes);
    }

    /// An ordinary merge has removed so many rows.
    pub fn remove_rows(&mut self, rows: u64) {
        let share = (rows as f64 / self.rows.max(1) as f64).min(1.0);
        self.subtract(Self { rows, bytes: (self.bytes as f64 * share) as u64 });
    }

    /// Whether to rewrite all the tables. A busy node does so only when that frees about as much as it writes.
    pub fn is_worth_a_full_merge(&self, tables: TableStats, is_idle: bool, free_bytes: u64) -> bool {
        let (min_bytes, min_tombstones) = match is_idle {
            true => ((tables.bytes / 10).max(1 << 20), (tables.rows / 20).clamp(1000, 100_000)),
            false if tables.bytes > MAX_BUSY_MERGE_BYTES => return false,
            false => ((tables.bytes / 2).max(32 << 20), (tables.rows / 4).max(50_000)),
        };
        // The old files stay until the new ones are complete.
        let live_rows = tables.rows.saturating_sub(self.rows) as f64 / tables.rows.max(1) as f64;
        let live_bytes =
            tables.bytes.saturating_sub(self.bytes).max((tables.bytes as f64 * live_rows) as u64);
        let fits = live_bytes < free_bytes / 4 * 3;
        fits && (self.bytes >= min_bytes || tables.tombstones >= min_tombstones)
    }
}
