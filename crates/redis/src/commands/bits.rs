//! The commands that treat a string as an array of bits. Bit 0 is the highest bit of the first byte.

use std::ops::Range;

use bytes::Bytes;
use shardwright_rows::Level;

use super::args::{SYNTAX, choice, integer, ranks, word};
use crate::{
    data::{Entry, Keyspace, Result, refuse},
    limits::{MAX_COMMAND_BYTES, MAX_VALUE_BYTES, max_string_bytes},
    resp::{self, Reply},
};

pub(super) const BAD_OFFSET: &str = "ERR bit offset is not an integer or out of range";

pub(super) fn offset_within_limit(level: Level, offset: Option<i64>) -> Result<usize> {
    Ok(offset
        .and_then(|it| usize::try_from(it).ok())
        .filter(|it| it / 8 < max_string_bytes(level))
        .ok_or(BAD_OFFSET)?)
}

/// The byte that a bit offset falls in, and the bit's mask within it.
fn locate(level: Level, offset: &[u8]) -> Result<(usize, u8)> {
    let offset = offset_within_limit(level, resp::integer(offset))?;
    Ok((offset / 8, 0x80 >> (offset % 8)))
}

/// Gives `None` past the end of the string.
fn byte_at(space: &mut Keyspace<'_>, entry: &Entry, index: usize) -> Result<Option<u8>> {
    if index >= entry.text_len()?.unwrap_or(0) {
        return Ok(None);
    }
    Ok(space.text_range(entry, index..index + 1)?.first().copied())
}

pub fn getbit(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (index, mask) = locate(space.level(), &args[2])?;
    let entry = space.entry(&args[1])?;
    Ok((byte_at(space, &entry, index)?.unwrap_or(0) & mask != 0).into())
}

pub fn setbit(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (index, mask) = locate(space.level(), &args[2])?;
    let bit = match resp::integer(&args[3]) {
        Some(0) => 0,
        Some(1) => mask,
        _ => return refuse("ERR bit is not an integer or out of range"),
    };
    let mut entry = space.entry(&args[1])?;
    let old = byte_at(space, &entry, index)?;
    let new = (old.unwrap_or(0) & !mask) | bit;
    if old != Some(new) {
        space.write_text(&mut entry, index, &[new])?;
    }
    Ok((old.unwrap_or(0) & mask != 0).into())
}

/// The first and last index of a range, and whether they count bits and not bytes.
type Span = (i64, i64, bool);

fn span(args: &[Bytes]) -> Result<Span> {
    if args.len() > 3 {
        return refuse(SYNTAX);
    }
    let index = |place: usize, default| args.get(place).map_or(Ok(default), |arg| integer(arg));
    Ok((index(0, 0)?, index(1, -1)?, args.get(2).map_or(Ok(false), |unit| choice(unit, ["byte", "bit"]))?))
}

/// The bits of its string that a range covers.
fn bits_of(entry: &Entry, (first, last, in_bits): Span) -> Result<Range<u64>> {
    let unit = if in_bits { 1 } else { 8 };
    let len = entry.text_len()?.unwrap_or(0) as u64 * 8 / unit;
    // An end that is before the start of the string counts as its first place.
    let places = ranks(first, last.max(-(len as i64)), len);
    Ok(places.start * unit..places.end * unit)
}

/// Splits `bits` into parts that are small enough to be read at once.
fn parts(bits: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    const BITS: usize = 8 * MAX_VALUE_BYTES;
    bits.clone().step_by(BITS).map(move |start| start..bits.end.min(start + BITS as u64))
}

/// The bytes that `bits` touch, with their other bits set to `outside`.
fn read_bits(space: &mut Keyspace<'_>, entry: &Entry, bits: &Range<u64>, outside: bool) -> Result<Vec<u8>> {
    let counted = space.reply_bytes;
    let mut bytes = space.text_range(entry, bits.start as usize / 8..bits.end.div_ceil(8) as usize)?.to_vec();
    let edges = [
        (0, !(0xff >> (bits.start % 8))),
        (bytes.len() - 1, !(0xff << (bits.end.next_multiple_of(8) - bits.end))),
    ];
    for (place, mask) in edges {
        bytes[place] = if outside { bytes[place] | mask } else { bytes[place] & !mask };
    }
    uncount(space, counted);
    Ok(bytes)
}

/// What was read since `counted` is no part of the reply. Release 0.2 counts it all the same.
fn uncount(space: &mut Keyspace<'_>, counted: usize) {
    if space.level() >= Level::THREE {
        space.reply_bytes = counted;
    }
}

pub fn bitcount(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let span @ (first, last, _) = span(&args[2..])?;
    let entry = space.entry(&args[1])?;
    let mut ones = 0;
    for part in parts(bits_of(&entry, span)?) {
        ones += read_bits(space, &entry, &part, false)?
            .iter()
            .map(|byte| u64::from(byte.count_ones()))
            .sum::<u64>();
    }
    let is_backward = first < 0 && last < first;
    Ok(if is_backward { 0 } else { ones }.into())
}

pub fn bitpos(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let wanted = match integer(&args[2])? {
        bit @ (0 | 1) => bit == 1,
        _ => return refuse("ERR The bit argument must be 1 or 0."),
    };
    // Of two mistakes, Valkey names the unit before the end.
    if let ([_, _, _, start, _, unit], false) = (args, space.is_replay) {
        integer(start).and(super::args::choice(unit, ["byte", "bit"]))?;
    }
    let span = span(&args[3..])?;
    let entry = space.entry(&args[1])?;
    if entry.text_len()?.is_none() {
        return Ok(Reply::Integer(if wanted { -1 } else { 0 }));
    }
    let bits = bits_of(&entry, span)?;
    for part in parts(bits.clone()) {
        let bytes = read_bits(space, &entry, &part, !wanted)?.into_iter();
        let mut matches = (part.start / 8..).zip(bytes.map(|byte| if wanted { byte } else { !byte }));
        if let Some((place, byte)) = matches.find(|&(_, byte)| byte != 0) {
            return Ok((place * 8 + u64::from(byte.leading_zeros())).into());
        }
    }
    // With no end given, the string counts as padded with zeros.
    Ok(if !wanted && args.len() < 5 && !bits.is_empty() { bits.end.into() } else { Reply::Integer(-1) })
}

pub fn bitop(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let name = word(&args[1]);
    let combine: fn(u8, u8) -> u8 = match name.as_str() {
        "and" => |a, b| a & b,
        "or" => |a, b| a | b,
        "xor" => |a, b| a ^ b,
        "not" if args.len() == 4 => |a, _| a,
        "not" => return refuse("ERR BITOP NOT must be called with a single source key."),
        _ => return refuse(SYNTAX),
    };
    let mut result = None::<Vec<u8>>;
    for key in &args[3..] {
        let entry = space.entry(key)?;
        if entry.text_len()? > Some(MAX_COMMAND_BYTES) {
            return refuse("ERR a string is larger than BITOP's limit of 64 MiB");
        }
        let counted = space.reply_bytes;
        let mut bytes = Vec::from(space.text(&entry)?.unwrap_or_default());
        uncount(space, counted);
        if let Some(earlier) = result {
            bytes.resize(bytes.len().max(earlier.len()), 0);
            bytes
                .iter_mut()
                .zip(earlier.into_iter().chain(std::iter::repeat(0)))
                .for_each(|(a, b)| *a = combine(*a, b));
        }
        result = Some(bytes);
    }
    let result: Bytes =
        result.into_iter().flatten().map(|byte| if name == "not" { !byte } else { byte }).collect();
    let (mut entry, len) = (space.entry(&args[2])?, result.len());
    match len {
        0 => drop(space.remove(&mut entry)?),
        _ => space.set_text(&mut entry, result, 0)?,
    }
    Ok(len.into())
}
