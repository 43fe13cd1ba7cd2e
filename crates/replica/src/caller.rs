//! Sends one request to one peer.

use std::{io, sync::Arc, time::Duration};

use prost::Message;
use shardwright_host::{Bulk, Host, offload_if_large};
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

/// An ingest has megabytes of rows, so they are added a few at a time. Protobuf decodes such parts as one message.
async fn encode(mut request: pb::Request) -> io::Result<Vec<u8>> {
    let rows = match &mut request.call {
        Some(Call::Ingest(ingest)) => std::mem::take(&mut ingest.rows),
        _ => Vec::new(),
    };
    let (own_bytes, row_bytes) =
        (1 + request.encoded_len(), rows.iter().map(|row| row.encoded_len() + 8).sum::<usize>());
    let (mut encoded, mut bulk) = (Vec::with_capacity(own_bytes + row_bytes), Bulk::default());
    encoded.push(PROTOCOL);
    offload_if_large(own_bytes, || request.encode(&mut encoded))?;
    for rows in rows.chunks(rows.len().div_ceil(row_bytes / Bulk::TURN_BYTES + 1).max(1)) {
        Call::Ingest(pb::Ingest { rows: rows.to_vec(), ..Default::default() }).encode(&mut encoded);
        bulk.give_way_to_tasks().await;
    }
    Ok(encoded)
}

impl Caller {
    pub fn new(host: Host, identity: Arc<Identity>, levels: Arc<Levels>, clock: Arc<Clock>) -> Self {
        Self { process: host.random(), host, identity, levels, clock }
    }

    pub async fn call(
        &self,
        node: NodeId,
        peer: &Peer,
        mut call: Call,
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
        let encoded = encode(request).await?;
        let time_limit = time_limit + Duration::from_micros(encoded.len() as u64 / 4);
        let asked = self.host.uptime();
        let reply = timeout(time_limit, self.host.call_peer(&peer.address, encoded.into())).await??;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_ingest_that_is_encoded_in_parts_is_decoded_whole() {
        for count in [0, 1, 3000] {
            let row = |number: u32| pb::Row::from((number.to_string().into(), vec![7; 1000].into()));
            let (rows, guards) = ((0..count).map(row).collect(), vec![row(0)]);
            let ingest = pb::Ingest { id: 1, index: 2, guards, rows, is_gentle: true };
            let request = pb::Request { node: 3, call: Some(Call::Ingest(ingest)), ..Default::default() };
            let encoded = encode(request.clone()).await.unwrap();
            assert!(pb::Request::decode(&encoded[1..]).unwrap() == request);
        }
    }
}
