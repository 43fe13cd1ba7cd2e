//! The controller's state machine.
//!
//! All replicated state is stored as rows of an ordered key-value table. [`State`] is an in-memory copy of the part
//! that requests need, and can always be rebuilt from the rows: each map's newest config, and its ledger (the record of
//! who holds each shard). It is made of persistent data structures, so publishing a [`Snapshot`] after each applied
//! batch copies only a few pointers, and readers never wait for the writer.
//!
//! An operation edits a clone of its map, and writes rows only once nothing can refuse it any more. A dry run is
//! the same code on a snapshot, with the writes thrown away.

mod apply;
mod changes;
mod command;
#[cfg(test)]
mod copies_tests;
mod departures;
mod edit;
mod garbage;
#[cfg(test)]
mod golden;
pub(crate) mod history;
mod keys;
mod load;
mod maps;
mod permits;
mod published;
mod remedies;
mod retries;
mod returns;
mod state;
#[cfg(test)]
mod tests;
mod workers;

pub(crate) use apply::{ControllerMachine, mark_restored, preview, preview_config};
pub(crate) use command::{Command, level_of};
pub(crate) use published::{Published, Snapshot, Topic};
pub(crate) use remedies::can_evict;
pub(crate) use returns::drained_groups;
pub(crate) use state::{Map, State};
pub(crate) use workers::MAX_ERROR_CHARS;
