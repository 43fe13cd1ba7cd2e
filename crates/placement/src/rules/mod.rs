//! Rules for where shards may go. A rule binds every copy of its shards: primaries and standbys.
//!
//! | Module | Job |
//! |---|---|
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
mod terms;

pub(crate) use mend::mend;
pub(crate) use rebalance::rebalance;
pub use terms::Breach;
