//! What all of a node's connections share.

use std::sync::Arc;

use super::{
    clients::Clients, executor::Executor, group_commands::GroupCommands, slowlog::Slowlog, waiters::Waiters,
};
use crate::{node::StoreNode, pubsub::Hub};

pub(crate) struct RedisServer {
    pub node: Arc<StoreNode>,
    pub clients: Clients,
    pub executor: Executor,
    pub hub: Arc<Hub>,
    pub(super) group_commands: GroupCommands,
    pub(super) slowlog: Slowlog,
    pub(super) waiters: Waiters,
}

impl RedisServer {
    pub fn new(node: Arc<StoreNode>) -> Self {
        let hub = Arc::new(Hub::new(node.clone()));
        let executor = Executor::new(node.clone(), hub.clone());
        Self {
            clients: Clients::new(),
            group_commands: GroupCommands::new(node.clone()),
            slowlog: Slowlog::default(),
            waiters: Waiters::new(node.clone(), executor.relay.clone()),
            executor,
            hub,
            node,
        }
    }
}
