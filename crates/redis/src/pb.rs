//! The messages that rows hold, generated from `proto/`.

#![allow(clippy::large_enum_variant, reason = "generated")]

include!(concat!(env!("OUT_DIR"), "/redis.rs"));
