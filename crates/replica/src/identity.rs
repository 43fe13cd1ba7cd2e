//! Who this node is: its id, its disk's id and its cluster's id, kept durable.

use std::sync::Arc;

use parking_lot::Mutex;
use prost::Message;
use shardwright_host::Host;
use shardwright_rows::decode;

use crate::{disk::Disk, error::Fault, level::Level, pb, settings::Settings, status::NodeId};

pub(crate) struct Identity {
    pub node: NodeId,
    pub disk_id: u64,
    stored: Mutex<pb::Identity>,
    disk: Arc<dyn Disk>,
}

impl Identity {
    /// Reads the identity and checks it against the flags, or makes one. It is durable before any peer hears it.
    pub fn open(disk: Arc<dyn Disk>, settings: &Settings, host: &Host) -> Result<Self, Fault> {
        let stored = match disk.identity()? {
            Some(encoded) => decode(encoded)?,
            None => {
                let purpose = settings.purpose.clone();
                let node = settings.id.unwrap_or(1);
                let fresh = pb::Identity { purpose, node, disk: host.random(), ..Default::default() };
                disk.set_identity(fresh.encode_to_vec().into())?;
                fresh
            }
        };
        let place = disk.place();
        let pb::Identity { purpose, node, .. } = &stored;
        if *purpose != settings.purpose || settings.id.is_some_and(|id| id != *node) {
            return Err(Fault::Mismatch(format!(
                "{place} belongs to node {node} of the {purpose}. Start it with those flags, or choose another --data-dir"
            )));
        }
        Ok(Self { node: *node, disk_id: stored.disk, stored: Mutex::new(stored), disk })
    }

    pub fn get(&self) -> pb::Identity {
        self.stored.lock().clone()
    }

    /// Zero until the node has a cluster.
    pub fn cluster(&self) -> u64 {
        self.stored.lock().cluster
    }

    /// Whether this node's first state came from a restore, and so from no entry of its log.
    pub fn is_restored(&self) -> bool {
        self.stored.lock().seed != 0
    }

    /// Whether the node with this disk began from the same state as this one, and so can apply the log from its start.
    pub fn began_like(&self, disk: u64) -> bool {
        !self.is_restored() || self.stored.lock().founders.iter().any(|founder| founder.disk == disk)
    }

    /// Binds the node to a cluster for good. Does nothing if it already has one.
    pub fn bind(&self, cluster: u64, founders: Vec<pb::Member>, lineage: u64) -> Result<(), Fault> {
        let mut stored = self.stored.lock();
        if stored.cluster == 0 {
            let bound = pb::Identity { cluster, founders, lineage, ..stored.clone() };
            self.disk.set_identity(bound.encode_to_vec().into())?;
            *stored = bound;
        }
        Ok(())
    }
}

pub(crate) fn founding_level(founders: &[pb::Member]) -> Level {
    Level::new(founders.first().map_or(0, |founder| founder.founding_level))
}
