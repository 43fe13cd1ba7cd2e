//! Named shards that come and go under faults, and balancing by load.

use std::{collections::BTreeSet, time::Duration};

use shardwright_client::{Balance, Batch, Code, Group, Map, MapSettings, Mode, NewMap, Step};
use shardwright_sim::{Cluster, Workers, simulate};
use shardwright_testkit::eventually;

use crate::sleep_ms;

const WINDOW_MS: u64 = 12_000;

fn by_load() -> MapSettings {
    MapSettings::new().balance(Balance::Load).load_window(Duration::from_millis(WINDOW_MS))
}

async fn loads(map: &Map) -> Vec<u64> {
    map.status().await.unwrap().groups.iter().map(|group| group.load.unwrap_or(0)).collect()
}

#[test]
fn a_new_leader_waits_for_a_whole_window_and_joins_and_leaves_go_by_load() {
    simulate(1, async |world| {
        let cluster = Cluster::start(&world, 3).await;
        cluster
            .client
            .create_map(NewMap::new("m", 8, Mode::Table).settings(by_load().min_load(100)))
            .await
            .unwrap();
        let map = cluster.client.map("m");
        map.join([("a", Group::default()), ("b", Group::default())]).await.unwrap();
        let report =
            async || map.report_loads((0..).zip([400, 300, 200, 100, 50, 50, 50, 50])).await.unwrap();
        report().await;
        sleep_ms(WINDOW_MS - 1500).await;
        cluster.crash(&cluster.leader("c").await);
        report().await;
        sleep_ms(WINDOW_MS - 500).await;
        assert_eq!(loads(&map).await, [1000, 200]);
        let preview = map.plan(Batch::new().rebalance()).await.unwrap();
        assert!(preview.loads.values().map(|it| (it.before, it.after)).eq([(1000, 600), (200, 600)]));

        sleep_ms(2000).await;
        assert_eq!(loads(&map).await, [600, 600]);
        let event = &map.history(None, None).await.unwrap().events[0];
        assert!(
            event.delta.moves == preview.delta.moves && event.reason.contains("a had load 1000"),
            "{event:?}"
        );
        map.join([("c", Group::default())]).await.unwrap();
        assert_eq!(loads(&map).await, [400; 3]);
        let version = map.leave(["a"]).await.unwrap().version;
        assert_eq!(loads(&map).await, [600; 2]);
        sleep_ms(3 * WINDOW_MS).await;
        assert_eq!(map.info().await.unwrap().version, version);
        report().await;
        map.apply(Batch::new().revert(1)).await.unwrap();
        assert_eq!(loads(&map).await, [1000, 200]);
    });
}

#[test]
fn workers_count_their_guards_and_an_expiry_keeps_the_balance() {
    simulate(2, async |world| {
        let cluster = Cluster::start(&world, 1).await;
        let workers = Workers::new(&cluster, 9, Mode::Leased, by_load().paused(true).min_groups(3)).await;
        let mut all = Vec::new();
        for group in ["a", "b", "c"] {
            all.push(workers.start(group).await);
        }
        workers.settled(&["a", "b", "c"]).await;
        workers.map.configure(MapSettings::new().min_groups(0)).await.unwrap();
        let on_a: Vec<_> = (0..9).filter(|&shard| all[0].1.guard(shard).is_ok()).collect();
        let traffic = async {
            loop {
                for (_, worker) in all.iter().filter(|(process, _)| !process.is_dead()) {
                    on_a.iter().for_each(|&shard| (0..200).for_each(|_| drop(worker.guard(shard))));
                }
                sleep_ms(20).await;
            }
        };
        let checks = async {
            let busy_shards = async || {
                let holders = workers.map.status().await.unwrap().holders;
                BTreeSet::from_iter(on_a.iter().map(|&shard| holders[shard as usize].clone())).len()
            };
            sleep_ms(2 * WINDOW_MS).await;
            assert!(busy_shards().await == 1 && loads(&workers.map).await[0] > 30_000);
            workers.map.configure(MapSettings::new().paused(false)).await.unwrap();
            eventually("the busy shards are spread", async || (busy_shards().await == 3).then_some(())).await;
            all[2].0.kill();
            workers.settled(&["a", "b"]).await;
            assert_eq!(busy_shards().await, 2);
        };
        tokio::select! {
            biased;
            () = checks => {}
            never = traffic => never,
        }
    });
}

#[test]
fn names_come_and_go_through_crashes_and_each_is_served_by_one_worker() {
    for (seed, mode) in [Mode::Leased, Mode::Durable, Mode::Leased, Mode::Durable].into_iter().enumerate() {
        simulate(seed as u64, async |world| {
            let cluster = Cluster::start(&world, 3).await;
            let settings = MapSettings::new().standbys(u32::from(seed == 2));
            let workers =
                Workers::named(&cluster, 30, mode, settings).await.following(Duration::from_millis(50));
            let groups = ["a", "b", "c"];
            let mut all = Vec::new();
            for group in groups {
                all.push(workers.start(group).await);
            }
            if mode == Mode::Durable {
                workers.map.join(groups.map(|group| (group, Group::default()))).await.unwrap();
            }
            let router = workers.map.router().await.unwrap();
            let tenants = || (0..6).map(|number| format!("t{number}"));
            let mut present = BTreeSet::new();
            for round in 0..40 {
                let tenant = world.choose(&tenants().collect::<Vec<_>>());
                let batch = match present.remove(&tenant) {
                    true => Batch::new().remove_shards([&tenant]).accept_data_loss(),
                    false => Batch::new().add_shards(present.insert(tenant.clone()).then_some(tenant), None),
                };
                assert!(workers.map.apply(batch).await.unwrap().changed);
                if round % 10 == 3 {
                    let victim = world.pick(0..3);
                    all[victim].0.kill();
                    all[victim] = workers.start(groups[victim]).await;
                } else if round == 20 {
                    cluster.crash(&cluster.leader("c").await);
                }
                sleep_ms(world.pick(0..200)).await;
            }
            workers.settled(&groups).await;
            sleep_ms(2000).await;
            for tenant in tenants() {
                let servers =
                    groups.iter().zip(&all).filter(|(_, (_, worker))| worker.guard_key(&tenant).is_ok());
                let servers: Vec<_> = servers.map(|(group, _)| group.to_string()).collect();
                match router.try_route(&tenant) {
                    Ok(route) => {
                        assert!(present.contains(&tenant) && servers == [route.holder.unwrap().to_string()])
                    }
                    Err(error) => assert!(
                        error.code == Code::NotFound && servers.is_empty() && !present.contains(&tenant)
                    ),
                }
            }
            let begun = workers.service.begun.lock();
            assert!(
                begun.iter().all(|order| order.name.is_some())
                    && begun.iter().any(|order| order.step == Step::Drop)
            );
        });
    }
}

#[test]
fn new_names_go_where_there_is_little_load_and_inherit_nothing_from_their_numbers() {
    simulate(3, async |world| {
        let cluster = Cluster::start(&world, 1).await;
        cluster
            .client
            .create_map(NewMap::named("m", Mode::Table).settings(by_load().paused(true)))
            .await
            .unwrap();
        let map = cluster.client.map("m");
        map.join(["a", "b", "c"].map(|group| (group, Group::default()))).await.unwrap();
        let names = |prefix: &'static str, count| (0..count).map(move |number| format!("{prefix}{number}"));
        for (group, count) in [("a", 1), ("b", 10), ("c", 10)] {
            map.apply(Batch::new().add_shards(names(group, count), Some(group))).await.unwrap();
        }
        map.report_loads((0..21).map(|shard| (shard, if shard == 0 { 9000 } else { 230 }))).await.unwrap();
        map.apply(Batch::new().add_shards(names("new", 9), None)).await.unwrap();
        assert_eq!(map.status().await.unwrap().groups[0].target, 1);

        map.apply(Batch::new().remove_shards(["a0"])).await.unwrap();
        let version = map.apply(Batch::new().add_shards(["heir"], None)).await.unwrap().version;
        assert_eq!(map.status().await.unwrap().loads[0], 0);
        let history = map.history(None, Some(0)).await.unwrap().events;
        assert_eq!(Vec::from_iter(history.iter().map(|it| it.version)), [version]);
    });
}
