//! Uses every public item of release 0.1's Rust client. Never change this file: it stands for users' programs.
//!
//! `cargo xtask upgrade` compiles it against that release and against today's code, and runs both against today's
//! servers. Its arguments are the controller's endpoints, and a prefix for the names of the maps that it creates.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use shardwright_client::{testing::TestController, *};

fn exhaustive(mode: Mode, step: Step, place: Place, health: Health) -> [u8; 4] {
    let mode = match mode {
        Mode::Table => 0,
        Mode::Leased => 1,
        Mode::Durable => 2,
    };
    let step = match step {
        Step::Prepare => 0,
        Step::Release => 1,
        Step::Acquire => 2,
        Step::Drop => 3,
        Step::Follow => 4,
    };
    let place = match place {
        Place::Joined => 0,
        Place::Leaving => 1,
        Place::Left => 2,
    };
    let health = match health {
        Health::Unattached => 0,
        Health::Up => 1,
        Health::Restarting => 2,
        Health::Silent => 3,
    };
    [mode, step, place, health]
}

/// Compiles only while each type has the traits that it was released with.
fn traits() {
    fn value<T: std::fmt::Debug + Clone + Eq + Send + Sync + serde::Serialize>() {}
    fn word<
        T: Copy + Ord + std::hash::Hash + std::fmt::Display + std::str::FromStr + serde::de::DeserializeOwned,
    >() {
    }
    fn handle<T: Clone + Send + Sync>() {}
    fn error<T: std::error::Error + Clone + Eq + Send + Sync>() {}
    let _ = [
        value::<Cluster>,
        value::<Config>,
        value::<Delta>,
        value::<Difference>,
        value::<Event>,
        value::<Group>,
    ];
    let _ =
        [value::<GroupStatus>, value::<Handoff>, value::<HistoryPage>, value::<Location>, value::<MapInfo>];
    let _ =
        [value::<Member>, value::<Move>, value::<Name>, value::<Order>, value::<Outcome>, value::<Status>];
    let _ = [word::<Mode>, word::<Step>, word::<Place>, word::<Health>];
    let _ = [
        handle::<Client>,
        handle::<Map>,
        handle::<Router>,
        handle::<Worker>,
        handle::<Batch>,
        handle::<Route>,
    ];
    let _ = [error::<Error>, error::<InvalidName>, error::<NotServing>];
}

fn small_types() -> Result<(), BoxError> {
    use Code::*;
    let codes =
        [Invalid, Unauthenticated, Forbidden, NotFound, Conflict, LeaseLost, VersionConflict, Compacted];
    let codes: HashSet<_> =
        codes.into_iter().chain([TooLarge, Overloaded, Unavailable, Unknown]).map(Code::as_str).collect();
    assert!(codes.len() == 12 && codes.contains("version_conflict"));
    assert_eq!(exhaustive("Durable".parse()?, Step::Drop, Place::Left, Health::Silent), [2, 3, 2, 3]);
    assert_ne!(NotServing::NotHeld, NotServing::LeaseLapsed);
    assert_eq!(shard_of_key(b"user:42", 10), 9);

    let name: Name = "a".parse()?;
    assert_eq!((name.as_str(), name.len(), name.to_string()), ("a", 1, "a".to_owned()));
    assert_eq!(Name::try_from("a".to_owned())?, name);
    let _: InvalidName = Name::new("no spaces").unwrap_err();
    let Move { shard, from, to } = Move { shard: 1, from: None, to: Some(name) };
    assert!(shard == 1 && from < to && Delta::default().is_empty());
    let Group { servers, weight, .. } = Group::default();
    assert!(servers.is_empty() && weight == 1);
    let builder: ClientBuilder = Client::builder(["127.0.0.1:1"]).token("secret").tls_ca("missing.pem");
    assert_eq!(builder.build().unwrap_err().code, Invalid);
    Ok(())
}

async fn configs(client: &Client, name: &str) -> Result<(), BoxError> {
    let MapInfo { generation, shards, mode, .. } =
        client.create_map(NewMap::new(name, 4, Mode::Table)).await?;
    let map: Map = client.map(name);
    assert_eq!((map.name(), shards, mode), (name, 4, Mode::Table));
    let mut watch: Watch = map.watch(None).await?;
    let mut router: Router = map.router().await?;

    let Outcome { version, changed, delta, ignored, generation: same, .. } =
        map.join([("a", Group::new(["s:1"])), ("b", Group::default().with_weight(1))]).await?;
    let Delta { joined, updated, left, moves, pinned, unpinned, .. } = delta;
    assert_eq!((version, changed, same, joined.len(), moves.len()), (1, true, generation, 2, 4));
    assert_eq!(ignored.len() + updated.len() + left.len() + pinned.len() + unpinned.len(), 0);
    let Event { version, generation: _, unix_millis, actor, reason, delta: _, .. } = watch.next().await?;
    assert!(version == 1 && unix_millis > 0 && actor == "tester" && reason.is_empty());
    while router.version() < 1 {
        router.changed().await;
    }
    let Route { shard, holder, epoch, servers, .. } = router.route("bar");
    let servers: Arc<[String]> = servers;
    assert_eq!(router.route_shard(shard).holder, holder);
    assert_eq!((router.shard_count(), epoch, &servers[..]), (4, 0, &["s:1".to_owned()][..]));
    let Location { shard: located, holder: same, epoch: _, servers: _, .. } = map.locate("bar").await?;
    assert_eq!((located, same), (shard, holder));

    let batch = Batch::new().join("c", Group::default()).leave("b").move_shard(1, "c").pin(0, "a").unpin(3);
    let batch = batch.update("a", Some(vec!["s:2".to_owned()]), Some(2)).rebalance();
    let batch = batch.if_version(1).if_generation(generation).reason("why").strict();
    assert_eq!(map.plan(batch.clone()).await?, map.apply(batch.clone()).await?);
    let refusal: Error = map.apply(batch).await.unwrap_err();
    assert!(!refusal.is_outcome_unknown() && refusal.help.is_some() && refusal.message.contains("version 2"));
    map.move_shard(2, "a").await?;
    map.leave(["c"]).await?;
    map.apply(Batch::default().revert(1)).await?;
    assert_eq!(map.resume_watch(1, generation).await?.next().await?.reason, "why");

    let config = map.query().await?;
    assert_eq!(serde_json::from_str::<Config>(&serde_json::to_string(&config)?)?, config);
    let Config { version, generation: _, shards, groups, pins, .. } = config.clone();
    let _: (BTreeMap<Name, Group>, Vec<u32>) = (groups, pins);
    assert_eq!(map.query_version(1).await?.shards, shards);
    let Difference { from, to, delta, .. } = map.diff(1, version).await?;
    assert!(from < to && delta.is_empty());
    let HistoryPage { events, next, .. } = map.history(None, None).await?;
    assert_eq!((events.len() as u64, next), (version, None));
    assert_eq!(map.compact(2).await?.oldest_version, 2);
    assert!(client.maps().await?.contains(&map.info().await?));
    map.delete().await?;
    assert_eq!(client.create_map(NewMap::new(name, 4, Mode::Table).adopt(&config)).await?.version, 1);
    Ok(())
}

/// Has only the methods that a service must have.
struct Minimal;

impl Shards for Minimal {
    async fn acquire(&self, _: &Order) -> Result<(), BoxError> {
        Ok(())
    }

    async fn release(&self, _: &Order) -> Result<(), BoxError> {
        Ok(())
    }
}

struct Full;

fn expect(expected: Step, order: &Order) -> Result<(), BoxError> {
    let Order { group, shard, epoch, step, peer, servers, .. } = order;
    let is_right = *step == expected && **group == *"a" && *shard < 2 && *epoch > 0;
    if is_right && (peer.is_some() || servers.is_empty()) { Ok(()) } else { std::process::exit(1) }
}

impl Shards for Full {
    async fn prepare(&self, order: &Order) -> Result<(), BoxError> {
        expect(Step::Prepare, order)
    }

    async fn acquire(&self, order: &Order) -> Result<(), BoxError> {
        expect(Step::Acquire, order)
    }

    async fn release(&self, order: &Order) -> Result<(), BoxError> {
        expect(Step::Release, order)
    }

    async fn drop_shard(&self, order: &Order) -> Result<(), BoxError> {
        expect(Step::Drop, order)
    }
}

async fn until(map: &Map, holds: impl Fn(&Status) -> bool) -> Result<Status, BoxError> {
    loop {
        match map.status().await? {
            status if holds(&status) => return Ok(status),
            _ => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    }
}

async fn workers(client: &Client, name: &str) -> Result<(), BoxError> {
    let minute = Duration::from_secs(60);
    let settings =
        MapSettings::new().lease(minute).grace(minute).release_timeout(minute).min_groups(1).max_handoffs(3);
    let info = client.create_map(NewMap::new(name, 2, Mode::Leased).settings(settings.paused(true))).await?;
    let MapInfo {
        name: _,
        id,
        revision,
        lease_ms,
        grace_ms,
        release_timeout_ms,
        min_groups,
        max_handoffs,
        paused,
        ..
    } = info;
    assert_eq!([lease_ms, grace_ms, release_timeout_ms], [60_000; 3]);
    assert!(id > 0 && revision > 0 && min_groups == 1 && max_handoffs == 3 && paused);

    let map = client.map(name);
    let builder: WorkerBuilder =
        Worker::builder(map.clone(), "a").servers(["a:1"]).weight(1).identity("disk");
    let a = builder.prepare_timeout(minute).step_timeout(minute).start(Full).await?;
    until(&map, |status| status.settled && status.groups.len() == 1).await?;
    let guard: Guard = a.guard_key("bar")?;
    assert_eq!(a.guard(guard.shard())?.epoch(), guard.epoch());
    drop(guard);

    let b = Worker::builder(map.clone(), "b").start(Minimal).await?;
    let status = until(&map, |status| !status.handoffs.is_empty()).await?;
    let Status {
        map: _, settled, verdict, holders, unsettled, groups, handoffs, in_flight, unserved, ..
    } = status;
    assert!(
        !settled
            && !verdict.is_empty()
            && holders.len() == 2
            && unsettled == [1]
            && in_flight + unserved == 0
    );
    let GroupStatus {
        name, servers, weight, place, health, target, held, orders, unfinished, report, ..
    } = &groups[0];
    assert_eq!((name.as_str(), servers.len(), *place, *health), ("a", 1, Place::Joined, Health::Up));
    assert!([*weight, *target, *held, *orders, *unfinished] == [1, 1, 2, 0, 2] && report.is_null());
    let Handoff { shard, from, to, step, epoch, age_ms, waits_on, waits_for, error, .. } = &handoffs[0];
    assert!(*shard == 1 && from < to && step.is_none() && epoch + age_ms == 0);
    assert!(waits_on.is_none() && waits_for.contains("resume") && error.is_none());

    map.configure(MapSettings::default().paused(false)).await?;
    map.settled().await?;
    assert_eq!(a.guard(1).unwrap_err(), NotServing::NotHeld);
    a.leave().await?;
    a.stopped().await?;
    Ok(b.restart().await?)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, endpoints, prefix] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: released_api ENDPOINTS PREFIX".into());
    };
    traits();
    small_types()?;
    let client =
        Client::builder(endpoints.split(',')).timeout(Duration::from_secs(60)).user("tester").build()?;
    let Cluster { id, leader, term, cluster_id, members, .. } = client.cluster().await?;
    let Member { id: _, address, voter, reachable: _, lag: _, .. } = &members[0];
    assert!(
        id > 0 && leader.is_some() && term > 0 && !cluster_id.is_empty() && *voter && !address.is_empty()
    );
    let both = async {
        configs(&client, &format!("{prefix}-table")).await?;
        workers(&client, &format!("{prefix}-leased")).await?;
        client.map(format!("{prefix}-leased")).leave(["b"]).await?;
        Ok::<_, BoxError>(())
    };
    tokio::time::timeout(Duration::from_secs(120), both).await??;

    let controller = TestController::start().await?;
    assert_eq!(controller.client().maps().await?, Client::new([controller.address()])?.maps().await?);
    Ok(())
}
