//! Errors, between Rust, scripts and clients.
//!
//! An error that Rust raises reaches Lua as an opaque value. Scripts expect a string, or from `redis.call` a table with
//! an `err` field, so whatever catches an error passes it through [`visible`].

use mlua::{Error, Lua, Result, Value};

use super::budget::{self, Stop};

/// The name of every script's chunk.
pub(super) const CHUNK: &str = "@user_script";
pub(super) const LIBRARY_CHUNK: &str = "@user_function";
const OUT_OF_MEMORY: &str = "not enough memory";
/// How many frames of library functions can lie between an error and the script that caused it.
const FRAMES_SEARCHED: usize = 8;

/// An error reply, which starts with its code.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

pub(super) fn refusal(reply: impl Into<String>) -> Error {
    Error::external(Refusal(reply.into()))
}

/// An error as Lua's own libraries raise it, with the place in the script.
pub(super) fn failure(lua: &Lua, message: impl std::fmt::Display) -> Error {
    Error::RuntimeError(match line(lua) {
        Some(line) => format!("{line}: {message}"),
        None => message.to_string(),
    })
}

/// The name and the line of the script that is running.
fn line(lua: &Lua) -> Option<String> {
    (0..FRAMES_SEARCHED).find_map(|level| {
        let of_script = |frame: &mlua::debug::Debug<'_>| {
            let chunk =
                [CHUNK, LIBRARY_CHUNK].into_iter().find(|it| frame.source().source.as_deref() == Some(it))?;
            Some(format!("{}:{}", &chunk[1..], frame.current_line()?))
        };
        lua.inspect_stack(level, of_script).flatten()
    })
}

/// A caught error as a script should see it. It fails if the error is one that no script may catch.
pub(super) fn visible(lua: &Lua, error: Value) -> Result<Value> {
    budget::charge(lua, 16)?;
    let mut cause = match &error {
        Value::Error(error) => &**error,
        Value::String(text) if *text == OUT_OF_MEMORY => return Err(budget::stop(lua, Stop::Memory)),
        _ => return Ok(error),
    };
    while let Error::CallbackError { cause: inner, .. } = cause {
        cause = inner;
    }
    let text = match (cause, cause.downcast_ref::<Refusal>()) {
        (_, Some(Refusal(reply))) => {
            return lua.create_table_from([("err", reply.as_str())]).map(Value::Table);
        }
        (Error::MemoryError(_), _) => return Err(budget::stop(lua, Stop::Memory)),
        (Error::RuntimeError(text), _) => {
            text.split("\nstack traceback:").next().unwrap_or_default().to_owned()
        }
        (other, _) => other.to_string(),
    };
    lua.create_string(text).map(Value::String)
}

/// The reply for an error that the script did not catch. Call it before the stack unwinds.
pub(super) fn uncaught(lua: &Lua, error: Value) -> Result<String> {
    let text = match visible(lua, error)? {
        Value::Table(table) => match table.raw_get("err")? {
            Value::String(reply) => reply.to_string_lossy(),
            _ => "ERR unknown error".to_owned(),
        },
        Value::String(text) => format!("ERR {}", text.to_string_lossy()),
        other => format!("ERR {}", other.to_string()?),
    };
    Ok(match line(lua) {
        Some(line) => format!("{text} script: on @{line}."),
        None => text,
    })
}
