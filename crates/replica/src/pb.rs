//! What replicas store and send, generated from `proto/`.

include!(concat!(env!("OUT_DIR"), "/replica.rs"));
