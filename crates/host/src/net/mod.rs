//! Real sockets. One port carries HTTP/1, HTTP/2 and the node-to-node protocol, with or without TLS.

mod address;
mod http2;
mod peer;
mod port;
mod scheduler;
mod security;
mod server;
mod tls;

pub use address::{Address, Endpoint, InvalidAddress};
pub(crate) use http2::Http2;
pub use peer::MAX_FRAME_BYTES;
pub(crate) use peer::PeerPool;
pub use port::{Port, Seat, listen};
pub use scheduler::ClientScheduler;
pub use security::{Security, Stream};
pub use server::Server;
pub use tls::{Tls, TlsError};
