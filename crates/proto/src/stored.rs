//! What the controller logs and stores.

#![allow(clippy::large_enum_variant, reason = "generated")]

include!(concat!(env!("OUT_DIR"), "/shardwright.stored.rs"));
