//! Replies to Lua values, and back.

use bytes::Bytes;
use mlua::{IntoLua, Lua, LuaString, Result, Table, Value};

use super::{budget, library::Settings};
use crate::resp::{Protocol, Reply, double};

const MAX_DEPTH: usize = 128;

pub(super) fn protocol(lua: &Lua) -> Protocol {
    lua.app_data_ref::<Settings>().map_or(Protocol::Resp2, |settings| settings.protocol)
}

fn tagged(lua: &Lua, tag: &str, value: impl IntoLua) -> Result<Value> {
    lua.create_table_from([(tag, value)]).map(Value::Table)
}

fn sequence<T>(
    lua: &Lua,
    items: impl ExactSizeIterator<Item = T>,
    value: impl Fn(T) -> Result<Value>,
) -> Result<Value> {
    let table = lua.create_table_with_capacity(items.len(), 0)?;
    (1..).zip(items).try_for_each(|(place, item)| table.raw_seti(place, value(item)?))?;
    Ok(Value::Table(table))
}

/// The value for what a client that speaks `protocol` would be sent.
pub(super) fn to_value(lua: &Lua, reply: &Reply, protocol: Protocol) -> Result<Value> {
    let resp3 = protocol == Protocol::Resp3;
    let string = |bytes: &[u8]| lua.create_string(bytes).map(Value::String);
    let each = |items: &[Reply]| sequence(lua, items.iter(), |item| to_value(lua, item, protocol));
    match reply {
        Reply::Status(text) => tagged(lua, "ok", *text),
        Reply::Error(text) => tagged(lua, "err", text.as_str()),
        Reply::Integer(number) => Ok(Value::Integer(*number)),
        Reply::Bulk(bytes) => string(bytes),
        Reply::Text(text) => string(text.as_bytes()),
        Reply::Null | Reply::NullArray => Ok(if resp3 { Value::Nil } else { Value::Boolean(false) }),
        Reply::Double(number) if resp3 => tagged(lua, "double", *number),
        Reply::Double(number) => string(double::format(*number).as_bytes()),
        Reply::Set(members) if resp3 => {
            let table = lua.create_table()?;
            members.iter().try_for_each(|member| table.raw_set(to_value(lua, member, protocol)?, true))?;
            tagged(lua, "set", table)
        }
        Reply::Map(items) | Reply::Keyed(items) if resp3 => {
            let table = lua.create_table()?;
            for [key, value] in items.as_chunks().0 {
                table.raw_set(to_value(lua, key, protocol)?, to_value(lua, value, protocol)?)?;
            }
            tagged(lua, "map", table)
        }
        Reply::Pairs(items) if resp3 => sequence(lua, items.chunks(2), each),
        Reply::Keyed(items) => sequence(lua, items.chunks(2), each),
        other => each(other.items()),
    }
}

/// What a script's client is sent.
pub(super) fn to_reply(lua: &Lua, value: Value) -> Result<Reply> {
    Replying { lua, bytes: 0 }.reply(value, 0)
}

struct Replying<'a> {
    lua: &'a Lua,
    bytes: usize,
}

impl Replying<'_> {
    fn reply(&mut self, value: Value, depth: usize) -> Result<Reply> {
        self.bytes += size_of::<Reply>();
        budget::check_size(self.lua, self.bytes)?;
        Ok(match value {
            Value::String(text) => Reply::Bulk(self.copy(&text)),
            Value::Integer(number) => Reply::Integer(number),
            // Redis gives the lowest integer for a number that is not in their range.
            Value::Number(number) => {
                Reply::Integer(if number.abs() < i64::MAX as f64 { number as i64 } else { i64::MIN })
            }
            Value::Boolean(flag) if protocol(self.lua) == Protocol::Resp3 => Reply::Boolean(flag),
            Value::Boolean(true) => Reply::Integer(1),
            Value::Table(_) if depth >= MAX_DEPTH => Reply::error("ERR reached lua stack limit"),
            Value::Table(table) => self.table(&table, depth + 1)?,
            _ => Reply::Null,
        })
    }

    fn copy(&mut self, text: &LuaString) -> Bytes {
        let copy = Bytes::copy_from_slice(&text.as_bytes());
        self.bytes += copy.len();
        copy
    }

    fn table(&mut self, table: &Table, depth: usize) -> Result<Reply> {
        if let Value::String(text) = table.raw_get("err")? {
            return Ok(Reply::Error(String::from_utf8_lossy(&self.copy(&text)).into_owned()));
        }
        if let Value::String(text) = table.raw_get("ok")? {
            return Ok(Reply::Line(self.copy(&text)));
        }
        if let number @ (Value::Integer(_) | Value::Number(_)) = table.raw_get("double")? {
            return self.lua.unpack(number).map(Reply::Double);
        }
        if let Value::String(digits) = table.raw_get("big_number")? {
            return Ok(Reply::BigNumber(self.copy(&digits)));
        }
        if let Value::Table(verbatim) = table.raw_get("verbatim_string")?
            && let (Value::String(format), Value::String(text)) =
                (verbatim.raw_get("format")?, verbatim.raw_get("string")?)
        {
            let format: Vec<_> = format.as_bytes().iter().chain(b"   ").take(3).copied().collect();
            return Ok(Reply::Verbatim([&format, &b":"[..], &self.copy(&text)].concat().into()));
        }
        let mut items = Vec::new();
        for (tag, has_values) in [("map", true), ("set", false)] {
            let Value::Table(entries) = table.raw_get(tag)? else { continue };
            for entry in entries.pairs() {
                let (key, value) = entry?;
                items.push(self.reply(key, depth)?);
                items.extend(has_values.then(|| self.reply(value, depth)).transpose()?);
            }
            return Ok(if has_values { Reply::Map(items) } else { Reply::Set(items) });
        }
        for value in table.sequence_values() {
            items.push(self.reply(value?, depth)?);
        }
        Ok(Reply::Array(items))
    }
}
