//! The store's own calls to other nodes.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use bytes::Bytes;
use prost::Message;
use shardwright_replica::{Level, decode};
use tokio::time::timeout;

use crate::{
    machine::Snapshot,
    node::{Standing, StoreNode},
    pb::{self, peer_reply::Answer, peer_request::Call},
};

pub(crate) const PROTOCOL: u8 = b'S';
pub(crate) const NOT_LEADER: &str = "that node does not lead the group";
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(10);
const DESCRIBE_TIMEOUT: Duration = Duration::from_millis(300);

/// The outer error is the network's, and the inner one a refusal.
pub(crate) async fn call_peer(
    node: &StoreNode,
    group: &str,
    address: &str,
    call: Call,
    limit: Duration,
) -> io::Result<Result<Answer, String>> {
    let map_id = node.published.latest().state.map_id();
    let mut request = vec![PROTOCOL];
    pb::PeerRequest {
        format: Level::ONE.number(),
        map_id,
        group: group.to_owned(),
        standalone: node.settings.standalone,
        call: Some(call),
    }
    .encode(&mut request)?;
    let reply = node.host.call_peer(address, request.into(), Bytes::new());
    let reply: pb::PeerReply = decode(timeout(limit, reply).await??)?;
    Ok(match reply.answer {
        Some(Answer::Refused(reason)) => Err(reason),
        answer => answer.ok_or_else(|| "it gave no answer".to_owned()),
    })
}

pub(crate) async fn describe(node: &StoreNode, group: &str, address: &str) -> Option<pb::Description> {
    match call_peer(node, group, address, Call::Describe(true), DESCRIBE_TIMEOUT).await {
        Ok(Ok(Answer::Description(description))) => Some(description),
        _ => None,
    }
}

/// Every node of the store but this one, with its group.
pub(crate) fn others<'a>(
    node: &'a StoreNode,
    topology: &'a pb::Topology,
) -> impl Iterator<Item = (&'a String, &'a pb::Node)> {
    let me = (&*node.settings.group, node.replica.status().id);
    let groups = topology.groups.iter().chain(&topology.others);
    let nodes = groups.flat_map(|group| group.nodes.iter().map(|node| (&group.store_group, node)));
    nodes.filter(move |(group, node)| (group.as_str(), node.id) != me)
}

/// A snapshot with every write that has been acknowledged.
pub(crate) async fn current_snapshot(node: &StoreNode) -> Option<Arc<Snapshot>> {
    if node.replica.barrier().await.is_err() {
        let leader = node.replica.status().leader_address()?.to_owned();
        let asked =
            call_peer(node, &node.settings.group, &leader, Call::Applied(true), CATCH_UP_TIMEOUT).await;
        let Ok(Ok(Answer::Count(index))) = asked else { return None };
        let mut applied = node.published.applied.subscribe();
        timeout(CATCH_UP_TIMEOUT, applied.wait_for(|()| node.published.latest().index >= index))
            .await
            .ok()?
            .ok()?;
    }
    Some(node.published.latest()).filter(|_| *node.standing.read() == Standing::Current)
}

/// Makes `links` have one for each other node, by its group and its address. Those that it has already are kept.
pub(crate) fn relink<L>(
    node: &StoreNode,
    topology: &pb::Topology,
    links: &mut BTreeMap<(String, String), L>,
    open: impl Fn((String, String)) -> L,
) {
    let mut old = std::mem::take(links);
    for peer in others(node, topology).map(|(group, node)| (group.clone(), node.address.clone())) {
        links.insert(peer.clone(), old.remove(&peer).unwrap_or_else(|| open(peer)));
    }
}
