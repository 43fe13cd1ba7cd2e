//! The group's own commands: binding to a map, routes, scripts, sweeps, flushes and the steps of a hand-off.

use std::{io, sync::Arc};

use prost::Message;
use shardwright_host::blocking;
use shardwright_redis::{
    data::{Tally, layout},
    resp::Reply,
};
use shardwright_replica::{Level, Txn};

use super::state::State;
use crate::pb::{self, command::Kind};

pub(crate) enum Answer {
    /// For as many of the requests as were run.
    Replies(Vec<Reply>),
    Done,
    /// With the keyspace notifications of what had expired.
    Swept(Tally, Vec<pb::publications::Publication>),
    Refused(&'static str),
}

pub(super) fn too_new() -> io::Error {
    io::Error::other("the log has a command from a newer release")
}

impl State {
    /// Does anything but requests, which are the executor's to run.
    pub fn obey(&mut self, txn: &mut Txn, now: u64, kind: Kind) -> io::Result<Answer> {
        let (meta, mut answer) = (self.meta, Answer::Done);
        let result = match kind {
            Kind::Requests(_) | Kind::Changes(_) => Ok(()),
            Kind::Scripts(change) => self.change_scripts(txn, change),
            Kind::Transition(step) if ![0, self.shards.len()].contains(&(step.shards as usize)) => {
                Err("the map has grown since")
            }
            Kind::Transition(pb::Transition { shard, epoch, step, .. }) => {
                self.transition(txn, now, shard, epoch, step.ok_or_else(too_new)?)?
            }
            Kind::Grow(shards) => self.grow(txn, shards),
            Kind::Sweep(sweep) => {
                answer = blocking(|| self.sweep(txn, now, &sweep.shards))?;
                Ok(())
            }
            Kind::Flush(_) => self.flush(txn, now)?.then_some(()).ok_or("a shard is being handed off"),
            Kind::Bind(binding) if meta.binding.is_none() => {
                self.meta.binding = Some(binding);
                self.shards = Arc::new(vec![pb::Shard::default(); binding.shards as usize]);
                Ok(())
            }
            Kind::Bind(binding) => {
                (meta.binding == Some(binding)).then_some(()).ok_or("it belongs to another map")
            }
            Kind::Topology(topology)
                if txn.level() >= Level::THREE
                    && ![0, self.shards.len()].contains(&topology.holders.len()) =>
            {
                Err("the map has grown since")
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
        Ok(result.map_or_else(Answer::Refused, |()| answer))
    }

    /// FLUSHALL in a standalone store. It takes the same time however many keys there are.
    pub fn flush_all(&mut self, txn: &mut Txn, now: u64) -> io::Result<Reply> {
        Ok(match self.obey(txn, now, Kind::Flush(pb::Flush {}))? {
            Answer::Done => Reply::OK,
            _ => Reply::error("ERR the store is being handed off; try again"),
        })
    }
}
