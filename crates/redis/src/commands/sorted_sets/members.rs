//! Adding, finding, popping and removing members. The blocking pops answer at once here, and the server makes them wait.

use bytes::Bytes;

use super::listed;
use crate::{
    commands::{
        args::{NOT_POSITIVE, SYNTAX, at_least, float, multi_pop, timeout, word, wrong_arity},
        picks::Picks,
        scan::{self, ScanOptions},
        sets::items_at,
    },
    data::{Keyspace, Result, ScoreChanges, Scored, refuse},
    pb::record::Value,
    resp::{Reply, double},
};

pub const MIN: bool = false;
pub const MAX: bool = true;

/// ZADD and, with `INCREMENTS`, ZINCRBY.
pub fn zadd<const INCREMENTS: bool>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    const OPTIONS: [&str; 6] = ["nx", "xx", "gt", "lt", "ch", "incr"];
    let (mut given, mut pairs) = ([false, false, false, false, false, INCREMENTS], &args[2..]);
    while let Some(option) =
        pairs.first().and_then(|arg| OPTIONS.iter().position(|it| arg.eq_ignore_ascii_case(it.as_bytes())))
    {
        (given[option], pairs) = (true, &pairs[1..]);
    }
    let [if_new, if_present, if_higher, if_lower, counts_changes, increments] = given;
    let (pairs @ [_, ..], []) = pairs.as_chunks() else { return refuse(SYNTAX) };
    if if_new && if_present {
        return refuse("ERR XX and NX options at the same time are not compatible");
    }
    if u8::from(if_new) + u8::from(if_higher) + u8::from(if_lower) > 1 {
        return refuse("ERR GT, LT, and/or NX options at the same time are not compatible");
    }
    if increments && pairs.len() > 1 {
        return refuse("ERR INCR option supports a single increment-element pair");
    }
    let scores = pairs
        .iter()
        .map(|[score, member]| space.check_member(member).and(float(score)))
        .collect::<Result<Vec<_>>>()?;

    let mut entry = space.entry(&args[1])?;
    let mut set = entry.sorted_set()?;
    let (mut counted, mut last) = (0_u64, Reply::Null);
    let mut changes = ScoreChanges::new();
    for ([_, member], score) in pairs.iter().zip(scores) {
        let old = changes.get(&member[..]).map_or_else(|| space.score(&set, member), |&(_, new)| Ok(new))?;
        if if old.is_some() { if_new } else { if_present } {
            continue;
        }
        let score = old.filter(|_| increments).map_or(score, |old| old + score);
        if score.is_nan() {
            return refuse("ERR resulting score is not a number (NaN)");
        }
        if old.is_some_and(|old| (if_higher && score <= old) || (if_lower && score >= old)) {
            continue;
        }
        last = score.into();
        if old != Some(score) {
            changes.entry(member).or_insert((old, None)).1 = Some(score);
            counted += u64::from(old.is_none() || counts_changes);
        }
        if changes.len() == space.batch_size() {
            space.change_scores(&mut set, std::mem::take(&mut changes))?;
        }
    }
    space.change_scores(&mut set, changes)?;
    space.save(&mut entry, Value::SortedSet, set)?;
    Ok(if increments { last } else { counted.into() })
}

pub fn zrem(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let mut entry = space.entry(&args[1])?;
    let mut set = entry.sorted_set()?;
    args[2..].iter().try_for_each(|member| space.check_member(member))?;
    let before = set.len;
    for members in args[2..].chunks(space.batch_size()) {
        let mut changes = ScoreChanges::new();
        for member in members {
            changes.extend(space.score(&set, member)?.map(|score| (&member[..], (Some(score), None))));
        }
        space.change_scores(&mut set, changes)?;
    }
    space.save(&mut entry, Value::SortedSet, set)?;
    Ok((before - set.len).into())
}

pub fn zcard(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    Ok(space.entry(&args[1])?.sorted_set()?.len.into())
}

pub fn zscore(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let set = space.entry(&args[1])?.sorted_set()?;
    Ok(space.score(&set, &args[2])?.map_or(Reply::Null, Reply::Double))
}

pub fn zmscore(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let set = space.entry(&args[1])?.sorted_set()?;
    let score = |member: &Bytes| Ok(space.score(&set, member)?.map_or(Reply::Null, Reply::Double));
    args[2..].iter().map(score).collect::<Result<_>>().map(Reply::Array)
}

pub fn zrank<const FROM: bool>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let with_score = match &args[3..] {
        [] => false,
        [option] if word(option) == "withscore" => true,
        [_] => return refuse(SYNTAX),
        _ => return refuse(wrong_arity(&word(&args[0]))),
    };
    let set = space.entry(&args[1])?.sorted_set()?;
    let Some(score) = space.score(&set, &args[2])? else {
        return Ok(if with_score { Reply::NullArray } else { Reply::Null });
    };
    let rank = space.rank(&set, &args[2], score)?;
    let rank = Reply::from(if FROM == MAX { set.len - 1 - rank } else { rank });
    Ok(if with_score { Reply::Array(vec![rank, score.into()]) } else { rank })
}

fn pop_from(space: &mut Keyspace<'_>, key: &Bytes, max: bool, count: u64) -> Result<Vec<Scored>> {
    let mut entry = space.entry(key)?;
    let mut set = entry.sorted_set()?;
    let ranks = if max { set.len.saturating_sub(count)..set.len } else { 0..count.min(set.len) };
    let popped = space.scored(&set, ranks.clone(), max)?;
    space.remove_ranks(&mut set, ranks)?;
    space.save(&mut entry, Value::SortedSet, set)?;
    Ok(popped)
}

fn pair((member, score): Scored) -> Vec<Reply> {
    vec![member.into(), score.into()]
}

pub fn zpop<const END: bool>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    match &args[2..] {
        [] => Ok(Reply::Array(pop_from(space, &args[1], END, 1)?.pop().map(pair).unwrap_or_default())),
        [count] => Ok(listed(pop_from(space, &args[1], END, at_least(count, 0, NOT_POSITIVE)?)?, true)),
        _ => refuse(SYNTAX),
    }
}

pub fn bzpop<const END: bool>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    timeout(&args[args.len() - 1], space.now)?;
    for key in &args[1..args.len() - 1] {
        if let Some((member, score)) = pop_from(space, key, END, 1)?.pop() {
            return Ok(Reply::Array(vec![key.clone().into(), member.into(), score.into()]));
        }
    }
    Ok(Reply::NullArray)
}

pub fn zmpop<const BLOCKS: bool>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (keys, max, count) = multi_pop(&args[1 + usize::from(BLOCKS)..], ["min", "max"])?;
    if BLOCKS {
        timeout(&args[1], space.now)?;
    }
    for key in keys {
        let popped = pop_from(space, key, max, count)?;
        if !popped.is_empty() {
            return Ok(Reply::Array(vec![
                key.clone().into(),
                Reply::array(popped.into_iter().map(pair).map(Reply::Array)),
            ]));
        }
    }
    Ok(Reply::NullArray)
}

pub fn zrandmember(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let picks = Picks::parse(&args[2..], Some("withscores"))?;
    let set = space.entry(&args[1])?.sorted_set()?;
    let ranks = picks.ranks(space, set.len)?;
    let picked = items_at(space, &set, ranks)?.into_iter().map(|item| item.scored());
    Ok(picks.reply(picked.map(|(member, score)| (member, score.into())).collect()))
}

pub fn zscan(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let cursor = scan::cursor(&args[2])?;
    let set = space.entry(&args[1])?.sorted_set()?;
    if set.len == 0 {
        return Ok(scan::page(None, Vec::new()));
    }
    let options = ScanOptions::parse(&args[3..], Some("zset"))?;
    let (members, next) = match scan::is_one_page(space, set.len, set.bytes) {
        true => (space.scored(&set, 0..set.len, false)?, None),
        false => space.scan_members(&set, cursor, options.count)?,
    };
    let matching = members.into_iter().filter(|(member, _)| options.matches(member));
    let parts = |(member, score)| {
        [Reply::from(member), double::format(score).into()].into_iter().take(1 + usize::from(options.values))
    };
    Ok(scan::page(next, matching.flat_map(parts).collect()))
}
