//! Hashes of the whole state, taken by every replica at the same log index.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use shardwright_host::Host;
use shardwright_rows::View;
use tokio::sync::watch;
use xxhash_rust::xxh3::Xxh3;

use crate::chunks::Chunks;

/// The pause after each megabyte of a scrub, which makes at most 16 MiB a second.
const SCRUB_PAUSE: Duration = Duration::from_micros(62_500);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pace {
    Full,
    Background,
}

/// The latest audit's index, and in the end its hash, or why there is none. Also how many are being taken.
#[derive(Default)]
pub(crate) struct Audits(watch::Sender<(u64, Option<Result<u64, String>>)>, AtomicUsize);

impl Audits {
    /// Hashes `view` in the background. A later audit ends this one.
    pub fn start(self: &Arc<Self>, index: u64, view: View, pace: Pace) {
        self.0.send_replace((index, None));
        let audits = self.clone();
        Host::current().map(|host| {
            host.spawn(async move {
                audits.1.fetch_add(1, Relaxed);
                let hash =
                    audits.hash(index, view, pace).await.map_err(|error| error.to_string()).transpose();
                audits.1.fetch_sub(1, Relaxed);
                audits.0.send_if_modified(|latest| {
                    latest.0 == index && std::mem::replace(&mut latest.1, hash).is_none()
                });
            })
        });
    }

    /// Gives up on the audits in entries that this node will never apply, because its state already covers them.
    pub fn skip_through(&self, index: u64) {
        self.0.send_replace((index + 1, None));
    }

    /// Gives `None` if a later audit has begun.
    async fn hash(&self, index: u64, view: View, pace: Pace) -> io::Result<Option<u64>> {
        let mut chunks = Chunks::new(view);
        let mut hash = Xxh3::new();
        while self.0.borrow().0 == index {
            let rows = chunks.read()?;
            if rows.is_empty() {
                return Ok(Some(hash.digest()));
            }
            for part in rows.iter().flat_map(|(key, value)| [key, value]) {
                hash.update(&(part.len() as u64).to_be_bytes());
                hash.update(part);
            }
            match pace {
                Pace::Full => tokio::task::yield_now().await,
                Pace::Background => tokio::time::sleep(SCRUB_PAUSE).await,
            }
        }
        Ok(None)
    }

    pub fn is_running(&self) -> bool {
        self.1.load(Relaxed) > 0
    }

    pub fn has_reached(&self, index: u64) -> bool {
        self.0.borrow().0 >= index
    }

    /// Waits for the hash at `index`. Gives `None` if that audit was skipped, or replaced by a later one.
    pub async fn result(&self, index: u64) -> Option<Result<u64, String>> {
        let mut latest = self.0.subscribe();
        let latest =
            latest.wait_for(|(at, hash)| *at > index || (*at == index && hash.is_some())).await.ok()?;
        latest.1.clone().filter(|_| latest.0 == index)
    }
}
