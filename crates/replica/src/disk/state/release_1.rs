//! The files that release 0.1 needs beside a generation's tables.
//!
//! That release kept the tables inside a fjall database. Without the database's own files, it would take the folder
//! for a new one, and its writes would be hidden by older rows. These are the files that it makes itself. Nothing here
//! reads them.

use std::{fs, io, path::Path};

use crate::disk::files::{replace, sync_parent};

/// Where the tables are, within a generation's folder.
pub(super) const TREE: &str = "keyspaces/1";

const FILES: [(&str, &[u8]); 6] = [
    ("keyspaces/0/tables/0", include_bytes!("release_1/table")),
    ("keyspaces/0/v2", include_bytes!("release_1/v2")),
    ("keyspaces/0/current", include_bytes!("release_1/current")),
    ("0.jnl", b""),
    ("lock", b""),
    ("version", b"FJL\x03"),
];

/// Makes a new generation's folder, durably.
pub(super) fn create_folder(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder.join("keyspaces/0/tables"))?;
    fs::create_dir_all(folder.join(TREE))?;
    FILES.iter().try_for_each(|(name, content)| replace(&folder.join(name), content))?;
    sync_parent(&folder.join(TREE))?;
    sync_parent(folder)
}
