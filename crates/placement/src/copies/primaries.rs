//! Chooses each shard's primary among its copies, and puts it first in its row.

use super::{
    Scope,
    flow::{Flow, Shards},
    shares::{self, Claim, Share},
    table::{NOWHERE, Table},
    zones::{GroupRank, Zones},
};

pub(crate) fn choose(table: &mut Table, zones: &Zones, scope: Scope) {
    // A group that is away has primaries only if every group is.
    let all_away = zones.groups.iter().all(|group| group.away);
    let eligible: Vec<bool> = zones.groups.iter().map(|group| !group.away || all_away).collect();
    if eligible.is_empty() {
        return;
    }
    let mut primaries = Primaries { table, eligible };
    primaries.rescue_stranded(zones);
    let shares = primaries.shares(zones);
    let counts = primaries.start(&shares);
    if scope == Scope::Copies {
        Flow::new(&counts, &shares).solve(&mut primaries);
    }
}

struct Primaries<'a> {
    table: &'a mut Table,
    /// Indexed by place.
    eligible: Vec<bool>,
}

impl Primaries<'_> {
    fn is_eligible(&self, place: GroupRank) -> bool {
        self.eligible.get(place as usize) == Some(&true)
    }

    /// Keeping the primary is free. A copy that exists is cheaper than one that has yet to be made.
    fn cost(&self, row: usize, place: GroupRank) -> u32 {
        self.table.before(row).iter().position(|&it| it == place).map_or(2, |seat| seat.min(1) as u32)
    }

    /// Moves one copy of each shard that has them all on groups which are away.
    fn rescue_stranded(&mut self, zones: &Zones) {
        let mut takers =
            (0..self.eligible.len() as GroupRank).filter(|&it| self.eligible[it as usize]).cycle();
        for row in 0..self.table.rows() {
            if !self.table.after(row).iter().any(|&place| self.is_eligible(place)) {
                let old = Some(self.table.before(row)[0]).filter(|&old| self.is_eligible(old));
                let taker = old.or_else(|| takers.next()).expect("a group is eligible");
                let seats = self.table.after_mut(row);
                let beside = seats.iter().position(|&it| it != NOWHERE && zones.share_a_zone(it, taker));
                seats[beside.unwrap_or(0)] = taker;
            }
        }
    }

    fn shares(&self, zones: &Zones) -> Vec<Share> {
        let mut copies = vec![0; zones.groups.len()];
        for (seats, &pinned) in self.table.after.chunks_exact(self.table.width).zip(&self.table.pinned) {
            for &place in seats[..if pinned { 1 } else { seats.len() }].iter().filter(|&&it| it != NOWHERE) {
                copies[place as usize] += 1;
            }
        }
        let claims = zones.groups.iter().zip(self.table.pins(zones)).zip(copies).zip(&self.eligible);
        let claims = claims.map(|(((group, pins), copies), &eligible)| match eligible {
            true => Claim { weight: group.weight, least: pins.into(), most: copies },
            false => Claim { weight: 0, least: 0, most: 0 },
        });
        shares::divide(self.table.rows() as u64, &claims.collect::<Vec<_>>())
    }

    /// Gives each shard its cheapest primary, and counts them by group.
    fn start(&mut self, shares: &[Share]) -> Vec<u32> {
        let mut counts = vec![0; shares.len()];
        let mut orphans = Vec::new();
        for row in 0..self.table.rows() {
            let old = self.table.before(row)[0];
            match self.table.after(row).iter().position(|&place| place == old) {
                Some(seat) if self.is_eligible(old) => {
                    self.table.after_mut(row).swap(0, seat);
                    counts[old as usize] += 1;
                }
                _ => orphans.push(row),
            }
        }
        let floors: Vec<i64> = shares.iter().map(|share| share.floor().into()).collect();
        for row in orphans {
            let copies = self.table.after(row).iter().enumerate().filter(|&(_, &it)| self.is_eligible(it));
            let over = |place: GroupRank| i64::from(counts[place as usize]) - floors[place as usize];
            let best = copies.min_by_key(|&(_, &place)| (self.cost(row, place), over(place)));
            let (seat, &place) = best.expect("no shard is stranded");
            self.table.after_mut(row).swap(0, seat);
            counts[place as usize] += 1;
        }
        counts
    }

    /// The seat of a standby at `distance` that can take over for free.
    fn free_exchange(&self, flow: &Flow, row: usize, distance: u32) -> Option<usize> {
        let seats = self.table.after(row);
        let total = |place| self.cost(row, place) + flow.price(place);
        (1..seats.len()).find(|&seat| {
            let place = seats[seat];
            self.is_eligible(place)
                && flow.distance(place) == distance
                && !flow.is_filled(place)
                && total(place) == total(seats[0])
                && !self.table.pinned[row]
        })
    }
}

impl Shards for Primaries<'_> {
    /// Evening out one primary is not worth changing more than this many, nor a pass over the map for each of them.
    const LIMIT: u32 = 24;

    fn search(&mut self, flow: &mut Flow, distance: u32, targets: &[GroupRank]) {
        for row in 0..self.table.rows() {
            if flow.has_reached_all() || targets.is_empty() {
                return;
            }
            let primary = self.table.after(row)[0];
            if flow.is_cut_off(primary) && self.free_exchange(flow, row, distance).is_some() {
                flow.reach(primary, distance + 1);
            }
        }
    }

    fn exchange(&mut self, flow: &mut Flow) {
        for row in (0..self.table.rows()).rev() {
            let from = self.table.after(row)[0];
            if flow.has_excess(from)
                && let Some(seat) = self.free_exchange(flow, row, flow.distance(from) - 1)
            {
                flow.pass(from, self.table.after(row)[seat]);
                self.table.after_mut(row).swap(0, seat);
            }
        }
    }
}
