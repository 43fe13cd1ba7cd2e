//! Whether a group may have a copy of a shard, and which rules a config falls short of.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    change::Refusal,
    config::Config,
    group::Group,
    keys::Shard,
    limits::{MAX_APART_SHARDS, MAX_GROUPS_WITH_RULES, MAX_RULE_ITEMS, MAX_RULES},
    name::Name,
    rule::{Bound, Rule},
    seats::GroupIndex,
};

/// The rules that one shard is under, each with the groups that have a shard which it must be apart from.
pub(super) struct Terms<'a>(Vec<(&'a Name, &'a Rule, BTreeSet<GroupIndex>)>);

impl<'a> Terms<'a> {
    pub fn of(config: &'a Config, shard: Shard) -> Self {
        let rivals = |bound: &Bound| {
            let members = bound.rule.apart.then(|| bound.members(config)).into_iter().flatten();
            let others = members.filter(|&it| bound.rule.family(it) != bound.rule.family(shard));
            others.flat_map(|it| config.copies_of(it)).collect()
        };
        let rules = config.rules.iter().filter(|(_, bound)| bound.covers(config, shard));
        Self(rules.map(|(name, bound)| (name, &bound.rule, rivals(bound))).collect())
    }

    pub fn broken_by(&self, slot: GroupIndex, group: &Group) -> impl Iterator<Item = (&'a Name, &'a Rule)> {
        let broken =
            self.0.iter().filter(move |(_, rule, rivals)| !rule.suits(group) || rivals.contains(&slot));
        broken.map(|&(name, rule, _)| (name, rule))
    }
}

/// A rule that has given way, or that leaves shards with no group to serve them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Breach {
    /// The rule's name.
    pub name: Name,
    /// The rule. It has given way if it is preferred.
    pub rule: Rule,
    /// The shards concerned.
    pub shards: Vec<Shard>,
}

impl Config {
    /// A rule that does not give way, and that keeps `group` from having a copy of `shard`.
    pub fn rule_against(&self, shard: Shard, group: &str) -> Option<(&Name, &Rule)> {
        Terms::of(self, shard).broken_by(self.slot_of(group)?, self.group(group)?).find(|(_, it)| !it.prefer)
    }

    /// Whether `group` can have a copy of `shard` with no rule broken, and none giving way.
    pub fn suits(&self, shard: Shard, group: &str) -> bool {
        let breaks = |(slot, group)| Terms::of(self, shard).broken_by(slot, group).next().is_some();
        !self.has_rules() || !self.slot_of(group).zip(self.group(group)).is_some_and(breaks)
    }

    pub(crate) fn is_ruled(&self, shard: Shard) -> bool {
        self.rules.values().any(|bound| bound.covers(self, shard))
    }

    /// Whether the shard has no primary, or one that is away.
    pub(crate) fn is_stranded(&self, shard: Shard) -> bool {
        self.target(shard).and_then(|group| self.group(group)).is_none_or(|group| group.away)
    }

    /// The rules that are not met. With no group at all, it is not a rule that leaves a shard unserved.
    pub fn breaches(&self) -> Vec<Breach> {
        let mut groups = vec![None; self.slot_count()];
        self.slots().for_each(|(_, slot, group)| groups[slot] = Some(group));
        let is_there = |group: &Group| group.weight > 0 && !group.away;
        let has_groups = self.groups().any(|(_, group)| is_there(group));
        let is_unserved =
            |shard| self.copies_of(shard).next().and_then(|it| groups[it]).is_none_or(|it| it.away);
        let breach = |(name, bound): (&Name, &Bound)| {
            let shards: Vec<_> = match bound.rule.prefer {
                true => self.unlawful_members(bound),
                false => bound.members(self).filter(|&shard| has_groups && is_unserved(shard)).collect(),
            };
            (!shards.is_empty()).then(|| Breach { name: name.clone(), rule: bound.rule.clone(), shards })
        };
        let mut breaches: Vec<_> = self.rules.iter().filter_map(breach).collect();
        // A shard may be under several rules. One that no group suits is the likeliest cause.
        breaches.sort_by_key(|it| self.groups().any(|(_, group)| is_there(group) && it.rule.suits(group)));
        breaches
    }

    /// The shards of a rule that have a copy where it does not want one.
    fn unlawful_members(&self, bound: &Bound) -> Vec<Shard> {
        let mut is_unsuitable = vec![false; self.slot_count()];
        self.slots().for_each(|(_, slot, group)| is_unsuitable[slot] = !bound.rule.suits(group));
        let mut first_families = BTreeMap::new();
        for shard in bound.rule.apart.then(|| bound.members(self)).into_iter().flatten() {
            let family = bound.rule.family(shard);
            for slot in self.copies_of(shard) {
                is_unsuitable[slot] |= *first_families.entry(slot).or_insert(family) != family;
            }
        }
        bound.members(self).filter(|&shard| self.copies_of(shard).any(|slot| is_unsuitable[slot])).collect()
    }

    /// Refuses a rule that is new, if it asks nothing or names a shard that does not exist.
    pub(crate) fn check_new_rule(&self, name: &Name) -> Result<(), Refusal> {
        let Bound { rule, names, .. } = &self.rules[name];
        let problem = match names.iter().find(|name| self.shard_named(name).is_none()) {
            _ if rule.shards.is_empty() => "it names no shard".to_owned(),
            _ if rule.shards.len() > MAX_RULE_ITEMS => {
                format!("it lists more than {MAX_RULE_ITEMS} shards; use ranges or prefixes")
            }
            _ if rule.require.is_empty() && !rule.apart => {
                "it must require a label, or keep shards apart".to_owned()
            }
            Some(shard) => format!("there is no shard {shard}"),
            None => return self.check_ranges(name),
        };
        Err(Refusal::InvalidRule { rule: name.clone(), problem })
    }

    fn check_ranges(&self, name: &Name) -> Result<(), Refusal> {
        let last = self.rules[name].ranges.last().map(|range| range.end - 1);
        let Some(last) = last.filter(|&last| !self.has_shard(last)) else { return Ok(()) };
        let problem = format!("there is no shard {last} (they are 0 to {})", self.shard_count() - 1);
        Err(Refusal::InvalidRule { rule: name.clone(), problem })
    }

    /// Refuses rules that are too much for the planner.
    pub(crate) fn check_rule_limits(&self) -> Result<(), Refusal> {
        let too_many = |limit, what| Err(Refusal::TooManyForRules { limit, what });
        if self.rules.len() > MAX_RULES {
            return too_many(MAX_RULES, "rules");
        }
        if self.has_rules() && self.group_count() > MAX_GROUPS_WITH_RULES {
            return too_many(MAX_GROUPS_WITH_RULES, "groups beside its rules");
        }
        let mut kept_apart = BTreeMap::new();
        for (name, bound) in self.rules.iter().filter(|(_, bound)| bound.rule.apart) {
            for shard in bound.members(self) {
                if let Some(other) = kept_apart.insert(shard, name) {
                    let rules = [other.clone(), name.clone()];
                    return Err(Refusal::ApartTwice { shard: self.label(shard), rules });
                }
                if kept_apart.len() > MAX_APART_SHARDS {
                    return too_many(MAX_APART_SHARDS, "shards that are kept apart");
                }
            }
        }
        Ok(())
    }

    /// Refuses an assignment from outside that breaks a rule.
    #[doc(hidden)]
    pub fn check_obeys_rules(&self) -> Result<(), Refusal> {
        self.check_rule_limits()?;
        self.rules.keys().try_for_each(|name| self.check_ranges(name))?;
        for (name, bound) in self.rules.iter().filter(|(_, bound)| !bound.rule.prefer) {
            if let Some(&shard) = self.unlawful_members(bound).first() {
                let problem = format!("the assignment of shard {} breaks it", self.label(shard));
                return Err(Refusal::InvalidRule { rule: name.clone(), problem });
            }
        }
        Ok(())
    }
}

impl Bound {
    pub fn covers(&self, config: &Config, shard: Shard) -> bool {
        self.is_all
            || match config.shard_name(shard) {
                Some(name) => self.names.contains(name) || self.has_prefix_of(name),
                None => {
                    let next = self.ranges.partition_point(|range| range.end <= shard);
                    self.ranges.get(next).is_some_and(|range| range.contains(&shard))
                }
            }
    }

    /// Each of its shards that exists, once.
    pub fn members<'a>(&'a self, config: &'a Config) -> impl Iterator<Item = Shard> + 'a {
        let count = config.shard_count();
        let all = (0..if self.is_all { count } else { 0 }).filter(|&shard| config.has_shard(shard));
        let numbered = self.ranges.iter().flat_map(move |range| range.start..range.end.min(count));
        let named =
            self.names.iter().filter(|it| !self.has_prefix_of(it)).filter_map(|it| config.shard_named(it));
        let prefixed =
            config.names.iter().flat_map(|names| self.prefixes.iter().flat_map(|it| names.starting_with(it)));
        all.chain(numbered.chain(named).chain(prefixed).filter(|_| !self.is_all))
    }
}
