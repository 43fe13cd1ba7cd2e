//! Warm copies: who follows each shard, which copies are ready, and when one is dropped. All of this is from level 2.
//!
//! A *follower* is a group that has a copy of a shard beside its holder's, or is to build one. Every group that the config
//! names for the shard is a follower while its process is up and can follow. That includes a target that does not hold the
//! shard yet: its hand-off starts when it is ready, and needs no prepare. A former holder is a follower too, and is ready
//! from the start. A follower that the config does not name is dropped once there are enough ready copies without it.
//!
//! Following grants nothing. A follower serves only after an acquire order, which is given as it is for any other group.

use shardwright_host::Bug;
use shardwright_placement::{Name, Shard};
use shardwright_proto::model::{Health, Step};

use super::{
    entry::{Entry, Follower},
    group::GroupState,
    state::{Clock, Ledger},
};

impl Ledger {
    /// Brings the followers of the shards that have changed into line with the config, and starts those that may start.
    pub(super) fn tend_copies(&mut self, clock: &mut Clock) {
        for shard in std::mem::take(&mut self.changed_copies) {
            self.tend(shard, clock);
        }
        for group in
            self.changed_groups.clone().into_iter().filter(|_| !self.rules.paused).collect::<Vec<_>>()
        {
            while let Some(group_state) = self.group(&group)
                && group_state.catching_up < self.rules.max_handoffs as usize
                && let Some(&shard) = group_state.queued_follows.get_min()
            {
                self.update(shard, |entry| entry.order_follow(&group, clock));
            }
        }
        self.changed_copies.clear();
    }

    fn tend(&mut self, shard: Shard, clock: &mut Clock) {
        let Some(mut entry) = self.entry(shard).cloned() else { return };
        let is = |group: &Name, what: fn(&GroupState) -> bool| self.group(group).is_some_and(what);
        let can_follow = |group: &Name| is(group, |it| it.health() == Health::Up && it.record.follows);

        let missing =
            entry.wanted().filter(|&group| can_follow(group) && entry.groups().all(|it| it != group));
        let missing: Vec<_> = missing.map(|group| Follower::new(group.clone())).collect();
        entry.followers.extend(missing);

        // A cold standby will never be ready, and a group with a permit is about to go.
        let enough = entry
            .wanted()
            .filter(|&it| entry.holder_name() == Some(it) || !is(it, GroupState::is_cold))
            .count();
        for follower in entry.followers.clone() {
            let group = &follower.group;
            if entry.handoff_ends().any(|end| end == group) {
                continue;
            }
            let others = entry.ready().filter(|&it| it != group && !is(it, GroupState::has_permit)).count();
            let is_needed = follower.ready && entry.target.is_some() && others < enough;
            if !can_follow(group) || !(is_needed || entry.wanted().any(|it| it == group)) {
                entry.followers.retain(|it| it.group != *group);
                entry.order_drop(
                    (follower.epoch > 0).then(|| group.clone()),
                    follower.epoch,
                    !follower.ready,
                    clock,
                );
            } else if (follower.ready || follower.order > 0) && entry.has_another_primary(&follower) {
                entry.order_follow(group, clock);
            }
        }
        self.update(shard, |old| *old = entry);
    }

    /// Applies the acknowledgement of a follow order. Returns false, and changes nothing, if that is no longer pending.
    pub fn ack_follow(&mut self, shard: Shard, epoch: u64, error: Option<&str>, clock: &mut Clock) -> bool {
        let Some(group) = self.follow_addressee(shard, epoch).cloned() else { return false };
        self.update(shard, |entry| match error {
            // The worker tries again by itself.
            Some(error) => entry.set_unready(&group, error, clock),
            None => {
                entry.heirs.retain(|heir| *heir != group);
                for follower in entry.followers.iter_mut().filter(|it| it.group == group) {
                    (follower.ready, follower.order, follower.error) = (true, 0, String::new());
                }
            }
        });
        true
    }

    pub fn follow_addressee(&self, shard: Shard, epoch: u64) -> Option<&Name> {
        Some(self.entry(shard)?.follow_orders().find(|order| order.epoch == epoch)?.group)
    }

    /// A standby that was ready says that it has fallen out of sync. It has to catch up again.
    pub fn mark_stale(&mut self, shard: Shard, group: &Name, epoch: u64, error: &str, clock: &mut Clock) {
        if self.entry(shard).is_some_and(|entry| entry.is_in_sync(group, epoch)) {
            self.update(shard, |entry| entry.set_unready(group, error, clock));
        }
    }
}

impl Entry {
    /// Whether `group` has acknowledged the follow order of this epoch, and is still ready.
    pub fn is_in_sync(&self, group: &Name, epoch: u64) -> bool {
        self.follower(group).is_some_and(|it| it.ready && it.order == 0 && it.epoch == epoch)
    }

    fn has_another_primary(&self, follower: &Follower) -> bool {
        self.is_served() && self.holder.as_ref().is_some_and(|holder| holder.epoch != follower.primary_epoch)
    }

    /// A follower that is ready stays so while it turns to a new primary.
    fn order_follow(&mut self, group: &Name, clock: &mut Clock) {
        let Some(holder) = &self.holder else { return };
        for follower in self.followers.iter_mut().filter(|it| it.group == *group) {
            (follower.epoch, follower.order, follower.since) = (clock.next(), clock.next(), clock.now);
            (follower.primary, follower.primary_epoch) = (Some(holder.group.clone()), holder.epoch);
            follower.ready = Bug::ReadyBeforeFollowing.passes(follower.ready);
        }
    }

    fn set_unready(&mut self, group: &Name, error: &str, clock: &mut Clock) {
        for follower in self.followers.iter_mut().filter(|it| it.group == *group) {
            (follower.ready, follower.error) = (false, format!("{group} could not follow: {error}"));
        }
        if self.handoff.as_ref().is_some_and(|it| it.step == Step::Release && it.to.as_ref() == Some(group)) {
            self.turn_back(clock);
        }
    }
}
