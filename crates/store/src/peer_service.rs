//! Answers the store's own calls from other nodes.

use std::{io, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use futures::FutureExt;
use prost::Message;
use shardwright_host::{PeerService, bytes_holding};
use shardwright_replica::{Level, decode};
use tokio::{
    sync::{OwnedSemaphorePermit, oneshot},
    time::timeout,
};

use crate::{
    client_memory::PATIENCE,
    node::StoreNode,
    pb::{self, peer_reply::Answer, peer_request::Call},
    peers::{NOT_LEADER, PROTOCOL},
    scripts,
    server::{RedisServer, all_nodes},
};

pub(crate) struct Peers(pub Arc<RedisServer>);

#[async_trait]
impl PeerService for Peers {
    async fn answer(&self, request: Bytes) -> io::Result<Bytes> {
        if request.first() != Some(&PROTOCOL) {
            return self.0.node.replica.peer_service().answer(request).await;
        }
        let mut room = Vec::new();
        let answer = self
            .dispatch(decode(request.slice(1..))?, &mut room)
            .await
            .unwrap_or_else(|why| Answer::Refused(why.to_owned()));
        let reply = pb::PeerReply { answer: Some(answer) }.encode_to_vec().into();
        if room.is_empty() {
            return Ok(reply);
        }
        let (unsent, sent) = oneshot::channel::<()>();
        self.0.node.host.spawn(timeout(PATIENCE, sent).map(|_| drop(room)));
        Ok(bytes_holding(reply, unsent))
    }
}

/// A new leader may not have applied all that its predecessor had sent.
async fn is_settled_leader(node: &StoreNode, pull: &pb::Pull) -> bool {
    let has_applied = pull.cursor.as_ref().is_some_and(|it| it.index <= node.published.latest().index);
    let leads = node.replica.status().is_leader();
    leads && (has_applied || node.replica.barrier().await.is_ok())
}

impl Peers {
    async fn dispatch(
        &self,
        request: pb::PeerRequest,
        room: &mut Vec<OwnedSemaphorePermit>,
    ) -> Result<Answer, &'static str> {
        let RedisServer { node, hub, dispatcher, group_commands, .. } = &*self.0;
        let ours = node.published.latest().state.map_id();
        let theirs = request.map_id;
        if Level::new(request.format) > node.replica.max_level() {
            return Err("it runs an older release; upgrade it");
        }
        if request.group != *node.settings.group || (ours != theirs && ours != 0 && theirs != 0) {
            return Err("it is a node of another group or map");
        }
        if request.standalone != node.settings.standalone {
            return Err("only one of the two nodes was started with --standalone");
        }
        match request.call.ok_or("it does not know this request; upgrade it")? {
            Call::Describe(_) => {
                let report = node.report.borrow().as_ref().map(pb::Report::addresses);
                Ok(Answer::Description(pb::Description { node: Some(node.describe_self()), report }))
            }
            // Only the leader will be asked to release the shard, and it must know how far the copy has got.
            Call::Pull(pull)
                if (pull.number == 0 || pull.cursor.is_some()) && !is_settled_leader(node, &pull).await =>
            {
                Err(NOT_LEADER)
            }
            Call::Pull(pull) => {
                let pulled = node
                    .or_fail(node.published.outbox.pull(&node.published.source(&node.replica), pull).await);
                pulled.ok_or("its storage has failed")?.map(Answer::Chunk)
            }
            Call::Publish(publications) => {
                hub.receive(publications);
                Ok(Answer::Done(true))
            }
            Call::Scripts(query) => {
                if query.wants_libraries && node.settings.standalone {
                    node.replica.barrier().await.or(Err(NOT_LEADER))?;
                }
                Ok(Answer::Scripts(scripts::missing_from(node, &query)))
            }
            Call::ChangeScripts(change) => scripts::change_here(node, change).await.map(Answer::Done),
            Call::RunOnScripts(call) => {
                Ok(Answer::Reply((&dispatcher.scripts().run(&call.args).await).into()))
            }
            Call::Forward(forwarded) => {
                let outcomes;
                (outcomes, *room) = dispatcher.run_forwarded(forwarded).await;
                Ok(Answer::Outcomes(outcomes))
            }
            Call::ReadGroup(call) => {
                let reply = group_commands.run_forwarded(call.args).await.ok_or(NOT_LEADER)?;
                Ok(Answer::Reply((&reply).into()))
            }
            Call::Applied(_) => {
                node.replica.barrier().await.or(Err(NOT_LEADER))?;
                Ok(Answer::Count(node.published.latest().index))
            }
            Call::ChainEnd(chain) => node.end_of(chain).await.map(Answer::Count).ok_or(NOT_LEADER),
            Call::FanOuts(query) => Ok(Answer::Count(group_commands.fan_outs.count(query))),
            Call::Subscriptions(news) => Ok(Answer::Done(hub.receive_subscriptions(news))),
            Call::Clients(query) => {
                Ok(Answer::Reply((&all_nodes::run_here(&self.0, query.client, &query.args)).into()))
            }
        }
    }
}
