//! Real sockets. One port carries HTTP/1, HTTP/2 and the node-to-node protocol, with or without TLS.

mod address;
mod http2;
mod peer;
mod scheduler;
mod security;
mod server;

pub use address::{Address, InvalidAddress};
pub(crate) use http2::Http2;
pub use peer::MAX_FRAME_BYTES;
pub(crate) use peer::PeerPool;
pub use scheduler::ClientScheduler;
pub use security::{Security, Stream, Tls, TlsError};
pub use server::{Server, accept};
