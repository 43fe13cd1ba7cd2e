//! Watches, which any node serves from what it has applied.
//!
//! A watch has no queue. It stores only the last version or routes that it sent, and reads the next event from the
//! latest snapshot when its client is ready for one. So it cannot skip or repeat, and a client that stops reading
//! builds no backlog and delays nobody. A node that loses touch with the leader ends its watches, so that their clients
//! resume on a node that is up to date.

use std::sync::Arc;

use futures::{Stream, stream::try_unfold};
use shardwright_placement::Name;
use shardwright_proto::{
    Code, Error,
    access::Caller,
    v1::{self, routes_event::Kind},
};
use shardwright_replica::Status;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::{Duration, sleep},
};

use super::{dispatch::Service, reads::offload_if_large, routes};
use crate::{
    failure::{Failure, Result},
    machine::{Map, Snapshot, Topic, history},
};

/// How long a watch waits while this node has no leader or has not caught up. It is long enough for an election.
const LEADERLESS_LIMIT: Duration = Duration::from_secs(2);

const MAX_WATCHES: usize = 100_000;

/// Bounds the watches that are open on this node.
pub(super) struct WatchLimit(Arc<Semaphore>);

impl Default for WatchLimit {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_WATCHES)))
    }
}

impl WatchLimit {
    fn take_slot(&self) -> std::result::Result<OwnedSemaphorePermit, Error> {
        self.0.clone().try_acquire_owned().map_err(|_| {
            Error::new(Code::Overloaded, "this node has too many watches").with_help("use another node")
        })
    }
}

/// Follows one generation of one map on this node.
struct Watcher {
    service: Arc<Service>,
    /// The map as the leader had it when the watch began.
    start: v1::Map,
    changes: watch::Receiver<()>,
    status: watch::Receiver<Status>,
    /// Whether this node has applied the log as far as `start`. The watch sends nothing until it has.
    caught_up: bool,
    _slot: OwnedSemaphorePermit,
}

impl Watcher {
    async fn new(service: &Arc<Service>, caller: &Caller, map: String) -> std::result::Result<Self, Error> {
        let start = service.call(caller, v1::GetMapRequest { map }).await?;
        Ok(Self {
            _slot: service.watch_limit.take_slot()?,
            changes: service.state.published.subscribe(Topic::Map(Name::new(&start.name)?)),
            status: service.node().watch_status(),
            service: service.clone(),
            caught_up: false,
            start,
        })
    }

    /// Calls `read` now and after each change to the map, until it returns `Some`.
    async fn next<T>(
        &mut self,
        mut read: impl FnMut(&Snapshot, &Arc<Map>) -> Result<Option<T>>,
    ) -> Result<T> {
        loop {
            self.changes.mark_unchanged();
            let snapshot = self.service.state.local();
            let map = snapshot.state.map(&self.start.name);
            let position = |info: &v1::Map| (info.generation, info.revision);
            self.caught_up |= map.as_ref().is_ok_and(|map| position(&map.info) >= position(&self.start));
            if self.caught_up {
                let map = map?;
                map.check_generation(Some(self.start.generation))?;
                if let Some(found) = read(&snapshot, map)? {
                    return Ok(found);
                }
            }
            drop(snapshot);
            let leaderless = self.status.borrow_and_update().leader.is_none();
            tokio::select! {
                biased;
                _ = self.changes.changed() => {}
                _ = self.status.changed() => {}
                () = self.service.closing.cancelled() => return Err(Failure::NotLeader),
                () = async { sleep(LEADERLESS_LIMIT).await }, if leaderless || !self.caught_up => {
                    return Err(Failure::NotLeader);
                }
            }
        }
    }
}

pub(super) type Streamed<T> = std::result::Result<T, Error>;

/// Gives an event for each new version of a map.
pub async fn watch_configs(
    service: &Arc<Service>,
    caller: &Caller,
    request: v1::WatchRequest,
) -> Streamed<impl Stream<Item = Streamed<v1::Event>> + use<>> {
    let mut watcher = Watcher::new(service, caller, request.map).await?;
    let first = request.after.unwrap_or(watcher.start.version).saturating_add(1);
    let check = |_: &Snapshot, map: &Arc<Map>| {
        map.check_generation(request.generation)?;
        Ok(Some(history::check_kept(map, first.min(map.info.version))?))
    };
    watcher.next(check).await.map_err(|failure| service.state.to_error(failure))?;

    Ok(try_unfold((watcher, first), |(mut watcher, version)| async move {
        let read = |snapshot: &Snapshot, map: &Arc<Map>| {
            (version <= map.info.version).then(|| history::event(&*snapshot.rows, map, version)).transpose()
        };
        let event = watcher.next(read).await.map_err(|failure| watcher.service.state.to_error(failure))?;
        Ok(Some((event, (watcher, version + 1))))
    }))
}

/// Gives all of a map's routes, and then their changes. Changes that come faster than the client reads are merged.
pub async fn watch_routes(
    service: &Arc<Service>,
    caller: &Caller,
    request: v1::RoutesRequest,
) -> Streamed<impl Stream<Item = Streamed<v1::RoutesEvent>> + use<>> {
    let watcher = Watcher::new(service, caller, request.map).await?;
    Ok(try_unfold((watcher, None::<Arc<Map>>), |(mut watcher, mut seen)| async move {
        let read = |_: &Snapshot, map: &Arc<Map>| {
            Ok(match seen.replace(map.clone()) {
                None => Some(Kind::Routes(offload_if_large(map, || routes::all(map)))),
                Some(old) => routes::changes(&old, map).map(Kind::Changes),
            })
        };
        let kind = watcher.next(read).await.map_err(|failure| watcher.service.state.to_error(failure))?;
        Ok(Some((v1::RoutesEvent { kind: Some(kind) }, (watcher, seen))))
    }))
}
