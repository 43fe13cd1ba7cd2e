//! The binary, as real processes on loopback.

mod archive;
mod backup;
mod children;
mod cli;
mod containers;
mod crashes;
mod credentials;
#[cfg(target_os = "linux")]
mod disk_faults;
#[cfg(target_os = "linux")]
mod drill;
mod engine;
mod format_2;
mod format_3;
mod format_3_ingest;
mod formats;
mod growth;
#[cfg(target_os = "linux")]
mod hosts;
mod http;
mod lone_store;
mod operations;
mod placement;
mod proxy;
mod reload;
mod restore;
mod security;
mod standalone;
mod store;
mod support;
mod teams;
mod upstream;
mod workers;
