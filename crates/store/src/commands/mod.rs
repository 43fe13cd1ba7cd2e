//! The Redis commands. Each is declared once, in [`table`], which drives parsing, routing and `COMMAND`.
//!
//! A command that writes is logged as its arguments and run on every replica, so what it does is frozen, like any
//! other logged command. It checks everything before it changes anything: a refusal leaves no trace.

pub(crate) mod args;
mod bitfield;
mod bits;
mod counters;
mod float;
pub(crate) mod glob;
mod hashes;
pub(crate) mod key_specs;
pub(crate) mod keys;
pub(crate) mod keyspace;
mod lcs;
mod lists;
mod picks;
pub(crate) mod scan;
mod sets;
mod sort;
mod sorted_sets;
pub(crate) mod streams;
mod strings;
pub(crate) mod table;
