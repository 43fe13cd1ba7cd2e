//! Feature levels. A machine whose binary knows only level 2 plays release 0.2.

use shardwright_client::{Code, Group};
use shardwright_host::Bug;
use shardwright_replica::{Changes, Fault, Level, MemberChange, Origin, disk::Disk};
use shardwright_sim::{Cluster, Hardware, World, simulate};
use shardwright_testkit::eventually;

use crate::sleep_ms;

async fn old_controller(world: &World, nodes: u64) -> Cluster {
    Cluster::start_on(world, nodes, Hardware { max_level: Level::TWO, ..Hardware::default() }).await
}

async fn upgrade_binaries(cluster: &Cluster, group: &str) {
    for name in cluster.names(group) {
        assert!(cluster.change_binary(&name, Level::LATEST).await);
    }
}

async fn raise(cluster: &Cluster, group: &str) {
    cluster.machine(&cluster.leader(group).await).node().finish_upgrade().await.unwrap();
}

fn formats(cluster: &Cluster, group: &str) -> Vec<u32> {
    cluster.names(group).iter().map(|name| cluster.machine(name).disk.format().number()).collect()
}

#[test]
fn a_cluster_starts_at_the_level_that_all_its_founders_know() {
    simulate(1, async |world| {
        let cluster = Cluster::start(&world, 3).await;
        assert_eq!(
            (cluster.client.cluster().await.unwrap().level, formats(&cluster, "c")),
            (3, vec![3, 3, 3])
        );

        let founders = Origin::Founders([(1, "a1:7400".to_owned()), (2, "a2:7400".to_owned())].into());
        cluster.install("a", 1, founders.clone()).await;
        cluster.install_with(Level::TWO);
        cluster.install("a", 2, founders).await;
        cluster.assert_replicas_agree("a").await;
        assert_eq!(formats(&cluster, "a"), [2, 2]);
    });
}

#[test]
fn finishing_names_each_member_that_is_old_or_unreachable_and_changes_nothing() {
    simulate(2, async |world| {
        let cluster = old_controller(&world, 3).await;
        cluster.change_binary("c1", Level::LATEST).await;
        cluster.crash("c3");
        let refusal = cluster.short_timeout_client("c1").finish_upgrade().await.unwrap_err();
        assert_eq!(refusal.code, Code::Conflict);
        assert!(refusal.message.contains("node 2 at c2:7400 still runs"), "{refusal}");
        assert!(refusal.message.contains("node 3 at c3:7400 cannot be reached"), "{refusal}");
        assert_eq!(formats(&cluster, "c"), [2, 2, 2]);

        upgrade_binaries(&cluster, "c").await;
        for _ in 0..2 {
            assert_eq!(cluster.client.finish_upgrade().await.unwrap().level, 3);
        }
        assert_eq!(formats(&cluster, "c"), [3, 3, 3]);
        cluster.restart("c1").await;
        assert_eq!(cluster.machine("c1").node().level(), Level::THREE);

        cluster.install("c", 4, Origin::Learner).await;
        let leader = cluster.machine(&cluster.leader("c").await);
        let add = || leader.node().change_members(MemberChange::Add(4, "c4:7400".to_owned()));
        assert!(add().await.unwrap_err().to_string().contains("too old"));
        cluster.change_binary("c4", Level::LATEST).await;
        add().await.unwrap();
        assert_eq!(formats(&cluster, "c"), [3, 3, 3, 3]);
    });
}

#[test]
fn a_raise_that_is_never_committed_lets_every_node_go_back() {
    simulate(3, async |world| {
        let cluster = old_controller(&world, 3).await;
        upgrade_binaries(&cluster, "c").await;
        let name = cluster.leader("c").await;
        let leader = cluster.machine(&name);
        let isolate = async {
            while leader.disk.format() == Level::TWO {
                tokio::task::yield_now().await;
                tokio::time::advance(std::time::Duration::from_micros(100)).await;
            }
            cluster.names("c").iter().filter(|other| **other != name).for_each(|other| cluster.crash(other));
            sleep_ms(100).await;
        };
        tokio::select! {
            ended = leader.node().finish_upgrade() => panic!("it gave {ended:?}"),
            () = isolate => cluster.crash(&name),
        }
        for other in cluster.names("c").iter().filter(|other| **other != name) {
            assert!(cluster.change_binary(other, Level::TWO).await);
        }
        cluster.client.map("default").join([("a", Group::default())]).await.unwrap();

        cluster.restart(&name).await;
        assert_eq!(leader.disk.format(), Level::THREE);
        eventually("it can go back", async || cluster.change_binary(&name, Level::TWO).await.then_some(()))
            .await;
        cluster.assert_replicas_agree("c").await;
    });
}

#[test]
fn only_shards_without_level_3_data_go_to_a_level_2_group() {
    simulate(5, async |world| {
        let cluster = old_controller(&world, 1).await;
        cluster.add_store(2, &[("a", 1), ("b", 1)], 1).await;
        upgrade_binaries(&cluster, "a").await;
        raise(&cluster, "a").await;
        let map = cluster.client.map("kv");
        let mut redis = cluster.redis();
        let marked = map.locate("foo").await.unwrap().shard;
        assert_ne!(map.locate("bar").await.unwrap().shard, marked);
        assert_eq!(redis.run("SETBIT foo 200000000 1").await, ":0");
        redis.run("SET bar plain").await;

        map.apply(shardwright_client::Batch::new().leave("a").join("b", Group::default())).await.unwrap();
        sleep_ms(3000).await;
        let status = map.status().await.unwrap();
        assert_eq!(status.unsettled, [marked], "{status:?}");
        assert!(status.verdict.contains("run `shardwright upgrade finish`"), "{}", status.verdict);
        assert_eq!(redis.run("GETBIT foo 200000000").await, ":1");

        upgrade_binaries(&cluster, "b").await;
        raise(&cluster, "b").await;
        map.settled().await.unwrap();
        assert_eq!(redis.run("GETBIT foo 200000000").await, ":1");
        assert_eq!(redis.run("GET bar").await, "$plain");
    });
}

#[test]
fn a_move_that_starts_just_after_the_raise_has_the_write_that_was_running() {
    simulate(5, async |world| {
        let cluster = old_controller(&world, 1).await;
        cluster.add_store(1, &[("a", 1), ("b", 1)], 1).await;
        upgrade_binaries(&cluster, "a").await;
        upgrade_binaries(&cluster, "b").await;
        raise(&cluster, "b").await;
        let (map, mut slow) = (cluster.client.map("kv"), cluster.connect("a1").unwrap());
        assert_eq!(cluster.redis().run("SET n 1").await, "+OK");
        // The simulator takes half a second over a request of this size.
        slow.send(&[["EVAL", "return redis.call('incr', KEYS[1])", "1", "n", &"x".repeat(16 << 20)]])
            .await
            .unwrap();
        sleep_ms(100).await;
        raise(&cluster, "a").await;
        map.apply(shardwright_client::Batch::new().leave("a").join("b", Group::default())).await.unwrap();
        assert_eq!(slow.receive().await.unwrap(), ":2");
        map.settled().await.unwrap();
        assert_eq!(cluster.redis().run("GET n").await, "$2");
    });
}

#[test]
fn a_replica_that_differs_is_refilled_before_its_group_is_raised() {
    for bug in [None, Some(Bug::RaiseUnequalReplicas)] {
        simulate(6, async |world| {
            let cluster = old_controller(&world, 1).await;
            cluster.add_store(1, &[("a", 3)], 1).await;
            upgrade_binaries(&cluster, "a").await;
            let leader = cluster.leader("a").await;
            let name = cluster.names("a").into_iter().find(|name| *name != leader).unwrap();
            let odd = cluster.machine(&name);
            let rows = [(vec![200].into(), Some("stray".into()))].into();
            odd.disk.commit(&Changes { rows, ..Default::default() }).unwrap();
            odd.disk.sync_state().unwrap();
            Bug::plant(bug);
            if let Err(refusal) = cluster.machine(&leader).node().finish_upgrade().await {
                assert!(
                    refusal.to_string().contains(&format!("node {} had other data", &name[1..])),
                    "{refusal}"
                );
                assert_eq!(formats(&cluster, "a"), [2, 2, 2]);
                assert!(matches!(odd.node().failed().await, Fault::NeedsRefill(_)));
                cluster.restart(&name).await;
                sleep_ms(500).await;
                raise(&cluster, "a").await;
            }
            Bug::plant(None);
            assert_eq!(formats(&cluster, "a"), [3, 3, 3]);
            assert_eq!(odd.disk.view().get(&[200]).unwrap().is_some(), bug.is_some());
        });
    }
}

#[test]
fn a_cluster_at_level_1_is_upgraded_all_at_once_or_not_at_all() {
    simulate(7, async |world| {
        let cluster =
            Cluster::start_on(&world, 3, Hardware { max_level: Level::ONE, ..Hardware::default() }).await;
        let map = cluster.client.map("default");
        map.join([("a", Group::default())]).await.unwrap();
        assert!(!cluster.change_binary("c1", Level::LATEST).await);
        let refusal = cluster.try_restart("c1").await.unwrap_err().to_string();
        assert!(refusal.contains("finish the upgrade on release 0.2 first"), "{refusal}");
        assert_eq!(formats(&cluster, "c"), [1, 1, 1]);

        cluster.names("c").iter().for_each(|name| cluster.crash(name));
        upgrade_binaries(&cluster, "c").await;
        eventually("it is at level 2", async || (formats(&cluster, "c") == [2, 2, 2]).then_some(())).await;
        assert_eq!(map.info().await.unwrap().version, 1);
    });
}
