//! What a connection remembers between commands.

use bytes::Bytes;

use super::{routing::Router, transaction::Transaction};
use crate::resp::Protocol;

pub(super) struct Session {
    pub id: u64,
    pub protocol: Protocol,
    pub authenticated: bool,
    pub name: Option<Bytes>,
    pub transaction: Transaction,
    pub router: Router,
    /// The connection closes once its replies are sent.
    pub quit: bool,
}

impl Session {
    pub fn new(id: u64, authenticated: bool) -> Self {
        Self {
            id,
            protocol: Protocol::Resp2,
            authenticated,
            name: None,
            transaction: Transaction::default(),
            router: Router::default(),
            quit: false,
        }
    }
}
