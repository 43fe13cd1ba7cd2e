//! Places shards that have no group on the groups that are furthest under their share. It reads no other shard.

use std::collections::BTreeSet;

use crate::{
    config::Config,
    copies::{
        shares::{self, Claim, Share},
        zones::{GroupRank, Zones},
    },
    keys::Shard,
    rules,
    seats::{NOBODY, ShardEntry},
};

/// Gives each of `shards` a primary, unless it has one, and its standbys.
pub(crate) fn place(config: &mut Config, shards: &[Shard]) {
    let (ruled, shards): (Vec<_>, Vec<_>) = shards.iter().partition(|&&shard| config.is_ruled(shard));
    rules::mend(config, ruled, config.standby_count());
    let zones = Zones::of(config, config.standby_count());
    let total = config.shards_in_use();
    let all_away = zones.groups.iter().all(|group| group.away);
    let claims = zones.groups.iter().map(|group| Claim {
        weight: if group.away && !all_away { 0 } else { group.weight },
        least: 0,
        most: total.into(),
    });
    let mut primaries =
        Queue::new(&zones, shares::divide(total.into(), &claims.collect::<Vec<_>>()), |place| {
            config.seats.count(zones.groups[place].slot)
        });
    let mut copies =
        Queue::new(&zones, shares::of_copies(&zones, total, &vec![0; zones.groups.len()]), |place| {
            config.copies_in(zones.groups[place].slot)
        });
    let mut places = vec![None; config.slot_count()];
    (0..).zip(&zones.groups).for_each(|(place, group)| places[group.slot] = Some(place));

    for shard in shards {
        let mut chosen = Vec::new();
        match config.seats.get(shard).map_or(NOBODY, ShardEntry::slot) {
            NOBODY => {
                let is_eligible = |place| all_away || !zones.groups[place as usize].away;
                let Some(primary) = primaries.first(is_eligible) else { continue };
                config.seats.set(shard, ShardEntry::new(zones.groups[primary as usize].slot, false));
                primaries.add_one(primary);
                copies.add_one(primary);
                chosen.push(primary);
            }
            slot => chosen.extend(places[slot]),
        }
        let first_standby = chosen.len();
        while chosen.len() < zones.copies.min(first_standby + config.standbys.len())
            && let Some(standby) = copies.first(|place| zones.admits(&chosen, place))
        {
            copies.add_one(standby);
            chosen.push(standby);
        }
        let mut standbys: Vec<_> =
            chosen[first_standby..].iter().map(|&it| &zones.groups[it as usize]).collect();
        standbys.sort_by_key(|group| group.rank);
        config.set_standbys(shard, standbys.iter().map(|group| group.slot));
    }
}

/// The groups, from the one that is furthest under its share. Ties go by name.
struct Queue {
    order: BTreeSet<(i64, u32, GroupRank)>,
    entries: Vec<(Share, u32, u32)>,
}

impl Queue {
    fn new(zones: &Zones, shares: Vec<Share>, count: impl Fn(usize) -> u32) -> Self {
        let entries =
            shares.into_iter().enumerate().map(|(i, share)| (share, count(i), zones.groups[i].rank));
        let mut queue = Self { order: BTreeSet::new(), entries: entries.collect() };
        queue.order = (0..queue.entries.len() as GroupRank).map(|place| queue.key(place)).collect();
        queue
    }

    fn key(&self, place: GroupRank) -> (i64, u32, GroupRank) {
        let (share, count, rank) = self.entries[place as usize];
        (share.exceeded_by(count), rank, place)
    }

    fn first(&self, accept: impl Fn(GroupRank) -> bool) -> Option<GroupRank> {
        self.order.iter().map(|&(.., place)| place).find(|&place| accept(place))
    }

    fn add_one(&mut self, place: GroupRank) {
        self.order.remove(&self.key(place));
        self.entries[place as usize].1 += 1;
        self.order.insert(self.key(place));
    }
}
