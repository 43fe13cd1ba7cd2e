//! The stream commands: those about entries, about groups, about reading, about pending entries, and XINFO.

pub(super) mod entries;
pub(super) mod groups;
mod ids;
pub(super) mod info;
pub(super) mod pending;
pub mod read;
