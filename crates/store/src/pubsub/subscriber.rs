//! One connection's subscriptions.

use std::{collections::BTreeSet, sync::Arc};

use bytes::Bytes;
use shardwright_redis::{commands::table::Topic, limits::ARGUMENT_OVERHEAD_BYTES, resp::Reply};

use super::hub::Hub;
use crate::mailbox::Mailbox;

/// Dropping it ends them all.
pub(crate) struct Subscriber<'a> {
    hub: &'a Hub,
    client: u64,
    names: [BTreeSet<Bytes>; 4],
    name_bytes: usize,
    mailbox: Arc<Mailbox>,
}

fn cost(name: &Bytes) -> usize {
    name.len() + 8 * ARGUMENT_OVERHEAD_BYTES
}

impl<'a> Subscriber<'a> {
    pub fn new(hub: &'a Hub, client: u64, mailbox: Arc<Mailbox>) -> Self {
        Self { hub, client, names: Default::default(), name_bytes: 0, mailbox }
    }

    pub fn is_active(&self) -> bool {
        self.name_bytes > 0
    }

    /// Roughly the memory that the subscriptions take.
    pub fn bytes(&self) -> usize {
        self.name_bytes
    }

    pub fn names(&self, topic: Topic) -> &BTreeSet<Bytes> {
        &self.names[topic as usize]
    }

    /// Gives the confirmation.
    pub fn start(&mut self, topic: Topic, name: &Bytes) -> Reply {
        self.add(topic, name);
        self.confirmation(["subscribe", "psubscribe", "ssubscribe"], topic, Some(name.clone()))
    }

    pub fn monitor(&mut self) {
        self.add(Topic::Monitor, b"");
        self.hub.count_monitors();
    }

    fn add(&mut self, topic: Topic, name: &[u8]) {
        let name = Bytes::copy_from_slice(name);
        if self.names[topic as usize].insert(name.clone()) {
            self.name_bytes += cost(&name);
            self.hub.add(topic, name.clone(), self.client, self.mailbox.clone());
        }
    }

    /// Gives the confirmation. With no name there is nothing to end, which is confirmed too.
    pub fn end(&mut self, topic: Topic, name: Option<Bytes>) -> Reply {
        if let Some(name) = name.as_ref().filter(|name| self.names[topic as usize].remove(*name)) {
            self.name_bytes -= cost(name);
            self.hub.remove(topic, name, self.client);
        }
        self.confirmation(["unsubscribe", "punsubscribe", "sunsubscribe"], topic, name)
    }

    fn confirmation(&self, kinds: [&'static str; 3], topic: Topic, name: Option<Bytes>) -> Reply {
        let [channels, patterns, sharded, _] = self.names.each_ref().map(BTreeSet::len);
        let count = if topic == Topic::ShardChannel { sharded } else { channels + patterns };
        Reply::Push(vec![kinds[topic as usize].into(), name.into(), count.into()])
    }
}

impl Drop for Subscriber<'_> {
    fn drop(&mut self) {
        for (topic, names) in
            [Topic::Channel, Topic::Pattern, Topic::ShardChannel, Topic::Monitor].into_iter().zip(&self.names)
        {
            names.iter().for_each(|name| self.hub.remove(topic, name, self.client));
        }
    }
}
