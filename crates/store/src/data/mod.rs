//! One shard's keys, as rows.
//!
//! Each copy of a shard lives under a prefix of its own, an *area*, and every row in it is relative to that prefix.
//! So a shard moves by copying rows, appears by naming an area, and is deleted by forgetting one.
//!
//! A hash has a row for each field, and a long string a row for each piece, under an object id. Deleting either only
//! unlinks the id. So no command reads or writes more than it names.

mod failure;
mod fields;
mod keyspace;
pub(crate) mod layout;
mod sweep;
mod text;

pub(crate) use failure::{Failure, Result, refuse};
pub(crate) use keyspace::{Entry, Keyspace, read_stats};
pub(crate) use sweep::clear;
