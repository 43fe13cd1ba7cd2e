//! Turns an error of lsm-tree into a fault with the right advice.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use lsm_tree::Error;
use memchr::memmem;

use crate::error::Fault;

/// How long a node looks for the damaged file before it stops. After that it names only the folder.
const SEARCH_TIME: Duration = Duration::from_secs(2);

pub(super) fn diagnose(tree: &Path, error: &Error) -> Fault {
    let damaged = |place: &Path| Fault::DamagedState(format!("{} is damaged", place.display()));
    match error {
        Error::Io(error) => match error.kind() {
            ErrorKind::NotFound
            | ErrorKind::UnexpectedEof
            | ErrorKind::InvalidData
            | ErrorKind::InvalidInput => {
                Fault::DamagedState(format!("a file in {} is missing or damaged: {error}", tree.display()))
            }
            _ => Fault::Storage(format!("{}: {error}", tree.display())),
        },
        Error::ChecksumMismatch { expected, .. } => {
            damaged(&table_with(tree, expected.into_u128()).unwrap_or_else(|| tree.to_owned()))
        }
        _ => damaged(tree),
    }
}

/// lsm-tree does not say which file failed its checksum. But it gives the checksum, which that file holds.
fn table_with(tree: &Path, checksum: u128) -> Option<PathBuf> {
    let started = Instant::now();
    let files = fs::read_dir(tree.join("tables")).ok()?.flatten().map(|entry| entry.path());
    files.take_while(|_| started.elapsed() < SEARCH_TIME).find(|file| {
        fs::read(file).is_ok_and(|bytes| memmem::find(&bytes, &checksum.to_le_bytes()).is_some())
    })
}
