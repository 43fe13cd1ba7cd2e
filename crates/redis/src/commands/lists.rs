//! The list commands. The blocking ones answer at once here, and the server makes them wait.

use bytes::Bytes;

use super::args::{
    NO_SUCH_KEY, NOT_POSITIVE, SYNTAX, at_least, choice, integer, multi_pop, ranks, signed, timeout, word,
    wrong_arity,
};
use crate::{
    data::{Keyspace, Result, refuse},
    pb::{Item, Tree, record::Value},
    resp::Reply,
};

const ENDS: [&str; 2] = ["left", "right"];
pub const LEFT: bool = false;
pub const RIGHT: bool = true;

pub fn element(value: &Bytes) -> Item {
    Item::new(Bytes::new(), value.clone())
}

fn values(items: Vec<Item>) -> Reply {
    Reply::array(items.into_iter().map(|item| item.value))
}

fn push_to(space: &mut Keyspace<'_>, key: &Bytes, right: bool, elements: &[Bytes]) -> Result<u64> {
    let mut entry = space.entry(key)?;
    let mut list = entry.list()?;
    let mut items: Vec<_> = elements.iter().map(element).collect();
    let at = if right { list.len } else { 0 };
    if !right {
        items.reverse();
    }
    space.splice(&mut list, at..at, items)?;
    space.save(&mut entry, Value::List, list)?;
    Ok(list.len)
}

/// `None` if the key does not exist.
fn pop_from(space: &mut Keyspace<'_>, key: &Bytes, right: bool, count: u64) -> Result<Option<Vec<Item>>> {
    let mut entry = space.entry(key)?;
    let mut list = entry.list()?;
    if list.len == 0 {
        return Ok(None);
    }
    let ranks = if right { list.len.saturating_sub(count)..list.len } else { 0..count.min(list.len) };
    let items = space.items(&list, ranks.clone(), right)?;
    space.splice(&mut list, ranks, Vec::new())?;
    space.save(&mut entry, Value::List, list)?;
    Ok(Some(items))
}

fn only(items: Option<Vec<Item>>) -> Option<Bytes> {
    Some(items?.pop()?.value)
}

pub fn push<const END: bool, const CREATES: bool>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    if !CREATES && space.entry(&args[1])?.list()?.len == 0 {
        return Ok(Reply::Integer(0));
    }
    Ok(push_to(space, &args[1], END, &args[2..])?.into())
}

pub fn pop<const END: bool>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    match &args[2..] {
        [] => Ok(only(pop_from(space, &args[1], END, 1)?).into()),
        [count] => Ok(pop_from(space, &args[1], END, at_least(count, 0, NOT_POSITIVE)?)?
            .map_or(Reply::NullArray, values)),
        _ => refuse(wrong_arity(&word(&args[0]))),
    }
}

pub fn bpop<const END: bool>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    timeout(&args[args.len() - 1], space.now)?;
    for key in &args[1..args.len() - 1] {
        if let Some(value) = only(pop_from(space, key, END, 1)?) {
            return Ok(Reply::array([key.clone(), value]));
        }
    }
    Ok(Reply::NullArray)
}

pub fn lmpop<const BLOCKS: bool>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (keys, right, count) = multi_pop(&args[1 + usize::from(BLOCKS)..], ENDS)?;
    if BLOCKS {
        timeout(&args[1], space.now)?;
    }
    for key in keys {
        if let Some(items) = pop_from(space, key, right, count)? {
            return Ok(Reply::Array(vec![key.clone().into(), values(items)]));
        }
    }
    Ok(Reply::NullArray)
}

/// LMOVE, RPOPLPUSH and their blocking forms, which have one more argument.
pub fn lmove(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (from, to, rest) = match &args[3..] {
        [from, to, rest @ ..] => (choice(from, ENDS)?, choice(to, ENDS)?, rest),
        rest => (RIGHT, LEFT, rest),
    };
    rest.first().map(|limit| timeout(limit, space.now)).transpose()?;
    let mut source = space.entry(&args[1])?;
    let mut list = source.list()?;
    let rank = if from { list.len.saturating_sub(1) } else { 0 };
    let Some(item) = space.items(&list, rank..list.len.min(rank + 1), false)?.pop() else {
        return Ok(Reply::Null);
    };
    if args[1] == args[2] {
        // It keeps its deadline, even if this is its only element.
        space.splice(&mut list, rank..rank + 1, Vec::new())?;
        let at = if to { list.len } else { 0 };
        space.splice(&mut list, at..at, vec![item.clone()])?;
    } else {
        push_to(space, &args[2], to, std::slice::from_ref(&item.value))?;
        space.splice(&mut list, rank..rank + 1, Vec::new())?;
    }
    space.save(&mut source, Value::List, list)?;
    Ok(item.value.into())
}

pub fn llen(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    Ok(space.entry(&args[1])?.list()?.len.into())
}

pub fn lrange(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (first, last) = (integer(&args[2])?, integer(&args[3])?);
    let list = space.entry(&args[1])?.list()?;
    Ok(values(space.items(&list, ranks(first, last, list.len), false)?))
}

fn rank_of(index: &[u8], list: &Tree) -> Result<Option<u64>> {
    let index = integer(index)?;
    Ok(u64::try_from(if index < 0 { index + list.len as i64 } else { index })
        .ok()
        .filter(|&it| it < list.len))
}

pub fn lindex(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let list = space.entry(&args[1])?.list()?;
    let rank = if list.len == 0 { None } else { rank_of(&args[2], &list)? };
    Ok(only(rank.map(|rank| space.items(&list, rank..rank + 1, false)).transpose()?).into())
}

pub fn lset(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let mut entry = space.entry(&args[1])?;
    let mut list = Some(entry.list()?).filter(|list| list.len > 0).ok_or(NO_SUCH_KEY)?;
    let rank = rank_of(&args[2], &list)?.ok_or("ERR index out of range")?;
    space.splice(&mut list, rank..rank + 1, vec![element(&args[3])])?;
    space.save(&mut entry, Value::List, list)?;
    Ok(Reply::OK)
}

pub fn ltrim(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (first, last) = (integer(&args[2])?, integer(&args[3])?);
    let mut entry = space.entry(&args[1])?;
    let mut list = entry.list()?;
    let (kept, len) = (ranks(first, last, list.len), list.len);
    if kept.is_empty() {
        space.remove(&mut entry)?;
        return Ok(Reply::OK);
    }
    space.splice(&mut list, kept.end..len, Vec::new())?;
    space.splice(&mut list, 0..kept.start, Vec::new())?;
    space.save(&mut entry, Value::List, list)?;
    Ok(Reply::OK)
}

/// The ranks of up to `count` elements that equal `value`, among the `within` that are nearest to one end.
fn search(
    space: &Keyspace<'_>,
    list: &Tree,
    value: &[u8],
    right: bool,
    count: u64,
    within: u64,
) -> Result<Vec<u64>> {
    let ranks = if right { list.len.saturating_sub(within)..list.len } else { 0..within };
    space.ranks_with_value(list, ranks, right, value, count)
}

fn or_unlimited(limit: u64) -> u64 {
    if limit == 0 { u64::MAX } else { limit }
}

pub fn linsert(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let after = choice(&args[2], ["before", "after"])?;
    let mut entry = space.entry(&args[1])?;
    let mut list = entry.list()?;
    let Some(pivot) = search(space, &list, &args[3], LEFT, 1, u64::MAX)?.pop() else {
        return Ok(Reply::Integer(if list.len == 0 { 0 } else { -1 }));
    };
    let at = pivot + u64::from(after);
    space.splice(&mut list, at..at, vec![element(&args[4])])?;
    space.save(&mut entry, Value::List, list)?;
    Ok(list.len.into())
}

pub fn lrem(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let count = signed(&args[2])?;
    let mut entry = space.entry(&args[1])?;
    let mut list = entry.list()?;
    let mut found = search(space, &list, &args[3], count < 0, or_unlimited(count.unsigned_abs()), u64::MAX)?;
    found.sort_unstable();
    for run in found.chunk_by(|a, b| a + 1 == *b).rev() {
        space.splice(&mut list, run[0]..run[0] + run.len() as u64, Vec::new())?;
    }
    space.save(&mut entry, Value::List, list)?;
    Ok(found.len().into())
}

pub fn lpos(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (mut nth, mut count, mut within) = (1, None, 0);
    for option in args[3..].chunks(2) {
        match (word(&option[0]).as_str(), option.get(1)) {
            ("rank", Some(value)) => nth = signed(value)?,
            ("count", Some(value)) => count = Some(at_least(value, 0, "ERR COUNT can't be negative")?),
            ("maxlen", Some(value)) => within = at_least(value, 0, "ERR MAXLEN can't be negative")?,
            _ => return refuse(SYNTAX),
        }
        if nth == 0 {
            return refuse(
                "ERR RANK can't be zero: use 1 to start from the first match, 2 from the second ... or use negative to \
                 start from the end of the list",
            );
        }
    }
    let list = space.entry(&args[1])?.list()?;
    let skipped = nth.unsigned_abs() - 1;
    let wanted = or_unlimited(count.unwrap_or(1)).saturating_add(skipped);
    let mut found = search(space, &list, &args[2], nth < 0, wanted, or_unlimited(within))?
        .into_iter()
        .skip(skipped as usize);
    Ok(if count.is_some() { Reply::array(found) } else { found.next().map_or(Reply::Null, Reply::from) })
}
