//! A part of the node's memory, which large requests or large replies take turns in.

use std::sync::Arc;

use prometheus_client::metrics::counter::Counter;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(super) struct MemoryPool {
    free: Arc<Semaphore>,
    total_bytes: usize,
    waits: Counter,
}

impl MemoryPool {
    pub fn new(total_bytes: usize, waits: Counter) -> Self {
        Self { free: Semaphore::new(total_bytes).into(), total_bytes, waits }
    }

    /// Gives room for so many bytes, or for all that it has, if that is free or the caller `may_wait`.
    pub async fn take(&self, bytes: usize, may_wait: bool) -> Option<OwnedSemaphorePermit> {
        let bytes = bytes.min(self.total_bytes) as u32;
        match self.free.clone().try_acquire_many_owned(bytes) {
            Err(_) if may_wait => {
                self.waits.inc();
                self.free.clone().acquire_many_owned(bytes).await.ok()
            }
            room => room.ok(),
        }
    }
}
