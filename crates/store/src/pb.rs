//! What the store logs, stores and sends, generated from `proto/store.proto`.

#![allow(clippy::large_enum_variant, reason = "generated")]

include!(concat!(env!("OUT_DIR"), "/store.rs"));
