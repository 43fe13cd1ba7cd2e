//! Which group should own which shard.
//!
//! Everything here is pure: integers only, with no clock, no randomness and no hash order. Replicas run [`plan`] when
//! they apply a logged change, so its results must never change. A different algorithm has to be a different command,
//! or replicas on two releases would diverge.

mod balance;
mod change;
mod config;
mod copies;
mod delta;
mod diff;
mod group;
pub mod keys;
pub mod limits;
pub mod load;
mod name;
mod new_shards;
mod pages;
mod plan;
mod revert;
mod seats;
mod shard_names;
mod window;

pub use change::{Change, Refusal};
pub use config::Config;
pub use delta::{Delta, Move, StandbyChange};
pub use group::Group;
pub use name::{InvalidName, Name, excerpt, some_of};
pub use plan::{Plan, plan, plan_around};
pub use window::{Decision, Window};

/// A shard's number within its map, counted from 0.
pub type Shard = u32;
