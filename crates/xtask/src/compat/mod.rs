//! The store against Valkey, and under stock clients.

mod clients;
mod differential;
mod generator;

pub use clients::clients;
pub use differential::differential;
