//! Runs whole clusters of production code on one thread, in virtual time.
//!
//! A [`World`] is a seeded source of randomness and a network that can lose, repeat, delay and cut off messages.
//! Each [`Process`] in it is a `Host`, which can be paused or crashed between any two steps of any of its tasks.
//! Only sockets, HTTP framing and the two storage engines are replaced.
//!
//! The tests script particular faults. [`storm`] runs a random mix of them, chosen by a seed.

mod cluster;
mod network;
mod ownership;
mod panics;
mod process;
mod service;
mod storage;
pub mod storm;
mod workers;
mod world;

pub use cluster::{Cluster, Hardware, Machine};
pub use panics::catch;
pub use process::Process;
pub use service::Service;
pub use storage::Storage;
pub use workers::Workers;
pub use world::{Faults, World, simulate};
