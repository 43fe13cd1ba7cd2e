//! The Redis server: everything between a client's socket and the state machine.
//!
//! | Module | Job |
//! |---|---|
//! | `connection` | one client's loop: parses commands, queues them, and writes replies in order |
//! | `socket`, `session`, `transaction` | a connection's buffers, its settings, and its MULTI and WATCH state |
//! | `login`, `tracking` | who it is, and which keys its client caches |
//! | `routing` | decides whether a command runs here, runs elsewhere, or waits |
//! | `dispatcher` | takes a connection's jobs, in batches, to where they run |
//! | `retrier` | sends a batch to whoever leads, until it has run exactly once |
//! | `forwarder` | passes a batch to another node |
//! | `local` | runs a batch on this node: writes go to the executor, and reads pass the read barrier |
//! | `waiters` | the blocked commands, and waking them in order |
//! | `group_commands`, `script_commands`, `keyless` | the commands that name no key |
//! | `fan_outs` | keeps a command that is sent to every primary from missing a shard that moves |
//! | `clients`, `slowlog`, `statistics` | what is known of all connections together |
//! | `all_nodes` | the commands about those, across the nodes of a standalone store |

pub(crate) mod all_nodes;
mod clients;
mod connection;
mod dispatcher;
mod fan_outs;
mod forwarder;
mod group_commands;
mod keyless;
mod local;
mod login;
mod retrier;
mod routing;
mod script_commands;
mod session;
mod shared;
mod slowlog;
mod socket;
mod statistics;
mod tracking;
mod transaction;
mod waiters;

pub(crate) use clients::Endpoints;
pub(crate) use connection::serve;
pub(crate) use shared::RedisServer;
