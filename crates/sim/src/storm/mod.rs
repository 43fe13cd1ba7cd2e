//! The randomised fault test, called a storm. It runs a controller, three store groups, leased workers and clients
//! under a mix of faults and changes that a seed chooses. A run has three phases:
//!
//! 1. The storm. Faults come one or two at a time, while the map and the members change.
//! 2. Only a quorum of each cluster is healed. Every key must take a write, and every hand-off must finish.
//! 3. Everything is healed. No row or order may be left over, and the histories must be linearizable.
//!
//! Throughout, no shard may have two owners, replicas must have equal hashes, and no node may stop on a fault.

mod mix;
mod nemesis;
mod operator;
mod report;
mod run;
mod scene;

pub use mix::Fault;
pub use report::{Rare, Report};
pub use run::run;
