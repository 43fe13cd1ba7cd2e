//! The commands that take a key of any type.

use bytes::Bytes;

use super::args::{excerpt, integer, invalid_expiry, word};
use crate::{
    data::{Keyspace, Result, refuse},
    resp::Reply,
};

pub fn del(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let one = |key| {
        let mut entry = space.entry(key)?;
        Ok(u64::from(space.remove(&mut entry)?))
    };
    args[1..].iter().map(one).sum::<Result<u64>>().map(Reply::from)
}

pub fn exists(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    args[1..]
        .iter()
        .map(|key| Ok(u64::from(space.entry(key)?.exists())))
        .sum::<Result<u64>>()
        .map(Reply::from)
}

pub fn type_of(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    Ok(Reply::Status(space.entry(&args[1])?.value().map_or("none", |value| value.type_name())))
}

pub fn rename<const OVERWRITE: bool>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let mut from = space.entry(&args[1])?;
    let mut to = space.entry(&args[2])?;
    if !from.exists() {
        return refuse("ERR no such key");
    }
    let renames = args[1] != args[2] && (OVERWRITE || !to.exists());
    if renames {
        space.rename(&mut from, &mut to)?;
    }
    Ok(if OVERWRITE { Reply::OK } else { renames.into() })
}

pub fn expire<const UNIT_MS: i64, const RELATIVE: bool>(
    space: &mut Keyspace<'_>,
    args: &[Bytes],
) -> Result<Reply> {
    let mut given = [false; 4];
    for option in &args[3..] {
        match ["nx", "xx", "gt", "lt"].iter().position(|name| *name == word(option)) {
            Some(place) => given[place] = true,
            None => return refuse(format!("ERR Unsupported option {}", excerpt(option, 1024))),
        }
    }
    let [if_none, if_any, if_later, if_sooner] = given;
    if if_none && (if_any || if_later || if_sooner) {
        return refuse("ERR NX and XX, GT or LT options at the same time are not compatible");
    }
    if if_later && if_sooner {
        return refuse("ERR GT and LT options at the same time are not compatible");
    }
    let base = if RELATIVE { space.now as i64 } else { 0 };
    let deadline = integer(&args[2])?.checked_mul(UNIT_MS).and_then(|millis| millis.checked_add(base));
    let deadline = deadline.ok_or_else(|| invalid_expiry(&args[0]))?;

    let mut entry = space.entry(&args[1])?;
    let allowed = match entry.expires_at() as i64 {
        0 => !if_any && !if_later,
        old => !if_none && (!if_later || deadline > old) && (!if_sooner || deadline < old),
    };
    let Some(value) = entry.value().filter(|_| allowed).cloned() else { return Ok(false.into()) };
    if deadline <= space.now as i64 {
        space.remove(&mut entry)?;
    } else {
        space.store(&mut entry, value, deadline as u64)?;
    }
    Ok(true.into())
}

pub fn ttl<const UNIT_MS: u64, const RELATIVE: bool>(
    space: &mut Keyspace<'_>,
    args: &[Bytes],
) -> Result<Reply> {
    let entry = space.entry(&args[1])?;
    Ok(match entry.expires_at() {
        0 => Reply::Integer(if entry.exists() { -1 } else { -2 }),
        deadline => ((deadline.saturating_sub(if RELATIVE { space.local_now } else { 0 }) + UNIT_MS / 2)
            / UNIT_MS)
            .into(),
    })
}

pub fn persist(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let mut entry = space.entry(&args[1])?;
    let Some(value) = entry.value().filter(|_| entry.expires_at() != 0).cloned() else {
        return Ok(false.into());
    };
    space.store(&mut entry, value, 0)?;
    Ok(true.into())
}
