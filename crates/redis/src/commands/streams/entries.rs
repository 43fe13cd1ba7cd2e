//! Adding, listing, deleting and trimming a stream's entries.

use bytes::Bytes;
use prost::Message;
use shardwright_rows::Level;

use super::ids::{self, entries_reply};
use crate::{
    commands::args::{NO_SUCH_KEY, SYNTAX, integer, word, wrong_arity},
    data::{
        Keyspace, Result, refuse,
        stream::{Id, Stream},
    },
    pb::{Item, stream::Entry},
    resp::Reply,
};

/// An approximate trim removes a multiple of this many entries, as Redis's does with nodes of the default size.
const TRIM_STEP: u64 = 100;

#[derive(Clone, Copy)]
enum Keep {
    Newest(u64),
    From(Id),
}

#[derive(Default)]
struct Options {
    keep: Option<Keep>,
    is_approximate: bool,
    limit: Option<u64>,
    must_exist: bool,
}

impl Options {
    /// For XADD, it stops at the id. Gives the arguments from there on.
    fn parse(mut args: &[Bytes], is_add: bool) -> Result<(Self, &[Bytes])> {
        let mut options = Self::default();
        let unsigned = |arg, name| {
            u64::try_from(integer(arg)?).or_else(|_| refuse(format!("ERR The {name} argument must be >= 0.")))
        };
        while let [option, rest @ ..] = args {
            args = match (word(option).as_str(), rest) {
                (kind @ ("maxlen" | "minid"), [sign, after @ ..]) => {
                    if options.keep.is_some() {
                        return refuse(
                            "ERR syntax error, MAXLEN and MINID options at the same time are not compatible",
                        );
                    }
                    let has_sign = !after.is_empty() && matches!(&sign[..], b"~" | b"=");
                    let (threshold, rest) = (&rest[usize::from(has_sign)], &after[usize::from(has_sign)..]);
                    options.is_approximate = has_sign && **sign == *b"~";
                    options.keep = Some(match kind {
                        "maxlen" => Keep::Newest(unsigned(threshold, "MAXLEN")?),
                        _ => Keep::From(ids::exact(threshold)?),
                    });
                    rest
                }
                ("limit", [limit, rest @ ..]) => {
                    options.limit = Some(unsigned(limit, "LIMIT")?);
                    rest
                }
                ("nomkstream", _) if is_add => {
                    options.must_exist = true;
                    rest
                }
                _ if is_add => break,
                _ => return refuse(SYNTAX),
            };
        }
        Ok((options, args))
    }

    fn check(&self, is_add: bool) -> Result<()> {
        match self {
            Self { keep: None, limit: Some(1..), .. } => {
                refuse("ERR syntax error, LIMIT cannot be used without specifying a trimming strategy")
            }
            Self { keep: None, .. } if !is_add => {
                refuse("ERR syntax error, XTRIM must be called with a trimming strategy")
            }
            Self { limit: Some(_), is_approximate: false, .. } => {
                refuse("ERR syntax error, LIMIT cannot be used without the special ~ option")
            }
            _ => Ok(()),
        }
    }

    fn trim(&self, space: &mut Keyspace<'_>, stream: &mut Stream) -> Result<u64> {
        let len = stream.entries.len;
        let mut count = match self.keep {
            None => 0,
            Some(Keep::Newest(kept)) => len.saturating_sub(kept),
            Some(Keep::From(id)) => space.count_before(&stream.entries, &id.key())?,
        };
        if self.is_approximate {
            let limit = self.limit.map_or(100 * TRIM_STEP, |limit| if limit == 0 { u64::MAX } else { limit });
            count = match count.min(limit) {
                // A step is due, and would never fit under this limit.
                most if most < TRIM_STEP && count >= TRIM_STEP && space.level() >= Level::THREE => most,
                most if most == len => most,
                most => most - most % TRIM_STEP,
            };
        }
        space.splice(&mut stream.entries, 0..count, Vec::new())?;
        Ok(count)
    }
}

pub fn xadd(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (options, rest) = Options::parse(&args[2..], true)?;
    // The id that was asked for, and whether its sequence number was.
    let asked = match rest.first().map(|id| (&id[..], id.strip_suffix(b"-*"))) {
        None | Some((b"*", _)) => None,
        Some((_, Some(millis))) if !millis.contains(&b'-') => Some((ids::exact(millis)?, false)),
        Some((id, _)) => Some((ids::exact(id)?, true)),
    };
    options.check(true)?;
    if rest.len() < 3 || rest.len().is_multiple_of(2) {
        return refuse(wrong_arity("xadd"));
    }
    if asked == Some((Id(0), true)) {
        return refuse("ERR The ID specified in XADD must be greater than 0-0");
    }
    let mut entry = space.entry(&args[1])?;
    let stream = entry.stream()?;
    if stream.is_none() && options.must_exist {
        return Ok(Reply::Null);
    }
    let last = stream.as_ref().map_or(Id(0), |stream| stream.last_id);
    let next =
        last.next().ok_or("ERR The stream has exhausted the last possible ID, unable to add more items")?;
    let id = match asked {
        None => next.max(Id::new(space.now, 0)),
        Some((id, false)) if id.millis() == next.millis() => next,
        Some((id, _)) if id >= next => id,
        _ => {
            return refuse(
                "ERR The ID specified in XADD is equal or smaller than the target stream top item",
            );
        }
    };
    let mut stream = stream.map_or_else(|| space.new_stream(), Ok)?;
    let (end, fields) = (stream.entries.len, Entry { fields: rest[1..].to_vec() });
    space.splice(&mut stream.entries, end..end, vec![Item::new(id.key(), fields.encode_to_vec())])?;
    (stream.last_id, stream.entries_added) = (id, stream.entries_added + 1);
    options.trim(space, &mut stream)?;
    space.save_stream(&mut entry, &stream)?;
    Ok(id.into())
}

pub fn xtrim(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (options, _) = Options::parse(&args[2..], false)?;
    options.check(false)?;
    let mut entry = space.entry(&args[1])?;
    let Some(mut stream) = entry.stream()? else { return Ok(Reply::Integer(0)) };
    let removed = options.trim(space, &mut stream)?;
    space.save_stream(&mut entry, &stream)?;
    Ok(removed.into())
}

pub fn xdel(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let mut entry = space.entry(&args[1])?;
    let Some(mut stream) = entry.stream()? else { return Ok(Reply::Integer(0)) };
    let before = stream.entries.len;
    for id in args[2..].iter().map(|id| ids::exact(id)).collect::<Result<Vec<_>>>()? {
        if space.delete(&mut stream.entries, id.key())? {
            stream.max_deleted_id = stream.max_deleted_id.max(id);
        }
    }
    space.save_stream(&mut entry, &stream)?;
    Ok((before - stream.entries.len).into())
}

pub fn xlen(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    Ok(space.entry(&args[1])?.stream()?.map_or(0, |stream| stream.entries.len).into())
}

pub fn xrange<const BACKWARD: bool>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (first, last) =
        (ids::first(&args[2 + usize::from(BACKWARD)])?, ids::last(&args[3 - usize::from(BACKWARD)])?);
    let mut count = u64::MAX;
    for option in args[4..].chunks(2) {
        match option {
            [name, value] if word(name) == "count" => count = integer(value)?.max(0) as u64,
            _ => return refuse(SYNTAX),
        }
    }
    let Some(stream) = space.entry(&args[1])?.stream()? else { return Ok(Reply::Array(Vec::new())) };
    if count == 0 {
        return Ok(Reply::NullArray);
    }
    let all = space.ranks_of(&stream.entries, first, last)?;
    let count = count.min(all.end - all.start);
    let start = if BACKWARD { all.end - count } else { all.start };
    entries_reply(space.items(&stream.entries, start..start + count, BACKWARD)?)
}

pub fn xsetid(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let id = ids::exact(&args[2])?;
    let (mut added, mut max_deleted) = (None, Id(0));
    for option in args[3..].chunks(2) {
        match (word(&option[0]).as_str(), option.get(1)) {
            ("entriesadded", Some(value)) => {
                added = Some(u64::try_from(integer(value)?).or(Err("ERR entries_added must be positive"))?);
            }
            ("maxdeletedid", Some(value)) => max_deleted = ids::exact(value)?,
            _ => return refuse(SYNTAX),
        }
        if id < max_deleted {
            return refuse(
                "ERR The ID specified in XSETID is smaller than the provided max_deleted_entry_id",
            );
        }
    }
    let mut entry = space.entry(&args[1])?;
    let mut stream = entry.stream()?.ok_or(NO_SUCH_KEY)?;
    if id < stream.max_deleted_id {
        return refuse("ERR The ID specified in XSETID is smaller than current max_deleted_entry_id");
    }
    if space.id_at(&stream.entries, stream.entries.len.saturating_sub(1))? > Some(id) {
        return refuse("ERR The ID specified in XSETID is smaller than the target stream top item");
    }
    if added.is_some_and(|added| added < stream.entries.len) {
        return refuse("ERR The entries_added specified in XSETID is smaller than the target stream length");
    }
    (stream.last_id, stream.entries_added) = (id, added.unwrap_or(stream.entries_added));
    if max_deleted != Id(0) {
        stream.max_deleted_id = max_deleted;
    }
    space.save_stream(&mut entry, &stream)?;
    Ok(Reply::OK)
}
