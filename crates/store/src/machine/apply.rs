//! From a logged command to its answer.

use std::{io, sync::Arc};

use bytes::Bytes;
use prost::Message;
use shardwright_host::blocking;
use shardwright_replica::{Changes, ClockReset, Machine, Rows, Stamp, Txn, View, decode, prefix_end};

use super::{
    requests::{BATCH_REPLY_BYTES, run, too_new},
    state::{Snapshot, State},
};
use crate::{
    data::{Failure, Keyspace, clear, layout},
    pb::{self, command::Kind},
    resp::Reply,
};

/// Roughly the bytes of rows that one sweep deletes.
const SWEEP_BUDGET: usize = 128 << 10;

/// Once the replies of one entry are this large, its other requests are not run, and their connections send them again.
const ENTRY_REPLY_BYTES: usize = 16 << 20;

pub(crate) enum Answer {
    /// For as many of the requests as were run.
    Replies(Vec<Reply>),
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
    /// The entry being applied, and the size of its replies so far.
    replied: (u64, usize),
}

impl StoreMachine {
    pub fn new(publisher: Arc<dyn Publisher>) -> Self {
        Self { state: State::default(), publisher, replied: (0, 0) }
    }

    fn run_all(&mut self, txn: &mut Txn, stamp: Stamp, requests: &[pb::Request]) -> io::Result<Vec<Reply>> {
        let before = if self.replied.0 == stamp.index { self.replied.1 } else { 0 };
        let mut replies = Vec::with_capacity(requests.len());
        let mut bytes = 0;
        let now = stamp.unix_millis;
        for request in requests {
            if bytes >= BATCH_REPLY_BYTES || before >= ENTRY_REPLY_BYTES {
                break;
            }
            let Some(executed) = run(&self.state, txn, now, now, request)? else { break };
            bytes += executed.result.size();
            replies.push(executed.result);
        }
        self.replied = (stamp.index, before + bytes);
        Ok(replies)
    }

    fn sweep(&mut self, txn: &mut Txn, now: u64, shards: &[u32]) -> io::Result<()> {
        let mut budget = SWEEP_BUDGET;
        // A frozen shard is left alone: its last changes may already have been sent.
        for areas in shards.iter().filter_map(|&shard| self.state.shards.get(shard as usize)?.served()) {
            for area in [areas.keys, areas.retries] {
                let mut space = Keyspace::new(txn, area, now.max(areas.clock_floor));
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
        let result = match kind.ok_or_else(too_new)? {
            Kind::Requests(all) => return Ok(Answer::Replies(self.run_all(txn, stamp, &all.requests)?)),
            Kind::Transition(pb::Transition { shard, epoch, step }) => {
                self.state.transition(txn, now, shard, epoch, step.ok_or_else(too_new)?)
            }
            Kind::Sweep(sweep) => Ok(blocking(|| self.sweep(txn, now, &sweep.shards))?),
            Kind::Flush(_) => self.state.flush(txn).then_some(()).ok_or("a shard is being handed off"),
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
        Ok(result.map_or_else(Answer::Refused, |()| Answer::Done))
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
