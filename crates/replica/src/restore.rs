//! Starts a new cluster's storage from what one node of a lost cluster had.

use std::{io, sync::Arc};

use prost::Message;
use shardwright_host::Host;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    NodeId,
    disk::Disk,
    error::Fault,
    machine::Machine,
    metrics::Metrics,
    pb,
    raft::{
        log::Log,
        state::{APPLIED_KEY, StateMachine, copy, read_applied},
    },
    rows::decode,
    txn::Txn,
};

const REPLAY_BYTES: usize = 4 << 20;

/// What a restore needs, whichever machine it is for.
pub struct Restore {
    pub host: Host,
    /// A stopped node's storage. It is only read.
    pub source: Arc<dyn Disk>,
    /// Empty storage.
    pub target: Arc<dyn Disk>,
    /// The id of the node that will run on `target`.
    pub id: NodeId,
}

impl Restore {
    fn source_identity(&self) -> Result<pb::Identity, Fault> {
        let identity: pb::Identity = decode(self.source.identity()?.unwrap_or_default())?;
        if identity.cluster == 0 {
            return Err(Fault::Mismatch(format!("{} was never part of a cluster", self.source.place())));
        }
        Ok(identity)
    }

    /// What the source's cluster was for.
    pub fn purpose(&self) -> Result<String, Fault> {
        Ok(self.source_identity()?.purpose)
    }

    /// Copies the state, applies the rest of the log, and lets `prepare` mark the result as restored.
    ///
    /// The log's end may never have been committed, but this node cannot tell that from a write that was
    /// acknowledged, so all of it is applied.
    pub fn run(self, machine: impl Machine, prepare: fn(&mut Txn) -> io::Result<()>) -> Result<(), Fault> {
        let old = self.source_identity()?;
        copy(self.source.view(), self.target.stage()?)?;
        let log = Log::open(self.source.clone(), Metrics::default().fsync_seconds)?;
        let mut state = StateMachine::open(self.target.clone(), Box::new(machine))?;
        log.check_reaches(state.last_applied())?;
        loop {
            let applied = state.last_applied();
            let entries = log.read(applied.map_or(0, |id| id.index + 1)..u64::MAX, REPLAY_BYTES)?;
            // Entries of an older term than the state's are leftovers that were about to be truncated.
            if entries.first().is_none_or(|first| Some(first.log_id) < applied) {
                break;
            }
            state.replay(entries)?;
        }

        let view = self.target.view();
        let (applied, mut txn) = (read_applied(&view)?, Txn::new(view));
        prepare(&mut txn)?;
        txn.put(
            APPLIED_KEY,
            pb::Applied { unix_millis: applied.unix_millis, ..Default::default() }.encode_to_vec(),
        );
        self.target.commit(&txn.into_changes())?;
        self.target.sync_state()?;
        let seed = xxh3_64(&[&old.cluster.to_be_bytes()[..], &applied.encode_to_vec()].concat());
        let identity = pb::Identity {
            purpose: old.purpose,
            node: self.id,
            disk: self.host.random(),
            seed,
            ..Default::default()
        };
        Ok(self.target.set_identity(identity.encode_to_vec().into())?)
    }
}
