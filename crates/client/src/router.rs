//! From a key to its holder, without asking the controller.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use shardwright_host::{Backoff, Task};
use shardwright_placement::{Name, excerpt, keys::shard_of_key};
use shardwright_proto::{
    Code, Error, FromWire,
    model::{RouteChange, RouteChanges, Routes},
    v1::{self, routes_event::Kind},
};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use crate::{client::Client, transport::Subscription, worker::NotServing};

const PATH: &str = "/shardwright.v1.Controller/WatchRoutes";
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// A cached view of who holds each shard, which follows the controller in the background and keeps answering while
/// the controller is down. Clones share the view.
///
/// The view can be a moment behind, so a holder must still check: see [`Worker::guard`](crate::Worker::guard).
#[derive(Clone)]
pub struct Router {
    table: watch::Receiver<RoutingTable>,
    _following: Arc<Task>,
}

/// Where a shard is served.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The shard.
    pub shard: u32,
    /// The group that holds it, if any does.
    pub holder: Option<Name>,
    /// The holder's fencing token. 0 in a table map.
    pub epoch: u64,
    /// The holder's addresses.
    pub servers: Arc<[String]>,
    /// The shard's name, in a named map.
    pub name: Option<Name>,
}

/// A group with a copy of a shard that has caught up with the holder's.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Standby {
    /// The group.
    pub group: Name,
    /// Its zone.
    pub zone: Option<Name>,
    /// Its addresses.
    pub servers: Arc<[String]>,
}

#[derive(Default)]
struct RoutingTable {
    version: u64,
    shards: Vec<(Option<Name>, u64)>,
    /// These two are by shard, and end with the last shard that has any.
    standbys: Vec<Vec<Name>>,
    names: Vec<Option<Name>>,
    /// Present in a named map.
    numbers: Option<BTreeMap<Name, u32>>,
    servers: BTreeMap<Name, Arc<[String]>>,
    zones: BTreeMap<Name, Name>,
}

/// Sets an item, and gives the old one. The list grows only for an item that is not the default.
fn set<T: Default + PartialEq>(list: &mut Vec<T>, shard: u32, item: T) -> T {
    if item != T::default() && list.len() <= shard as usize {
        list.resize_with(shard as usize + 1, T::default);
    }
    list.get_mut(shard as usize).map(|old| std::mem::replace(old, item)).unwrap_or_default()
}

impl RoutingTable {
    fn apply(&mut self, event: v1::RoutesEvent) -> Result<(), Error> {
        let (version, servers, zones) = match event.kind {
            Some(Kind::Routes(routes)) => {
                let Routes { version, holders, epochs, servers, standbys, zones, names, .. } =
                    Routes::from_wire(routes)?;
                let number = |(shard, name): (u32, &Option<Name>)| Some((name.clone()?, shard));
                let numbers = names.as_ref().map(|names| (0..).zip(names).filter_map(number).collect());
                let shards = holders.into_iter().zip(epochs).collect();
                *self =
                    Self { shards, standbys, names: names.unwrap_or_default(), numbers, ..Self::default() };
                (version, servers, zones)
            }
            Some(Kind::Changes(changes)) => {
                let RouteChanges { version, changes, servers, removed, zones, .. } =
                    RouteChanges::from_wire(changes)?;
                changes.into_iter().for_each(|change| self.change(change));
                for group in removed.iter().chain(servers.keys()) {
                    self.servers.remove(group);
                    self.zones.remove(group);
                }
                (version, servers, zones)
            }
            None => return Ok(()),
        };
        self.version = version;
        self.servers.extend(servers.into_iter().map(|(group, servers)| (group, servers.into())));
        self.zones.extend(zones);
        Ok(())
    }

    fn change(&mut self, RouteChange { shard, holder, epoch, standbys, name, .. }: RouteChange) {
        set(&mut self.shards, shard, (holder, epoch));
        set(&mut self.standbys, shard, standbys);
        let Some(numbers) = &mut self.numbers else { return };
        // The old name may already have been given another number, by an earlier change of this event.
        if let Some(old) =
            set(&mut self.names, shard, name.clone()).filter(|old| numbers.get(old) == Some(&shard))
        {
            numbers.remove(&old);
        }
        numbers.extend(name.map(|name| (name, shard)));
    }

    fn shard_of(&self, key: &[u8]) -> Option<u32> {
        match &self.numbers {
            Some(numbers) => numbers.get(str::from_utf8(key).ok()?).copied(),
            None => Some(shard_of_key(key, self.shards.len() as u32)),
        }
    }

    fn servers_of(&self, group: Option<&Name>) -> Arc<[String]> {
        group.and_then(|group| self.servers.get(group)).cloned().unwrap_or_default()
    }

    fn route(&self, shard: u32) -> Route {
        let (holder, epoch) = self.shards.get(shard as usize).cloned().unwrap_or_default();
        let name = self.names.get(shard as usize).cloned().flatten();
        Route { shard, servers: self.servers_of(holder.as_ref()), holder, epoch, name }
    }
}

impl Router {
    pub(crate) async fn start(client: Client, map: String) -> Result<Self, Error> {
        let request = v1::RoutesRequest { map };
        let first = client.transport().open(PATH, request.clone()).await?;
        let (sender, mut table) = watch::channel(RoutingTable::default());
        let following = client.transport().host.task(follow(client.clone(), request, first, sender));
        let loaded = timeout(client.transport().timeout, table.changed()).await;
        loaded
            .map_err(|_| Error::new(Code::Unavailable, "the controller did not send the routes in time"))?
            .ok();
        Ok(Self { table, _following: Arc::new(following) })
    }

    /// Where `key` is served. In a named map the key is a shard's name, and an unknown one has no holder.
    pub fn route(&self, key: impl AsRef<[u8]>) -> Route {
        let table = self.table.borrow();
        table.route(table.shard_of(key.as_ref()).unwrap_or(u32::MAX))
    }

    /// As [`Router::route`], but it fails with `not_found` for a name that a named map lacks.
    pub fn try_route(&self, key: impl AsRef<[u8]>) -> Result<Route, Error> {
        let table = self.table.borrow();
        table.shard_of(key.as_ref()).map(|shard| table.route(shard)).ok_or_else(|| {
            Error::new(
                Code::NotFound,
                format!("the map has no shard {}", excerpt(&String::from_utf8_lossy(key.as_ref()))),
            )
        })
    }

    /// Runs `attempt` with the route of `key` until a holder takes the request, for up to `limit`.
    ///
    /// `attempt` gives `Err` only if the request certainly did not run: no connection was made, or the server had no
    /// guard. Any other result, a failure too, goes in `Ok` and ends the call. So nothing runs twice.
    pub async fn call<T, F: Future<Output = Result<T, NotServing>>>(
        &self,
        key: impl AsRef<[u8]>,
        limit: Duration,
        mut attempt: impl FnMut(Route) -> F,
    ) -> Result<T, Error> {
        let (mut router, started) = (self.clone(), Instant::now());
        loop {
            let route = router.try_route(&key)?;
            let shard = route.shard;
            if route.holder.is_some()
                && let Ok(result) = attempt(route).await
            {
                return Ok(result);
            }
            if started.elapsed() >= limit {
                return Err(Error::new(
                    Code::Unavailable,
                    format!("nobody served shard {shard} in time; the request did not run"),
                ));
            }
            timeout(RETRY_PAUSE, router.changed()).await.ok();
        }
    }

    /// The shard's ready standbys, those in `zone` first. A standby can be behind its primary.
    pub fn standbys(&self, shard: u32, zone: Option<&str>) -> Vec<Standby> {
        let table = self.table.borrow();
        let describe = |group: &Name| Standby {
            group: group.clone(),
            zone: table.zones.get(group).cloned(),
            servers: table.servers_of(Some(group)),
        };
        let mut standbys: Vec<_> =
            table.standbys.get(shard as usize).into_iter().flatten().map(describe).collect();
        standbys.sort_by_key(|standby| zone.is_none() || standby.zone.as_deref() != zone);
        standbys
    }

    /// Where `shard` is served. A shard that does not exist has no holder.
    pub fn route_shard(&self, shard: u32) -> Route {
        self.table.borrow().route(shard)
    }

    /// The number of shards in the map.
    pub fn shard_count(&self) -> u32 {
        let table = self.table.borrow();
        table.numbers.as_ref().map_or(table.shards.len(), BTreeMap::len) as u32
    }

    /// The map's newest version, as far as this view knows.
    pub fn version(&self) -> u64 {
        self.table.borrow().version
    }

    /// Waits until the view has changed since this handle last waited.
    pub async fn changed(&mut self) {
        self.table.changed().await.ok();
    }
}

/// Applies the controller's route events to `table` for ever, opening the stream again whenever it breaks.
async fn follow(
    client: Client,
    request: v1::RoutesRequest,
    first: Subscription<v1::RoutesEvent>,
    table: watch::Sender<RoutingTable>,
) {
    let transport = client.transport();
    let new_backoff = || Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
    let mut opened = Ok(first);
    let mut backoff = new_backoff();
    loop {
        let followed = async {
            let mut subscription = opened?;
            while let Some(event) = transport.receive(&mut subscription).await? {
                let mut applied = Ok(());
                table.send_modify(|table| applied = table.apply(event));
                applied?;
                backoff = new_backoff();
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = followed.await {
            tracing::warn!(%error, map = request.map, "routing from the last known view");
        }
        backoff.pause(&transport.host).await;
        opened = transport.open(PATH, request.clone()).await;
    }
}
