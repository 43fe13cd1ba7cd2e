//! What each operation does to a map. This is pure: it takes the state, the time and what the leader has heard.
//!
//! The leader runs it, and logs the rows that it changed, so a later release may decide differently. A dry run is the
//! same code with the rows thrown away. Below feature level 3 the log holds the operation, and every replica runs this
//! with nothing heard; `machine::replay` says what that must preserve.

mod balance;
mod changes;
mod departures;
mod edit;
mod execute;
mod failing;
mod growth;
mod maps;
mod permits;
mod remedies;
mod rescues;
mod returns;
mod workers;

pub(crate) use balance::{ByLoad, at_end_of_round, plan_by_load};
pub(crate) use edit::Executor;
pub(crate) use execute::{Trial, is_heavy, map_of, needs_level_three, to_reply};
pub(crate) use failing::{remedies_due, unwilling_groups};
pub(crate) use returns::drained_groups;
#[cfg(test)]
pub(crate) use returns::former_groups;
pub(crate) use workers::MAX_ERROR_CHARS;
