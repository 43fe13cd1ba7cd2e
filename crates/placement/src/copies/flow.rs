//! Brings every group to the floor or the ceiling of its share, at the least cost.
//!
//! This is a minimum-cost flow, solved with prices, on a graph that is never built. Each group has a price, and each
//! shard is always on the groups that are cheapest for it, counting the price and the cost of a change. So a shard may
//! only make a *free* exchange: from one group to another that is exactly as cheap.
//!
//! A round finds how many free exchanges each group is from one that has too few (its *distance*), and then lets the
//! groups that have too many pass shards one step closer. When none of them can, every group that is cut off gets
//! dearer by 1, which makes more exchanges free.
//!
//! Which groups get a ceiling is part of the flow. One more node, the *pool*, takes a unit from a group by raising its
//! quota, and gives it one by lowering it.

use super::{shares::Share, zones::GroupRank};

const CUT_OFF: u32 = u32::MAX;

/// The shards' side of a flow.
pub(super) trait Shards {
    /// The search gives up at this price or distance.
    const LIMIT: u32;

    /// Calls [`Flow::reach`] for each cut-off group with a free exchange to one of `targets`, which are ascending and
    /// are all the groups at `distance`. It may stop when [`Flow::has_reached_all`].
    fn search(&mut self, flow: &mut Flow, distance: u32, targets: &[GroupRank]);

    /// Makes free exchanges that [`Flow::leads_on`], and calls [`Flow::pass`] for each.
    fn exchange(&mut self, flow: &mut Flow);
}

pub(super) struct Flow {
    /// These three have an entry for each group, and then one for the pool.
    excess: Vec<i64>,
    price: Vec<u32>,
    distance: Vec<u32>,
    /// For each group, how far its quota may rise, and how far it may fall.
    may_rise: Vec<u32>,
    may_fall: Vec<u32>,
    /// How many nodes have an excess, and are cut off.
    unreached: usize,
}

impl Flow {
    pub fn new(counts: &[u32], shares: &[Share]) -> Self {
        let (mut excess, mut may_rise, mut may_fall) = (Vec::new(), Vec::new(), Vec::new());
        for (&count, share) in counts.iter().zip(shares) {
            let (floor, ceiling) = (share.floor(), share.ceiling());
            let quota = count.clamp(floor, ceiling);
            excess.push(i64::from(count) - i64::from(quota));
            may_rise.push(ceiling - quota);
            may_fall.push(quota - floor);
        }
        excess.push(-excess.iter().sum::<i64>());
        let nodes = excess.len();
        Self {
            excess,
            price: vec![0; nodes],
            distance: vec![CUT_OFF; nodes],
            may_rise,
            may_fall,
            unreached: 0,
        }
    }

    /// Runs until no group has too many, or none that has can pass any on.
    pub fn solve<S: Shards>(mut self, shards: &mut S) {
        let nodes = 0..self.excess.len();
        while self.excess.iter().any(|&excess| excess > 0) {
            self.find_distances(shards);
            if nodes.clone().any(|node| self.excess[node] > 0 && self.distance[node] != CUT_OFF) {
                self.use_pool();
                shards.exchange(&mut self);
                continue;
            }
            let prices = |cut_off: bool| {
                let side = self.distance.iter().zip(&self.price);
                side.filter(move |&(&distance, _)| (distance == CUT_OFF) == cut_off).map(|(_, &price)| price)
            };
            // No change costs more than 2, so past that gap a higher price frees no exchange.
            let is_hopeless = prices(true).min() > prices(false).max().map(|price| price + 2);
            if is_hopeless || prices(true).max() >= Some(S::LIMIT) {
                return;
            }
            nodes
                .clone()
                .filter(|&node| self.distance[node] == CUT_OFF)
                .for_each(|node| self.price[node] += 1);
        }
    }

    fn pool(&self) -> GroupRank {
        self.may_rise.len() as GroupRank
    }

    fn find_distances<S: Shards>(&mut self, shards: &mut S) {
        for (distance, &excess) in self.distance.iter_mut().zip(&self.excess) {
            *distance = if excess < 0 { 0 } else { CUT_OFF };
        }
        self.unreached = self.excess.iter().filter(|&&excess| excess > 0).count();
        let pool = self.pool();
        for distance in 0..S::LIMIT {
            let targets: Vec<_> = (0..pool).filter(|&group| self.distance(group) == distance).collect();
            if self.distance(pool) == distance {
                for group in 0..pool {
                    if self.may_rise[group as usize] > 0 && self.price(group) == self.price(pool) {
                        self.reach(group, distance + 1);
                    }
                }
            } else if targets.is_empty() {
                return;
            }
            if targets.iter().any(|&it| self.may_fall[it as usize] > 0 && self.price(it) == self.price(pool))
            {
                self.reach(pool, distance + 1);
            }
            shards.search(self, distance, &targets);
            if self.has_reached_all() {
                return;
            }
        }
    }

    fn use_pool(&mut self) {
        let pool = self.pool();
        for group in 0..pool {
            let is_free = self.may_rise[group as usize] > 0 && self.price(group) == self.price(pool);
            if is_free && self.has_excess(group) && self.leads_on(group, pool) {
                self.pass(group, pool);
                (self.may_rise[group as usize], self.may_fall[group as usize]) = (0, 1);
            }
        }
        for group in 0..pool {
            let is_free = self.may_fall[group as usize] > 0 && self.price(group) == self.price(pool);
            if is_free && self.has_excess(pool) && self.leads_on(pool, group) {
                self.pass(pool, group);
                (self.may_rise[group as usize], self.may_fall[group as usize]) = (1, 0);
            }
        }
    }

    pub fn price(&self, group: GroupRank) -> u32 {
        self.price[group as usize]
    }

    pub fn distance(&self, group: GroupRank) -> u32 {
        self.distance[group as usize]
    }

    pub fn is_cut_off(&self, group: GroupRank) -> bool {
        self.distance(group) == CUT_OFF
    }

    pub fn reach(&mut self, group: GroupRank, distance: u32) {
        if self.is_cut_off(group) {
            self.distance[group as usize] = distance;
            self.unreached -= usize::from(self.excess[group as usize] > 0);
        }
    }

    pub fn has_reached_all(&self) -> bool {
        self.unreached == 0
    }

    /// Whether the group has too many, and a way to be rid of one.
    pub fn has_excess(&self, group: GroupRank) -> bool {
        self.excess[group as usize] > 0 && !self.is_cut_off(group) && self.distance(group) > 0
    }

    /// Whether the group had too few when the round began, and has enough now.
    pub fn is_filled(&self, group: GroupRank) -> bool {
        self.distance(group) == 0 && self.excess[group as usize] >= 0
    }

    /// Whether `to` is one step closer than `from` to a group that has too few.
    pub fn leads_on(&self, from: GroupRank, to: GroupRank) -> bool {
        self.distance(to) == self.distance(from) - 1 && !self.is_filled(to)
    }

    pub fn pass(&mut self, from: GroupRank, to: GroupRank) {
        self.excess[from as usize] -= 1;
        self.excess[to as usize] += 1;
    }
}
