//! A controller and store groups in a simulated world.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
    time::Duration,
};

use futures::FutureExt;
use parking_lot::Mutex;
use shardwright_archive::{Archiver, Bucket, Choice, Source};
use shardwright_client::{Client, Group, Health, Mode, NewMap, Status};
use shardwright_controller::{Controller, PURPOSE};
use shardwright_host::Host;
use shardwright_proto::v1;
use shardwright_replica::{
    Fault, Level, Node, Origin, Settings,
    backup::{self, Restore},
    disk::{Disk, MemoryDisk},
};
use shardwright_store::{Inventory, Store, StoreSettings, inventory};
use shardwright_testkit::{ClusterClient, Connection, Dial, eventually, guarantee};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::{
    ownership::Ownership,
    process::Process,
    storage::Storage,
    world::{Listener, World},
};

pub(crate) const CONTROLLER: &str = "c";
/// Clients know the addresses of this many controller nodes beyond the initial members, for nodes added later.
const SPARE_ENDPOINTS: u64 = 1;

/// What every machine of a cluster is like.
#[derive(Debug, Clone, Copy)]
pub struct Hardware {
    pub log_bytes: u64,
    /// The bytes a second that a store group may copy in.
    pub migration_rate: Option<u64>,
    pub sync_latency: Duration,
    /// The highest feature level that a new machine's binary knows. Level 2 stands for release 0.2.
    pub max_level: Level,
    /// Whether the store groups are started with `--standalone`.
    pub standalone: bool,
    /// Only a standalone store can do without.
    pub has_controller: bool,
    pub scrub_every: Option<Duration>,
    /// With one, every node archives to the cluster's storage.
    pub archive_keep: Option<Duration>,
    /// With a low one, ordinary writes count as slow, and run beside the executor.
    pub quick_work: u64,
    /// A store node's memory for requests and replies.
    pub client_bytes: usize,
}

impl Default for Hardware {
    /// A small log, so that snapshots are frequent.
    fn default() -> Self {
        Self {
            log_bytes: 16 << 10,
            migration_rate: None,
            sync_latency: Duration::from_millis(2),
            max_level: Level::LATEST,
            standalone: false,
            has_controller: true,
            scrub_every: None,
            archive_keep: None,
            quick_work: shardwright_store::QUICK_WORK,
            client_bytes: shardwright_store::CLIENT_BYTES,
        }
    }
}

enum Server {
    Controller(Controller),
    Store(Store),
}

impl Source for Server {
    fn node(&self) -> &Node {
        match self {
            Self::Controller(controller) => controller.node(),
            Self::Store(store) => store.node(),
        }
    }

    fn handoff_mark(&self) -> u64 {
        if let Self::Store(store) = self { store.handoff_mark() } else { 0 }
    }
}

/// One node's disk and flags, and the process that runs on them.
#[derive(Clone)]
pub struct Machine {
    pub disk: MemoryDisk,
    pub settings: Settings,
    pub process: Arc<Process>,
    /// The one that its server was started with.
    pub host: Option<Host>,
    pub group: String,
    accepts_rollback: bool,
    /// How far its wall clock is ahead when a process starts.
    clock_offset_ms: i64,
    server: Option<Arc<Server>>,
    _archiver: Option<Arc<Archiver>>,
}

impl Machine {
    /// Panics if it is not running.
    pub fn node(&self) -> &Node {
        self.server.as_deref().expect("the machine is down").node()
    }

    pub fn is_running(&self) -> bool {
        self.server.is_some()
    }

    pub fn needs_refill(&self) -> bool {
        self.is_running() && matches!(self.node().failed().now_or_never(), Some(Fault::NeedsRefill(_)))
    }

    /// What a controller node has applied of a map's pending orders.
    pub fn pending_orders(&self, map: &str) -> Vec<v1::Order> {
        match self.server.as_deref() {
            Some(Server::Controller(controller)) => controller.pending_orders(map),
            _ => Vec::new(),
        }
    }

    pub fn inventory(&self) -> Inventory {
        inventory(&*self.disk.view()).unwrap()
    }
}

/// Machines are named after their cluster and id: `c1` is a controller node, and `a1` a node of the store group `a`.
#[derive(Clone)]
pub struct Cluster {
    pub world: World,
    pub client: Client,
    pub storage: Storage,
    machines: Arc<Mutex<BTreeMap<String, Machine>>>,
    endpoints: Vec<String>,
    hardware: Arc<Mutex<Hardware>>,
    ownership: Arc<Ownership>,
}

pub(crate) fn address(name: &str) -> String {
    format!("{name}:7400")
}

impl Cluster {
    pub async fn start(world: &World, controllers: u64) -> Self {
        Self::start_on(world, controllers, Hardware::default()).await
    }

    pub async fn start_on(world: &World, controllers: u64, hardware: Hardware) -> Self {
        let ids = 1..=controllers + SPARE_ENDPOINTS;
        let endpoints: Vec<_> = ids.map(|id| address(&format!("{CONTROLLER}{id}"))).collect();
        let client = connect(&Process::new(world, "admin"), &endpoints);
        let (machines, ownership) = Default::default();
        let cluster = Self {
            world: world.clone(),
            storage: Storage::new(world),
            client,
            machines,
            endpoints,
            hardware: Arc::new(hardware.into()),
            ownership,
        };
        cluster.found(CONTROLLER, controllers).await;
        cluster.client.maps().await.unwrap();
        cluster
    }

    /// Starts a controller of three nodes, and then calls [`Cluster::add_store`].
    pub async fn with_store(world: &World, shards: u32, groups: &[(&str, u64)], joined: usize) -> Self {
        let cluster = Self::start(world, 3).await;
        cluster.add_store(shards, groups, joined).await;
        cluster
    }

    /// Creates the map `kv` with `shards` shards, and starts a store group for each (name, node count) in `groups`. The
    /// first `joined` groups join the map, and the rest are spares.
    pub async fn add_store(&self, shards: u32, groups: &[(&str, u64)], joined: usize) {
        self.client.create_map(NewMap::new("kv", shards, Mode::Durable)).await.unwrap();
        for (group, nodes) in groups {
            self.found(group, *nodes).await;
        }
        let map = self.client.map("kv");
        let all_up = |status: &Status| {
            status.groups.iter().filter(|it| it.health == Health::Up).count() == groups.len()
        };
        eventually("every group has registered", async || map.status().await.ok().filter(all_up)).await;
        map.join(groups[..joined].iter().map(|(group, _)| (*group, Group::default()))).await.unwrap();
        map.settled().await.unwrap();
    }

    /// From now on, the run fails at the instant that two store groups serve one shard.
    pub fn forbid_double_owners(&self) {
        self.ownership.enforce();
    }

    /// Starts a new Raft cluster named `group`, with `nodes` initial members.
    pub async fn found(&self, group: &str, nodes: u64) {
        let founders: BTreeMap<_, _> = (1..=nodes).map(|id| (id, address(&format!("{group}{id}")))).collect();
        for id in 1..=nodes {
            self.install(group, id, Origin::Founders(founders.clone())).await;
        }
    }

    /// Starts a machine with an empty disk, in place of any of that name.
    pub async fn install(&self, group: &str, id: u64, origin: Origin) {
        let name = format!("{group}{id}");
        let hardware = *self.hardware.lock();
        let purpose = if group == CONTROLLER { PURPOSE.to_owned() } else { format!("store {group}") };
        let address = address(&name);
        let heartbeat = Settings::HEARTBEAT;
        let settings = Settings {
            purpose,
            id: Some(id),
            address,
            origin,
            join_if_formed: false,
            heartbeat,
            log_bytes: hardware.log_bytes,
            scrub_every: hardware.scrub_every,
            max_level: hardware.max_level,
        };
        let disk = MemoryDisk::default();
        let process = Process::new(&self.world, &name);
        disk.set_latency(hardware.sync_latency);
        let machine = Machine {
            disk,
            settings,
            process,
            group: group.to_owned(),
            host: None,
            accepts_rollback: false,
            clock_offset_ms: 0,
            server: None,
            _archiver: None,
        };
        let old = self.machines.lock().insert(name.clone(), machine);
        old.inspect(|old| old.process.kill());
        self.restart(&name).await;
    }

    pub fn bucket(&self) -> Bucket {
        Bucket::new(Arc::new(self.storage.clone()))
    }

    /// Replaces a cluster's machines with one whose disk is restored from the archive. That one stays down.
    pub async fn restore(&self, group: &str, choice: &Choice<'_>) {
        let (name, disk) = (format!("{group}1"), MemoryDisk::default());
        let target: Arc<dyn Disk> = Arc::new(disk.clone());
        let (rebuild, restore): (fn(_) -> _, fn(_) -> _) = match group {
            CONTROLLER => (shardwright_controller::rebuild, shardwright_controller::restore),
            _ => (shardwright_store::rebuild, shardwright_store::restore),
        };
        shardwright_archive::restore(choice, rebuild(target.clone()).unwrap()).await.unwrap();
        let source = backup::Source::Rebuilt(choice.timeline.provenance.clone());
        let host = Process::new(&self.world, "restore").host();
        restore(Restore { host, source, target, id: 1, founders: BTreeMap::new() }).unwrap();
        self.names(group).iter().filter(|it| **it != name).for_each(|other| self.scrap(other));
        self.crash(&name);
        let mut machines = self.machines.lock();
        let machine = machines.get_mut(&name).unwrap();
        (machine.disk, machine.settings.origin) = (disk, Origin::Alone);
    }

    /// Chooses the binary of the machines that are installed from now on.
    pub fn install_with(&self, max_level: Level) {
        self.hardware.lock().max_level = max_level;
    }

    /// Restarts a machine on the binary that knows up to `max_level`. If that binary would refuse the machine's disk,
    /// this does nothing and gives false. If it refuses to start for another reason, the machine stays down.
    pub async fn change_binary(&self, name: &str, max_level: Level) -> bool {
        match self.machines.lock().get_mut(name).filter(|machine| machine.disk.format() <= max_level) {
            Some(machine) => machine.settings.max_level = max_level,
            None => return false,
        }
        self.try_restart(name).await.is_ok()
    }

    pub fn machine(&self, name: &str) -> Machine {
        self.machines.lock()[name].clone()
    }

    /// The names of the machines of `group`, or of all machines if `group` is empty.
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

    /// Cuts the power, and puts back an older copy of the machine's disk. The machine stays down.
    pub fn roll_back(&self, name: &str, copy: &MemoryDisk) {
        self.crash(name);
        self.machine(name).disk.overwrite_with(copy);
    }

    /// Steps a machine's wall clock, either way. It stays like that across restarts.
    pub fn step_clock(&self, name: &str, millis: i64) {
        let mut machines = self.machines.lock();
        let machine = machines.get_mut(name).unwrap();
        machine.clock_offset_ms += millis;
        machine.process.step_clock(millis);
    }

    /// Restarts a store node with `--accept-rollback`.
    pub async fn accept_rollback(&self, name: &str) {
        self.machines.lock().get_mut(name).unwrap().accepts_rollback = true;
        self.restart(name).await;
    }

    /// Cuts the power, and forgets the machine.
    pub fn scrap(&self, name: &str) {
        self.crash(name);
        self.machines.lock().remove(name);
    }

    /// Starts a machine on its disk, crashing it first if it runs.
    pub async fn restart(&self, name: &str) {
        self.try_restart(name).await.unwrap();
    }

    pub async fn try_restart(&self, name: &str) -> Result<(), Fault> {
        self.crash(name);
        let machine = self.machine(name);
        let process = Process::new(&self.world, name);
        process.step_clock(machine.clock_offset_ms);
        let host = process.host();
        let settings = machine.settings.clone();
        let disk = Arc::new(machine.disk.clone());
        let (server, http, peers) = if machine.group == CONTROLLER {
            let controller = Controller::start(&host, settings, disk, Default::default()).await?;
            let http = controller.router(Default::default());
            let peers = controller.node().peer_service();
            (Server::Controller(controller), http, peers)
        } else {
            let Hardware { migration_rate, standalone, has_controller, quick_work, client_bytes, .. } =
                *self.hardware.lock();
            let own = StoreSettings {
                users: None,
                standalone,
                map: "kv".parse().unwrap(),
                group: machine.group.parse().unwrap(),
                redis: format!("{name}:6379"),
                passwords: None,
                tokens: Default::default(),
                migration_rate,
                max_connections: 1000,
                accept_rollback: machine.accepts_rollback,
                quick_work,
                client_bytes,
            };
            let store = Store::start(
                &host,
                settings,
                disk,
                own,
                has_controller.then(|| connect(&process, &self.endpoints)),
            )
            .await?;
            tokio::spawn(self.ownership.clone().follow(
                machine.group.clone(),
                machine.disk.clone(),
                store.routing_changes(),
            ));
            let http = store.router();
            let peers = store.peer_service();
            (Server::Store(store), http, peers)
        };
        let owner = process.clone();
        let listener = Listener {
            name: name.to_owned(),
            host: host.clone(),
            is_dead: Arc::new(move || owner.is_dead()),
            http,
            peers,
        };
        self.world.0.listeners.lock().insert(address(name), listener);
        let (server, keep) = (Arc::new(server), self.hardware.lock().archive_keep);
        let _archiver =
            keep.map(|keep| Arc::new(Archiver::start(&host, server.clone(), self.bucket(), keep)));
        let running = Machine { process, host: Some(host), server: Some(server), _archiver, ..machine };
        self.machines.lock().insert(name.to_owned(), running);
        Ok(())
    }

    /// The node of `group` that believes that it leads, in the highest term if several do.
    pub fn apparent_leader(&self, group: &str) -> Option<String> {
        let machines = self.machines.lock();
        let running = machines.iter().filter(|(_, it)| it.group == group && it.is_running());
        let leaders = running.filter(|(_, it)| it.node().status().is_leader());
        leaders.max_by_key(|(_, it)| it.node().status().term).map(|(name, _)| name.clone())
    }

    /// Waits until a node of `group` passes a read barrier, which proves that it leads.
    pub async fn leader(&self, group: &str) -> String {
        eventually("there is a leader", async || {
            let name = self.apparent_leader(group)?;
            let proof = timeout(Duration::from_millis(200), self.machine(&name).node().barrier()).await;
            proof.ok()?.ok().map(|_| name)
        })
        .await
    }

    /// Fails the run if the members of `group` have different hashes at one log index. Returns whether all gave a hash,
    /// or `None` if no leader answered.
    pub async fn audit(&self, group: &str) -> Option<bool> {
        let leader = self.machine(&self.apparent_leader(group)?);
        let (index, hashes) = timeout(Duration::from_secs(3), leader.node().audit()).await.ok()?.ok()?;
        let distinct: BTreeSet<_> = hashes.values().flatten().collect();
        guarantee!("replicas agree", distinct.len() <= 1, "{group} at index {index} has {hashes:?}");
        Some(hashes.values().all(Result::is_ok))
    }

    pub async fn assert_replicas_agree(&self, group: &str) {
        eventually("every replica gives its hash", async || self.audit(group).await.filter(|&all| all)).await;
    }

    pub async fn until_no_leftovers(&self, groups: &[&str]) {
        let names: Vec<_> = groups.iter().flat_map(|group| self.names(group)).collect();
        let is_clean = |name: &String| !self.machine(name).inventory().has_leftovers;
        eventually("no rows are left over", async || names.iter().all(is_clean).then_some(())).await;
    }

    /// A client that asks `node` first, and soon gives up.
    pub fn short_timeout_client(&self, node: &str) -> Client {
        let host = Process::new(&self.world, "observer").host();
        Client::builder([address(node)]).timeout(Duration::from_secs(3)).host(host).build().unwrap()
    }

    /// A client of the controller, in `process`.
    pub fn client_in(&self, process: &Arc<Process>) -> Client {
        connect(process, &self.endpoints)
    }

    /// A Redis connection to one machine. Partitions and message loss do not affect it, but crashes and pauses do.
    pub fn connect(&self, name: &str) -> io::Result<Connection> {
        let machine = self.machines.lock().get(name).cloned().ok_or(io::ErrorKind::ConnectionRefused)?;
        let Some(Server::Store(store)) = machine.server.as_deref() else {
            return Err(io::ErrorKind::ConnectionRefused.into());
        };
        let (ours, theirs) = tokio::io::duplex(64 << 10);
        machine.process.host().spawn(store.serve_redis(Box::new(theirs), CancellationToken::new()));
        Ok(Connection::new(ours))
    }

    pub fn redis(&self) -> ClusterClient {
        let cluster = self.clone();
        let dial: Dial = Arc::new(move |address| {
            let connection = cluster.connect(address.trim_end_matches(":6379"));
            Box::pin(async { connection })
        });
        let stores = self.names("").into_iter().filter(|name| !name.starts_with(CONTROLLER));
        let mut client = ClusterClient::new(dial, stores.map(|name| format!("{name}:6379")).collect());
        client.reply_timeout = Duration::from_secs(4);
        client
    }
}

fn connect(process: &Arc<Process>, endpoints: &[String]) -> Client {
    Client::builder(endpoints).timeout(Duration::from_secs(60)).host(process.host()).build().unwrap()
}
