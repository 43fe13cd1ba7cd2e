//! Standbys, permits, named shards and load, through the command line and with real workers.

use std::{fs, time::Duration};

use futures::future::join_all;
use itertools::Itertools;
use serde_json::json;
use shardwright_client::Status;
use shardwright_placement::keys::shard_of_key;
use shardwright_testkit::{Cluster, Process, eventually};

use crate::support::{call, cluster, json, metric, refused};

async fn until(cluster: &Cluster, map: &str, what: &str, holds: impl Fn(&Status) -> bool) -> Status {
    eventually(what, async || cluster.client.map(map).status().await.ok().filter(&holds)).await
}

/// Its zone is the first letter of its name. Once the file `warm` exists, a prepare never ends.
fn standby_worker(cluster: &Cluster, group: &str) -> Process {
    let mut command = cluster
        .command(&format!("worker --map jobs --group {group} --zone {} --on-term restart", &group[..1]));
    let follow = r#"echo "$SHARDWRIGHT_GROUP $SHARDWRIGHT_SHARD $SHARDWRIGHT_PEER" >> followed"#;
    command.args(["--prepare", "[ ! -e warm ] || sleep 300", "--follow", follow, "--", "sleep", "300"]);
    cluster.spawn(group, command)
}

#[tokio::test]
async fn standbys_take_over_from_a_killed_worker_and_permits_keep_a_ready_copy_through_a_restart_of_all() {
    let cluster = cluster(1).await;
    cluster.run("map create jobs --shards 8 --mode leased --standbys 1 --lease 5s --grace 1h").await;
    let groups = ["x1", "x2", "y1", "y2"];
    let mut workers = groups.map(|group| standby_worker(&cluster, group));
    let is_whole = |it: &Status| it.settled && it.healthy && it.groups.len() == 4 && it.short.is_empty();
    let before = until(&cluster, "jobs", "every copy is ready", is_whole).await;
    let (primary, standby) = (before.holders[0].as_ref().unwrap(), &before.standbys[0][0]);
    assert!(
        fs::read_to_string(cluster.path("followed")).unwrap().contains(&format!("{standby} 0 {primary}"))
    );
    fs::write(cluster.path("warm"), "").unwrap();

    workers[0].kill();
    let after =
        until(&cluster, "jobs", "the standbys serve", |it| it.groups[0].away && it.unserved == 0).await;
    for shard in (0..8).filter(|&shard| before.holders[shard].as_deref() == Some("x1")) {
        assert_eq!(after.holders[shard].as_ref(), before.standbys[shard].first());
    }
    let shown = cluster.run("status --map jobs").await;
    assert!(
        shown.starts_with("Degraded: no word from x1; 4 of 8 shards have too few ready copies"),
        "{shown}"
    );
    for name in ["short_shards", "one_zone_shards"] {
        assert_eq!(metric(&cluster.addresses[0], &[], &format!("{name}{{map=\"jobs\"}}")), Some(4.0));
    }
    let last_copy = after.holders[after.short[0] as usize].as_ref().unwrap();
    refused(&cluster, &format!("permit {last_copy} --map jobs"), 1, "would have no ready copy").await;
    workers[0].restart();
    until(&cluster, "jobs", "it is whole again", is_whole).await;

    let mut router = cluster.client.map("jobs").router().await.unwrap();
    let watch = async {
        loop {
            let has_a_copy = |shard| {
                router.route_shard(shard).holder.is_some() || !router.standbys(shard, None).is_empty()
            };
            assert!((0..8).all(has_a_copy));
            router.changed().await;
        }
    };
    let restart = async |(group, worker): (&str, &mut Process)| {
        cluster.run(&format!("permit {group} --wait --map jobs")).await;
        assert!(worker.terminate().await.success());
        worker.restart();
    };
    tokio::select! {
        never = watch => never,
        _ = join_all(groups.into_iter().zip(&mut workers).map(restart)) => {}
    }
    until(&cluster, "jobs", "no permit is left", |it| {
        is_whole(it) && it.groups.iter().all(|it| it.permit_for_ms.is_none())
    })
    .await;
}

#[tokio::test]
async fn previews_files_and_history_cover_copies_and_zones() {
    let cluster = cluster(1).await;
    refused(&cluster, "map create d --shards 4 --mode durable --standbys 1", 1, "cannot have standbys").await;
    refused(&cluster, "map create m --shards 4 --standbys 5", 1, "the limit is 4").await;
    cluster.run("map create m --shards 12 --standbys 1").await;
    cluster.run("join a b c d e --zone east --map m").await;
    assert!(cluster.run("status --map m").await.starts_with("Settled, but every copy is in zone east."));
    let preview = cluster.try_run("join w --zone west --map m --dry-run").await;
    assert!(String::from_utf8_lossy(&preview.stdout).contains("12 copies are made, the fewest possible"));
    assert!(String::from_utf8_lossy(&preview.stderr).contains("w has 12 copies, against 4 by weight"));

    let before = json(&cluster, "query --map m").await;
    fs::write(cluster.path("m.toml"), "standbys = 2\n[groups.w]\nzone = 'west'\n[groups.a]\nzone = 'north'")
        .unwrap();
    cluster.run("apply m.toml --map m").await;
    assert!(cluster.run("plan m.toml --map m").await.starts_with("Nothing to do"));
    assert!(cluster.run("diff 2 3 --map m").await.contains("zone east -> north"));
    assert!(cluster.run("history --shard 5 --map m").await.contains("standbys of 5: "));
    let config = json(&cluster, "query --map m").await;
    fs::write(cluster.path("m.json"), config.to_string()).unwrap();
    cluster.run("map create copy --from m.json").await;
    cluster.run("revert 2 --map m").await;
    for (map, like) in [("copy", config), ("m", before)] {
        let now = json(&cluster, &format!("query --map {map}")).await;
        assert!(
            ["shards", "standbys", "standby_count", "groups"].iter().all(|field| now[field] == like[field])
        );
    }
}

#[tokio::test]
async fn commands_and_children_know_shards_by_name() {
    let cluster = cluster(1).await;
    cluster.run("map create t --named --mode durable").await;
    let mut command = cluster.command("worker --map t --group a --");
    command.args(["sh", "-c", r#"touch "ran-$SHARDWRIGHT_SHARD_NAME"; exec sleep 300"#]);
    let _worker = cluster.spawn("a", command);
    cluster.run("join a --map t").await;
    fs::write(cluster.path("names"), "\u{feff}# tenants\r\n acme \r\n\r\nglobex, 0,\r\n").unwrap();
    assert!(
        cluster.run("shard add acme --file names --map t --wait").await.contains("+ 0, acme, globex on a")
    );
    eventually("the child has run", async || cluster.path("ran-globex").exists().then_some(())).await;
    fs::write(cluster.path("names"), "fine\nnot fine\n").unwrap();
    refused(&cluster, "shard add --file names --map t", 1, "line 2 of names").await;
    refused(&cluster, "shard add x", 1, "has numbered shards").await;
    for words in ["locate nobody", "move 1 a", "retry nobody"] {
        refused(&cluster, &format!("{words} --map t"), 1, "has no shard").await;
    }

    cluster.run("join b --weight 0 --map t").await;
    cluster.run("move acme b --map t").await;
    let order = json(&cluster, "orders --group b --map t").await["orders"][0].clone();
    assert!(order["name"] == "acme" && cluster.run("status --map t").await.contains("acme"));
    cluster.run(&format!("ack acme prepare --epoch {} --failed no --map t", order["epoch"])).await;
    refused(&cluster, "shard remove acme --map t", 1, "--accept-data-loss").await;
    cluster.run("shard remove acme --accept-data-loss --map t").await;
    assert_eq!(json(&cluster, "history --shard acme --map t").await["events"].as_array().unwrap().len(), 3);
    let added = call(&cluster.addresses[0], "POST /v1/maps/t/shards", &[], r#"{"add": ["initech", "0"]}"#).1;
    assert_eq!((&added["added"], &added["ignored"]), (&json!({ "3": "initech" }), &json!(["0"])));

    let config = json(&cluster, "query --map t").await;
    assert_eq!(config["names"], json!(["0", null, "globex", "initech"]));
    fs::write(cluster.path("t.json"), config.to_string()).unwrap();
    cluster.run("map create copy --from t.json").await;
    assert_eq!(cluster.run("shard list --map copy").await, cluster.run("shard list --map t").await);
}

#[tokio::test]
async fn an_adopted_rule_may_name_only_shards_that_exist() {
    let cluster = cluster(1).await;
    let assignment =
        json!({ "shards": ["a", "a"], "rules": { "r": { "shards": ["1-999999"], "apart": true } } });
    fs::write(cluster.path("m.json"), assignment.to_string()).unwrap();
    refused(&cluster, "map create m --from m.json", 1, "there is no shard 999999").await;
}

#[tokio::test]
async fn a_worker_reports_the_cpu_time_of_its_children() {
    let cluster = cluster(1).await;
    cluster.run("map create jobs --shards 3 --mode leased --load-window 2400ms").await;
    let mut command = cluster.command("worker --map jobs --group a --stop-timeout 100ms --");
    let script = r#"
        spin() { while :; do :; done; }
        case $SHARDWRIGHT_SHARD in 1) (spin);; 2) (spin &);; esac
        exec sleep 300
    "#;
    command.args(["sh", "-c", script]);
    let _worker = cluster.spawn("a", command);
    until(&cluster, "jobs", "only those with a busy child or orphan have load", |it| {
        it.busiest.iter().map(|it| it.shard).sorted().eq([1, 2])
    })
    .await;
}

#[tokio::test]
async fn a_store_evens_out_skewed_traffic_with_no_error_to_its_clients() {
    let mut cluster = cluster(1).await;
    cluster
        .run("map create kv --shards 36 --mode durable --balance load --min-load 0 --load-window 6s")
        .await;
    let groups = ["g1", "g2", "g3"];
    for group in groups {
        cluster.add_store(group, 1, "").await;
    }
    cluster.join_stores(&groups).await;
    // All the traffic is for six of the first group's shards. Any split but the even one is far outside the noise.
    let key_in =
        |shard| (0..).map(|n| format!("key{n}")).find(|key| shard_of_key(key.as_bytes(), 36) == shard);
    let keys: Vec<_> = (0..6).map(|shard| (shard, key_in(shard).unwrap())).collect();
    let mut redis = cluster.redis();
    let traffic = async {
        for round in 1.. {
            for (place, (shard, key)) in keys.iter().enumerate() {
                let (command, right) = match place {
                    0 => ("INCR", format!(":{round}")),
                    _ => ("EXISTS", format!(":{}", u32::from(*shard == 0))),
                };
                assert_eq!(redis.run(&format!("{command} {key}")).await, right.as_str());
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    let is_even = |status: &Status| {
        let parts = |group| {
            keys.iter().filter(|(shard, _)| status.holders[*shard as usize].as_deref() == Some(group)).count()
        };
        status.settled && groups.iter().all(|group| parts(group) == 2)
    };
    tokio::select! {
        () = traffic => {}
        _ = until(&cluster, "kv", "the load is even", is_even) => {}
    }
    assert!(cluster.run("history --map kv").await.contains("g1 had load"));
}
