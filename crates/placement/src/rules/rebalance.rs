//! The planner for maps with rules. [`quotas`] says how many copies of each class each group gets, and this moves them.

use super::{
    classes::Classes,
    mend::{make_room, mend},
    quotas,
};
use crate::{
    config::Config,
    copies::{
        Scope, holders, primaries,
        table::{NOWHERE, Table},
        zones::{GroupRank, Zones},
    },
    keys::Shard,
};

/// As [`crate::copies::rebalance`].
pub(crate) fn rebalance(config: &mut Config, standbys: u32, scope: Scope, keep_primaries: bool) {
    let zones = Zones::of(config, standbys);
    let has_standbys = config.standby_count() > 0;
    if scope == Scope::Copies {
        let with_siblings = config.rules.values().filter(|it| it.rule.apart && it.rule.siblings > Some(1));
        let siblings: Vec<_> = with_siblings.flat_map(|it| it.members(config)).collect();
        mend(config, siblings.iter().copied(), standbys);
        for shard in siblings {
            if config.target(shard).is_none() {
                make_room(config, shard, standbys);
            }
        }

        let mut table = Table::read(config, &zones, keep_primaries);
        let mut classes = Classes::of(config, &zones);
        classes.count(config, &mut table);
        let quotas = quotas::decide(&classes.all, &zones, standbys + 1);
        match has_standbys {
            true => move_copies(config, &mut table, &zones, &classes, &quotas, standbys),
            false => move_primaries(&mut table, &classes, quotas),
        }
        table.write(config, &zones, scope);
    }
    if has_standbys {
        choose_primaries(config, &zones, standbys, scope, keep_primaries);
    }
}

/// For a map with one copy of each shard. A group keeps the lowest shards of each class.
fn move_primaries(table: &mut Table, classes: &Classes, mut quotas: Vec<Vec<u32>>) {
    for (quota, class) in quotas.iter_mut().zip(&classes.all) {
        quota.iter_mut().zip(&class.pinned).for_each(|(quota, pinned)| *quota -= pinned);
    }
    let mut freed = Vec::new();
    for (row, &place) in table.before.iter().enumerate().filter(|&(row, _)| !table.pinned[row]) {
        match quotas[classes.number_of(table.shards[row])].get_mut(place as usize) {
            Some(quota @ 1..) => *quota -= 1,
            _ => freed.push(row),
        }
    }
    let mut takers = vec![0; quotas.len()];
    for row in freed {
        let class = classes.number_of(table.shards[row]);
        let (quota, taker) = (&mut quotas[class], &mut takers[class]);
        *taker += quota[*taker..].iter().take_while(|&&room| room == 0).count();
        table.after[row] = quota.get_mut(*taker).map_or(NOWHERE, |room| {
            *room -= 1;
            *taker as GroupRank
        });
    }
}

/// Plans each class as a map of its own, in which each group's weight is its quota.
fn move_copies(
    config: &Config,
    table: &mut Table,
    zones: &Zones,
    classes: &Classes,
    quotas: &[Vec<u32>],
    standbys: u32,
) {
    let mut rows = vec![Vec::new(); quotas.len()];
    (0..table.rows()).for_each(|row| rows[classes.number_of(table.shards[row])].push(row));
    let places = zones.places_by_slot(config);
    for (rows, quota) in rows.iter().zip(quotas).filter(|(rows, _)| !rows.is_empty()) {
        let own =
            Zones::weighted(config, standbys, |slot, _| quota.get(places[slot] as usize).map_or(0, |it| *it));
        let own_places = own.places_by_slot(config);
        let inward =
            |place: GroupRank| zones.groups.get(place as usize).map_or(NOWHERE, |it| own_places[it.slot]);
        let outward = |place: GroupRank| own.groups.get(place as usize).map_or(NOWHERE, |it| places[it.slot]);
        let mut part = table.part(rows.iter().copied(), inward);
        holders::choose(&mut part, &own, false);
        for (own_row, &row) in rows.iter().enumerate() {
            // The first seat is the primary's for now: the old one, or else a copy that exists.
            let mut seats = part.after(own_row).to_vec();
            let before = part.before(own_row);
            seats.sort_by_key(|&it| {
                (it == NOWHERE, before.iter().position(|&old| old == it).unwrap_or(usize::MAX))
            });
            table.after_mut(row).iter_mut().zip(seats).for_each(|(seat, place)| *seat = outward(place));
        }
    }
}

fn choose_primaries(config: &mut Config, zones: &Zones, standbys: u32, scope: Scope, keep_primaries: bool) {
    let mut is_there = vec![false; config.slot_count()];
    zones.groups.iter().for_each(|group| is_there[group.slot] = !group.away);
    let lacks_a_server = |config: &Config, shard: Shard| {
        !config.copies_of(shard).any(|slot| is_there[slot])
            && config.has_shard(shard)
            && config.is_ruled(shard)
    };
    // With no copy on a group that is there, a shard under a rule needs a lawful one. Any other may go anywhere.
    let stranded: Vec<_> = (0..config.shard_count()).filter(|&it| lacks_a_server(config, it)).collect();
    if is_there.contains(&true) {
        mend(config, stranded, standbys);
    }
    let whole = Table::read(config, zones, keep_primaries);
    let servable = (0..whole.rows()).filter(|&row| !lacks_a_server(config, whole.shards[row]));
    let mut table = whole.part(servable, |place| place);
    primaries::choose(&mut table, zones, scope);
    table.write(config, zones, Scope::Failover);
}
