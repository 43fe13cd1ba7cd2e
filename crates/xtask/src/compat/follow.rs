//! `copy --follow` under writes and broken connections, and RDB files in both directions.

use std::{
    cell::Cell,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use shardwright_testkit::{Cluster, Connection, dial_tcp, eventually, free_address};

use crate::systems::{ours, valkey};

/// Most of these would show if they were applied twice. `N` is a number that rises.
const WRITES: [&str; 14] = [
    "INCR count",
    "MULTI",
    "RPUSH {q}in N",
    "LMOVE {q}in {q}out LEFT RIGHT",
    "EXEC",
    "XADD events MAXLEN ~ 100 * n N",
    "XREADGROUP GROUP g c COUNT 1 STREAMS events >",
    "PFADD visitors N",
    "PFCOUNT visitors",
    "GEOADD places 13.N 38.N N",
    "HSETEX timed EX 100000 FIELDS 1 N v",
    "SET brief v PX 20",
    "EVAL redis.call('sadd',KEYS[1],ARGV[1],-ARGV[1])redis.call('spop',KEYS[1]) 1 picks N",
    // It would expire in the target long before the snapshot is loaded, if the target decided that.
    "PEXPIRE session 3000",
];

const LIBRARY: &str = "#!lua name=l\nredis.register_function('one', function() return 1 end)";

pub async fn connect(address: &str) -> Connection {
    eventually("it listens", async || dial_tcp()(address.to_owned()).await.ok()).await
}

async fn expect_equal(cluster: &Cluster, from: &str, to: &str) -> Result<()> {
    let said = cluster.run(&format!("copy redis://{from} redis://{to} --verify")).await;
    ensure!(said.starts_with("Compared") && said.contains("they are equal"), "{said}");
    Ok(())
}

/// `source` is a Valkey. The copy ends up in `target`, whatever that had.
pub async fn follow(cluster: &Cluster, source: &str, target: &str, name: &str) -> Result<()> {
    let (mut writer, mut operator) = (connect(source).await, connect(source).await);

    operator.call(&["FUNCTION", "LOAD", "REPLACE", LIBRARY]).await?;
    for command in [
        "CONFIG SET repl-diskless-sync-delay 0",
        "XGROUP CREATE events g $ MKSTREAM",
        "SET session v PX 3000",
    ] {
        operator.run(command).await;
    }
    let keys = operator.run("DBSIZE").await.integer().unwrap_or(0);
    let (started, is_over) = (Instant::now(), Cell::new(false));
    let mut copy = cluster
        .spawn(name, cluster.command(&format!("copy redis://{source} redis://{target} --follow --mirror")));
    let writing = async {
        for number in (1..).take_while(|_| !is_over.get()) {
            for command in WRITES {
                let words: Vec<_> = command
                    .split(' ')
                    .map(|it| {
                        if it == "N" || it.ends_with(".N") {
                            it.replace('N', &number.to_string())
                        } else {
                            it.into()
                        }
                    })
                    .collect();
                let reply = writer.call(&words).await?;
                ensure!(reply.error().is_none(), "{command}: {reply:?}");
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        ensure!(writer.run("PERSIST session").await == ":1");
        Ok(())
    };
    let disturbing = async {
        while !copy.log().contains("caught up") {
            ensure!(!copy.has_exited(), "{}", copy.log());
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        let took = started.elapsed();
        for _ in 0..3 {
            let break_link =
                async || (connect(source).await.run("CLIENT KILL TYPE replica").await == ":1").then_some(());
            eventually("the copy is attached", break_link).await;
            if name == "standalone" {
                connect(target).await.run("CLIENT KILL TYPE normal").await;
            }
            tokio::time::sleep(Duration::from_millis(400)).await;
        }
        is_over.set(true);
        Ok(took)
    };
    let ((), took) = tokio::try_join!(writing, disturbing)?;
    let (stopped, memory) = (Instant::now(), copy.memory("VmHWM") >> 20);
    ensure!(copy.terminate().await.success() && !copy.log().contains("afresh"), "{}", copy.log());
    let (rate, stopped) = (keys as f64 / took.as_secs_f64(), stopped.elapsed());
    println!(
        "following into the {name} store: {rate:.0} keys a second, in {memory} MiB; writers stopped for {stopped:.0?}"
    );
    ensure!(connect(target).await.run("CONFIG GET import-mode").await.items()[1] == "$no");
    expect_equal(cluster, source, target).await
}

/// Valkey loads the files that the store gives, and the store loads Valkey's.
pub async fn files(cluster: &Cluster, source: &str, store: &str) -> Result<()> {
    let save = |address: &str, file: &str| -> Result<()> {
        let (host, port) = address.split_once(':').unwrap_or_default();
        let output = Command::new("valkey-cli")
            .args(["-h", host, "-p", port, "--rdb"])
            .arg(cluster.path(file))
            .output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    };
    ensure!(connect(source).await.run("SAVE").await.is_ok());
    std::fs::rename(cluster.path("first/dump.rdb"), cluster.path("theirs.rdb"))?;
    cluster.run(&format!("copy theirs.rdb redis://{store} --mirror")).await;
    cluster.run(&format!("copy redis://{store} copied.rdb")).await;
    save(store, "synced.rdb")?;
    for file in ["copied.rdb", "synced.rdb"] {
        let (address, directory) = (free_address(), cluster.path("").display().to_string());
        let _valkey = valkey::server(
            cluster,
            &format!("of-{file}"),
            &address,
            &format!("--dir {directory} --dbfilename {file}"),
        );
        while connect(&address).await.run("DBSIZE").await.error().is_some() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        expect_equal(cluster, source, &address).await?;
    }
    let whole = std::fs::read(cluster.path("theirs.rdb"))?;
    std::fs::write(cluster.path("cut.rdb"), &whole[..whole.len() - 9])?;
    let refused = cluster.try_run(&format!("copy cut.rdb redis://{store} --mirror")).await;
    ensure!(String::from_utf8_lossy(&refused.stderr).contains("nothing was copied: cannot read cut.rdb"));
    Ok(())
}

/// A transaction that a cluster cannot apply whole, a source that refuses PSYNC, and a source of several shards.
pub async fn edges(cluster: &Cluster, standalone: &str, sharded: &str) -> Result<()> {
    let [plain, first, second] = [(); 3].map(|()| free_address());
    let flags =
        |is_cluster| format!("--repl-diskless-sync-delay 0 --cluster-enabled {is_cluster} --cluster-port 0");
    let _plain = valkey::server(cluster, "plain", &plain, &flags("no"));
    let mut source = connect(&plain).await;
    let mut copy = cluster.spawn(
        "stopped",
        cluster.command(&format!("copy redis://{plain} redis://{sharded} --follow --mirror")),
    );
    eventually("it catches up", async || copy.log().find("caught up")).await;
    source.run("MSET a 1 b 2").await;
    ensure!(
        !copy.exited().await.success() && copy.log().contains("cannot apply MSET on key \"a\""),
        "{}",
        copy.log()
    );

    source.run("ACL SETUSER default -psync -sync").await;
    let words = format!("copy redis://{plain} redis://{standalone} --mirror");
    ensure!(
        String::from_utf8_lossy(&cluster.try_run(&format!("{words} --follow")).await.stderr)
            .contains("refuses PSYNC")
    );
    cluster.run(&words).await;
    let mut target = connect(standalone).await;
    target
        .call(&["MSET", "own", "1", "shardwright:unfinished-copy", &format!("{plain}/0 scanning 1")])
        .await?;
    let refused = cluster.try_run(&words.replace("--mirror", "--follow")).await;
    ensure!(
        String::from_utf8_lossy(&refused.stderr).contains("Add --mirror")
            && target.run("EXISTS own").await == ":1"
    );

    let buses = [(); 2].map(|()| free_address().rsplit(':').next().unwrap_or_default().to_owned());
    let shard = |name, address: &String, bus| {
        let host = address.split(':').next().unwrap_or_default();
        valkey::server(
            cluster,
            name,
            address,
            &format!("{} --cluster-port {bus} --cluster-announce-ip {host}", flags("yes")),
        )
    };
    let _shards = [shard("shard1", &first, &buses[0]), shard("shard2", &second, &buses[1])];
    let mut shards = [connect(&first).await, connect(&second).await];
    shards[0].run("CLUSTER ADDSLOTSRANGE 0 8191").await;
    shards[1].run("CLUSTER ADDSLOTSRANGE 8192 16383").await;
    shards[0].run(&format!("CLUSTER MEET {} {}", second.replace(':', " "), buses[1])).await;
    for (address, key) in [(&first, "b"), (&second, "a")] {
        eventually("the cluster serves", async || {
            connect(address).await.run(&format!("INCR {key}")).await.integer()
        })
        .await;
    }
    let mut copy = cluster.spawn(
        "shards",
        cluster.command(&format!("copy redis://{first} redis://{standalone} --follow --mirror")),
    );
    eventually("it catches up", async || copy.log().find("caught up")).await;
    ensure!(shards[0].run("INCR b").await == ":2" && shards[1].run("INCR a").await == ":2");
    for shard in &mut shards {
        ensure!(
            shard.call(&["FUNCTION", "LOAD", &LIBRARY.replace("=l", "=m").replace("one", "two")]).await?
                == "$m"
        );
        ensure!(shard.run("FUNCTION DELETE m").await.is_ok());
    }
    ensure!(copy.terminate().await.success(), "{}", copy.log());
    expect_equal(cluster, &first, standalone).await
}

/// A new standalone store, and the address of its leader.
pub async fn new_store(binary: &Path) -> (Cluster, String) {
    let cluster = ours::standalone(binary, "").await;
    let leader = cluster.stores["g0"][cluster.store_leader("g0").await].1.clone();
    (cluster, leader)
}

/// The seconds that a new store takes for so many pipelined SETs.
async fn time_sets(binary: &Path, keys: u32) -> Result<f64> {
    let (_cluster, store) = &new_store(binary).await;
    let started = Instant::now();
    let pipelines = (0..4).map(async |client| {
        let mut connection = connect(store).await;
        for first in (0..keys).step_by(250).skip(client).step_by(4) {
            let sets: Vec<_> = (first..first + 250)
                .map(|it| ["SET".to_owned(), format!("key:{it}"), "v".repeat(64)])
                .collect();
            connection.send(&sets).await?;
            for _ in &sets {
                ensure!(connection.receive().await?.is_ok());
            }
        }
        Ok(())
    });
    futures::future::try_join_all(pipelines).await?;
    Ok(started.elapsed().as_secs_f64())
}

/// Copies small keys, beside the rate of pipelined SETs. Each gets a new store, so that neither pays for earlier writes.
pub async fn small_keys(binary: &Path, keys: u32) -> Result<()> {
    let sets = time_sets(binary, keys).await?;
    let ((cluster, store), address) = (&new_store(binary).await, free_address());
    let _valkey = valkey::server(cluster, "small", &address, "--enable-debug-command yes");
    connect(&address).await.run(&format!("DEBUG POPULATE {keys} key 64")).await;
    let mut target = connect(store).await;
    let started = Instant::now();
    let mut copy =
        cluster.spawn("small-copy", cluster.command(&format!("copy redis://{address} redis://{store}")));
    while target.run("DBSIZE").await.integer() < Some(keys.into()) && !copy.has_exited() {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let (copied, memory) = (started.elapsed().as_secs_f64(), copy.try_memory("VmHWM").unwrap_or(0) >> 20);
    while !copy.has_exited() {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    ensure!(copy.exited().await.success(), "{}", copy.log());
    let [of_sets, with_comparing] = [copied, started.elapsed().as_secs_f64()].map(|it| sets / it);
    println!(
        "small keys: {:.0} a second, in {memory} MiB, which is {of_sets:.2}x pipelined SETs, and {with_comparing:.2}x with the comparison",
        f64::from(keys) / copied
    );
    Ok(())
}
