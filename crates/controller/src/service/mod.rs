//! The one implementation of each request, under both gRPC and HTTP.

mod cluster;
mod counters;
mod dispatch;
mod leader;
mod leases;
mod metrics;
mod reads;
mod routes;
mod status;
mod watch;
mod workers;
mod writes;

pub(crate) use dispatch::{Handle, Service};
pub(crate) use leader::lead;
