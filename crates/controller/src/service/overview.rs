//! Every map's health and every cluster's nodes, in one reply.

use std::{sync::Arc, time::Duration};

use shardwright_host::blocking;
use shardwright_proto::{
    access::{Caller, Need},
    v1,
};
use shardwright_replica::api;
use tokio::time::sleep;

use super::dispatch::{Handle, Service, needs};
use crate::{
    failure::{Failure, Result},
    state::Map,
    view::{
        MapView,
        problems::{self, Problem},
    },
};

const SURVEY_INTERVAL: Duration = Duration::from_secs(5);

impl Handle for v1::OverviewRequest {
    needs!(AnyToken);

    async fn answer(&self, service: &Service, caller: &Caller) -> Result<v1::Overview> {
        service.state.read().await?;
        Ok(blocking(|| overview(service, describe(service, caller), |map| caller.may_read(&map.name))))
    }

    /// With no leader, a node says what it knows.
    fn amend(service: &Service, caller: &Caller, answer: Result<v1::Overview>) -> Result<v1::Overview> {
        match (answer, describe(service, caller)) {
            (Err(Failure::NotLeader), Some(controller)) => Ok(leaderless(service, controller)),
            (answer, _) => answer,
        }
    }
}

/// Looks for problems while nobody asks, so that each is known to have lasted as long as it has. It never returns.
pub(crate) async fn survey(service: Arc<Service>) {
    loop {
        sleep(SURVEY_INTERVAL).await;
        let controller = api::describe(service.node());
        service.onsets.record(&match controller.leader {
            Some(id) if id == controller.id => blocking(|| inspect(&service, Some(&controller), |_| true).1),
            Some(_) => Vec::new(),
            None => problems::of_controller(&controller, false, service.node().now()),
        });
    }
}

fn describe(service: &Service, caller: &Caller) -> Option<v1::Cluster> {
    caller.authorize(Need::ReadCluster).ok().map(|()| api::describe(service.node()))
}

fn leaderless(service: &Service, controller: v1::Cluster) -> v1::Overview {
    let problems = service.onsets.date(problems::of_controller(&controller, false, service.node().now()));
    v1::Overview { healthy: false, controller: Some(controller), maps: Vec::new(), problems }
}

fn overview(
    service: &Service,
    controller: Option<v1::Cluster>,
    is_wanted: impl Fn(&Map) -> bool,
) -> v1::Overview {
    let (maps, problems) = inspect(service, controller.as_ref(), is_wanted);
    let problems = service.onsets.date(problems);
    v1::Overview { healthy: !problems.iter().any(|it| it.unhealthy), controller, maps, problems }
}

fn inspect(
    service: &Service,
    controller: Option<&v1::Cluster>,
    is_wanted: impl Fn(&Map) -> bool,
) -> (Vec<v1::MapSummary>, Vec<Problem>) {
    let snapshot = service.state.local();
    let mut problems =
        controller.map(|it| problems::of_controller(it, true, service.node().now())).unwrap_or_default();
    let wanted = snapshot.state.maps.values().filter(|map| is_wanted(map));
    (wanted.map(|map| summarize(service, map, &mut problems)).collect(), problems)
}

fn summarize(service: &Service, map: &Map, problems: &mut Vec<Problem>) -> v1::MapSummary {
    let health = MapView::of(map, &service.state.heard(Some(map)));
    problems.extend(health.problems);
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
