//! The one account of who can serve and of what is wrong.
//!
//! It is a pure function of a map's committed state and of what the leader has [`Heard`]. Placement, `permit`, `status`,
//! `check`, the metrics and the dashboard all read it, and none of them adds a judgement.

mod copies;
mod heard;
mod map;
pub(crate) mod problems;
mod store_groups;
pub(crate) mod waiting;

pub(crate) use heard::{Heard, Reported, Word};
pub(crate) use map::MapView;
pub(crate) use store_groups::is_left_out;
