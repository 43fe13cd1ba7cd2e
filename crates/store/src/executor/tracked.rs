//! The rows as one job sees them.

use std::{io, iter, sync::OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;
use shardwright_replica::{Direction, Rows, Scan, View};

use super::claims::Keys;

pub(super) enum Tracked {
    /// Fails instead of reading the disk, and notes the first row that it would have read, or `None` for a scan.
    InMemory(View, OnceLock<Option<Bytes>>),
    /// Notes the keys that are looked up.
    Noting(View, Mutex<Keys>),
}

impl Tracked {
    pub fn missed(&self) -> Option<Option<Bytes>> {
        if let Self::InMemory(_, missed) = self { missed.get().cloned() } else { None }
    }

    pub fn take_keys(&self) -> Keys {
        if let Self::Noting(_, keys) = self { std::mem::take(&mut keys.lock()) } else { Keys::default() }
    }
}

fn miss(missed: &OnceLock<Option<Bytes>>, row: Option<&[u8]>) -> io::Error {
    missed.get_or_init(|| row.map(Bytes::copy_from_slice));
    io::ErrorKind::WouldBlock.into()
}

impl Rows for Tracked {
    fn get(&self, row: &[u8]) -> io::Result<Option<Bytes>> {
        match self {
            Self::InMemory(rows, missed) => rows.get_from_memory(row).ok_or_else(|| miss(missed, Some(row))),
            Self::Noting(rows, keys) => {
                keys.lock().add_row(row);
                rows.get(row)
            }
        }
    }

    fn scan_in(&self, direction: Direction, start: &[u8], end: &[u8]) -> Scan<'_> {
        match self {
            Self::InMemory(_, missed) => Box::new(iter::once(Err(miss(missed, None)))),
            Self::Noting(rows, _) => rows.scan_in(direction, start, end),
        }
    }
}
