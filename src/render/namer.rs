//! What shards are called: their names in a named map, and otherwise their numbers.

use itertools::Itertools;
use shardwright_client::{Delta, Name};
use shardwright_placement::some_of;

use super::text::{all_ranges, ranges};

#[derive(Clone, Copy)]
pub enum Namer<'a> {
    Numbers,
    Listed(&'a [Option<Name>]),
    Mentioned(&'a Delta),
}

impl<'a> Namer<'a> {
    pub fn listed(names: &'a Option<Vec<Option<Name>>>) -> Self {
        names.as_deref().map_or(Self::Numbers, Self::Listed)
    }

    pub fn of(delta: &'a Delta) -> Self {
        let is_named = [&delta.added, &delta.removed, &delta.names].iter().any(|names| !names.is_empty());
        if is_named { Self::Mentioned(delta) } else { Self::Numbers }
    }

    pub fn one(self, shard: u32) -> String {
        let name = match self {
            Self::Numbers => None,
            Self::Listed(names) => names.get(shard as usize).and_then(Option::as_ref),
            Self::Mentioned(delta) => delta.name_of(shard),
        };
        name.map_or_else(|| shard.to_string(), Name::to_string)
    }

    /// The first few of some ascending shards.
    pub fn some(self, shards: &[u32]) -> String {
        match self {
            Self::Listed(_) | Self::Mentioned(_) if !shards.is_empty() => {
                some_of(shards.iter().map(|&it| self.one(it)))
            }
            _ => ranges(shards),
        }
    }

    pub fn all(self, shards: &[u32]) -> String {
        match self {
            Self::Numbers => all_ranges(shards).join(", "),
            _ => shards.iter().map(|&shard| self.one(shard)).join(", "),
        }
    }
}
