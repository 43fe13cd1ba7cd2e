//! Watches, which any node serves from what it has applied.
//!
//! A watch holds a position and nothing else, and reads the next thing when its reader asks for it. So it cannot
//! skip or repeat, and a reader that stops costs no memory and delays nobody. A node that loses touch with the
//! leader ends its watches, so that they resume on one that is up to date.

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
    sync::{OwnedSemaphorePermit, watch},
    time::{Duration, sleep},
};

use super::{dispatch::Service, reads::sized, routes};
use crate::{
    failure::{Failure, Result},
    machine::{Map, Snapshot, Topic, history},
};

/// A watch outlasts an election, but not this long without a leader.
const LEADERLESS_LIMIT: Duration = Duration::from_secs(2);

/// Follows one generation of one map on this node.
struct Follower {
    service: Arc<Service>,
    /// The map as the leader had it when the watch began.
    start: v1::Map,
    changes: watch::Receiver<()>,
    status: watch::Receiver<Status>,
    caught_up: bool,
    _slot: OwnedSemaphorePermit,
}

impl Follower {
    async fn new(service: &Arc<Service>, caller: &Caller, map: String) -> std::result::Result<Self, Error> {
        let start = service.call(caller, v1::GetMapRequest { map }).await?;
        let full =
            |_| Error::new(Code::Overloaded, "this node has too many watches").with_help("use another node");
        Ok(Self {
            _slot: service.watches.clone().try_acquire_owned().map_err(full)?,
            changes: service.published.subscribe(Topic::Map(Name::new(&start.name)?)),
            status: service.replica.watch_status(),
            service: service.clone(),
            caught_up: false,
            start,
        })
    }

    /// Waits until `read` finds something in the map.
    async fn next<T>(
        &mut self,
        mut read: impl FnMut(&Snapshot, &Arc<Map>) -> Result<Option<T>>,
    ) -> Result<T> {
        loop {
            self.changes.mark_unchanged();
            let snapshot = self.service.published.latest();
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

impl Service {
    pub async fn watch(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::WatchRequest,
    ) -> Streamed<impl Stream<Item = Streamed<v1::Event>> + use<>> {
        let mut follower = Follower::new(self, caller, request.map).await?;
        let first = request.after.unwrap_or(follower.start.version).saturating_add(1);
        let check = |_: &Snapshot, map: &Arc<Map>| {
            map.check_generation(request.generation)?;
            Ok(Some(history::check_kept(map, first.min(map.info.version))?))
        };
        follower.next(check).await.map_err(|failure| self.explain(failure))?;

        Ok(try_unfold((follower, first), |(mut follower, version)| async move {
            let read = |snapshot: &Snapshot, map: &Arc<Map>| {
                (version <= map.info.version)
                    .then(|| history::event(&*snapshot.rows, map, version))
                    .transpose()
            };
            let event = follower.next(read).await.map_err(|failure| follower.service.explain(failure))?;
            Ok(Some((event, (follower, version + 1))))
        }))
    }

    /// Changes that come faster than the reader takes them are merged.
    pub async fn watch_routes(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::RoutesRequest,
    ) -> Streamed<impl Stream<Item = Streamed<v1::RoutesEvent>> + use<>> {
        let follower = Follower::new(self, caller, request.map).await?;
        Ok(try_unfold((follower, None::<Arc<Map>>), |(mut follower, mut seen)| async move {
            let read = |_: &Snapshot, map: &Arc<Map>| {
                Ok(match seen.replace(map.clone()) {
                    None => Some(Kind::Routes(sized(map, || routes::all(map)))),
                    Some(old) => routes::changes(&old, map).map(Kind::Changes),
                })
            };
            let kind = follower.next(read).await.map_err(|failure| follower.service.explain(failure))?;
            Ok(Some((v1::RoutesEvent { kind: Some(kind) }, (follower, seen))))
        }))
    }
}
