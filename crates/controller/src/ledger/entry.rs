//! One shard's line in the ledger.

use shardwright_placement::Name;
use shardwright_proto::{Error, FromWire, model::Step, stored};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Entry {
    /// A copy of what the newest config says. It is not stored.
    pub target: Option<Name>,
    pub holder: Option<Grant>,
    pub handoff: Option<Handoff>,
    pub pending_drops: Vec<PendingDrop>,
    pub failure: Option<LastFailure>,
    /// After a restore: its holder is not known for certain, so it does not move.
    pub unclaimed: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Grant {
    pub group: Name,
    pub epoch: u64,
}

/// At the acquire step, `to` is already the holder.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Handoff {
    pub step: Step,
    pub epoch: u64,
    pub from: Option<Name>,
    pub to: Option<Name>,
    /// The number of this step's order.
    pub order: u64,
    pub since: u64,
    /// When a release is given up on, or zero.
    pub deadline: u64,
}

/// A drop that is owed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct PendingDrop {
    pub group: Name,
    pub epoch: u64,
    pub order: u64,
    pub since: u64,
    /// The copy was only ever staged, so the map can be settled without this drop.
    pub staged: bool,
}

/// The last failure on the way to the target.
pub(crate) type LastFailure = stored::shard::LastFailure;

/// An order that has not been acknowledged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Order<'a> {
    pub group: &'a Name,
    pub number: u64,
    pub epoch: u64,
    pub step: Step,
    pub peer: Option<&'a Name>,
    pub since: u64,
}

/// The way that a waiting shard has to go: from its holder to its target.
pub(super) type GroupPair = (Option<Name>, Option<Name>);

impl Entry {
    pub fn holder_name(&self) -> Option<&Name> {
        self.holder.as_ref().map(|grant| &grant.group)
    }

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

    pub fn is_settled(&self) -> bool {
        let owes = self.pending_drops.iter().any(|pending| !pending.staged);
        self.handoff.is_none() && self.holder_name() == self.target.as_ref() && !owes && !self.unclaimed
    }

    /// Every group that holds, gives, takes or owes something here. A name may repeat.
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

    /// Its lane, if nothing about the shard itself keeps its hand-off from starting.
    pub(super) fn pair(&self) -> Option<GroupPair> {
        let idle = self.handoff.is_none() && !self.unclaimed && self.timer().is_none();
        let misplaced = self.holder_name() != self.target.as_ref();
        (idle && misplaced && !self.target_owes_a_drop())
            .then(|| (self.holder_name().cloned(), self.target.clone()))
    }

    /// When it next needs attention without any message having come.
    pub fn timer(&self) -> Option<u64> {
        let time = match &self.handoff {
            Some(handoff) => handoff.deadline,
            None => self.failure.as_ref()?.retry_at,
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
            holder: self
                .holder
                .as_ref()
                .map(|it| shard::Grant { group: it.group.to_string(), epoch: it.epoch }),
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
        }
    }

    pub fn from_stored(stored: stored::Shard) -> Result<Self, Error> {
        use stored::shard;
        let grant =
            |shard::Grant { group, epoch }| Ok::<_, Error>(Grant { group: Name::new(&group)?, epoch });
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
        })
    }
}
