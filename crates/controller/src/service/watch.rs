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
    sync::{OwnedSemaphorePermit, watch},
    time::{Duration, sleep},
};

use super::{
    admission::Cost,
    dispatch::Service,
    feed::{Feed, SharedEvent},
    reads::offload_if_large,
    routes,
};
use crate::{
    failure::{Failure, Result},
    state::{Map, Snapshot, Topic, history},
};

/// How long a watch waits while this node has no leader or has not caught up. It is long enough for an election.
const LEADERLESS_LIMIT: Duration = Duration::from_secs(2);

/// Follows one generation of one map on this node.
struct Watcher {
    service: Arc<Service>,
    caller: Caller,
    feed: Arc<Feed>,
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
            _slot: service.watch_slots.clone().try_acquire_owned().map_err(|_| {
                Error::new(Code::Overloaded, "this node has too many watches").with_help("use another node")
            })?,
            changes: service.state.published.subscribe(Topic::Map(Name::new(&start.name)?)),
            status: service.node().watch_status(),
            feed: service.feeds.get_or(start.generation, Feed::default),
            caller: caller.clone(),
            service: service.clone(),
            caught_up: false,
            start,
        })
    }

    /// Waits until the map is as `is_wanted` wants it, and gives it with the snapshot that it is in.
    async fn until(&mut self, is_wanted: impl Fn(&Map) -> bool) -> Result<(Arc<Snapshot>, Arc<Map>)> {
        loop {
            self.changes.mark_unchanged();
            let snapshot = self.service.state.local();
            let map = snapshot.state.map(&self.start.name);
            self.caught_up |= map.as_ref().is_ok_and(|map| position(&map.info) >= position(&self.start));
            if self.caught_up {
                let map = map?.clone();
                map.check_generation(Some(self.start.generation))?;
                if is_wanted(&map) {
                    return Ok((snapshot, map));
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

    async fn version(&mut self, version: u64) -> Result<Arc<SharedEvent<v1::Event>>> {
        let (snapshot, map) = self.until(|map| version <= map.info.version).await?;
        let (_, version) = map.versions_around(version);
        let build =
            || Ok((version, offload_if_large(&map, || history::event(&*snapshot.rows, &map, version))?));
        Ok(self
            .feed
            .versions
            .get_or_build(&self.service.admission, &map, Cost::Exempt, |&it| it == version, build)
            .await?
            .1)
    }

    /// All the routes if none were `seen`, and otherwise their next changes. It also gives the state that those lead to.
    async fn routes(
        &mut self,
        seen: Option<Arc<Map>>,
    ) -> Result<(Arc<Map>, Arc<SharedEvent<v1::RoutesEvent>>)> {
        let Some(mut old) = seen else {
            let (_, map) = self.until(|_| true).await?;
            let is_recent = |it: &Arc<Map>| position(&it.info) >= position(&self.start);
            let build = || {
                // The latest, so that it also serves the watchers that have come during the wait.
                let latest = self.service.state.local().state.map(&map.name).ok().cloned();
                let map =
                    latest.filter(|it| it.info.generation == map.info.generation).unwrap_or(map.clone());
                let kind = Some(Kind::Routes(routes::all(&map)));
                Ok((map, v1::RoutesEvent { kind }))
            };
            return self
                .feed
                .routes
                .get_or_build(&self.service.admission, &map, Cost::WholeMap, is_recent, build)
                .await;
        };
        loop {
            let (_, new) = self.until(|map| map.info.revision > old.info.revision).await?;
            if new.growth_since(&old).is_some() {
                self.start = new.info.clone();
                return Box::pin(self.routes(None)).await;
            }
            let step = (old.info.revision, new.info.revision);
            let changes = || offload_if_large(&new, || routes::changes(&old, &new));
            let build = || Ok((step, v1::RoutesEvent { kind: changes().map(Kind::Changes) }));
            let (_, event) = self
                .feed
                .changes
                .get_or_build(&self.service.admission, &new, Cost::Exempt, |&it| it == step, build)
                .await?;
            if event.message.kind.is_some() {
                return Ok((new, event));
            }
            old = new;
        }
    }

    fn to_error(&self, failure: Failure) -> Error {
        self.service.error_for(&self.caller, failure)
    }
}

fn position(map: &v1::Map) -> (u64, u64) {
    (map.generation, map.revision)
}

pub(super) type Streamed<T> = std::result::Result<T, Error>;

/// Gives an event for each new version of a map.
pub async fn watch_configs(
    service: &Arc<Service>,
    caller: &Caller,
    request: v1::WatchRequest,
) -> Streamed<impl Stream<Item = Streamed<Arc<SharedEvent<v1::Event>>>> + use<>> {
    let mut watcher = Watcher::new(service, caller, request.map).await?;
    let first = request.after.unwrap_or(watcher.start.version).saturating_add(1);
    let (_, map) = watcher.until(|_| true).await.map_err(|failure| watcher.to_error(failure))?;
    map.check_generation(request.generation)?;
    history::check_kept(&map, map.versions_around(first).1.min(map.info.version))?;

    let name = watcher.start.name.clone();
    let events = try_unfold((watcher, first), |(mut watcher, version)| async move {
        let event = watcher.version(version).await.map_err(|failure| watcher.to_error(failure))?;
        let next = event.message.version + 1;
        Ok(Some((event, (watcher, next))))
    });
    Ok(caller.while_allowed(Some(name), events))
}

/// Gives all of a map's routes, and then their changes. Changes that come faster than the client reads are merged.
pub async fn watch_routes(
    service: &Arc<Service>,
    caller: &Caller,
    request: v1::RoutesRequest,
) -> Streamed<impl Stream<Item = Streamed<Arc<SharedEvent<v1::RoutesEvent>>>> + use<>> {
    let watcher = Watcher::new(service, caller, request.map).await?;
    let name = watcher.start.name.clone();
    let events = try_unfold((watcher, None), |(mut watcher, seen)| async move {
        let (seen, event) = watcher.routes(seen).await.map_err(|failure| watcher.to_error(failure))?;
        Ok(Some((event, (watcher, Some(seen)))))
    });
    Ok(caller.while_allowed(Some(name), events))
}
