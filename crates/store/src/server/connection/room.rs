//! Large requests and replies take turns in the node's memory, so that many at once are slow and not refused.
//!
//! A request has room from before it is read until it is answered, and a reply from before it is made until it is sent.
//! A slow client loses its room and goes on without, so it holds up others only briefly. What it has in memory still
//! counts toward the limit on all clients' buffers.
//!
//! A connection never waits for room of a kind that it has, nor for a request's while it has a reply's.

use std::future::pending;

use futures::FutureExt;
use shardwright_redis::resp::Parser;
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep_until},
};

use crate::client_memory::{ClientMemory, PATIENCE, Pool};

/// The most room that one request takes, so that it leaves some for others.
const MAX_SHARE_BYTES: usize = 16 << 20;

/// What one connection has.
#[derive(Default)]
pub(super) struct Room {
    request: Option<OwnedSemaphorePermit>,
    reply: Option<OwnedSemaphorePermit>,
    /// The request that is being read has had its turn.
    is_admitted: bool,
    since: Option<Instant>,
}

impl Room {
    pub fn is_needed_for(&self, parser: &Parser, memory: &ClientMemory) -> bool {
        !self.is_admitted && parser.pending_bytes() > memory.small_bytes(0)
    }

    /// Waits for room for the request that `parser` has begun.
    pub async fn admit(&mut self, pool: &Pool, parser: &Parser) {
        self.release();
        self.request = Some(pool.take(parser.expected_bytes().min(MAX_SHARE_BYTES)).await);
        (self.is_admitted, self.since) = (true, Some(Instant::now()));
    }

    pub fn note_parsed(&mut self) {
        self.is_admitted = false;
    }

    /// Every request that was parsed has its reply, and those `are_sent` or are in the connection's buffer.
    pub fn note_answered(&mut self, are_sent: bool) {
        self.request.take_if(|_| !self.is_admitted);
        self.reply.take_if(|_| are_sent);
    }

    /// Gives up the room of any earlier reply.
    pub fn keep_for_reply(&mut self, room: Option<OwnedSemaphorePermit>) {
        self.since = room.as_ref().map(|_| Instant::now()).or(self.since);
        self.reply = room;
    }

    pub fn release(&mut self) {
        (self.request, self.reply) = (None, None);
    }

    /// Returns when it has released the room of a slow client.
    pub async fn lapse(&mut self) {
        match self.since.filter(|_| self.request.is_some() || self.reply.is_some()) {
            Some(since) => Box::pin(sleep_until(since + PATIENCE)).await,
            None => pending().await,
        }
        self.release();
    }

    /// Waits for the client, which keeps its room only until it counts as slow.
    pub async fn lapse_during<T>(&mut self, waiting: impl Future<Output = T>) -> T {
        tokio::select! {
            biased;
            done = waiting => done,
            never = self.lapse().then(|()| pending()) => never,
        }
    }
}
