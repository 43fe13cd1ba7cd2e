//! Clients that record what they did and saw, and the checks on those records. The simulator and the fault runs on
//! real processes use the same ones.

mod configs;
mod keys;
mod leases;
mod linearizable;
mod load;
mod queues;

pub use configs::ConfigHistory;
pub use keys::KeyHistory;
pub use leases::LeaseHistory;
pub use load::{changing, using_keys};
pub use queues::QueueHistory;

/// What starts the message of a failed check, as opposed to that of any other panic.
pub const VIOLATION: &str = "violation of";

/// Fails the run unless a named guarantee holds.
#[macro_export]
macro_rules! guarantee {
    ($name:literal, $holds:expr, $($detail:tt)+) => {
        assert!($holds, "{} {}: {}", $crate::history::VIOLATION, $name, format_args!($($detail)+))
    };
}
