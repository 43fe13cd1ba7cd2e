//! Who is subscribed to what on this node.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use shardwright_redis::{
    commands::{glob, table::Topic},
    resp::Reply,
};

use super::{
    census::{Census, Counts},
    links::Links,
};
use crate::{
    mailbox::Mailbox,
    node::StoreNode,
    pb::{Publications, Subscriptions, publications::Publication},
};

/// How many other processes' links are remembered, so that a batch which one of them sends twice is delivered once.
const REMEMBERED_LINKS: usize = 4096;

type Subscribers = BTreeMap<u64, Arc<Mailbox>>;

pub(crate) struct Hub {
    /// For each kind of topic, by name.
    topics: RwLock<[BTreeMap<Bytes, Subscribers>; 4]>,
    /// Whether there may be a subscriber to [`Topic::Monitor`] on any node. Every command looks at it.
    is_monitored: AtomicBool,
    pub links: Links,
    /// Only in a standalone store. In a cluster each node counts its own subscribers, as in Redis.
    census: Option<Census>,
    /// The highest batch number of each link that has reached this node, and those links, oldest first.
    received: Mutex<(BTreeMap<u64, u64>, VecDeque<u64>)>,
}

impl Publication {
    fn topic(&self) -> Topic {
        match self {
            Self { is_for_monitors: true, .. } => Topic::Monitor,
            Self { sharded: true, .. } => Topic::ShardChannel,
            _ => Topic::Channel,
        }
    }
}

impl Hub {
    pub fn new(node: Arc<StoreNode>) -> Self {
        let census = node.settings.standalone.then(|| Census::new(node.clone()));
        Self {
            is_monitored: false.into(),
            topics: RwLock::default(),
            census,
            links: Links::new(node),
            received: Mutex::default(),
        }
    }

    /// Gives the number of subscribers that it is for.
    pub fn publish(&self, publication: Publication) -> usize {
        // A slice would keep the publisher's whole input buffer alive while the message waits.
        let publication = Publication {
            channel: publication.channel.to_vec().into(),
            payload: publication.payload.to_vec().into(),
            ..publication
        };
        let elsewhere = self.audience_elsewhere(&publication);
        if elsewhere > 0 || !publication.is_for_monitors {
            self.links.send(&publication);
        }
        self.deliver(&publication) + elsewhere
    }

    pub fn is_monitored(&self) -> bool {
        self.is_monitored.load(Relaxed)
    }

    /// Call this when subscriptions change, and now and then, because another node may have died.
    pub fn count_monitors(&self) {
        // The lock keeps two of these from storing their counts out of order.
        let topics = self.topics.write();
        let elsewhere = self.count_elsewhere(|counts| counts[Topic::Monitor as usize].len() as u64);
        self.is_monitored.store(topics[Topic::Monitor as usize].len() + elsewhere > 0, Relaxed);
    }

    /// Waits until the other nodes know of the subscriptions that have changed here.
    pub async fn announced(&self) {
        if let Some(census) = &self.census {
            census.announced().await;
        }
    }

    pub fn receive_subscriptions(&self, news: Subscriptions) -> bool {
        let is_used = self.census.as_ref().is_some_and(|census| census.receive(news));
        self.count_monitors();
        is_used
    }

    fn count_elsewhere(&self, count: impl Fn(&Counts) -> u64) -> usize {
        let mut total = 0;
        self.census.iter().for_each(|census| census.each_node(|counts| total += count(counts)));
        total as usize
    }

    fn audience_elsewhere(&self, publication: &Publication) -> usize {
        let (channel, direct) = (&publication.channel, publication.topic());
        self.count_elsewhere(|counts| {
            let patterns = counts[Topic::Pattern as usize]
                .iter()
                .filter(|(it, _)| direct == Topic::Channel && glob::matches(it, channel));
            counts[direct as usize].get(channel).into_iter().chain(patterns.map(|(_, count)| count)).sum()
        })
    }

    pub fn receive(&self, Publications { link, number, publications }: Publications) {
        let (highest, order) = &mut *self.received.lock();
        match highest.get(&link) {
            Some(&seen) if seen >= number => return,
            Some(_) => {}
            None => order.push_back(link),
        }
        highest.insert(link, number);
        if order.len() > REMEMBERED_LINKS {
            order.pop_front().and_then(|oldest| highest.remove(&oldest));
        }
        publications.iter().for_each(|publication| _ = self.deliver(publication));
    }

    fn deliver(&self, publication: &Publication) -> usize {
        self.each_audience(publication, |pattern, subscribers| {
            let kind =
                if publication.sharded { "smessage" } else { pattern.map_or("message", |_| "pmessage") };
            let parts = pattern
                .into_iter()
                .chain([&publication.channel, &publication.payload])
                .cloned()
                .map(Reply::Bulk);
            let message = match publication.is_for_monitors {
                true => Reply::Line(publication.payload.clone()),
                false => Reply::Push([kind.into()].into_iter().chain(parts).collect()),
            };
            subscribers.values().for_each(|mailbox| mailbox.put(&message));
        })
    }

    /// How many subscribers would get it.
    pub fn audience(&self, publication: &Publication) -> usize {
        self.each_audience(publication, |_, _| {}) + self.audience_elsewhere(publication)
    }

    /// Visits the subscribers of the channel and of each pattern that matches it, and counts them.
    fn each_audience(
        &self,
        publication: &Publication,
        mut visit: impl FnMut(Option<&Bytes>, &Subscribers),
    ) -> usize {
        let (channel, direct) = (&publication.channel, publication.topic());
        let topics = self.topics.read();

        let patterns = topics[Topic::Pattern as usize]
            .iter()
            .filter(|(pattern, _)| direct == Topic::Channel && glob::matches(pattern, channel));
        let audiences = topics[direct as usize]
            .get(channel)
            .map(|subscribers| (None, subscribers))
            .into_iter()
            .chain(patterns.map(|(pattern, subscribers)| (Some(pattern), subscribers)));
        audiences
            .inspect(|(pattern, subscribers)| visit(*pattern, subscribers))
            .map(|(_, subscribers)| subscribers.len())
            .sum()
    }

    pub(super) fn add(&self, topic: Topic, name: Bytes, client: u64, mailbox: Arc<Mailbox>) {
        self.change(topic, &name, |subscribers| _ = subscribers.insert(client, mailbox));
    }

    pub(super) fn remove(&self, topic: Topic, name: &Bytes, client: u64) {
        self.change(topic, name, |subscribers| _ = subscribers.remove(&client));
    }

    fn change(&self, topic: Topic, name: &Bytes, change: impl FnOnce(&mut Subscribers)) {
        let names = &mut self.topics.write()[topic as usize];
        let subscribers = names.entry(name.clone()).or_default();
        change(subscribers);
        self.census.iter().for_each(|census| census.set(topic, name, subscribers.len()));
        if subscribers.is_empty() {
            names.remove(name);
        }
    }

    /// The names that have a subscriber, and match `pattern` if there is one.
    pub fn names(&self, topic: Topic, pattern: Option<&Bytes>) -> BTreeSet<Bytes> {
        let mut names: BTreeSet<_> = self.topics.read()[topic as usize].keys().cloned().collect();
        self.census
            .iter()
            .for_each(|census| census.each_node(|it| names.extend(it[topic as usize].keys().cloned())));
        names.retain(|name| pattern.is_none_or(|pattern| glob::matches(pattern, name)));
        names
    }

    /// The names of every kind that have a subscriber on this node.
    pub fn subscriptions(&self) -> usize {
        self.topics.read().iter().map(BTreeMap::len).sum()
    }

    pub fn subscriber_count(&self, topic: Topic, name: &Bytes) -> usize {
        let here = self.topics.read()[topic as usize].get(name).map_or(0, BTreeMap::len);
        here + self.count_elsewhere(|counts| counts[topic as usize].get(name).copied().unwrap_or(0))
    }
}
