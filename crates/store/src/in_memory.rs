//! Commands on one shard in memory, with no node around it. The fuzzer runs these.

use std::sync::Arc;

use bytes::Bytes;
use shardwright_replica::{Txn, disk::MemoryRows};

use crate::{
    commands::table::{self, Action},
    data::{Failure, Keyspace},
};

#[derive(Default)]
pub struct InMemoryStore {
    rows: MemoryRows,
    now: u64,
}

impl InMemoryStore {
    /// Tells whether the command was carried out. Panics if it would stop a node, or if it changed rows although it
    /// is a read or was refused.
    pub fn run(&mut self, args: &[Bytes]) -> bool {
        let (handler, writes) = match table::resolve(args).map(|spec| spec.action) {
            Ok(Action::Read(handler)) => (handler, false),
            Ok(Action::Write(handler)) => (handler, true),
            _ => return false,
        };
        self.now += 1;
        let mut txn = Txn::new(Arc::new(self.rows.clone()));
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
        result.is_ok()
    }
}
