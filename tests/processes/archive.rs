//! `--archive`, `archive`, and `restore` from one.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use shardwright_testkit::{Cluster, Connection, Process, bootstrap, dial_tcp, eventually, free_address};
use tokio::time::sleep;

use crate::support::{cluster, json, metric, refused, until_logged};

pub fn flag(cluster: &Cluster) -> String {
    format!("--archive file://{}", cluster.path("archive").display())
}

/// A time that is after every write so far, and before any that follows.
async fn moment() -> String {
    sleep(Duration::from_millis(5)).await;
    let now = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    sleep(Duration::from_millis(5)).await;
    now
}

/// Waits until this many clusters can be restored to now.
pub async fn until_archived(cluster: &Cluster, count: usize) {
    let now = moment().await;
    eventually("the archive catches up", async || {
        let listed = json(cluster, &format!("archive list {}", flag(cluster))).await;
        let ends = listed["clusters"]
            .as_array()?
            .iter()
            .filter_map(|it| it["window"].as_array()?.last()?["to"].as_str());
        (ends.filter(|end| **end >= *now).count() == count).then_some(())
    })
    .await
}

async fn connect(address: &str) -> Connection {
    let mut connection = eventually("it listens", async || dial_tcp()(address.to_owned()).await.ok()).await;
    // It opens this port before its other one, and answers only once it has both.
    assert_eq!(connection.run("PING").await, "+PONG");
    connection
}

/// Starts a store of one node with no controller. It also gives the node's own address.
pub async fn lone(cluster: &Cluster, name: &str, flags: &str) -> (Process, Connection, String) {
    let (address, redis) = (free_address(), free_address());
    let node = cluster.node(name, &format!("store --standalone --listen {address} --redis {redis} {flags}"));
    (node, connect(&redis).await, address)
}

fn objects(cluster: &Cluster, kind: &str) -> Vec<PathBuf> {
    let folders = fs::read_dir(cluster.path("archive")).unwrap().map(|it| it.unwrap().path().join(kind));
    let mut paths: Vec<_> =
        folders.flat_map(|it| fs::read_dir(it).unwrap()).map(|it| it.unwrap().path()).collect();
    paths.sort();
    paths
}

#[tokio::test]
async fn a_flushall_and_the_loss_of_every_node_are_undone_to_the_write() {
    let mut cluster = cluster(1).await;
    cluster.controllers.clear();
    let archive = flag(&cluster);
    cluster.addresses = (0..3).map(|_| free_address()).collect();
    let redis = [(); 3].map(|()| free_address());
    let start = |id: usize| {
        let founders = bootstrap(&cluster.addresses);
        cluster.node(
            &format!("s{id}"),
            &format!(
                "store --standalone --id {id} --redis {} --bootstrap {founders} {archive}",
                redis[id - 1]
            ),
        )
    };
    let mut nodes = [1, 2, 3].map(start);
    until_archived(&cluster, 1).await;
    let leader = json(&cluster, "member list").await["leader"].as_u64().unwrap() as usize - 1;
    let mut client = connect(&redis[(leader + 1) % 3]).await;
    let mut moments = Vec::new();
    for count in 1..=60 {
        assert_eq!(client.run("RPUSH list x").await.integer(), Some(count));
        moments.push(moment().await);
        if count == 30 {
            nodes[leader].kill();
        }
    }
    assert_eq!([client.run("FLUSHALL").await, client.run("SET after flush").await], ["+OK", "+OK"]);
    until_archived(&cluster, 1).await;
    assert!(cluster.run("status").await.contains("Archive: 20"));
    drop(nodes);
    assert_eq!(cluster.path("archive").metadata().unwrap().permissions().mode() & 0o077, 0);

    for count in [1, 30, 31, 60] {
        cluster.run(&format!("restore {archive} --at {} --data-dir r{count}", moments[count - 1])).await;
        let (_node, mut client, _) = lone(&cluster, &format!("r{count}"), "").await;
        assert_eq!(
            [client.run("LLEN list").await, client.run("DBSIZE").await],
            [&*format!(":{count}"), ":1"]
        );
    }
    for (time, cause) in [
        ("2026-01-31T12:00:00", "no zone"),
        ("2020-01-31T12:00:00+02:00", "outside"),
        ("2999-01-31T12:00:00Z", "outside"),
    ] {
        for said in [cause, "The window of the standalone store is 20"] {
            refused(&cluster, &format!("restore {archive} --at {time} --data-dir never"), 1, said).await;
        }
    }
    assert!(!cluster.path("never").exists());

    // A restored cluster goes on in the same archive. It stops at once, and its last write is there all the same.
    cluster.run(&format!("restore {archive} --data-dir second")).await;
    let (mut node, mut client, _) = lone(&cluster, "second", &archive).await;
    until_archived(&cluster, 1).await;
    assert_eq!(client.run("APPEND after ed").await, ":7");
    assert!(node.terminate().await.success());
    cluster.run(&format!("restore {archive} --data-dir third")).await;
    assert_eq!(lone(&cluster, "third", "").await.1.run("GET after").await, "$flushed");

    let _stranger = lone(&cluster, "stranger", &archive).await;
    until_archived(&cluster, 1).await;
    refused(&cluster, &format!("restore {archive} --data-dir never"), 1, "choose one with --cluster").await;
    let verified = json(&cluster, &format!("archive verify {archive}")).await;
    let first = verified["clusters"][0]["cluster"].as_str().unwrap();
    cluster.run(&format!("restore {archive} --cluster {first} --data-dir first")).await;
    assert_eq!(lone(&cluster, "first", "").await.1.run("GET after").await, "$flush");
}

#[tokio::test]
async fn any_object_that_is_missing_or_damaged_is_named_and_nothing_less_is_restored() {
    let cluster = cluster(1).await;
    let archive = flag(&cluster);
    let (mut node, mut client, _) = lone(&cluster, "s", &archive).await;
    for _ in 0..3 {
        until_archived(&cluster, 1).await;
        client.run("INCR count").await;
    }
    assert!(node.terminate().await.success());
    let log = objects(&cluster, "log");
    let others = ["base", "chunk", "head"].map(|kind| objects(&cluster, kind).remove(0));
    for path in log[log.len() - 2..].iter().chain(&others) {
        let (bytes, name) = (fs::read(path).unwrap(), path.file_name().unwrap().to_str().unwrap());
        let mut flipped = bytes.clone();
        flipped[bytes.len() / 2] ^= 4;
        fs::write(path, flipped).unwrap();
        refused(
            &cluster,
            &format!("restore {archive} --data-dir new"),
            1,
            &format!("{name} in the archive is damaged"),
        )
        .await;
        let verified = cluster.try_run(&format!("archive verify {archive}")).await;
        assert!(!verified.status.success() && String::from_utf8_lossy(&verified.stdout).contains(name));

        fs::remove_file(path).unwrap();
        // Only the end of a segment is known from the next one's name.
        let known = match name.split('-').collect::<Vec<_>>()[..] {
            [_, _, index, hash, _] => format!("log/*-{index}-{hash}-*"),
            [_, _] => "head/*".to_owned(),
            _ => name.to_owned(),
        };
        refused(&cluster, &format!("restore {archive} --data-dir new"), 1, &format!("{known} is missing"))
            .await;
        refused(&cluster, &format!("archive verify {archive}"), 1, "1 problem").await;
        fs::write(path, bytes).unwrap();
    }
    cluster.run(&format!("restore {archive} --data-dir new")).await;
    assert_eq!(lone(&cluster, "new", "").await.1.run("GET count").await, "$3");
    for (url, cause) in [
        ("archive", "not a usable URL"),
        ("file://archive", "three slashes"),
        ("ftp://a/b", "no kind of storage"),
    ] {
        refused(
            &cluster,
            &format!("store --standalone --archive {url} --redis 127.0.0.1:0 --data-dir never"),
            1,
            cause,
        )
        .await;
    }
}

#[tokio::test]
async fn an_archive_that_cannot_be_written_shows_everywhere_and_one_that_was_wiped_starts_again() {
    let mut cluster = cluster(1).await;
    fs::write(cluster.path("archive"), "in the way").unwrap();
    let (_node, mut client, address) =
        lone(&cluster, "s", &format!("{} --archive-keep 4s", flag(&cluster))).await;
    cluster.addresses = vec![address.clone()];
    let until_failing = async |value| {
        eventually("the metric shows it", async || {
            (metric(&address, &[], "archive_failing")? == value).then_some(())
        })
        .await
    };
    until_failing(1.0).await;
    assert_eq!(client.run("SET k v").await, "+OK");
    refused(&cluster, "check", 1, "1 check failed").await;
    assert!(cluster.run("status").await.starts_with("Not healthy: it serves, but its archive is failing"));

    fs::remove_file(cluster.path("archive")).unwrap();
    until_archived(&cluster, 1).await;
    fs::rename(cluster.path("archive"), cluster.path("wiped")).unwrap();
    until_archived(&cluster, 1).await;
    until_failing(0.0).await;
    cluster.run(&format!("restore {} --data-dir new", flag(&cluster))).await;
    assert_eq!(lone(&cluster, "new", "").await.1.run("GET k").await, "$v");
}

#[tokio::test]
async fn one_store_goes_back_under_its_running_controller_but_never_while_the_old_one_runs() {
    let mut cluster = cluster(1).await;
    let archive = flag(&cluster);
    cluster.run("map create kv --shards 4 --mode durable --lease 2s").await;
    cluster.run("join a b").await;
    for group in ["g1", "g2"] {
        cluster.add_store(group, 1, &archive).await;
    }
    cluster.join_stores(&["g1", "g2"]).await;
    until_archived(&cluster, 2).await;
    let mut redis = cluster.redis();
    let mut times = Vec::new();
    for value in ["good", "bad"] {
        for key in 0..20 {
            assert_eq!(redis.run(&format!("SET key{key} {value}")).await, "+OK");
        }
        times.push(moment().await);
    }
    // Since then one group has left, and another has joined.
    cluster.add_store("g3", 1, "").await;
    cluster.join_stores(&["g3"]).await;
    cluster.run("leave g1 --map kv --wait").await;
    until_archived(&cluster, 2).await;
    cluster.stores.remove("g1");
    let other_map = json(&cluster, "query").await;
    let start = |cluster: &Cluster, group: &str| {
        let redis = free_address();
        (
            cluster
                .node(group, &format!("store --group {group} --listen {} --redis {redis}", free_address())),
            redis,
        )
    };
    for group in ["g1", "g2"] {
        cluster.run(&format!("restore {archive} --at {} --group {group} --data-dir {group}", times[0])).await;
    }

    let (mut trial, _) = start(&cluster, "g1");
    until_logged(&trial, "still runs under this controller", 1).await;
    assert!(!trial.exited().await.success());
    assert_eq!(redis.run("GET key0").await, "$bad");

    cluster.stores.clear();
    cluster.stores = ["g1", "g2"].map(|group| (group.to_owned(), vec![start(&cluster, group)])).into();
    eventually("the map waits for g3", async || {
        cluster.run("status --map kv").await.find("g3 to say what it holds")
    })
    .await;
    let words = format!("store --group g3 --listen {} --redis {}", free_address(), free_address());
    until_logged(&cluster.node("g3-1", &words), "start the group again on empty directories", 1).await;
    let _empty = cluster.node("g3", &words);
    let mut redis = cluster.redis();
    for key in 0..20 {
        assert_eq!(redis.run(&format!("GET key{key}")).await, "$good");
    }
    cluster.run("status --map kv --wait").await;
    cluster.run("check").await;
    assert_eq!(json(&cluster, "query").await, other_map);
}
