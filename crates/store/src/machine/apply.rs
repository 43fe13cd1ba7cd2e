//! From a log entry to the state that readers see.

use std::{io, sync::Arc};

use bytes::Bytes;
use prost::Message;
use shardwright_replica::{Changes, ClockReset, Command, Level, Machine, Ranges, Stamp, Txn, View, decode};

use super::{
    obey::{Answer, too_new},
    replay::Replay,
    state::{Snapshot, State},
};
use crate::pb::{self, command::Kind};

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

impl Command for Kind {
    /// Groups at level 2 log the other kinds, so those must never gain a field.
    fn level(&self) -> Level {
        if matches!(self, Self::Changes(_) | Self::Grow(_)) { Level::THREE } else { Level::TWO }
    }

    fn encode(self) -> Bytes {
        pb::Command { kind: Some(self) }.encode_to_vec().into()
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
                self.state.end_chain(txn);
                self.replay.apply(&mut self.state, txn, stamp, command)
            }
        }
    }

    /// A key's deadline stays as it is, because a client may have given it as an absolute time.
    fn reset_clock(&mut self, txn: &mut Txn, reset: ClockReset) {
        self.state.end_chain(txn);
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

    fn unsettled(&self) -> Ranges {
        let mut ranges = Ranges::default();
        ranges
            .extend(self.state.shards.iter().filter_map(|shard| shard.staged).flat_map(|it| it.unsettled()));
        ranges
    }

    fn publish(&mut self, view: &View, changes: &Changes, stamp: Stamp) {
        let unix_millis = self.state.head.map_or(stamp.unix_millis, |head| head.unix_millis);
        self.publisher.publish(
            Snapshot { state: self.state.clone(), rows: view.clone(), index: stamp.index, unix_millis },
            changes,
        );
    }
}
