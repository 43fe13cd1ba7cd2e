//! Answers each API request. gRPC and HTTP both call this one implementation.

mod cluster;
mod dispatch;
mod forward;
mod leader;
mod leases;
mod metrics;
mod reads;
mod replicated;
mod routes;
mod status;
mod watch;
mod workers;
mod writes;

pub(crate) use cluster::backup;
pub(crate) use dispatch::{Handle, Service};
pub(crate) use leader::lead;
pub(crate) use replicated::ReplicatedState;
pub(crate) use watch::{watch_configs, watch_routes};
pub(crate) use workers::all_orders;
