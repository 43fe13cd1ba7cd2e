//! The functions of `string` that take patterns, on top of [`Matcher`].

use std::ops::Range;

use mlua::{Function, IntoLuaMulti, Lua, LuaString, MultiValue, Result, Table, Value};

use super::{
    budget,
    errors::failure,
    library::define,
    patterns::{Capture, Matcher},
};

pub(super) fn tame(lua: &Lua, library: Table) -> Result<Table> {
    define(
        lua,
        &library,
        "find",
        |lua, (text, pattern, from, is_plain): (LuaString, LuaString, Option<i64>, bool)| {
            let (text, pattern) = (text.as_bytes(), pattern.as_bytes());
            let from = start(from, text.len());
            let mut matcher = Matcher::new(lua, &text);
            let found = if is_plain || !pattern.iter().any(|byte| b"^$*+?.([%-".contains(byte)) {
                let at = memchr::memmem::find(&text[from..], &pattern);
                matcher.step(at.unwrap_or(text.len() - from) / 16)?;
                at.map(|at| from + at..from + at + pattern.len())
            } else {
                let (pattern, is_anchored) = without_anchor(&pattern);
                matcher.search(from, pattern, is_anchored)?
            };
            match found {
                Some(found) => {
                    (found.start + 1, found.end, captures(lua, &text, &matcher, None)?).into_lua_multi(lua)
                }
                None => Value::Nil.into_lua_multi(lua),
            }
        },
    )?;
    define(lua, &library, "match", |lua, (text, pattern, from): (LuaString, LuaString, Option<i64>)| {
        let (text, pattern) = (text.as_bytes(), pattern.as_bytes());
        let (pattern, is_anchored) = without_anchor(&pattern);
        let mut matcher = Matcher::new(lua, &text);
        match matcher.search(start(from, text.len()), pattern, is_anchored)? {
            None => Value::Nil.into_lua_multi(lua),
            found => captures(lua, &text, &matcher, found),
        }
    })?;
    // The iterator's state is in Lua's memory, where it counts toward the limit.
    let next_match = lua.create_function(|lua, state: Table| {
        let (text, pattern) =
            (state.raw_get::<LuaString>(1)?.as_bytes(), state.raw_get::<LuaString>(2)?.as_bytes());
        let mut matcher = Matcher::new(lua, &text);
        let Some(found) = matcher.search(state.raw_get(3)?, &pattern, false)? else {
            return Ok(MultiValue::new());
        };
        state.raw_set(3, found.end + usize::from(found.is_empty()))?;
        captures(lua, &text, &matcher, Some(found))
    })?;
    let iterator: Function =
        lua.load("local step, state = ... return function() return step(state) end").into_function()?;
    define(lua, &library, "gmatch", move |lua, (text, pattern): (LuaString, LuaString)| {
        let state =
            lua.create_sequence_from([Value::String(text), Value::String(pattern), Value::Integer(0)])?;
        iterator.call::<Function>((&next_match, state))
    })?;
    library.raw_set("gfind", library.raw_get::<Function>("gmatch")?)?;
    define(lua, &library, "gsub", substitute)?;
    define(lua, &library, "rep", |lua, (text, count): (LuaString, i64)| {
        let (text, count) = (text.as_bytes(), count.max(0) as usize);
        budget::check_size(lua, text.len().saturating_mul(count))?;
        lua.create_string(text.repeat(count))
    })?;
    library.raw_set("dump", Value::Nil)?;
    Ok(library)
}

/// The offset of a position that counts from 1, or from the end if it is negative.
fn start(position: Option<i64>, len: usize) -> usize {
    let position = position.unwrap_or(1);
    (if position < 0 { position + len as i64 } else { position - 1 }).clamp(0, len as i64) as usize
}

fn without_anchor(pattern: &[u8]) -> (&[u8], bool) {
    pattern.strip_prefix(b"^").map_or((pattern, false), |rest| (rest, true))
}

/// The captures of the last match, or the `whole` of it if the pattern has none.
fn captures(
    lua: &Lua,
    text: &[u8],
    matcher: &Matcher<'_>,
    whole: Option<Range<usize>>,
) -> Result<MultiValue> {
    let whole = whole.filter(|_| matcher.captures.is_empty()).map(Capture::Text);
    let value = |capture: &Capture| match capture {
        Capture::Text(range) => lua.create_string(&text[range.clone()]).map(Value::String),
        Capture::Position(at) => lua.pack(at + 1),
        Capture::Open(_) => Err(failure(lua, "unfinished capture")),
    };
    matcher.captures.iter().chain(&whole).map(value).collect()
}

/// `gsub`
fn substitute(
    lua: &Lua,
    (text, pattern, with, most): (LuaString, LuaString, Value, Option<i64>),
) -> Result<(LuaString, i64)> {
    let (text, pattern) = (text.as_bytes(), pattern.as_bytes());
    let (pattern, is_anchored) = without_anchor(&pattern);
    let template = lua.coerce_string(with.clone())?.map(|template| template.as_bytes());
    if template.is_none() && !with.is_table() && !with.is_function() {
        return Err(failure(lua, "bad argument #3 to 'gsub' (string/function/table expected)"));
    }
    let mut matcher = Matcher::new(lua, &text);
    let (mut out, mut copied, mut from, mut count) = (Vec::new(), 0, 0, 0);
    while most.is_none_or(|most| count < most)
        && !(is_anchored && count > 0)
        && let Some(found) = matcher.search(from, pattern, is_anchored)?
    {
        out.extend_from_slice(&text[copied..found.start]);
        (copied, from, count) = (found.end, found.end + usize::from(found.is_empty()), count + 1);
        let values = || captures(lua, &text, &matcher, Some(found.clone()));
        let replacement = match &with {
            Value::Table(table) => table.get(values()?.pop_front())?,
            Value::Function(function) => function.call(values()?)?,
            _ => {
                expand(lua, template.as_deref().unwrap_or_default(), &text[found.clone()], values, &mut out)?;
                continue;
            }
        };
        match (lua.coerce_string(Value::clone(&replacement))?, replacement) {
            (Some(replacement), _) => out.extend_from_slice(&replacement.as_bytes()),
            (None, Value::Nil | Value::Boolean(false)) => out.extend_from_slice(&text[found]),
            (None, other) => {
                return Err(failure(
                    lua,
                    format_args!("invalid replacement value (a {})", other.type_name()),
                ));
            }
        }
        budget::check_size(lua, out.len())?;
    }
    out.extend_from_slice(&text[copied..]);
    Ok((lua.create_string(out)?, count))
}

/// Appends a replacement in which `%0` stands for the whole match, and `%1` to `%9` for its captures.
fn expand(
    lua: &Lua,
    mut template: &[u8],
    whole: &[u8],
    captures: impl Fn() -> Result<MultiValue>,
    out: &mut Vec<u8>,
) -> Result<()> {
    while let Some(at) = memchr::memchr(b'%', template) {
        out.extend_from_slice(&template[..at]);
        match template.get(at + 1).copied().unwrap_or(0) {
            b'0' => out.extend_from_slice(whole),
            digit @ b'1'..=b'9' => {
                let capture =
                    lua.coerce_string(captures()?.remove(usize::from(digit - b'1')).unwrap_or_default())?;
                out.extend_from_slice(
                    &capture.ok_or_else(|| failure(lua, "invalid capture index"))?.as_bytes(),
                );
            }
            literal => out.push(literal),
        }
        budget::check_size(lua, out.len())?;
        template = template.get(at + 2..).unwrap_or_default();
    }
    out.extend_from_slice(template);
    budget::check_size(lua, out.len())
}
