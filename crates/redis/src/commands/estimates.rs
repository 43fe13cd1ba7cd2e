//! The HyperLogLog commands.

use bytes::Bytes;

use crate::{
    data::{Entry, Keyspace, Result, refuse},
    hyperloglog::{Flaw, HyperLogLog, MAX_BYTES, has_counted},
    resp::Reply,
};

/// What going over all the registers counts for.
const WORK: u64 = 32;

fn read(space: &mut Keyspace<'_>, entry: &Entry) -> Result<Option<Bytes>> {
    let Some(length) = entry.text_len()? else { return Ok(None) };
    space.spend(WORK)?;
    space.text_range(entry, 0..length.min(MAX_BYTES + 1)).map(Some)
}

fn decode(text: Option<Bytes>) -> Result<HyperLogLog> {
    let Some(text) = text else { return Ok(HyperLogLog::default()) };
    match HyperLogLog::decode(&text) {
        Ok(sketch) => Ok(sketch),
        Err(Flaw::NotOne) => refuse("WRONGTYPE Key is not a valid HyperLogLog string value."),
        Err(Flaw::Corrupt) => refuse("INVALIDOBJ Corrupted HLL object detected"),
    }
}

fn write(space: &mut Keyspace<'_>, entry: &mut Entry, sketch: &HyperLogLog) -> Result<()> {
    space.set_text(entry, sketch.encode().into(), entry.expires_at())
}

fn union(space: &mut Keyspace<'_>, keys: &[Bytes]) -> Result<HyperLogLog> {
    let mut all = HyperLogLog::default();
    for key in keys {
        let entry = space.entry(key)?;
        all.merge(&decode(read(space, &entry)?)?);
    }
    Ok(all)
}

pub fn pfadd(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let mut entry = space.entry(&args[1])?;
    let (text, elements) = (read(space, &entry)?, &args[2..]);
    // With no element, only decoding would find that the key holds something else.
    if let (Some(text), [_, ..]) = (&text, elements)
        && elements.iter().all(|element| has_counted(text, element))
    {
        return Ok(false.into());
    }
    let mut sketch = decode(text)?;
    let has_changed = elements.iter().filter(|element| sketch.add(element)).count() > 0 || !entry.exists();
    if has_changed {
        write(space, &mut entry, &sketch)?;
    }
    Ok(has_changed.into())
}

pub fn pfcount(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    Ok(union(space, &args[1..])?.count().into())
}

pub fn pfmerge(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (all, mut entry) = (union(space, &args[1..])?, space.entry(&args[1])?);
    write(space, &mut entry, &all).map(|()| Reply::OK)
}
