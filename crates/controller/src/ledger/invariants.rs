//! What must hold across every decision, whatever policy made it. Each replica checks this before it records one.

use shardwright_placement::{Growth, Shard};

use super::{entry::Entry, state::Ledger};

impl Ledger {
    /// The first shard whose passing from `earlier` to this is unsafe, and why. `now` is the log's time. With a
    /// `growth` in between, each child is compared with its parent.
    pub fn violation(
        &self,
        earlier: &Self,
        growth: Option<Growth>,
        now: u64,
    ) -> Option<(Shard, &'static str)> {
        let check = |old: &Entry, new: &Entry| {
            // A claim after a restore is no grant: nobody serves by it.
            let granted = new.holder.as_ref().filter(|_| !new.unclaimed).filter(|it| {
                old.holder.as_ref().is_none_or(|old| old.epoch != it.epoch || old.group != it.group)
            });
            if let Some(holder) =
                old.holder_name().filter(|&it| new.holder_name() != Some(it) && !old.unclaimed)
            {
                let session = |ledger: &Self| ledger.group(holder).map(|it| it.record.session);
                let is_handing_off = old.handoff.as_ref().is_some_and(|it| it.from.as_ref() == Some(holder));
                if !is_handing_off && session(self) == session(earlier) {
                    return Some("its holder has not been told to release it, and may still serve it");
                }
            }
            if granted.zip(old.holder.as_ref()).is_some_and(|(new, old)| new.epoch <= old.epoch)
                && !old.unclaimed
            {
                return Some("its epoch would not rise");
            }
            granted
                .filter(|_| now < earlier.rules.no_grants_until)
                .map(|_| "a lease from before the restore may still run")
        };
        let none = Entry::default();
        if let Some(growth) = growth {
            let [old, new] = [earlier, self].map(|ledger| |shard| ledger.entry(shard).unwrap_or(&none));
            return (0..growth.to)
                .find_map(|child| Some((child, check(old(growth.parent(child)), new(child))?)));
        }
        self.entries_since(earlier)
            .find_map(|(shard, old, new)| Some((shard, check(old.unwrap_or(&none), new.unwrap_or(&none))?)))
    }
}
