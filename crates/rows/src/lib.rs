//! Ordered key-value rows, and transactions on them: the form of every state machine's state. Nothing here knows of Raft
//! or of disks.

mod arena;
mod budget;
mod changes;
mod level;
mod memory;
mod ranges;
mod rows;
mod txn;

pub use arena::Arena;
pub use budget::{Exceeded, Limits};
pub use changes::Changes;
pub use level::Level;
pub use memory::MemoryRows;
pub use ranges::{Direction, Ranges};
pub use rows::{Row, Rows, Scan, View, decode, overlay, prefix_end, successor};
pub use txn::Txn;
