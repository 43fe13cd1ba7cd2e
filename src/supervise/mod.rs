//! `shardwright worker`: one child process for each shard held, or one upstream server for all of them.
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
mod repeats;
mod service;
mod state_dir;
mod upstream;
mod vitals;
mod watchdog;
mod worker;

pub use child::become_child;
pub use descendants::{Tree, is_stopped};
pub use keeper::{keep, kept_command};
pub use watchdog::watchdog;
pub use worker::worker;
