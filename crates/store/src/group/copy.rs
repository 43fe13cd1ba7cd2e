//! The target's side of copying a shard: it pulls chunks from the holder, and logs each into a staged copy.

use std::{sync::Arc, time::Duration};

use prost::Message;
use tokio::{
    sync::{Mutex, oneshot},
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{peers::call_peer, topology::TopologyTracker};
use crate::{
    node::StoreNode,
    pb::{
        Chunk, Progress, Pull, Transition, chunk::Phase, command::Kind, peer_reply::Answer,
        peer_request::Call, transition::Step,
    },
};

const FIND_SOURCE_TIMEOUT: Duration = Duration::from_secs(5);
/// Each try for a chunk waits twice as long as the one before, because a chunk may hold a very large value.
const FIRST_PULL_TIMEOUT: Duration = Duration::from_millis(500);
const PULL_ATTEMPTS: u32 = 5;
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// What all the copies into this group share.
pub(super) struct Copier {
    pub node: Arc<StoreNode>,
    pub tracker: Arc<TopologyTracker>,
    /// First passes take turns, a chunk at a time, so that clients' writes queue behind one chunk at most. It holds
    /// the time before which the rate limit allows no more.
    turn: Mutex<Instant>,
}

/// Takes a copy off the report when its task ends.
struct Listed<'a>(&'a TopologyTracker, u32, u64);

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.copies.lock().retain(|_, copy| (copy.shard, copy.epoch) != (self.1, self.2));
    }
}

impl Copier {
    pub fn new(node: Arc<StoreNode>, tracker: Arc<TopologyTracker>) -> Self {
        Self { node, tracker, turn: Mutex::new(Instant::now()) }
    }

    pub async fn step(&self, shard: u32, epoch: u64, step: Step) -> Result<(), String> {
        self.node.command(Kind::Transition(Transition { shard, epoch, step: Some(step) })).await
    }

    /// Copies until the holder has frozen the shard and knows that its last changes are here. Signals `caught_up` on
    /// the way, once little is left.
    pub async fn copy(
        &self,
        shard: u32,
        epoch: u64,
        source: &str,
        caught_up: oneshot::Sender<()>,
    ) -> Result<(), String> {
        let found = timeout(FIND_SOURCE_TIMEOUT, self.tracker.leader_of(source)).await;
        let address = found.map_err(|_| format!("group {source} has not said where its nodes are"))?;
        let mut pull = Pull {
            shard,
            epoch,
            transfer: self.node.host.random(),
            number: 0,
            level: self.node.replica.level().to_field(),
        };
        self.step(shard, epoch, Step::Stage(pull.transfer)).await?;

        let _listed = Listed(&self.tracker, shard, epoch);
        let mut progress = Progress { shard, epoch, ..Progress::default() };
        let mut caught_up = Some(caught_up);
        let mut phase = Phase::Copying;
        while phase != Phase::Last {
            let chunk = self.pull(source, &address, pull).await?;
            let is_first_pass = phase == Phase::Copying;
            let bytes = chunk.encoded_len() as u64;
            phase = chunk.phase();
            pull.number += 1;
            progress.copied += bytes;
            progress.total = progress.total.max(chunk.total_bytes);
            if !chunk.rows.is_empty() || phase == Phase::Last {
                let _turn = if is_first_pass { Some(self.take_turn(bytes).await) } else { None };
                self.step(shard, epoch, Step::Fill(chunk)).await?;
            }
            self.tracker.copies.lock().insert(shard, progress);
            caught_up.take_if(|_| phase == Phase::CaughtUp).map(|signal| signal.send(()));
        }
        // Asking for one more is what tells the holder. It may already have heard, and dropped the shard.
        self.pull(source, &address, pull).await.ok();
        Ok(())
    }

    async fn take_turn(&self, bytes: u64) -> impl Sized {
        let mut turn = self.turn.lock().await;
        if let Some(rate) = self.node.settings.migration_rate {
            sleep_until(*turn).await;
            *turn = Instant::now() + Duration::from_secs_f64(bytes as f64 / rate as f64);
        }
        turn
    }

    async fn pull(&self, source: &str, address: &str, pull: Pull) -> Result<Chunk, String> {
        let mut attempt = 0;
        loop {
            match call_peer(
                &self.node,
                source,
                address,
                Call::Pull(pull),
                FIRST_PULL_TIMEOUT * (1 << attempt),
            )
            .await
            {
                Ok(Ok(Answer::Chunk(chunk))) => return Ok(chunk),
                Ok(answer) => {
                    return Err(format!("{source} gave no data: {}", answer.err().unwrap_or_default()));
                }
                Err(error) if attempt + 1 == PULL_ATTEMPTS => {
                    return Err(format!("cannot reach {source} at {address}: {error}"));
                }
                Err(_) => attempt += 1,
            }
            sleep(RETRY_PAUSE).await;
        }
    }
}
