//! The `redis` table, which is also called `server`.

use bytes::Bytes;
use mlua::{Lua, MultiValue, Result, Table, Value};

use super::{
    budget::{self, Stop},
    convert,
    errors::refusal,
    library::{COMMANDS, Settings, define},
};
use crate::{
    limits::{MAX_COMMAND_BYTES, MAX_VALUE_BYTES},
    resp::{COMPATIBLE_VERSION, Protocol, Reply, double},
};

/// What a command counts for in the budget.
const STEPS_PER_COMMAND: u64 = 200;
const REPLICATE_TO_ALL: i64 = 3;
const WARNING: i64 = 3;
const MAX_LOGGED_CHARACTERS: usize = 1000;
const CONSTANTS: [(&str, i64); 10] = [
    ("LOG_DEBUG", 0),
    ("LOG_VERBOSE", 1),
    ("LOG_NOTICE", 2),
    ("LOG_WARNING", WARNING),
    ("REPL_NONE", 0),
    ("REPL_AOF", 1),
    ("REPL_REPLICA", 2),
    ("REPL_SLAVE", 2),
    ("REPL_ALL", REPLICATE_TO_ALL),
    ("REDIS_VERSION_NUM", 0x07_02_04),
];

/// The functions that need a running script.
pub(super) const CALLS: [&str; 3] = ["call", "pcall", "acl_check_cmd"];

pub(super) fn library(lua: &Lua) -> Result<Table> {
    let library = lua.create_table_from(CONSTANTS)?;
    define(lua, &library, "call", |lua, args| call(lua, args, true))?;
    define(lua, &library, "pcall", |lua, args| call(lua, args, false))?;
    define(lua, &library, "acl_check_cmd", may_call)?;
    library.raw_set("REDIS_VERSION", COMPATIBLE_VERSION)?;
    library.raw_set("SERVER_NAME", "shardwright")?;
    for (name, field) in [("error_reply", "err"), ("status_reply", "ok")] {
        define(lua, &library, name, move |lua, args: MultiValue| match (args.front(), args.len(), field) {
            (Some(Value::String(text)), 1, "ok") => lua.create_table_from([(field, text)]),
            (Some(Value::String(text)), 1, _) => {
                let text = text.to_string_lossy();
                let text = text.strip_prefix('-').unwrap_or(&text).trim_matches(['\r', '\n']);
                lua.create_table_from([(
                    field,
                    if text.contains(' ') { text.to_owned() } else { format!("ERR {text}") },
                )])
            }
            _ => lua.create_table_from([("err", "ERR wrong number or type of arguments")]),
        })?;
    }
    define(lua, &library, "sha1hex", |lua, mut args: MultiValue| {
        let text = args
            .pop_front()
            .filter(|_| args.is_empty())
            .ok_or_else(|| refusal("ERR wrong number of arguments"))?;
        let text = lua.coerce_string(text)?.map(|text| text.as_bytes());
        let text = text.as_deref().unwrap_or_default();
        budget::charge(lua, text.len() as u64)?;
        Ok(sha1_smol::Sha1::from(text).hexdigest())
    })?;
    define(lua, &library, "setresp", |lua, version: Option<i64>| {
        let protocol = match version {
            Some(2) => Protocol::Resp2,
            Some(3) => Protocol::Resp3,
            _ => return Err(refusal("ERR RESP version must be 2 or 3.")),
        };
        lua.app_data_mut::<Settings>().into_iter().for_each(|mut settings| settings.protocol = protocol);
        Ok(())
    })?;
    define(lua, &library, "log", log)?;
    define(lua, &library, "replicate_commands", |_, ()| Ok(true))?;

    define(lua, &library, "breakpoint", |_, ()| Ok(false))?;
    define(lua, &library, "debug", |_, ()| Ok(()))?;
    define(lua, &library, "set_repl", |_, to: i64| match to {
        REPLICATE_TO_ALL => Ok(()),
        _ => Err(refusal("ERR every write is replicated, so set_repl takes only REPL_ALL")),
    })?;
    Ok(library)
}

fn log(lua: &Lua, (level, words): (Value, MultiValue)) -> Result<()> {
    if words.is_empty() {
        return Err(refusal("ERR server.log() requires two arguments or more."));
    }
    let level = lua
        .coerce_integer(level)?
        .filter(|level| (0..=WARNING).contains(level))
        .ok_or_else(|| refusal("ERR Invalid log level."))?;
    let mut text = String::new();
    for word in words.into_iter().take_while(|_| level == WARNING) {
        text.extend(lua.coerce_string(word)?.map(|word| word.to_string_lossy() + " "));
        text.truncate(text.floor_char_boundary(MAX_LOGGED_CHARACTERS));
    }
    if level == WARNING {
        tracing::warn!(text = ?text.trim_end(), "a script logged a warning");
    }
    budget::charge(lua, STEPS_PER_COMMAND)
}

fn run(lua: &Lua, args: Vec<Bytes>) -> Result<Reply> {
    COMMANDS.with(|commands| commands(args)).ok_or_else(|| budget::stop(lua, Stop::Interrupted))
}

/// `redis.call`, which `raises` an error reply, and `redis.pcall`, which returns it.
fn call(lua: &Lua, args: MultiValue, raises: bool) -> Result<Value> {
    let reply = match arguments(args) {
        Ok(args) => run(lua, args)?,
        Err(error) => Reply::error(error),
    };
    budget::charge(lua, STEPS_PER_COMMAND)?;
    match reply {
        Reply::Error(error) if raises => Err(refusal(error)),
        reply => {
            budget::allocate(lua, reply.size(), || convert::to_value(lua, &reply, convert::protocol(lua)))
        }
    }
}

/// `redis.acl_check_cmd`. It is put to the caller as an ACL DRYRUN with no user.
fn may_call(lua: &Lua, args: MultiValue) -> Result<bool> {
    let asked = ["acl", "dryrun"].map(Bytes::from).into_iter().chain(arguments(args).map_err(refusal)?);
    match run(lua, asked.collect())? {
        Reply::Error(error) => Err(refusal(error)),
        reply => Ok(reply == Reply::OK),
    }
}

fn arguments(values: MultiValue) -> std::result::Result<Vec<Bytes>, &'static str> {
    if values.is_empty() {
        return Err("ERR Please specify at least one argument for this call");
    }
    let mut total = 0;
    let argument = |value| match value {
        Value::String(text) => {
            let text = text.as_bytes();
            total += text.len();
            if text.len() > MAX_VALUE_BYTES || total > MAX_COMMAND_BYTES {
                return Err(
                    "ERR an argument is larger than the limit of 16 MiB, or the command than that of 64 MiB",
                );
            }
            Ok(Bytes::copy_from_slice(&text))
        }
        Value::Integer(number) => Ok(Bytes::copy_from_slice(itoa::Buffer::new().format(number).as_bytes())),
        Value::Number(number) => Ok(double::format(number).into()),
        _ => Err("ERR Command arguments must be strings or integers"),
    };
    values.into_iter().map(argument).collect()
}
