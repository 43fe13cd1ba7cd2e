//! The string commands.

use bytes::Bytes;

use super::args::{SYNTAX, at_least, integer, invalid_expiry, word, wrong_arity};
use crate::{
    data::{Entry, Keyspace, Result, refuse},
    resp::Reply,
};

#[derive(Clone, Copy, PartialEq)]
enum Condition<'a> {
    Absent,
    Present,
    Equal(&'a Bytes),
}

#[derive(Clone, Copy, PartialEq)]
enum Expiry<'a> {
    Keep,
    Persist,
    At { amount: &'a Bytes, unit_ms: i64, relative: bool },
}

/// The options of SET and GETEX.
#[derive(Default)]
struct Options<'a> {
    condition: Option<Condition<'a>>,
    expiry: Option<Expiry<'a>>,
    get: bool,
}

impl<'a> Options<'a> {
    /// An option may be repeated, but not contradicted.
    fn parse(args: &'a [Bytes], is_set: bool) -> Result<Self> {
        let mut options = Self::default();
        let mut args = args.iter();
        let mut expiry_word = None;
        while let Some(arg) = args.next() {
            let name = word(arg);
            let mut at = |unit_ms, relative| {
                args.next().map(|amount| Expiry::At { amount, unit_ms, relative }).ok_or(SYNTAX)
            };
            let expiry = match (name.as_str(), is_set, options.condition) {
                ("ex", ..) => Some(at(1000, true)?),
                ("px", ..) => Some(at(1, true)?),
                ("exat", ..) => Some(at(1000, false)?),
                ("pxat", ..) => Some(at(1, false)?),
                ("keepttl", true, _) => Some(Expiry::Keep),
                ("persist", false, _) => Some(Expiry::Persist),
                (name, true, condition) => {
                    match (name, condition) {
                        ("get", _) => options.get = true,
                        ("nx", None | Some(Condition::Absent)) => options.condition = Some(Condition::Absent),
                        ("xx", None | Some(Condition::Present)) => {
                            options.condition = Some(Condition::Present)
                        }
                        ("ifeq", None) => {
                            options.condition = Some(Condition::Equal(args.next().ok_or(SYNTAX)?))
                        }
                        _ => return refuse(SYNTAX),
                    }
                    None
                }
                _ => return refuse(SYNTAX),
            };
            if expiry.is_some() && *expiry_word.get_or_insert_with(|| name.clone()) != name {
                return refuse(SYNTAX);
            }
            options.expiry = expiry.or(options.expiry);
        }
        Ok(options)
    }

    /// The deadline that was asked for, if one was.
    fn deadline(&self, now: u64, command: &[u8]) -> Result<Option<u64>> {
        let Some(Expiry::At { amount, unit_ms, relative }) = self.expiry else { return Ok(None) };
        let millis = Some(integer(amount)?)
            .filter(|&amount| amount > 0)
            .and_then(|amount| amount.checked_mul(unit_ms));
        let deadline = millis.and_then(|millis| millis.checked_add(if relative { now as i64 } else { 0 }));
        Ok(Some(deadline.ok_or_else(|| invalid_expiry(command))? as u64))
    }
}

fn set_with(
    space: &mut Keyspace<'_>,
    command: &[u8],
    key: &Bytes,
    value: &Bytes,
    options: &Options<'_>,
) -> Result<Reply> {
    let deadline = options.deadline(space.now, command)?;
    let mut entry = space.entry(key)?;
    let old = if options.get { Some(space.text(&entry)?) } else { None };
    let allowed = match options.condition {
        None => true,
        Some(Condition::Absent) => !entry.exists(),
        Some(Condition::Present) => entry.exists(),
        Some(Condition::Equal(expected)) => equals(space, &entry, expected)?,
    };
    let kept = if options.expiry == Some(Expiry::Keep) { entry.expires_at() } else { 0 };
    match deadline {
        _ if !allowed => {}
        Some(deadline) if deadline <= space.expiry_time() => drop(space.remove(&mut entry)?),
        deadline => space.set_text(&mut entry, value.clone(), deadline.unwrap_or(kept))?,
    }
    Ok(old.map_or(if allowed { Reply::OK } else { Reply::Null }, Reply::from))
}

fn equals(space: &mut Keyspace<'_>, entry: &Entry, expected: &Bytes) -> Result<bool> {
    Ok(entry.text_len()? == Some(expected.len()) && space.text(entry)?.as_ref() == Some(expected))
}

pub fn get(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let entry = space.entry(&args[1])?;
    Ok(space.text(&entry)?.into())
}

pub fn set(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    set_with(space, &args[0], &args[1], &args[2], &Options::parse(&args[3..], true)?)
}

pub fn setex<const UNIT_MS: i64>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let expiry = Some(Expiry::At { amount: &args[2], unit_ms: UNIT_MS, relative: true });
    set_with(space, &args[0], &args[1], &args[3], &Options { expiry, ..Options::default() })
}

pub fn getset(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    set_with(space, &args[0], &args[1], &args[2], &Options { get: true, ..Options::default() })
}

pub fn getdel(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let mut entry = space.entry(&args[1])?;
    let text = space.text(&entry)?;
    space.remove(&mut entry)?;
    Ok(text.into())
}

pub fn getex(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let options = Options::parse(&args[2..], false)?;
    let deadline = options.deadline(space.now, &args[0])?;
    let mut entry = space.entry(&args[1])?;
    let (Some(text), Some(value)) = (space.text(&entry)?, entry.value().cloned()) else {
        return Ok(Reply::Null);
    };
    match deadline {
        Some(deadline) if deadline <= space.expiry_time() => drop(space.remove(&mut entry)?),
        Some(deadline) => space.store(&mut entry, value, deadline)?,
        None if options.expiry.is_some() && entry.expires_at() != 0 => space.store(&mut entry, value, 0)?,
        None => {}
    }
    Ok(text.into())
}

pub fn delifeq(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let mut entry = space.entry(&args[1])?;
    Ok((equals(space, &entry, &args[2])? && space.remove(&mut entry)?).into())
}

pub fn mget(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let one = |key| {
        let entry = space.entry(key)?;
        Ok(if entry.text_len().is_ok() { space.text(&entry)?.into() } else { Reply::Null })
    };
    args[1..].iter().map(one).collect::<Result<_>>().map(Reply::Array)
}

fn pairs(args: &[Bytes]) -> Result<&[[Bytes; 2]]> {
    match args[1..].as_chunks() {
        (pairs, []) => Ok(pairs),
        _ => refuse(wrong_arity(&word(&args[0]))),
    }
}

pub fn mset(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    for [key, value] in pairs(args)? {
        let mut entry = space.entry(key)?;
        space.set_text(&mut entry, value.clone(), 0)?;
    }
    Ok(Reply::OK)
}

pub fn msetnx(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    for [key, _] in pairs(args)? {
        if space.entry(key)?.exists() {
            return Ok(false.into());
        }
    }
    mset(space, args).map(|_| true.into())
}

pub fn msetex(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let count = at_least(&args[1], 1, "ERR invalid numkeys value or out of range")?;
    let (pairs, options) = args[2..].split_at_checked((count as usize).saturating_mul(2)).ok_or(SYNTAX)?;
    let mut options = Options::parse(options, true)?;
    let condition = options.condition.take();
    if options.get || matches!(condition, Some(Condition::Equal(_))) {
        return refuse(SYNTAX);
    }
    options.deadline(space.now, &args[0])?;
    for key in pairs.iter().step_by(2) {
        let unwanted = if space.entry(key)?.exists() { Condition::Absent } else { Condition::Present };
        if condition == Some(unwanted) {
            return Ok(false.into());
        }
    }
    for [key, value] in pairs.as_chunks().0 {
        set_with(space, &args[0], key, value, &options)?;
    }
    Ok(true.into())
}

pub fn strlen(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    Ok(space.entry(&args[1])?.text_len()?.unwrap_or(0).into())
}

pub fn append(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let mut entry = space.entry(&args[1])?;
    let end = entry.text_len()?.unwrap_or(0);
    Ok(space.write_text(&mut entry, end, &args[2])?.into())
}

pub fn setrange(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let offset = usize::try_from(integer(&args[2])?).map_err(|_| "ERR offset is out of range")?;
    let mut entry = space.entry(&args[1])?;
    Ok(if args[3].is_empty() {
        entry.text_len()?.unwrap_or(0)
    } else {
        space.write_text(&mut entry, offset, &args[3])?
    }
    .into())
}

pub fn getrange(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let start = integer(&args[2])?;
    let end = integer(&args[3])?;
    let entry = space.entry(&args[1])?;
    let length = entry.text_len()?.unwrap_or(0) as i64;
    let from_start = |index: i64| if index < 0 { (length + index).max(0) } else { index };
    let first = from_start(start);
    let last = from_start(end).min(length - 1);
    let is_empty = first > last || (end < start && start < 0);
    Ok(if is_empty { Bytes::new() } else { space.text_range(&entry, first as usize..last as usize + 1)? }
        .into())
}
