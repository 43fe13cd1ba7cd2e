//! Who really holds each shard of a `leased` or `durable` map, and the hand-offs that take it to its target.
//!
//! This is pure state-machine code. Each shard advances by itself, one acknowledged order at a time:
//!
//! ```text
//! prepare (target) -> release (holder) -> acquire (target) -> drop (old holder)
//!    | cancel            | abort
//!    v                   v
//! drop (target)       drop (target), and acquire (holder) at a new epoch
//! ```
//!
//! Invariants:
//! - No group is told to acquire while another may be serving.
//! - Every attempt at a grant has a new, higher epoch, and an acknowledgement counts only for its own epoch.
//! - A group has at most one order for a shard, and its later orders have higher (epoch, step).
//! - Nobody is told to drop a copy until another group has acquired the shard, or the copy was only staged.
//! - After [`Ledger::advance`], no hand-off that could start is waiting.

mod departure;
mod entry;
mod group;
mod recovery;
mod schedule;
mod state;
mod steps;
#[cfg(test)]
mod tests;

pub(crate) use entry::{Entry, Order};
pub(crate) use group::GroupState;
pub(crate) use schedule::Obstacle;
pub(crate) use state::{Clock, Ledger, Rules};
