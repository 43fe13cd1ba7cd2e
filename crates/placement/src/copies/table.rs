//! A config's shard table in the form that the planner works on: a flat row of places for each shard.

pub(crate) use super::zones::NOWHERE;
use super::{
    Scope,
    zones::{GroupRank, Zones},
};
use crate::{
    config::Config,
    keys::Shard,
    seats::{GroupIndex, NOBODY, ShardEntry},
};

pub(crate) struct Table {
    /// The shard of each row. Numbers that are not in use have no row.
    pub shards: Vec<Shard>,
    /// Seats in a row.
    pub width: usize,
    /// Where the copies were, with the primary first.
    pub before: Vec<GroupRank>,
    /// Where they are now. The primary is first again when [`super::primaries`] is done.
    pub after: Vec<GroupRank>,
    /// For each row, whether its primary must stay.
    pub pinned: Vec<bool>,
}

impl Table {
    pub fn read(config: &Config, zones: &Zones, keep_primaries: bool) -> Self {
        let places = zones.places_by_slot(config);
        let width = config.standbys.len() + 1;
        let mut before = vec![NOWHERE; config.shard_count() as usize * width];
        for (column, seats) in [&config.seats].into_iter().chain(&config.standbys).enumerate() {
            for (first, page) in seats.pages() {
                let rows = before[first as usize * width..].chunks_exact_mut(width);
                rows.zip(page).for_each(|(row, seat)| row[column] = places[seat.slot()]);
            }
        }
        let mut shards = Vec::with_capacity(config.shard_count() as usize);
        let mut pinned = Vec::with_capacity(shards.capacity());
        for (shard, &seat) in (0..).zip(config.seats.iter()).filter(|&(_, &it)| it != ShardEntry::UNUSED) {
            let row = shard as usize * width;
            let can_stay = || zones.groups.get(before[row] as usize).is_some_and(|group| !group.away);
            pinned.push((seat.pinned() || keep_primaries) && can_stay());
            if shards.len() < shard as usize {
                before.copy_within(row..row + width, shards.len() * width);
            }
            shards.push(shard);
        }
        before.truncate(shards.len() * width);
        Self { shards, width, after: before.clone(), before, pinned }
    }

    /// Some of its rows as they were, with each place `renumbered`.
    pub fn part(
        &self,
        rows: impl Iterator<Item = usize>,
        renumbered: impl Fn(GroupRank) -> GroupRank,
    ) -> Self {
        let (mut shards, mut before, mut pinned) = (Vec::new(), Vec::new(), Vec::new());
        for row in rows {
            shards.push(self.shards[row]);
            before.extend(self.before(row).iter().map(|&place| renumbered(place)));
            pinned.push(self.pinned[row]);
        }
        Self { shards, width: self.width, after: before.clone(), before, pinned }
    }

    pub fn rows(&self) -> usize {
        self.shards.len()
    }

    pub fn before(&self, row: usize) -> &[GroupRank] {
        &self.before[row * self.width..][..self.width]
    }

    pub fn after(&self, row: usize) -> &[GroupRank] {
        &self.after[row * self.width..][..self.width]
    }

    pub fn after_mut(&mut self, row: usize) -> &mut [GroupRank] {
        &mut self.after[row * self.width..][..self.width]
    }

    /// How many pinned primaries each group has.
    pub fn pins(&self, zones: &Zones) -> Vec<u32> {
        let mut pins = vec![0; zones.groups.len()];
        (0..self.rows())
            .filter(|&row| self.pinned[row])
            .for_each(|row| pins[self.before(row)[0] as usize] += 1);
        pins
    }

    pub fn write(&self, config: &mut Config, zones: &Zones, scope: Scope) {
        let member = |&place: &GroupRank| zones.groups.get(place as usize);
        let mut standbys: Vec<(u32, GroupIndex)> = Vec::new();
        let rows = self.before.chunks_exact(self.width).zip(self.after.chunks_exact(self.width));
        for (&shard, (before, after)) in self.shards.iter().zip(rows) {
            // A seat that reads as nowhere may still name a group, which only a full rebalance takes it from.
            let is_same =
                |(a, b): (&GroupRank, &GroupRank)| a == b && (*a != NOWHERE || scope < Scope::Copies);
            if before.iter().zip(after).all(is_same) {
                continue;
            }
            let primary = member(&after[0]).map_or(NOBODY, |group| group.slot);
            if before[0] != after[0] || primary == NOBODY {
                config.seats.set(shard, ShardEntry::new(primary, false));
            }
            standbys.extend(after[1..].iter().filter_map(member).map(|group| (group.rank, group.slot)));
            standbys.sort_unstable();
            config.set_standbys(shard, standbys.drain(..).map(|(_, slot)| slot));
        }
    }
}
