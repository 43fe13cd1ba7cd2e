//! Every map's health and every cluster's nodes, in one reply.

use shardwright_host::blocking;
use shardwright_proto::{
    access::{Caller, Need},
    v1,
};
use shardwright_replica::{MAX_SKEW_MS, api};

use super::{
    dispatch::{Handle, Service},
    health::assess,
};
use crate::{
    failure::{Failure, Result},
    machine::Map,
};

impl Handle for v1::OverviewRequest {
    fn need(&self) -> Need<'_> {
        Need::AnyToken
    }

    async fn answer(&self, service: &Service, caller: &Caller) -> Result<v1::Overview> {
        let snapshot = service.state.read().await?;
        let now = service.node().now().max(snapshot.unix_millis);
        let readable = snapshot.state.maps.values().filter(|map| caller.may_read(&map.name));
        let maps: Vec<_> = blocking(|| readable.map(|map| summarize(service, map, now)).collect());
        let controller = describe(service, caller);
        // A group with no shards may have been stopped on purpose.
        let store_groups = maps.iter().flat_map(|map| &map.store_groups).filter(|group| group.shards > 0);
        let healthy = maps.iter().all(|map| map.healthy)
            && store_groups.flat_map(|group| &group.nodes).all(|node| node.up && !node.disk_nearly_full)
            && controller.as_ref().is_none_or(is_healthy);
        Ok(v1::Overview { healthy, controller, maps })
    }

    /// With no leader, a node says what it knows.
    fn amend(service: &Service, caller: &Caller, answer: Result<v1::Overview>) -> Result<v1::Overview> {
        match (answer, describe(service, caller)) {
            (Err(Failure::NotLeader), controller @ Some(_)) => {
                Ok(v1::Overview { controller, ..Default::default() })
            }
            (answer, _) => answer,
        }
    }
}

fn describe(service: &Service, caller: &Caller) -> Option<v1::Cluster> {
    caller.authorize(Need::ReadCluster).ok().map(|()| api::describe(service.node()))
}

fn is_healthy(cluster: &v1::Cluster) -> bool {
    let is_well = |it: &v1::Member| {
        it.reachable() && !it.disk_nearly_full && it.clock_skew_ms().unsigned_abs() <= MAX_SKEW_MS
    };
    cluster.members.iter().all(is_well) && cluster.time_ahead_ms <= MAX_SKEW_MS
}

fn summarize(service: &Service, map: &Map, now: u64) -> v1::MapSummary {
    let health = assess(map, &service.leases, now);
    v1::MapSummary {
        map: Some(map.info.clone()),
        healthy: health.healthy,
        settled: health.unsettled == 0,
        verdict: health.verdict,
        group_count: map.config.group_count() as u32,
        unsettled_count: health.unsettled,
        failing_count: health.failing.len() as u32,
        unserved: health.unserved,
        store_groups: health.store_groups,
    }
}
