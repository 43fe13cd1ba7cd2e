//! A controller and store groups in a simulated world.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use parking_lot::Mutex;
use shardwright_client::{Client, Group, Health, Mode, NewMap};
use shardwright_controller::{Controller, PURPOSE};
use shardwright_replica::{
    Node, Origin, Settings,
    disk::{Disk, MemoryDisk},
};
use shardwright_store::{Census, Store, StoreSettings, census};
use shardwright_testkit::{ClusterClient, Connection, Dial, eventually};
use tokio_util::sync::CancellationToken;

use crate::{
    process::Process,
    world::{Listener, World},
};

/// Small, so that snapshots are frequent.
const LOG_BYTES: u64 = 16 << 10;
const SYNC_LATENCY: Duration = Duration::from_millis(2);
const CONTROLLER: &str = "c";

enum Server {
    Controller(Controller),
    Store(Store),
}

/// One node's disk and flags, and the process that runs on them.
#[derive(Clone)]
pub struct Machine {
    pub disk: MemoryDisk,
    pub settings: Settings,
    pub process: Arc<Process>,
    group: String,
    server: Option<Arc<Server>>,
}

impl Machine {
    /// Panics if it is not running.
    pub fn node(&self) -> &Node {
        match self.server.as_deref().expect("the machine is down") {
            Server::Controller(controller) => controller.node(),
            Server::Store(store) => store.node(),
        }
    }

    pub fn census(&self) -> Census {
        census(&*self.disk.view()).unwrap()
    }
}

/// Machines are named after their cluster and id: `c1` is a controller node, and `a1` a node of the store group `a`.
#[derive(Clone)]
pub struct Cluster {
    pub world: World,
    pub client: Client,
    machines: Arc<Mutex<BTreeMap<String, Machine>>>,
    endpoints: Vec<String>,
}

fn address(name: &str) -> String {
    format!("{name}:7400")
}

impl Cluster {
    pub async fn start(world: &World, controllers: u64) -> Self {
        let endpoints: Vec<_> = (1..=controllers).map(|id| address(&format!("{CONTROLLER}{id}"))).collect();
        let client = connect(&Process::new(world, "admin"), &endpoints);
        let cluster = Self { world: world.clone(), client, machines: Arc::default(), endpoints };
        cluster.found(CONTROLLER, controllers).await;
        cluster.client.maps().await.unwrap();
        cluster
    }

    /// A controller, and store groups that share a map of `shards` shards. The first `joined` of them hold it.
    pub async fn with_store(world: &World, shards: u32, groups: &[(&str, u64)], joined: usize) -> Self {
        let cluster = Self::start(world, 3).await;
        cluster.client.create_map(NewMap::new("kv", shards, Mode::Durable)).await.unwrap();
        for (group, nodes) in groups {
            cluster.found(group, *nodes).await;
        }
        let map = cluster.client.map("kv");
        let all_up = async || {
            map.status()
                .await
                .ok()
                .filter(|it| it.groups.iter().filter(|g| g.health == Health::Up).count() == groups.len())
        };
        eventually("every group has registered", all_up).await;
        map.join(groups[..joined].iter().map(|(group, _)| (*group, Group::default()))).await.unwrap();
        map.settled().await.unwrap();
        cluster
    }

    /// Starts the founders of a cluster.
    pub async fn found(&self, group: &str, nodes: u64) {
        let founders: BTreeMap<_, _> = (1..=nodes).map(|id| (id, address(&format!("{group}{id}")))).collect();
        for id in 1..=nodes {
            self.install(group, id, Origin::Founders(founders.clone())).await;
        }
    }

    /// Starts a machine with an empty disk, in place of any of that name.
    pub async fn install(&self, group: &str, id: u64, origin: Origin) {
        let name = format!("{group}{id}");
        let purpose = if group == CONTROLLER { PURPOSE.to_owned() } else { format!("store {group}") };
        let (address, heartbeat) = (address(&name), Settings::HEARTBEAT);
        let settings = Settings { purpose, id: Some(id), address, origin, heartbeat, log_bytes: LOG_BYTES };
        let (disk, process) = (MemoryDisk::default(), Process::new(&self.world, &name));
        disk.set_latency(SYNC_LATENCY);
        let machine = Machine { disk, settings, process, group: group.to_owned(), server: None };
        let old = self.machines.lock().insert(name.clone(), machine);
        old.inspect(|old| old.process.kill());
        self.restart(&name).await;
    }

    pub fn machine(&self, name: &str) -> Machine {
        self.machines.lock()[name].clone()
    }

    /// The machines of one cluster, or with an empty `group` of all.
    pub fn names(&self, group: &str) -> Vec<String> {
        self.machines
            .lock()
            .iter()
            .filter(|(_, it)| group.is_empty() || it.group == group)
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// Cuts the power.
    pub fn crash(&self, name: &str) {
        let mut machines = self.machines.lock();
        let machine = machines.get_mut(name).unwrap();
        machine.process.kill();
        machine.disk.crash(self.world.pick(0..u64::MAX));
        machine.server = None;
    }

    /// Starts a machine on its disk, crashing it first if it runs.
    pub async fn restart(&self, name: &str) {
        self.crash(name);
        let (machine, process) = (self.machine(name), Process::new(&self.world, name));
        let (host, settings, disk) =
            (process.host(), machine.settings.clone(), Arc::new(machine.disk.clone()));
        let (server, http, peers) = if machine.group == CONTROLLER {
            let controller = Controller::start(&host, settings, disk, Vec::new()).await.unwrap();
            let (http, peers) = (controller.router(None), controller.node().peer_service());
            (Server::Controller(controller), http, peers)
        } else {
            let own = StoreSettings {
                map: "kv".parse().unwrap(),
                group: machine.group.parse().unwrap(),
                redis: format!("{name}:6379"),
                password: None,
                tokens: Vec::new(),
                migration_rate: None,
                max_connections: 1000,
            };
            let store =
                Store::start(&host, settings, disk, own, connect(&process, &self.endpoints)).await.unwrap();
            let (http, peers) = (store.router(), store.peer_service());
            (Server::Store(store), http, peers)
        };
        self.world
            .0
            .listeners
            .lock()
            .insert(address(name), Listener { process: process.clone(), http, peers });
        self.machines
            .lock()
            .insert(name.to_owned(), Machine { process, server: Some(Arc::new(server)), ..machine });
    }

    /// Waits until a node of `group` proves that it leads.
    pub async fn leader(&self, group: &str) -> String {
        eventually("there is a leader", async || {
            let leads = |name: &String| {
                Some(self.machine(name))
                    .is_some_and(|it| it.server.is_some() && it.node().status().is_leader())
            };
            let name = self
                .names(group)
                .into_iter()
                .filter(leads)
                .max_by_key(|name| self.machine(name).node().status().term)?;
            let machine = self.machine(&name);
            tokio::time::timeout(Duration::from_millis(200), machine.node().barrier())
                .await
                .ok()?
                .ok()
                .map(|_| name)
        })
        .await
    }

    /// Panics unless every member of `group` has the same state at one index.
    pub async fn assert_replicas_agree(&self, group: &str) {
        let hashes = eventually("every replica gives its hash", async || {
            let (_, hashes) = self.machine(&self.leader(group).await).node().audit().await.ok()?;
            hashes.into_values().collect::<Result<Vec<_>, _>>().ok()
        })
        .await;
        assert!(hashes.iter().all(|hash| *hash == hashes[0]), "the replicas of {group} differ: {hashes:?}");
    }

    /// A client of the controller, in `process`.
    pub fn client_in(&self, process: &Arc<Process>) -> Client {
        connect(process, &self.endpoints)
    }

    /// A Redis connection to one machine. Cuts and losses do not reach it, but crashes and pauses do.
    pub fn connect(&self, name: &str) -> io::Result<Connection> {
        let machine = self.machine(name);
        let Some(Server::Store(store)) = machine.server.as_deref() else {
            return Err(io::ErrorKind::ConnectionRefused.into());
        };
        let (ours, theirs) = tokio::io::duplex(64 << 10);
        machine.process.host().spawn(store.serve_redis(theirs, CancellationToken::new()));
        Ok(Connection::new(ours))
    }

    pub fn redis(&self) -> ClusterClient {
        let cluster = self.clone();
        let dial: Dial = Arc::new(move |address| {
            let connection = cluster.connect(address.trim_end_matches(":6379"));
            Box::pin(async { connection })
        });
        let stores = self.names("").into_iter().filter(|name| self.machine(name).group != CONTROLLER);
        let mut client = ClusterClient::new(dial, stores.map(|name| format!("{name}:6379")).collect());
        client.reply_timeout = Duration::from_secs(4);
        client
    }
}

fn connect(process: &Arc<Process>, endpoints: &[String]) -> Client {
    Client::builder(endpoints).timeout(Duration::from_secs(60)).host(process.host()).build().unwrap()
}
