//! What the controller logs.

use std::io;

use bytes::Bytes;
use prost::Message;
use shardwright_proto::{
    Code, Error,
    stored::{self, operation::Kind, reply},
    v1::RequestId,
};
use shardwright_replica::{Level, decode};

/// A larger decision is compressed. Its rows repeat the same few names.
const MAX_PLAIN_BYTES: usize = 64 << 10;

/// An operation, and who asked for it.
#[derive(Clone)]
pub(crate) struct Request {
    pub operation: Kind,
    pub id: Option<RequestId>,
    pub actor: String,
    /// The leader's randomness, for ids and incarnations.
    pub nonce: u64,
    pub load_moves: Option<stored::LoadMoves>,
}

pub(crate) struct Command(stored::Command);

impl Command {
    /// Every replica is to run the request, as below level 3.
    pub fn operation(Request { operation, id, actor, nonce, load_moves }: Request) -> Self {
        Self(stored::Command {
            request: id,
            actor,
            nonce,
            operation: encode(operation),
            load_moves,
            ..Default::default()
        })
    }

    pub fn decision(decision: &stored::Decision) -> Self {
        let plain = decision.encode_to_vec();
        let is_compressed = plain.len() > MAX_PLAIN_BYTES;
        let decision = if is_compressed { lz4_flex::compress_prepend_size(&plain) } else { plain }.into();
        Self(stored::Command { decision, is_compressed, ..Default::default() })
    }
}

impl shardwright_replica::Command for Command {
    fn level(&self) -> Level {
        if self.0.decision.is_empty() { Level::ONE } else { Level::THREE }
    }

    fn encode(self) -> Bytes {
        self.0.encode_to_vec().into()
    }
}

pub(super) fn decision_of(command: stored::Command) -> io::Result<stored::Decision> {
    decode(match command.is_compressed {
        true => lz4_flex::decompress_size_prepended(&command.decision).map_err(io::Error::other)?.into(),
        false => command.decision,
    })
}

/// A retry is encoded as the same bytes, so their hash identifies it.
pub(super) fn encode(operation: Kind) -> Bytes {
    stored::Operation { kind: Some(operation) }.encode_to_vec().into()
}

/// Whether a repeat should get the same reply. Not where the reply means "ask again later", and changed nothing.
pub(super) fn is_final(is_attach: bool, reply: &stored::Reply) -> bool {
    !matches!(&reply.result, Some(reply::Result::Refused(it)) if is_attach && Error::from(it.clone()).code == Code::Conflict)
}
