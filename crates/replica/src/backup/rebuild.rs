//! Makes a state again, from its rows at one entry and the entries that followed.

use std::{io, sync::Arc};

use bytes::Bytes;
use shardwright_rows::{View, decode};

use super::continuous::SavedEntry;
use crate::{
    chunks::checked_rows,
    disk::{Disk, Staging},
    level::Levels,
    machine::{AnyMachine, Machine},
    pb,
    raft::state::StateMachine,
};

/// The first stage, which takes rows.
pub struct Rebuild {
    disk: Arc<dyn Disk>,
    staging: Box<dyn Staging>,
    machine: Box<dyn AnyMachine>,
}

/// The second, which takes entries.
pub struct Replay {
    disk: Arc<dyn Disk>,
    state: StateMachine,
}

impl Rebuild {
    pub fn new(disk: Arc<dyn Disk>, machine: impl Machine) -> io::Result<Self> {
        Ok(Self { staging: disk.stage()?, disk, machine: Box::new(machine) })
    }

    pub fn add(&mut self, rows: impl Iterator<Item = (Bytes, Bytes)>) -> io::Result<()> {
        self.staging.add(checked_rows(rows.map(pb::Row::from).collect())?)
    }

    /// Replaces the disk's state with the rows.
    pub fn install(self) -> io::Result<Replay> {
        let Self { disk, staging, machine } = self;
        staging.install()?;
        Ok(Replay { state: StateMachine::open(disk.clone(), Levels::new(disk.clone()), machine)?, disk })
    }
}

impl Replay {
    /// The first must be the one after the last that was applied.
    pub fn apply(&mut self, entries: Vec<SavedEntry>) -> io::Result<()> {
        let next = self.state.last_applied().map_or(0, |last| last.index + 1);
        if let Some((due, entry)) = (next..).zip(&entries).find(|(due, entry)| entry.index != *due) {
            return Err(io::Error::other(format!("entry {} came where {due} was due", entry.index)));
        }
        let entries = entries.into_iter().map(|entry| decode::<pb::Entry>(entry.bytes)?.try_into());
        self.state.replay(entries.collect::<io::Result<_>>()?)
    }

    pub fn view(&self) -> View {
        self.disk.view()
    }
}
