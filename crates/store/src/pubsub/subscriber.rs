//! One connection's subscriptions.

use std::{collections::BTreeSet, sync::Arc};

use bytes::Bytes;

use super::hub::{Hub, MAX_UNREAD_BYTES, Mailbox};
use crate::{commands::table::Topic, limits::ARGUMENT_OVERHEAD_BYTES, resp::Reply};

/// Dropping it ends them all.
pub(crate) struct Subscriber<'a> {
    hub: &'a Hub,
    client: u64,
    names: [BTreeSet<Bytes>; 3],
    name_bytes: usize,
    mailbox: Arc<Mailbox>,
}

fn cost(name: &Bytes) -> usize {
    name.len() + 8 * ARGUMENT_OVERHEAD_BYTES
}

impl<'a> Subscriber<'a> {
    pub fn new(hub: &'a Hub, client: u64) -> Self {
        Self { hub, client, names: Default::default(), name_bytes: 0, mailbox: Arc::default() }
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
        let name = Bytes::copy_from_slice(name);
        if self.names[topic as usize].insert(name.clone()) {
            self.name_bytes += cost(&name);
            self.hub.add(topic, name.clone(), self.client, self.mailbox.clone());
        }
        self.confirmation(["subscribe", "psubscribe", "ssubscribe"], topic, Some(name))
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
        let [channels, patterns, sharded] = self.names.each_ref().map(BTreeSet::len);
        let count = if topic == Topic::ShardChannel { sharded } else { channels + patterns };
        Reply::Push(vec![kinds[topic as usize].into(), name.into(), count.into()])
    }

    /// Returns when there may be messages to take.
    pub async fn wait(&self) {
        self.mailbox.signal.notified().await;
    }

    /// Gives `None` if these and the `unsent_bytes` that the connection already has are past the limit.
    pub fn take_messages(&self, unsent_bytes: usize) -> Option<Vec<Reply>> {
        let (messages, bytes) = &mut *self.mailbox.messages.lock();
        (*bytes == 0 || *bytes + unsent_bytes <= MAX_UNREAD_BYTES).then(|| {
            *bytes = 0;
            std::mem::take(messages)
        })
    }
}

impl Drop for Subscriber<'_> {
    fn drop(&mut self) {
        for (topic, names) in
            [Topic::Channel, Topic::Pattern, Topic::ShardChannel].into_iter().zip(&self.names)
        {
            names.iter().for_each(|name| self.hub.remove(topic, name, self.client));
        }
    }
}
