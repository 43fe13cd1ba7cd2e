//! Maps that grow while they are served. Ownership is checked by key throughout.

use std::{cell::Cell, collections::BTreeSet, time::Duration};

use futures::future::{join, join_all};
use shardwright_client::{Batch, Group, Map, MapSettings, Mode, NewMap, Step, shard_of_key};
use shardwright_host::Bug;
use shardwright_sim::{Cluster, Faults, Hardware, Workers, World, catch, simulate};
use shardwright_testkit::eventually;

use crate::{hand_off, sleep_ms, waiting};

const ROUGH: Faults = Faults { loss: 0.02, duplication: 0.02, delay: Duration::from_millis(15) };

/// It is refused while a group has yet to finish the last growth.
async fn grow(map: &Map, shards: u32) {
    eventually("the map grows", async || map.apply(Batch::new().grow(shards)).await.ok()).await;
}

async fn restart_leader(cluster: &Cluster, group: &str) {
    cluster.restart(&cluster.leader(group).await).await;
}

/// Grows a map twice, each time amid hand-offs and one other fault.
async fn grow_under_faults(world: &World, mode: Mode, standbys: u32) {
    let cluster = Cluster::start(world, 3).await;
    let workers = Workers::growing(&cluster, [3, 24], mode, MapSettings::new().standbys(standbys)).await;
    let workers = if standbys > 0 { workers.following(Duration::from_millis(30)) } else { workers };
    let names = ["a", "b", "d"];
    let mut started = join_all(names.map(|name| workers.start(name))).await;
    if mode == Mode::Durable {
        workers.map.join(names.map(|name| (name, Group::default()))).await.unwrap();
    }
    workers.settled(&names).await;
    world.set_faults(ROUGH);
    for shards in [6, 24] {
        let moves = (0..3).fold(Batch::new(), |batch, shard| batch.move_shard(shard, world.choose(&names)));
        workers.map.apply(moves).await.ok();
        let victim = world.pick(0..3);
        let fault = async {
            sleep_ms(world.pick(0..150)).await;
            match world.pick(0..4) {
                0 => restart_leader(&cluster, "c").await,
                1 => started[victim].0.pause(),
                2 => cluster.names("c").iter().for_each(|node| world.separate(node, names[victim])),
                _ => started[victim].0.kill(),
            }
        };
        let growing = async {
            sleep_ms(world.pick(0..150)).await;
            grow(&workers.map, shards).await;
            let moves =
                (0..shards).fold(Batch::new(), |it, shard| it.move_shard(shard, names[shard as usize % 3]));
            workers.map.apply(moves).await.ok();
        };
        join(fault, growing).await;
        sleep_ms(world.pick(0..4000)).await;
        world.heal();
        started[victim].0.resume();
        if started[victim].0.is_dead() {
            started[victim] = workers.start(names[victim]).await;
        }
    }
    world.set_faults(Faults::default());
    workers.settled(&names).await;
    assert_eq!(workers.admitting().iter().flatten().count(), 24);
    cluster.assert_replicas_agree("c").await;
}

#[test]
fn leased_and_durable_maps_grow_under_faults() {
    for seed in 0..9 {
        let (mode, standbys) = [(Mode::Leased, 0), (Mode::Leased, 1), (Mode::Durable, 0)][seed as usize % 3];
        simulate(seed, async |world| grow_under_faults(&world, mode, standbys).await);
    }
}

/// A holder that is paused has not heard of the growth, and still admits its parent's keys.
async fn move_a_child_of_a_paused_holder(world: World) {
    let cluster = Cluster::start(&world, 3).await;
    let workers = Workers::growing(&cluster, [2, 4], Mode::Leased, MapSettings::new()).await;
    let (_b, a) = (workers.start("b").await, workers.start("a").await);
    workers.settled(&["a", "b"]).await;
    workers.map.apply(Batch::new().move_shard(0, "a").move_shard(1, "b")).await.unwrap();
    workers.settled(&["a", "b"]).await;
    a.0.pause();
    grow(&workers.map, 4).await;
    workers.map.apply(Batch::new().move_shard(1, "b")).await.unwrap();
    sleep_ms(500).await;
    let keys = workers.admitting();
    assert_eq!([&keys[0], &keys[1]].map(|it| it.as_ref().unwrap().0.as_str()), ["a", "a"]);
    a.0.resume();
    workers.settled(&["a", "b"]).await;
}

#[test]
fn a_child_stays_with_a_holder_that_has_not_heard_of_the_growth() {
    simulate(1, move_a_child_of_a_paused_holder);
}

#[test]
fn the_check_by_key_catches_a_child_that_is_served_beside_its_parent() {
    Bug::plant(Some(Bug::ServeParentAfterGrowth));
    let failure = catch(|| simulate(1, move_a_child_of_a_paused_holder)).unwrap_err();
    assert!(failure.contains("violation of one owner"), "{failure}");
}

#[test]
fn each_child_is_acquired_once_with_its_parent_and_a_worker_that_cannot_grow_blocks_it() {
    simulate(2, async |world| {
        let cluster = Cluster::start(&world, 3).await;
        let workers = Workers::growing(&cluster, [2, 6], Mode::Leased, MapSettings::new()).await;
        *workers.service.cannot_grow.lock() = "old".to_owned();
        let (_a, old) = (workers.start("a").await, workers.start("old").await);
        workers.settled(&["a", "old"]).await;
        let refusal = workers.map.apply(Batch::new().grow(6)).await.unwrap_err().message;
        assert!(refusal.contains("cannot divide a shard: old"), "{refusal}");
        old.1.leave().await.unwrap();
        workers.settled(&["a"]).await;

        workers.service.begun.lock().clear();
        grow(&workers.map, 6).await;
        workers.settled(&["a"]).await;
        let begun = std::mem::take(&mut *workers.service.begun.lock());
        let told: BTreeSet<_> = begun.iter().map(|it| (it.step, it.shard, it.parent, it.shards)).collect();
        assert_eq!(told, (0..6).map(|child| (Step::Acquire, child, Some(child / 3), Some(6))).collect());
        workers.start("b").await;
        workers.settled(&["a", "b"]).await;
        assert!(workers.service.begun.lock().iter().all(|order| order.parent.is_none()));
    });
}

#[test]
fn routers_history_and_old_versions_stay_true_across_a_growth() {
    simulate(3, async |world| {
        let cluster = Cluster::start(&world, 3).await;
        cluster.client.create_map(NewMap::new("t", 4, Mode::Table)).await.unwrap();
        let map = cluster.client.map("t");
        map.join(["a", "b"].map(|name| (name, Group::default()))).await.unwrap();
        map.move_shard(1, "b").await.unwrap();
        let mut router = map.router().await.unwrap();
        let holders = |router: &shardwright_client::Router| -> Vec<_> {
            (0..100).map(|key| router.route(key.to_string()).holder).collect()
        };
        let before = holders(&router);
        world.set_faults(ROUGH);
        join(grow(&map, 12), restart_leader(&cluster, "c")).await;
        while router.shard_count() != 12 {
            router.changed().await;
        }
        assert_eq!(holders(&router), before);
        world.set_faults(Faults::default());
        for node in cluster.names("c") {
            cluster.restart(&node).await;
        }
        assert_eq!(map.locate("k").await.unwrap().shard, shard_of_key(b"k", 12));
        assert_eq!(map.query_version(2).await.unwrap().shards.len(), 4);
        let history = map.history(None, Some(5)).await.unwrap().events;
        assert_eq!(history.iter().map(|it| it.version).collect::<Vec<_>>(), [3, 2, 1]);
        let moved: Vec<_> = map.diff(1, 3).await.unwrap().delta.moves.iter().map(|it| it.shard).collect();
        assert_eq!(moved, [3, 4, 5]);
        assert!(map.apply(Batch::new().revert(2)).await.unwrap_err().message.contains("has grown since"));
    });
}

/// Each writer appends to a list that soon needs pages of its own, and counts in a key that has a deadline.
async fn write_until(cluster: &Cluster, writer: u32, is_done: &Cell<bool>) -> u32 {
    let (mut redis, padding) = (cluster.redis(), "x".repeat(300));
    let (list, counter) = (format!("list{writer}"), format!("count{writer}"));
    redis.run(&format!("SET {counter} 0 EX 100000")).await;
    let mut round = 0;
    while !is_done.get() {
        round += 1;
        let number = round.to_string();
        let push = ["ONCE", &list, &number, "RPUSH", &list, &format!("{round}{padding}")];
        assert_eq!(redis.call_on(list.as_bytes(), &push).await.integer(), Some(round.into()));
        let count = ["ONCE", &counter, &number, "INCR", &counter];
        assert_eq!(redis.call_on(counter.as_bytes(), &count).await.integer(), Some(round.into()));
        sleep_ms(40).await;
    }
    round
}

#[test]
fn keys_whose_deadlines_were_put_off_are_counted_once_and_swept_on_time_wherever_they_move() {
    for seed in 0..3 {
        simulate(seed, async |world| {
            let cluster = Cluster::with_store(&world, 1, &[("a", 3), ("b", 3)], 1).await;
            let (map, mut redis) = (cluster.client.map("kv"), cluster.redis());
            let mut refresh = async |seconds: u32| {
                for key in (0..30).map(|number| format!("session{number}")) {
                    assert_eq!(redis.run(&format!("SET {key} v EX {seconds}")).await, "+OK");
                }
            };
            let assert_stored = async |expected: usize| {
                let mut counts = [0; 2];
                for group in ["a", "b"] {
                    let info =
                        cluster.connect(&cluster.leader(group).await).unwrap().run("INFO keyspace").await;
                    let numbers = str::from_utf8(info.bytes().unwrap()).unwrap().split(['=', ',']);
                    counts
                        .iter_mut()
                        .zip(numbers.flat_map(str::parse::<usize>))
                        .for_each(|(sum, it)| *sum += it);
                }
                assert_eq!(counts, [expected; 2], "seed {seed}: the keys, and those that expire");
            };
            refresh(100).await;
            refresh(101).await;
            grow(&map, 2).await;
            eventually("b joins", async || map.join([("b", Group::default())]).await.ok()).await;
            sleep_ms(world.pick(0..200)).await;
            restart_leader(&cluster, world.choose(&["a", "b"])).await;
            refresh(102).await;
            map.settled().await.unwrap();
            refresh(106).await;
            sleep_ms(101_000).await;
            map.apply(Batch::new().leave("a")).await.unwrap();
            map.settled().await.unwrap();
            assert_stored(30).await;
            sleep_ms(6000).await;
            assert_stored(0).await;
            cluster.assert_replicas_agree("b").await;
        });
    }
}

#[test]
fn a_store_that_grows_under_load_and_is_then_spread_loses_and_repeats_no_write() {
    const WRITERS: u32 = 12;
    for seed in 0..6 {
        simulate(seed, async |world| {
            let cluster =
                Cluster::start_on(&world, 3, Hardware { log_bytes: 1 << 20, ..Hardware::default() }).await;
            let groups = ["a", "b", "d", "e"];
            cluster.add_store(2, &[("a", 3), ("b", 1), ("d", 1), ("e", 1)], 2).await;
            cluster.forbid_double_owners();
            let (map, is_done) = (cluster.client.map("kv"), Cell::new(false));
            let operate = async {
                sleep_ms(1500).await;
                world.set_faults(ROUGH);
                map.move_shard(0, "b").await.unwrap();
                sleep_ms(world.pick(0..300)).await;
                let fault = async {
                    sleep_ms(world.pick(0..100)).await;
                    restart_leader(&cluster, world.choose(&["a", "b", "c", "d"])).await;
                };
                join(grow(&map, if seed % 2 == 0 { 64 } else { 8 }), fault).await;
                map.join(["d", "e"].map(|name| (name, Group::default()))).await.unwrap();
                sleep_ms(world.pick(0..500)).await;
                grow(&map, 64).await;
                restart_leader(&cluster, "a").await;
                world.set_faults(Faults::default());
                map.settled().await.unwrap();
                is_done.set(true);
            };
            let (rounds, ()) =
                join(join_all((0..WRITERS).map(|it| write_until(&cluster, it, &is_done))), operate).await;

            let (mut keys, mut scanned) = (0, 0);
            for group in groups {
                let mut leader = cluster.connect(&cluster.leader(group).await).unwrap();
                keys += leader.run("DBSIZE").await.integer().unwrap();
                scanned += leader.run("KEYS *").await.items().len() as i64;
            }
            assert_eq!([keys, scanned], [2 * i64::from(WRITERS); 2]);
            cluster.until_no_leftovers(&groups).await;
            let mut redis = cluster.redis();
            for (writer, rounds) in rounds.into_iter().enumerate() {
                let list = redis.run(&format!("LRANGE list{writer} 0 -1")).await;
                let numbers = list.items().iter().map(|it| str::from_utf8(it.bytes().unwrap()).unwrap());
                assert!(numbers.map(|it| it.trim_end_matches('x').parse::<u32>().unwrap()).eq(1..=rounds));
                assert!(redis.run(&format!("TTL count{writer}")).await.integer() > Some(90_000));
            }
            cluster.assert_replicas_agree("a").await;

            // Each group's deadlines were built from the records that it was sent.
            let mut expiring = 0;
            for group in groups {
                let info = cluster.connect(&cluster.leader(group).await).unwrap().run("INFO keyspace").await;
                let counts =
                    str::from_utf8(info.bytes().unwrap()).unwrap().split("expires=").nth(1).unwrap_or("0");
                expiring += counts.split(',').next().unwrap().parse::<u32>().unwrap();
            }
            assert_eq!(expiring, WRITERS);
        });
    }
}

#[test]
fn a_growth_breaks_no_scan_and_the_keys_of_a_child_that_leaves_are_not_announced_as_deleted() {
    simulate(1, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("a", 1), ("b", 1)], 1).await;
        let (map, mut redis) = (cluster.client.map("kv"), cluster.connect("a1").unwrap());
        for group in ["b", "a"] {
            map.apply(Batch::new().join("b", Group::default())).await.unwrap();
            hand_off(&cluster, group).await;
        }
        sleep_ms(30_000).await;
        for number in 0..40 {
            assert_eq!(redis.run(&format!("SET k{number} v")).await, "+OK");
        }
        let page = redis.run("SCAN 0 COUNT 5").await;
        let cursor = str::from_utf8(page.items()[0].bytes().unwrap()).unwrap();
        map.leave(["b"]).await.unwrap();
        grow(&map, 2).await;
        map.settled().await.unwrap();
        sleep_ms(1000).await;
        assert_eq!(redis.run(&format!("SCAN {cursor}")).await.error(), None);

        redis.run("CONFIG SET notify-keyspace-events EA").await;
        let mut listener = waiting(&cluster, "a1", "PSUBSCRIBE __keyevent@0__:*").await;
        listener.receive().await.unwrap();
        map.join([("b", Group::default())]).await.unwrap();
        map.settled().await.unwrap();
        sleep_ms(10_000).await;
        assert!(redis.run("DBSIZE").await.integer() < Some(40));
        redis.run("PUBLISH __keyevent@0__:end end").await;
        assert_eq!(listener.receive().await.unwrap().items()[3], "$end");
    });
}
