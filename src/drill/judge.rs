//! Decides whether an answer proves that a copy served a shard which it did not own. It does no I/O.
//!
//! It blames only on proof. The drill reads the routes again and again. If two readings show one holder at one epoch, then
//! nobody else owned the shard from the reply to the first until the sending of the second, however slow either was.
//! An answer counts only if its request lay wholly within such a time.
//!
//! Any copy may have had its answer from the owner, if only during a hand-off. So it is blamed only if the owner was
//! halted throughout.

use std::{collections::VecDeque, time::Duration};

pub const COPIES: usize = 3;
pub const SHARDS: usize = 12;

/// Since the drill began.
pub type Time = Duration;

pub fn copy_name(copy: usize) -> String {
    format!("copy-{}", copy + 1)
}

/// A time for which one copy certainly owned a shard.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tenure {
    pub holder: usize,
    pub epoch: u64,
    pub from: Time,
    pub until: Time,
}

/// A probe that got a 2xx.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Claim {
    pub copy: usize,
    pub shard: usize,
    pub sent: Time,
    pub answered: Time,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Violation {
    pub claim: Claim,
    pub owner: Tenure,
    /// The last time before that the copy owned the shard.
    pub former: Option<Tenure>,
}

#[derive(Default)]
pub struct Judge {
    tenures: [Vec<Tenure>; SHARDS],
    /// For each copy: the times for which it was certainly suspended or dead.
    halts: [Vec<(Time, Time)>; COPIES],
    /// Those that no reading of the routes has followed yet.
    pending: VecDeque<Claim>,
    /// When each copy was last sent a probe for each shard that it served.
    served: [[Time; SHARDS]; COPIES],
    /// The shortest time in which a probe was served.
    pub fastest: Option<Time>,
    pub claims: u64,
    pub violation: Option<Violation>,
}

impl Judge {
    /// Takes in one reading of the routes: each shard's holder and epoch.
    pub fn observe(&mut self, sent: Time, replied: Time, routes: impl Iterator<Item = Option<(usize, u64)>>) {
        for (tenures, route) in self.tenures.iter_mut().zip(routes) {
            let Some((holder, epoch)) = route else { continue };
            match tenures.last_mut().filter(|last| (last.holder, last.epoch) == (holder, epoch)) {
                Some(last) => last.until = sent,
                None => tenures.push(Tenure { holder, epoch, from: replied, until: sent }),
            }
        }
        while let Some(claim) = self.pending.pop_front_if(|claim| claim.answered <= sent) {
            self.weigh(claim);
        }
    }

    pub fn claim(&mut self, claim: Claim) {
        let served = &mut self.served[claim.copy][claim.shard];
        *served = claim.sent.max(*served);
        self.claims += 1;
        self.fastest = Some(self.fastest.unwrap_or(Time::MAX).min(claim.answered - claim.sent));
        self.pending.push_back(claim);
    }

    fn weigh(&mut self, claim: Claim) {
        let tenures = self.tenures[claim.shard].iter().rev();
        let mut earlier = tenures.skip_while(|it| it.from > claim.sent).copied();
        let Some(owner) = earlier.next().filter(|it| it.holder != claim.copy && claim.answered <= it.until)
        else {
            return;
        };
        let was_owner_halted = self.halts[owner.holder]
            .iter()
            .any(|&(from, until)| from <= claim.sent && claim.answered <= until);
        if was_owner_halted {
            let former = earlier.find(|it| it.holder == claim.copy);
            self.violation.get_or_insert(Violation { claim, owner, former });
        }
    }

    /// Call it once the copy has stopped.
    pub fn halt(&mut self, copy: usize, now: Time) {
        self.halts[copy].push((now, Time::MAX));
    }

    /// Call it before the copy runs again.
    pub fn end_halt(&mut self, copy: usize, now: Time) {
        self.halts[copy].iter_mut().for_each(|(_, until)| *until = now.min(*until));
    }

    /// The shards of which `copy` is the last known holder.
    pub fn shards_of(&self, copy: usize) -> Vec<usize> {
        (0..SHARDS).filter(|&shard| self.tenures[shard].last().is_some_and(|it| it.holder == copy)).collect()
    }

    /// The shards whose holders have served no probe that was sent after `since`.
    pub fn unserved(&self, since: Time) -> Vec<u32> {
        let is_served = |shard: usize| {
            self.tenures[shard].last().is_some_and(|it| self.served[it.holder][shard] > since.max(it.from))
        };
        (0..SHARDS).filter(|&shard| !is_served(shard)).map(|shard| shard as u32).collect()
    }

    /// Whether every claim that was answered by then has been weighed.
    pub fn has_weighed(&self, time: Time) -> bool {
        self.pending.front().is_none_or(|claim| claim.answered > time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Copy 0 has the shard until a reading that is sent at 20, and copy 1 from the reply at 45 until 90.
    fn verdict(prepare: impl Fn(&mut Judge), copy: usize, sent: u64, answered: u64) -> Option<Violation> {
        let (mut judge, at) = (Judge::default(), Time::from_millis);
        prepare(&mut judge);
        judge.claim(Claim { copy, shard: 0, sent: at(sent), answered: at(answered) });
        for (asked, replied, route) in
            [(0, 5, (0, 1)), (20, 25, (0, 1)), (30, 45, (1, 2)), (90, 120, (1, 2)), (130, 135, (1, 4))]
        {
            judge.observe(at(asked), at(replied), [Some(route)].into_iter());
        }
        judge.violation
    }

    #[test]
    fn only_a_request_that_lay_wholly_in_anothers_time_is_blamed() {
        let strict = |judge: &mut Judge| (0..COPIES).for_each(|copy| judge.halt(copy, Time::ZERO));
        assert_eq!(verdict(strict, 0, 45, 90).unwrap().former.unwrap().epoch, 1);
        assert_eq!(verdict(strict, 2, 5, 20).unwrap().former, None);
        // The last lies between two epochs of one holder, where another may have had a turn unseen.
        for (copy, sent, answered) in [(1, 50, 60), (0, 44, 60), (0, 50, 91), (1, 10, 21), (0, 100, 125)] {
            assert_eq!(verdict(strict, copy, sent, answered), None, "{copy} {sent} {answered}");
        }
    }

    #[test]
    fn a_copy_is_blamed_only_while_the_owner_is_halted() {
        let halted = |judge: &mut Judge| {
            judge.halt(1, Time::from_millis(50));
            judge.end_halt(1, Time::from_millis(70));
        };
        assert_eq!(verdict(halted, 0, 50, 70).unwrap().owner.holder, 1);
        assert_eq!([verdict(halted, 0, 49, 60), verdict(halted, 0, 60, 71)], [None; 2]);
    }
}
