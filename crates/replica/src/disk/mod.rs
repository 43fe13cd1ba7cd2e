//! The seam between a replica and its storage: a real [`Directory`], or a [`MemoryDisk`] that can crash.

mod buffer;
mod device;
mod directory;
mod files;
mod log_files;
mod memory;
mod state_files;
mod table_view;
mod tables;

pub use device::{Disk, LogWrite, Staging, Synced};
pub use directory::Directory;
pub use memory::{MemoryDisk, MemoryRows};
