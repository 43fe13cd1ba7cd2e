//! The load reports of a map's last few rounds, and the moves that they call for.

use std::{collections::VecDeque, sync::Arc};

use crate::{
    config::Config,
    keys::Shard,
    load::{BUDGET_ROUNDS, Balance, ROUNDS},
    name::Name,
};

/// Shards with their new groups, and why they move.
pub struct Decision {
    pub moves: Vec<(Shard, Name)>,
    pub reason: String,
}

/// Each list is by shard number, and ends with the last shard that has a report. A clone shares the lists.
#[derive(Default, Clone)]
pub struct Window {
    latest: Arc<Vec<u32>>,
    /// Oldest first.
    rounds: VecDeque<Arc<Vec<u32>>>,
    /// How many shards were moved in each of the last few rounds.
    moved: [usize; BUDGET_ROUNDS],
}

impl Window {
    pub fn report(&mut self, shard: Shard, load: u32) {
        let latest = Arc::make_mut(&mut self.latest);
        latest.resize(latest.len().max(shard as usize + 1), 0);
        latest[shard as usize] = load;
    }

    /// For a number that another shard is about to get.
    pub fn forget(&mut self, shard: Shard) {
        for loads in self.rounds.iter_mut().chain([&mut self.latest]) {
            Arc::make_mut(loads).get_mut(shard as usize).into_iter().for_each(|load| *load = 0);
        }
    }

    /// Gives each child an equal part of its parent's load.
    pub fn divide(&mut self, factor: u32) {
        for loads in self.rounds.iter_mut().chain([&mut self.latest]) {
            let parts = loads
                .iter()
                .flat_map(|load| (0..factor).map(move |i| load / factor + u32::from(i < load % factor)));
            *loads = Arc::new(parts.collect());
        }
    }

    /// A shard with no new report keeps its last.
    pub fn end_round(&mut self) {
        self.rounds.drain(..usize::from(self.is_full()));
        self.rounds.push_back(self.latest.clone());
        self.moved.rotate_right(1);
        self.moved[0] = 0;
    }

    /// Forgets all but the latest reports, so that nothing moves until a whole window has passed.
    pub fn restart(&mut self) {
        self.rounds.clear();
    }

    pub fn is_full(&self) -> bool {
        self.rounds.len() == ROUNDS
    }

    fn rounds(&self) -> impl DoubleEndedIterator<Item = &[u32]> {
        self.rounds.iter().map(|round| &round[..])
    }

    /// The load to plan with: each shard's median over the window and the latest reports. A burst does not sway a median.
    pub fn typical(&self) -> Vec<u32> {
        let lists: Vec<_> = self.rounds().chain([&self.latest[..]]).collect();
        let mut loads = Vec::with_capacity(lists.len());
        let median = |shard: usize| {
            loads.clear();
            loads.extend(lists.iter().filter_map(|list| list.get(shard)));
            let middle = loads.len() / 2;
            *loads.select_nth_unstable(middle).1
        };
        (0..self.latest.len()).map(median).collect()
    }

    /// The moves that the window calls for now, if any.
    pub fn decide(
        &self,
        config: &Config,
        min_load: u64,
        left_out: impl Fn(&Name) -> bool,
    ) -> Option<Decision> {
        let budget = (config.shards_in_use() as usize / 20).max(4).saturating_sub(self.moved.iter().sum());
        if !self.is_full() || budget == 0 {
            return None;
        }
        // The last round alone shows that most maps need nothing, and costs far less than the medians.
        let last = self.rounds().next_back()?;
        Balance::new(config, last, &left_out).out_of_balance([last])?;

        let loads = self.typical();
        let mut balance = Balance::new(config, &loads, left_out);
        let cause = balance.out_of_balance(self.rounds().rev()).filter(|_| balance.busiest() > min_load)?;
        let (group, load, share, busiest) = (cause.name.clone(), cause.load, cause.share, balance.busiest());
        let moves: Vec<_> =
            balance.plan(&[], budget).into_iter().map(|(shard, to)| (shard, to.clone())).collect();
        let reason = format!(
            "{group} had load {load}, against a share of {share}; the busiest group goes from {busiest} to {}",
            balance.busiest()
        );
        (!moves.is_empty()).then_some(Decision { moves, reason })
    }

    pub fn note_moves(&mut self, count: usize) {
        self.moved[0] += count;
    }
}
