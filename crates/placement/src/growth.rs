//! Multiplies a map's shards. With k times as many, shard i becomes shards k·i to k·i+k−1, its *children*.

use std::ops::Range;

use serde::Serialize;

use crate::{
    change::Refusal,
    config::Config,
    keys::{SLOTS, Shard},
    limits::MAX_SHARDS,
    rule::{Rule, range},
};

/// A change in the number of a map's shards.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, utoipa::ToSchema)]
pub struct Growth {
    /// How many shards there were.
    pub from: u32,
    /// How many there are now. It is a multiple of `from`, except in a difference from a newer version to an older.
    pub to: u32,
}

impl Growth {
    /// How many children each shard has.
    pub fn factor(self) -> u32 {
        self.to / self.from
    }

    /// The shards that `parent` becomes.
    pub fn children(self, parent: Shard) -> Range<Shard> {
        parent * self.factor()..(parent + 1) * self.factor()
    }

    /// The shard that `child` was part of.
    pub fn parent(self, child: Shard) -> Shard {
        child / self.factor()
    }

    /// Refuses a growth that would take any key out of its shard's children.
    #[doc(hidden)]
    pub fn checked(from: u32, to: u32) -> Result<Self, Refusal> {
        let limit = if from <= SLOTS { SLOTS } else { MAX_SHARDS };
        let cause = match to {
            _ if to < from => "a map never shrinks".to_owned(),
            _ if to > MAX_SHARDS => format!("the limit is {MAX_SHARDS}"),
            _ if to > limit => format!("past {SLOTS} shards, keys go by another hash"),
            _ if !to.is_multiple_of(from) => format!("that is not a multiple of {from}"),
            _ => return Ok(Self { from, to }),
        };
        let below = to.min(limit) / from * from;
        let nearest = [below, below.max(from) + from].into_iter().filter(|&it| it > from && it <= limit);
        Err(Refusal::CannotGrow { from, to, cause, nearest: nearest.collect() })
    }
}

impl Config {
    /// The same map, with each child where its parent is.
    pub(crate) fn grown(&self, growth: Growth) -> Self {
        let mut grown = self.clone();
        for column in [&mut grown.seats].into_iter().chain(&mut grown.standbys) {
            *column = column.repeated(growth.factor());
        }
        for (name, rule) in self.rules() {
            grown.put_rule(name.clone(), rule.grown(growth)).expect("ranges of shards can be read");
        }
        grown
    }
}

impl Rule {
    fn grown(&self, growth: Growth) -> Self {
        let widen = |item: &String| match range(item) {
            Some(range) => {
                format!("{}-{}", growth.children(range.start).start, growth.children(range.end).start - 1)
            }
            None => item.clone(),
        };
        let siblings = self.apart.then(|| self.siblings.unwrap_or(1).saturating_mul(growth.factor()));
        Self { shards: self.shards.iter().map(widen).collect(), siblings, ..self.clone() }
    }
}
