//! One shard's keys, as rows.
//!
//! Each copy of a shard lives under a prefix of its own, an *area*, and every row in it is relative to that prefix.
//! So a shard moves by copying rows, appears by naming an area, and is deleted by forgetting one.
//!
//! A hash has a row for each field, and a long string a row for each piece, under an object id. Lists, sets, sorted
//! sets and streams keep their elements in the pages of a [`tree`], under such an id too. Deleting a large one only
//! unlinks the id. So no command reads or writes more than it names. A small collection has those rows inside
//! its key's own row instead: see [`packed`].

mod collections;
mod databases;
mod deadlines;
mod entry;
mod failure;
mod fields;
mod keyspace;
pub mod layout;
mod objects;
mod ordered;
mod packed;
mod page;
mod parts;
mod rebase;
mod replaced;
mod shared;
mod sorted_set;
pub mod stream;
mod sweep;
mod text;
mod tree;
mod versions;

pub use databases::{DATABASES, Expiring, count_expiring, keys_in_database};
pub use entry::Entry;
pub use failure::{Failure, Result, refuse, wrong_type};
pub use keyspace::{Keyspace, check_length, read_stats};
pub use parts::BAD_DATA;
pub use rebase::{rebase, reserve_objects};
pub use replaced::{Replaced, Summary, Tally};
pub use shared::{object_of, records};
pub use sorted_set::{ScoreChanges, Scored};
pub use sweep::clear;
