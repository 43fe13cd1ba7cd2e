//! Backups: a leader exports its rows as parts, a file holds the parts of several clusters, and a restore starts a new
//! cluster from those or from a surviving node.

mod export;
mod file;
mod restore;

pub use export::Export;
pub use file::{Backup, BackupWriter};
pub use restore::{Restore, Source};
