//! The feature level that each logged command needs.
//!
//! The patterns below name every field of every logged message, with no `..`. So a new field or a new kind of command
//! does not compile until it is given a level here. If a command has a new field set, its level is the one that added
//! the field: an older replica would ignore the field, and its rows would silently differ from the others'. A Redis
//! command has its level in the [`table`].

use bytes::Bytes;
use prost::Message;
use shardwright_replica::{Command, Level};

use crate::{
    commands::table,
    pb::{self, command::Kind, transaction::Call, transition::Step, *},
};

impl Command for Kind {
    fn level(&self) -> Level {
        match self {
            Self::Requests(Requests { requests }) => highest(requests, level_of_request),
            Self::Topology(Topology { groups, holders: _, epochs: _, others }) => {
                highest(groups, level_of_report).max(second_if(!others.is_empty()))
            }
            Self::Transition(Transition { shard: _, epoch: _, step }) => highest(step, level_of_step),
            Self::Bind(Binding { map_id: _, shards: _, standalone }) => second_if(*standalone),
            Self::Changes(RowChanges { id: _, builds_on: _, unix_millis: _, rows: _, dropped: _ }) => {
                Level::THREE
            }
            Self::Sweep(Sweep { shards: _ }) | Self::Flush(Flush {}) => Level::ONE,
            Self::Scripts(ScriptChange { flush: _, scripts }) => {
                highest(scripts, |Script { source: _, turn: _ }| Level::TWO).max(Level::TWO)
            }
        }
    }

    fn encode(self) -> Bytes {
        pb::Command { kind: Some(self) }.encode_to_vec().into()
    }
}

fn highest<T>(items: impl IntoIterator<Item = T>, level: impl Fn(T) -> Level) -> Level {
    items.into_iter().map(level).max().unwrap_or_default()
}

fn second_if(is_used: bool) -> Level {
    if is_used { Level::TWO } else { Level::ONE }
}

fn level_of_request(Request { slot: _, args, transaction, once, effects }: &Request) -> Level {
    let of_call =
        |args: &[Bytes]| highest(args.first().and_then(|name| table::find(name)), |spec| spec.level);
    let of_transaction = |Transaction { calls, watches }: &_| {
        let of_watch = |Watch { key: _, area: _, version: _, epoch: _, deletions }: &Watch| {
            second_if(deletions.is_some())
        };
        highest(calls, |Call { args }| of_call(args)).max(highest(watches, of_watch))
    };
    let of_once = |Once { client: _, number: _, internal }: &Once| second_if(*internal);
    let of_effects =
        |Effects { term: _, area: _, unix_millis: _, seed: _, checks: _, writes, retry: _ }: &_| {
            highest(writes, |Call { args }| of_call(args)).max(Level::TWO)
        };
    of_call(args)
        .max(highest(transaction.as_deref(), of_transaction))
        .max(highest(once, of_once))
        .max(highest(effects.as_deref(), of_effects))
}

fn level_of_report(report: &Report) -> Level {
    let Report {
        store_group: _,
        term: _,
        leader: _,
        keys: _,
        bytes: _,
        copies: _,
        nodes,
        level,
        full_nodes,
        rolled_back,
    } = report;
    let of_nodes = highest(nodes, |Node { id: _, address: _, redis: _, up: _ }| Level::ONE);
    if *level == 0 && full_nodes.is_empty() && rolled_back.is_empty() { of_nodes } else { Level::TWO }
}

fn level_of_step(step: &Step) -> Level {
    match step {
        Step::Fill(Chunk { transfer: _, phase: _, total_bytes: _, clock_floor: _, rows, dropped, next }) => {
            let of_rows = highest(rows, |chunk::Row { retries: _, key: _, value: _ }| Level::ONE);
            if dropped.is_empty() && *next == 0 { of_rows } else { Level::TWO }
        }
        Step::Stage(_) | Step::Freeze(_) | Step::Acquire(_) | Step::Drop(_) => Level::ONE,
    }
}
