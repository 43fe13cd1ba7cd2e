//! Everything that can be asked of one map.

use std::time::Duration;

use shardwright_placement::Group;
use shardwright_proto::{Error, FromWire, model::*, v1};

use crate::{batch::Batch, client::Client, router::Router, settings::MapSettings, watch::Watch};

const SETTLE_POLL: Duration = Duration::from_millis(50);
const REPORTS_WAIT: Duration = Duration::from_secs(30);

/// A handle on one map, from [`Client::map`].
#[derive(Debug, Clone)]
pub struct Map {
    pub(crate) client: Client,
    name: String,
}

impl Client {
    /// A handle on the map of that name. This sends no request, so a missing map is reported by the first call.
    pub fn map(&self, name: impl Into<String>) -> Map {
        Map { client: self.clone(), name: name.into() }
    }
}

impl Map {
    /// The map's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Adds groups, and rebalances once.
    pub async fn join(
        &self,
        groups: impl IntoIterator<Item = (impl Into<String>, Group)>,
    ) -> Result<Outcome, Error> {
        self.apply(groups.into_iter().fold(Batch::new(), |batch, (name, group)| batch.join(name, group)))
            .await
    }

    /// Removes groups, and rebalances once.
    pub async fn leave(&self, groups: impl IntoIterator<Item = impl Into<String>>) -> Result<Outcome, Error> {
        self.apply(groups.into_iter().fold(Batch::new(), Batch::leave)).await
    }

    /// Reassigns one shard and nothing else.
    pub async fn move_shard(&self, shard: u32, group: impl Into<String>) -> Result<Outcome, Error> {
        self.apply(Batch::new().move_shard(shard, group)).await
    }

    /// Makes any changes, as one version.
    pub async fn apply(&self, Batch { changes, options }: Batch) -> Result<Outcome, Error> {
        self.client
            .call(v1::BatchRequest { map: self.name.clone(), options: Some(options), request: None, changes })
            .await
    }

    /// What [`Map::apply`] would do now. To get exactly that, apply the batch with [`Batch::if_version`].
    pub async fn plan(&self, mut batch: Batch) -> Result<Outcome, Error> {
        batch.options.dry_run = true;
        self.apply(batch).await
    }

    /// The newest config. It reflects every change that was acknowledged before this call.
    pub async fn query(&self) -> Result<Config, Error> {
        self.client.call(v1::QueryRequest { map: self.name.clone(), version: None }).await
    }

    /// The config of that version, or the newest if there is none that high.
    pub async fn query_version(&self, version: u64) -> Result<Config, Error> {
        self.client.call(v1::QueryRequest { map: self.name.clone(), version: version.try_into().ok() }).await
    }

    /// Follows the versions after `after`, or after the newest.
    pub async fn watch(&self, after: Option<u64>) -> Result<Watch, Error> {
        let MapInfo { version, generation, .. } = self.info().await?;
        self.resume_watch(after.unwrap_or(version), generation).await
    }

    /// Follows the versions after one that you saved, with its generation. It fails with `version_conflict` if the
    /// map has been restored or recreated since.
    pub async fn resume_watch(&self, after: u64, generation: u64) -> Result<Watch, Error> {
        Watch::open(self.client.clone(), self.name.clone(), after, generation).await
    }

    /// Up to 100 versions below `before`, newest first. With a `shard`, only what happened to it.
    pub async fn history(&self, before: Option<u64>, shard: Option<u32>) -> Result<HistoryPage, Error> {
        self.client
            .call(v1::HistoryRequest { map: self.name.clone(), before, limit: 0, shard, name: String::new() })
            .await
    }

    /// What turns version `from` into version `to`.
    pub async fn diff(&self, from: u64, to: u64) -> Result<Difference, Error> {
        self.client.call(v1::DiffRequest { map: self.name.clone(), from, to }).await
    }

    /// Forgets the versions before `before`.
    pub async fn compact(&self, before: u64) -> Result<MapInfo, Error> {
        self.client.call(v1::CompactRequest { map: self.name.clone(), request: None, before }).await
    }

    /// The map's size, mode and settings.
    pub async fn info(&self) -> Result<MapInfo, Error> {
        self.client.call(v1::GetMapRequest { map: self.name.clone() }).await
    }

    /// Changes the map's settings.
    pub async fn configure(&self, settings: MapSettings) -> Result<MapInfo, Error> {
        self.client
            .call(v1::UpdateMapRequest { map: self.name.clone(), request: None, settings: Some(settings.0) })
            .await
    }

    /// Deletes the map and its history, unless a group holds any of its shards by hand-off.
    pub async fn delete(&self) -> Result<MapInfo, Error> {
        self.client.call(v1::DeleteMapRequest { map: self.name.clone(), request: None }).await
    }

    /// How the map's holders differ from its targets, and what each hand-off waits for.
    pub async fn status(&self) -> Result<Status, Error> {
        self.client.call(v1::StatusRequest { map: self.name.clone() }).await
    }

    /// Forgets a shard's failures, and grants it again at once if it is parked.
    pub async fn retry(&self, shard: u32) -> Result<Retried, Error> {
        self.client
            .call(v1::RetryRequest { map: self.name.clone(), request: None, shard, name: String::new() })
            .await
    }

    /// Asks whether `group` may restart now: whether every shard keeps a ready copy on the groups that have no permit.
    /// The permit ends when the group has restarted and is ready again, or after `timeout`.
    pub async fn permit(&self, group: impl Into<String>, timeout: Duration) -> Result<Permit, Error> {
        let timeout_ms = timeout.as_millis().clamp(1, u64::MAX.into()) as u64;
        self.client.call(v1::PermitRequest { timeout_ms, ..self.permit_request(group.into()) }).await
    }

    /// Gives back the permit of a group that is not going to restart after all.
    pub async fn cancel_permit(&self, group: impl Into<String>) -> Result<Permit, Error> {
        self.client.call(v1::PermitRequest { cancel: true, ..self.permit_request(group.into()) }).await
    }

    fn permit_request(&self, group: String) -> v1::PermitRequest {
        v1::PermitRequest { map: self.name.clone(), group, ..Default::default() }
    }

    /// Reports the loads of shards, by number, from outside their workers. One that the map lacks is ignored.
    pub async fn report_loads(&self, loads: impl IntoIterator<Item = (u32, u32)>) -> Result<(), Error> {
        let loads = loads.into_iter().map(|(shard, load)| v1::ShardLoad { shard, load, name: String::new() });
        self.client
            .transport()
            .call(v1::LoadsRequest { map: self.name.clone(), loads: loads.collect() })
            .await
            .map(drop)
    }

    /// Waits, with no time limit, until every shard is served by its target.
    pub async fn settled(&self) -> Result<Status, Error> {
        loop {
            match self.status().await {
                Ok(status) if status.settled => return Ok(status),
                Err(error) if !error.is_transient() => return Err(error),
                _ => tokio::time::sleep(SETTLE_POLL).await,
            }
        }
    }

    /// Asks the controller where a key is served. In a named map the key is a shard's name.
    /// A [`Router`] knows without asking.
    pub async fn locate(&self, key: impl AsRef<[u8]>) -> Result<Location, Error> {
        self.client
            .call(v1::LocateRequest { map: self.name.clone(), key: key.as_ref().to_vec().into() })
            .await
    }

    /// The reports that workers have published since the call that returned `cursor`. Start with 0, which gives them
    /// all. If there are none, it waits up to 30 seconds for one.
    pub async fn reports(&self, cursor: u64) -> Result<Reports, Error> {
        let wait_ms = REPORTS_WAIT.as_millis() as u64;
        let request = v1::ReportsRequest { map: self.name.clone(), cursor, wait_ms };
        Reports::from_wire(self.client.transport().poll(request, REPORTS_WAIT).await?)
    }

    /// Loads the map's routes, and keeps them up to date.
    pub async fn router(&self) -> Result<Router, Error> {
        Router::start(self.client.clone(), self.name.clone()).await
    }
}
