//! Every kind of state that format 3 added must open in every later release, and its Rust API must go on working.
//!
//! `tests/formats/3/features.tar.gz` has a controller with rules, a store group whose map has grown, a standalone store with
//! no controller, a backup of each, and their archives. `features.json` has what they answered. `later-features` is the same,
//! with a small sorted set and a TTL that was put off.

use std::{collections::BTreeSet, fs, path::Path};

use serde_json::{Value, json};
use shardwright_redis::commands::table::COMMANDS;
use shardwright_replica::Level;
use shardwright_testkit::{Cluster, ClusterClient, Connection, Process, dial_tcp, free_address};

use crate::{
    archive::{flag, lone, until_archived},
    formats::{FOLDER, includes, pack, start_controller, tar},
    support::{cluster, json},
};

#[path = "../formats/3/api.rs"]
mod api;

const LIBRARY: &str =
    "#!lua name=kept\nredis.register_function('size', function(keys) return redis.call('hlen', keys[1]) end)";
const READS: [&str; 12] = [
    "ZRANGE {k}small 0 -1 WITHSCORES",
    "ZSCORE {k}small b",
    "PEXPIRETIME {k}put-off",
    "HGETALL {k}fields",
    "HPEXPIRETIME {k}fields FIELDS 2 a b",
    "LRANGE {k}packed 0 -1",
    "GEOHASH {k}places home",
    "PFCOUNT {k}visitors",
    "SCARD {k}long",
    "GET {k}edited",
    "FCALL size 1 {k}fields",
    "CONFIG GET notify-keyspace-events",
];

struct Nodes {
    processes: [Process; 3],
    sharded: ClusterClient,
    lone: Connection,
    lone_address: String,
}

async fn start(cluster: &mut Cluster, flags: &str) -> Nodes {
    let controller = start_controller(cluster, flags);
    if !cluster.path("g1").exists() {
        cluster.run("map create kv --shards 2 --mode durable").await;
    }
    let redis = free_address();
    let group =
        cluster.node("g1", &format!("store --group g1 --listen {} --redis {redis} {flags}", free_address()));
    let (alone, lone, lone_address) = lone(cluster, "s", &flags.replace("/archive", "/archive-s")).await;
    cluster.until_whole("g1").await;
    Nodes {
        processes: [controller, group, alone],
        sharded: ClusterClient::new(dial_tcp(), vec![redis]),
        lone,
        lone_address,
    }
}

impl Nodes {
    async fn call(&mut self, args: &[&str]) -> Value {
        let replies = [self.sharded.call_on(b"k", args).await, self.lone.call(args).await.unwrap()];
        assert!(replies.iter().all(|reply| reply.error().is_none()), "{} gave {replies:?}", args[0]);
        json!(replies.map(|reply| format!("{reply:?}")))
    }

    async fn run(&mut self, words: &str) -> Value {
        self.call(&Vec::from_iter(words.split(' '))).await
    }
}

async fn answers(cluster: &Cluster, nodes: &mut Nodes) -> Value {
    let mut answers = json!({});
    for words in
        ["query 1 --map kv", "query 2 --map kv", "query 4 --map ruled", "history --before 5 --map ruled"]
    {
        answers[words] = json(cluster, words).await;
    }
    for words in READS {
        answers[words] = nodes.run(words).await;
    }
    answers
}

async fn write(sample: &Path) {
    let mut cluster = cluster(1).await;
    let flags = flag(&cluster);
    let mut nodes = start(&mut cluster, &flags).await;
    for words in [
        "join g1 --map kv --wait",
        "map create ruled --shards 2",
        "join small --map ruled",
        "join large --label size=big --map ruled",
        "rule add big --shards 0 --require size=big --map ruled",
        "map grow ruled --shards 8",
    ] {
        cluster.run(words).await;
    }
    nodes.call(&["FUNCTION", "LOAD", LIBRARY]).await;
    nodes.run(&format!("SADD {{k}}long {}", "m".repeat(20_000))).await;
    nodes.run(&format!("SET {{k}}edited {}", "v".repeat(300))).await;
    nodes.run("CONFIG SET notify-keyspace-events Kg").await;
    for words in ["HSET {k}fields a 1 b 2", "ZADD {k}small 2 a 1 b", "SET {k}put-off v PXAT 99999999990000"] {
        nodes.run(words).await;
    }
    // That part goes into table files, and the rest stays in the log.
    for process in &mut nodes.processes {
        assert!(process.terminate().await.success());
    }
    nodes = start(&mut cluster, &flags).await;
    cluster.run("map grow kv --shards 8 --wait").await;
    for words in [
        "HPEXPIREAT {k}fields 99999999999999 FIELDS 1 a",
        "RPUSH {k}packed a b c",
        "GEOADD {k}places 13.4 52.5 home",
        "PFADD {k}visitors a b c",
        "SETRANGE {k}edited 100 changed",
        "ZADD {k}small 3 c",
        "PEXPIREAT {k}put-off 99999999999999",
    ] {
        nodes.run(words).await;
    }
    cluster.run("backup backup").await;
    cluster.run(&format!("backup backup-s --endpoints {}", nodes.lone_address)).await;
    let answers = answers(&cluster, &mut nodes).await;
    until_archived(&cluster, 2).await;
    // A planned stop brings its archive up to date.
    assert!(nodes.processes[2].terminate().await.success());
    drop(nodes);
    fs::write(sample.with_extension("json"), format!("{answers:#}\n")).unwrap();
    let parts = ["c", "g1", "s", "backup", "backup-s", "archive", "archive-s"];
    pack(&sample.with_extension("tar.gz"), &parts, &cluster);
}

async fn open(sample: &Path, parts: &[&str]) {
    let mut cluster = cluster(1).await;
    tar(&[&["-xzf", sample.with_extension("tar.gz").to_str().unwrap()], parts].concat(), &cluster.path(""));
    if parts[0] != "c" {
        let source = if parts[0] == "archive" { flag(&cluster) } else { "backup".to_owned() };
        for words in [" --data-dir c", " --data-dir g1 --group g1", "-s --data-dir s"] {
            cluster.run(&format!("restore {source}{words}")).await;
        }
    }
    let mut nodes = start(&mut cluster, "").await;
    let now = answers(&cluster, &mut nodes).await;
    let then = serde_json::from_slice(&fs::read(sample.with_extension("json")).unwrap()).unwrap();
    assert!(includes(&now, &then), "{now:#}");
}

#[tokio::test]
async fn every_kind_of_state_opens() {
    for sample in ["features", "later-features"].map(|name| Path::new(FOLDER).join("3").join(name)) {
        if std::env::var_os("WRITE_FORMAT").is_some() && !sample.with_extension("tar.gz").exists() {
            write(&sample).await;
        }
        for parts in [&["c", "g1", "s"][..], &["backup", "backup-s"], &["archive", "archive-s"]] {
            open(&sample, parts).await;
        }
    }
}

#[tokio::test]
async fn a_program_that_uses_the_released_api_works() {
    api::run(&cluster(1).await.client).await.unwrap();
}

#[test]
fn no_command_is_added_to_a_released_level() {
    let released = fs::read_to_string(format!("{FOLDER}/3/commands.txt")).unwrap();
    let released: BTreeSet<_> = released.lines().collect();
    let now = COMMANDS.iter().filter(|it| it.level <= Level::THREE).map(|it| it.name).collect();
    let differing: Vec<_> = released.symmetric_difference(&now).collect();
    assert!(differing.is_empty(), "release 0.3 differs in {differing:?}; a new command needs a new level");
}
