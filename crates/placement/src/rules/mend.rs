//! Gives single shards the copies that they should have, within their rules. No other shard moves.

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
