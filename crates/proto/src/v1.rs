//! The public messages, and the service.

include!(concat!(env!("OUT_DIR"), "/shardwright.v1.rs"));

/// Their descriptors, for gRPC reflection.
pub const REFLECTION: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/reflection.bin"));
