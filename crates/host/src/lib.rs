//! Everything that a process takes from the world except its disk: clocks, randomness, tasks and the network.
//!
//! Code above this crate gets these from a [`Host`] and from `tokio::time`, never from the operating system.
//! So the simulator can run that same code on one thread, in virtual time, and crash or pause it at will.

mod backoff;
mod bulk;
mod channel;
pub mod net;
mod plant;
mod platform;
mod reloadable;
mod secret;
mod system;
mod threads;
pub mod vitals;

pub use backoff::Backoff;
pub use bulk::Bulk;
pub use channel::{Channel, Exchange, NetError, bytes_holding};
pub use plant::Bug;
pub use platform::{Host, PeerService, Platform, Task};
pub use reloadable::Reloadable;
pub use secret::{Secret, Secrets};
pub use system::{System, memory_limit, open_file_limit};
pub use threads::{blocking, has_other_threads, in_turn, off_thread, offload_if_large};
