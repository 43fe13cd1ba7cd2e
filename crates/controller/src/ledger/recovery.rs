//! Starts a ledger from an adopted assignment, or from a backup.
//!
//! Shards may have moved since a backup was taken, so a restored ledger trusts none of its holders. A leased map grants
//! nothing until the old leases have run out. A durable map marks every shard as unclaimed, and waits for each group to
//! report the shards that it holds and their epochs. The claim with the highest epoch is the latest grant, so it wins.

use shardwright_placement::{Config, Name, Shard};
use shardwright_proto::model::Health;

use super::{
    entry::{Entry, Grant},
    state::{Clock, Ledger},
};

impl Ledger {
    /// Makes every shard's target its holder, with no hand-off.
    pub fn adopt(&mut self, shards: u32, clock: &mut Clock) {
        for shard in 0..shards {
            self.update(shard, |entry| {
                entry.holder =
                    entry.target.clone().map(|group| Grant { group, epoch: clock.next(), since: 0 });
            });
        }
    }

    /// Forgets all that may have changed since the backup: holders, orders and incarnations.
    pub fn forget_holders(&mut self, config: &Config, clock: &mut Clock) {
        let durable = self.rules.durable;
        let before = self.groups.clone();
        let in_use = !before.is_empty();
        for shard in 0..config.shard_count() {
            let unclaimed = durable && in_use && config.has_shard(shard);
            self.update(shard, |entry| {
                let Entry { target, standbys, holder_changes, heirs, is_undivided, .. } =
                    std::mem::take(entry);
                *entry = Entry {
                    target,
                    standbys,
                    unclaimed,
                    holder_changes,
                    heirs,
                    is_undivided,
                    ..Entry::default()
                };
            });
        }
        for (group, group_state) in before {
            // Do not wait for a spare or a drained group, which may be gone for good. If it took shards after the
            // backup, they stay unclaimed until it reports them.
            let matters = group_state.has_shards() || group_state.weight > Some(0);
            let expected = durable && matters && group_state.health() != Health::Unattached;
            let session = clock.next();
            self.update_group(&group, |record| {
                record.session = session;
                record.incarnation = 0;
                record.silent = false;
                (record.permit_until, record.permit_session) = (0, 0);
                record.unreported = expected;
                record.restarting = expected;
            });
        }
    }

    /// The groups that have yet to report what they hold, after a restore.
    pub fn unreported(&self) -> impl Iterator<Item = &Name> {
        self.groups().filter(|(_, group_state)| group_state.record.unreported).map(|(group, _)| group)
    }

    /// Records a group's claim to an unclaimed shard, unless an earlier claim has an epoch at least as high. Returns
    /// whether it was recorded.
    pub fn claim(&mut self, group: &Name, shard: Shard, epoch: u64) -> bool {
        self.update(shard, |entry| {
            let wins = entry.unclaimed && entry.holder.as_ref().is_none_or(|rival| rival.epoch < epoch);
            if wins {
                entry.holder = Some(Grant { group: group.clone(), epoch, since: 0 });
            }
            wins
        })
    }

    /// Once every group has reported, grants each claimed shard to its claimant at a new epoch.
    pub fn grant_claims(&mut self, clock: &mut Clock) {
        if self.unreported().next().is_some() {
            return;
        }
        let claimed =
            |shard: &Shard| self.entry(*shard).is_some_and(|it| it.unclaimed && it.holder.is_some());
        for shard in self.unsettled().filter(claimed).collect::<Vec<_>>() {
            self.update(shard, |entry| {
                entry.unclaimed = false;
                entry.regrant(entry.holder_name().cloned(), clock);
            });
        }
    }

    /// Stops waiting for a claim to the shards that are assigned to `group` and that no group has claimed. Returns
    /// those shards, which start again empty.
    pub fn give_up_unclaimed(&mut self, group: &Name) -> Vec<Shard> {
        let orphaned =
            |entry: &Entry| entry.unclaimed && entry.holder.is_none() && entry.target.as_ref() == Some(group);
        let shards: Vec<_> =
            self.unsettled().filter(|&shard| self.entry(shard).is_some_and(orphaned)).collect();
        shards.iter().for_each(|&shard| self.update(shard, |entry| entry.unclaimed = false));
        shards
    }
}
