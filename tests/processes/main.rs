//! The binary, as real processes on loopback.

mod cli;
mod crashes;
mod http;
mod restore;
mod security;
mod store;
mod support;
mod workers;
