//! Rules for where shards may go. A rule binds every copy of its shards: primaries and standbys.
//!
//! | Module | Job |
//! |---|---|
//! | `rule` | what a rule says, and which shards it is about |
//! | `terms` | whether a group may have a copy of a shard, and which rules a config falls short of |
//! | `classes` | sorts shards by the rules that they are under |
//! | `quotas` | how many copies of each class each group gets, as a flow in a `network` |
//! | `rebalance` | moves copies until they match those quotas |
//! | `mend` | places single shards, and leaves all others alone |

mod classes;
mod mend;
mod network;
mod quotas;
mod rebalance;
mod rule;
mod terms;

pub(crate) use mend::mend;
pub(crate) use rebalance::rebalance;
pub(crate) use rule::Bound;
pub use rule::{Labels, Rule};
pub use terms::Breach;
