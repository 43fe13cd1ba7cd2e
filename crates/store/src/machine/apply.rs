//! From a logged command to its answer.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use prost::Message;
use shardwright_host::blocking;
use shardwright_replica::{Changes, ClockReset, Level, Machine, Rows, Stamp, Txn, View, decode, prefix_end};
use tokio::time::Instant;

use super::{
    effects, once,
    requests::{BATCH_REPLY_BYTES, Moment, run, too_new},
    state::{Snapshot, State},
};
use crate::{
    commands::keyspace::empties_all_databases,
    data::{Failure, Keyspace, clear, layout},
    pb::{self, command::Kind},
    resp::Reply,
};

/// Roughly the bytes of rows that one sweep deletes.
const SWEEP_BUDGET: usize = 128 << 10;

/// Once the replies of one entry are this large, its other requests are not run, and their connections send them again.
const ENTRY_REPLY_BYTES: usize = 16 << 20;
/// From feature level 3, the same holds once it has written this much.
const ENTRY_WRITTEN_BYTES: usize = 64 << 20;

pub(crate) enum Answer {
    /// For as many of the requests as were run, each with the time that it took.
    Replies(Vec<(Reply, Duration)>),
    Done,
    Refused(&'static str),
}

/// Whoever shows the machine's state to the rest of the node.
pub(crate) trait Publisher: Send + Sync {
    /// `changes` are what differs from the snapshot before.
    fn publish(&self, snapshot: Snapshot, changes: &Changes);

    /// The rows were replaced as a whole, so the next snapshot may differ in any way from the last.
    fn reset(&self);
}

pub(crate) struct StoreMachine {
    state: State,
    publisher: Arc<dyn Publisher>,
    entry: EntryProgress,
}

/// How far the entry that is being applied has got.
#[derive(Default)]
struct EntryProgress {
    index: u64,
    requests: u64,
    reply_bytes: usize,
    written_bytes: usize,
}

impl StoreMachine {
    pub fn new(publisher: Arc<dyn Publisher>) -> Self {
        Self { state: State::default(), publisher, entry: EntryProgress::default() }
    }

    fn run_all(
        &mut self,
        txn: &mut Txn,
        stamp: Stamp,
        requests: &[pb::Request],
    ) -> io::Result<Vec<(Reply, Duration)>> {
        if self.entry.index != stamp.index {
            self.entry = EntryProgress { index: stamp.index, ..Default::default() };
        }
        let mut replies = Vec::with_capacity(requests.len());
        let mut bytes = 0;
        for request in requests {
            let is_full = self.entry.reply_bytes >= ENTRY_REPLY_BYTES
                || self.entry.written_bytes >= ENTRY_WRITTEN_BYTES && txn.level() >= Level::THREE;
            if bytes >= BATCH_REPLY_BYTES || is_full {
                break;
            }
            let (started, written) = (Instant::now(), txn.written_bytes());
            let Some(reply) = self.run_one(txn, stamp, request)? else { break };
            bytes += reply.size();
            self.entry.written_bytes += txn.written_bytes() - written;
            replies.push((reply, started.elapsed()));
        }
        self.entry.reply_bytes += bytes;
        Ok(replies)
    }

    /// Gives `None` if the request was not run.
    fn run_one(&mut self, txn: &mut Txn, stamp: Stamp, request: &pb::Request) -> io::Result<Option<Reply>> {
        let now = stamp.unix_millis;
        self.entry.requests += 1;
        let moment =
            Moment { now, local_now: now, seed: (stamp.index << 24).wrapping_add(self.entry.requests) };
        let Some((areas, _)) = self.state.served_copy(request.slot) else { return Ok(None) };
        if request.effects.is_some() {
            return Ok(effects::apply(&self.state, txn, moment, stamp.term, request)?.then_some(Reply::OK));
        }
        // Forgetting the area takes the same time however many keys it has.
        if self.state.is_standalone()
            && empties_all_databases(txn, areas.keys, request.slot as u8, &request.args)?
        {
            let flush = |txn: &mut Txn| {
                Ok(if self.state.flush(txn, now)? {
                    Reply::OK
                } else {
                    Reply::error("ERR the store is being handed off; try again")
                })
            };
            return once::at_most_once(txn, areas, now, request, flush).map(Some);
        }
        Ok(run(&self.state, txn, moment, request)?.map(|executed| executed.result))
    }

    fn sweep(&mut self, txn: &mut Txn, now: u64, shards: &[u32]) -> io::Result<()> {
        let mut budget = SWEEP_BUDGET;
        // A frozen shard is left alone: its last changes may already have been sent.
        for areas in shards.iter().filter_map(|&shard| self.state.shards.get(shard as usize)?.served()) {
            for area in [areas.keys, areas.retries] {
                let mut space = Keyspace::new(txn, area, now.max(areas.clock_floor));
                space.database = (area == areas.keys && self.state.is_standalone()).then_some(0);
                if let Err(Failure::Fault(error)) = space.sweep(&mut budget) {
                    return Err(error);
                }
                space.finish();
            }
        }
        let mut budget = SWEEP_BUDGET;
        let mut area = 0;
        while budget > 0 && self.state.meta.dropped_areas > 0 {
            let first = txn.scan(&layout::dropped(area), &prefix_end(layout::DROPPED)).next().transpose()?;
            let Some((marker, from)) = first else { break };
            area = marker.last_chunk().map_or(0, |number| u64::from_be_bytes(*number));
            if clear(txn, marker, &from, &layout::in_area(area, &[]), &mut budget)? {
                self.state.meta.dropped_areas -= 1;
            }
        }
        Ok(())
    }
}

impl Machine for StoreMachine {
    type Command = Kind;
    type Reply = Answer;

    fn load(&mut self, view: &View) -> io::Result<()> {
        self.publisher.reset();
        self.state = State::load(&**view)?;
        Ok(())
    }

    fn apply(&mut self, txn: &mut Txn, stamp: Stamp, command: Bytes) -> io::Result<Answer> {
        let kind = decode::<pb::Command>(command)?.kind;
        let meta = self.state.meta;
        let now = stamp.unix_millis;
        let mut replies = None;
        let result = match kind.ok_or_else(too_new)? {
            Kind::Requests(all) => {
                replies = Some(self.run_all(txn, stamp, &all.requests)?);
                Ok(())
            }
            Kind::Scripts(change) => self.state.change_scripts(txn, change),
            Kind::Transition(pb::Transition { shard, epoch, step }) => {
                self.state.transition(txn, now, shard, epoch, step.ok_or_else(too_new)?)
            }
            Kind::Sweep(sweep) => Ok(blocking(|| self.sweep(txn, now, &sweep.shards))?),
            Kind::Flush(_) => self.state.flush(txn, now)?.then_some(()).ok_or("a shard is being handed off"),
            Kind::Bind(binding) if meta.binding.is_none() => {
                self.state.meta.binding = Some(binding);
                self.state.shards = Arc::new(vec![pb::Shard::default(); binding.shards as usize]);
                Ok(())
            }
            Kind::Bind(binding) => {
                (meta.binding == Some(binding)).then_some(()).ok_or("it belongs to another map")
            }
            Kind::Topology(topology) => {
                txn.put(layout::TOPOLOGY, topology.encode_to_vec());
                self.state.topology = Arc::new(topology);
                Ok(())
            }
        };
        if self.state.meta != meta {
            txn.put(layout::META, self.state.meta.encode_to_vec());
        }
        Ok(result.map_or_else(Answer::Refused, |()| replies.map_or(Answer::Done, Answer::Replies)))
    }

    /// A key's deadline stays as it is, because a client may have given it as an absolute time.
    fn reset_clock(&mut self, txn: &mut Txn, reset: ClockReset) {
        let lower = |areas: pb::Areas| pb::Areas { clock_floor: areas.clock_floor.min(reset.to), ..areas };
        for (number, &before) in (0..).zip(self.state.shards.clone().iter()) {
            let staged =
                before.staged.map(|staged| pb::shard::Staged { areas: staged.areas.map(lower), ..staged });
            let shard = pb::Shard { live: before.live.map(lower), staged, ..before };
            if shard != before {
                self.state.put_shard(txn, number, shard);
            }
        }
    }

    fn publish(&mut self, view: &View, changes: &Changes, stamp: Stamp) {
        let snapshot =
            Snapshot { state: self.state.clone(), rows: view.clone(), unix_millis: stamp.unix_millis };
        self.publisher.publish(snapshot, changes);
    }
}
