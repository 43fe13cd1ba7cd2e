//! Scripts, beside other writes and through faults.

use std::cell::Cell;

use futures::future::{join, join_all};
use shardwright_sim::{Cluster, simulate};

use crate::{hand_off, sleep_ms};

const INCREMENT: &str =
    "local n = (tonumber(redis.call('get', KEYS[1])) or 0) + 1 redis.call('set', KEYS[1], n) return n";

#[test]
fn scripts_on_one_key_share_entries_and_do_not_starve_behind_plain_writes() {
    simulate(1, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("a", 3)], 1).await;
        let leader = cluster.leader("a").await;
        let log_index = async || cluster.machine(&leader).node().audit().await.unwrap().0;
        let (before, is_over, plain) = (log_index().await, Cell::new(false), Cell::new(0));
        // One of them is too slow to be part of a round.
        let slow = format!("for i = 1, 1100000 do end {INCREMENT}");
        let scripts = join_all((0..32).map(async |client| {
            let mut connection = cluster.connect(&leader).unwrap();
            for round in 0..20 {
                let script = if client + round == 0 { &slow } else { INCREMENT };
                assert!(connection.call(&["EVAL", script, "1", "n"]).await.unwrap().integer().is_some());
            }
        }));
        let writers = join_all((0..4).map(async |_| {
            let mut connection = cluster.connect(&leader).unwrap();
            while !is_over.get() {
                connection.run("INCR n").await;
                plain.set(plain.get() + 1);
            }
        }));
        join(async { (scripts.await, is_over.set(true)) }, writers).await;
        assert!(plain.get() > 20, "the plain writes starved");
        assert_eq!(cluster.redis().run("GET n").await, &*format!("${}", 640 + plain.get()));
        assert!(log_index().await - before < 100, "640 scripts took {} entries", log_index().await - before);
    });
}

#[test]
fn a_loaded_script_works_after_an_election_and_on_the_shards_new_group() {
    simulate(2, async |world| {
        let cluster = Cluster::with_store(&world, 1, &[("a", 3), ("b", 3)], 2).await;
        hand_off(&cluster, "a").await;
        let leader = cluster.leader("a").await;
        let follower = cluster.names("a").into_iter().find(|name| *name != leader).unwrap();
        let digest = cluster.connect(&follower).unwrap().call(&["SCRIPT", "LOAD", INCREMENT]).await.unwrap();
        let call = [b"EVALSHA", digest.bytes().unwrap(), b"1", b"n"];
        cluster.restart(&leader).await;
        cluster.leader("a").await;
        assert_eq!(cluster.redis().call_on(b"n", &call).await, ":1");
        hand_off(&cluster, "b").await;
        assert_eq!(cluster.redis().call_on(b"n", &call).await, ":2");
    });
}

#[test]
fn replicas_repeat_a_scripts_random_picks_and_its_time() {
    simulate(3, async |world| {
        let cluster = Cluster::with_store(&world, 4, &[("a", 3)], 1).await;
        let mut connection = cluster.connect(&cluster.leader("a").await).unwrap();
        // It names no key, so its slot is found as it runs.
        let script = "for i = 1, 50 do redis.call('sadd', '{k}set', i) end \
                      redis.call('srandmember', '{k}set') \
                      redis.call('set', '{k}said', tostring({}) .. math.random()) \
                      return {redis.call('spop', '{k}set'), redis.call('xadd', '{k}log', '*', 'f', 'v')}";
        let reply = connection.call(&["EVAL", script, "0"]).await.unwrap();
        let [picked, id] =
            [0, 1].map(|place| String::from_utf8_lossy(reply.items()[place].bytes().unwrap()).into_owned());
        sleep_ms(100).await;
        assert_eq!(connection.run(&format!("SISMEMBER {{k}}set {picked}")).await, ":0");
        assert_eq!(connection.run(&format!("XRANGE {{k}}log {id} {id}")).await.items().len(), 1);
        cluster.assert_replicas_agree("a").await;

        let greedy = "redis.call('del', KEYS[1]) return string.rep('x', 2^30)";
        assert!(
            connection
                .call(&["EVAL", greedy, "1", "{k}set"])
                .await
                .unwrap()
                .error()
                .unwrap()
                .contains("wrote nothing")
        );
        assert_eq!(connection.run("SCARD {k}set").await, ":49");
    });
}
