//! What tests and benchmarks share. Everything here panics when it cannot do its job.

mod authority;
mod cluster;
pub mod history;
mod process;
mod redis;
mod switchboard;
mod waiting;

pub use authority::Authority;
pub use cluster::{Cluster, bootstrap};
pub use process::{Process, free_address};
pub use redis::{ClusterClient, Connection, Dial, Value, dial_tcp};
pub use switchboard::Switchboard;
pub use waiting::eventually;
