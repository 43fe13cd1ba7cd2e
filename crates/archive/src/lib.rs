//! A continuous backup of one Raft cluster in object storage, and restoring from it to any moment.
//!
//! Each cluster has a folder of its own, named after its purpose and its random id, so no other cluster writes there.
//!
//! | Object | Holds |
//! |---|---|
//! | segment | the committed entries from one position in the log to another |
//! | base | the list of chunks that make up the state at a position |
//! | chunk | a run of rows. Later bases share it for as long as those rows are unchanged |
//! | head | how far one leader has got. It is the only object that is written twice, and only by that leader |
//!
//! A position is an index and the hash of that entry. So segments form a graph, and a restore is a path through it from
//! a base. A deposed leader can only add entries that are committed, which at worst makes a second path. A gap is where
//! no path leads on, and the [`Timeline`] says so from the names alone.

mod archiver;
mod bucket;
mod choose;
mod chunks;
mod error;
mod graph;
mod moment;
mod names;
mod objects;
mod restore;
mod shipper;
mod source;
mod timeline;
mod upkeep;

pub use archiver::Archiver;
pub use bucket::Bucket;
pub use choose::{Choice, choose, common_moment};
pub use error::Error;
pub use moment::{format_time, format_window, parse_time};
pub use restore::{Verified, restore, verify};
pub use source::Source;
pub use timeline::Timeline;
