//! A connection as a subscriber.

use std::io;

use bytes::Bytes;
use shardwright_placement::keys::slot_of_key;
use shardwright_redis::{
    commands::table::{Spec, Subscription, Topic},
    resp::{Protocol, Reply},
};

use super::Connection;
use crate::{
    job::common_slot,
    server::routing::{RouteWait, Routing},
    tracked_keys::{INVALIDATE, REDIRECT_BROKEN},
};

impl Connection<'_> {
    pub(super) async fn change_subscriptions(
        &mut self,
        spec: &Spec,
        change: Subscription,
        args: &[Bytes],
    ) -> io::Result<Reply> {
        let topic = match change {
            Subscription::End(topic) => topic,
            Subscription::Start(topic) => {
                let started = self.check_shard_channels(spec, args).await;
                return Ok(started.map_or_else(
                    |error| error,
                    |()| {
                        Reply::Several(
                            args[1..].iter().map(|name| self.session.subscriber.start(topic, name)).collect(),
                        )
                    },
                ));
            }
        };
        let names: Vec<_> = if args.len() > 1 {
            args[1..].to_vec()
        } else {
            self.session.subscriber.names(topic).iter().cloned().collect()
        };
        if names.is_empty() {
            Ok(self.session.subscriber.end(topic, None))
        } else {
            self.end_subscriptions(topic, names)
        }
    }

    /// The messages that came before go out first, because a client expects none after the confirmation.
    fn end_subscriptions(&mut self, topic: Topic, names: Vec<Bytes>) -> io::Result<Reply> {
        let confirmations =
            names.into_iter().map(|name| self.session.subscriber.end(topic, Some(name))).collect();
        self.send_messages().map(|()| Reply::Several(confirmations))
    }

    /// In a cluster, a shard channel is on every node of the group that serves its slot.
    pub(super) async fn check_shard_channels(&mut self, spec: &Spec, args: &[Bytes]) -> Result<(), Reply> {
        let node = &self.server.node;
        let Some(slot) =
            common_slot(self.session.database, spec.keys.of(args))?.filter(|_| !node.settings.standalone)
        else {
            return Ok(());
        };
        let mut wait = RouteWait::new(node);
        loop {
            let routing = match &node.published.latest().state {
                state if state.served_copy(slot.into()).is_some() => return Ok(()),
                state => self.session.router.route(node, state, slot),
            };
            match routing {
                Routing::Wait(error) if !wait.until_change(node).await => return Err(Reply::error(error)),
                routing => routing.refusal(slot).map_or(Ok(()), Err)?,
            }
        }
    }

    /// As in Redis Cluster, a client is told when a shard channel's slot has left, so that it subscribes again there.
    pub(super) fn end_moved_subscriptions(&mut self) -> io::Result<()> {
        let snapshot = self.server.node.published.latest();
        let has_left = |name: &&Bytes| {
            !snapshot.state.is_standalone()
                && snapshot.state.shard_of(slot_of_key(name)).is_some_and(|(_, shard)| shard.live.is_none())
        };
        let names =
            self.session.subscriber.names(Topic::ShardChannel).iter().filter(has_left).cloned().collect();
        self.end_subscriptions(Topic::ShardChannel, names).map(|confirmations| self.send(&confirmations))
    }

    /// Fails if the client has fallen too far behind.
    pub(super) fn send_messages(&mut self) -> io::Result<()> {
        let mut messages = self.session.client.mailbox.take(self.socket.output.len());
        for message in messages.iter_mut().flatten() {
            // In RESP2 an invalidation looks like a message on a channel, and a broken redirect has no form.
            if let (Protocol::Resp2, Reply::Push(parts)) = (self.session.protocol, &mut *message) {
                if parts[0] == REDIRECT_BROKEN.into() {
                    continue;
                }
                if parts[0] == INVALIDATE.into() {
                    parts.splice(..1, ["message".into(), "__redis__:invalidate".into()]);
                }
            }
            self.send(message);
        }
        if messages.is_some() && self.fits_in_memory() {
            return Ok(());
        }
        self.server.node.counters.slow_subscribers.inc();
        Err(io::ErrorKind::OutOfMemory.into())
    }
}
