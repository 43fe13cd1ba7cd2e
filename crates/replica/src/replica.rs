//! A node together with its machine.

use std::{ops::Deref, sync::Arc};

use shardwright_host::Host;

use crate::{
    core::Core,
    disk::Disk,
    error::{Fault, WriteError},
    level::Command,
    machine::Machine,
    node::Node,
    proposer::Proposer,
    settings::Settings,
};

/// One replica of the machine `M`.
pub struct Replica<M: Machine> {
    node: Node,
    proposer: Proposer<M::Reply>,
}

impl<M: Machine> Replica<M> {
    /// Recovers from `disk`. The node finds or founds its cluster in the background.
    pub async fn start(
        host: &Host,
        settings: Settings,
        disk: Arc<dyn Disk>,
        machine: M,
    ) -> Result<Self, Fault> {
        let core = Arc::new(host.enter(Core::start(host.clone(), settings, disk, Box::new(machine))).await?);
        Ok(Self { proposer: Proposer::start(core.clone(), !M::GATHERS_REQUESTS), node: Node::start(core) })
    }

    /// Replicates `command` and gives the machine's reply to it. Dropping the future does not take it back.
    ///
    /// A command above the cluster's feature level is refused here, and never enters the log.
    pub async fn write(&self, command: M::Command) -> Result<M::Reply, WriteError> {
        let level = command.level();
        if level > self.node.level() {
            Box::pin(self.node.require_level(level)).await?;
        }
        self.proposer.write(command.encode()).await
    }
}

impl<M: Machine> Deref for Replica<M> {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}
