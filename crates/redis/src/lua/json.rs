//! `cjson`. Its `null` is a light userdata, and an empty table is an object.

use std::{fmt, io::Write};

use mlua::{Lua, LuaString, MultiValue, Result, Table, Value};

use super::{
    budget,
    errors::failure,
    json_decoder::decode,
    library::{JsonSettings, MAX_JSON_DEPTH, Settings, define},
};

/// An array with gaps is refused if it is longer than this, and more than half of it is gaps.
const SPARSE_ARRAY_LEN: i64 = 10;

fn settings(lua: &Lua) -> JsonSettings {
    lua.app_data_ref::<Settings>().map(|settings| settings.json).unwrap_or_default()
}

fn configure<T>(lua: &Lua, new: Option<T>, field: impl Fn(&mut JsonSettings) -> &mut T) -> Result<T>
where
    T: Copy,
{
    if let (Some(new), Some(mut settings)) = (new, lua.app_data_mut::<Settings>()) {
        *field(&mut settings.json) = new;
    }
    Ok(*field(&mut settings(lua)))
}

pub(super) fn library(lua: &Lua) -> Result<Table> {
    let library = lua.create_table_from([("null", Value::NULL)])?;
    define(lua, &library, "encode", |lua, mut args: MultiValue| {
        let value = args
            .pop_front()
            .filter(|_| args.is_empty())
            .ok_or_else(|| failure(lua, "bad argument #1 to 'encode' (expected 1 argument)"))?;
        let mut encoder = Encoder { lua, settings: settings(lua), out: Vec::new() };
        encoder.value(value, 0)?;
        lua.create_string(encoder.out)
    })?;
    define(lua, &library, "decode", |lua, text: LuaString| {
        decode(lua, &text.as_bytes(), settings(lua).decode_max_depth)
    })?;
    let limited = |depth: Option<usize>| depth.map(|depth| depth.min(MAX_JSON_DEPTH));
    define(lua, &library, "encode_max_depth", move |lua, depth| {
        configure(lua, limited(depth), |it| &mut it.encode_max_depth)
    })?;
    define(lua, &library, "decode_max_depth", move |lua, depth| {
        configure(lua, limited(depth), |it| &mut it.decode_max_depth)
    })?;
    define(lua, &library, "encode_invalid_numbers", |lua, flag| {
        configure(lua, flag, |it| &mut it.encodes_invalid_numbers)
    })?;
    define(lua, &library, "encode_sparse_array", |lua, flag| {
        configure(lua, flag, |it| &mut it.converts_sparse_arrays)
    })?;
    define(lua, &library, "encode_keep_buffer", |_, ()| Ok(false))?;
    Ok(library)
}

struct Encoder<'a> {
    lua: &'a Lua,
    settings: JsonSettings,
    out: Vec<u8>,
}

impl Encoder<'_> {
    fn refuse<T>(&self, what: impl fmt::Display) -> Result<T> {
        Err(failure(self.lua, format_args!("Cannot serialise{what}")))
    }

    fn value(&mut self, value: Value, depth: usize) -> Result<()> {
        match value {
            Value::Nil | Value::LightUserData(_) => self.out.extend(b"null"),
            Value::Boolean(flag) => write!(self.out, "{flag}")?,
            Value::Number(number) if !number.is_finite() && !self.settings.encodes_invalid_numbers => {
                return self.refuse(" number: must not be NaN or Inf");
            }
            Value::Integer(_) | Value::Number(_) => {
                self.out.extend(self.lua.unpack::<LuaString>(value)?.as_bytes().iter())
            }
            Value::String(text) => self.string(&text.as_bytes())?,
            Value::Table(_) if depth >= self.settings.encode_max_depth => {
                return self.refuse(format_args!(", excessive nesting ({})", depth + 1));
            }
            Value::Table(table) => self.table(&table, depth + 1)?,
            other => return self.refuse(format_args!(" {}: type not supported", other.type_name())),
        }
        budget::check_size(self.lua, self.out.len())
    }

    /// Bytes that are not ASCII go through as they are, whether or not they are UTF-8.
    fn string(&mut self, text: &[u8]) -> Result<()> {
        self.out.push(b'"');
        for piece in text.chunks(4096) {
            for &byte in piece {
                match byte {
                    b'"' | b'\\' | b'/' => self.out.extend([b'\\', byte]),
                    8..=10 | 12 | 13 => self.out.extend([b'\\', b"btn fr"[usize::from(byte) - 8]]),
                    ..32 | 127 => write!(self.out, "\\u{byte:04x}")?,
                    _ => self.out.push(byte),
                }
            }
            budget::check_size(self.lua, self.out.len())?;
        }
        self.out.push(b'"');
        Ok(())
    }

    /// Zero if the table is to be an object.
    fn array_len(&self, table: &Table) -> Result<i64> {
        let (mut highest, mut count) = (0, 0);
        for entry in table.pairs::<Value, Value>() {
            let (Value::Integer(index @ 1..), _) = entry? else { return Ok(0) };
            (highest, count) = (highest.max(index), count + 1);
        }
        match highest > SPARSE_ARRAY_LEN.max(2 * count) {
            true if self.settings.converts_sparse_arrays => Ok(0),
            true => self.refuse(" table: excessively sparse array"),
            false => Ok(highest),
        }
    }

    fn table(&mut self, table: &Table, depth: usize) -> Result<()> {
        let len = self.array_len(table)?;
        let [open, close] = if len > 0 { *b"[]" } else { *b"{}" };
        self.out.push(open);
        for index in 1..=len {
            self.value(table.raw_get(index)?, depth)?;
            self.out.push(b',');
        }
        for entry in table.pairs::<Value, Value>().take_while(|_| len == 0) {
            let (key, value) = entry?;
            let kind = key.type_name();
            let Some(key) = self.lua.coerce_string(key)? else {
                return self.refuse(format_args!(" {kind}: table key must be a number or string"));
            };
            self.string(&key.as_bytes())?;
            self.out.push(b':');
            self.value(value, depth)?;
            self.out.push(b',');
        }
        self.out.pop_if(|last| *last == b',');
        self.out.push(close);
        Ok(())
    }
}
