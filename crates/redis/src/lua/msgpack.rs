//! `cmsgpack`. An empty table is an array, and a string may hold any bytes.

use mlua::{Error, IntoLuaMulti, Lua, LuaString, MultiValue, Result, Table, Value};
use rmp::{Marker, encode};

use super::{budget, errors::failure, library::define};

/// As in Redis, a table that lies deeper is packed as nil.
const MAX_PACKED_DEPTH: usize = 16;
const MAX_UNPACKED_DEPTH: usize = 200;
/// Lua's stack takes few more.
const MAX_RESULTS: usize = 7000;

pub(super) fn library(lua: &Lua) -> Result<Table> {
    let library = lua.create_table()?;
    define(lua, &library, "pack", |lua, values: MultiValue| {
        if values.is_empty() {
            return Err(failure(lua, "bad argument #0 to 'pack' (MessagePack pack needs input.)"));
        }
        let mut out = Vec::new();
        values.into_iter().try_for_each(|value| pack(lua, value, 0, &mut out))?;
        lua.create_string(out)
    })?;
    define(lua, &library, "unpack", |lua, data: LuaString| Ok(unpack(lua, &data, usize::MAX, 0)?.1))?;
    define(lua, &library, "unpack_one", |lua, (data, offset): (LuaString, Option<usize>)| {
        unpack(lua, &data, 1, offset.unwrap_or(0))?.into_lua_multi(lua)
    })?;
    define(
        lua,
        &library,
        "unpack_limit",
        |lua, (data, limit, offset): (LuaString, usize, Option<usize>)| {
            unpack(lua, &data, limit, offset.unwrap_or(0))?.into_lua_multi(lua)
        },
    )?;
    Ok(library)
}

fn pack(lua: &Lua, value: Value, depth: usize, out: &mut Vec<u8>) -> Result<()> {
    match value {
        Value::Boolean(flag) => encode::write_bool(out, flag)?,
        Value::Integer(number) => _ = encode::write_sint(out, number).map_err(Error::external)?,
        Value::Number(number) if f64::from(number as f32) == number => {
            encode::write_f32(out, number as f32).map_err(Error::external)?
        }
        Value::Number(number) => encode::write_f64(out, number).map_err(Error::external)?,
        Value::String(text) => {
            encode::write_str_len(out, text.as_bytes().len() as u32).map_err(Error::external)?;
            out.extend_from_slice(&text.as_bytes());
        }
        Value::Table(table) if depth < MAX_PACKED_DEPTH => {
            let (mut count, mut highest) = (0, 0);
            table.for_each(|key: Value, _: Value| {
                count += 1;
                highest = highest.max(key.as_integer().filter(|&index| index > 0).unwrap_or(i64::MAX));
                Ok(())
            })?;
            if highest == i64::from(count) {
                encode::write_array_len(out, count).map_err(Error::external)?;
                table.sequence_values().try_for_each(|item| pack(lua, item?, depth + 1, out))?;
            } else {
                encode::write_map_len(out, count).map_err(Error::external)?;
                table.for_each(|key, value| {
                    pack(lua, key, depth + 1, out).and_then(|()| pack(lua, value, depth + 1, out))
                })?;
            }
        }
        _ => encode::write_nil(out)?,
    }
    budget::check_size(lua, out.len())
}

/// Gives up to `limit` values, after the offset that follows them, or -1 if nothing does.
fn unpack(lua: &Lua, data: &LuaString, limit: usize, offset: usize) -> Result<(i64, MultiValue)> {
    let data = data.as_bytes();
    let past_the_end =
        || failure(lua, format_args!("Start offset {offset} greater than input length {}.", data.len()));
    let mut reader = Reader { lua, rest: data.get(offset..).ok_or_else(past_the_end)? };
    let mut values = MultiValue::new();
    while !reader.rest.is_empty() && values.len() < limit {
        if values.len() == MAX_RESULTS {
            return Err(failure(
                lua,
                "too many return values at once; use unpack_one or unpack_limit instead.",
            ));
        }
        values.push_back(reader.value(0)?);
    }
    Ok((if reader.rest.is_empty() { -1 } else { (data.len() - reader.rest.len()) as i64 }, values))
}

/// Builds Lua's values as it reads, so that they count toward the limit on memory.
struct Reader<'a> {
    lua: &'a Lua,
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or_else(|| failure(self.lua, "Missing bytes in input."))
    }

    fn unsigned(&mut self, bytes: usize) -> Result<u64> {
        Ok(self.take(bytes)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn value(&mut self, depth: usize) -> Result<Value> {
        use Marker::*;
        budget::charge(self.lua, 4)?;
        let marker = Marker::from_u8(self.take(1)?[0]);
        // The number itself, or a length.
        let number = match marker {
            FixStr(len) | FixArray(len) | FixMap(len) | FixPos(len) => len.into(),
            U8 | I8 | Str8 | Bin8 => self.unsigned(1)?,
            U16 | I16 | Str16 | Bin16 | Array16 | Map16 => self.unsigned(2)?,
            U32 | I32 | F32 | Str32 | Bin32 | Array32 | Map32 => self.unsigned(4)?,
            U64 | I64 | F64 => self.unsigned(8)?,
            _ => 0,
        };
        Ok(match marker {
            Null => Value::Nil,
            True | False => Value::Boolean(marker == True),
            FixPos(_) | U8 | U16 | U32 | U64 => Value::Number(number as f64),
            FixNeg(number) => Value::Number(number.into()),
            I8 => Value::Number((number as i8).into()),
            I16 => Value::Number((number as i16).into()),
            I32 => Value::Number((number as i32).into()),
            I64 => Value::Number(number as i64 as f64),
            F32 => Value::Number(f32::from_bits(number as u32).into()),
            F64 => Value::Number(f64::from_bits(number)),
            FixStr(_) | Str8 | Str16 | Str32 | Bin8 | Bin16 | Bin32 => {
                Value::String(self.lua.create_string(self.take(number as usize)?)?)
            }
            FixArray(_) | Array16 | Array32 | FixMap(_) | Map16 | Map32 if depth < MAX_UNPACKED_DEPTH => {
                let table = self.lua.create_table()?;
                for index in 1..=number {
                    let key = if matches!(marker, FixMap(_) | Map16 | Map32) {
                        self.value(depth + 1)?
                    } else {
                        Value::Number(index as f64)
                    };
                    table.raw_set(key, self.value(depth + 1)?)?;
                }
                Value::Table(table)
            }
            _ => return Err(failure(self.lua, "Bad data format in input.")),
        })
    }
}
