//! The hash commands.

use bytes::Bytes;

use super::{
    args::{word, wrong_arity},
    scan::{self, ScanOptions},
};
use crate::{
    data::{Keyspace, Result, refuse},
    resp::Reply,
};

/// As in Redis, HSCAN gives a hash this small all at once.
const SMALL_HASH_FIELDS: u64 = 128;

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
    Ok(space.set_fields(&mut entry, &args[2..])?.into())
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
    Ok(space.entry(&args[1])?.hash()?.fields.into())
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
    let options = ScanOptions::parse(&args[3..], true)?;
    let (from, count) =
        if hash.fields <= SMALL_HASH_FIELDS { (0, usize::MAX) } else { (cursor, options.count) };
    let (fields, next) = space.scan_fields(&hash, from, count)?;
    let matching = fields.into_iter().filter(|(field, _)| options.matches(field));
    let items = matching
        .flat_map(|(field, value)| [field, value].into_iter().take(if options.values { 2 } else { 1 }));
    Ok(scan::page(next, items.map(Reply::from).collect()))
}
