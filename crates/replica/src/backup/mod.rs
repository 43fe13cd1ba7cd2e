//! Backups: a leader exports its rows as parts, a file holds the parts of several clusters, and a restore starts a new
//! cluster from those, from a surviving node, or from what was rebuilt out of an archive.

mod continuous;
mod export;
mod file;
mod rebuild;
mod restore;

pub use continuous::{ArchiveProgress, MAX_ARCHIVE_LAG_MS, Provenance, SavedEntry, Tap, rows_of};
pub use export::Export;
pub use file::{Backup, BackupWriter};
pub use rebuild::{Rebuild, Replay};
pub use restore::{Restore, Source};
