//! Between openraft's types and our messages.

use std::{collections::BTreeMap, io};

use openraft::{EntryPayload, impls::leader_id_std::LeaderId};

use super::types::{Entry, LogId, Membership, Payload, Peer, SnapshotMeta, StoredMembership, Vote};
use crate::{
    level::Level,
    pb::{self, entry::Payload as Stored},
    status::NodeId,
};

impl From<LogId> for pb::LogId {
    fn from(id: LogId) -> Self {
        Self { term: id.leader_id.term, index: id.index }
    }
}

impl From<pb::LogId> for LogId {
    fn from(id: pb::LogId) -> Self {
        Self::new_term_index(id.term, id.index)
    }
}

impl From<Vote> for pb::Vote {
    fn from(vote: Vote) -> Self {
        Self { term: vote.leader_id.term, node: vote.leader_id.voted_for, committed: vote.committed }
    }
}

impl From<pb::Vote> for Vote {
    fn from(vote: pb::Vote) -> Self {
        Self { leader_id: LeaderId { term: vote.term, voted_for: vote.node }, committed: vote.committed }
    }
}

impl From<&Membership> for pb::Membership {
    fn from(membership: &Membership) -> Self {
        let voters = membership.get_joint_config().iter();
        let member = |(&id, peer): (&NodeId, &Peer)| pb::Member {
            id,
            address: peer.address.clone(),
            disk: peer.disk,
            founding_level: peer.founding_level.to_field(),
        };
        Self {
            voters: voters.map(|ids| pb::membership::Voters { ids: ids.iter().copied().collect() }).collect(),
            members: membership.nodes().map(member).collect(),
        }
    }
}

pub(crate) fn peers(members: Vec<pb::Member>) -> BTreeMap<NodeId, Peer> {
    members
        .into_iter()
        .map(|pb::Member { id, address, disk, founding_level }| {
            (id, Peer { address, disk, founding_level: Level::new(founding_level) })
        })
        .collect()
}

impl TryFrom<pb::Membership> for Membership {
    type Error = io::Error;

    fn try_from(membership: pb::Membership) -> io::Result<Self> {
        if membership.voters.is_empty() {
            return Ok(Self::default());
        }
        let voters = membership.voters.into_iter().map(|voters| voters.ids.into_iter().collect()).collect();
        Self::new(voters, peers(membership.members)).map_err(io::Error::other)
    }
}

impl From<&Entry> for pb::Entry {
    fn from(entry: &Entry) -> Self {
        let payload = match &entry.payload {
            EntryPayload::Blank => None,
            EntryPayload::Normal(Payload::Batch(batch)) => Some(Stored::Batch(batch.clone())),
            EntryPayload::Normal(Payload::RaiseLevel(level)) => Some(Stored::RaiseLevel(level.number())),
            EntryPayload::Membership(membership) => Some(Stored::Membership(membership.into())),
        };
        Self { id: Some(entry.log_id.into()), payload }
    }
}

impl TryFrom<pb::Entry> for Entry {
    type Error = io::Error;

    fn try_from(entry: pb::Entry) -> io::Result<Self> {
        let payload = match entry.payload {
            None => EntryPayload::Blank,
            Some(Stored::Batch(batch)) => EntryPayload::Normal(Payload::Batch(batch)),
            Some(Stored::RaiseLevel(level)) => EntryPayload::Normal(Payload::RaiseLevel(Level::new(level))),
            Some(Stored::Membership(membership)) => EntryPayload::Membership(membership.try_into()?),
        };
        Ok(Self { log_id: entry.id.unwrap_or_default().into(), payload })
    }
}

impl TryFrom<pb::Applied> for SnapshotMeta {
    type Error = io::Error;

    fn try_from(applied: pb::Applied) -> io::Result<Self> {
        let membership = applied.membership.unwrap_or_default().try_into()?;
        Ok(Self {
            last_log_id: applied.last.map(Into::into),
            last_membership: StoredMembership::new(applied.membership_id.map(Into::into), membership),
        })
    }
}
