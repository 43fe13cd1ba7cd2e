//! `struct`: values to and from the bytes that a format describes.

use mlua::{Lua, LuaString, MultiValue, Result, Table, Value};

use super::{budget, errors::failure, library::define};

const MAX_INTEGER_BYTES: usize = 32;
/// Lua's stack takes few more.
const MAX_RESULTS: usize = 7000;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Signed,
    Unsigned,
    Float,
    Padding,
    /// So many bytes. With a size of zero: the whole string, or as many as the number before it says.
    Bytes,
    /// Bytes up to a zero.
    Terminated,
}

/// What is left of a format, and the settings that it has made so far.
struct Format<'a> {
    lua: &'a Lua,
    rest: &'a [u8],
    is_big_endian: bool,
    alignment: usize,
}

impl<'a> Format<'a> {
    fn new(lua: &'a Lua, format: &'a [u8]) -> Self {
        Self { lua, rest: format, is_big_endian: false, alignment: 1 }
    }

    fn number(&mut self, default: usize) -> Result<usize> {
        let digits = self.rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        match self.rest.split_off(..digits).unwrap_or_default() {
            [] => Ok(default),
            digits => String::from_utf8_lossy(digits)
                .parse::<i32>()
                .map(|it| it as usize)
                .map_err(|_| failure(self.lua, "integral size overflow")),
        }
    }

    /// The next field's kind and size, and where it starts if the one before it ends at `offset`.
    fn next(&mut self, offset: usize) -> Result<Option<(Kind, usize, usize)>> {
        while let Some(&option) = self.rest.split_off_first() {
            budget::charge(self.lua, 4)?;
            let integer = if option.is_ascii_lowercase() { Kind::Signed } else { Kind::Unsigned };
            let (kind, size) = match option {
                b'b' | b'B' => (integer, 1),
                b'h' | b'H' => (integer, 2),
                b'l' | b'L' | b'T' => (integer, 8),
                b'i' | b'I' => match self.number(4)? {
                    size @ ..=MAX_INTEGER_BYTES => (integer, size),
                    size => {
                        return Err(failure(
                            self.lua,
                            format_args!("integral size {size} is larger than limit of {MAX_INTEGER_BYTES}"),
                        ));
                    }
                },
                b'f' => (Kind::Float, 4),
                b'd' => (Kind::Float, 8),
                b'x' => (Kind::Padding, 1),
                b'c' => (Kind::Bytes, self.number(1)?),
                b's' => (Kind::Terminated, 0),
                _ => {
                    self.set(option)?;
                    continue;
                }
            };
            let alignment = if kind == Kind::Bytes { 1 } else { size.clamp(1, self.alignment) };
            return Ok(Some((kind, size, offset.next_multiple_of(alignment))));
        }
        Ok(None)
    }

    fn set(&mut self, option: u8) -> Result<()> {
        match option {
            b' ' => {}
            b'<' | b'>' => self.is_big_endian = option == b'>',
            b'!' => match self.number(8)? {
                alignment if alignment.is_power_of_two() => self.alignment = alignment,
                other => {
                    return Err(failure(self.lua, format_args!("alignment {other} is not a power of 2")));
                }
            },
            _ => {
                return Err(failure(
                    self.lua,
                    format_args!("invalid format option '{}'", char::from(option)),
                ));
            }
        }
        Ok(())
    }

    /// From little-endian to the format's order, or back.
    fn ordered(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        if self.is_big_endian {
            bytes.reverse();
        }
        bytes
    }
}

pub(super) fn library(lua: &Lua) -> Result<Table> {
    let library = lua.create_table()?;
    define(lua, &library, "pack", pack)?;
    define(lua, &library, "unpack", unpack)?;
    define(lua, &library, "size", |lua, format: LuaString| {
        let (format, mut end) = (format.as_bytes(), 0);
        let mut format = Format::new(lua, &format);
        while let Some((kind, size, start)) = format.next(end)? {
            if size == 0 && matches!(kind, Kind::Bytes | Kind::Terminated) {
                return Err(failure(lua, "the options 's' and 'c0' have no fixed size"));
            }
            end = start + size;
        }
        Ok(end)
    })?;
    Ok(library)
}

fn pack(lua: &Lua, (format, mut values): (LuaString, MultiValue)) -> Result<LuaString> {
    let (format, mut out) = (format.as_bytes(), Vec::new());
    let mut format = Format::new(lua, &format);
    while let Some((kind, size, start)) = format.next(out.len())? {
        out.resize(start, 0);
        let mut value = || values.pop_front().unwrap_or_default();
        match kind {
            Kind::Padding => out.push(0),
            Kind::Signed | Kind::Unsigned => {
                let mut bytes = (lua.unpack::<f64>(value())? as i128 as u64).to_le_bytes().to_vec();
                bytes.resize(size, 0);
                out.extend(format.ordered(bytes));
            }
            Kind::Float if size == 4 => {
                out.extend(format.ordered(lua.unpack::<f32>(value())?.to_le_bytes().into()))
            }
            Kind::Float => out.extend(format.ordered(lua.unpack::<f64>(value())?.to_le_bytes().into())),
            Kind::Bytes | Kind::Terminated => {
                let text = lua.unpack::<LuaString>(value())?.as_bytes();
                out.extend(
                    text.get(..if size == 0 { text.len() } else { size })
                        .ok_or_else(|| failure(lua, "string too short"))?,
                );
                out.extend((kind == Kind::Terminated).then_some(0));
            }
        }
        budget::check_size(lua, out.len())?;
    }
    lua.create_string(out)
}

/// Gives the values, and then the position after them.
fn unpack(lua: &Lua, (format, data, position): (LuaString, LuaString, Option<usize>)) -> Result<MultiValue> {
    let (format, data, mut values) = (format.as_bytes(), data.as_bytes(), MultiValue::new());
    let mut format = Format::new(lua, &format);
    let mut end = position
        .unwrap_or(1)
        .checked_sub(1)
        .ok_or_else(|| failure(lua, "bad argument #3 to 'unpack' (offset must be 1 or greater)"))?;
    let too_short = || failure(lua, "bad argument #2 to 'unpack' (data string too short)");
    while let Some((kind, size, start)) = format.next(end.min(data.len() + 1))? {
        let rest = data.get(start..).ok_or_else(too_short)?;
        let size = match kind {
            Kind::Terminated => {
                memchr::memchr(0, rest).ok_or_else(|| failure(lua, "unfinished string in data"))?
            }
            Kind::Bytes if size == 0 => values
                .pop_back()
                .and_then(|len| lua.unpack(len).ok())
                .ok_or_else(|| failure(lua, "format 'c0' needs a previous size"))?,
            _ => size,
        };
        let field = rest.get(..size).ok_or_else(too_short)?;
        end = start + size + usize::from(kind == Kind::Terminated);
        let bits =
            || format.ordered(field.to_vec()).iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        let unused_bits = 64 - 8 * size.clamp(1, 8);
        values.push_back(match kind {
            Kind::Padding => continue,
            Kind::Signed => Value::Number(((bits() << unused_bits) as i64 >> unused_bits) as f64),
            Kind::Unsigned => Value::Number(bits() as f64),
            Kind::Float if size == 4 => Value::Number(f32::from_bits(bits() as u32).into()),
            Kind::Float => Value::Number(f64::from_bits(bits())),
            Kind::Bytes | Kind::Terminated => Value::String(lua.create_string(field)?),
        });
        if values.len() > MAX_RESULTS {
            return Err(failure(lua, "too many results"));
        }
    }
    values.push_back(lua.pack(end + 1)?);
    Ok(values)
}
