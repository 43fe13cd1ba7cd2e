//! The Redis commands. Each is declared once, in [`table`], which drives parsing, routing and `COMMAND`.
//!
//! A command that writes is logged as its arguments and run on every replica, so what it does is frozen, like any
//! other logged command. It checks everything before it changes anything: a refusal leaves no trace.

pub mod args;
mod bitfield;
mod bits;
mod counters;
mod float;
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
