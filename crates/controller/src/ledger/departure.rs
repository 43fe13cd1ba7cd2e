//! What happens to a group's shards and hand-offs when the group stops answering, or is gone.
//!
//! A durable group that is only silent keeps its shards. A group loses them only when it is known to serve nothing.

use shardwright_placement::{Name, Shard};
use shardwright_proto::model::Step;

use super::{
    entry::{Entry, Handoff},
    state::{Clock, Ledger},
};

/// What became of the shards that a departed group had.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Revoked {
    /// The previous holder still had the copy that it released, and is told to serve it again.
    pub recovered: Vec<Shard>,
    /// These now have no holder.
    pub lost: Vec<Shard>,
}

impl Ledger {
    pub(super) fn shards_of(&self, group: &Name) -> Vec<Shard> {
        self.group(group).map_or_else(Vec::new, |group_state| group_state.shards.iter().copied().collect())
    }

    /// Cancels or aborts the hand-offs to a durable group that has stopped answering, so that their holders go on
    /// serving. The group keeps the shards that it holds.
    pub fn stop_waiting_for(&mut self, group: &Name, clock: &mut Clock) {
        for shard in self.shards_of(group) {
            self.update(shard, |entry| {
                if entry.handoff.as_ref().is_some_and(|handoff| handoff.to.as_ref() == Some(group)) {
                    entry.turn_back(clock);
                }
            });
        }
    }

    /// Call it before [`Self::revoke_all`], so that the shards which `group` serves can wait for it, or go back to it.
    pub fn note_last_holder(&mut self, group: &Name) {
        for (shard, _) in self.holdings(group).collect::<Vec<_>>() {
            self.annotate(shard, |entry| entry.last_holder = Some(group.clone()));
        }
        self.set_reclaimed(group, false);
    }

    /// Says whether the shards that `group` served last, and that nobody has taken since, go back to it first.
    pub fn set_reclaimed(&mut self, group: &Name, reclaimed: bool) -> Vec<Shard> {
        let is_its = |it: &Entry| {
            it.last_holder.as_ref() == Some(group)
                && it.target.as_ref() != Some(group)
                && it.reclaimed != reclaimed
        };
        let shards: Vec<_> =
            self.unsettled().filter(|&shard| self.entry(shard).is_some_and(is_its)).collect();
        shards.iter().for_each(|&shard| self.update(shard, |entry| entry.reclaimed = reclaimed));
        shards
    }

    /// The process that served these shards lost only its lease, so it can serve them again sooner than their targets.
    pub fn reclaim(&mut self, group: &Name, clock: &mut Clock) {
        for shard in self.set_reclaimed(group, true) {
            self.update(shard, |entry| entry.turn_back(clock));
        }
    }

    /// The shards that nobody holds, and that wait for `group` or are being prepared by it.
    pub fn awaiting<'a>(&'a self, group: &'a Name) -> impl Iterator<Item = (Shard, &'a Entry)> {
        let queued = self
            .group(group)
            .into_iter()
            .flat_map(|it| it.waiting.iter().take_while(|(pair, _)| pair.0.is_none()));
        let ordered = self.group(group).into_iter().flat_map(|it| it.orders.values());
        let shards =
            queued.map(|(_, shard)| shard).chain(ordered).filter_map(|&it| Some((it, self.entry(it)?)));
        shards.filter(move |(_, entry)| entry.holder.is_none() && entry.destination() == Some(group))
    }

    /// Takes every shard from `group`, and withdraws all its orders, including its drops. The caller must know that the
    /// group serves nothing.
    pub fn revoke_all(&mut self, group: &Name, clock: &mut Clock) -> Revoked {
        let mut revoked = Revoked::default();
        let durable = self.rules.durable;
        for shard in self.shards_of(group) {
            self.update(shard, |entry| {
                let held = entry.holder_name() == Some(group);
                entry.remove_group(group, durable, clock);
                match entry.holder {
                    Some(_) if held => revoked.recovered.push(shard),
                    None if held => revoked.lost.push(shard),
                    _ => {}
                }
            });
        }
        revoked
    }
}

impl Entry {
    /// Takes `group` out of this entry, whether it is the holder, one end of the hand-off, or owes a drop.
    fn remove_group(&mut self, group: &Name, durable: bool, clock: &mut Clock) {
        let is_group = |name: &Option<Name>| name.as_ref() == Some(group);
        match self.handoff.clone() {
            Some(Handoff { step: Step::Acquire, epoch, from, to, .. }) if is_group(&to) => {
                self.holder = None;
                self.handoff = None;
                // The old holder has not been told to drop, so it still has the copy that it released.
                if durable { self.regrant(from, clock) } else { self.order_drop(from, epoch, false, clock) }
            }
            Some(Handoff { step: Step::Acquire, from, .. }) if is_group(&from) => {
                self.handoff.iter_mut().for_each(|handoff| handoff.from = None);
            }
            // In a leased map, a holder that is gone counts as having released. In a durable map it does not, because
            // the target may lack the holder's last changes.
            Some(Handoff { step: Step::Release, epoch, from, to, .. }) if is_group(&from) && !durable => {
                self.order(Step::Acquire, epoch, None, to, clock);
            }
            Some(Handoff { epoch, from, to, .. }) if is_group(&from) => {
                self.handoff = None;
                self.order_drop(to, epoch, true, clock);
            }
            Some(Handoff { to, .. }) if is_group(&to) => self.turn_back(clock),
            _ => {}
        }
        if self.holder_name() == Some(group) {
            self.holder = None;
            self.failure = None;
            self.unclaimed = false;
        }
        self.followers.retain(|follower| follower.group != *group);
        self.pending_drops.retain(|pending| pending.group != *group);
    }
}
