//! The ledger: the record of which group holds each shard of a `leased` or `durable` map, and of the hand-offs that
//! move shards from their holders to their targets. The config says where a shard should be, and the ledger says where
//! it is. This is pure state-machine code, with no I/O and no clock of its own.
//!
//! Terms:
//! - A **grant** makes a group the holder of a shard, at an **epoch**. The epoch is the holder's fencing token.
//! - An **order** tells one group to do one step of a hand-off. It is pending until the group acknowledges it, or the
//!   ledger withdraws it.
//! - A **staged** copy is one that a target built during the prepare step, and has never served.
//! - An **incarnation** is a random id for one attachment of a process to a group. The process sends it with its
//!   requests, so that the controller can refuse a process that has been replaced.
//! - A **session** is a number that rises whenever an incarnation of a group starts or ends. The leader's lease events
//!   name a session, so that a late event cannot affect a later process.
//! - A group's **place** is whether it is in the config (joined), is out of it but still has a part in some shard
//!   (leaving), or has no part in any (left).
//!
//! Each shard advances independently, one acknowledged order at a time:
//!
//! ```text
//! prepare (target) -> release (holder) -> acquire (target) -> drop (old holder)
//!    | cancel            | abort
//!    v                   v
//! drop (target)       drop (target), and acquire (holder) at a new epoch
//! ```
//!
//! In a map with standbys, a ready copy takes the place of the prepare. `standbys` describes that.
//!
//! Invariants:
//! - No group is told to acquire a shard while another may be serving it.
//! - Every attempt at a grant has a new, higher epoch, and an acknowledgement counts only for its own epoch and step.
//! - A group has at most one order for a shard, and its later orders have higher (epoch, step).
//! - In a durable map, no group is told to drop a copy until another has acquired the shard, unless the copy was only
//!   staged.
//! - After [`Ledger::advance`], no hand-off that could start is waiting.
//!
//! # Why two groups never serve one shard
//!
//! A shard passes to a new group only by an acquire order, and the ledger gives that order only when the previous
//! holder, if there was one, has stopped. Either the holder acknowledged its release, or the state machine called
//! [`Ledger::revoke_all`]. It does that when the holder's lease has expired (`service::leases` explains why that is
//! safe), when a leased worker says that it has stopped for a restart, or when an operator abandons the group and so
//! vouches that it has stopped.
//!
//! A hand-off is cancelled or aborted only before the acquire order, when the target has never served, so the holder
//! can safely go on. An acknowledgement that arrives after that matches no pending order, because the next attempt has
//! a new epoch, and it is ignored. After a restore from a backup the recorded holders may be wrong, so the ledger
//! forgets them; `recovery` says what it waits for before it grants again.

mod departure;
mod entry;
mod entry_rows;
mod failures;
mod group;
mod growth;
mod invariants;
mod past_orders;
mod permits;
mod recovery;
mod schedule;
mod standbys;
mod state;
mod steps;
#[cfg(test)]
mod tests;

pub(crate) use entry::{Entry, Grant, Order};
pub(crate) use group::GroupState;
pub(crate) use schedule::Obstacle;
pub(crate) use state::{Clock, Ledger, Rules};
