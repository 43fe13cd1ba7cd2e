//! The set commands.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::{
    args::{NOT_POSITIVE, SYNTAX, at_least, word},
    picks::{Picks, distinct_ranks},
    scan::{self, ScanOptions},
};
use crate::{
    data::{Keyspace, Result, refuse},
    pb::{Item, Tree, record::Value},
    resp::{self, Reply},
};

pub const UNION: u8 = 0;
pub const INTERSECTION: u8 = 1;
pub const DIFFERENCE: u8 = 2;

fn contains(space: &Keyspace<'_>, set: &Tree, member: &[u8]) -> Result<bool> {
    Ok(space.find(set, &Item::set_key(member))?.is_some())
}

pub fn contains_each<'a>(
    space: &Keyspace<'_>,
    set: &Tree,
    members: impl IntoIterator<Item = &'a Bytes>,
) -> Result<Vec<bool>> {
    space.has_each(set, &members.into_iter().map(|member| Item::set_key(member)).collect::<Vec<_>>())
}

fn insert(space: &mut Keyspace<'_>, set: &mut Tree, members: &[Bytes]) -> Result<()> {
    for members in members.chunks(space.batch_size()) {
        let mut new = BTreeMap::new();
        for (member, is_there) in members.iter().zip(contains_each(space, set, members)?) {
            if !is_there {
                let Item { key, value, .. } = Item::of_set(member, set.inserted + new.len() as u64);
                new.entry(key).or_insert(Some(value));
            }
        }
        space.edit(set, new.into_iter().collect())?;
    }
    Ok(())
}

/// As in Redis, a small set lists its members as numbers if they all are, and otherwise as they were added.
fn in_order(mut items: Vec<Item>) -> Vec<Bytes> {
    if items.len() <= 4 * scan::SMALL as usize
        && items.iter().all(|item| resp::integer(&item.member()).is_some())
    {
        items.sort_by_cached_key(|item| resp::integer(&item.member()));
    } else if items.len() <= scan::SMALL as usize {
        items.sort_by(|a, b| a.value.cmp(&b.value));
    }
    items.iter().map(Item::member).collect()
}

pub fn members(space: &mut Keyspace<'_>, set: &Tree) -> Result<Vec<Bytes>> {
    Ok(in_order(space.items(set, 0..set.len, false)?))
}

fn set_reply(members: Vec<Bytes>) -> Reply {
    Reply::Set(members.into_iter().map(Reply::from).collect())
}

pub fn sadd(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let mut entry = space.entry(&args[1])?;
    let mut set = entry.set()?;
    args[2..].iter().try_for_each(|member| space.check_member(member))?;
    args[2..].iter().try_for_each(|member| space.note_member(member))?;
    let before = set.len;
    insert(space, &mut set, &args[2..])?;
    space.save(&mut entry, Value::Set, set)?;
    Ok((set.len - before).into())
}

pub fn srem(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let mut entry = space.entry(&args[1])?;
    let mut set = entry.set()?;
    let before = set.len;
    space.edit(&mut set, args[2..].iter().map(|member| (Item::set_key(member).into(), None)).collect())?;
    space.save(&mut entry, Value::Set, set)?;
    Ok((before - set.len).into())
}

pub fn smove(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (mut source, mut target) = (space.entry(&args[1])?, space.entry(&args[2])?);
    if !source.exists() {
        return Ok(false.into());
    }
    let (mut from, mut to) = (source.set()?, target.set()?);
    let has_it = contains(space, &from, &args[3])?;
    if has_it && args[1] != args[2] {
        space.delete(&mut from, Item::set_key(&args[3]))?;
        space.save(&mut source, Value::Set, from)?;
        insert(space, &mut to, &args[3..])?;
        space.save(&mut target, Value::Set, to)?;
    }
    Ok(has_it.into())
}

pub fn scard(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    Ok(space.entry(&args[1])?.set()?.len.into())
}

pub fn sismember(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let set = space.entry(&args[1])?.set()?;
    Ok(contains(space, &set, &args[2])?.into())
}

pub fn smismember(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let set = space.entry(&args[1])?.set()?;
    Ok(Reply::array(contains_each(space, &set, &args[2..])?))
}

pub fn items_at(
    space: &mut Keyspace<'_>,
    tree: &Tree,
    ranks: impl IntoIterator<Item = u64>,
) -> Result<Vec<Item>> {
    let mut items = Vec::new();
    for rank in ranks {
        items.extend(space.items(tree, rank..rank + 1, false)?);
    }
    Ok(items)
}

pub fn spop(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let count = match &args[2..] {
        [] => None,
        [count] => Some(at_least(count, 0, NOT_POSITIVE)?),
        _ => return refuse(SYNTAX),
    };
    let mut entry = space.entry(&args[1])?;
    let mut set = entry.set()?;
    let ranks = distinct_ranks(space, set.len, count.unwrap_or(1))?;
    let items = items_at(space, &set, ranks)?;
    space.edit(&mut set, items.iter().rev().map(|item| (item.key.clone(), None)).collect())?;
    let mut popped = in_order(items);
    space.save(&mut entry, Value::Set, set)?;
    Ok(if count.is_some() { set_reply(popped) } else { popped.pop().into() })
}

pub fn srandmember(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let picks = Picks::parse(&args[2..], None)?;
    let set = space.entry(&args[1])?.set()?;
    let ranks = picks.ranks(space, set.len)?;
    Ok(picks.reply(items_at(space, &set, ranks)?.iter().map(|item| (item.member(), Reply::Null)).collect()))
}

pub fn sscan(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let cursor = scan::cursor(&args[2])?;
    let set = space.entry(&args[1])?.set()?;
    if set.len == 0 {
        return Ok(scan::page(None, Vec::new()));
    }
    let options = ScanOptions::parse(&args[3..], Some("set"))?;
    let (mut ranks, mut next) = (0..set.len, None);
    if !scan::is_one_page(space, set.len, set.bytes) {
        ranks.start = space.count_before(&set, &cursor.to_be_bytes())?;
        // Members that share a position go in one step, because a cursor cannot point between them.
        let last = space.item(&set, ranks.start.saturating_add(options.count as u64 - 1))?;
        let after = last.map(|last| last.position() + 1);
        ranks.end = after.map_or(Ok(set.len), |after| space.count_before(&set, &after.to_be_bytes()))?;
        next = after.filter(|_| ranks.end < set.len);
    }
    let found =
        in_order(space.items(&set, ranks, false)?).into_iter().filter(|member| options.matches(member));
    Ok(scan::page(next, found.map(Reply::from).collect()))
}

/// Whether to go through `other` and remove its members from the result, instead of asking it about each member of `first`.
/// A difference then costs no more than the sum of its inputs' sizes.
pub fn is_subtracted(operation: u8, first: &Tree, other: &Tree) -> bool {
    operation == DIFFERENCE && other.len <= first.len
}

/// The items that are in each of `sets` or, if they must not be `present`, in none.
fn sift<'a>(space: &Keyspace<'_>, items: &'a [Item], sets: &[&Tree], present: bool) -> Result<Vec<&'a Item>> {
    let mut kept: Vec<_> = items.iter().collect();
    for set in sets {
        let found = space.has_each(set, &kept.iter().map(|item| &item.key).collect::<Vec<_>>())?;
        let mut found = found.into_iter();
        kept.retain(|_| found.next() == Some(present));
        if kept.is_empty() {
            break;
        }
    }
    Ok(kept)
}

/// Up to `limit` members of the result. An intersection reads only the smallest set whole.
fn combine(space: &mut Keyspace<'_>, operation: u8, keys: &[Bytes], limit: u64) -> Result<Vec<Item>> {
    const STEP: u64 = 1024;
    let mut sets = keys.iter().map(|key| space.entry(key)?.set()).collect::<Result<Vec<_>>>()?;
    if operation == INTERSECTION {
        sets.sort_by_key(|set| set.len);
    }
    let (sources, others) = sets.split_at(if operation == UNION { sets.len() } else { 1 });
    let (subtracted, others): (Vec<&Tree>, Vec<_>) =
        others.iter().partition(|other| is_subtracted(operation, &sources[0], other));
    let mut result = BTreeMap::new();
    for (order, set) in (0..).zip(sources) {
        for start in (0..set.len).step_by(STEP as usize) {
            for batch in space.items(set, start..start + STEP, false)?.chunks(space.batch_size()) {
                for Item { key, value, .. } in sift(space, batch, &others, operation == INTERSECTION)? {
                    result
                        .entry(key.clone())
                        .or_insert_with(|| [&u32::to_be_bytes(order), &value[..]].concat());
                    if result.len() as u64 == limit {
                        return Ok(result.into_iter().map(|(key, order)| Item::new(key, order)).collect());
                    }
                }
            }
        }
    }
    for set in subtracted {
        space.walk(set, 0..set.len, false, |item| {
            result.remove(&item.key);
            !result.is_empty()
        })?;
    }
    Ok(result.into_iter().map(|(key, order)| Item::new(key, order)).collect())
}

pub fn combined<const OPERATION: u8>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    Ok(set_reply(in_order(combine(space, OPERATION, &args[1..], u64::MAX)?)))
}

pub fn smembers(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let set = space.entry(&args[1])?.set()?;
    Ok(set_reply(members(space, &set)?))
}

pub fn store_combined<const OPERATION: u8>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let members = in_order(combine(space, OPERATION, &args[2..], u64::MAX)?);
    let mut items: Vec<_> =
        members.iter().zip(0..).map(|(member, number)| Item::of_set(member, number)).collect();
    items.sort_by(|a, b| a.key.cmp(&b.key));
    let mut set = Tree::default();
    space.splice(&mut set, 0..0, items)?;
    Ok(space.overwrite(&args[1], Value::Set, set)?.into())
}

pub fn sintercard(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let count = at_least(&args[1], 1, "ERR numkeys should be greater than 0")?;
    let (keys, options) = args[2..]
        .split_at_checked(count as usize)
        .ok_or("ERR Number of keys can't be greater than number of args")?;
    let mut limit = 0;
    for option in options.chunks(2) {
        match option {
            [name, value] if word(name) == "limit" => {
                limit = at_least(value, 0, "ERR LIMIT can't be negative")?
            }
            _ => return refuse(SYNTAX),
        }
    }
    Ok(combine(space, INTERSECTION, keys, limit)?.len().into())
}
