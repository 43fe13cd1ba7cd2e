//! Holds shards for a service.

mod driver;
mod gates;
mod handle;
mod lifecycle;
mod shards;

pub use gates::{Guard, NotServing};
pub use handle::{Worker, WorkerBuilder};
pub use shards::{BoxError, Shards};
