//! The controller's replicated state.
//!
//! All of it is stored as rows of an ordered key-value table. [`State`] is an in-memory copy of the part that requests
//! need, and can always be rebuilt from the rows: each map's newest config, and its ledger. It is made of persistent data
//! structures, so publishing a [`Snapshot`] copies only a few pointers, and readers never wait for the writer.

pub(crate) mod garbage;
pub(crate) mod history;
pub(crate) mod holders;
pub(crate) mod keys;
mod load;
mod map;
mod published;
pub(crate) mod retries;

pub(crate) use map::{Map, State};
pub(crate) use published::{Published, Snapshot, Topic};
