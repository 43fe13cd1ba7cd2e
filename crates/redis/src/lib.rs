//! What Redis is, on ordered rows. Nothing here knows of Raft, sockets, tasks or clocks.
//!
//! | Module | Job |
//! |---|---|
//! | `resp` | the wire format |
//! | `data` | one shard's keys, as rows |
//! | `commands` | the table of commands, and what each does to those keys |
//! | `lua` | the sandbox that scripts run in |
//! | `limits` | the stated limits |

pub mod commands;
pub mod data;
pub mod limits;
pub mod lua;
pub mod resp;

/// The messages that rows hold.
#[allow(clippy::large_enum_variant, reason = "generated")]
pub mod pb {
    include!(concat!(env!("OUT_DIR"), "/redis.rs"));
}
