//! The sharded key-value store. One group is one Raft cluster, which Redis Cluster clients see as a primary with
//! replicas, or which is a whole standalone store. It gets and gives up shards through the controller's public worker protocol.
//!
//! | Module | Job |
//! |---|---|
//! | `machine` | the replicated state: which shards are served here, and applying the log |
//! | `node`, `published` | what the tasks of one node share: its Raft replica, and the latest applied state |
//! | `job`, `submission` | a command or a transaction on its way to being run |
//! | `client_memory` | the limit on what clients' requests and replies hold, and the turns that large ones take |
//! | `executor` | runs every write once, on the leader, and logs the rows that it changed |
//! | `scripts` | the scripts that EVALSHA can call, the functions of FCALL, and the group's settings |
//! | `tracked_keys`, `mailbox` | the keys that clients cache, and what a connection is sent unasked |
//! | `pubsub` | subscribers, and passing messages to other nodes |
//! | `peers`, `peer_service` | the store's own calls to other nodes, and answering theirs |
//! | `server` | Redis clients' connections: pipelines, transactions, redirects and the cluster commands |
//! | `group` | the leader's background work: following the controller's orders, copying shards in, sweeping |
//! | `outbox` | the holder's side of a copy |
//! | `admin`, `counters` | health, metrics and administration, on the node's own port |

mod admin;
mod client_memory;
mod counters;
mod executor;
mod group;
mod job;
mod machine;
mod mailbox;
mod node;
mod outbox;
mod pb;
mod peer_service;
mod peers;
mod published;
mod pubsub;
mod report;
mod scripts;
mod server;
mod store;
mod submission;
mod tracked_keys;

pub use client_memory::CLIENT_BYTES;
pub use executor::{InMemoryStore, QUICK_WORK};
pub use machine::{Inventory, inventory};
pub use node::StoreSettings;
pub use pb::Report;
pub use shardwright_redis::resp;
pub use store::{LOG_BYTES, LONE_PURPOSE, Store, is_purpose_of, purpose, rebuild, restore};
