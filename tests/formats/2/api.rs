//! Uses every public item that release 0.2 added to the Rust client. Never change this file: it stands for users'
//! programs.

use std::{collections::BTreeMap, path::Path, time::Duration};

use shardwright_client::*;

struct Warm;

impl Shards for Warm {
    async fn acquire(&self, Order { name, .. }: &Order) -> Result<(), BoxError> {
        name.as_ref().map(drop).ok_or("the shard has no name".into())
    }

    async fn release(&self, _: &Order) -> Result<(), BoxError> {
        Ok(())
    }

    fn follows(&self) -> bool {
        true
    }

    async fn follow(&self, order: &Follow) -> Result<(), BoxError> {
        let Follow { shard: _, name: _, epoch: _, primary: _, servers: _, .. } = order;
        Ok(())
    }

    async fn unfollow(&self, _: &Follow) -> Result<(), BoxError> {
        Ok(())
    }

    fn work_done(&self) -> Option<BTreeMap<u32, u64>> {
        Some(BTreeMap::new())
    }
}

/// Compiles only while each type has the traits and the fields that it was released with.
fn types() {
    fn value<T: std::fmt::Debug + Clone + Eq + Send + Sync + serde::Serialize>(_: fn(T)) {}
    value(|_: Balance| _ = [Balance::Count, Balance::Load]);
    value(|BusyShard { shard: _, group: _, load: _, hot: _, .. }| ());
    value(|Cluster { level: _, time_ahead_ms: _, .. }| ());
    value(|Config { standbys: _, standby_count: _, names: _, .. }| ());
    value(|Delta { standbys: _, standby_count: _, added: _, removed: _, names: _, .. }| ());
    value(|Failing { shard: _, group: _, error: _, parked: _, retry_in_ms: _, .. }| ());
    value(|Group { zone: _, away: _, .. }| ());
    value(|GroupStatus { damped_for_ms: _, zone: _, away: _, standbys: _, ready_standbys: _, .. }| ());
    value(|GroupStatus { cold: _, permit_for_ms: _, load: _, load_share: _, .. }| ());
    value(|Handoff { stuck: _, .. }| ());
    value(|LoadChange { before: _, after: _, .. }| ());
    value(|Location { name: _, standbys: _, .. }| ());
    value(
        |MapInfo {
             keep_serving: _,
             standbys: _,
             named: _,
             balance: _,
             min_load: _,
             load_window_ms: _,
             ..
         }| (),
    );
    value(|MapSummary { map: _, healthy: _, settled: _, verdict: _, group_count: _, .. }| ());
    value(|MapSummary { unsettled_count: _, failing_count: _, unserved: _, store_groups: _, .. }| ());
    value(|Member { disk_nearly_full: _, clock_skew_ms: _, .. }| ());
    value(|NodeRelease { id: _, address: _, release: _, max_level: _, error: _, .. }| ());
    value(|Outcome { loads: _, warnings: _, .. }| ());
    value(|Overview { healthy: _, controller: _, maps: _, problems: _, .. }| ());
    value(|Permit { granted: _, shards: _, holders: _, verdict: _, .. }| ());
    value(|Problem { map: _, unhealthy: _, text: _, age_ms: _, advice: _, command: _, .. }| ());
    value(|Reports { reports: _, cursor: _, .. }| ());
    value(|Retried { was_parked: _, .. }| ());
    value(|StandbyChange { shard: _, from: _, to: _, .. }| ());
    value(|Status { feature_level: _, healthy: _, failing: _, standbys: _, short: _, one_zone: _, .. }| ());
    value(|Status { names: _, busiest: _, loads: _, .. }| ());
    value(|StoreGroup { name: _, health: _, shards: _, nodes: _, level: _, .. }| ());
    value(|StoreNode { id: _, address: _, redis: _, leader: _, up: _, disk_nearly_full: _, .. }| ());
    value(|Upgrade { level: _, nodes: _, .. }| ());
}

async fn until(map: &Map, holds: impl Fn(&Status) -> bool) -> Result<(), Error> {
    while !holds(&map.status().await?) {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}

async fn names(client: &Client) -> Result<(), BoxError> {
    let settings =
        MapSettings::new().balance(Balance::Load).min_load(10).load_window(Duration::from_secs(600));
    client.create_map(NewMap::named("table", Mode::Table).settings(settings)).await?;
    let map = client.map("table");
    map.join([("a", Group::default().in_zone(Name::new("x")?)), ("b", Group::default())]).await?;
    map.apply(Batch::new().update_with_zone("b", None, None, Some("y".to_owned())).standbys(1)).await?;
    let delta = map.apply(Batch::new().add_shards(["acme", "globex"], Some("a"))).await?.delta;
    assert!(delta.name_of(0).is_some() && delta.copies_made().count() > 0);
    map.apply(Batch::new().move_named("acme", "b", true)).await?;
    map.apply(Batch::new().unpin_named("acme")).await?;
    map.report_loads([(0, 100)]).await?;
    map.apply(Batch::new().remove_shards(["globex"]).accept_data_loss()).await?;

    let router = map.router().await?;
    let Route { name, shard, .. } = router.try_route("acme")?;
    assert!(name.as_deref() == Some("acme") && router.try_route("globex").is_err());
    let Standby { group, zone, servers, .. } = &router.standbys(shard, Some("x"))[0];
    assert!(**group == *"a" && zone.as_deref() == Some("x") && servers.is_empty());
    Ok(())
}

async fn workers(client: &Client) -> Result<(), BoxError> {
    let settings = MapSettings::new().standbys(1).keep_serving(true);
    let info = client.create_map(NewMap::named("leased", Mode::Leased).settings(settings)).await?;
    let map = client.map("leased");
    let start = |group| Worker::builder(map.clone(), group).zone(group).map_id(info.id).start(Warm);
    let (a, _b) = (start("a").await?, start("b").await?);
    until(&map, |status| status.groups.iter().filter(|it| it.place == Place::Joined).count() == 2).await?;
    map.apply(Batch::new().add_shards(["acme"], Some("a"))).await?;
    until(&map, |status| status.settled && status.short.is_empty() && a.guard_key("acme").is_ok()).await?;

    assert!(map.permit("a", Duration::from_secs(60)).await?.granted);
    assert!(!map.permit("b", Duration::from_secs(60)).await?.granted);
    map.cancel_permit("a").await?;
    until(&map, |status| status.settled && a.guard_key("acme").is_ok()).await?;
    a.report_failure(0, "broken");
    a.renew_now();
    until(&map, |status| !status.failing.is_empty()).await?;
    a.clear_failure(0);
    assert!(a.since_renewal().is_some() && !map.retry(0).await?.was_parked);
    map.reports(0).await?;
    Ok(())
}

pub async fn run(address: &str, token_file: &Path) -> Result<(), BoxError> {
    types();
    let client =
        Client::builder([address]).timeout(Duration::from_secs(60)).token_file(token_file).build()?;
    assert!(client.finish_upgrade().await?.level >= 2 && client.upgrade_status().await?.nodes.len() == 1);
    assert_eq!(client.reset_clock().await?.time_ahead_ms, 0);
    let both = async { names(&client).await.and(workers(&client).await) };
    tokio::time::timeout(Duration::from_secs(120), both).await??;
    assert_eq!(client.overview().await?.maps.len(), client.maps().await?.len());
    Ok(())
}
