//! Starts a new cluster's storage from what is left of a lost one.

use std::{collections::BTreeMap, io, sync::Arc};

use prost::Message;
use shardwright_host::Host;
use shardwright_rows::{Txn, decode};
use xxhash_rust::xxh3::xxh3_64;

use super::{continuous::Provenance, file::Backup};
use crate::{
    disk::Disk,
    error::Fault,
    level::{Level, Levels},
    machine::Machine,
    metrics::Metrics,
    pb,
    raft::{
        log::Log,
        state::{APPLIED_KEY, StateMachine, copy, read_applied},
    },
    status::NodeId,
};

const REPLAY_BYTES: usize = 4 << 20;

pub enum Source {
    /// A stopped node's storage.
    Node(Arc<dyn Disk>),
    /// The cluster in a backup that had this purpose.
    Backup(Backup, String),
    /// The target has the state already, from a [`Rebuild`](super::Rebuild).
    Rebuilt(Provenance),
}

/// What a restore needs, whichever machine it is for.
pub struct Restore {
    pub host: Host,
    pub source: Source,
    /// Empty storage.
    pub target: Arc<dyn Disk>,
    /// The id of the node that will run on `target`.
    pub id: NodeId,
    /// If there are any, the node forms a cluster only with these, each restored from the same source.
    pub founders: BTreeMap<NodeId, String>,
}

fn identity_of(disk: &dyn Disk) -> Result<pb::Identity, Fault> {
    let identity: pb::Identity = decode(disk.identity()?.unwrap_or_default())?;
    if identity.cluster == 0 {
        return Err(Fault::Mismatch(format!("{} was never part of a cluster", disk.place())));
    }
    Ok(identity)
}

impl Source {
    /// What its cluster was for.
    pub fn purpose(&self) -> Result<String, Fault> {
        match self {
            Self::Node(disk) => Ok(identity_of(&**disk)?.purpose),
            Self::Backup(_, purpose) | Self::Rebuilt(Provenance { purpose, .. }) => Ok(purpose.clone()),
        }
    }
}

impl Restore {
    /// Copies the state, and lets `prepare` mark the result as restored.
    pub fn run(
        self,
        machine: impl Machine,
        prepare: impl FnOnce(&mut Txn) -> io::Result<()>,
    ) -> Result<(), Fault> {
        let old = match &self.source {
            Source::Rebuilt(provenance) => provenance.clone(),
            Source::Node(disk) => self.copy_node(disk, machine)?.into(),
            Source::Backup(backup, purpose) => {
                let mut staging = self.target.stage()?;
                let identity = backup.extract(purpose, |rows| staging.add(rows))?;
                staging.install()?;
                identity.into()
            }
        };
        let view = self.target.view();
        let applied = read_applied(&view)?;
        let level = Level::new(applied.level);
        if level > Level::LATEST {
            return Err(Fault::NewerFormat { place: format!("the {}", old.purpose), found: level });
        }
        self.target.set_format(level)?;
        let mut txn = Txn::at_level(view, level);
        prepare(&mut txn)?;
        txn.put(
            APPLIED_KEY,
            pb::Applied { unix_millis: applied.unix_millis, level: applied.level, ..Default::default() }
                .encode_to_vec(),
        );
        self.target.commit(&txn.into_changes())?;
        self.target.sync_state()?;

        let identity = pb::Identity {
            purpose: old.purpose,
            node: self.id,
            lineage: if level >= Level::THREE { old.lineage } else { 0 },
            disk: self.host.random(),
            seed: xxh3_64(&[&old.cluster.to_be_bytes()[..], &applied.encode_to_vec()].concat()),
            planned: self
                .founders
                .into_iter()
                .map(|(id, address)| pb::Member { id, address, ..Default::default() })
                .collect(),
            ..Default::default()
        };
        Ok(self.target.set_identity(identity.encode_to_vec().into())?)
    }

    /// The log's end may never have been committed, but the node cannot tell that from a write that was acknowledged,
    /// so all of it is applied.
    fn copy_node(&self, disk: &Arc<dyn Disk>, machine: impl Machine) -> Result<pb::Identity, Fault> {
        let identity = identity_of(&**disk)?;
        copy(disk.view(), self.target.stage()?)?;
        let log = Log::open(disk.clone(), Levels::new(disk.clone()), Metrics::default().fsync_seconds)?;
        let mut state =
            StateMachine::open(self.target.clone(), Levels::new(self.target.clone()), Box::new(machine))?;
        state.receipts = disk.clone();
        log.check_reaches(state.last_applied())?;
        loop {
            let applied = state.last_applied();
            let entries = log.read(applied.map_or(0, |id| id.index + 1)..u64::MAX, REPLAY_BYTES)?;
            // Entries of an older term than the state's are leftovers that were about to be truncated.
            if entries.first().is_none_or(|first| Some(first.log_id) < applied) {
                return Ok(identity);
            }
            state.replay(entries)?;
        }
    }
}
