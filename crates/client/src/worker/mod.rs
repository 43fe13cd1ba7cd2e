//! A worker: the process that holds a group's shards, on behalf of a service that implements [`Shards`].
//!
//! `handle` is the public API. `lifecycle` attaches to the controller, and attaches again after a lost lease. `session`
//! renews and fetches orders, and `driver` carries them out by calling the service. `gates` decides whether each request may be served.

mod driver;
mod gates;
mod handle;
mod lifecycle;
mod loads;
mod session;
mod shards;

pub use gates::{Guard, NotServing};
pub use handle::{Worker, WorkerBuilder};
pub use shards::{BoxError, Follow, Shards};
