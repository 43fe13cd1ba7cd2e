//! Applies a logged command.
//!
//! The result may depend only on the rows, the command and its stamp, so that every replica reaches the same one.

use std::{io, sync::Arc};

use bytes::Bytes;
use prost::Message;
use shardwright_host::blocking;
use shardwright_proto::stored;
use shardwright_replica::{Changes, ClockReset, Machine, Rows, Stamp, Txn, View, decode};

use super::{
    command::{Command, decision_of},
    decision::{self, Expected, Verdict},
    replay,
};
use crate::{
    policy::{Executor, to_reply},
    state::{Published, Snapshot, State, keys, retries},
};

#[derive(Default)]
pub(crate) struct ControllerMachine {
    state: State,
    pub published: Arc<Published>,
    pub expected: Arc<Expected>,
}

pub(crate) enum Applied {
    Operation(stored::Reply),
    Decision(Verdict),
}

impl Machine for ControllerMachine {
    type Command = Command;
    type Reply = Applied;

    fn load(&mut self, view: &View) -> io::Result<()> {
        self.state = State::load(&**view)?;
        Ok(())
    }

    fn apply(&mut self, txn: &mut Txn, stamp: Stamp, command: Bytes) -> io::Result<Applied> {
        let command: stored::Command = decode(command)?;
        let meta = self.state.meta;
        if !self.state.is_ready() {
            let mut executor = Executor {
                actor: &command.actor,
                nonce: command.nonce,
                ..Executor::new(&mut self.state, txn, stamp)
            };
            to_reply(blocking(|| executor.make_ready()).map(|()| Bytes::new()))?;
        }
        retries::expire(txn, &mut self.state.meta, stamp.unix_millis)?;
        let applied = if command.decision.is_empty() {
            Applied::Operation(replay::run(Executor::new(&mut self.state, txn, stamp), command)?)
        } else {
            // One that is compressed is large, however few bytes it takes in the log.
            let is_large = command.is_compressed;
            let apply =
                || decision::apply(&mut self.state, txn, stamp, decision_of(command)?, &self.expected);
            Applied::Decision(if is_large { blocking(apply) } else { apply() }?)
        };
        if self.state.meta != meta {
            txn.put(keys::META, self.state.meta.encode_to_vec());
        }
        Ok(applied)
    }

    fn reset_clock(&mut self, txn: &mut Txn, reset: ClockReset) {
        let stamp = Stamp { unix_millis: reset.to, ..Stamp::default() };
        blocking(|| Executor::new(&mut self.state, txn, stamp).reset_clock(reset));
        txn.put(keys::META, self.state.meta.encode_to_vec());
    }

    fn publish(&mut self, view: &View, _: &Changes, stamp: Stamp) {
        self.published.replace(Snapshot {
            state: self.state.clone(),
            rows: view.clone(),
            unix_millis: stamp.unix_millis,
        });
    }
}

/// Marks the rows as restored from a backup, so that the first command forgets the holders that they record.
pub(crate) fn mark_restored(txn: &mut Txn, skips_versions: bool) -> io::Result<()> {
    let meta: stored::Meta = decode(txn.get(keys::META)?.unwrap_or_default())?;
    txn.put(keys::META, stored::Meta { restored: true, skips_versions, ..meta }.encode_to_vec());
    Ok(())
}
