//! How one shard's hand-off goes from step to step, and how it is turned back.
//!
//! To turn a hand-off back is to cancel its prepare or abort its release, so that the shard stays with its holder.

use shardwright_placement::{Delta, Name, Shard};
use shardwright_proto::model::Step;

use super::{
    entry::{Entry, Follower, Grant, Handoff, PendingDrop},
    state::{Clock, Ledger},
};

const FIRST_RETRY_MS: u64 = 100;
const LAST_RETRY_MS: u64 = 10_000;

impl Entry {
    /// Sets the hand-off to `step`, under a new order number. Ordering an acquire also makes `to` the holder.
    pub(super) fn order(
        &mut self,
        step: Step,
        epoch: u64,
        from: Option<Name>,
        to: Option<Name>,
        clock: &mut Clock,
    ) {
        if step != Step::Release {
            self.followers.retain(|follower| Some(&follower.group) != to.as_ref());
        }
        if step == Step::Acquire {
            self.holder = to.clone().map(|group| Grant { group, epoch, since: 0 });
            (self.last_holder, self.reclaimed) = (None, false);
        }
        let handoff = Handoff { step, epoch, from, to, order: clock.next(), since: clock.now, deadline: 0 };
        // A shard that is released with no target has nobody to acquire it.
        self.handoff = (step != Step::Acquire || handoff.to.is_some()).then_some(handoff);
    }

    /// Orders `group` to serve the copy that it already has, at a new epoch.
    pub(super) fn regrant(&mut self, group: Option<Name>, clock: &mut Clock) {
        self.order(Step::Acquire, clock.next(), None, group, clock);
    }

    /// A follower keeps its copy.
    pub(super) fn order_drop(&mut self, group: Option<Name>, epoch: u64, staged: bool, clock: &mut Clock) {
        let group = group.filter(|group| self.follower(group).is_none());
        let pending = |group| PendingDrop { group, epoch, order: clock.next(), since: clock.now, staged };
        self.pending_drops.extend(group.map(pending));
    }

    /// Cancels a prepare or aborts a release. It does nothing at the acquire step, when the target may be serving.
    pub(super) fn turn_back(&mut self, clock: &mut Clock) {
        let Some(handoff) = self.handoff.take_if(|handoff| handoff.step != Step::Acquire) else { return };
        self.order_drop(handoff.to, handoff.epoch, true, clock);
        if handoff.step == Step::Release {
            self.regrant(handoff.from, clock);
        }
    }

    /// Records a failure. If the hand-off can be turned back, it is, and is tried again after a growing delay.
    pub(super) fn fail(&mut self, step: Step, error: String, clock: &mut Clock) {
        self.reclaimed = false;
        let failure = self.failure.get_or_insert_default();
        failure.error = error;
        failure.count = failure.count.saturating_add(1);
        if matches!(step, Step::Prepare | Step::Release) {
            failure.retry_at = clock.now + (FIRST_RETRY_MS << (failure.count - 1).min(16)).min(LAST_RETRY_MS);
            self.turn_back(clock);
        }
    }

    /// Records that `group` has done `step`, and orders the next step.
    fn complete(&mut self, group: &Name, step: Step, clock: &mut Clock) {
        self.heirs.retain(|heir| heir != group);
        self.is_undivided &= step != Step::Acquire;
        if step == Step::Drop {
            return self.pending_drops.retain(|pending| pending.group != *group);
        }
        let Some(Handoff { epoch, from, to, .. }) = self.handoff.take() else { return };
        if step == Step::Release && to.is_some() {
            self.forget_deaths(clock.now);
        }
        if step == Step::Release && to.is_some() && self.is_replicated() {
            self.followers.extend(from.clone().map(|group| Follower {
                epoch,
                ready: true,
                ..Follower::new(group)
            }));
        } else if step == Step::Release && to.is_none() && self.removed.is_some() {
            self.order_drop(from.clone(), epoch, false, clock);
        }
        match step {
            Step::Prepare if from.is_some() => self.order(Step::Release, epoch, from, to, clock),
            Step::Prepare | Step::Release => self.order(Step::Acquire, epoch, from, to, clock),
            Step::Acquire | Step::Drop | Step::Follow => self.order_drop(from, epoch, false, clock),
        }
    }
}

impl Ledger {
    /// Applies a new config version: updates groups and targets, and turns back hand-offs to former targets.
    pub fn follow(&mut self, delta: &Delta, clock: &mut Clock) {
        delta.growth.into_iter().for_each(|growth| self.grow(growth, clock));
        self.update_membership(delta, clock);
        for change in &delta.standbys {
            self.update(change.shard, |entry| entry.standbys.clone_from(&change.to));
        }
        for step in &delta.moves {
            self.update(step.shard, |entry| {
                entry.target.clone_from(&step.to);
                entry.failure = None;
                entry.unschedule_suspect();
                if entry.handoff.as_ref().is_some_and(|handoff| handoff.to.as_ref() != entry.destination()) {
                    entry.turn_back(clock);
                }
            });
        }
        for (&shard, name) in &delta.removed {
            self.update(shard, |entry| {
                (entry.removed, entry.unclaimed) = (Some(name.clone()), false);
                (entry.history, entry.pinned_to) = (None, None);
            });
        }
    }

    /// The group that has a pending order for exactly this shard, epoch and step.
    pub fn addressee(&self, shard: Shard, epoch: u64, step: Step) -> Option<&Name> {
        let order = self.entry(shard)?.orders().find(|order| (order.epoch, order.step) == (epoch, step))?;
        Some(order.group)
    }

    /// Applies an acknowledgement. Returns false, and changes nothing, if its order is no longer pending.
    pub fn ack(
        &mut self,
        shard: Shard,
        epoch: u64,
        step: Step,
        error: Option<&str>,
        clock: &mut Clock,
    ) -> bool {
        let Some(group) = self.addressee(shard, epoch, step).cloned() else { return false };
        self.update(shard, |entry| match error {
            None => entry.complete(&group, step, clock),
            Some(error) => entry.fail(step, format!("{group} could not {step}: {error}"), clock),
        });
        self.set_release_deadline(shard, clock);
        true
    }

    /// Sets the deadline of a pending release, if the holder has a process attached. A script has no time limit.
    pub(super) fn set_release_deadline(&mut self, shard: Shard, clock: &Clock) {
        let release =
            self.entry(shard).and_then(|entry| entry.orders().find(|order| order.step == Step::Release));
        if release
            .and_then(|order| self.group(order.group))
            .is_some_and(|group_state| group_state.record.incarnation != 0)
        {
            let deadline = clock.now + self.rules.release_timeout_ms;
            self.update(shard, |entry| {
                entry.handoff.iter_mut().for_each(|handoff| handoff.deadline = deadline)
            });
        }
    }

    /// Aborts the releases that are overdue, and lets failed hand-offs start again once their delay has passed.
    pub(super) fn fire_timers(&mut self, clock: &mut Clock) {
        while let Some(&(_, shard)) = self.timers.get_min().filter(|(time, _)| *time <= clock.now) {
            self.update(shard, |entry| {
                match entry.handoff.as_ref().and_then(|handoff| handoff.from.clone()) {
                    Some(holder) => {
                        entry.fail(Step::Release, format!("{holder} did not release it in time"), clock)
                    }
                    None => {
                        entry.failure.iter_mut().for_each(|failure| failure.retry_at = 0);
                        entry.end_wait(clock);
                    }
                }
            });
        }
    }
}
