//! The sharded key-value store. One group is one Raft cluster, which Redis Cluster clients see as a primary with
//! replicas, or which is a whole standalone store. It gets and gives up shards through the controller's public worker protocol.
//!
//! | Module | Job |
//! |---|---|
//! | `machine` | the replicated state: which shards are served here, and running requests on them |
//! | `node`, `published` | what the tasks of one node share: its Raft replica, and the latest applied state |
//! | `job` | a command or a transaction on its way to being run |
//! | `lua`, `scripts` | the sandbox, and running scripts on the leader so that only their effects are logged |
//! | `pubsub` | subscribers, and passing messages to other nodes |
//! | `peers`, `peer_service` | the store's own calls to other nodes, and answering theirs |
//! | `server` | Redis clients' connections: pipelines, transactions, redirects and the cluster commands |
//! | `group` | the leader's background work: following the controller's orders, copying shards in, sweeping |
//! | `outbox` | the holder's side of a copy |
//! | `admin`, `counters` | health, metrics and administration, on the node's own port |

mod admin;
mod counters;
mod group;
mod in_memory;
mod job;
mod machine;
mod node;
mod outbox;
mod peer_service;
mod peers;
mod published;
mod pubsub;
mod report;
mod scripts;
mod server;
mod store;

pub use in_memory::InMemoryStore;
pub use machine::{Inventory, inventory};
pub use node::StoreSettings;
pub use pb::Report;
pub use shardwright_redis::resp;
use shardwright_redis::{commands, data, limits, lua};
pub use store::{LOG_BYTES, Store, is_purpose_of, purpose, restore};

#[allow(clippy::large_enum_variant, reason = "generated")]
mod pb {
    include!(concat!(env!("OUT_DIR"), "/store.rs"));
}
