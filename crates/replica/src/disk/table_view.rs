//! Reads a fixed set of table files, without a lock.
//!
//! fjall's own reads take a lock that a merge holds while it syncs new files and deletes old ones. That can take longer
//! than an election's timeout, and reads share their thread with the heartbeats. So a view takes the lock once, to get
//! the list of files. They are all that there is to read, because rows never pass through fjall's memory.

use std::{io, iter, path::PathBuf, sync::Arc};

use bytes::Bytes;
use lsm_tree::{AbstractTree, AnyTree, InternalValue, SeqNo, Tree, table::filter::standard_bloom};

use super::files::at;
use crate::rows::{Rows, Scan, View};

type Found = lsm_tree::Result<InternalValue>;

/// Its parts are closures because lsm-tree does not export the types that they hold.
struct TableView<Get, Range, Kept> {
    get: Get,
    range: Range,
    folder: PathBuf,
    /// Last, so that it outlives the files.
    _kept: Kept,
}

/// The rows that `tree` has now. `kept` is dropped with the view.
pub(super) fn of(tree: &AnyTree, folder: PathBuf, kept: impl Send + Sync + 'static) -> View {
    let levels = tree.current_version();
    let get = move |key: &[u8]| {
        let hash = standard_bloom::Builder::get_hash(key);
        let newest_first = levels.iter_levels().flat_map(|level| level.iter());
        let mut tables = newest_first.filter_map(|run| run.get_for_key(key));
        tables.find_map(|table| table.get(key, SeqNo::MAX, hash).transpose())
    };
    let version = tree.get_version_history_lock().latest_version();
    let range = move |start: &[u8], end: &[u8]| -> Box<dyn Iterator<Item = Found>> {
        let bounds = start.to_vec()..end.to_vec();
        Box::new(Tree::create_internal_range(version.clone(), &bounds, SeqNo::MAX, None))
    };
    Arc::new(TableView { get, range, folder, _kept: kept })
}

impl<Get, Range, Kept> Rows for TableView<Get, Range, Kept>
where
    Get: Fn(&[u8]) -> Option<Found> + Send + Sync,
    Range: Fn(&[u8], &[u8]) -> Box<dyn Iterator<Item = Found>> + Send + Sync,
    Kept: Send + Sync,
{
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        let row = (self.get)(key).transpose().map_err(at(&self.folder))?;
        Ok(row.filter(|row| !row.is_tombstone()).map(|row| row.value.into()))
    }

    fn scan(&self, start: &[u8], end: &[u8]) -> Scan<'_> {
        if start >= end {
            return Box::new(iter::empty());
        }
        Box::new((self.range)(start, end).map(|row| {
            let row = row.map_err(at(&self.folder))?;
            Ok((row.key.user_key.into(), row.value.into()))
        }))
    }
}
