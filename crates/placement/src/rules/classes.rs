//! Sorts shards by the rules that they are under. The shards of one class are alike to the planner, so its work grows with
//! the number of classes, and not with that of shards. A shard that is kept apart is a class of its own.

use std::collections::BTreeSet;

use crate::{
    config::Config,
    copies::{
        table::{NOWHERE, Table},
        zones::Zones,
    },
    keys::Shard,
};

/// The rule that keeps a class apart from others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Apart {
    pub rule: usize,
    pub is_preferred: bool,
}

/// Each list has an entry for each place.
#[derive(Clone)]
pub(super) struct Class {
    pub shards: u32,
    pub apart: Option<Apart>,
    /// It stays where it is. Siblings do: they count as one shard for their rule and as several for the balance, which a
    /// flow cannot express.
    pub is_fixed: bool,
    /// How many rules give way for a copy there. `None` if one forbids it.
    pub giving_way: Vec<Option<u8>>,
    /// Its copies, and how many of those are primaries that must stay.
    pub held: Vec<u32>,
    pub pinned: Vec<u32>,
}

pub(super) struct Classes {
    pub all: Vec<Class>,
    /// By shard.
    numbers: Vec<u32>,
}

impl Classes {
    pub fn of(config: &Config, zones: &Zones) -> Self {
        let groups: Vec<_> = config.groups().map(|(_, group)| group).collect();
        let groups: Vec<_> = zones.groups.iter().map(|it| groups[it.rank as usize]).collect();
        let (giving_way, held) = (vec![Some(0); groups.len()], vec![0; groups.len()]);
        let free = Class { shards: 0, apart: None, is_fixed: false, giving_way, pinned: held.clone(), held };
        let mut classes = Self { all: vec![free], numbers: vec![0; config.shard_count() as usize] };
        for (index, bound) in config.rules.values().enumerate() {
            let rule = &bound.rule;
            let suits: Vec<_> = groups.iter().map(|group| rule.suits(group)).collect();
            let narrowed = |old: &Class| {
                let mut class = old.clone();
                for (count, _) in class.giving_way.iter_mut().zip(&suits).filter(|(_, suits)| !**suits) {
                    *count = count.filter(|_| rule.prefer).map(|it| it.saturating_add(1));
                }
                if rule.apart {
                    class.apart = Some(Apart { rule: index, is_preferred: rule.prefer });
                    class.is_fixed = rule.siblings > Some(1);
                }
                class
            };
            let mut successors = vec![0; classes.all.len()];
            bound.members(config).for_each(|shard| {
                let number = &mut classes.numbers[shard as usize];
                let successor = &mut successors[*number as usize];
                if *successor == 0 || rule.apart {
                    *successor = classes.all.len() as u32;
                    classes.all.push(narrowed(&classes.all[*number as usize]));
                }
                *number = *successor;
            });
        }
        classes
    }

    pub fn number_of(&self, shard: Shard) -> usize {
        self.numbers[shard as usize] as usize
    }

    /// Counts each class's shards and copies. A primary that was to stay does not, if it breaks a rule.
    pub fn count(&mut self, config: &Config, table: &mut Table) {
        let mut kept_apart = Vec::new();
        for (row, seats) in table.before.chunks_exact(table.width).enumerate() {
            let shard = table.shards[row];
            let class = &mut self.all[self.numbers[shard as usize] as usize];
            class.shards += 1;
            seats.iter().filter(|&&it| it != NOWHERE).for_each(|&it| class.held[it as usize] += 1);
            if table.pinned[row] {
                let giving_way = class.giving_way[seats[0] as usize];
                table.pinned[row] = giving_way.is_some_and(|count| count == 0 || config.is_pinned(shard));
                class.pinned[seats[0] as usize] += u32::from(table.pinned[row]);
                kept_apart
                    .extend(class.apart.filter(|_| table.pinned[row] && !class.is_fixed).map(|it| (row, it)));
            }
        }
        // An operator's pins come before the primaries that merely stay.
        kept_apart.sort_by_key(|&(row, _)| !config.is_pinned(table.shards[row]));
        let mut taken = BTreeSet::new();
        for (row, apart) in kept_apart {
            let (shard, place) = (table.shards[row], table.before(row)[0]);
            if !(taken.insert((apart, place)) || apart.is_preferred && config.is_pinned(shard)) {
                table.pinned[row] = false;
                self.all[self.numbers[shard as usize] as usize].pinned[place as usize] = 0;
            }
        }
    }
}
