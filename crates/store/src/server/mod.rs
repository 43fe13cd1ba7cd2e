//! The Redis server: everything between a client's socket and the state machine.
//!
//! | Module | Job |
//! |---|---|
//! | `connection` | one client's loop: parses commands, queues them, and writes replies in order |
//! | `socket`, `session`, `transaction` | a connection's buffers, its settings, and its MULTI and WATCH state |
//! | `routing` | decides whether a command runs here, is redirected, or waits |
//! | `executor` | runs commands on keys: writes through the Raft log, and reads after a read barrier |
//! | `group_commands`, `local`, `cluster`, `introspection` | the commands that name no key |
//! | `clients` | the limits on all connections together |

mod clients;
mod cluster;
mod connection;
mod executor;
mod group_commands;
mod introspection;
mod local;
mod routing;
mod session;
mod socket;
mod transaction;

pub(crate) use connection::{RedisServer, serve};
