//! Balancing by load: when to act, and which shards to move.
//!
//! A group's *share* is its part of the total load, by weight. A shard that is larger than a share is *hot*. It gets a
//! group to itself, and the other groups share the rest.

use std::{cmp::Reverse, collections::BTreeSet};

use crate::{config::Config, keys::Shard, name::Name};

/// How many rounds of reports a window has.
pub const ROUNDS: usize = 12;
/// A twentieth of the shards, or 4, may move in this many rounds.
pub(crate) const BUDGET_ROUNDS: usize = 3;
/// A group is out of balance above or below these percentages of its share.
const TOO_BUSY: u64 = 110;
const TOO_IDLE: u64 = 75;
/// Moves go on until no group is above this percentage.
const GOOD_ENOUGH: u64 = 105;
/// How many shards of about the right load are looked through for one that the receiver has a copy of.
const LOOK_FOR_A_COPY: usize = 64;

/// One group's part in a [`Balance`].
#[derive(Debug, Clone)]
pub struct GroupLoad<'a> {
    pub name: &'a Name,
    pub load: u64,
    pub share: u64,
    pub weight: u64,
    /// Its hot shard, if it has one.
    hot: Option<Shard>,
    count: u32,
    most_shards: u32,
    /// The shards that it may give up, by load. It is filled when moves are first planned.
    movable: BTreeSet<(u64, Shard)>,
}

impl GroupLoad<'_> {
    /// The load that it may end with.
    fn limit(&self) -> u64 {
        if self.hot.is_some() { self.share } else { self.share * GOOD_ENOUGH / 100 }
    }

    fn room(&self) -> i64 {
        self.limit() as i64 - self.load as i64
    }

    fn can_take(&self) -> bool {
        self.count < self.most_shards && self.hot.is_none()
    }

    /// Its load for each unit of weight, in units small enough to compare.
    fn strain(&self) -> u128 {
        (u128::from(self.load) << 32) / u128::from(self.weight)
    }
}

/// The loads of a map's groups, and the moves that are planned so far.
pub struct Balance<'a> {
    config: &'a Config,
    loads: &'a [u32],
    groups: Vec<GroupLoad<'a>>,
    /// For each shard, its group's position in `groups`.
    owners: Vec<Option<usize>>,
    /// Each move's shard, and the group that it was on, if that one counts.
    moves: Vec<(Shard, Option<usize>)>,
    hot: Vec<Shard>,
}

impl<'a> Balance<'a> {
    /// `loads` is by shard. Groups that have no weight, are away or are `left_out` count for nothing, nor do their shards.
    pub fn new(config: &'a Config, loads: &'a [u32], left_out: impl Fn(&Name) -> bool) -> Self {
        let mut places = vec![None; config.slot_count()];
        let mut groups = Vec::new();
        for (name, slot, group) in
            config.slots().filter(|(name, _, it)| it.weight > 0 && !it.away && !left_out(name))
        {
            places[slot] = Some(groups.len());
            let (weight, count, movable) = (group.weight.into(), config.seats.count(slot), BTreeSet::new());
            groups.push(GroupLoad {
                name,
                load: 0,
                share: 0,
                weight,
                hot: None,
                count,
                most_shards: 0,
                movable,
            });
        }
        let owners = config.seats.iter().map(|seat| places[seat.slot()]).collect();
        let mut balance = Self { config, loads, groups, owners, moves: Vec::new(), hot: Vec::new() };
        for (group, load) in balance.sums(loads).into_iter().enumerate() {
            balance.groups[group].load = load;
        }
        let shards: u64 = balance.groups.iter().map(|group| u64::from(group.count)).sum();
        let weight: u64 = balance.groups.iter().map(|group| group.weight).sum();
        balance
            .groups
            .iter_mut()
            .for_each(|it| it.most_shards = (2 * shards * it.weight / weight).max(1) as u32);
        balance.share_out();
        balance
    }

    pub fn groups(&self) -> &[GroupLoad<'a>] {
        &self.groups
    }

    /// Whether the shard is larger than a share.
    pub fn is_hot(&self, shard: Shard) -> bool {
        self.hot.contains(&shard)
    }

    pub fn hot_count(&self) -> usize {
        self.hot.len()
    }

    pub fn busiest(&self) -> u64 {
        self.groups.iter().map(|group| group.load).max().unwrap_or(0)
    }

    /// A group that was out of balance in the same way in every one of `rounds`, each of which has a load for each shard.
    pub fn out_of_balance<'r>(&self, rounds: impl IntoIterator<Item = &'r [u32]>) -> Option<&GroupLoad<'a>> {
        let mut suspects: Vec<_> =
            (0..self.groups.len()).flat_map(|group| [(group, true), (group, false)]).collect();
        for round in rounds {
            let sums = self.sums(round);
            let plain = || self.groups.iter().zip(&sums).filter(|(group, _)| group.hot.is_none());
            let (total, weight) =
                plain().fold((0, 0), |(total, weight), (it, sum)| (total + sum, weight + it.weight));
            suspects.retain(|&(group, is_busy)| {
                let share = match self.groups[group].hot {
                    // In a round in which its shard was not hot, it had an ordinary share.
                    Some(shard) => load_in(round, shard).max(part(total, self.groups[group].weight, weight)),
                    None => part(total, self.groups[group].weight, weight),
                };
                if is_busy {
                    sums[group] * 100 > share * TOO_BUSY
                } else {
                    sums[group] * 100 < share * TOO_IDLE
                }
            });
            if suspects.is_empty() {
                break;
            }
        }
        let groups = suspects.into_iter().map(|(group, is_busy)| (is_busy, &self.groups[group]));
        groups.max_by_key(|(is_busy, group)| (*is_busy, group.strain())).map(|(_, group)| group)
    }

    /// Plans up to `budget` moves, and gives each shard with its new group.
    ///
    /// `orphans` have lost their group, and the config has them somewhere only for now. They are placed first, largest
    /// first, and cost nothing of the budget.
    pub fn plan(&mut self, orphans: &[Shard], budget: usize) -> Vec<(Shard, &'a Name)> {
        // Two such shards could be planned onto one group, so they stay where they are.
        let rules = self.config.rules.values().filter(|it| it.rule.apart);
        let apart: BTreeSet<_> = rules.flat_map(|it| it.members(self.config)).collect();
        for (shard, owner) in (0..).zip(&self.owners) {
            let load = load_in(self.loads, shard);
            if let Some(owner) =
                owner.filter(|_| load > 0 && !self.config.is_pinned(shard) && !apart.contains(&shard))
            {
                self.groups[owner].movable.insert((load, shard));
            }
        }
        let is_movable = |&shard: &Shard| {
            self.owners[shard as usize]
                .is_some_and(|it| self.groups[it].movable.contains(&(self.load(shard), shard)))
        };
        let mut orphans: Vec<_> = orphans.iter().copied().filter(is_movable).collect();
        orphans.sort_by_key(|&shard| Reverse(self.load(shard)));
        let was_on: Vec<_> = orphans.iter().map(|&shard| self.put(shard, None)).collect();
        // A hot orphan leaves the room that it had for now, and as the largest it is the first to take it again.
        self.groups.iter_mut().for_each(|it| _ = it.hot.take_if(|hot| self.owners[*hot as usize].is_none()));
        for (&shard, was_on) in orphans.iter().zip(was_on) {
            self.put(shard, self.roomiest(|it| self.suits(shard, it)).or(was_on));
            self.moves.push((shard, None));
        }
        self.share_out();

        let budget = budget.saturating_add(self.moves.len());
        let mut given_up = vec![false; self.groups.len()];
        while self.moves.len() < budget {
            let over =
                (0..self.groups.len()).filter(|&group| self.groups[group].room() < 0 && !given_up[group]);
            let Some(donor) = over.max_by_key(|&group| self.groups[group].strain()) else { break };
            given_up[donor] = !self.shed_one(donor) && !self.make_room(donor, budget);
        }
        let moved: BTreeSet<_> = self.moves.iter().map(|&(shard, _)| shard).collect();
        let now_on = |shard: Shard| Some((shard, self.groups[self.owners[shard as usize]?].name));
        moved
            .into_iter()
            .filter_map(now_on)
            .filter(|&(shard, to)| self.config.target(shard) != Some(to))
            .collect()
    }

    /// The groups for new shards, in turn. Each is taken to bring the mean load of the shards that there are.
    pub fn takers(&self) -> impl Iterator<Item = &'a Name> {
        let total: u64 = self.groups.iter().map(|group| group.load).sum();
        let mean = (total / u64::from(self.config.shards_in_use().max(1))).max(1);
        let key = move |place: usize, load: u64| {
            ((u128::from(load) << 32) / u128::from(self.groups[place].weight), place, load)
        };
        let mut order: BTreeSet<_> =
            self.groups.iter().enumerate().map(|(place, it)| key(place, it.load)).collect();
        std::iter::from_fn(move || {
            let (_, place, load) = order.pop_first()?;
            order.insert(key(place, load + mean));
            Some(self.groups[place].name)
        })
    }

    fn load(&self, shard: Shard) -> u64 {
        load_in(self.loads, shard)
    }

    fn sums(&self, loads: &[u32]) -> Vec<u64> {
        let mut sums = vec![0; self.groups.len()];
        for (owner, &load) in self.owners.iter().zip(loads) {
            owner.iter().for_each(|&group| sums[group] += u64::from(load));
        }
        sums
    }

    /// Finds the hot shards, and sets each group's share.
    fn share_out(&mut self) {
        let mut weights: Vec<_> = self.groups.iter().map(|group| group.weight).collect();
        weights.sort_by_key(|&weight| Reverse(weight));
        let counted =
            (0..).zip(&self.owners).filter_map(|(shard, owner)| Some((self.load(shard), shard, (*owner)?)));
        let mut largest: Vec<_> = counted.collect();
        // At least one group is left for the rest.
        let most = weights.len().saturating_sub(1);
        if most < largest.len() {
            largest.select_nth_unstable_by_key(most, |&it| Reverse(it));
            largest.truncate(most);
        }
        largest.sort_unstable_by_key(|&it| Reverse(it));

        let mut total: u64 = self.groups.iter().map(|group| group.load).sum();
        let mut weight: u64 = weights.iter().sum();
        self.groups.iter_mut().for_each(|group| group.hot = None);
        self.hot.clear();
        for ((load, shard, owner), heaviest) in largest.into_iter().zip(weights) {
            if load * 100 <= part(total, heaviest, weight) * GOOD_ENOUGH {
                break;
            }
            (total, weight) = (total - load, weight - heaviest);
            self.hot.push(shard);
            // Otherwise it has yet to move to a group of its own.
            let group = &mut self.groups[owner];
            if group.hot.is_none() && group.weight >= heaviest {
                (group.hot, group.share) = (Some(shard), load);
            }
        }
        self.groups
            .iter_mut()
            .filter(|it| it.hot.is_none())
            .for_each(|it| it.share = part(total, it.weight, weight));
    }

    /// Moves a shard that may move, and gives the group that it was on.
    fn put(&mut self, shard: Shard, to: Option<usize>) -> Option<usize> {
        let entry = (self.load(shard), shard);
        let from = std::mem::replace(&mut self.owners[shard as usize], to);
        if let Some(group) = from.map(|group| &mut self.groups[group]) {
            (group.load, group.count) = (group.load - entry.0, group.count - 1);
            group.movable.remove(&entry);
        }
        if let Some(group) = to.map(|group| &mut self.groups[group]) {
            (group.load, group.count) = (group.load + entry.0, group.count + 1);
            group.movable.insert(entry);
        }
        from
    }

    fn transfer(&mut self, shard: Shard, to: usize) {
        let from = self.put(shard, Some(to));
        self.moves.push((shard, from));
    }

    fn suits(&self, shard: Shard, group: usize) -> bool {
        self.config.suits(shard, self.groups[group].name)
    }

    fn roomiest(&self, is_wanted: impl Fn(usize) -> bool) -> Option<usize> {
        let takers =
            (0..self.groups.len()).filter(|&group| self.groups[group].can_take() && is_wanted(group));
        takers.min_by_key(|&group| Reverse(self.groups[group].room()))
    }

    /// Moves one of the donor's shards that fits in the group with the most room. That is the largest which leaves the
    /// donor its share, or else the smallest.
    fn shed_one(&mut self, donor: usize) -> bool {
        let may_take = |to| to != donor && self.groups[donor].movable.iter().any(|it| self.suits(it.1, to));
        let Some(to) = self.roomiest(may_take) else { return false };
        let (from, room) = (&self.groups[donor], self.groups[to].room().max(0) as u64);
        let up_to = |load: u64| {
            from.movable
                .range(..=(load, Shard::MAX))
                .filter(|it| Some(it.1) != from.hot && self.suits(it.1, to))
        };
        let mut within = up_to(room.min(from.load.saturating_sub(from.share))).rev().peekable();
        let Some(&(best, shard)) = within.peek().copied().or_else(|| up_to(room).next()) else {
            return false;
        };
        let has_a_copy = |shard| self.config.standbys(shard).any(|group| group == self.groups[to].name);
        let alike = within.take(LOOK_FOR_A_COPY).take_while(|(load, _)| load * 2 >= best);
        let warm = alike.map(|&(_, shard)| shard).find(|&shard| has_a_copy(shard));
        self.transfer(warm.unwrap_or(shard), to);
        true
    }

    /// Moves a shard that does not fit, and sheds smaller ones from its receiver. It undoes that unless the peak falls.
    fn make_room(&mut self, donor: usize, budget: usize) -> bool {
        const RECEIVERS_TRIED: usize = 8;
        let from = &self.groups[donor];
        let Some(&(load, shard)) = from.movable.iter().find(|it| Some(it.1) != from.hot) else {
            return false;
        };
        let (peak, start) = (from.strain(), self.moves.len());
        let mut receivers: Vec<_> = (0..self.groups.len())
            .filter(|&it| it != donor && self.groups[it].can_take() && self.suits(shard, it))
            .collect();
        receivers.sort_by_key(|&group| Reverse(self.groups[group].room()));
        for to in receivers.into_iter().take(RECEIVERS_TRIED) {
            self.transfer(shard, to);
            // The shard is held out meanwhile, so that it is not the one that is shed.
            self.groups[to].movable.remove(&(load, shard));
            while self.groups[to].room() < 0 && self.moves.len() < budget && self.shed_one(to) {}
            self.groups[to].movable.insert((load, shard));
            // A gain of less than a fiftieth could be noise.
            if self.groups[to].strain() < peak - peak / 50 {
                return true;
            }
            for (shard, from) in self.moves.split_off(start).into_iter().rev() {
                self.put(shard, from);
            }
        }
        false
    }
}

fn load_in(loads: &[u32], shard: Shard) -> u64 {
    loads.get(shard as usize).copied().unwrap_or(0).into()
}

fn part(total: u64, weight: u64, of: u64) -> u64 {
    (u128::from(total) * u128::from(weight) / u128::from(of.max(1))) as u64
}
