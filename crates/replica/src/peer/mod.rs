//! Raft's messages between nodes. Each one names the cluster, node and disk that it is meant for, and is refused
//! by any other before it touches Raft.

pub(crate) mod caller;
pub(crate) mod inbound;
pub(crate) mod outbound;

/// The first byte of this crate's node-to-node requests.
pub const PROTOCOL: u8 = b'R';
