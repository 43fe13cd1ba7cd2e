//! The sharded key-value store. One group is one Raft cluster, which Redis Cluster clients see as a primary with
//! replicas. It gets and gives up shards through the controller's public worker protocol.
//!
//! | Module | Job |
//! |---|---|
//! | `resp` | Redis's wire format |
//! | `data` | one shard's keys, as rows |
//! | `commands` | the table of commands, and what each does to those keys |
//! | `machine` | the replicated state: which shards are served here, and running requests on them |
//! | `group` | what the nodes do between themselves: following orders, copying shards, sweeping |
//! | `door` | client connections: pipelines, transactions, redirects and the cluster commands |

mod admin;
mod commands;
mod data;
mod door;
mod group;
mod limits;
mod machine;
mod rehearsal;
mod report;
pub mod resp;
mod shared;
mod store;

pub use machine::{Census, census};
pub use pb::Report;
pub use rehearsal::Rehearsal;
pub use shared::StoreSettings;
pub use store::{LOG_BYTES, Store, is_purpose_of, purpose, restore};

#[allow(clippy::large_enum_variant, reason = "generated")]
mod pb {
    include!(concat!(env!("OUT_DIR"), "/store.rs"));
}
