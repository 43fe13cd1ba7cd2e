//! The shard controller.
//!
//! | Module | Job |
//! |---|---|
//! | `ledger` | who holds each shard, and the hand-offs between holders; pure |
//! | `machine` | the replicated state: maps, history, ledgers and retry records |
//! | `service` | each request, once: authorises it, finds the leader, reads or proposes; and the leader's leases |
//! | `grpc`, `http` | two thin faces of `service`, on one port |

mod controller;
mod failure;
mod grpc;
mod http;
mod ledger;
mod machine;
mod middleware;
mod service;

pub use controller::{CACHE_BYTES, Controller, LOG_BYTES, PURPOSE, restore};
