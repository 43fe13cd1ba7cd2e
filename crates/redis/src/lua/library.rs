//! What the libraries that are written in Rust have in common.

use bytes::Bytes;
use mlua::{FromLuaMulti, IntoLuaMulti, Lua, Result, Table};
use scoped_tls_hkt::scoped_thread_local;

use crate::resp::{Protocol, Reply};

pub(super) const MAX_JSON_DEPTH: usize = 1000;

/// Runs one of a script's commands. `None` stops the script.
pub(super) type Commands<'a> = dyn FnMut(Vec<Bytes>) -> Option<Reply> + 'a;

scoped_thread_local! {
    /// Those of the script that is running on this thread.
    pub(super) static mut COMMANDS: for<'a> &'a mut (dyn FnMut(Vec<Bytes>) -> Option<Reply> + 'a)
}

/// What a script can set. Each run starts afresh.
pub(super) struct Settings {
    /// Whose types the replies to its commands have.
    pub protocol: Protocol,
    pub seed: u64,
    pub json: JsonSettings,
}

#[derive(Clone, Copy)]
pub(super) struct JsonSettings {
    pub encode_max_depth: usize,
    pub decode_max_depth: usize,
    pub encodes_invalid_numbers: bool,
    /// Whether an array that is too sparse is encoded as an object.
    pub converts_sparse_arrays: bool,
}

impl Default for JsonSettings {
    fn default() -> Self {
        Self {
            encode_max_depth: MAX_JSON_DEPTH,
            decode_max_depth: MAX_JSON_DEPTH,
            encodes_invalid_numbers: false,
            converts_sparse_arrays: false,
        }
    }
}

/// Adds a function to a library.
pub(super) fn define<A: FromLuaMulti, R: IntoLuaMulti>(
    lua: &Lua,
    library: &Table,
    name: &str,
    function: impl Fn(&Lua, A) -> Result<R> + Send + 'static,
) -> Result<()> {
    library.raw_set(name, lua.create_function(function)?)
}
