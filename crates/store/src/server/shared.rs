//! What all of a node's connections share.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{
    clients::Clients, dispatcher::Dispatcher, group_commands::GroupCommands, slowlog::Slowlog,
    statistics::Statistics, waiters::Waiters,
};
use crate::{node::StoreNode, pubsub::Hub, submission::Submissions};

const TICK: Duration = Duration::from_millis(250);

pub(crate) struct RedisServer {
    pub node: Arc<StoreNode>,
    pub clients: Clients,
    pub dispatcher: Dispatcher,
    pub hub: Arc<Hub>,
    pub group_commands: GroupCommands,
    pub(super) slowlog: Slowlog,
    pub(super) statistics: Statistics,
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
            waiters: Waiters::new(node.clone(), dispatcher.retrier.clone()),
            statistics: Statistics::default(),
            dispatcher,
            hub,
            node,
        }
    }

    /// Looks after what changes with time alone.
    pub async fn tick(self: Arc<Self>) {
        let node = &self.node;
        loop {
            sleep(TICK).await;
            self.statistics.sample(node.counters.commands.get());
            self.hub.count_monitors();
            // Once a standalone store has moved, its old nodes pass commands on, and apply no changes.
            let has_moved =
                node.settings.standalone && node.published.latest().state.served().next().is_none();
            node.published.tracked.set_out_of_touch(has_moved || node.replica.check_ready().is_err());
        }
    }
}
