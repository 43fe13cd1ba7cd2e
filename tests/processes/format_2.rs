//! Every kind of state that format 2 added must open in every later release, and its Rust API must go on working.
//!
//! `tests/formats/2/features.tar.gz` has a controller, two groups of a sharded store in the middle of a hand-off, a
//! standalone store, and a backup from before that hand-off. `features.json` has what they answered.

use std::{fs, path::Path};

use serde_json::{Value, json};
use shardwright_client::Status;
use shardwright_testkit::{Cluster, ClusterClient, Connection, Process, dial_tcp, eventually, free_address};

use crate::{
    formats::{FOLDER, includes, pack, start_controller, tar},
    support::{cluster, json},
};

#[path = "../formats/2/api.rs"]
mod api;

const SCRIPT: &str = "return redis.call('llen', KEYS[1])";
const COMMANDS: [&str; 4] =
    ["query --map tenants", "history --map tenants", "query --map jobs", "history --map jobs"];
/// Their replies must not depend on the date, as that of a repeated `ONCE` does.
const READS: [&str; 12] = [
    "LRANGE {k}list 995 1005",
    "SMEMBERS {k}small",
    "SCARD {k}set",
    "SISMEMBER {k}set 1999",
    "ZRANGE {k}ranks 1000 1002 WITHSCORES",
    "ZRANK {k}ranks 1500",
    "XREVRANGE {k}events + - COUNT 2",
    "XPENDING {k}events readers",
    "XINFO GROUPS {k}events",
    "EXISTS {k}dropped",
    "GETBIT {k}bits 100000",
    "LRANGE {k}once 0 -1",
];

struct Nodes {
    processes: Vec<Process>,
    sharded: ClusterClient,
    standalone: Connection,
}

fn store(cluster: &Cluster, directory: &str, flags: &str) -> (Process, String) {
    let redis = free_address();
    (cluster.node(directory, &format!("store {flags} --listen {} --redis {redis}", free_address())), redis)
}

async fn start(cluster: &mut Cluster) -> Nodes {
    let controller = start_controller(cluster, "");
    if !cluster.path("g1").exists() {
        cluster.run("map create kv --shards 1 --mode durable").await;
    }
    let (sharded, sharded_address) = store(cluster, "g1", "--group g1");
    let (standalone, address) = store(cluster, "s", "--standalone --map plain --group s");
    let mut connection = eventually("it listens", async || dial_tcp()(address.clone()).await.ok()).await;
    assert_eq!(connection.run("SELECT 3").await, "+OK");
    Nodes {
        processes: vec![controller, sharded, standalone],
        sharded: ClusterClient::new(dial_tcp(), vec![sharded_address]),
        standalone: connection,
    }
}

async fn until(cluster: &Cluster, map: &str, what: &str, holds: impl Fn(&Status) -> bool) -> Status {
    eventually(what, async || cluster.client.map(map).status().await.ok().filter(&holds)).await
}

async fn answers(cluster: &Cluster, nodes: &mut Nodes) -> Value {
    let mut answers = json!({});
    for words in COMMANDS {
        answers[words] = json(cluster, words).await;
    }
    for map in ["tenants", "jobs"] {
        let mut settings = json!(cluster.client.map(map).info().await.unwrap());
        settings.as_object_mut().unwrap().remove("revision");
        answers[map] = settings;
    }
    for words in READS {
        let words_of: Vec<_> = words.split(' ').collect();
        let replies = [nodes.sharded.call_on(b"k", &words_of).await, nodes.standalone.run(words).await];
        assert!(replies.iter().all(|reply| reply.error().is_none()), "{words} gave {replies:?}");
        answers[words] = json!(replies.map(|reply| format!("{reply:?}")));
    }
    let by_digest = ["EVALSHA", &sha1_smol::Sha1::from(SCRIPT).hexdigest(), "1", "{k}list"];
    assert_eq!(nodes.sharded.call_on(b"k", &by_digest).await, ":2000");
    assert_eq!(nodes.standalone.call(&by_digest).await.unwrap(), ":2000");
    answers
}

/// Collections of several pages, a consumer group, a dropped range and a script's effects.
fn writes() -> Vec<Vec<String>> {
    let numbers =
        |times| (0..2000).flat_map(|number| vec![number.to_string(); times]).collect::<Vec<_>>().join(" ");
    let lines = [
        format!("RPUSH {{k}}list {}", numbers(1)),
        format!("SADD {{k}}set {}", numbers(1)),
        format!("ZADD {{k}}ranks {}", numbers(2)),
        format!("HSET {{k}}dropped {}", numbers(2)),
    ];
    let entries = (1..=300).map(|id| format!("XADD {{k}}events {id}-1 field {id:0>40}"));
    let others = [
        "SADD {k}small one",
        "XGROUP CREATE {k}events readers 0",
        "XREADGROUP GROUP readers first COUNT 5 STREAMS {k}events >",
        "XACK {k}events readers 2-1",
        "XDEL {k}events 299-1",
        "SETBIT {k}bits 100000 1",
        "ONCE writer 1 RPUSH {k}once a",
        "DEL {k}dropped",
    ];
    let lines = lines.into_iter().chain(entries).chain(others.map(str::to_owned));
    let scripts = [SCRIPT, "return redis.call('lset', KEYS[1], 1000, 'scripted')"];
    let scripts = scripts.map(|source| ["EVAL", source, "1", "{k}list"].map(str::to_owned).into());
    lines.map(|line| line.split(' ').map(str::to_owned).collect()).chain(scripts).collect()
}

async fn write(folder: &Path) {
    let mut cluster = cluster(1).await;
    let mut nodes = start(&mut cluster).await;
    cluster.until_whole("g1").await;
    for words in [
        "join g1 --map kv --wait",
        "map create tenants --named --standbys 1",
        "join x1 x2 --zone x --map tenants",
        "join y1 --zone y --map tenants",
        "shard add acme globex initech umbrella --map tenants",
        "shard remove globex --map tenants",
        "move acme y1 --pin --map tenants",
        "map create jobs --shards 4 --mode leased --standbys 1 --lease 10m --grace 1h --keep-serving",
        "map update jobs --balance load --min-load 900000 --load-window 30m",
    ] {
        cluster.run(words).await;
    }
    let workers = ["x1", "y1", "z1", "z2"].map(|group| {
        let mut command =
            cluster.command(&format!("worker --map jobs --group {group} --zone {}", &group[..1]));
        let child = r#"[ "$SHARDWRIGHT_SHARD" != 0 ] && exec sleep 300"#;
        command.args(["--on-term", "restart", "--follow", "true", "--", "sh", "-c", child]);
        cluster.spawn(group, command)
    });
    until(&cluster, "jobs", "a shard is parked", |it| it.failing.iter().any(|it| it.parked)).await;
    // A group with the parked shard's only ready copy is refused.
    let mut permits = 0;
    for group in ["x1", "y1", "z1", "z2"] {
        permits += usize::from(cluster.try_run(&format!("permit {group} --map jobs")).await.status.success());
    }
    assert!(permits > 0);

    assert_eq!(nodes.standalone.run("SET flushed x").await, "+OK");
    assert_eq!(nodes.standalone.run("FLUSHALL").await, "+OK");
    let writes = writes();
    // The first part goes into table files, and the rest stays in the log.
    let (in_tables, in_log) = writes.split_at(writes.len() - 6);
    for (part, is_first) in [(in_tables, true), (in_log, false)] {
        for args in part {
            assert_eq!(nodes.sharded.call_on(b"k", args).await.error(), None);
            assert_eq!(nodes.standalone.call(args).await.unwrap().error(), None);
        }
        if is_first {
            for process in &mut nodes.processes {
                assert!(process.terminate().await.success());
            }
            nodes = start(&mut cluster).await;
        }
    }
    cluster.run("backup backup --store kv,plain").await;
    let mut answers = answers(&cluster, &mut nodes).await;
    answers["holders"] = json(&cluster, "status --map jobs").await["holders"].clone();

    let (target, _) = store(&cluster, "g2", "--group g2 --migration-rate 5KB");
    cluster.until_whole("g2").await;
    cluster.run("join g2 --map kv").await;
    cluster.run("move 0 g2 --map kv").await;
    let is_copying = |it: &Status| it.groups[1].report["copies"].as_array().is_some_and(|it| !it.is_empty());
    until(&cluster, "kv", "a part is copied", is_copying).await;
    drop((nodes, target, workers));
    fs::write(folder.join("features.json"), format!("{answers:#}\n")).unwrap();
    pack(&folder.join("features.tar.gz"), &["c", "g1", "g2", "s", "backup"], &cluster);
}

async fn open(folder: &Path, from_backup: bool) {
    let mut cluster = cluster(1).await;
    let archive = folder.join("features.tar.gz");
    let parts = if from_backup { &["backup"][..] } else { &["c", "g1", "g2", "s"] };
    tar(&[&["-xzf", archive.to_str().unwrap()], parts].concat(), &cluster.path(""));
    if from_backup {
        for flags in ["--data-dir c", "--data-dir g1 --group g1", "--data-dir s --group s"] {
            cluster.run(&format!("restore backup {flags}")).await;
        }
    }
    let mut nodes = start(&mut cluster).await;
    let mut then: Value = serde_json::from_slice(&fs::read(folder.join("features.json")).unwrap()).unwrap();
    let holders = then.as_object_mut().unwrap().remove("holders").unwrap();
    if !from_backup {
        let now = json(&cluster, "status --map jobs").await["holders"].clone();
        // The first shard's time of being parked has run out since.
        assert_eq!(now.as_array().unwrap()[1..], holders.as_array().unwrap()[1..]);
        nodes.processes.push(store(&cluster, "g2", "--group g2").0);
        let has_arrived = |it: &Status| it.settled && it.holders[0].as_deref() == Some("g2");
        until(&cluster, "kv", "the hand-off ends", has_arrived).await;
    }
    let mut now = answers(&cluster, &mut nodes).await;
    // The map of the workers may go on changing, as the timers that were running in it fire.
    let version = then["jobs"].as_object_mut().unwrap().remove("version").unwrap().as_u64().unwrap();
    now["query --map jobs"] = json(&cluster, &format!("query {version} --map jobs")).await;
    now["history --map jobs"] = json(&cluster, &format!("history --before {} --map jobs", version + 1)).await;
    assert!(includes(&now, &then), "{now:#}");
}

#[tokio::test]
async fn every_kind_of_state_opens() {
    let folder = Path::new(FOLDER).join("2");
    if std::env::var_os("WRITE_FORMAT").is_some() && !folder.join("features.tar.gz").exists() {
        fs::create_dir_all(&folder).unwrap();
        write(&folder).await;
    }
    futures::join!(open(&folder, false), open(&folder, true));
}

#[tokio::test]
async fn a_program_that_uses_the_released_api_works() {
    let cluster = cluster(1).await;
    fs::write(cluster.path("token"), "unused-token-of-some-length").unwrap();
    api::run(&cluster.addresses[0], &cluster.path("token")).await.unwrap();
}
