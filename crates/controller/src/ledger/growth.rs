//! Divides each shard's entry among its children. All of this is from level 3.
//!
//! # Why two groups never serve one key
//!
//! A worker goes on serving a parent until it hears of the growth, which may be never. So each child is held by the
//! parent's holder, and starts with a pending order to acquire it. No hand-off of a child starts until that has been
//! acknowledged, and a worker stops serving every parent before it carries out any order for a child. If the holder is
//! gone, its children pass on only as any of its shards do: once its lease has ended.

use shardwright_placement::{Growth, Name, Shard};

use super::{
    entry::Entry,
    state::{Clock, Ledger},
};

impl Ledger {
    pub(super) fn grow(&mut self, growth: Growth, clock: &mut Clock) {
        let parents = self.entries.clone();
        parents.keys().for_each(|&shard| self.update(shard, |entry| *entry = Entry::default()));
        for (shard, mut parent) in parents {
            let copies = parent.groups().chain(&parent.last_holder).cloned();
            parent.heirs = std::collections::BTreeSet::from_iter(copies).into_iter().collect();
            (parent.is_undivided, parent.holder_changes) = (true, 0);
            parent.turn_back(clock);
            if parent.handoff.is_none() && parent.holder.is_some() && !parent.unclaimed {
                parent.regrant(parent.holder_name().cloned(), clock);
            }
            // They are told to follow each child once that is served.
            parent.followers.iter_mut().for_each(|it| (it.order, it.primary_epoch) = (0, 0));
            for child in growth.children(shard) {
                let mut entry = parent.clone();
                let drops = entry.pending_drops.iter_mut().map(|it| &mut it.order);
                entry
                    .handoff
                    .iter_mut()
                    .map(|it| &mut it.order)
                    .chain(drops)
                    .for_each(|it| *it = clock.next());
                self.update(child, |new| *new = entry);
            }
        }
        for (group, _) in self.groups.clone().into_iter().filter(|(_, it)| it.record.trial.is_some()) {
            self.update_group(&group, |it| it.trial = it.trial.map(|shard| growth.children(shard).start));
        }
    }

    /// The shards that `group` has a part in, and whose parents it has not divided yet.
    pub fn inheritance<'a>(&'a self, group: &'a Name) -> impl Iterator<Item = Shard> + 'a {
        let shards = self.group(group).into_iter().flat_map(|it| it.shards.iter().copied());
        shards.filter(move |&shard| self.entry(shard).is_some_and(|it| it.heirs.contains(group)))
    }
}

impl Entry {
    /// Whether an order to `group` names the shard's parent.
    pub fn needs_parent(&self, group: &Name) -> bool {
        self.is_undivided || self.heirs.contains(group)
    }
}
