//! The events that the watchers of one map share, so that each is built and encoded once, however many watch.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use shardwright_host::bytes_holding;
use shardwright_proto::{Error, v1};
use tokio::sync::{Mutex, OnceCell, OwnedSemaphorePermit};

use super::admission::{Admission, Cost, FREE_BYTES, Pass};
use crate::{failure::Result, state::Map};

/// The latest event of each kind that any watcher of the map has needed.
#[derive(Default)]
pub(super) struct Feed {
    /// By the state that they are the routes of.
    pub routes: Latest<Arc<Map>, v1::RoutesEvent>,
    /// By the revisions before and after. An event with no kind stands for no change.
    pub changes: Latest<(u64, u64), v1::RoutesEvent>,
    pub versions: Latest<u64, v1::Event>,
}

pub(super) struct Latest<K, T>(Mutex<Option<(K, Arc<SharedEvent<T>>)>>);

impl<K, T> Default for Latest<K, T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<K: Clone, T: prost::Message> Latest<K, T> {
    /// The latest event if its key `fits`, and otherwise a new one from `build`, once that is admitted.
    pub async fn get_or_build(
        &self,
        admission: &Admission,
        map: &Map,
        cost: Cost,
        fits: impl FnOnce(&K) -> bool,
        build: impl FnOnce() -> Result<(K, T)>,
    ) -> Result<(K, Arc<SharedEvent<T>>)> {
        let mut latest = self.0.lock().await;
        if let Some(found) = latest.as_ref().filter(|(key, _)| fits(key)) {
            return Ok(found.clone());
        }
        let (key, message) = admission.admit(Some(map), cost, 0).await?.run(build)?;
        let event = SharedEvent {
            bytes: message.encoded_len(),
            message,
            map_number: map.number,
            text: OnceCell::new(),
            reservation: parking_lot::Mutex::default(),
        };
        Ok(latest.insert((key, Arc::new(event))).clone())
    }
}

pub(crate) struct SharedEvent<T> {
    pub message: T,
    map_number: u64,
    bytes: usize,
    text: OnceCell<Bytes>,
    /// The text's part of the budget for replies, while any watcher has yet to send some of it.
    reservation: parking_lot::Mutex<Weak<OwnedSemaphorePermit>>,
}

impl<T: Clone> SharedEvent<T> {
    async fn admit(&self, admission: &Admission) -> std::result::Result<Pass, Error> {
        // A packed shard takes about four bytes.
        admission.admit_work(self.map_number, (self.bytes > FREE_BYTES).then_some(self.bytes / 4)).await
    }

    pub async fn copy(&self, admission: &Admission) -> std::result::Result<T, Error> {
        Ok(self.admit(admission).await?.run(|| self.message.clone()))
    }

    /// The event as text. Only the first watcher that asks runs `encode`.
    pub async fn text(
        &self,
        admission: &Admission,
        encode: fn(T) -> std::result::Result<Bytes, Error>,
    ) -> std::result::Result<Bytes, Error> {
        let encoding = async || self.admit(admission).await?.run(|| encode(self.message.clone()));
        self.reserve(admission, self.text.get_or_try_init(encoding).await?.clone())
    }

    fn reserve(&self, admission: &Admission, text: Bytes) -> std::result::Result<Bytes, Error> {
        if text.len() <= FREE_BYTES {
            return Ok(text);
        }
        let mut reservation = self.reservation.lock();
        let permit = match reservation.upgrade() {
            Some(permit) => permit,
            None => Arc::new(admission.reserve_reply(text.len())?),
        };
        *reservation = Arc::downgrade(&permit);
        Ok(bytes_holding(text, permit))
    }
}
