//! A controller and store groups as real processes on loopback.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::{Command, Output},
    time::Duration,
};

use shardwright_client::{Client, Group, Health};
use tempfile::TempDir;

use crate::{
    process::{Process, free_address},
    redis::{ClusterClient, dial_tcp},
    switchboard::Switchboard,
    waiting::eventually,
};

pub struct Cluster {
    pub controllers: Vec<Process>,
    pub addresses: Vec<String>,
    /// Each group's nodes, with their Redis addresses.
    pub stores: BTreeMap<String, Vec<(Process, String)>>,
    pub client: Client,
    /// What commands and new nodes run.
    pub binary: PathBuf,
    switchboard: Option<Switchboard>,
    /// Last, so that the processes are gone before it is.
    directory: TempDir,
}

/// A value for `--bootstrap`.
pub fn bootstrap(addresses: &[String]) -> String {
    (1..).zip(addresses).map(|(id, address)| format!("{id}={address}")).collect::<Vec<_>>().join(",")
}

impl Cluster {
    /// Starts a controller of `nodes` nodes, and waits until it has a leader.
    pub async fn start(binary: impl AsRef<Path>, nodes: usize) -> Self {
        Self::start_behind(binary, nodes, None).await
    }

    /// The same, with every call to a node's port going through `switchboard`.
    pub async fn start_behind(
        binary: impl AsRef<Path>,
        nodes: usize,
        switchboard: Option<Switchboard>,
    ) -> Self {
        let addresses: Vec<_> = (0..nodes).map(|_| free_address()).collect();
        let client = Client::builder(&addresses).timeout(Duration::from_secs(120)).build().unwrap();
        let binary = binary.as_ref().to_owned();
        let directory = TempDir::new().unwrap();
        let (controllers, stores) = Default::default();
        let mut cluster = Self { controllers, stores, addresses, client, binary, switchboard, directory };
        let founder = |id| cluster.founder(&format!("c{id}"), "controller", id, &cluster.addresses);
        cluster.controllers = (1..=nodes).map(founder).collect();
        cluster.client.maps().await.unwrap();
        cluster
    }

    fn founder(&self, name: &str, words: &str, id: usize, founders: &[String]) -> Process {
        let words = format!("{words} --id {id} --bootstrap {}", bootstrap(founders));
        let Some(board) = &self.switchboard else { return self.node(name, &words) };
        let process = self.node(name, &format!("{words} --listen {}", board.relay(name, &founders[id - 1])));
        board.register(name, &process);
        process
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// The binary, pointed at this controller, with `words` split at spaces as its arguments.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(&self.binary);
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("SHARDWRIGHT_")) {
            command.env_remove(name);
        }
        command
            .env("SHARDWRIGHT_ENDPOINTS", self.addresses.join(","))
            .env("SHARDWRIGHT_TIMEOUT", "120s")
            .env("USER", "tester");
        command.current_dir(self.directory.path()).args(words.split_whitespace());
        command
    }

    pub fn spawn(&self, name: &str, command: Command) -> Process {
        Process::start(command, &self.path(&format!("{name}.log")))
    }

    /// A server whose data directory is `name`.
    pub fn node(&self, name: &str, words: &str) -> Process {
        self.spawn(name, self.command(&format!("{words} --data-dir {name}")))
    }

    pub async fn try_run(&self, words: &str) -> Output {
        tokio::process::Command::from(self.command(words)).output().await.unwrap()
    }

    /// Runs a command that must succeed, and gives its output.
    pub async fn run(&self, words: &str) -> String {
        let output = self.try_run(words).await;
        let printed = String::from_utf8(output.stdout).unwrap();
        assert!(
            output.status.success(),
            "`{words}` failed: {}{printed}",
            String::from_utf8_lossy(&output.stderr)
        );
        printed
    }

    /// The place of the controller's leader in `controllers`.
    pub async fn leader(&self) -> usize {
        eventually("the controller has a leader", async || {
            Some(self.client.cluster().await.ok()?.leader? as usize - 1)
        })
        .await
    }

    /// Starts a store group, and waits until it has registered.
    pub async fn add_store(&mut self, group: &str, nodes: usize, flags: &str) {
        let founders: Vec<_> = (0..nodes).map(|_| free_address()).collect();
        let start = |id| {
            let redis = free_address();
            let words = format!("store --group {group} --redis {redis} {flags}");
            (self.founder(&format!("{group}-{id}"), &words, id, &founders), redis)
        };
        let started = (1..=nodes).map(start).collect();
        self.stores.insert(group.to_owned(), started);
        self.until_whole(group).await;
    }

    /// Waits until every node of a store group is reported as up, and knows a leader. The nodes are asked too, because
    /// just after a restart the controller still has the report from before it.
    pub async fn until_whole(&self, group: &str) {
        eventually("a store group is whole", async || {
            let status = self.client.map("kv").status().await.ok()?;
            let found = status.groups.iter().find(|it| *it.name == *group && it.health == Health::Up)?;
            for node in found.report["nodes"].as_array()? {
                let address = node["address"].as_str().filter(|_| node["up"] == true)?;
                let seen = Client::new([address]).ok()?.cluster().await.ok()?;
                seen.leader.filter(|_| seen.members.iter().all(|it| it.reachable != Some(false)))?;
            }
            Some(())
        })
        .await;
    }

    /// Waits until `map` is settled among this many groups.
    pub async fn until_shared_by(&self, map: &str, groups: usize) {
        let is_shared = async || {
            self.client.map(map).status().await.ok().filter(|it| it.settled && it.groups.len() == groups)
        };
        eventually("the workers share the map", is_shared).await;
    }

    /// Joins store groups, and waits until they serve. A standalone store joins by itself, and needs none named.
    pub async fn join_stores(&self, groups: &[&str]) {
        let map = self.client.map("kv");
        if !groups.is_empty() {
            map.join(groups.iter().map(|group| (*group, Group::default()))).await.unwrap();
        }
        eventually("a group has joined", async || map.info().await.ok().filter(|info| info.version > 0))
            .await;
        map.settled().await.unwrap();
    }

    /// The place of a store group's leader among its nodes.
    pub async fn store_leader(&self, group: &str) -> usize {
        eventually("a store group has a leader", async || {
            for (place, (_, address)) in self.stores[group].iter().enumerate() {
                let Ok(mut connection) = dial_tcp()(address.clone()).await else { continue };
                let info = connection.call(&["INFO", "replication"]).await.ok()?;
                let info = String::from_utf8_lossy(info.bytes()?);
                if info.contains(&format!("raft_leader:{}\r", place + 1)) {
                    return Some(place);
                }
            }
            None
        })
        .await
    }

    pub fn store_node(&mut self, group: &str, place: usize) -> &mut Process {
        &mut self.stores.get_mut(group).unwrap()[place].0
    }

    pub fn redis(&self) -> ClusterClient {
        ClusterClient::new(dial_tcp(), self.redis_addresses())
    }

    pub fn redis_addresses(&self) -> Vec<String> {
        self.stores.values().flatten().map(|(_, address)| address.clone()).collect()
    }
}
