//! Libraries that are built on Redis, and operators' tools, at their defaults.

use std::{path::Path, process::Command};

use anyhow::{Result, ensure};
use shardwright_testkit::{Cluster, Connection, Process, dial_tcp, eventually, free_address};

use crate::{source, systems::ours};

/// Each has a database of its own.
const JOB_LIBRARIES: [&str; 6] = ["bullmq", "django", "celery", "rq", "arq", "dramatiq"];
/// How many more jobs each must do after the leader is killed.
const JOBS: i64 = 5;

/// `python` is an interpreter that has the libraries.
pub async fn libraries(binary: &Path, python: &Path) -> Result<()> {
    in_a_cluster(binary, python).await?;
    let mut cluster = ours::standalone(binary, "--heartbeat 200ms").await;
    let follower = through_a_failover(&mut cluster, python).await?;
    tools(&cluster, &follower).await?;
    println!("libraries: they work in a cluster and through a failover, and so do the tools");
    Ok(())
}

pub fn script(program: impl AsRef<std::ffi::OsStr>, name: &str) -> Command {
    let mut command = Command::new(program);
    command.arg(source("crates/xtask/scripts/libraries").join(name)).env("PYTHONDONTWRITEBYTECODE", "1");
    command
}

async fn in_a_cluster(binary: &Path, python: &Path) -> Result<()> {
    let mut cluster = Cluster::start(binary, 1).await;
    cluster.run("map create kv --shards 8 --mode durable").await;
    for (group, nodes) in [("g1", 3), ("g2", 1)] {
        cluster.add_store(group, nodes, "--heartbeat 200ms").await;
    }
    cluster.join_stores(&["g1", "g2"]).await;
    for mut command in [script(python, "in_cluster.py"), script("node", "in_cluster.cjs")] {
        command.arg(&cluster.redis_addresses()[0]);
        let mut process = cluster.spawn("script", command);
        ensure!(process.exited().await.success(), "{}", process.log());
    }
    Ok(())
}

/// Gives the address of the node that the libraries used.
async fn through_a_failover(cluster: &mut Cluster, python: &Path) -> Result<String> {
    let leader = cluster.store_leader("g0").await;
    let follower = cluster.stores["g0"][(leader + 1) % 3].1.clone();
    let start = |(database, library): (usize, &str)| {
        let mut command =
            if library == "bullmq" { script("node", "jobs.cjs") } else { script(python, "jobs.py") };
        command
            .args((library != "bullmq").then_some(library))
            .env("REDIS_URL", format!("redis://{follower}/{database}"));
        cluster.spawn(library, command)
    };
    let mut flows: Vec<_> = JOB_LIBRARIES.into_iter().enumerate().map(start).collect();
    let mut connection = dial_tcp()(follower.clone()).await?;
    more_jobs_get_done(&mut connection, &mut flows).await?;
    let leader = cluster.store_leader("g0").await;
    ensure!(cluster.stores["g0"][leader].1 != follower, "the leader changed before it was killed");
    cluster.store_node("g0", leader).kill();
    more_jobs_get_done(&mut connection, &mut flows).await?;
    for flow in &mut flows {
        ensure!(flow.terminate().await.success(), "{}", flow.log());
        println!("{}", flow.log().lines().last().unwrap_or_default());
    }
    Ok(follower)
}

async fn more_jobs_get_done(connection: &mut Connection, flows: &mut [Process]) -> Result<()> {
    for (database, flow) in flows.iter_mut().enumerate() {
        connection.run(&format!("SELECT {database}")).await;
        let goal = connection.run("SCARD done").await.integer().unwrap_or(0) + JOBS;
        let has_ended = async || {
            (flow.has_exited() || connection.run("SCARD done").await.integer() >= Some(goal)).then_some(())
        };
        eventually("jobs get done", has_ended).await;
        ensure!(!flow.has_exited(), "{}", flow.log());
    }
    Ok(())
}

async fn tools(cluster: &Cluster, address: &str) -> Result<()> {
    let mut connection = dial_tcp()(address.to_owned()).await?;
    for command in ["FLUSHALL", "SET text value EX 1000", "RPUSH list a b c", "XADD stream * f v"] {
        connection.run(command).await;
    }
    let has_caught_up = async || {
        connection
            .run("INFO keyspace")
            .await
            .bytes()
            .filter(|it| it.escape_ascii().to_string().contains("db0:keys=3,"))
            .map(drop)
    };
    eventually("the follower has the keys", has_caught_up).await;
    let cli = |mode: &str| {
        let mut command = Command::new("stdbuf");
        command.args(["-oL", "valkey-cli", "-u", &format!("redis://{address}"), mode]);
        cluster.spawn(mode, command)
    };
    for (mode, expected) in [("--scan", "stream"), ("--bigkeys", "\"list\"' has 3 items"), ("--stat", "\n3 ")]
    {
        let mut process = cli(mode);
        eventually("valkey-cli has printed", async || {
            (process.has_exited() || process.log().lines().count() > 3).then_some(())
        })
        .await;
        let has_it = eventually("valkey-cli has finished", async || {
            (process.has_exited() || mode == "--stat").then(|| process.log().contains(expected))
        });
        ensure!(has_it.await, "{}", process.log());
    }

    let (listens, mut command) = (free_address(), Command::new("prometheus-redis-exporter"));
    command.args(["-redis.addr", address, "-web.listen-address", &listens]);
    let exporter = cluster.spawn("exporter", command);
    let scrape = async || {
        Command::new("curl")
            .args(["--silent", "--fail", &format!("http://{listens}/metrics")])
            .output()
            .ok()
            .filter(|it| it.status.success())
    };
    let metrics = String::from_utf8(eventually("the exporter answers", scrape).await.stdout)?;
    for expected in [
        "redis_up 1",
        "redis_db_keys{db=\"db0\"} 3",
        "redis_db_keys_expiring{db=\"db0\"} 1",
        "redis_commands_total{cmd=\"rpush\"}",
    ] {
        ensure!(metrics.contains(expected), "{expected} is not in {metrics}");
    }
    ensure!(!exporter.log().contains("level=error"), "{}", exporter.log());
    Ok(())
}
