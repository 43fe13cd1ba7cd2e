//! openraft's storage conformance suite, on the real disk and on the simulator's.

use std::{io, sync::Arc};

use bytes::Bytes;
use openraft::{
    StorageError,
    testing::log::{StoreBuilder, Suite},
};
use shardwright_rows::{Changes, Txn, View};
use tempfile::TempDir;

use super::{log::Log, state::StateMachine, types::Types};
use crate::{
    disk::{Directory, Disk, MemoryDisk},
    level::{Command, Level, Levels},
    machine::{ClockReset, Machine, Stamp},
    metrics::Metrics,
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
