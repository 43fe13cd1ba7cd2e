//! Unions, intersections and differences. An input may be a plain set, whose members score 1.

use ahash::HashMap;
use bytes::Bytes;

use super::{
    listed,
    ranges::{sort, store},
};
use crate::{
    commands::{
        args::{SYNTAX, at_least, integer, word},
        sets::{DIFFERENCE, INTERSECTION, UNION, contains_each, is_subtracted},
    },
    data::{Keyspace, Result, Scored, layout::field_position, refuse},
    pb::Tree,
    resp::{Reply, double},
};

#[derive(Clone, Copy, PartialEq)]
enum Output {
    Members,
    Stored,
    Count,
}

struct Input {
    tree: Tree,
    is_sorted: bool,
    weight: f64,
}

struct Query {
    inputs: Vec<Input>,
    aggregate: fn(f64, f64) -> f64,
    with_scores: bool,
    limit: u64,
}

fn or_zero(score: f64) -> f64 {
    if score.is_nan() { 0.0 } else { score }
}

impl Input {
    /// The score that it has for each of `members`.
    fn scores(&self, space: &Keyspace<'_>, members: &[Scored]) -> Result<Vec<Option<f64>>> {
        let members = members.iter().map(|(member, _)| member);
        if self.is_sorted {
            return members.map(|member| space.score(&self.tree, member)).collect();
        }
        Ok(contains_each(space, &self.tree, members)?.into_iter().map(|it| it.then_some(1.0)).collect())
    }
}

impl Query {
    fn parse(space: &mut Keyspace<'_>, args: &[Bytes], operation: u8, output: Output) -> Result<Self> {
        let rest = &args[1 + usize::from(output == Output::Stored)..];
        let count = integer(&rest[0])?;
        if count < 1 {
            return refuse(format!("ERR at least 1 input key is needed for '{}' command", word(&args[0])));
        }
        let (keys, mut options) = rest[1..].split_at_checked(count as usize).ok_or(SYNTAX)?;
        let input = |key| {
            let entry = space.entry(key)?;
            let (tree, is_sorted) =
                entry.set().map(|it| (it, false)).or_else(|_| entry.sorted_set().map(|it| (it, true)))?;
            Ok(Input { tree, is_sorted, weight: 1.0 })
        };
        let inputs = keys.iter().map(input).collect::<Result<_>>()?;
        let mut query = Self { inputs, aggregate: |a, b| or_zero(a + b), with_scores: false, limit: 0 };
        let weighs = operation != DIFFERENCE && output != Output::Count;
        while let [option, rest @ ..] = options {
            options = rest;
            match (word(option).as_str(), rest) {
                ("weights", _) if weighs && rest.len() >= keys.len() => {
                    for (input, weight) in query.inputs.iter_mut().zip(rest) {
                        input.weight = double::parse(weight).ok_or("ERR weight value is not a float")?;
                    }
                    options = &rest[keys.len()..];
                }
                ("aggregate", [how, rest @ ..]) if weighs => {
                    query.aggregate = match word(how).as_str() {
                        "sum" => |a, b| or_zero(a + b),
                        "min" => f64::min,
                        "max" => f64::max,
                        _ => return refuse(SYNTAX),
                    };
                    options = rest;
                }
                ("withscores", _) if output == Output::Members => query.with_scores = true,
                ("limit", [limit, rest @ ..]) if output == Output::Count => {
                    (query.limit, options) = (at_least(limit, 0, "ERR LIMIT can't be negative")?, rest);
                }
                _ => return refuse(SYNTAX),
            }
        }
        if operation != DIFFERENCE {
            query.inputs.sort_by_key(|input| input.tree.len);
        }
        Ok(query)
    }

    /// The members that are in each of `others`, with their scores combined. If they must not be `present`, those in none.
    fn sift(
        &self,
        space: &Keyspace<'_>,
        mut members: Vec<Scored>,
        others: &[&Input],
        present: bool,
    ) -> Result<Vec<Scored>> {
        for other in others {
            let mut theirs = other.scores(space, &members)?.into_iter();
            members.retain_mut(|(_, score)| {
                let theirs = theirs.next().flatten();
                *score = theirs.map_or(*score, |theirs| (self.aggregate)(*score, theirs * other.weight));
                theirs.is_some() == present
            });
            if members.is_empty() {
                break;
            }
        }
        Ok(members)
    }

    /// Gives the members in no order. An intersection reads only its smallest input whole.
    fn run(&self, space: &mut Keyspace<'_>, operation: u8) -> Result<Vec<Scored>> {
        // With a limit, the first few members may be enough.
        let step = if self.limit == 0 { u32::MAX.into() } else { 1024 };
        let (sources, others) = self.inputs.split_at(if operation == UNION { self.inputs.len() } else { 1 });
        let (subtracted, others): (Vec<_>, Vec<_>) =
            others.iter().partition(|other| is_subtracted(operation, &sources[0].tree, &other.tree));
        let mut result = HashMap::default();
        'sources: for source in sources {
            for start in (0..source.tree.len).step_by(step as usize) {
                let mut members = space.scored(&source.tree, start..start + step, false)?;
                if !others.is_empty() {
                    // The others store their members in this order, so each block of their rows is read once.
                    members.sort_by_cached_key(|(member, _)| field_position(member));
                }
                let weigh = |score| or_zero(source.weight * if source.is_sorted { score } else { 1.0 });
                let mut members = members.into_iter().map(|(member, score)| (member, weigh(score)));
                while members.len() > 0 {
                    let batch = members.by_ref().take(space.batch_size()).collect();
                    for (member, score) in self.sift(space, batch, &others, operation == INTERSECTION)? {
                        result
                            .entry(member)
                            .and_modify(|old| *old = (self.aggregate)(*old, score))
                            .or_insert(score);
                        if result.len() as u64 == self.limit {
                            break 'sources;
                        }
                    }
                }
            }
        }
        for Input { tree, .. } in subtracted {
            space.walk(tree, 0..tree.len, false, |item| {
                result.remove(&item.member());
                !result.is_empty()
            })?;
        }
        Ok(result.into_iter().collect())
    }
}

pub fn combined<const OPERATION: u8>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let query = Query::parse(space, args, OPERATION, Output::Members)?;
    let mut members = query.run(space, OPERATION)?;
    sort(&mut members);
    Ok(listed(members, query.with_scores))
}

pub fn store_combined<const OPERATION: u8>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let members = Query::parse(space, args, OPERATION, Output::Stored)?.run(space, OPERATION)?;
    store(space, &args[1], members)
}

pub fn zintercard(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    Ok(Query::parse(space, args, INTERSECTION, Output::Count)?.run(space, INTERSECTION)?.len().into())
}
