//! Answers each API request. gRPC and HTTP both call this one implementation.

mod admission;
mod cluster;
mod dispatch;
mod feed;
mod forward;
mod leader;
mod leases;
mod loads;
mod metrics;
mod overview;
mod reads;
mod redact;
mod replicated;
mod routes;
mod status;
mod watch;
mod workers;
mod writer;
mod writes;

pub(crate) use admission::{FREE_BYTES, overloaded};
pub(crate) use cluster::backup;
pub(crate) use dispatch::{Handle, Service};
pub(crate) use feed::SharedEvent;
pub(crate) use leader::lead;
pub(crate) use overview::survey;
pub(crate) use replicated::ReplicatedState;
pub(crate) use watch::{watch_configs, watch_routes};
pub(crate) use workers::{MAX_REPORT_BYTES, all_orders};
