//! Sends one request to one peer.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use prost::Message;
use shardwright_host::{Host, offload_if_large};
use shardwright_rows::decode;
use tokio::time::timeout;

use crate::{
    clock::Clock,
    identity::Identity,
    level::{Level, Levels},
    pb::{self, reply::Answer, request::Call},
    raft::types::Peer,
    status::NodeId,
};

/// The first byte of this crate's node-to-node requests.
pub(crate) const PROTOCOL: u8 = b'R';
/// Tries for each chunk of a snapshot, so that one lost message does not restart a long transfer.
const CHUNK_ATTEMPTS: u32 = 5;
/// A call may take this long, and a second more for each 4 MiB that it carries.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Caller {
    pub host: Host,
    pub identity: Arc<Identity>,
    levels: Arc<Levels>,
    clock: Arc<Clock>,
    /// Tells this run of the node from its others.
    process: u64,
}

pub(crate) fn unexpected() -> io::Error {
    io::Error::other("the node gave an answer of another kind")
}

impl Caller {
    pub fn new(host: Host, identity: Arc<Identity>, levels: Arc<Levels>, clock: Arc<Clock>) -> Self {
        Self { process: host.random(), host, identity, levels, clock }
    }

    pub async fn call(
        &self,
        node: NodeId,
        peer: &Peer,
        call: Call,
        time_limit: Duration,
    ) -> io::Result<Answer> {
        self.call_with_tail(node, peer, call, Bytes::new(), time_limit).await
    }

    /// `tail` is more of the call, already encoded. Protobuf decodes such parts as one message.
    pub async fn call_with_tail(
        &self,
        node: NodeId,
        peer: &Peer,
        mut call: Call,
        tail: Bytes,
        time_limit: Duration,
    ) -> io::Result<Answer> {
        let cluster = self.identity.cluster();
        // Asking a node who it is changes nothing, so any release may answer.
        let is_question = matches!(&call, Call::Hello(hello) if hello.invitation == 0);
        let format = if is_question { Level::ONE } else { self.levels.format() };
        if let Call::Append(append) = &mut call {
            append.unix_millis = self.clock.now();
            append.process = self.process;
        }
        let request =
            pb::Request { format: format.number(), cluster, node, disk: peer.disk, call: Some(call) };
        let mut head = Vec::with_capacity(1 + request.encoded_len());
        head.push(PROTOCOL);
        offload_if_large(head.capacity(), || request.encode(&mut head))?;
        drop(request);
        let time_limit = time_limit + Duration::from_micros((head.len() + tail.len()) as u64 / 4);
        let asked = self.host.uptime();
        let reply = timeout(time_limit, self.host.call_peer(&peer.address, head.into(), tail)).await??;
        let reply: pb::Reply = decode(reply)?;
        if let Some(clocks) = reply.clocks {
            self.clock.record(node, clocks, asked);
        }
        match reply.answer.ok_or_else(unexpected)? {
            Answer::Refused(reason) => Err(io::Error::other(reason)),
            answer => Ok(answer),
        }
    }

    /// For one chunk of a long transfer. Only the first is given up after one failure, since nothing is lost then.
    pub async fn call_for_chunk(
        &self,
        node: NodeId,
        peer: &Peer,
        call: Call,
        time_limit: Duration,
        is_first: bool,
    ) -> io::Result<Answer> {
        for _ in 1..if is_first { 1 } else { CHUNK_ATTEMPTS } {
            if let Ok(answer) = self.call(node, peer, call.clone(), time_limit).await {
                return Ok(answer);
            }
        }
        self.call(node, peer, call, time_limit).await
    }

    /// Asks whoever is at `address` who it is.
    pub async fn hello(&self, node: NodeId, address: &str, hello: pb::Hello) -> io::Result<pb::Introduction> {
        let peer = Peer { address: address.to_owned(), ..Peer::default() };
        match self.call(node, &peer, Call::Hello(hello), CALL_TIMEOUT).await? {
            Answer::Introduction(introduction) => Ok(introduction),
            _ => Err(unexpected()),
        }
    }
}
