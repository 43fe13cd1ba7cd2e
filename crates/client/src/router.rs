//! From a key to its holder, without asking the controller.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use shardwright_host::{Backoff, Task};
use shardwright_placement::{Name, keys::shard_of_key};
use shardwright_proto::{
    Code, Error, FromWire,
    model::{RouteChanges, Routes},
    v1::{self, routes_event::Kind},
};
use tokio::sync::watch;

use crate::{client::Client, transport::Subscription};

const PATH: &str = "/shardwright.v1.Controller/WatchRoutes";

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
}

#[derive(Default)]
struct RoutingTable {
    version: u64,
    shards: Vec<(Option<Name>, u64)>,
    servers: BTreeMap<Name, Arc<[String]>>,
}

impl RoutingTable {
    fn apply(&mut self, event: v1::RoutesEvent) -> Result<(), Error> {
        let (version, servers) = match event.kind {
            Some(Kind::Routes(routes)) => {
                let Routes { version, holders, epochs, servers, .. } = Routes::from_wire(routes)?;
                *self = Self { shards: holders.into_iter().zip(epochs).collect(), ..Self::default() };
                (version, servers)
            }
            Some(Kind::Changes(changes)) => {
                let RouteChanges { version, changes, servers, removed, .. } =
                    RouteChanges::from_wire(changes)?;
                for change in changes {
                    if let Some(shard) = self.shards.get_mut(change.shard as usize) {
                        *shard = (change.holder, change.epoch);
                    }
                }
                removed.iter().for_each(|group| drop(self.servers.remove(group)));
                (version, servers)
            }
            None => return Ok(()),
        };
        self.version = version;
        self.servers.extend(servers.into_iter().map(|(group, servers)| (group, servers.into())));
        Ok(())
    }

    fn route(&self, shard: u32) -> Route {
        let (holder, epoch) = self.shards.get(shard as usize).cloned().unwrap_or_default();
        let servers =
            holder.as_ref().and_then(|holder| self.servers.get(holder)).cloned().unwrap_or_default();
        Route { shard, holder, epoch, servers }
    }
}

impl Router {
    pub(crate) async fn start(client: Client, map: String) -> Result<Self, Error> {
        let request = v1::RoutesRequest { map };
        let first = client.transport().open(PATH, request.clone()).await?;
        let (sender, mut table) = watch::channel(RoutingTable::default());
        let following = client.transport().host.task(follow(client.clone(), request, first, sender));
        let loaded = tokio::time::timeout(client.transport().timeout, table.changed()).await;
        loaded
            .map_err(|_| Error::new(Code::Unavailable, "the controller did not send the routes in time"))?
            .ok();
        Ok(Self { table, _following: Arc::new(following) })
    }

    /// Where `key` is served.
    pub fn route(&self, key: impl AsRef<[u8]>) -> Route {
        let table = self.table.borrow();
        table.route(shard_of_key(key.as_ref(), table.shards.len() as u32))
    }

    /// Where `shard` is served. A shard that does not exist has no holder.
    pub fn route_shard(&self, shard: u32) -> Route {
        self.table.borrow().route(shard)
    }

    /// The number of shards in the map.
    pub fn shard_count(&self) -> u32 {
        self.table.borrow().shards.len() as u32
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
