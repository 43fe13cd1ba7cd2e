//! The controller's API as it travels: the generated messages, the errors, and the plain Rust types that the
//! client returns and that HTTP sends as JSON.

pub mod access;
mod error;
pub mod model;
mod pack;
mod rpc;
pub mod stored;
pub mod v1;
mod wire;

pub use error::{Code, Error};
pub use pack::{Packer, pack_config, pack_names, unpack_config};
pub use rpc::{
    BACKUP_PATH, CallError, Connection, DEFAULT_MAP, FEATURE_FOLLOW, FEATURE_GROW, FEATURE_NAMES,
    FEATURE_RESTORED, MAX_FAILING, MAX_ORDERS, MAX_REQUEST_BYTES, Rpc, headers, map_name,
};
pub use wire::{FromWire, pack_labels};
