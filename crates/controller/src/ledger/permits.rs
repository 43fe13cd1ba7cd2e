//! Permits to restart. All of this is from level 2.
//!
//! A group gets one only if every shard keeps a ready copy outside the groups that hold permits. It ends when the group
//! has restarted and has all its copies again, or when it times out.

use shardwright_placement::{Name, Shard};
use shardwright_proto::model::Health;

use super::{
    entry::Entry,
    state::{Clock, Ledger},
};

impl Ledger {
    pub fn permit_holders(&self) -> impl Iterator<Item = &Name> {
        self.permits.iter().map(|(_, group)| group)
    }

    /// The shards that would have no ready copy if `group` restarted, along with all that hold permits. Only a copy on
    /// a group that `can_serve` counts.
    pub fn endangered_by<'a>(
        &'a self,
        group: &'a Name,
        can_serve: impl Fn(&Name) -> bool + Copy,
    ) -> impl Iterator<Item = Shard> {
        let stays = move |other: &Name| {
            other != group && can_serve(other) && self.group(other).is_some_and(|it| !it.has_permit())
        };
        let is_endangered = move |entry: &Entry| {
            entry.target.is_some() && entry.ready().any(|it| it == group) && !entry.ready().any(stays)
        };
        self.shards_of(group).into_iter().filter(move |&shard| self.entry(shard).is_some_and(is_endangered))
    }

    /// Zero ends the group's permit.
    pub fn set_permit(&mut self, group: &Name, until: u64) {
        self.update_group(group, |record| {
            (record.permit_until, record.permit_session) =
                (until, if until > 0 { record.session } else { 0 });
        });
    }

    pub(super) fn end_permits(&mut self, clock: &Clock) {
        let is_back = |group: &Name| {
            self.group(group).is_none_or(|it| {
                let has_restarted =
                    it.health() == Health::Up && it.record.session != it.record.permit_session;
                let has_copy =
                    |&shard: &Shard| self.entry(shard).is_some_and(|it| it.ready().any(|it| it == group));
                let has_copies = || it.is_cold() || it.assigned.iter().all(has_copy);
                has_restarted && it.order_count() == 0 && it.queued_follows.is_empty() && has_copies()
            })
        };
        let ended = self.permits.iter().filter(|(until, group)| *until <= clock.now || is_back(group));
        for group in ended.map(|(_, group)| group.clone()).collect::<Vec<_>>() {
            self.set_permit(&group, 0);
        }
    }
}
