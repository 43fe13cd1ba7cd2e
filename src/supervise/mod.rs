//! `shardwright worker`: one child process for each shard held.
//!
//! The children must be dead before the lease ends, even if the worker is killed or suspended. So the worker does not
//! run them. It starts a watchdog, in another process group, and tells it which shards it holds and until when. The
//! watchdog runs the children, and ends them in time even if it never hears from the worker again.

mod child;
mod descendants;
mod hooks;
mod keeper;
mod last_lines;
mod messages;
mod probes;
mod service;
mod standbys;
mod state_dir;
mod watchdog;
mod worker;

pub use child::become_child;
pub use keeper::keep;
pub use watchdog::watchdog;
pub use worker::worker;
