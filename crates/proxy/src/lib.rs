//! Sends each HTTP request to the one process that holds its key's shard.
//!
//! | Module | Job |
//! |---|---|
//! | `server` | accepts connections, on threads of its own, and stops without losing a request |
//! | `headers`, `key`, `private_path` | read a request, and rewrite it for the next hop; pure |
//! | `dispatch` | decides where a request goes, holds it during a hand-off, and sends it again when that is safe |
//! | `replay` | keeps the start of a request's body, so that it can be sent again |
//! | `flights` | holds a guard for each request at the upstream, and cuts off those that outlast it |
//! | `pool`, `relay` | keep connections open, and pass a response or a WebSocket back |
//! | `outcome` | what became of each request: its metric, and the reply if it failed |
//!
//! # Why no request runs twice
//!
//! A request is sent again in only two cases: no connection took it, or the answer was 421, which a worker gives before
//! it passes anything on. If an upstream itself answers 421, its worker marks that, and it is not sent again.

mod dispatch;
mod flights;
mod headers;
mod key;
mod outcome;
mod pool;
mod private_path;
mod relay;
mod replay;
mod server;

pub use dispatch::{Local, Settings, Unacquired};
pub use key::Key;
pub use outcome::Metrics;
pub use pool::{CallError, Caller, Upstream};
pub use private_path::PrivatePath;
pub use server::Proxy;
