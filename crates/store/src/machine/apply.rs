//! From a log entry to the state that readers see.

use std::{io, sync::Arc};

use bytes::Bytes;
use prost::Message;
use shardwright_host::blocking;
use shardwright_replica::{Changes, ClockReset, Machine, Stamp, Txn, View, decode};

use super::{
    replay::Replay,
    state::{Snapshot, State},
};
use crate::{
    data::layout,
    pb::{self, command::Kind},
    resp::Reply,
};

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
    replay: Replay,
}

impl StoreMachine {
    pub fn new(publisher: Arc<dyn Publisher>) -> Self {
        Self { state: State::default(), publisher, replay: Replay::default() }
    }
}

fn too_new() -> io::Error {
    io::Error::other("the log has a command from a newer release")
}

impl State {
    /// Does anything but requests, which are the executor's to run.
    pub fn obey(&mut self, txn: &mut Txn, now: u64, kind: Kind) -> io::Result<Answer> {
        let meta = self.meta;
        let result = match kind {
            Kind::Requests(_) | Kind::Changes(_) => Ok(()),
            Kind::Scripts(change) => self.change_scripts(txn, change),
            Kind::Transition(pb::Transition { shard, epoch, step }) => {
                self.transition(txn, now, shard, epoch, step.ok_or_else(too_new)?)
            }
            Kind::Sweep(sweep) => Ok(blocking(|| self.sweep(txn, now, &sweep.shards))?),
            Kind::Flush(_) => self.flush(txn, now)?.then_some(()).ok_or("a shard is being handed off"),
            Kind::Bind(binding) if meta.binding.is_none() => {
                self.meta.binding = Some(binding);
                self.shards = Arc::new(vec![pb::Shard::default(); binding.shards as usize]);
                Ok(())
            }
            Kind::Bind(binding) => {
                (meta.binding == Some(binding)).then_some(()).ok_or("it belongs to another map")
            }
            Kind::Topology(topology) => {
                txn.put(layout::TOPOLOGY, topology.encode_to_vec());
                self.topology = Arc::new(topology);
                Ok(())
            }
        };
        if self.meta != meta {
            txn.put(layout::META, self.meta.encode_to_vec());
        }
        Ok(result.map_or_else(Answer::Refused, |()| Answer::Done))
    }

    /// FLUSHALL in a standalone store. It takes the same time however many keys there are.
    pub fn flush_all(&mut self, txn: &mut Txn, now: u64) -> io::Result<Reply> {
        Ok(match self.obey(txn, now, Kind::Flush(pb::Flush {}))? {
            Answer::Done => Reply::OK,
            _ => Reply::error("ERR the store is being handed off; try again"),
        })
    }
}

impl Machine for StoreMachine {
    type Command = Kind;
    type Reply = Answer;

    const LARGE_COMMAND_BYTES: usize = 1 << 20;
    const GATHERS_REQUESTS: bool = true;

    fn load(&mut self, view: &View) -> io::Result<()> {
        self.publisher.reset();
        self.state = State::load(&**view)?;
        Ok(())
    }

    fn apply(&mut self, txn: &mut Txn, stamp: Stamp, command: Bytes) -> io::Result<Answer> {
        match decode::<pb::Command>(command)?.kind.ok_or_else(too_new)? {
            Kind::Changes(entry) => self.state.apply_changes(txn, stamp, entry),
            command => {
                self.state.forget_head(txn);
                self.replay.apply(&mut self.state, txn, stamp, command)
            }
        }
    }

    /// A key's deadline stays as it is, because a client may have given it as an absolute time.
    fn reset_clock(&mut self, txn: &mut Txn, reset: ClockReset) {
        self.state.forget_head(txn);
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
        let unix_millis = self.state.head.map_or(stamp.unix_millis, |head| head.unix_millis);
        self.publisher
            .publish(Snapshot { state: self.state.clone(), rows: view.clone(), unix_millis }, changes);
    }
}
