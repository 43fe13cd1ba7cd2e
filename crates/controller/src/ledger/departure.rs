//! What happens to a group's shards when it stops answering, or is gone.

use shardwright_placement::{Name, Shard};
use shardwright_proto::model::Step;

use super::{
    entry::{Entry, Handoff},
    state::{Clock, Ledger},
};

/// What became of the shards that a departed group had.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Revoked {
    /// Another group still had a frozen copy, and serves it again.
    pub recovered: Vec<Shard>,
    /// Nobody has them now.
    pub lost: Vec<Shard>,
}

impl Ledger {
    fn shards_of(&self, group: &Name) -> Vec<Shard> {
        self.group(group).map_or_else(Vec::new, |group_state| group_state.shards.iter().copied().collect())
    }

    /// Turns back the hand-offs to a durable group that has stopped answering, so that their holders serve.
    /// What it holds stays with it.
    pub fn stop_waiting_for(&mut self, group: &Name, clock: &mut Clock) {
        for shard in self.shards_of(group) {
            self.update(shard, |entry| {
                if entry.handoff.as_ref().is_some_and(|handoff| handoff.to.as_ref() == Some(group)) {
                    entry.turn_back(clock);
                }
            });
        }
    }

    /// Takes everything from a group that certainly serves nothing, and forgives its drops.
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
    fn remove_group(&mut self, group: &Name, durable: bool, clock: &mut Clock) {
        let is_group = |name: &Option<Name>| name.as_ref() == Some(group);
        match self.handoff.clone() {
            Some(Handoff { step: Step::Acquire, epoch, from, to, .. }) if is_group(&to) => {
                self.holder = None;
                self.handoff = None;
                // The old holder has not been told to drop, so it has the shard as it was released.
                if durable { self.regrant(from, clock) } else { self.order_drop(from, epoch, false, clock) }
            }
            Some(Handoff { step: Step::Acquire, from, .. }) if is_group(&from) => {
                self.handoff.iter_mut().for_each(|handoff| handoff.from = None);
            }
            // A lease's end is as good as a release. But a durable target may lack the last changes.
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
        self.pending_drops.retain(|pending| pending.group != *group);
    }
}
