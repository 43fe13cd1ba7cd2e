//! Commands and scripts on one shard in memory, with no node around it. The fuzzer runs these.

use std::sync::Arc;

use bytes::Bytes;
use shardwright_replica::{Level, Txn, disk::MemoryRows};

use crate::{
    commands::table::{self, Action},
    data::{Failure, Keyspace},
    lua::{Interpreters, Invocation, Limits},
    machine::answer,
    resp::Reply,
};

/// Few, so that a fuzzer gets through many scripts.
const SCRIPT_STEPS: u64 = 20_000;

#[derive(Default)]
pub struct InMemoryStore {
    rows: MemoryRows,
    now: u64,
}

impl InMemoryStore {
    /// Gives `None` unless it is a command on keys. Panics if it would stop a node, or if it changed rows although it
    /// is a read or was refused.
    pub fn run(&mut self, args: &[Bytes]) -> Option<Reply> {
        let (handler, writes) = match table::resolve(args).ok()?.action {
            Action::Read(handler) => (handler, false),
            Action::Write(handler) => (handler, true),
            _ => return None,
        };
        self.now += 1;
        let mut txn = Txn::at_level(Arc::new(self.rows.clone()), Level::LATEST);
        let mut space = Keyspace::new(&mut txn, 1, self.now);
        let result = handler(&mut space, args);
        space.finish();
        let changes = txn.into_changes();
        assert!(!matches!(result, Err(Failure::Fault(_))), "{args:?} gave {result:?}");
        assert!(
            changes.rows.is_empty() || (writes && result.is_ok()),
            "{args:?} changed rows, and gave {result:?}"
        );
        self.rows.apply(&changes);
        answer(result).ok()
    }

    /// Runs a script in a new interpreter. Gives `None` if it ran out of steps or of memory.
    pub fn eval(&mut self, source: &[u8], args: &[Bytes]) -> Option<Reply> {
        let limits = Limits { steps: SCRIPT_STEPS, deadline: None, killed: Default::default() };
        let invocation = Invocation { digest: "", source, keys: &[], args, seed: 1, limits };
        Interpreters::default().run(invocation, &mut |args| self.run(&args)).ok()
    }
}
