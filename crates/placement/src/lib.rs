//! Which group should own which shard.
//!
//! Everything here is pure: integers only, with no clock, no randomness and no hash order. Below feature level 3, replicas
//! run [`plan`] when they apply a logged change, so its results for what those levels can ask must never change.

mod balance;
mod change;
mod config;
mod copies;
mod delta;
mod diff;
mod group;
mod growth;
pub mod keys;
pub mod limits;
pub mod load;
mod name;
mod new_shards;
mod pages;
mod plan;
mod revert;
mod rule;
mod rules;
mod seats;
mod shard_names;
mod window;

pub use change::{Change, Refusal};
pub use config::Config;
pub use delta::{Delta, Move, StandbyChange};
pub use group::{Group, Labels};
pub use growth::Growth;
pub use keys::Shard;
pub use name::{InvalidName, Name, excerpt, some_of};
pub use plan::{Plan, plan, plan_around};
pub use rule::Rule;
pub use rules::Breach;
pub use window::{Decision, Window};
