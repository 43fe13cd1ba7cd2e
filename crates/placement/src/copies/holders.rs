//! Chooses the groups that hold each shard's copies. A copy costs 1 on a group that had none of the shard.

use std::{collections::BTreeMap, ops::Range};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    flow::{Flow, Shards},
    shares::{self, Share},
    table::{NOWHERE, Table},
    zones::{GroupRank, Zones},
};
use crate::limits::MAX_STANDBYS;

const MAX_COPIES: usize = MAX_STANDBYS as usize + 1;

/// Rows are shuffled in blocks, of which a map has at most this many, so that a large one is still read in runs.
const MAX_BLOCKS: usize = 8192;

pub(crate) fn choose(table: &mut Table, zones: &Zones, takes_runs: bool) {
    let blocks = blocks(table.rows(), (!takes_runs).then_some(zones.groups.len() as u64));
    let shares = shares::of_copies(zones, table.rows() as u32, &table.pins(zones));
    let mut holders =
        Holders { changed: vec![false; table.rows()], table, zones, targets: Vec::new(), blocks };
    let mut counts = holders.keep_what_fits();
    holders.fill_gaps(&mut counts, &shares);
    Flow::new(&counts, &shares).solve(&mut holders);
}

/// The order in which rows give up copies. If each new group took from the same run of shards, it would share them with
/// the few groups that came just before, and those would take all its load when it died.
fn blocks(rows: usize, seed: Option<u64>) -> Vec<Range<usize>> {
    let size = rows.div_ceil(MAX_BLOCKS).max(1);
    let mut blocks: Vec<_> =
        (0..rows).step_by(size).rev().map(|start| start..rows.min(start + size)).collect();
    if let Some(seed) = seed {
        blocks.sort_by_cached_key(|block| xxh3_64_with_seed(&(block.start as u64).to_le_bytes(), seed));
    }
    blocks
}

struct Holders<'a> {
    blocks: Vec<Range<usize>>,
    table: &'a mut Table,
    zones: &'a Zones,
    /// For each row, whether it may differ from what it was.
    changed: Vec<bool>,
    /// The groups at each distance, by price.
    targets: Vec<BTreeMap<u32, Vec<GroupRank>>>,
}

impl Holders<'_> {
    /// Keeps as many of each shard's copies as the zones allow, at the start of its row. Counts them by group.
    fn keep_what_fits(&mut self) -> Vec<u32> {
        let mut counts = vec![0; self.zones.groups.len()];
        for (seats, changed) in self.table.after.chunks_exact_mut(self.table.width).zip(&mut self.changed) {
            let mut kept = 0;
            for seat in 0..seats.len() {
                let place = std::mem::replace(&mut seats[seat], NOWHERE);
                if place != NOWHERE && self.zones.has_room(&seats[..kept], place) {
                    seats[kept] = place;
                    kept += 1;
                    counts[place as usize] += 1;
                }
            }
            *changed = kept < self.zones.copies || (kept < seats.len() && self.zones.copies > 0);
        }
        counts
    }

    /// Makes the copies that are missing, on groups that are under their share where it can.
    fn fill_gaps(&mut self, counts: &mut [u32], shares: &[Share]) {
        let all: Vec<GroupRank> = (0..counts.len() as GroupRank).collect();
        let ceilings: Vec<u32> = shares.iter().map(|share| share.ceiling()).collect();
        let mut under: Vec<_> =
            all.iter().copied().filter(|&it| counts[it as usize] < ceilings[it as usize]).collect();
        for row in (0..self.table.rows()).filter(|&row| self.changed[row]) {
            let seats = self.table.after_mut(row);
            for seat in 0..self.zones.copies {
                if seats[seat] != NOWHERE {
                    continue;
                }
                let pick =
                    |among: &[GroupRank]| self.zones.pick(among, &seats[..seat], row * MAX_COPIES + seat);
                let place = pick(&under).or_else(|| pick(&all)).expect("an even spread can be completed");
                seats[seat] = place;
                counts[place as usize] += 1;
                if counts[place as usize] == ceilings[place as usize] {
                    remove(&mut under, place);
                }
            }
        }
    }

    /// A group at `distance` that the copy in this seat can move to for free.
    fn free_exchange(&self, flow: &Flow, row: usize, seat: usize, distance: u32) -> Option<GroupRank> {
        let (before, after) = (self.table.before(row), &self.table.after(row)[..self.zones.copies]);
        if seat == 0 && self.table.pinned[row] {
            return None;
        }
        let mut others = [NOWHERE; MAX_COPIES];
        others[..after.len()].copy_from_slice(after);
        others.swap(seat, after.len() - 1);
        let others = &others[..after.len() - 1];

        let cost = flow.price(after[seat]) + u32::from(!before.contains(&after[seat]));
        let former = before.iter().copied().find(|&place| {
            place != NOWHERE
                && flow.distance(place) == distance
                && flow.price(place) == cost
                && !flow.is_filled(place)
                && self.zones.admits(others, place)
        });
        former.or_else(|| {
            let candidates = self.targets[distance as usize].get(&cost.checked_sub(1)?)?;
            self.zones.pick(candidates, others, row * MAX_COPIES + seat)
        })
    }

    /// Whether a copy that the group always had might move to one at `distance`. It saves looking at each of them.
    fn may_give_up(&self, flow: &Flow, group: GroupRank, distance: u32) -> bool {
        let candidates =
            flow.price(group).checked_sub(1).and_then(|it| self.targets[distance as usize].get(&it));
        candidates.is_some_and(|candidates| {
            let zone = &self.zones.zone(group).places;
            let next = candidates.get(candidates.partition_point(|&place| place < zone.start));
            self.zones.spare > 0 || next.is_some_and(|place| zone.contains(place))
        })
    }
}

impl Shards for Holders<'_> {
    const LIMIT: u32 = u32::MAX;

    fn search(&mut self, flow: &mut Flow, distance: u32, targets: &[GroupRank]) {
        let mut by_price = BTreeMap::<_, Vec<_>>::new();
        targets.iter().for_each(|&place| by_price.entry(flow.price(place)).or_default().push(place));
        self.targets.truncate(distance as usize);
        self.targets.push(by_price);

        let groups = 0..self.zones.groups.len() as GroupRank;
        let hopeful: Vec<bool> = groups.map(|group| self.may_give_up(flow, group, distance)).collect();
        let any_hopeful = hopeful.contains(&true);
        for row in (0..self.table.rows()).filter(|&row| any_hopeful || self.changed[row]) {
            if flow.has_reached_all() || targets.is_empty() {
                return;
            }
            for (seat, &group) in self.table.after(row)[..self.zones.copies].iter().enumerate() {
                if flow.is_cut_off(group)
                    && (hopeful[group as usize] || self.changed[row])
                    && self.free_exchange(flow, row, seat, distance).is_some()
                {
                    flow.reach(group, distance + 1);
                }
            }
        }
    }

    fn exchange(&mut self, flow: &mut Flow) {
        // The first seat is last, because that is where a primary is.
        for seats in [1..self.zones.copies, 0..1] {
            for row in self.blocks.clone().into_iter().flat_map(Range::rev) {
                for seat in seats.clone() {
                    let from = self.table.after(row)[seat];
                    if !flow.has_excess(from) {
                        continue;
                    }
                    let Some(to) = self.free_exchange(flow, row, seat, flow.distance(from) - 1) else {
                        continue;
                    };
                    self.table.after_mut(row)[seat] = to;
                    self.changed[row] = true;
                    flow.pass(from, to);
                    if flow.is_filled(to) {
                        self.targets[0].entry(flow.price(to)).and_modify(|places| remove(places, to));
                    }
                }
            }
        }
    }
}

fn remove(ascending: &mut Vec<GroupRank>, place: GroupRank) {
    if let Ok(at) = ascending.binary_search(&place) {
        ascending.remove(at);
    }
}
