//! What a store tells its clients without being asked, and what expires piecemeal, under faults.

use std::{cell::Cell, collections::BTreeSet, time::Duration};

use futures::join;
use shardwright_client::Batch;
use shardwright_replica::disk::Disk;
use shardwright_sim::{Cluster, Faults, Hardware, World, simulate};
use shardwright_testkit::{Connection, Value, eventually};
use tokio::time::timeout;

use crate::{sleep_ms, standalone::depose_leader, without_controller};

/// Three nodes, with the key `k`.
async fn lone_store(world: &World) -> Cluster {
    let cluster = without_controller(world, 3, Hardware { log_bytes: 4 << 10, ..Hardware::default() }).await;
    assert_eq!(cluster.connect("a1").unwrap().run("SET k 0").await, "+OK");
    cluster
}

/// Reads a key, as a client with a cache does. It keeps the value unless an invalidation follows.
async fn read(connection: &mut Connection) -> Value {
    let mut reply = connection.run("GET k").await;
    while matches!(reply, Value::Items(b'>', _)) {
        reply = connection.receive().await.unwrap();
    }
    reply
}

#[test]
fn a_cache_on_a_node_that_is_cut_off_or_deposed_is_never_left_stale() {
    for seed in 0..3 {
        simulate(seed, async |world| {
            let cluster = lone_store(&world).await;
            let [mut reader, mut writer] = ["a1", "a2"].map(|name| cluster.connect(name).unwrap());
            reader.run("HELLO 3").await;
            reader.run("MULTI").await;
            assert!(reader.run("CLIENT TRACKING ON").await.error().is_some(), "it would miss the reads");
            reader.run("DISCARD").await;
            assert_eq!(reader.run("CLIENT TRACKING ON").await, "+OK");
            for round in 1..=6 {
                assert_eq!(read(&mut reader).await, &*format!("${}", round - 1));
                if round % 2 == 0 {
                    world.separate("a1", "*");
                }
                assert_eq!(writer.run(&format!("SET k {round}")).await, "+OK");
                let told = timeout(Duration::from_secs(3), reader.receive())
                    .await
                    .expect("it is told in time")
                    .unwrap();
                assert_eq!(told.items()[0], "$invalidate");
                world.heal();
                sleep_ms(world.pick(0..1500)).await;
            }
        });
    }
}

#[test]
fn no_notification_comes_twice_or_before_its_commit_across_changes_of_leader() {
    simulate(4, async |world| {
        let cluster = lone_store(&world).await;
        let [mut listener, mut writer] = ["a1", "a1"].map(|name| cluster.connect(name).unwrap());
        assert_eq!(writer.run("CONFIG SET notify-keyspace-events E$x").await, "+OK");
        listener.run("PSUBSCRIBE __keyevent@0__:*").await;
        let (is_over, mut heard) = (Cell::new(false), BTreeSet::new());
        let faults = async {
            for _ in 0..4 {
                depose_leader(&world, &cluster).await;
            }
            is_over.set(true);
        };
        let writes = async {
            for number in (0..).take_while(|_| !is_over.get()) {
                assert_eq!(writer.run(&format!("SET k{number} v PX 300")).await, "+OK");
                sleep_ms(30).await;
            }
            sleep_ms(2000).await;
            assert_eq!(writer.run("SET last v PX 1").await, "+OK");
        };
        let listening = async {
            loop {
                let message = listener.receive().await.unwrap();
                let [.., channel, key] = message.items() else { panic!("{message:?}") };
                assert!(heard.insert((channel.clone(), key.clone())), "{message:?} came twice");
                if *key == "$last" && *channel == "$__keyevent@0__:expired" {
                    break;
                }
            }
        };
        join!(faults, writes, listening);
        assert!(heard.len() > 50, "{}", heard.len());
        cluster.assert_replicas_agree("a").await;
    });
}

#[test]
fn fields_expire_and_functions_and_settings_follow_a_shard_to_its_new_group() {
    simulate(5, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("a", 3), ("b", 3)], 1).await;
        let (map, mut redis) = (cluster.client.map("kv"), cluster.redis());
        let library = "#!lua name=l\nredis.register_function('size', function(keys) return redis.call('hlen', keys[1]) end)";
        let mut holder = cluster.connect(&cluster.leader("a").await).unwrap();
        assert_eq!(holder.call(&["FUNCTION", "LOAD", library]).await.unwrap(), "$l");
        assert_eq!(holder.run("CONFIG SET notify-keyspace-events Kh").await, "+OK");
        for field in 0..900 {
            redis
                .run(&format!(
                    "HSETEX h PX {} FIELDS 1 f{field} v",
                    if field < 300 { 600_000 } else { 20_000 }
                ))
                .await;
        }
        map.apply(Batch::new().join("b", Default::default()).leave("a")).await.unwrap();
        cluster.crash(&cluster.leader("b").await);
        map.settled().await.unwrap();
        sleep_ms(20_000).await;
        assert_eq!(redis.call_on(b"h", &["FCALL", "size", "1", "h"]).await, ":300");
        assert_eq!(redis.run("HGETALL h").await.items().len(), 600);
        assert_eq!(redis.call_on(b"h", &["CONFIG", "GET", "notify-keyspace-events"]).await.items()[1], "$hK");
        let stored = async || cluster.redis().call_on(b"h", &["MEMORY", "USAGE", "h"]).await.integer();
        let kept = 1 + (0..300).map(|field| format!("f{field}v").len() as i64).sum::<i64>();
        eventually("the fields are swept", async || (stored().await == Some(kept)).then_some(())).await;
    });
}

#[test]
fn keys_are_swept_as_fast_as_a_busy_client_adds_them() {
    simulate(1, async |world| {
        let hardware =
            Hardware { sync_latency: Duration::from_millis(100), log_bytes: 1 << 20, ..Hardware::default() };
        let cluster = Cluster::start_on(&world, 1, hardware).await;
        cluster.add_store(1, &[("a", 1)], 1).await;
        let mut client = cluster.connect("a1").unwrap();
        for round in 0..30 {
            let set = |number| ["SET", &format!("{round}.{number}"), "v", "PX", "10"].map(str::to_owned);
            client.send(&(0..500).map(set).collect::<Vec<_>>()).await.unwrap();
            for _ in 0..500 {
                assert_eq!(client.receive().await.unwrap(), "+OK");
            }
        }
        let unswept = client.run("DBSIZE").await.integer().unwrap();
        // A sweeper that has caught up rests for up to half a second, which is five of these rounds.
        assert!(unswept <= 3500, "{unswept} of 15,000");
    });
}

#[test]
fn a_deleted_collection_is_swept_while_another_shard_keeps_the_sweeper_busy() {
    simulate(1, async |world| {
        let cluster = Cluster::with_store(&world, 2, &[("a", 1)], 1).await;
        let mut client = cluster.connect("a1").unwrap();
        let fields: String = (0..500).map(|number| format!(" field{number} v")).collect();
        assert_eq!(client.run(&format!("HSET {{b}}{fields}")).await, ":500");
        let has_rows = || {
            cluster
                .machine("a1")
                .disk
                .view()
                .scan(&[0], &[u8::MAX])
                .any(|row| row.unwrap().0.ends_with(b"field7"))
        };
        for round in 0..20 {
            let set = |number| ["SET", &format!("{{a}}{round}.{number}"), "v", "PX", "10"].map(str::to_owned);
            client.send(&(0..100).map(set).collect::<Vec<_>>()).await.unwrap();
            for _ in 0..100 {
                assert_eq!(client.receive().await.unwrap(), "+OK");
            }
            if round == 8 {
                assert!(has_rows() && client.run("DEL {b}").await == ":1");
            }
            sleep_ms(150).await;
        }
        assert!(!has_rows());
    });
}

#[test]
fn functions_follow_a_shard_although_its_holder_is_out_of_reach_for_a_moment_and_then_slow() {
    for millis in (0..400).step_by(40) {
        simulate(1, async |world| {
            let cluster = Cluster::start(&world, 1).await;
            cluster.add_store(1, &[("a", 1), ("b", 1)], 1).await;
            let (map, mut redis) = (cluster.client.map("kv"), cluster.connect("a1").unwrap());
            let library = "#!lua name=l\nredis.register_function('one', function() return 1 end)";
            assert_eq!(redis.call(&["FUNCTION", "LOAD", library]).await.unwrap(), "$l");
            assert_eq!(redis.run("SET k v").await, "+OK");
            cluster.machine("b1").disk.set_latency(Duration::from_millis(100));
            map.apply(Batch::new().join("b", Default::default()).leave("a")).await.unwrap();
            sleep_ms(millis).await;
            world.separate("a1", "b1");
            world.set_faults(Faults { delay: Duration::from_millis(200), ..Faults::default() });
            sleep_ms(300).await;
            world.heal();
            map.settled().await.unwrap();
            assert_eq!(cluster.connect("b1").unwrap().run("FCALL one 1 k").await, ":1", "after {millis} ms");
        });
    }
}

#[test]
fn a_client_hears_when_the_connection_for_its_invalidations_closes() {
    simulate(1, async |world| {
        let cluster =
            Cluster::start_on(&world, 1, Hardware { standalone: true, ..Hardware::default() }).await;
        cluster.add_store(1, &[("a", 1)], 1).await;
        let [mut listener, mut resp2, mut resp3] = [(); 3].map(|()| cluster.connect("a1").unwrap());
        let id = listener.run("CLIENT ID").await.integer().unwrap();
        resp3.run("HELLO 3").await;
        for client in [&mut resp2, &mut resp3] {
            assert_eq!(client.run(&format!("CLIENT TRACKING ON REDIRECT {id}")).await, "+OK");
        }
        assert_eq!(listener.run("QUIT").await, "+OK");
        let warning = resp3.receive().await.unwrap();
        assert!(warning.items()[0] == "$tracking-redir-broken" && warning.items()[1].integer() == Some(id));
        assert_eq!(resp2.run("CLIENT TRACKINGINFO").await.items()[1], "*[$on, $broken_redirect]");
        resp2.run("SUBSCRIBE news").await;
        assert_eq!(resp2.run("PING").await.items()[0], "$pong");
    });
}
