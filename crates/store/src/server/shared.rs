//! What all of a node's connections share.

use std::sync::Arc;

use super::{
    clients::Clients, dispatcher::Dispatcher, group_commands::GroupCommands, slowlog::Slowlog,
    waiters::Waiters,
};
use crate::{node::StoreNode, pubsub::Hub, submission::Submissions};

pub(crate) struct RedisServer {
    pub node: Arc<StoreNode>,
    pub clients: Clients,
    pub dispatcher: Dispatcher,
    pub hub: Arc<Hub>,
    pub group_commands: GroupCommands,
    pub(super) slowlog: Slowlog,
    pub(super) waiters: Waiters,
}

impl RedisServer {
    pub fn new(node: Arc<StoreNode>, submissions: Submissions) -> Self {
        let hub = Arc::new(Hub::new(node.clone()));
        let dispatcher = Dispatcher::new(node.clone(), hub.clone(), submissions);
        // The nodes of a standalone store give out different ids, which still fit in a double.
        let id_base = if node.settings.standalone { node.host.random() >> 43 << 32 } else { 0 };
        Self {
            clients: Clients::new(id_base),
            group_commands: GroupCommands::new(node.clone()),
            slowlog: Slowlog::new(node.settings.standalone),
            waiters: Waiters::new(node.clone(), dispatcher.relay.clone()),
            dispatcher,
            hub,
            node,
        }
    }
}
