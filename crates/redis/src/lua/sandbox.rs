//! What a script can see.
//!
//! Scripts share an interpreter, so the globals and the libraries are behind tables that refuse changes. Lua's hook does
//! not run inside a function written in C, so those that could run for long, or catch the hook's error, are wrapped.

use mlua::{Error, Function, Lua, LuaString, MultiValue, Result, Table, Value, chunk::ChunkMode};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    bit,
    budget::{self, MEMORY_BYTES},
    errors::{failure, refusal, visible},
    json,
    library::{Settings, define},
    msgpack, strings, structs,
};

const UNCHANGED: [&str; 16] = [
    "_VERSION",
    "assert",
    "error",
    "gcinfo",
    "getmetatable",
    "ipairs",
    "next",
    "pairs",
    "rawequal",
    "rawget",
    "select",
    "setmetatable",
    "tonumber",
    "tostring",
    "type",
    "unpack",
];
/// Wraps a function that catches errors, so that each is passed through another. In Lua, arguments need no copy.
const CATCHING: &str = "local catch, show = ... \
    local function finish(ok, ...) if ok then return ok, ... end return ok, show((...)) end \
    return function(...) return finish(catch(...)) end";
const READ_ONLY: &str = "Attempt to modify a readonly table";
/// No table that fits in memory has more elements in a row. A sparse one can claim to.
const MAX_ELEMENTS: i64 = MEMORY_BYTES as i64 / 16;

/// Replaces the interpreter's globals, and gives the table behind the new ones.
pub(super) fn install(lua: &Lua, redis: &Table) -> Result<Table> {
    let (standard, globals) = (lua.globals(), lua.create_table()?);
    UNCHANGED.iter().try_for_each(|&name| globals.raw_set(name, standard.raw_get::<Value>(name)?))?;
    tame_catching(lua, &standard, &globals)?;
    tame_base(lua, &standard, &globals)?;
    let os = lua.create_table()?;
    let started = std::time::Instant::now();
    define(lua, &os, "clock", move |_, ()| Ok(started.elapsed().as_secs_f64()))?;
    let libraries = [
        ("bit", bit::library(lua)?),
        ("cjson", json::library(lua)?),
        ("cmsgpack", msgpack::library(lua)?),
        ("coroutine", standard.get("coroutine")?),
        ("math", tame_math(lua, standard.get("math")?)?),
        ("os", os),
        ("redis", redis.clone()),
        ("server", redis.clone()),
        ("string", strings::tame(lua, standard.get("string")?)?),
        ("struct", structs::library(lua)?),
        ("table", tame_tables(lua, standard.get("table")?)?),
    ];
    for (name, library) in libraries {
        globals.raw_set(name, read_only(lua, library)?)?;
    }
    if let Some(of_strings) = lua.type_metatable::<LuaString>() {
        let shown = lua.create_table_from([("__index", globals.raw_get::<Table>("string")?)])?;
        of_strings.raw_set("__metatable", read_only(lua, shown)?)?;
    }

    let missing = lua.create_table()?;
    define(lua, &missing, "__index", |lua, (_, name): (Value, LuaString)| -> Result<()> {
        Err(failure(
            lua,
            format_args!("Script attempted to access nonexistent global variable '{}'", name.display()),
        ))
    })?;
    globals.set_metatable(Some(missing))?;
    let shown = read_only(lua, globals.clone())?;
    globals.raw_set("_G", &shown)?;
    lua.set_globals(shown)?;
    Ok(globals)
}

fn read_only(lua: &Lua, table: Table) -> Result<Table> {
    let (shown, metatable) = (lua.create_table()?, lua.create_table()?);
    metatable.raw_set("__index", table)?;
    define(lua, &metatable, "__newindex", |lua, ()| Err::<(), _>(failure(lua, READ_ONLY)))?;
    // This is what `getmetatable` gives, and it makes `setmetatable` fail.
    metatable.raw_set("__metatable", READ_ONLY)?;
    shown.set_metatable(Some(metatable))?;
    Ok(shown)
}

fn check_writable(table: &Table) -> Result<()> {
    match table.metatable().map(|metatable| metatable.raw_get("__metatable")).transpose()? {
        Some(Value::String(mark)) if mark == READ_ONLY => Err(refusal(format!("ERR {READ_ONLY}"))),
        _ => Ok(()),
    }
}

/// `pcall`, `xpcall` and `coroutine.resume` show errors as scripts expect them, and do not catch a spent budget.
fn tame_catching(lua: &Lua, standard: &Table, globals: &Table) -> Result<()> {
    let wrap: Function = lua.load(CATCHING).into_function()?;
    let as_it_is = lua.create_function(visible)?;
    let as_text = lua.create_function(|lua, error| match visible(lua, error)? {
        Value::Table(table) if table.raw_get::<Value>("err")?.is_string() => table.raw_get("err"),
        other => Ok(other),
    })?;
    globals.raw_set("pcall", wrap.call::<Function>((standard.get::<Function>("pcall")?, as_text))?)?;
    let coroutine: Table = standard.get("coroutine")?;
    coroutine.raw_set("resume", wrap.call::<Function>((coroutine.get::<Function>("resume")?, &as_it_is))?)?;

    let xpcall: Function = wrap.call((standard.get::<Function>("xpcall")?, as_it_is))?;
    define(lua, globals, "xpcall", move |lua, (function, handler): (Value, Function)| {
        // The hook is off while its own error is handled, so the script's handler must not run then.
        let guarded = lua.create_function(move |lua, error| {
            Ok(visible(lua, error).and_then(|error| handler.call(error)).unwrap_or(Value::Nil))
        })?;
        xpcall.call::<MultiValue>((function, guarded))
    })
}

fn tame_base(lua: &Lua, standard: &Table, globals: &Table) -> Result<()> {
    define(lua, globals, "rawset", |_, (table, key, value): (Table, Value, Value)| {
        check_writable(&table)?;
        table.raw_set(key, value).map(|()| table)
    })?;
    let collect: Function = standard.get("collectgarbage")?;
    define(lua, globals, "collectgarbage", move |lua, option: Option<String>| {
        budget::charge(lua, 1000)?;
        match option.as_deref() {
            // The other options would change how the next script's memory is collected.
            None | Some("collect" | "count" | "step") => collect.call(option),
            Some(_) => Ok(Value::Integer(0)),
        }
    })?;
    define(lua, globals, "loadstring", |lua, code: LuaString| compile(lua, &code.as_bytes()))?;
    define(lua, globals, "load", |lua, reader: Function| {
        let mut code = Vec::new();
        while let Some(piece) = reader.call::<Option<LuaString>>(())?.filter(|piece| *piece != "") {
            code.extend_from_slice(&piece.as_bytes());
            budget::check_size(lua, code.len())?;
        }
        compile(lua, &code)
    })
}

/// Takes only text, because compiled code can corrupt the interpreter.
fn compile(lua: &Lua, code: &[u8]) -> Result<(Option<Function>, Option<String>)> {
    budget::charge(lua, code.len() as u64)?;
    match lua.load(code).set_name("=(load)").set_mode(ChunkMode::Text).into_function() {
        Ok(function) => Ok((Some(function), None)),
        Err(Error::SyntaxError { message, .. }) => Ok((None, Some(message))),
        Err(error) => Err(error),
    }
}

fn tame_tables(lua: &Lua, library: Table) -> Result<Table> {
    let check_shift =
        |lua: &Lua, table: &Table, from: i64| match (table.raw_len() as i64).saturating_sub(from) {
            shifted @ ..=MAX_ELEMENTS => budget::charge(lua, shifted.max(0) as u64),
            _ => Err(failure(lua, "the position is too far from the table's end")),
        };
    let insert: Function = library.get("insert")?;
    define(lua, &library, "insert", move |lua, (table, mut rest): (Table, MultiValue)| {
        check_writable(&table)?;
        if rest.len() == 1 {
            return table.raw_push(rest.pop_front());
        }
        let position: i32 = lua.unpack(rest.front().cloned().unwrap_or_default())?;
        check_shift(lua, &table, position.into())?;
        insert.call((table, rest))
    })?;
    let remove: Function = library.get("remove")?;
    define(lua, &library, "remove", move |lua, (table, position): (Table, Option<i32>)| {
        position.map(|position| check_shift(lua, &table, position.max(0).into())).transpose()?;
        remove.call::<MultiValue>((table, position))
    })?;

    // Comparing in Lua lets the hook run, whatever the comparison is.
    let in_lua: Function = lua
        .load("local less = ... return function(a, b) if less then return (less(a, b)) end return a < b end")
        .into_function()?;
    let sort: Function = library.get("sort")?;
    define(lua, &library, "sort", move |_, (table, less): (Table, Option<Function>)| {
        sort.call::<()>((table, in_lua.call::<Function>(less)?))
    })?;
    ["foreach", "foreachi", "setn"].iter().try_for_each(|&obsolete| library.raw_set(obsolete, Value::Nil))?;
    Ok(library)
}

/// C's generator is shared by the whole process, so each run has its own.
fn tame_math(lua: &Lua, library: Table) -> Result<Table> {
    define(lua, &library, "randomseed", |lua, seed: f64| {
        lua.app_data_mut::<Settings>().into_iter().for_each(|mut settings| settings.seed = seed.to_bits());
        Ok(())
    })?;
    define(lua, &library, "random", |lua, bounds: (Option<f64>, Option<f64>)| {
        let bits = lua.app_data_mut::<Settings>().map_or(0, |mut settings| {
            settings.seed = xxh3_64_with_seed(b"random", settings.seed);
            settings.seed
        });
        let fraction = (bits >> 11) as f64 / (1u64 << 53) as f64;
        let (low, high, place) = match bounds {
            (Some(high), None) => (1.0, high.trunc(), 1),
            (Some(low), Some(high)) => (low.trunc(), high.trunc(), 2),
            (None, _) => return Ok(fraction),
        };
        if low > high {
            return Err(failure(lua, format_args!("bad argument #{place} to 'random' (interval is empty)")));
        }
        Ok((fraction * (high - low + 1.0)).floor() + low)
    })?;
    Ok(library)
}
