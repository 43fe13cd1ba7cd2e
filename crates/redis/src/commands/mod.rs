//! The Redis commands. Each is declared once, in [`table`], which drives parsing, routing and `COMMAND`.
//!
//! A command checks everything before it changes anything: a refusal leaves no trace.

pub mod args;
mod bitfield;
mod bits;
mod call;
mod counters;
pub mod dump;
mod estimates;
mod field_deadlines;
pub mod flags;
mod float;
mod geo;
pub mod glob;
mod hashes;
pub mod key_specs;
pub mod keys;
pub mod keyspace;
mod lcs;
mod lists;
mod picks;
pub mod scan;
mod sets;
mod sort;
mod sorted_sets;
pub mod streams;
mod strings;
pub mod table;

pub use call::{call, call_all, call_resolved, refusal_without_keys};
