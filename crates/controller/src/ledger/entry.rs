//! The ledger's record of one shard: its holder, its hand-off, and the drops that groups owe for it.
//!
//! Orders are not stored separately: [`Entry::orders`] derives them from the hand-off and the pending drops. All times
//! are the log's time, in Unix milliseconds.

use shardwright_placement::Name;
use shardwright_proto::{Error, FromWire, model::Step, stored};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Entry {
    /// The group that the newest config names. It is copied from the config, and is not stored with the entry.
    pub target: Option<Name>,
    pub holder: Option<Grant>,
    pub handoff: Option<Handoff>,
    pub pending_drops: Vec<PendingDrop>,
    pub failure: Option<LastFailure>,
    /// Set by a restore of a durable map. The holder is not known for certain, so the shard is not routed or moved.
    /// Meanwhile `holder` is the best claim so far.
    pub unclaimed: bool,
    /// Boxed, because few shards have any.
    pub trouble: Option<Box<Trouble>>,
    /// The group that it was pinned to when that group's process went. It is pinned again if the group returns.
    pub pinned_to: Option<Name>,
    /// In a durable map, the orders of its last few epochs.
    pub ordered: Vec<stored::shard::Ordered>,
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

pub(crate) type Trouble = stored::shard::Trouble;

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

/// The (holder, target) of a shard whose hand-off is waiting to start.
pub(super) type GroupPair = (Option<Name>, Option<Name>);

impl Entry {
    pub fn holder_name(&self) -> Option<&Name> {
        self.holder.as_ref().map(|grant| &grant.group)
    }

    pub fn is_parked(&self) -> bool {
        self.trouble.as_ref().is_some_and(|trouble| trouble.parked)
    }

    /// The group that should hold it: its target, unless it is parked.
    pub fn destination(&self) -> Option<&Name> {
        self.target.as_ref().filter(|_| !self.is_parked())
    }

    /// The shard's pending orders: the current step of its hand-off, and then its drops.
    pub fn orders(&self) -> impl Iterator<Item = Order<'_>> {
        let step =
            self.handoff.as_ref().and_then(|Handoff { step, epoch, from, to, order, since, .. }| {
                let (group, peer) = if *step == Step::Release { (from, to) } else { (to, from) };
                let group = group.as_ref()?;
                let peer = peer.as_ref();
                Some(Order { group, peer, number: *order, epoch: *epoch, step: *step, since: *since })
            });
        let drops =
            self.pending_drops.iter().map(|&PendingDrop { ref group, epoch, order, since, .. }| Order {
                group,
                number: order,
                epoch,
                step: Step::Drop,
                peer: None,
                since,
            });
        step.into_iter().chain(drops)
    }

    /// Whether its holder has acquired it and has not been told to release it.
    pub fn is_served(&self) -> bool {
        self.holder.is_some()
            && !self.unclaimed
            && self.handoff.as_ref().is_none_or(|it| it.step == Step::Prepare)
    }

    /// Whether the target holds the shard, no hand-off is in flight, and the only drops owed are of staged copies.
    pub fn is_settled(&self) -> bool {
        let owes = self.pending_drops.iter().any(|pending| !pending.staged);
        self.handoff.is_none()
            && self.holder_name() == self.target.as_ref()
            && !owes
            && !self.unclaimed
            && !self.is_parked()
    }

    /// The holder, both ends of the hand-off, and every group that owes a drop. A name may repeat.
    pub(super) fn groups(&self) -> impl Iterator<Item = &Name> {
        let ends = self.handoff.iter().flat_map(|handoff| handoff.from.iter().chain(&handoff.to));
        self.holder_name()
            .into_iter()
            .chain(ends)
            .chain(self.pending_drops.iter().map(|pending| &pending.group))
    }

    pub fn target_owes_a_drop(&self) -> bool {
        self.pending_drops.iter().any(|pending| Some(&pending.group) == self.target.as_ref())
    }

    /// The shard's (holder, target), if it needs a hand-off and nothing in this entry keeps one from starting.
    pub(super) fn pair(&self) -> Option<GroupPair> {
        let idle = self.handoff.is_none() && !self.unclaimed && self.timer().is_none();
        let misplaced = self.holder_name() != self.destination();
        (idle && misplaced && !self.target_owes_a_drop())
            .then(|| (self.holder_name().cloned(), self.destination().cloned()))
    }

    /// When the shard's timer fires: the deadline of its release, the time to retry a failed hand-off, or the
    /// end of its time parked or of its wait as a suspect.
    pub fn timer(&self) -> Option<u64> {
        let time = match &self.handoff {
            Some(handoff) => handoff.deadline,
            None => {
                let trouble = self.trouble.as_ref().filter(|_| self.holder.is_none());
                self.failure.as_ref().map_or(0, |it| it.retry_at).max(trouble.map_or(0, |it| it.not_before))
            }
        };
        (time > 0).then_some(time)
    }

    pub fn to_stored(&self) -> stored::Shard {
        use stored::shard;
        let text = |name: &Option<Name>| name.as_deref().unwrap_or_default().to_owned();
        let pending = |&PendingDrop { ref group, epoch, order, since, staged }| shard::PendingDrop {
            group: Name::to_string(group),
            epoch,
            order,
            since,
            staged,
        };
        stored::Shard {
            holder: self.holder.as_ref().map(|it| shard::Grant {
                group: it.group.to_string(),
                epoch: it.epoch,
                since: it.since,
            }),
            handoff: self.handoff.as_ref().map(|it| shard::Handoff {
                step: it.step.into(),
                epoch: it.epoch,
                from: text(&it.from),
                to: text(&it.to),
                order: it.order,
                since: it.since,
                deadline: it.deadline,
            }),
            pending_drops: self.pending_drops.iter().map(pending).collect(),
            failure: self.failure.clone(),
            unclaimed: self.unclaimed,
            trouble: self.trouble.as_deref().cloned(),
            pinned_to: text(&self.pinned_to),
            ordered: self.ordered.clone(),
        }
    }

    pub fn from_stored(stored: stored::Shard) -> Result<Self, Error> {
        use stored::shard;
        let grant = |shard::Grant { group, epoch, since }| {
            Ok::<_, Error>(Grant { group: Name::new(&group)?, epoch, since })
        };
        let handoff = |shard::Handoff { step, epoch, from, to, order, since, deadline }| {
            let from = FromWire::from_wire(from)?;
            let to = FromWire::from_wire(to)?;
            Ok::<_, Error>(Handoff { step: Step::from_wire(step)?, epoch, from, to, order, since, deadline })
        };
        let pending = |shard::PendingDrop { group, epoch, order, since, staged }| {
            Ok(PendingDrop { group: Name::new(&group)?, epoch, order, since, staged })
        };
        Ok(Self {
            target: None,
            holder: stored.holder.map(grant).transpose()?,
            handoff: stored.handoff.map(handoff).transpose()?,
            pending_drops: stored.pending_drops.into_iter().map(pending).collect::<Result<_, Error>>()?,
            failure: stored.failure,
            unclaimed: stored.unclaimed,
            trouble: stored.trouble.map(Box::new),
            pinned_to: FromWire::from_wire(stored.pinned_to)?,
            ordered: stored.ordered,
        })
    }
}
