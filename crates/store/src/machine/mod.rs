//! A store group's state machine.
//!
//! Ownership is part of it: a write is checked against it when it is applied, and a read sees ownership and data in
//! one [`Snapshot`]. So no request, however long it was delayed, touches a shard after that shard's freeze.
//!
//! The budgets in this module decide what a logged command does, so they are part of the log's format.

mod apply;
mod command;
mod effects;
#[cfg(test)]
mod golden;
mod inventory;
pub(crate) mod once;
mod requests;
mod restore;
mod scripts;
mod state;
mod transitions;

pub(crate) use apply::{Answer, Publisher, StoreMachine};
pub use inventory::{Inventory, inventory};
pub(crate) use requests::{
    BATCH_REPLY_BYTES, Executed, Moment, answer, are_unchanged, call, refusal_without_keys, run, stream_ids,
    watch,
};
pub(crate) use restore::prepare_restored;
pub(crate) use scripts::digest_of;
pub(crate) use state::{Snapshot, State};
