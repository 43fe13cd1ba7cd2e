//! The ledger's record of one shard: its holder, its hand-off, and the drops that groups owe for it.
//!
//! Orders are not stored separately: [`Entry::orders`] derives them from the hand-off and the pending drops. All times
//! are the log's time, in Unix milliseconds.

use shardwright_placement::Name;
use shardwright_proto::{model::Step, stored};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Entry {
    /// The group that the newest config names. It is copied from the config, and is not stored with the entry.
    pub target: Option<Name>,
    /// The standbys that the newest config names. They are not stored with the entry either.
    pub standbys: Vec<Name>,
    pub holder: Option<Grant>,
    pub followers: Vec<Follower>,
    pub handoff: Option<Handoff>,
    pub pending_drops: Vec<PendingDrop>,
    pub failure: Option<LastFailure>,
    /// Set by a restore of a durable map. The holder is not known for certain, so the shard is not routed or moved.
    /// Meanwhile `holder` is the best claim so far.
    pub unclaimed: bool,
    /// Boxed, because few shards have any.
    pub history: Option<Box<FailureHistory>>,
    /// The group that it was pinned to when that group's process went. It is pinned again if the group returns.
    pub pinned_to: Option<Name>,
    /// In a durable map, the orders of its last few epochs.
    pub ordered: Vec<stored::shard::Ordered>,
    /// The name that it had, if it was removed from a named map and is not yet released and dropped.
    pub removed: Option<Name>,
    /// While nobody holds it: the group that served it last.
    pub last_holder: Option<Name>,
    /// That group's process has attached again, and serves it until the target is ready.
    pub reclaimed: bool,
    pub holder_changes: u32,
    /// The groups that had a copy of its parent, and have finished no step for it yet.
    pub heirs: Vec<Name>,
    /// No group has acquired it since the map grew.
    pub is_undivided: bool,
}

/// A group that has a warm copy, or is to build one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Follower {
    pub group: Name,
    /// The epoch of its last order. Zero if it has had none.
    pub epoch: u64,
    /// The number of its pending follow order, or zero, and when that was given.
    pub order: u64,
    pub since: u64,
    pub ready: bool,
    /// The holder that it was last told to follow, and that holder's epoch.
    pub primary: Option<Name>,
    pub primary_epoch: u64,
    /// Why it is not ready, if it has failed.
    pub error: String,
}

impl Follower {
    pub(super) fn new(group: Name) -> Self {
        let error = String::new();
        Self { group, epoch: 0, order: 0, since: 0, ready: false, primary: None, primary_epoch: 0, error }
    }
}

/// A shard's holder, and the epoch at which it was given the shard.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Grant {
    pub group: Name,
    pub epoch: u64,
    /// When it was granted. It is known only in a leased map, from level 2, and is otherwise zero.
    pub since: u64,
}

/// A hand-off in flight. At the acquire step, `to` is already the holder.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Handoff {
    pub step: Step,
    pub epoch: u64,
    /// The group that gives the shard up. `None` if no group does, as when the shard had no holder.
    pub from: Option<Name>,
    /// The group that takes the shard. `None` if the shard has no target, and is only released.
    pub to: Option<Name>,
    /// The number of this step's order.
    pub order: u64,
    /// When this step was ordered.
    pub since: u64,
    /// When the hand-off is aborted if the release is still pending. Zero for no deadline.
    pub deadline: u64,
}

/// An order to delete a copy of the shard, which `group` has not yet acknowledged.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct PendingDrop {
    pub group: Name,
    pub epoch: u64,
    pub order: u64,
    pub since: u64,
    /// The copy was only ever staged, so the map can be settled without this drop.
    pub staged: bool,
}

/// The last step that failed while the shard was moving to its current target, and when to try again.
pub(crate) type LastFailure = stored::shard::LastFailure;

pub(crate) type FailureHistory = stored::shard::FailureHistory;

/// An order that has not been acknowledged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Order<'a> {
    pub group: &'a Name,
    /// Higher for later orders, so a worker can use it as a cursor.
    pub number: u64,
    pub epoch: u64,
    pub step: Step,
    /// The group at the other end of the hand-off.
    pub peer: Option<&'a Name>,
    pub since: u64,
}

impl Order<'_> {
    /// Whether its group is building a copy from its peer's.
    pub fn is_copying(&self) -> bool {
        matches!(self.step, Step::Prepare | Step::Follow)
    }
}

/// The (holder, target) of a shard whose hand-off is waiting to start.
pub(super) type GroupPair = (Option<Name>, Option<Name>);

impl Entry {
    pub fn holder_name(&self) -> Option<&Name> {
        self.holder.as_ref().map(|grant| &grant.group)
    }

    pub fn is_parked(&self) -> bool {
        self.history.as_ref().is_some_and(|history| history.parked)
    }

    /// The group that should hold it next: its target, unless it is parked. If nobody holds it and the target's copy is
    /// not ready, a ready one stands in, or else the last holder if that has come back.
    pub fn destination(&self) -> Option<&Name> {
        let target = self.target.as_ref().filter(|_| !self.is_parked())?;
        let ready = self.followers.iter().filter(|it| it.ready && self.holder.is_none());
        // The last key breaks ties, so that a dead group's shards spread over their standbys.
        let best = ready.min_by_key(|it| {
            (
                it.group != *target,
                !self.standbys.contains(&it.group),
                it.epoch.wrapping_mul(0x9e37_79b9_7f4a_7c15),
            )
        });
        let returned = self.last_holder.as_ref().filter(|_| self.reclaimed);
        Some(best.map(|follower| &follower.group).or(returned).unwrap_or(target))
    }

    /// Whether it has standbys, or still has copies from when it did.
    pub fn is_replicated(&self) -> bool {
        !self.standbys.is_empty() || !self.followers.is_empty()
    }

    /// The groups that should have a copy, if it has standbys.
    pub fn wanted(&self) -> impl Iterator<Item = &Name> {
        self.target.iter().filter(|_| self.is_replicated()).chain(&self.standbys)
    }

    pub fn follower(&self, group: &Name) -> Option<&Follower> {
        self.followers.iter().find(|follower| follower.group == *group)
    }

    pub fn ready_standbys(&self) -> impl Iterator<Item = &Name> {
        self.followers.iter().filter(|follower| follower.ready).map(|follower| &follower.group)
    }

    /// The groups with a copy that could be served: the holder, and the ready standbys.
    pub fn ready(&self) -> impl Iterator<Item = &Name> {
        self.holder_name().into_iter().chain(self.ready_standbys())
    }

    /// Why its last step failed, or else why a standby cannot follow it. It starts with the name of the group.
    pub fn last_error(&self) -> Option<&String> {
        let of_followers = self.followers.iter().map(|follower| &follower.error).filter(|it| !it.is_empty());
        self.failure.iter().map(|failure| &failure.error).chain(of_followers).next()
    }

    /// Whether its last step failed on `group`, after at least `times` failures in a row.
    pub fn keeps_failing(&self, group: Option<&Name>, times: u32) -> bool {
        self.failure
            .as_ref()
            .is_some_and(|it| it.count >= times && it.error.split(' ').next() == group.map(Name::as_str))
    }

    pub fn follow_orders(&self) -> impl Iterator<Item = Order<'_>> {
        self.followers.iter().filter(|follower| follower.order > 0).map(|it| Order {
            group: &it.group,
            number: it.order,
            epoch: it.epoch,
            step: Step::Follow,
            peer: it.primary.as_ref(),
            since: it.since,
        })
    }

    pub fn all_orders(&self) -> impl Iterator<Item = Order<'_>> {
        self.orders().chain(self.follow_orders())
    }

    /// The shard's pending orders, but for those to follow: the current step of its hand-off, and then its drops.
    pub fn orders(&self) -> impl Iterator<Item = Order<'_>> {
        let step = self.handoff.iter().filter_map(
            |&Handoff { step, epoch, ref from, ref to, order, since, .. }| {
                let (group, peer) = if step == Step::Release { (from, to) } else { (to, from) };
                Some(Order { group: group.as_ref()?, peer: peer.as_ref(), number: order, epoch, step, since })
            },
        );
        let drops =
            self.pending_drops.iter().map(|&PendingDrop { ref group, epoch, order, since, .. }| Order {
                group,
                peer: None,
                number: order,
                epoch,
                step: Step::Drop,
                since,
            });
        step.chain(drops)
    }

    /// Whether its holder has acquired it and has not been told to release it.
    pub fn is_served(&self) -> bool {
        self.holder.is_some()
            && !self.unclaimed
            && self.handoff.as_ref().is_none_or(|it| it.step == Step::Prepare)
    }

    /// Whether the target holds the shard, no hand-off is in flight, its followers are the ready standbys that the config
    /// names, and the only drops owed are of staged copies.
    pub fn is_settled(&self) -> bool {
        let owes = self.pending_drops.iter().any(|pending| !pending.staged);
        self.handoff.is_none()
            && self.holder_name() == self.target.as_ref()
            && !owes
            && self.followers.iter().all(|it| it.ready && it.order == 0 && self.standbys.contains(&it.group))
            && !self.unclaimed
            && !self.is_parked()
    }

    pub(super) fn handoff_ends(&self) -> impl Iterator<Item = &Name> {
        self.handoff.iter().flat_map(|handoff| handoff.from.iter().chain(&handoff.to))
    }

    /// The holder and the target.
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.holder_name().into_iter().chain(&self.target)
    }

    /// The holder, both ends of the hand-off, the followers, and every group that owes a drop. A name may repeat.
    pub fn groups(&self) -> impl Iterator<Item = &Name> {
        self.holder_name()
            .into_iter()
            .chain(self.handoff_ends())
            .chain(self.followers.iter().map(|follower| &follower.group))
            .chain(self.pending_drops.iter().map(|pending| &pending.group))
    }

    pub fn target_owes_a_drop(&self) -> bool {
        self.pending_drops
            .iter()
            .any(|pending| Some(&pending.group) == self.destination().or(self.target.as_ref()))
    }

    /// The shard's (holder, target), if it needs a hand-off and nothing in this entry keeps one from starting.
    pub(super) fn pair(&self) -> Option<GroupPair> {
        let idle = self.handoff.is_none() && !self.unclaimed && self.timer().is_none();
        let misplaced = self.holder_name() != self.destination();
        let is_catching_up = self.holder.is_some()
            && self.destination().and_then(|it| self.follower(it)).is_some_and(|it| !it.ready);
        (idle && misplaced && !is_catching_up && !self.target_owes_a_drop())
            .then(|| (self.holder_name().cloned(), self.destination().cloned()))
    }

    /// When the shard's timer fires: the deadline of its release, the time to retry a failed hand-off, or the
    /// end of its time parked or of its wait as a suspect.
    pub fn timer(&self) -> Option<u64> {
        let time = match &self.handoff {
            Some(handoff) => handoff.deadline,
            None => {
                let history = self.history.as_ref().filter(|_| self.holder.is_none());
                self.failure.as_ref().map_or(0, |it| it.retry_at).max(history.map_or(0, |it| it.not_before))
            }
        };
        (time > 0).then_some(time)
    }
}
