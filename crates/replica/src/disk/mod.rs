//! The seam between a replica and its storage: a real [`Directory`], or a [`MemoryDisk`] that can crash.

mod device;
mod directory;
mod files;
mod log_files;
mod memory;
mod state;
mod threads;
mod zeroed_ahead;

pub use device::{Disk, Ingest, LogWrite, Staging, Synced, Usage};
pub use directory::Directory;
pub use memory::MemoryDisk;
pub use shardwright_rows::MemoryRows;
