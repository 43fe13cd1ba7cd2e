//! What a connection remembers between commands.

use std::sync::Arc;

use super::{clients::Client, routing::Router, transaction::Transaction};
use crate::{
    node::StoreSettings,
    pubsub::{Hub, Subscriber},
    resp::Protocol,
};

pub(super) struct Session<'a> {
    pub client: Arc<Client>,
    pub protocol: Protocol,
    pub authenticated: bool,
    /// Only a standalone store has databases.
    pub database: Option<u8>,
    pub transaction: Transaction,
    pub router: Router,
    pub subscriber: Subscriber<'a>,
    /// It has published since it last waited for other nodes to keep up.
    pub has_published: bool,
    /// The connection closes once its replies are sent.
    pub quit: bool,
}

impl<'a> Session<'a> {
    pub fn new(client: Arc<Client>, settings: &StoreSettings, hub: &'a Hub) -> Self {
        Self {
            protocol: Protocol::Resp2,
            authenticated: settings.passwords.is_none(),
            database: settings.standalone.then_some(0),
            transaction: Transaction::default(),
            router: Router::default(),
            subscriber: Subscriber::new(hub, client.id),
            has_published: false,
            quit: false,
            client,
        }
    }

    /// In RESP2 a reply cannot be told from a message, so a subscriber may send only a few commands.
    pub fn is_only_subscriber(&self) -> bool {
        self.protocol == Protocol::Resp2 && self.subscriber.is_active()
    }
}
