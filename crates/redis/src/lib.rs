//! What Redis is, on ordered rows. Nothing here knows of Raft, sockets, tasks or clocks.
//!
//! | Module | Job |
//! |---|---|
//! | `resp` | the wire format |
//! | `data` | one shard's keys, as rows |
//! | `commands` | the table of commands, and what each does to those keys |
//! | `lua` | the sandbox that scripts run in |
//! | `events` | the keyspace notifications that a command's changes give |
//! | `acl` | users, and what each may do |
//! | `rdb`, `hyperloglog` | the formats that are shared with Redis |
//! | `limits` | the stated limits |

pub mod acl;
pub mod commands;
pub mod data;
pub mod events;
pub mod hyperloglog;
pub mod limits;
pub mod lua;
pub mod pb;
pub mod rdb;
pub mod resp;
mod stream_id;
