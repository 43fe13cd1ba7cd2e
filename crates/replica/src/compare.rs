//! The leader's side of an audit: collects every member's hash of its state.

use std::collections::BTreeMap;

use futures::future::join_all;
use prost::Message;

use crate::{
    NodeId,
    core::Core,
    error::WriteError,
    pb::{self, reply::Answer, request::Call},
    peer::{caller::CALL_TIMEOUT, inbound::AUDIT_WAIT},
    proposer,
    raft::types::{Payload, Peer},
};

/// How many times the leader asks for a replica's hash while it is being computed, which makes an hour.
const AUDIT_POLLS: usize = 720;

pub(crate) async fn hashes(core: &Core) -> Result<(u64, BTreeMap<NodeId, Result<u64, String>>), WriteError> {
    // It has no time, because moving the log's time on is for the machine to order.
    let audit = Payload::Batch(pb::Batch { audit: true, ..Default::default() }.encode_to_vec().into());
    let (index, _) = proposer::commit(core, audit).await?;
    let membership = core.membership();
    let hashes =
        membership.nodes().map(|(&id, peer)| async move { (id, hash_of(core, id, peer, index).await) });
    Ok((index, join_all(hashes).await.into_iter().collect()))
}

async fn hash_of(core: &Core, id: NodeId, peer: &Peer, index: u64) -> Result<u64, String> {
    for _ in 0..AUDIT_POLLS {
        let answer = core.caller.call(id, peer, Call::Audit(index), CALL_TIMEOUT + AUDIT_WAIT).await;
        if let Answer::Hash(hash) = answer.map_err(|error| error.to_string())? {
            return Ok(hash);
        }
    }
    Err("it did not finish hashing".to_owned())
}
