//! The commands that take a key of any type.

use bytes::Bytes;

use super::args::{NO_SUCH_KEY, SYNTAX, excerpt, integer, invalid_expiry, word};
use crate::{
    data::{DATABASES, Entry, Keyspace, Result, refuse},
    pb::record::Value,
    resp::{self, Reply},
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
        return refuse(NO_SUCH_KEY);
    }
    let renames = args[1] != args[2] && (OVERWRITE || !to.exists());
    if renames {
        space.rename(&mut from, &mut to)?;
    }
    Ok(if OVERWRITE { Reply::OK } else { renames.into() })
}

/// The options NX, XX, GT and LT, on a new deadline.
pub(super) struct Conditions([bool; 4]);

impl Conditions {
    pub fn parse(options: &[Bytes]) -> Result<Self> {
        let mut given = [false; 4];
        for option in options {
            match ["nx", "xx", "gt", "lt"].iter().position(|name| *name == word(option)) {
                Some(place) => given[place] = true,
                None => return refuse(format!("ERR Unsupported option {}", excerpt(option, 1024))),
            }
        }
        match given {
            [true, others @ ..] if others.contains(&true) => {
                refuse("ERR NX and XX, GT or LT options at the same time are not compatible")
            }
            [.., true, true] => refuse("ERR GT and LT options at the same time are not compatible"),
            _ => Ok(Self(given)),
        }
    }

    /// `old` is zero for none.
    pub fn allow(&self, old: u64, new: i64) -> bool {
        let [if_none, if_any, if_later, if_sooner] = self.0;
        match old as i64 {
            0 => !if_any && !if_later,
            old => !if_none && (!if_later || new > old) && (!if_sooner || new < old),
        }
    }
}

pub fn expire<const UNIT_MS: i64, const RELATIVE: bool>(
    space: &mut Keyspace<'_>,
    args: &[Bytes],
) -> Result<Reply> {
    let conditions = Conditions::parse(&args[3..])?;
    let base = if RELATIVE { space.now as i64 } else { 0 };
    let deadline = integer(&args[2])?.checked_mul(UNIT_MS).and_then(|millis| millis.checked_add(base));
    let deadline = deadline.ok_or_else(|| invalid_expiry(&args[0]))?;
    let mut entry = space.entry(&args[1])?;
    let allowed = conditions.allow(entry.expires_at(), deadline);
    let Some(value) = entry.value().filter(|_| allowed).cloned() else { return Ok(false.into()) };
    if deadline <= space.expiry_time() as i64 {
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

const SAME_OBJECT: &str = "ERR source and destination objects are the same";

/// The database of that number. A cluster has only 0, which is no database at all.
pub fn database(arg: &[u8], is_standalone: bool) -> Result<Option<u8>> {
    match i32::try_from(integer(arg)?) {
        Ok(0) if !is_standalone => Ok(None),
        Ok(number) if is_standalone && (0..DATABASES.into()).contains(&number) => Ok(Some(number as u8)),
        Ok(_) => refuse("ERR DB index is out of range"),
        Err(_) => {
            refuse(format!("ERR value is out of range, value must between {} and {}", i32::MIN, i32::MAX))
        }
    }
}

fn entry_in(space: &mut Keyspace<'_>, database: Option<u8>, key: &Bytes) -> Result<Entry> {
    let own = std::mem::replace(&mut space.database, database);
    let entry = space.entry(key);
    space.database = own;
    entry
}

pub fn copy(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (mut replace, mut target, mut options) = (false, space.database, args[3..].iter());
    while let Some(option) = options.next() {
        match word(option).as_str() {
            "replace" => replace = true,
            "db" => target = database(options.next().ok_or(SYNTAX)?, space.database.is_some())?,
            _ => return refuse(SYNTAX),
        }
    }
    let (from, mut to) = (space.entry(&args[1])?, entry_in(space, target, &args[2])?);
    if from.key == to.key {
        return refuse(SAME_OBJECT);
    }
    let Some(value) = from.value().filter(|_| replace || !to.exists()) else { return Ok(false.into()) };
    if value.bytes() > crate::limits::MAX_REPLY_BYTES as u64 {
        return refuse("ERR the value is larger than 256 MiB, which is the limit for COPY");
    }
    let value = space.duplicate(value.clone())?;
    space.store(&mut to, value, from.expires_at())?;
    Ok(true.into())
}

pub fn move_key(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let target = database(&args[2], space.database.is_some())?;
    let (mut from, mut to) = (space.entry(&args[1])?, entry_in(space, target, &args[1])?);
    if from.key == to.key {
        return refuse(SAME_OBJECT);
    }
    let moves = from.exists() && !to.exists();
    if moves {
        space.rename(&mut from, &mut to)?;
    }
    Ok(moves.into())
}

/// What OBJECT ENCODING answers in a log of feature level 2, where ONCE stores it.
fn logged_encoding(value: &Value) -> &'static str {
    let is_small = |len: u64| len <= 128 && value.bytes() <= 64 * len;
    match value {
        Value::Text(text) if resp::integer(text).is_some() => "int",
        Value::Text(text) if text.len() <= 44 => "embstr",
        Value::Text(_) | Value::LongText(_) => "raw",
        Value::List(list) if list.bytes > 8 << 10 => "quicklist",
        Value::Hash(hash) if !is_small(hash.fields) => "hashtable",
        Value::Set(set) if !is_small(set.len) => "hashtable",
        Value::SortedSet(set) if !is_small(set.len) => "skiplist",
        Value::Stream(_) => "stream",
        _ => "listpack",
    }
}

pub fn object(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let entry = space.entry(&args[2])?;
    let Some(value) = entry.value() else { return Ok(Reply::Null) };
    match word(&args[1]).as_str() {
        "encoding" if space.is_replay => Ok(logged_encoding(value).into()),
        "encoding" => Ok(if entry.is_inline() { "inline" } else { "paged" }.into()),
        "refcount" => Ok(Reply::Integer(1)),
        "idletime" if space.is_replay => Ok(Reply::Integer(0)),
        "idletime" => refuse(
            "ERR OBJECT IDLETIME is not supported: nothing is evicted, so no key's last use is recorded",
        ),
        _ => refuse(
            "ERR An LFU maxmemory policy is not selected, access frequency not tracked. Please note that when switching \
             between policies at runtime LRU and LFU data will take some time to adjust.",
        ),
    }
}

/// `MEMORY USAGE` gives the bytes of the key and its value, before compression.
pub fn memory(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let key = &args[2];
    for option in args[3..].chunks(2) {
        if !matches!(option, [name, samples] if word(name) == "samples" && integer(samples)? >= 0) {
            return refuse(SYNTAX);
        }
    }
    Ok(space.entry(key)?.value().map_or(Reply::Null, |value| (key.len() as u64 + value.bytes()).into()))
}
