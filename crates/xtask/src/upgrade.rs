//! A rolling upgrade from release 0.2, with both real binaries, while clients write and workers hold leases.
//!
//! Every new feature adds to [`Rollout::exercise`], which runs at each stage, or to [`Rollout::new_features`].

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use shardwright_testkit::{
    Cluster, Process, bootstrap, dial_tcp, eventually, free_address,
    history::{changing, using_keys},
};

use crate::released::{self, API_PROGRAM, Released};

/// The options that address the controller, and the store group of three nodes.
const CLUSTERS: [&str; 2] = ["", "--group g1"];

struct Rollout {
    cluster: Cluster,
    released: Released,
    built: PathBuf,
    stages: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Binary {
    Old,
    New,
}

pub async fn run(built: &Path) -> Result<()> {
    let released = released::build(built)?;
    let mut cluster = Cluster::start(released.built.join("shardwright"), 3).await;
    cluster.run("map create kv --shards 4 --mode durable").await;
    cluster.add_store("g1", 3, "").await;
    cluster.add_store("g2", 1, "").await;
    cluster.join_stores(&["g1", "g2"]).await;
    let mut rollout = Rollout { cluster, released, built: built.to_owned(), stages: 0 };

    let mut workers = rollout.start_old_workers().await;
    let epochs_before = rollout.lease_epochs().await?;
    let redis = rollout.cluster.redis();
    let map = rollout.cluster.client.map("default");
    using_keys(redis, changing(map, rollout.upgrade())).await?;
    ensure!(rollout.lease_epochs().await? == epochs_before, "a worker lost a lease");
    ensure!(!workers.iter_mut().any(Process::has_exited), "a worker exited");
    for worker in &mut workers {
        ensure!(worker.terminate().await.success(), "{}", worker.log());
    }

    rollout.old_binary_refuses().await?;
    rollout.token_that_was_every_secret().await?;
    println!("upgrade: {} passed, 0 failed", rollout.stages);
    Ok(())
}

impl Rollout {
    async fn upgrade(&mut self) -> Result<()> {
        self.refused(Binary::New, "upgrade finish", "group g2 of map kv: node 1").await?;
        self.replace_binaries(1, Binary::New).await?;
        for leader in [1, 2] {
            self.make_leader(leader).await;
            self.exercise(&format!("node 1 is new, and node {leader} leads")).await?;
            self.refused(Binary::New, "upgrade finish", "controller: node 3").await?;
        }
        for node in [2, 3] {
            self.replace_binaries(node, Binary::New).await?;
        }
        self.exercise("g2 is the only old cluster").await?;
        self.refused(Binary::New, "upgrade finish", "still runs release 0.2.0").await?;
        self.change_store_binary("g2", 0, Binary::New).await?;
        self.new_features(false).await?;
        self.old_programs().await?;

        self.replace_binaries(1, Binary::Old).await?;
        self.make_leader(1).await;
        self.exercise("node 1 has gone back, and leads").await?;
        self.a_new_directory_goes_back().await?;
        self.replace_binaries(1, Binary::New).await?;
        self.run(Binary::New, "backup level-2.backup --store kv").await;
        self.run(Binary::Old, "restore level-2.backup --data-dir restored --group g1").await;

        self.cluster.controllers[2].kill();
        self.refused(Binary::New, "upgrade finish", "is unreachable").await?;
        self.cluster.controllers[2].restart();
        self.until_caught_up().await;
        for _ in 0..2 {
            ensure!(self.run(Binary::New, "upgrade finish").await.starts_with("Finished"));
        }
        self.exercise("every cluster is at level 3").await?;
        self.new_features(true).await?;
        self.old_programs().await
    }

    /// Writes every type of data, moves it between the groups, and has both CLIs check that replicas agree.
    async fn exercise(&mut self, stage: &str) -> Result<()> {
        println!("{stage}");
        self.stages += 1;
        let key = |name| format!("{{upgrade}}{name}{}", self.stages);
        let [hash, long, gone] = ["hash", "long", "gone"].map(key);
        let mut redis = self.cluster.redis();
        for command in [
            format!("HSET {hash} a 1 b 2"),
            format!("SETRANGE {long} 100000 end"),
            format!("HSET {gone}{}", (0..200).map(|field| format!(" {field} 1")).collect::<String>()),
            format!("DEL {gone}"),
            format!("SET {gone} brief PX 1"),
            format!("ZADD {} 1 a 2 b", key("scores")),
            format!("EVAL return(redis.call('rpush',KEYS[1],1)) 1 {}", key("list")),
        ] {
            ensure!(redis.run(&command).await.error().is_none(), "{command} failed");
        }
        // A leader of release 0.2 that steps down now and then takes its group out of the map, as the changelog says.
        let config = self.cluster.client.map("kv").query().await?;
        for group in ["g1", "g2"].into_iter().filter(|&it| !config.groups.contains_key(it)) {
            self.run(Binary::New, &format!("join {group} --map kv --wait")).await;
        }
        let shard = self.cluster.client.map("kv").locate(&hash).await?.shard;
        for (binary, group) in [(Binary::Old, "g1"), (Binary::New, "g2"), (Binary::Old, "g1")] {
            self.run(binary, &format!("move {shard} {group} --map kv --wait")).await;
            ensure!(redis.run(&format!("HGETALL {hash}")).await == "*[$a, $1, $b, $2]");
            ensure!(redis.run(&format!("GETRANGE {long} 100000 -1")).await == "$end");
        }
        // Only the new one waits for a new leader to hear from the workers.
        for binary in [Binary::New, Binary::Old] {
            self.run(binary, "check").await;
        }
        Ok(())
    }

    /// Each feature of level 3 is refused before `upgrade finish`, and works after it.
    async fn new_features(&mut self, is_finished: bool) -> Result<()> {
        for command in ["SETBIT bits 150000000 1".to_owned(), format!("SADD members {}", "x".repeat(17_000))]
        {
            let reply = self.cluster.redis().run(&command).await;
            ensure!(reply.error().is_none() == is_finished, "{command:.20} gave {reply:?}");
        }
        let status = self.run(Binary::New, "status --map kv").await;
        ensure!(is_finished || status.contains("An upgrade is not finished"), "{status}");
        Ok(())
    }

    /// The released CLI, and the released Rust API as compiled against both releases.
    async fn old_programs(&mut self) -> Result<()> {
        for words in ["query", "history", "status --map kv", "map list", "member list", "orders --map kv"] {
            self.run(Binary::Old, words).await;
        }
        for built in [&self.released.built, &self.built] {
            self.stages += 1;
            let mut program = tokio::process::Command::new(built.join("examples").join(API_PROGRAM));
            let status = program
                .arg(self.cluster.addresses.join(","))
                .arg(format!("api{}", self.stages))
                .status()
                .await?;
            ensure!(status.success(), "{API_PROGRAM} in {} failed", built.display());
        }
        Ok(())
    }

    /// A directory that the new binary made, and filled from a snapshot, must open with the old one too.
    async fn a_new_directory_goes_back(&mut self) -> Result<()> {
        let address = free_address();
        self.cluster.binary = self.path_of(Binary::New);
        let words =
            format!("store --group g1 --id 4 --learner --listen {address} --redis {}", free_address());
        let mut node = self.cluster.node("g1-4", &words);
        self.run(Binary::New, &format!("member add 4={address} --group g1")).await;
        for binary in [Binary::Old, Binary::New] {
            ensure!(node.terminate().await.success(), "{}", node.log());
            node.restart_as(&self.path_of(binary));
            self.until_caught_up().await;
            self.exercise("a node that the new binary added has changed its binary").await?;
        }
        self.run(Binary::New, "member remove 4 --group g1").await;
        Ok(())
    }

    async fn old_binary_refuses(&mut self) -> Result<()> {
        self.run(Binary::New, "backup new.backup --store kv").await;
        self.refused(Binary::Old, "restore new.backup --data-dir no", "is in format 3").await?;
        self.run(Binary::Old, "backup old.backup --store kv").await;
        self.refused(Binary::Old, "restore old.backup --data-dir no", "newer release").await?;
        self.run(Binary::New, "restore old.backup --data-dir yes --group g1").await;

        let address = free_address();
        self.cluster.binary = self.path_of(Binary::Old);
        let _learner = self.cluster.node("c4", &format!("controller --id 4 --learner --listen {address}"));
        self.refused(Binary::New, &format!("member add 4={address}"), "too old").await?;

        let old = self.path_of(Binary::Old);
        let Cluster { controllers, stores, .. } = &mut self.cluster;
        for node in [&mut controllers[0], &mut stores.get_mut("g1").unwrap()[0].0] {
            node.restart_as(&old);
            ensure!(
                node.exited().await.code() == Some(1) && node.log().contains("is in format 3"),
                "{}",
                node.log()
            );
        }
        self.stages += 1;
        Ok(())
    }

    /// With only a token, release 0.2 takes it as the password and the cluster secret too. This follows the changelog.
    async fn token_that_was_every_secret(&mut self) -> Result<()> {
        self.cluster = Cluster::start(self.path_of(Binary::Old), 1).await;
        let cluster = &mut self.cluster;
        let [ports, redis] = [(); 2].map(|()| [(); 3].map(|()| free_address()));
        let start = |cluster: &Cluster, id: usize, flags: &str| {
            let place = format!("--id {id} --bootstrap {} --redis {}", bootstrap(&ports), redis[id - 1]);
            cluster.node(
                &format!("s{id}"),
                &format!("store --standalone --group s {place} --token shared {flags}"),
            )
        };
        let mut nodes = [1, 2, 3].map(|id| start(cluster, id, ""));
        let mut count = 0;
        let mut count_on_each = async |password: &str| {
            for address in &redis {
                let mut connection =
                    eventually("a node listens", async || dial_tcp()(address.clone()).await.ok()).await;
                count += 1;
                let replies = [connection.call(&["AUTH", password]).await?, connection.run("INCR n").await];
                ensure!(replies[0].is_ok() && replies[1].integer() == Some(count), "{replies:?}");
            }
            Ok(())
        };
        count_on_each("shared").await?;

        cluster.binary = self.built.join("shardwright");
        let write = |last_line: &str| {
            ["password", "secret"]
                .iter()
                .try_for_each(|name| fs::write(cluster.path(name), format!("new-{name}\n{last_line}")))
        };
        write("shared")?;
        for id in 1..=3 {
            ensure!(nodes[id - 1].terminate().await.success());
            ensure!(
                start(cluster, id, "").exited().await.code() == Some(1),
                "it started with one secret for all"
            );
            nodes[id - 1] = start(cluster, id, "--password-file password --cluster-secret-file secret");
            count_on_each("shared").await?;
        }
        ensure!(
            !cluster.try_run("check --token shared").await.status.success(),
            "`check` passed with a shared secret"
        );
        write("")?;
        let passes = async || cluster.try_run("check --token shared").await.status.success().then_some(());
        eventually("`check` passes", passes).await;
        self.stages += 1;
        count_on_each("new-password").await
    }

    async fn start_old_workers(&self) -> Vec<Process> {
        let cluster = &self.cluster;
        let mut workers = Vec::new();
        for map in ["jobs", "ticks"] {
            cluster.run(&format!("map create {map} --shards 4 --mode leased")).await;
        }
        for group in ["a", "b"] {
            let words = format!("worker --map jobs --group {group} -- sleep 3600");
            workers.push(cluster.spawn(&format!("worker-{group}"), cluster.command(&words)));
            let mut python = Command::new("python3");
            python
                .arg(self.released.tree.join("examples/worker.py"))
                .arg(group)
                .arg(cluster.path("ticks.db"));
            python.env("SHARDWRIGHT_ENDPOINTS", cluster.addresses.join(","));
            workers.push(cluster.spawn(&format!("python-{group}"), python));
        }
        for map in ["jobs", "ticks"] {
            cluster.until_shared_by(map, 2).await;
        }
        workers
    }

    /// A shard whose lease is lost is granted again at a higher epoch.
    async fn lease_epochs(&self) -> Result<Vec<u64>> {
        let mut epochs = Vec::new();
        for map in ["jobs", "ticks"] {
            let router = self.cluster.client.map(map).router().await?;
            epochs.extend((0..router.shard_count()).map(|shard| router.route_shard(shard).epoch));
        }
        Ok(epochs)
    }

    fn path_of(&self, binary: Binary) -> PathBuf {
        if binary == Binary::Old { &self.released.built } else { &self.built }.join("shardwright")
    }

    /// Restarts node `id` of the controller and of g1, as the manual says to.
    async fn replace_binaries(&mut self, id: usize, binary: Binary) -> Result<()> {
        let path = self.path_of(binary);
        let node = &mut self.cluster.controllers[id - 1];
        ensure!(node.terminate().await.success(), "{}", node.log());
        node.restart_as(&path);
        self.change_store_binary("g1", id - 1, binary).await
    }

    async fn change_store_binary(&mut self, group: &str, place: usize, binary: Binary) -> Result<()> {
        let path = self.path_of(binary);
        let node = self.cluster.store_node(group, place);
        ensure!(node.terminate().await.success(), "{}", node.log());
        node.restart_as(&path);
        self.until_caught_up().await;
        Ok(())
    }

    /// Waits until every node answers both the CLI and its own leader.
    async fn until_caught_up(&mut self) {
        self.cluster.binary = self.path_of(Binary::New);
        for command in ["upgrade status", "member list", "member list --group g1", "member list --group g2"] {
            eventually("every node is up", async || {
                let output = self.cluster.try_run(command).await;
                let text = String::from_utf8_lossy(&output.stdout);
                let is_bad =
                    ["unreachable", "no leader", "no node answers"].iter().any(|bad| text.contains(bad));
                (output.status.success() && !is_bad).then_some(())
            })
            .await;
        }
    }

    async fn make_leader(&mut self, id: u64) {
        for cluster in CLUSTERS {
            self.until_caught_up().await;
            self.run(Binary::New, &format!("member transfer-leader {id} {cluster}")).await;
        }
        self.until_caught_up().await;
    }

    async fn run(&mut self, binary: Binary, words: &str) -> String {
        self.cluster.binary = self.path_of(binary);
        self.cluster.run(words).await
    }

    async fn refused(&mut self, binary: Binary, words: &str, cause: &str) -> Result<()> {
        self.cluster.binary = self.path_of(binary);
        let output = self.cluster.try_run(words).await;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.code() == Some(1) && said.contains(cause),
            "`{words}` gave {}: {said}",
            output.status
        );
        Ok(())
    }
}
