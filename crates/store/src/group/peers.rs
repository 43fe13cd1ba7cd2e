//! The store's own node-to-node calls: who are you, and give me the next chunk of a shard.

use std::{io, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use prost::Message;
use shardwright_host::PeerService;
use shardwright_replica::{Level, decode};
use tokio::time::timeout;

use crate::{
    node::StoreNode,
    pb::{self, peer_reply::Answer, peer_request::Call},
};

const PROTOCOL: u8 = b'S';
const DESCRIBE_TIMEOUT: Duration = Duration::from_millis(300);

pub(crate) struct Peers(pub Arc<StoreNode>);

#[async_trait]
impl PeerService for Peers {
    async fn answer(&self, request: Bytes) -> io::Result<Bytes> {
        if request.first() != Some(&PROTOCOL) {
            return self.0.replica.peer_service().answer(request).await;
        }
        let answer = self
            .dispatch(decode(request.slice(1..))?)
            .await
            .unwrap_or_else(|why| Answer::Refused(why.to_owned()));
        Ok(pb::PeerReply { answer: Some(answer) }.encode_to_vec().into())
    }
}

impl Peers {
    async fn dispatch(&self, request: pb::PeerRequest) -> Result<Answer, &'static str> {
        let StoreNode { published, settings, .. } = &*self.0;
        let ours = published.latest().state.map_id();
        let theirs = request.map_id;
        if Level::new(request.format) > self.0.replica.max_level() {
            return Err("it runs an older release; upgrade it");
        }
        if request.group != *settings.group || (ours != theirs && ours != 0 && theirs != 0) {
            return Err("it is a node of another group or map");
        }
        match request.call.ok_or("it does not know this request; upgrade it")? {
            Call::Describe(_) => {
                let report = self.0.report.borrow().as_ref().map(pb::Report::addresses);
                Ok(Answer::Description(pb::Description { node: Some(self.0.describe_self()), report }))
            }
            Call::Pull(pull) => {
                let pulled = self.0.or_fail(published.outbox.pull(pull, || published.latest()).await);
                pulled.ok_or("its storage has failed")?.map(Answer::Chunk)
            }
        }
    }
}

/// The outer error is the network's, and the inner one a refusal.
pub(super) async fn call_peer(
    node: &StoreNode,
    group: &str,
    address: &str,
    call: Call,
    limit: Duration,
) -> io::Result<Result<Answer, String>> {
    let map_id = node.published.latest().state.map_id();
    let mut request = vec![PROTOCOL];
    pb::PeerRequest { format: Level::ONE.number(), map_id, group: group.to_owned(), call: Some(call) }
        .encode(&mut request)?;
    let reply: pb::PeerReply = decode(timeout(limit, node.host.call_peer(address, request.into())).await??)?;
    Ok(match reply.answer {
        Some(Answer::Refused(reason)) => Err(reason),
        answer => answer.ok_or_else(|| "it gave no answer".to_owned()),
    })
}

pub(super) async fn describe(node: &StoreNode, group: &str, address: &str) -> Option<pb::Description> {
    match call_peer(node, group, address, Call::Describe(true), DESCRIBE_TIMEOUT).await {
        Ok(Ok(Answer::Description(description))) => Some(description),
        _ => None,
    }
}
