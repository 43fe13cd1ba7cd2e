//! The commands that treat a string as an array of bits. Bit 0 is the highest bit of the first byte.

use bytes::Bytes;

use crate::{
    data::{Entry, Keyspace, Result, refuse},
    limits::MAX_VALUE_BYTES,
    resp::{self, Reply},
};

/// The byte that a bit offset falls in, and the bit's mask within it.
fn locate(offset: &[u8]) -> Result<(usize, u8)> {
    let offset = resp::integer(offset).and_then(|offset| usize::try_from(offset).ok());
    let offset = offset.filter(|offset| offset / 8 < MAX_VALUE_BYTES);
    let offset = offset.ok_or("ERR bit offset is not an integer or out of range")?;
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
    let (index, mask) = locate(&args[2])?;
    let entry = space.entry(&args[1])?;
    Ok((byte_at(space, &entry, index)?.unwrap_or(0) & mask != 0).into())
}

pub fn setbit(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (index, mask) = locate(&args[2])?;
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
