//! What the parts of a storm share.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    sync::Arc,
    time::Duration,
};

use shardwright_client::{Balance, Map, MapSettings, Mode, Worker};
use shardwright_proto::v1;
use shardwright_testkit::history::{ConfigHistory, KeyHistory, LeaseHistory, QueueHistory};

use super::{
    mix::{Fault, GROUPS, Mix, SHARDS, WORKERS},
    report::{Rare, Report},
};
use crate::{
    cluster::{CONTROLLER, Cluster},
    process::Process,
    workers::Workers,
    world::World,
};

pub(super) struct Scene<'a> {
    pub world: World,
    pub mix: Mix,
    pub cluster: Cluster,
    pub map: Map,
    pub workers: Workers,
    /// Each worker's latest process.
    pub worker_processes: RefCell<BTreeMap<&'static str, (Arc<Process>, Worker)>>,
    /// The processes whose clocks have jumped, and by how many milliseconds.
    pub clock_jumps: RefCell<Vec<(Arc<Process>, i64)>>,
    /// The node that is catching up from an older disk.
    pub rolled_back: RefCell<Option<String>>,
    pub keys: KeyHistory,
    pub queues: QueueHistory,
    pub leases: LeaseHistory,
    pub configs: ConfigHistory,
    /// Set when the faults are over, which ends the tasks that run during them.
    pub is_calm: Cell<bool>,
    pub report: &'a RefCell<Report>,
}

impl<'a> Scene<'a> {
    pub async fn set(world: World, only: Option<Fault>, report: &'a RefCell<Report>) -> Self {
        let mix = Mix::draw(&world, only);
        report.borrow_mut().trace.push(format!("{mix:?}"));
        let cluster = Cluster::start_on(&world, 3, mix.hardware).await;
        cluster.forbid_double_owners();
        cluster.add_store(SHARDS, &GROUPS.into_iter().zip(mix.group_sizes).collect::<Vec<_>>(), 2).await;
        let mut workers = Workers::new(&cluster, SHARDS, Mode::Leased, MapSettings::new()).await;
        if mix.has_standbys {
            workers
                .map
                .configure(MapSettings::new().standbys(1).grace(Duration::from_secs(2)))
                .await
                .unwrap();
            workers = workers.following(Duration::from_millis(100));
        }
        if mix.balances_load {
            let settings = MapSettings::new().balance(Balance::Load).load_window(Duration::from_millis(1200));
            workers.map.configure(settings).await.unwrap();
        }
        workers.map.configure(MapSettings::new().lease(Duration::from_secs(1))).await.unwrap();
        let mut worker_processes = BTreeMap::new();
        for name in WORKERS {
            worker_processes.insert(name, workers.start(name).await);
        }
        workers.settled(&WORKERS).await;
        // These four keys are in four shards.
        let map = cluster.client.map("kv");
        let keys = KeyHistory::new((0..4).map(|n| format!("key{n}")));
        let configs = ConfigHistory::new(&map).await;
        Self {
            queues: QueueHistory::new("queue-"),
            leases: LeaseHistory::default(),
            world,
            mix,
            cluster,
            map,
            workers,
            worker_processes: worker_processes.into(),
            clock_jumps: RefCell::default(),
            rolled_back: RefCell::default(),
            keys,
            configs,
            is_calm: false.into(),
            report,
        }
    }

    pub fn note(&self, event: impl std::fmt::Display) {
        self.report.borrow_mut().trace.push(format!("{:8.3}s  {event}", self.world.now().as_secs_f64()));
    }

    /// Counts that the run has reached a rare state.
    pub fn reach(&self, rare: Rare, times: u64) {
        *self.report.borrow_mut().reached.entry(rare).or_default() += times;
    }

    pub async fn sleep_up_to(&self, limit: Duration) {
        tokio::time::sleep(limit.mul_f64(self.world.pick(0.01..1.0))).await;
    }

    pub fn any_cluster(&self) -> &'static str {
        self.world.choose(&[CONTROLLER, CONTROLLER, GROUPS[0], GROUPS[0], GROUPS[1], GROUPS[2]])
    }

    /// The store map's pending orders. They are read straight from the controller's leader, so no network fault hides
    /// them.
    pub fn pending_orders(&self) -> Vec<v1::Order> {
        let leader = self.cluster.apparent_leader(CONTROLLER);
        leader.map(|name| self.cluster.machine(&name).pending_orders("kv")).unwrap_or_default()
    }
}
