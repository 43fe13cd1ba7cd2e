//! `restore` and `archive`. They work on files and object storage, and ask no node.

mod directory;
mod inspect;
mod sources;

pub use directory::run;
pub use inspect::inspect_archive;
