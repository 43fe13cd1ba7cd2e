//! The hash commands.

use bytes::Bytes;

use super::{
    args::{SYNTAX, integer, word, wrong_arity},
    picks::Picks,
    scan::{self, ScanOptions},
};
use crate::{
    data::{Keyspace, Result, layout::HASH_BITS, refuse},
    resp::Reply,
};

fn field(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Option<Bytes>> {
    let hash = space.entry(&args[1])?.hash()?;
    space.field(&hash, &args[2])
}

fn all(space: &mut Keyspace<'_>, key: &Bytes) -> Result<impl Iterator<Item = (Bytes, Bytes)> + use<>> {
    let hash = space.entry(key)?.hash()?;
    Ok(if hash.fields == 0 { Vec::new() } else { space.scan_fields(&hash, 0, usize::MAX)?.0 }.into_iter())
}

pub fn hset(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    if !args.len().is_multiple_of(2) {
        return refuse(wrong_arity(&word(&args[0])));
    }
    let mut entry = space.entry(&args[1])?;
    let fields: Vec<_> = args[2..]
        .as_chunks()
        .0
        .iter()
        .map(|[field, value]| (field.clone(), value.clone(), Some(0)))
        .collect();
    Ok(space.put_fields(&mut entry, &fields)?.into())
}

pub fn hmset(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    hset(space, args).map(|_| Reply::OK)
}

pub fn hsetnx(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    if field(space, args)?.is_some() { Ok(false.into()) } else { hset(space, args) }
}

pub fn hget(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    Ok(field(space, args)?.into())
}

pub fn hexists(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    Ok(field(space, args)?.is_some().into())
}

pub fn hstrlen(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    Ok(field(space, args)?.map_or(0, |value| value.len()).into())
}

pub fn hmget(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let hash = space.entry(&args[1])?.hash()?;
    args[2..]
        .iter()
        .map(|field| space.field(&hash, field).map(Reply::from))
        .collect::<Result<_>>()
        .map(Reply::Array)
}

pub fn hdel(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let mut entry = space.entry(&args[1])?;
    Ok(space.remove_fields(&mut entry, &args[2..])?.into())
}

pub fn hlen(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let hash = space.entry(&args[1])?.hash()?;
    Ok(space.field_count(&hash)?.into())
}

pub fn hgetall(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    Ok(Reply::Map(all(space, &args[1])?.flat_map(|(field, value)| [field.into(), value.into()]).collect()))
}

pub fn hkeys(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    Ok(Reply::Array(all(space, &args[1])?.map(|(field, _)| field.into()).collect()))
}

pub fn hvals(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    Ok(Reply::Array(all(space, &args[1])?.map(|(_, value)| value.into()).collect()))
}

pub fn hscan(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let cursor = scan::cursor(&args[2])?;
    let hash = space.entry(&args[1])?.hash()?;
    if hash.fields == 0 {
        return Ok(scan::page(None, Vec::new()));
    }
    let options = ScanOptions::parse(&args[3..], Some("hash"))?;
    let (from, count) = if scan::is_one_page(space, hash.fields, hash.bytes) {
        (0, usize::MAX)
    } else {
        (cursor, options.count)
    };
    let (fields, next) = space.scan_fields(&hash, from, count)?;
    let matching = fields.into_iter().filter(|(field, _)| options.matches(field));
    let items = matching
        .flat_map(|(field, value)| [field, value].into_iter().take(if options.values { 2 } else { 1 }));
    Ok(scan::page(next, items.map(Reply::from).collect()))
}

pub fn hgetdel(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    if word(&args[2]) != "fields" {
        return refuse(SYNTAX);
    }
    if integer(&args[3])? != args.len() as i64 - 4 {
        return refuse("ERR numfields should be greater than 0 and match the provided number of fields");
    }
    let mut entry = space.entry(&args[1])?;
    let (hash, mut seen) = (entry.hash()?, std::collections::BTreeSet::new());
    let values = args[4..].iter().map(|field| Ok(space.field(&hash, field)?.filter(|_| seen.insert(field))));
    let values = values.collect::<Result<Vec<_>>>()?;
    space.remove_fields(&mut entry, &args[4..])?;
    Ok(Reply::array(values))
}

/// A hash has no ranks. From a large one, each pick is one of the few fields that follow a random position.
pub fn hrandfield(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    const SAMPLE: usize = 16;
    let picks = Picks::parse(&args[2..], Some("withvalues"))?;
    let hash = space.entry(&args[1])?.hash()?;
    let mut picked = Vec::new();
    if space.field_count(&hash)? <= picks.count.saturating_mul(SAMPLE as u64).max(scan::SMALL) {
        let fields: Vec<_> = all(space, &args[1])?.collect();
        for rank in picks.ranks(space, fields.len() as u64)? {
            let (field, value) = &fields[rank as usize];
            space.count_reply_bytes((field.len() + value.len()) as u64)?;
            picked.push((field.clone(), Reply::from(value.clone())));
        }
        return Ok(picks.reply(picked));
    }
    let mut seen = std::collections::BTreeSet::new();
    while (picked.len() as u64) < picks.count {
        let (from, counted) = (space.random(1 << HASH_BITS), space.reply_bytes);
        let (mut sample, next) = space.scan_fields(&hash, from, SAMPLE)?;
        if next.is_none() {
            sample.extend(space.scan_fields(&hash, 0, SAMPLE.saturating_sub(sample.len()).max(1))?.0);
        }
        let (field, value) = sample.swap_remove(space.random(sample.len() as u64) as usize);
        space.reply_bytes = counted;
        if picks.may_repeat || seen.insert(field.clone()) {
            space.count_reply_bytes((field.len() + value.len()) as u64)?;
            picked.push((field, value.into()));
        }
    }
    Ok(picks.reply(picked))
}
