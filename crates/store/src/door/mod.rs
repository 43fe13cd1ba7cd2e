//! The front door: Redis clients' connections.
//!
//! A connection works through its pipeline in order. Consecutive commands on keys go to the log together, or share a
//! read barrier, and the next lot starts only once they are answered. So order needs no bookkeeping.

mod cluster;
mod connection;
mod group_commands;
mod introspection;
mod jobs;
mod local;
mod routing;
mod session;
mod shared;
mod socket;
mod transaction;

pub(crate) use connection::serve;
pub(crate) use shared::Door;
