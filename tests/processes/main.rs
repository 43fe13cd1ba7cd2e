//! The binary, as real processes on loopback.

mod backup;
mod cli;
mod crashes;
#[cfg(target_os = "linux")]
mod disk_faults;
mod formats;
mod http;

mod operations;
mod restore;
mod security;
mod store;
mod support;
mod workers;
