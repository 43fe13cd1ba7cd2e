//! Passes a request from a follower on to the leader.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use shardwright_host::Host;
use shardwright_proto::{CallError, Code, Connection, Rpc, access::Caller, headers};
use shardwright_replica::Node;
use tonic::metadata::{MetadataMap, MetadataValue};

use super::replicated::LOST_TOUCH_WAIT;
use crate::failure::{Failure, Result};

pub(super) struct Forwarder {
    host: Host,
    /// One for each address that a leader has had.
    connections: Mutex<BTreeMap<String, Connection>>,
}

impl Forwarder {
    pub fn new(host: Host) -> Self {
        Self { host, connections: Mutex::default() }
    }

    /// Fails with [`Failure::NotLeader`] if nothing was done and the request can be tried again.
    pub async fn forward<R: Rpc>(&self, node: &Node, caller: &Caller, request: &R) -> Result<R::Reply> {
        let (leader, connection) = {
            let status = node.status();
            let address = status.leader_address().ok_or(Failure::NotLeader)?;
            let mut connections = self.connections.lock();
            let open = || Connection::new(self.host.channel(address));
            (status.leader, connections.entry(address.to_owned()).or_insert_with(open).clone())
        };
        let mut metadata = MetadataMap::from_headers(caller.credentials.clone());
        metadata.insert(headers::FORWARDED, MetadataValue::from_static("1"));
        let replaced = async {
            node.watch_status().wait_for(|status| status.leader != leader).await.ok();
            if R::WRITES {
                tokio::time::sleep(LOST_TOUCH_WAIT).await;
            }
            CallError::Lost("the leader stopped answering".to_owned())
        };
        let error = tokio::select! {
            biased;
            answer = connection.call(request.clone(), metadata) => match answer {
                Ok(reply) => return Ok(reply.into_inner()),
                Err(status) => CallError::from(status).into_error(R::WRITES),
            },
            lost = replaced => lost.into_error(R::WRITES),
        };
        Err(if error.code == Code::Unavailable { Failure::NotLeader } else { error.into() })
    }
}
