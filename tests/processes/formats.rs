//! What a release stored must open in every later one.
//!
//! `tests/formats/N` has a controller's directory, a store node's and a backup of both, in format N. Never change
//! or remove one. When a format is released, run these tests once with `WRITE_FORMAT=1` and commit the new folder.

use std::{fs, path::Path, process::Command};

use serde_json::Value;
use shardwright_client::Client;
use shardwright_host::System;
use shardwright_replica::Level;
use shardwright_testkit::{Cluster, ClusterClient, Process, dial_tcp, eventually, free_address};

use crate::support::{call, cluster, json};

const RELEASED: [u32; 3] = [1, 2, 3];
pub const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats");
/// What shows that the controller's state is whole.
const QUESTIONS: [&str; 5] = ["query 0", "query 2", "query", "history", "history --map dbs --before 2"];

pub fn tar(words: &[&str], directory: &Path) {
    assert!(Command::new("tar").args(words).current_dir(directory).status().unwrap().success());
}

/// Makes a sample of these parts of the cluster's directory.
pub fn pack(sample: &Path, parts: &[&str], cluster: &Cluster) {
    let flags = ["--owner=0", "--group=0", "--sparse", "-czf", sample.to_str().unwrap()];
    tar(&[&flags, parts].concat(), &cluster.path(""));
}

/// On the directory `c`, and at a new address.
pub fn start_controller(cluster: &mut Cluster, flags: &str) -> Process {
    cluster.addresses = vec![free_address()];
    cluster.client = Client::new(&cluster.addresses).unwrap();
    cluster.node("c", &format!("controller --listen {} {flags}", cluster.addresses[0]))
}

/// A controller and a store node, on the directories `c` and `s`.
fn start(cluster: &mut Cluster) -> ([Process; 2], ClusterClient) {
    let controller = start_controller(cluster, "");
    let redis_address = free_address();
    let store = format!("store --group g1 --listen {} --redis {redis_address}", free_address());
    ([controller, cluster.node("s", &store)], ClusterClient::new(dial_tcp(), vec![redis_address]))
}

async fn answers(cluster: &Cluster) -> Value {
    futures::future::join_all(QUESTIONS.map(|words| json(cluster, words))).await.into()
}

fn retried_move(cluster: &Cluster) -> Value {
    let line = "POST /v1/maps/default/move";
    let body = r#"{"shard": 9, "group": "a", "pin": true}"#;
    call(&cluster.addresses[0], line, &[("Idempotency-Key", "kept")], body).1
}

/// Half of the state is in table files, from a planned stop, and half only in the log.
async fn write(folder: &Path) {
    let mut cluster = cluster(1).await;
    let (mut nodes, mut redis) = start(&mut cluster);
    cluster.run("map create kv --shards 4 --mode durable").await;
    let has_registered = async || cluster.run("status --map kv").await.contains("g1").then_some(());
    eventually("the store has registered", has_registered).await;
    for words in ["join a=s1:80,s2:80 --reason first", "join b=s3:80 --weight 2", "join g1 --map kv --wait"] {
        cluster.run(words).await;
    }
    for words in ["SET text short", "HSET hash a 1 b 2", "SET lease x PXAT 99999999999999", "SET gone x"] {
        redis.run(words).await;
    }
    for node in &mut nodes {
        assert!(node.terminate().await.success());
        node.restart();
    }
    for words in ["map create dbs --shards 2 --mode durable", "join db1 --map dbs", "drain a"] {
        cluster.run(words).await;
    }
    cluster.run("revert 2").await;
    retried_move(&cluster);
    for words in ["DEL gone", "SETRANGE long 20000 end", "HDEL hash a"] {
        redis.run(words).await;
    }
    cluster.run("backup backup --store kv").await;
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("answers.json"), format!("{:#}\n", answers(&cluster).await)).unwrap();
    drop(nodes);
    pack(&folder.join("data.tar.gz"), &["c", "s", "backup"], &cluster);
}

/// Whether `now` has all that `then` had. A later release may add fields, and a restore starts a new generation.
pub fn includes(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => then
            .iter()
            .all(|(name, then)| name == "generation" || now.get(name).is_some_and(|now| includes(now, then))),
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| includes(now, then))
        }
        _ => now == then,
    }
}

async fn open(folder: &Path, from_backup: bool) {
    let mut cluster = cluster(1).await;
    let archive = folder.join("data.tar.gz");
    let parts = if from_backup { &["backup"][..] } else { &["c", "s"] };
    tar(&[&["-xzf", archive.to_str().unwrap()], parts].concat(), &cluster.path(""));
    if from_backup {
        cluster.run("restore backup --data-dir c").await;
        cluster.run("restore backup --data-dir s --group g1").await;
    }
    let (_nodes, mut redis) = start(&mut cluster);
    let now = answers(&cluster).await;
    let then = fs::read(folder.join("answers.json")).unwrap();
    assert!(includes(&now, &serde_json::from_slice(&then).unwrap()), "{now:#}");
    assert_eq!(retried_move(&cluster)["version"], 5);
    for (words, reply) in [
        ("GET text", "$short"),
        ("HGETALL hash", "*[$b, $2]"),
        ("PEXPIRETIME lease", ":99999999999999"),
        ("EXISTS gone", ":0"),
        ("GETRANGE long 19999 -1", "$\\x00end"),
        ("SET text new", "+OK"),
    ] {
        assert_eq!(redis.run(words).await, reply, "{words}");
    }
    if !from_backup {
        assert_eq!(json(&cluster, "orders --map dbs").await["orders"][1]["step"], "prepare");
    }

    // Opening it raises only level 1, and raising the level loses nothing.
    let format: u64 = folder.file_name().unwrap().to_str().unwrap().parse().unwrap();
    let all_answer = async || {
        // The nodes are at new addresses, which they take a moment to record.
        let clusters = json(&cluster, "upgrade status").await["clusters"].clone();
        (0..2).all(|place| clusters[place]["nodes"][0]["release"].is_string()).then_some(clusters)
    };
    let clusters = eventually("both nodes answer", all_answer).await;
    assert_eq!([&clusters[0]["level"], &clusters[1]["level"]], [format.max(2); 2], "{clusters:#}");
    assert_eq!(json(&cluster, "upgrade finish").await["finished"], true);
    assert_eq!(answers(&cluster).await, now);
    assert_eq!(redis.run("HGETALL hash").await, "*[$b, $2]");
}

#[tokio::test]
async fn every_released_format_opens() {
    let folder = |format: u32| Path::new(FOLDER).join(format.to_string());
    let latest = Level::LATEST.number();
    if std::env::var_os("WRITE_FORMAT").is_some() && !folder(latest).join("data.tar.gz").exists() {
        write(&folder(latest)).await;
    }
    for format in RELEASED {
        let folder = folder(format);
        futures::join!(open(&folder, false), open(&folder, true));
    }
}

#[tokio::test]
async fn a_node_refuses_a_peer_of_a_newer_format() {
    let cluster = cluster(1).await;
    // A Hello: field 1 is the sender's format, and field 5 an empty message.
    let hello = async |format: u32| {
        let request = vec![b'R', 0x08, format as u8, 0x2a, 0];
        let reply = System::host(Default::default())
            .call_peer(&cluster.addresses[0], request.into(), Default::default())
            .await;
        String::from_utf8_lossy(&reply.unwrap()).into_owned()
    };
    assert!(hello(Level::LATEST.number()).await.contains("controller"));
    assert!(hello(Level::LATEST.number() + 1).await.contains("upgrade it"));
}
