//! A store group's state machine.
//!
//! Ownership is part of it: a write is checked against it when it runs, and a read sees ownership and data in one
//! [`Snapshot`]. So no request, however long it was delayed, touches a shard after that shard's freeze.

mod apply;
mod changes;
#[cfg(test)]
mod golden;
mod growth;
mod inventory;
mod libraries;
mod obey;
pub(crate) mod once;
mod replay;
mod requests;
mod restore;
mod scripts;
mod state;
mod sweep;
mod transitions;

pub(crate) use apply::{Publisher, StoreMachine};
pub(crate) use changes::rows_of_entry;
pub(crate) use growth::repeated;
pub use inventory::{Inventory, inventory};
pub(crate) use obey::Answer;
pub(crate) use requests::{BATCH_REPLY_BYTES, Executed, Moment, are_unchanged, run, stream_ids, watch};
pub(crate) use restore::{Leftovers, prepare_restored};
pub(crate) use scripts::{NO_SCRIPT, NOT_HELD, digest_for, digest_of, normal_digest};
pub(crate) use state::{Snapshot, State};
