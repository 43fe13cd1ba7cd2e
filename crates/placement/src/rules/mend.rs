//! Gives single shards the copies that they should have, within their rules. No other shard moves.

use std::collections::{BTreeMap, BTreeSet};

use super::terms::Terms;
use crate::{
    config::Config,
    group::Group,
    keys::Shard,
    seats::{GroupIndex, NOBODY, ShardEntry},
};

/// Keeps each lawful copy, drops the others, and adds those that are missing. It takes a pass over the groups for each.
pub(crate) fn mend(config: &mut Config, shards: impl IntoIterator<Item = Shard>, standbys: u32) {
    for shard in shards {
        let mut chosen = choose(config, shard, standbys as usize + 1);
        let primary = if chosen.is_empty() { NOBODY } else { chosen.remove(0) };
        if config.seats.get(shard).map(ShardEntry::slot) != Some(primary) {
            config.seats.set(shard, ShardEntry::new(primary, false));
        }
        chosen.sort_by_key(|&slot| config.name_in(slot));
        config.set_standbys(shard, chosen);
    }
}

/// Finds a group for a shard that has none, at the cost of rivals that were one shard and are spread over several groups.
pub(super) fn make_room(config: &mut Config, shard: Shard, standbys: u32) {
    mend(config, [shard], standbys);
    if config.target(shard).is_some() {
        return;
    }
    let Some((group, rivals)) = spare_group(config, shard) else { return };
    for &rival in &rivals {
        let mut others: Vec<_> = config.copies_of(rival).filter(|&slot| slot != group).collect();
        if config.seats.get(rival).map(ShardEntry::slot) == Some(group) {
            config.seats.set(rival, ShardEntry::new(NOBODY, false));
        } else {
            others.remove(0);
        }
        config.set_standbys(rival, others);
    }
    mend(config, [shard].into_iter().chain(rivals), standbys);
}

/// A group that would suit `shard` but for one family of rivals, which has another group too. Also gives those rivals.
fn spare_group(config: &Config, shard: Shard) -> Option<(GroupIndex, Vec<Shard>)> {
    let binding = || config.rules.values().filter(|it| !it.rule.prefer && it.covers(config, shard));
    let apart = binding().find(|it| it.rule.apart)?;
    let (mut on_group, mut groups_of) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, BTreeSet<_>>::new());
    for rival in apart.members(config).filter(|&it| apart.rule.family(it) != apart.rule.family(shard)) {
        for slot in config.copies_of(rival) {
            on_group.entry(slot).or_default().push(rival);
            groups_of.entry(apart.rule.family(rival)).or_default().insert(slot);
        }
    }
    let primaries = |slot, rivals: &[Shard]| -> Vec<_> {
        rivals.iter().copied().filter(|&it| config.copies_of(it).next() == Some(slot)).collect()
    };
    let suitable =
        config.slots().filter(|(_, _, it)| it.weight > 0 && binding().all(|bound| bound.rule.suits(it)));
    suitable
        .filter_map(|(_, slot, _)| on_group.remove_entry(&slot))
        .filter(|(slot, rivals)| {
            groups_of[&apart.rule.family(rivals[0])].len() > 1
                && !primaries(*slot, rivals).into_iter().any(|it| config.is_pinned(it))
        })
        .min_by_key(|(slot, rivals)| primaries(*slot, rivals).len())
}

/// The primary comes first.
fn choose(config: &Config, shard: Shard, copies: usize) -> Vec<GroupIndex> {
    let terms = Terms::of(config, shard);
    let old: Vec<_> = config.copies_of(shard).collect();
    // Siblings keep together, so that their rivals have room.
    let is_sibling = |other: Shard| {
        let shares_a_family = |it: &crate::rule::Bound| it.rule.family(other) == it.rule.family(shard);
        config.rules.values().any(|it| shares_a_family(it) && it.covers(config, shard))
    };
    let siblings: Vec<_> = shard
        .checked_sub(1)
        .filter(|&it| is_sibling(it))
        .into_iter()
        .flat_map(|it| config.copies_of(it))
        .collect();
    let mut lawful: Vec<_> = (config.slots())
        .filter(|&(_, slot, group)| group.weight > 0 && terms.broken_by(slot, group).all(|(_, it)| it.prefer))
        .map(|(_, slot, group)| (slot, group, terms.broken_by(slot, group).count()))
        .collect();
    let mut chosen: Vec<(GroupIndex, &Group)> = Vec::new();
    while chosen.len() < copies {
        let rank = |&(slot, group, giving_way): &(GroupIndex, &Group, usize)| {
            let seat = old.iter().position(|&it| it == slot).unwrap_or(usize::MAX);
            let is_pin = seat == 0 && config.is_pinned(shard);
            let beside = chosen.iter().filter(|(_, it)| it.zone.is_some() && it.zone == group.zone).count();
            let fill = (u64::from(config.copies_in(slot) + 1) << 32) / u64::from(group.weight);
            let cannot_serve = chosen.is_empty() && group.away;
            (cannot_serve, !is_pin, giving_way, seat, !siblings.contains(&slot), group.away, beside, fill)
        };
        let Some(best) = (0..lawful.len()).min_by_key(|&place| rank(&lawful[place])) else { break };
        let (slot, group, _) = lawful.remove(best);
        chosen.push((slot, group));
    }
    chosen.into_iter().map(|(slot, _)| slot).collect()
}
