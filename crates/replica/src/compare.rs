//! The leader's side of an audit: collects every member's hash of its state, and has any that differs repaired.

use std::collections::BTreeMap;

use futures::future::join_all;
use itertools::Itertools;
use prost::Message;

use crate::{
    audit::Pace,
    caller::CALL_TIMEOUT,
    core::Core,
    error::WriteError,
    inbound::AUDIT_WAIT,
    pb::{self, reply::Answer, request::Call},
    proposer,
    raft::{
        codec::peers,
        types::{Payload, Peer},
    },
    status::NodeId,
};

/// How many times the leader asks for a replica's hash while it is being computed, which makes an hour.
const AUDIT_POLLS: usize = 720;

/// A scrub may take a week.
const SCRUB_POLLS: usize = 7 * 24 * AUDIT_POLLS;

/// Each member's, or why it has none.
pub(crate) type Hashes = BTreeMap<NodeId, Result<u64, String>>;

/// Of the members that gave a hash.
pub(crate) enum Verdict {
    Equal,
    /// This one, and perhaps others, differed from a majority of all members.
    Refilling(NodeId),
    /// They differ, and nothing says which are right.
    NoMajority,
}

pub(crate) async fn hashes(core: &Core, pace: Pace) -> Result<(u64, Hashes), WriteError> {
    let (is_scrub, polls) = if pace == Pace::Background { (true, SCRUB_POLLS) } else { (false, AUDIT_POLLS) };
    // The entry has no timestamp, so that an audit cannot advance the time and expire keys.
    let audit =
        Payload::Batch(pb::Batch { audit: true, is_scrub, ..Default::default() }.encode_to_vec().into());
    let (index, _) = proposer::commit(core, audit).await?;
    let membership = core.membership();
    let hashes = membership
        .nodes()
        .map(|(&id, peer)| async move { (id, hash_of(core, id, peer, index, polls).await) });
    Ok((index, join_all(hashes).await.into_iter().collect()))
}

async fn hash_of(core: &Core, id: NodeId, peer: &Peer, index: u64, polls: usize) -> Result<u64, String> {
    for _ in 0..polls {
        let answer = core.caller.call(id, peer, Call::Audit(index), CALL_TIMEOUT + AUDIT_WAIT).await;
        if let Answer::Hash(hash) = answer.map_err(|error| error.to_string())? {
            return Ok(hash);
        }
    }
    Err("it did not finish hashing".to_owned())
}

/// Tells each member whose hash differs from the majority's to copy the state of one of those.
pub(crate) async fn repair(core: &Core, hashes: &Hashes) -> Verdict {
    let sharing = |id: NodeId| hashes.values().filter(|hash| hashes.get(&id) == Some(hash)).count();
    let mut members = pb::Membership::from(&core.membership()).members;
    members.retain(|it| hashes.get(&it.id).is_some_and(Result::is_ok));
    // `hashes` may also have a node that has been removed since.
    let are_equal = members.iter().map(|it| hashes.get(&it.id)).all_equal();
    let (sources, odd): (Vec<_>, Vec<_>) =
        members.into_iter().partition(|it| 2 * sharing(it.id) > hashes.len());
    core.metrics.replicas_differ.set((!are_equal && sources.is_empty()).into());
    if are_equal {
        return Verdict::Equal;
    }
    if sources.is_empty() {
        tracing::error!(
            ?hashes,
            "the replicas have different data, and no majority agrees, so none is repaired"
        );
        return Verdict::NoMajority;
    }
    let (first, reason) = (odd[0].id, "this node has other data than the rest of its cluster".to_owned());
    let note = pb::Refill { sources, reason, ..Default::default() };
    // This node comes last, because it stops.
    let mut odd: Vec<_> = peers(odd).into_iter().collect();
    odd.sort_by_key(|(id, _)| *id == core.identity.node);
    for (id, peer) in odd {
        tracing::warn!(node = id, "a node has other data than the rest, and is told to copy theirs");
        // It may stop before it answers.
        core.caller.call(id, &peer, Call::Refill(note.clone()), CALL_TIMEOUT).await.ok();
    }
    Verdict::Refilling(first)
}
