//! An entry as it is stored.

use shardwright_placement::Name;
use shardwright_proto::{Error, FromWire, model::Step, stored};

use super::entry::{Entry, Follower, Grant, Handoff, PendingDrop};

impl Entry {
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
        let follower = |it: &Follower| shard::Follower {
            group: it.group.to_string(),
            epoch: it.epoch,
            order: it.order,
            since: it.since,
            ready: it.ready,
            primary: text(&it.primary),
            primary_epoch: it.primary_epoch,
            error: it.error.clone(),
        };
        stored::Shard {
            followers: self.followers.iter().map(follower).collect(),
            removed: text(&self.removed),
            last_holder: text(&self.last_holder),
            reclaimed: self.reclaimed,
            holder_changes: self.holder_changes,
            heirs: self.heirs.iter().map(Name::to_string).collect(),
            is_undivided: self.is_undivided,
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
            history: self.history.as_deref().cloned(),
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
        let follower =
            |shard::Follower { group, epoch, order, since, ready, primary, primary_epoch, error }| {
                let (group, primary) = (Name::new(&group)?, FromWire::from_wire(primary)?);
                Ok(Follower { group, epoch, order, since, ready, primary, primary_epoch, error })
            };
        Ok(Self {
            target: None,
            standbys: Vec::new(),
            followers: stored.followers.into_iter().map(follower).collect::<Result<_, Error>>()?,
            removed: FromWire::from_wire(stored.removed)?,
            last_holder: FromWire::from_wire(stored.last_holder)?,
            reclaimed: stored.reclaimed,
            holder_changes: stored.holder_changes,
            heirs: FromWire::from_wire(stored.heirs)?,
            is_undivided: stored.is_undivided,
            holder: stored.holder.map(grant).transpose()?,
            handoff: stored.handoff.map(handoff).transpose()?,
            pending_drops: stored.pending_drops.into_iter().map(pending).collect::<Result<_, Error>>()?,
            failure: stored.failure,
            unclaimed: stored.unclaimed,
            history: stored.history.map(Box::new),
            pinned_to: FromWire::from_wire(stored.pinned_to)?,
            ordered: stored.ordered,
        })
    }
}
