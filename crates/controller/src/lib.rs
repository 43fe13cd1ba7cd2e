//! The shard controller: a Raft cluster that assigns shards to groups, and moves them from one group to another.
//!
//! | Module | Job |
//! |---|---|
//! | `ledger` | records who holds each shard, and runs the hand-offs between holders; pure |
//! | `machine` | the replicated state: maps, history, ledgers and retry records |
//! | `service` | authorises each request, finds the leader, and reads or proposes; also times the leases |
//! | `grpc`, `http` | translate each protocol to calls on `service`; they share one port |
//! | `middleware`, `origin` | check each request's origin and token, and bound its memory |

mod controller;
mod failure;
mod grpc;
mod http;
mod ledger;
mod machine;
mod middleware;
mod origin;
mod service;

pub use controller::{CACHE_BYTES, Controller, LOG_BYTES, PURPOSE, restore};
pub use origin::{Origins, WebOrigin};
