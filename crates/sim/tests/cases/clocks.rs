//! Wall clocks that are wrong.

use shardwright_client::{Batch, Group, MapSettings, Mode, NewMap, Step};
use shardwright_replica::Level;
use shardwright_sim::{Cluster, Hardware, simulate};
use shardwright_testkit::eventually;

use crate::sleep_ms;

const YEAR_MS: i64 = 365 * 86_400_000;

/// An old key is still there, a relative time counts down, and an absolute one means what it says.
async fn assert_time_is_right(cluster: &Cluster) {
    let mut redis = cluster.redis();
    assert_eq!(redis.run("GET old").await, "$v");
    redis.run("SET short v PX 1000").await;
    redis.run(&format!("SET absolute v PXAT {}", cluster.world.unix_millis() + 3000)).await;
    sleep_ms(1500).await;
    assert_eq!(redis.run("GET short").await, "$-1");
    assert_eq!(redis.run("GET absolute").await, "$v");
    sleep_ms(2000).await;
    assert_eq!(redis.run("GET absolute").await, "$-1");
}

#[test]
fn a_leaders_clock_that_is_wrong_for_a_moment_leaves_no_trace() {
    for (nodes, max_level, step) in [
        (3, Level::LATEST, YEAR_MS),
        (1, Level::LATEST, YEAR_MS),
        (3, Level::TWO, YEAR_MS),
        (3, Level::LATEST, -YEAR_MS),
    ] {
        simulate(1, async |world| {
            let cluster = Cluster::start_on(&world, 1, Hardware { max_level, ..Hardware::default() }).await;
            cluster.add_store(1, &[("a", nodes)], 1).await;
            cluster.redis().run("SET old v EX 600").await;
            let leader = cluster.leader("a").await;
            cluster.step_clock(&leader, step);
            assert_time_is_right(&cluster).await;
            cluster.step_clock(&leader, -step);
            assert_time_is_right(&cluster).await;
        });
    }
}

#[test]
fn one_clock_of_three_may_stay_wrong_and_its_node_may_lead() {
    for step in [YEAR_MS, -YEAR_MS] {
        simulate(2, async |world| {
            let cluster = Cluster::start(&world, 1).await;
            cluster.add_store(1, &[("a", 3)], 1).await;
            cluster.redis().run("SET old v EX 600").await;
            cluster.step_clock("a1", step);
            // With only these two running, and no memory of the time, each is elected in turn.
            cluster.crash("a3");
            let mut leaders = std::collections::BTreeSet::new();
            while leaders.len() < 2 {
                for name in ["a1", "a2"] {
                    cluster.restart(name).await;
                }
                leaders.insert(cluster.leader("a").await);
                assert_eq!(cluster.redis().run("GET old").await, "$v");
            }
            cluster.restart("a3").await;
            sleep_ms(1000).await;
            assert_time_is_right(&cluster).await;

            let reports = cluster.machine(&cluster.leader("a").await).node().members();
            let skews: Vec<_> =
                reports.iter().map(|it| (it.clock_skew_ms.unwrap() + 500).div_euclid(1000)).collect();
            assert_eq!(skews, [step / 1000, 0, 0]);
        });
    }
}

/// Restarts every node of `group` with its clock stepped.
async fn step_all(cluster: &Cluster, group: &str, millis: i64) {
    for name in cluster.names(group) {
        cluster.step_clock(&name, millis);
        cluster.restart(&name).await;
    }
    cluster.leader(group).await;
}

#[test]
fn a_store_whose_time_is_in_the_future_is_set_back_and_so_is_the_group_that_took_its_shard() {
    simulate(3, async |world| {
        let cluster = Cluster::start(&world, 1).await;
        cluster.add_store(1, &[("a", 3), ("b", 1)], 1).await;
        step_all(&cluster, "a", YEAR_MS).await;
        cluster.redis().run("SET old v").await;
        step_all(&cluster, "a", -YEAR_MS).await;
        let map = cluster.client.map("kv");
        for (from, to) in [("a", "b"), ("b", "a")] {
            map.apply(Batch::new().leave(from).join(to, Group::default())).await.unwrap();
            map.settled().await.unwrap();
            let leader = cluster.machine(&cluster.leader(to).await);
            let client = cluster.short_timeout_client(&leader.process.name);
            assert!(client.cluster().await.unwrap().time_ahead_ms > YEAR_MS as u64 / 2);
            client.reset_clock().await.unwrap();
            assert!(client.cluster().await.unwrap().time_ahead_ms < 100);
            assert_time_is_right(&cluster).await;
            cluster.assert_replicas_agree(to).await;
        }
    });
}

#[test]
fn a_controller_that_is_set_back_keeps_its_timers_and_refuses_while_clocks_are_unsettled() {
    simulate(4, async |world| {
        let cluster = Cluster::start(&world, 3).await;
        step_all(&cluster, "c", YEAR_MS).await;
        let settings = MapSettings::new().release_timeout(std::time::Duration::from_secs(100));
        cluster.client.create_map(NewMap::new("jobs", 1, Mode::Durable).settings(settings)).await.unwrap();
        let map = cluster.client.map("jobs");
        map.join([("g", Group::default())]).await.unwrap();
        for name in cluster.names("c") {
            cluster.step_clock(&name, -YEAR_MS);
        }
        sleep_ms(1000).await;
        assert!(cluster.client.reset_clock().await.unwrap_err().message.contains("wait a minute"));

        sleep_ms(61_000).await;
        assert_eq!(cluster.client.reset_clock().await.unwrap().time_ahead_ms, 0);
        let has_aged = async || {
            let handoff = map.status().await.ok()?.handoffs.pop()?;
            (handoff.step == Some(Step::Prepare) && handoff.age_ms > 2000).then_some(())
        };
        eventually("a pending order grows older again", has_aged).await;
        cluster.assert_replicas_agree("c").await;
    });
}
