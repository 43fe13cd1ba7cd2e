//! The groups that have weight, by zone, and which of them one shard's copies may be on.

use std::ops::Range;

use crate::{config::Config, group::Group, seats::GroupIndex};

/// A group's index in [`Zones::groups`]. Unlike a slot, it is the same on every replica.
pub(crate) type GroupRank = u32;

/// An empty seat, or one on a group that has left or has no weight.
pub(crate) const NOWHERE: GroupRank = GroupRank::MAX;

pub(crate) struct Member {
    pub slot: GroupIndex,
    pub weight: u64,
    pub away: bool,
    /// Its position in name order.
    pub rank: u32,
}

pub(crate) struct Zone {
    pub places: Range<GroupRank>,
    /// Every shard has `least` or `most` copies in the zone. They differ by 1 at most.
    pub least: u32,
    pub most: u32,
}

pub(crate) struct Zones {
    /// By zone, and then by name.
    pub groups: Vec<Member>,
    pub zones: Vec<Zone>,
    /// Indexed by place.
    zone_of: Vec<u32>,
    /// How many copies each shard has.
    pub copies: usize,
    /// How many of those are left when each zone has its least.
    pub spare: u32,
}

impl Zones {
    pub fn of(config: &Config, standbys: u32) -> Self {
        Self::weighted(config, standbys, |_, group| group.weight)
    }

    /// As if each group had this `weight`.
    pub fn weighted(config: &Config, standbys: u32, weight: impl Fn(GroupIndex, &Group) -> u32) -> Self {
        let mut all: Vec<_> =
            (0..).zip(config.slots()).filter(|&(_, (_, slot, group))| weight(slot, group) > 0).collect();
        all.sort_by_key(|(_, (.., group))| &group.zone);
        let mut zones = Vec::new();
        let mut zone_of = Vec::new();
        for members in all.chunk_by(|(_, (.., a)), (_, (.., b))| a.zone.is_some() && a.zone == b.zone) {
            let first = zone_of.len() as GroupRank;
            zone_of.resize(zone_of.len() + members.len(), zones.len() as u32);
            zones.push(Zone { places: first..zone_of.len() as GroupRank, least: 0, most: 0 });
        }

        // Copies are dealt to the zones a round at a time. `rounds` is how many rounds are complete.
        let copies = (standbys + 1).min(all.len() as u32);
        let dealt = |rounds: u32| zones.iter().map(|zone| rounds.min(zone.places.len() as u32)).sum::<u32>();
        let rounds = (0..=copies).rev().find(|&rounds| dealt(rounds) <= copies).unwrap_or(0);
        let spare = copies - dealt(rounds);
        for zone in &mut zones {
            zone.least = rounds.min(zone.places.len() as u32);
            zone.most = (rounds + spare.min(1)).min(zone.places.len() as u32);
        }
        let groups = all
            .into_iter()
            .map(|(rank, (_, slot, group))| Member {
                slot,
                weight: weight(slot, group).into(),
                away: group.away,
                rank,
            })
            .collect();
        Self { groups, zones, zone_of, copies: copies as usize, spare }
    }

    pub fn places_by_slot(&self, config: &Config) -> Vec<GroupRank> {
        let mut places = vec![NOWHERE; config.slot_count()];
        (0..).zip(&self.groups).for_each(|(place, group)| places[group.slot] = place);
        places
    }

    pub fn zone(&self, place: GroupRank) -> &Zone {
        &self.zones[self.zone_of[place as usize] as usize]
    }

    pub fn share_a_zone(&self, a: GroupRank, b: GroupRank) -> bool {
        self.zone_of[a as usize] == self.zone_of[b as usize]
    }

    /// Whether a shard with copies on `others` may have one more in the zone of `place`, and still be spread evenly
    /// when it has them all.
    pub fn has_room(&self, others: &[GroupRank], place: GroupRank) -> bool {
        let beside = |others: &[GroupRank], place| {
            others.iter().filter(|&&other| self.share_a_zone(other, place)).count() as u32
        };
        let spare_used = || {
            let is_spare =
                |&(i, &other): &(usize, &GroupRank)| beside(&others[..i], other) >= self.zone(other).least;
            others.iter().enumerate().filter(is_spare).count() as u32
        };
        let (zone, there) = (self.zone(place), beside(others, place));
        there < zone.least || (there < zone.most && spare_used() < self.spare)
    }

    pub fn admits(&self, others: &[GroupRank], place: GroupRank) -> bool {
        !others.contains(&place) && self.has_room(others, place)
    }

    /// One of the ascending `candidates` that may have a copy beside `others`. Which one depends on `salt`, so that a
    /// group shares its shards with many others, and its failure spreads its work over them all.
    pub fn pick(&self, candidates: &[GroupRank], others: &[GroupRank], salt: usize) -> Option<GroupRank> {
        let hash = (salt as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hash = (hash ^ (hash >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let below = |bits: u64, len: usize| (((bits & 0xffff_ffff) * len as u64) >> 32) as usize;
        let (mut at, mut seen) = (below(hash >> 32, candidates.len()), 0);
        while seen < candidates.len() {
            let places = &self.zone(candidates[at]).places;
            let [start, end] =
                [places.start, places.end].map(|edge| candidates.partition_point(|&it| it < edge));
            if self.has_room(others, candidates[at]) {
                let (before, after) = candidates[start..end].split_at(below(hash >> 8, end - start));
                if let Some(&found) = after.iter().chain(before).find(|place| !others.contains(place)) {
                    return Some(found);
                }
            }
            seen += end - start;
            at = end % candidates.len();
        }
        None
    }
}
