//! The shard controller: a Raft cluster that assigns shards to groups, and moves them from one group to another.
//!
//! | Module | Job |
//! |---|---|
//! | `ledger` | records who holds each shard, and runs the hand-offs between holders; pure |
//! | `state` | the replicated state: maps, history, ledgers and retry records |
//! | `view` | who can serve and what is wrong, from that state and what the leader has heard; pure |
//! | `policy` | what each operation does to a map; pure |
//! | `machine` | the leader's decisions as log entries, and how a replica checks and records them |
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
mod policy;
mod service;
mod state;
mod view;

pub use controller::{CACHE_BYTES, Controller, LOG_BYTES, PURPOSE, rebuild, restore};
pub use origin::{Origins, WebOrigin};
