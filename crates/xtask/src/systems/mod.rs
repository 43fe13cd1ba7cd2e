//! The systems that are compared, as three nodes each on loopback, with a client for each native protocol.

pub mod bare;
mod distance;
mod driver;
pub mod etcd;
pub mod kvrocks;
pub mod ours;
pub mod resp;
pub mod valkey;

pub use distance::Distance;
pub use driver::{Driver, VALUE_BYTES, Work};
