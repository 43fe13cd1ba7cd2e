//! A library of functions: its first line, and what it registers when it is loaded.

use mlua::{Function, Lua, LuaString, MultiValue, Result, Table, Value};

use super::{errors::refusal, shebang::FLAGS};
use crate::{
    limits::{MAX_FUNCTIONS, MAX_KEY_BYTES},
    pb,
};

const NAMES: &str =
    "names can only contain letters, numbers, or underscores(_) and must be at least one character long";

fn is_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_')
}

/// The name in a line such as `#!lua name=jobs`, and the code from that line's end on.
pub fn library_name(source: &[u8]) -> std::result::Result<(String, &[u8]), String> {
    let rest = source.strip_prefix(b"#!").ok_or("ERR Missing library metadata")?;
    let (line, code) = rest.split_at(memchr::memchr(b'\n', rest).ok_or("ERR Invalid library metadata")?);
    let line = String::from_utf8_lossy(line);
    let mut words = line.split_ascii_whitespace();
    let (engine, mut name) = (words.next().unwrap_or_default(), None);
    for word in words {
        match word.split_once('=').filter(|(option, _)| option.eq_ignore_ascii_case("name")) {
            None => return Err(format!("ERR Invalid metadata value given: {word}")),
            Some((_, given)) if name.replace(given).is_none() => {}
            Some(_) => {
                return Err("ERR Invalid metadata value, name argument was given multiple times".into());
            }
        }
    }
    match name.ok_or("ERR Library name was not given")? {
        name if !is_name(name) => Err(format!("ERR Library {NAMES}")),
        name if engine.eq_ignore_ascii_case("lua") => Ok((name.to_owned(), code)),
        _ => Err(format!("ERR Engine '{engine}' not found")),
    }
}

/// `redis.register_function`. It puts the function in `callbacks`, under its name in lower case.
pub(super) fn register(
    lua: &Lua,
    callbacks: &Table,
    functions: &mut Vec<pb::Function>,
    args: MultiValue,
) -> Result<()> {
    let (name, callback, description, given): (LuaString, Function, Option<LuaString>, Option<Table>) =
        match args.front() {
            Some(Value::Table(it)) => {
                (it.get("function_name")?, it.get("callback")?, it.get("description")?, it.get("flags")?)
            }
            _ => lua.unpack_multi(args).map(|(name, callback)| (name, callback, None, None))?,
        };
    // These are copied out of Lua's heap, where its limit does not reach.
    if functions.len() >= MAX_FUNCTIONS
        || description.iter().chain([&name]).any(|it| it.as_bytes().len() > MAX_KEY_BYTES)
    {
        return Err(refusal("ERR the limit is 1,000 functions, and 16 KiB for a name or a description"));
    }
    let (name, mut flags) = (name.to_string_lossy(), Vec::new());
    if !is_name(&name) {
        return Err(refusal(format!("ERR Function {NAMES}")));
    }
    for flag in given.iter().flat_map(Table::sequence_values::<LuaString>) {
        let flag = flag?;
        let known = FLAGS
            .into_iter()
            .find(|known| flag == *known)
            .ok_or_else(|| refusal("ERR unknown flag given"))?;
        flags.extend((!flags.iter().any(|it| it == known)).then(|| known.to_owned()));
    }
    if callbacks.contains_key(name.to_ascii_lowercase())? {
        return Err(refusal("ERR Function already exists in the library"));
    }
    callbacks.raw_set(name.to_ascii_lowercase(), callback)?;
    functions.push(pb::Function { name, description: description.map(|it| it.to_string_lossy()), flags });
    Ok(())
}
