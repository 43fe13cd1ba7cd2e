//! What the commands that pick random elements have in common.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::args::{SYNTAX, signed, word};
use crate::{
    data::{Keyspace, Result, refuse},
    limits::ARGUMENT_OVERHEAD_BYTES,
    resp::Reply,
};

pub struct Picks {
    pub count: u64,
    pub may_repeat: bool,
    /// False if no count was given, so that the reply is not an array.
    has_count: bool,
    with_values: bool,
}

impl Picks {
    /// `args` are those after the key. `with` is the option that asks for values too, if the command has one.
    pub fn parse(args: &[Bytes], with: Option<&str>) -> Result<Self> {
        if args.len() > 1 && with.is_none() {
            return refuse(SYNTAX);
        }
        let count = args.first().map_or(Ok(1), |count| signed(count))?;
        let with_values = match args {
            [] | [_] => false,
            [_, option] if Some(&*word(option)) == with => true,
            _ => return refuse(SYNTAX),
        };
        if with_values && count.abs() > i64::MAX / 2 {
            return refuse("ERR value is out of range");
        }
        Ok(Self {
            count: count.unsigned_abs(),
            may_repeat: count < 0,
            has_count: !args.is_empty(),
            with_values,
        })
    }

    pub fn ranks(&self, space: &mut Keyspace<'_>, len: u64) -> Result<Vec<u64>> {
        if !self.may_repeat || len == 0 {
            return Ok(distinct_ranks(space, len, self.count)?.into_iter().collect());
        }
        space.count_reply_bytes(self.count.saturating_mul(2 * ARGUMENT_OVERHEAD_BYTES as u64))?;
        Ok((0..self.count).map(|_| space.random(len)).collect())
    }

    pub fn reply(&self, picked: Vec<(Bytes, Reply)>) -> Reply {
        let mut picked = picked.into_iter();
        match (self.has_count, self.with_values) {
            (false, _) => picked.next().map(|(name, _)| name).into(),
            (_, false) => Reply::array(picked.map(|(name, _)| name)),
            (_, true) => Reply::Pairs(picked.flat_map(|(name, value)| [name.into(), value]).collect()),
        }
    }
}

/// Up to `count` of `len` ranks, each set of them as likely as any other (Floyd's sampling).
pub fn distinct_ranks(space: &mut Keyspace<'_>, len: u64, count: u64) -> Result<BTreeSet<u64>> {
    space.spend(count.min(len))?;
    let mut ranks = BTreeSet::new();
    for highest in len.saturating_sub(count)..len {
        if !ranks.insert(space.random(highest + 1)) {
            ranks.insert(highest);
        }
    }
    Ok(ranks)
}
