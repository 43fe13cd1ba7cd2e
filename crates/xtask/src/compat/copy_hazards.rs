//! Sources that a copy could get wrong. Each is copied whole, or the copy fails and says why.

use anyhow::{Result, ensure};
use shardwright_testkit::{Cluster, Connection, Process, dial_tcp, eventually, free_address};

use crate::systems::{ours, valkey};

struct Server {
    process: Process,
    address: String,
    connection: Connection,
}

async fn connect(address: &str) -> Connection {
    let answering = async || {
        let mut connection = dial_tcp()(address.to_owned()).await.ok()?;
        (connection.call(&["PING"]).await.ok()? == "+PONG").then_some(connection)
    };
    eventually("a server answers", answering).await
}

impl Server {
    async fn start(cluster: &Cluster, flags: &str) -> Self {
        let address = free_address();
        let process =
            valkey::server(cluster, &address, &address, &format!("--enable-debug-command yes {flags}"));
        Self { process, connection: connect(&address).await, address }
    }

    async fn run(&mut self, commands: &[&str]) -> Result<()> {
        for command in commands {
            let reply = self.connection.run(command).await;
            ensure!(reply.error().is_none(), "{command}: {reply:?}");
        }
        Ok(())
    }
}

/// Runs a copy that must end with `status`, and say `words`. Gives all that it said.
async fn copy(
    cluster: &Cluster,
    from: &str,
    to: &str,
    flags: &str,
    status: i32,
    words: &str,
) -> Result<String> {
    let output = cluster.try_run(&format!("copy redis://{from} redis://{to} {flags}")).await;
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(
        output.status.code() == Some(status) && said.contains(words),
        "copy {flags} gave {}: {said}",
        output.status
    );
    Ok(said)
}

pub async fn run(cluster: &Cluster) -> Result<()> {
    replica(cluster).await?;
    half_moved_slot(cluster).await?;
    hidden_databases(cluster).await?;
    target_that_loses_keys(cluster).await?;
    unfinished_load(cluster).await?;
    changes_meanwhile(cluster).await?;
    unfinished(cluster).await?;
    there_and_back(cluster).await
}

async fn replica(cluster: &Cluster) -> Result<()> {
    let mut primary = Server::start(cluster, "").await;
    let replica = Server::start(cluster, &format!("--replicaof {}", primary.address.replace(':', " "))).await;
    copy(cluster, &replica.address, &primary.address, "--overwrite", 1, "is a replica").await?;
    ensure!(primary.connection.run("DBSIZE").await == ":0");
    Ok(())
}

async fn half_moved_slot(cluster: &Cluster) -> Result<()> {
    let flags = "--cluster-enabled yes --cluster-databases 2";
    let (mut old, mut new) = (Server::start(cluster, flags).await, Server::start(cluster, flags).await);
    let target = Server::start(cluster, "").await;
    let host = old.address.split(':').next().unwrap_or_default().to_owned();
    for node in [&mut old, &mut new] {
        node.run(&[&format!("CONFIG SET cluster-announce-ip {host}")]).await?;
    }
    old.run(&["CLUSTER ADDSLOTSRANGE 0 16383", &format!("CLUSTER MEET {}", new.address.replace(':', " "))])
        .await?;
    let mut ids = Vec::new();
    for node in [&mut old, &mut new] {
        let has_met = async || {
            let info = String::from_utf8(node.connection.run("CLUSTER INFO").await.bytes()?.into()).ok()?;
            (info.contains("cluster_state:ok") && info.contains("known_nodes:2")).then_some(())
        };
        eventually("the cluster has formed", has_met).await;
        ids.push(String::from_utf8(
            node.connection.run("CLUSTER MYID").await.bytes().unwrap_or_default().into(),
        )?);
    }
    old.run(&["MSET {foo}1 v {foo}2 v", "SELECT 1", "SET second v", "SELECT 0"]).await?;
    copy(cluster, &old.address, &target.address, "", 0, "Compared 3 keys: they are equal").await?;

    // Only the node that has no slot yet knows of the move.
    new.run(&[&format!("CLUSTER SETSLOT 12182 IMPORTING {}", ids[0])]).await?;
    old.run(&[&format!("MIGRATE {} {{foo}}1 0 9000", new.address.replace(':', " "))]).await?;
    copy(cluster, &old.address, &target.address, "--mirror", 1, "slot 12182").await?;
    new.run(&["CLUSTER SETSLOT 12182 STABLE"]).await?;
    copy(cluster, &old.address, &target.address, "--mirror", 1, "slot 12182").await.map(drop)
}

/// The target takes no writes for a while, so that the source can change in the middle of the copy.
async fn changes_meanwhile(cluster: &Cluster) -> Result<()> {
    for restarts in [true, false] {
        let (mut source, mut target) = (Server::start(cluster, "").await, Server::start(cluster, "").await);
        source.run(&["DEBUG POPULATE 30000"]).await?;
        // The list is among the first keys to be copied, so that most are still to come.
        let first = source.connection.run("SCAN 0").await;
        let list = str::from_utf8(first.items()[1].items()[0].bytes().unwrap_or_default())?;
        source.run(&[&format!("DEL {list}"), &format!("RPUSH {list} a b c"), "SAVE"]).await?;
        let words = format!("copy redis://{} redis://{}", source.address, target.address);
        let mut copying = cluster.spawn(&format!("copy-{restarts}"), cluster.command(&words));
        while target.connection.run(&format!("EXISTS {list}")).await == ":0" {
            ensure!(!copying.has_exited(), "{}", copying.log());
        }
        target.run(&["CLIENT PAUSE 50000 WRITE"]).await?;
        let has_progress = async || copying.log().contains(" of 30000 keys").then_some(());
        eventually("a line shows how far it has got", has_progress).await;
        if restarts {
            source.process.restart()
        } else {
            source.run(&[&format!("LPOP {list}")]).await?
        }
        target.run(&["CLIENT UNPAUSE"]).await?;
        let cause = if restarts { "restarted" } else { &format!("key {list:?}") };
        ensure!(
            copying.exited().await.code() == Some(1) && copying.log().contains(cause),
            "{}",
            copying.log()
        );
    }
    Ok(())
}

/// What a failed copy leaves must never pass for whole, and only a copy may write to it.
async fn unfinished(cluster: &Cluster) -> Result<()> {
    let mut source = Server::start(cluster, "").await;
    let mut target = Server::start(cluster, "--databases 2 --dbfilename half.rdb").await;
    source.run(&["SET k 1", "SELECT 3", "SET third 3", "SELECT 0"]).await?;
    for _ in 0..2 {
        copy(cluster, &source.address, &target.address, "", 1, "no database to go to").await?;
    }
    source.run(&["SET k 2"]).await?;
    copy(cluster, &source.address, &target.address, "--verify", 1, "another value").await?;
    ensure!(target.connection.run("GET k").await == "$1", "--verify has written");

    target.run(&["SAVE"]).await?;
    let file = format!("{}/half.rdb", target.address);
    let refused = cluster.try_run(&format!("copy {file} redis://{} --mirror", source.address)).await;
    ensure!(String::from_utf8_lossy(&refused.stderr).contains("may lack keys"), "{refused:?}");

    cluster.run(&format!("copy redis://{}/3 third.rdb", source.address)).await;
    cluster.run(&format!("copy third.rdb redis://{}/1", target.address)).await;
    target.run(&["SELECT 1"]).await?;
    ensure!(target.connection.run("GET third").await == "$3");
    Ok(())
}

/// The source's user may run neither INFO nor SELECT.
async fn hidden_databases(cluster: &Cluster) -> Result<()> {
    let mut source = Server::start(cluster, "").await;
    source.run(&["ACL SETUSER reader on >secret ~* +@read", "SET a 1", "SELECT 1", "SET b 2"]).await?;
    let words = |database| format!("copy redis://reader:secret@{}{database} hidden.rdb", source.address);
    let refusal = String::from_utf8(cluster.try_run(&words("")).await.stderr)?;
    ensure!(refusal.contains("end its URL with /0") && !cluster.path("hidden.rdb").exists(), "{refusal}");
    let said = cluster.run(&words("/0")).await;
    ensure!(said.contains("Copied 1 key"), "{said}");
    Ok(())
}

/// The copy fails at the next change, or else at its end. It deletes nothing that the target has got since.
async fn target_that_loses_keys(cluster: &Cluster) -> Result<()> {
    let mut source = Server::start(cluster, "--repl-diskless-sync-delay 0").await;
    let mut target = Server::start(cluster, "").await;
    source.run(&["SET early 1"]).await?;
    let words = format!("copy redis://{} redis://{} --follow", source.address, target.address);
    for has_change in [true, false] {
        let mut following = cluster.spawn(&format!("losing-{has_change}"), cluster.command(&words));
        eventually("it catches up", async || following.log().find("caught up")).await;
        target.run(&["FLUSHALL", "SET own 1"]).await?;
        let status = if has_change {
            source.run(&["SET late 2"]).await?;
            following.exited().await
        } else {
            following.terminate().await
        };
        ensure!(!status.success() && following.log().contains("has lost keys"), "{}", following.log());
        ensure!(target.connection.run("DEL own").await == ":1");
    }

    // What a killed one leaves is undone by the next copy.
    let marker = format!("{}/0 following:None:None 1", source.address);
    target.connection.call(&["SET", "shardwright:unfinished-copy", &marker]).await?;
    target.run(&["CONFIG SET import-mode yes"]).await?;
    copy(cluster, &source.address, &target.address, "", 0, "they are equal").await?;
    ensure!(target.connection.run("CONFIG GET import-mode").await.items()[1] == "$no");
    Ok(())
}

/// It goes on with the same file, and not with another of the same name, which may lack keys that it has loaded.
async fn unfinished_load(cluster: &Cluster) -> Result<()> {
    let (mut source, mut target) =
        (Server::start(cluster, "").await, Server::start(cluster, "--databases 1").await);
    let save = format!("copy redis://{} changing.rdb --overwrite", source.address);
    let load = format!("copy changing.rdb redis://{}", target.address);
    let refusal = async || anyhow::Ok(String::from_utf8(cluster.try_run(&load).await.stderr)?);
    source.run(&["SET gone 1", "SELECT 1", "SET misfit 2"]).await?;
    cluster.run(&save).await;
    for _ in 0..2 {
        ensure!(refusal().await?.contains("the copy is unfinished"));
        target.run(&["SET gone 1"]).await?;
    }
    source.run(&["FLUSHALL", "SELECT 0", "SET kept 3"]).await?;
    cluster.run(&save).await;
    ensure!(refusal().await?.contains("Add --mirror"));
    Ok(())
}

async fn there_and_back(outer: &Cluster) -> Result<()> {
    let mut cluster = ours::standalone(&outer.binary, "").await;
    let (mut old, store) = (Server::start(&cluster, "").await, cluster.redis_addresses().remove(0));
    let uneven =
        "for i = 1, 9000 do redis.call('rpush', 'app:list', i > 8000 and string.rep('x', 70000) or i) end";
    old.connection.call(&["EVAL", uneven, "0"]).await?;
    old.run(&[
        "ACL SETUSER app on >secret ~app:* +@read +@connection",
        "RPUSH app:jobs a",
        "SELECT 1",
        "SET app:one 1",
        "SELECT 0",
    ])
    .await?;
    for stream in ["app:capped", "app:emptied"] {
        old.run(&[&format!("XGROUP CREATE {stream} g 0 MKSTREAM")]).await?;
        for id in 1..=5 {
            old.run(&[&format!("XADD {stream} {id}-1 f v")]).await?;
        }
        old.run(&[&format!("XREADGROUP GROUP g c STREAMS {stream} >")]).await?;
    }
    old.run(&["XTRIM app:capped MAXLEN 3", "XDEL app:capped 4-1", "XTRIM app:emptied MAXLEN 0"]).await?;
    copy(&cluster, &format!("app:secret@{}", old.address), &store, "", 0, "Compared 5 keys: they are equal")
        .await?;
    let mut new = connect(&store).await;
    for command in
        ["XPENDING app:capped g", "XRANGE app:capped - +", "XPENDING app:emptied g", "LLEN app:list"]
    {
        ensure!(new.run(command).await == old.connection.run(command).await, "{command}");
    }
    old.run(&["DEL app:list", "SET foreign v"]).await?;
    copy(&cluster, &format!("app:secret@{}", old.address), &store, "--mirror", 1, "--match").await?;
    copy(
        &cluster,
        &format!("app:secret@{}", old.address),
        &store,
        "--mirror --match app:*",
        0,
        "they are equal",
    )
    .await?;

    // The store moves to another group, and its first node has no data of its own any more.
    let first = cluster.stores.keys().next().cloned().unwrap_or_default();
    cluster.add_store("next", 1, "--standalone").await;
    cluster.run("join next --map kv").await;
    cluster.run(&format!("leave {first} --map kv --wait")).await;
    ensure!(new.run("LPOP app:jobs").await == "$a");
    old.run(&["SELECT 1", "DEL app:one", "SELECT 2", "SET finished v"]).await?;
    let said = copy(&cluster, &store, &old.address, "--overwrite", 0, "also has 3 keys").await?;
    ensure!(!said.contains("equal"), "{said}");
    copy(&cluster, &store, &old.address, "--mirror", 0, "Deleted 3 keys").await?;
    for (database, keys) in [(0, ":2"), (1, ":1"), (2, ":0")] {
        old.run(&[&format!("SELECT {database}")]).await?;
        ensure!(old.connection.run("DBSIZE").await == keys, "database {database}");
    }
    Ok(())
}
