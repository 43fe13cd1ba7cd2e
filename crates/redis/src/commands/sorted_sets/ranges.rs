//! Reading, counting, storing and removing a range of members. Each kind of range becomes a range of ranks first.

use std::ops::Range;

use bytes::Bytes;

use super::listed;
use crate::{
    commands::args::{SYNTAX, integer, ranks, word},
    data::{Keyspace, Result, Scored, refuse},
    pb::{Tree, record::Value},
    resp::{Reply, double},
};

pub const BY_RANK: u8 = 0;
pub const BY_SCORE: u8 = 1;
pub const BY_LEX: u8 = 2;

/// One end of a range. The flag says whether it is left out.
enum Edge {
    Score(f64, bool),
    Member(Bytes, bool),
    Lowest,
    Highest,
}

enum Span {
    Ranks(i64, i64),
    Between(Edge, Edge),
}

impl Span {
    fn parse(by: u8, low: &Bytes, high: &Bytes) -> Result<Self> {
        let score = |arg: &Bytes| {
            let number = arg.strip_prefix(b"(").unwrap_or(arg);
            let score =
                if number.is_empty() { Some(0.0) } else { double::parse_loosely(number.trim_ascii_start()) };
            score
                .map(|score| Edge::Score(score, number.len() < arg.len()))
                .ok_or("ERR min or max is not a float")
        };
        let member = |arg: &Bytes| match &arg[..] {
            b"-" => Ok(Edge::Lowest),
            b"+" => Ok(Edge::Highest),
            [mark @ (b'(' | b'['), ..] => Ok(Edge::Member(arg.slice(1..), *mark == b'(')),
            _ => Err("ERR min or max not valid string range item"),
        };
        Ok(match by {
            BY_RANK => Self::Ranks(integer(low)?, integer(high)?),
            BY_SCORE => Self::Between(score(low)?, score(high)?),
            _ => Self::Between(member(low)?, member(high)?),
        })
    }

    fn ranks(&self, space: &Keyspace<'_>, set: &Tree, backward: bool) -> Result<Range<u64>> {
        let rank = |edge: &Edge, is_high: bool| match edge {
            Edge::Lowest => Ok(0),
            Edge::Highest => Ok(set.len),
            Edge::Score(score, is_left_out) => space.rank_of_score(set, *score, *is_left_out != is_high),
            // Such a range has a meaning only if every member has one score.
            Edge::Member(member, is_left_out) => {
                let score = space.item(set, 0)?.map_or(0.0, |first| first.scored().1);
                space.rank(
                    set,
                    &[&member[..], if *is_left_out != is_high { &[0][..] } else { &[] }].concat(),
                    score,
                )
            }
        };
        Ok(match self {
            Self::Ranks(first, last) => match ranks(*first, *last, set.len) {
                from_end if backward => set.len - from_end.end..set.len - from_end.start,
                ranks => ranks,
            },
            Self::Between(low, high) => {
                let start = rank(low, false)?;
                start..rank(high, true)?.max(start)
            }
        })
    }
}

/// `args` start with the key. `form` is the kind of range and its direction, unless options choose them. Also tells whether
/// scores were asked for.
fn read(
    space: &mut Keyspace<'_>,
    args: &[Bytes],
    form: Option<(u8, bool)>,
    stores: bool,
) -> Result<(Vec<Scored>, bool)> {
    let (mut by, mut backward) = form.unzip();
    let (mut with_scores, mut offset, mut limit) = (false, 0, -1);
    let mut options = &args[3..];
    while let [option, rest @ ..] = options {
        options = rest;
        match (word(option).as_str(), rest) {
            ("withscores", _) if !stores => with_scores = true,
            ("limit", [first, second, rest @ ..]) => {
                (offset, limit, options) = (integer(first)?, integer(second)?, rest)
            }
            ("rev", _) if backward.is_none() => backward = Some(true),
            ("byscore", _) if by.is_none() => by = Some(BY_SCORE),
            ("bylex", _) if by.is_none() => by = Some(BY_LEX),
            _ => return refuse(SYNTAX),
        }
    }
    let (by, backward) = (by.unwrap_or(BY_RANK), backward.unwrap_or(false));
    if limit != -1 && by == BY_RANK {
        return refuse(
            "ERR syntax error, LIMIT is only supported in combination with either BYSCORE or BYLEX",
        );
    }
    if with_scores && by == BY_LEX {
        return refuse("ERR syntax error, WITHSCORES not supported in combination with BYLEX");
    }
    let (low, high) = if backward && by != BY_RANK { (&args[2], &args[1]) } else { (&args[1], &args[2]) };
    let span = Span::parse(by, low, high)?;
    let set = space.entry(&args[0])?.sorted_set()?;
    let all = span.ranks(space, &set, backward)?;
    // A negative offset skips everything, and a negative limit is none.
    let skipped = if by == BY_RANK { 0 } else { offset.cast_unsigned().min(all.end - all.start) };
    let count = limit.cast_unsigned().min(all.end - all.start - skipped);
    let start = if backward { all.end - skipped - count } else { all.start + skipped };
    Ok((space.scored(&set, start..start + count, backward)?, with_scores))
}

pub fn zrange(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    read(space, &args[1..], None, false).map(|(members, with_scores)| listed(members, with_scores))
}

/// ZRANGEBYSCORE and the other commands whose names choose the range.
pub fn fixed<const BY: u8, const BACKWARD: bool>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    read(space, &args[1..], Some((BY, BACKWARD)), false)
        .map(|(members, with_scores)| listed(members, with_scores))
}

pub fn zrangestore(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (members, _) = read(space, &args[2..], None, true)?;
    store(space, &args[1], members)
}

pub(super) fn sort(members: &mut [Scored]) {
    members.sort_by(|(a, a_score), (b, b_score)| {
        (a_score + 0.0).total_cmp(&(b_score + 0.0)).then_with(|| a.cmp(b))
    });
}

pub fn store(space: &mut Keyspace<'_>, key: &Bytes, mut members: Vec<Scored>) -> Result<Reply> {
    sort(&mut members);
    let set = space.new_sorted_set(&members)?;
    Ok(space.overwrite(key, Value::SortedSet, set)?.into())
}

pub fn count<const BY: u8>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let span = Span::parse(BY, &args[2], &args[3])?;
    let set = space.entry(&args[1])?.sorted_set()?;
    span.ranks(space, &set, false).map(|ranks| (ranks.end - ranks.start).into())
}

pub fn remove<const BY: u8>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let span = Span::parse(BY, &args[2], &args[3])?;
    let mut entry = space.entry(&args[1])?;
    let mut set = entry.sorted_set()?;
    let ranks = span.ranks(space, &set, false)?;
    space.remove_ranks(&mut set, ranks.clone())?;
    space.save(&mut entry, Value::SortedSet, set)?;
    Ok((ranks.end - ranks.start).into())
}
