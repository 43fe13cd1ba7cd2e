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
/// It fits in the processor's cache, and a search reads little past what it finds.
const PART_BYTES: usize = 64 << 10;
const BLOCK_BYTES: usize = 32;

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

fn span(space: &Keyspace<'_>, args: &[Bytes]) -> Result<Span> {
    if args.len() > 3 {
        return refuse(SYNTAX);
    }
    // Of two mistakes, Valkey names the unit before the end.
    if let ([start, _, unit], false) = (args, space.is_replay) {
        integer(start).and(choice(unit, ["byte", "bit"]))?;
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

/// Splits `bits` into parts that are read one at a time. Release 0.2 reads them all at once, and counts that toward its limits.
fn parts(level: Level, bits: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let step = 8 * if level < Level::THREE { MAX_VALUE_BYTES } else { PART_BYTES } as u64;
    // They start where the string's rows do, so that no row is read twice.
    let part = move |number| bits.start.max(number * step)..bits.end.min((number + 1) * step);
    (bits.start / step..bits.end.div_ceil(step)).map(part).filter(|part| !part.is_empty())
}

/// The bytes that `bits` touch, with their other bits set to `outside`.
fn read_bits(space: &mut Keyspace<'_>, entry: &Entry, bits: &Range<u64>, outside: bool) -> Result<Vec<u8>> {
    let counted = space.reply_bytes;
    let mut bytes =
        Vec::from(space.text_range(entry, bits.start as usize / 8..bits.end.div_ceil(8) as usize)?);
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
    let span @ (first, last, _) = span(space, &args[2..])?;
    let entry = space.entry(&args[1])?;
    let mut ones = 0;
    for part in parts(space.level(), bits_of(&entry, span)?) {
        let bytes = read_bits(space, &entry, &part, false)?;
        let (words, rest) = bytes.as_chunks();
        ones += words.iter().map(|word| u64::from(u64::from_ne_bytes(*word).count_ones())).sum::<u64>();
        ones += rest.iter().map(|byte| u64::from(byte.count_ones())).sum::<u64>();
    }
    let is_backward = first < 0 && last < first;
    Ok(if is_backward { 0 } else { ones }.into())
}

pub fn bitpos(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let wanted = match integer(&args[2])? {
        bit @ (0 | 1) => bit == 1,
        _ => return refuse("ERR The bit argument must be 1 or 0."),
    };
    let span = span(space, &args[3..])?;
    let entry = space.entry(&args[1])?;
    if entry.text_len()?.is_none() {
        return Ok(Reply::Integer(if wanted { -1 } else { 0 }));
    }
    let bits = bits_of(&entry, span)?;
    let unwanted = if wanted { 0 } else { u8::MAX };
    for part in parts(space.level(), bits.clone()) {
        let bytes = read_bits(space, &entry, &part, !wanted)?;
        // Whole blocks first, which is many times quicker.
        let passed =
            BLOCK_BYTES * bytes.as_chunks().0.iter().take_while(|it| **it == [unwanted; BLOCK_BYTES]).count();
        let mut rest = (part.start / 8 + passed as u64..).zip(&bytes[passed..]);
        if let Some((place, byte)) = rest.find(|(_, byte)| **byte != unwanted) {
            return Ok((place * 8 + u64::from((byte ^ unwanted).leading_zeros())).into());
        }
    }
    // With no end given, the string counts as padded with zeros.
    Ok(if !wanted && args.len() < 5 && !bits.is_empty() { bits.end.into() } else { Reply::Integer(-1) })
}

/// The shorter of the two counts as padded with zeros.
fn combine(result: &mut Vec<u8>, other: &[u8], operation: impl Fn(u8, u8) -> u8) {
    result.resize(result.len().max(other.len()), 0);
    let (shared, rest) = result.split_at_mut(other.len());
    shared.iter_mut().zip(other).for_each(|(a, b)| *a = operation(*a, *b));
    rest.iter_mut().for_each(|a| *a = operation(*a, 0));
}

pub fn bitop(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let name = word(&args[1]);
    let add: fn(&mut Vec<u8>, &[u8]) = match name.as_str() {
        "and" => |result, other| combine(result, other, |a, b| a & b),
        "or" => |result, other| combine(result, other, |a, b| a | b),
        "xor" => |result, other| combine(result, other, |a, b| a ^ b),
        "not" if args.len() == 4 => |_, _| {},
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
        let text = space.text(&entry)?.unwrap_or_default();
        uncount(space, counted);
        match &mut result {
            Some(result) => add(result, &text),
            None => result = Some(text.into()),
        }
    }
    let mut result = result.unwrap_or_default();
    if name == "not" {
        result.iter_mut().for_each(|byte| *byte = !*byte);
    }
    let (mut entry, len) = (space.entry(&args[2])?, result.len());
    match len {
        0 => drop(space.remove(&mut entry)?),
        _ => space.set_text(&mut entry, result.into(), 0)?,
    }
    Ok(len.into())
}
