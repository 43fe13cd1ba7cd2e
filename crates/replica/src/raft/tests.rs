//! openraft's storage conformance suite, on the real disk and on the simulator's.

use std::{io, sync::Arc};

use bytes::Bytes;
use openraft::{
    EntryPayload, Membership, StorageError,
    testing::log::{StoreBuilder, Suite},
};
use shardwright_rows::{Changes, Txn, View};
use tempfile::TempDir;

use super::{
    codec::peers,
    log::Log,
    state::StateMachine,
    types::{Entry, LogId, Payload, Types},
};
use crate::{
    disk::{Directory, Disk, MemoryDisk},
    level::{Command, Level, Levels},
    machine::{ClockReset, Machine, Stamp},
    metrics::Metrics,
    pb,
};

struct Idle;

impl Command for Idle {
    fn level(&self) -> Level {
        Level::ONE
    }

    fn encode(self) -> Bytes {
        Bytes::new()
    }
}

impl Machine for Idle {
    type Command = Self;
    type Reply = ();

    fn load(&mut self, _: &View) -> io::Result<()> {
        Ok(())
    }

    fn apply(&mut self, _: &mut Txn, _: Stamp, _: Bytes) -> io::Result<()> {
        Ok(())
    }

    fn publish(&mut self, _: &View, _: &Changes, _: Stamp) {}

    fn reset_clock(&mut self, _: &mut Txn, _: ClockReset) {}
}

struct Builder(fn(&TempDir) -> Arc<dyn Disk>);

impl StoreBuilder<Types, Log, StateMachine, TempDir> for Builder {
    async fn build(&self) -> Result<(TempDir, Log, StateMachine), StorageError<Types>> {
        let folder = TempDir::new().unwrap();
        let disk = self.0(&folder);
        let levels = Levels::new(disk.clone());
        let log = Log::open(disk.clone(), levels.clone(), Metrics::default().fsync_seconds).unwrap();
        Ok((folder, log, StateMachine::open(disk, levels, Box::new(Idle)).unwrap()))
    }
}

#[tokio::test]
async fn a_directory_conforms() {
    let builder = Builder(|folder| Arc::new(Directory::open(folder.path(), 1 << 20, 8 << 20).unwrap()));
    Suite::test_all(builder).await.unwrap();
}

#[tokio::test]
async fn the_disk_in_memory_conforms() {
    Suite::test_all(Builder(|_| Arc::new(MemoryDisk::default()))).await.unwrap();
}

#[test]
fn founders_that_spell_an_address_differently_have_equal_rows() {
    let rows = |address: &str, disk_id| {
        let disk = Arc::new(MemoryDisk::default());
        let mut state = StateMachine::open(disk.clone(), Levels::new(disk), Box::new(Idle)).unwrap();
        let founder = pb::Member { id: 1, address: address.into(), disk: disk_id, ..Default::default() };
        let payloads = [
            EntryPayload::Membership(Membership::new(vec![[1].into()], peers(vec![founder])).unwrap()),
            EntryPayload::Normal(Payload::RaiseLevel(Level::THREE)),
        ];
        let entry = |(index, payload)| Entry { log_id: LogId::new_term_index(1, index), payload };
        state.replay((0..).zip(payloads).map(entry).collect()).unwrap();
        state.rows_to_compare().chunk(&[0], &[u8::MAX], usize::MAX).unwrap()
    };
    assert_eq!(rows("localhost:7400", 5), rows("127.0.0.1:7400", 5));
    assert_ne!(rows("localhost:7400", 5), rows("localhost:7400", 6));
}
