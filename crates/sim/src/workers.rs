//! Simulated workers of one map, and a task that fails the run if two of them ever admit work for one key.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use shardwright_client::{Map, MapSettings, Mode, NewMap, Worker, shard_of_key};
use shardwright_host::Task;
use shardwright_testkit::{eventually, guarantee};
use tokio::time::sleep;

use crate::{cluster::Cluster, process::Process, service::Service};

const WATCH_INTERVAL: Duration = Duration::from_millis(2);

/// What a request asks a guard for.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Probe {
    Shard(u32),
    Key(String),
}

fn keys_of_each(shards: u32) -> Vec<Probe> {
    let mut keys = BTreeMap::new();
    for key in (0..).map(|number: u32| number.to_string()) {
        keys.entry(shard_of_key(key.as_bytes(), shards)).or_insert(Probe::Key(key));
        if keys.len() == shards as usize {
            break;
        }
    }
    keys.into_values().collect()
}

type Started = Arc<Mutex<Vec<(Arc<Process>, Worker)>>>;

pub struct Workers {
    pub map: Map,
    pub service: Service,
    cluster: Cluster,
    started: Started,
    shards: u32,
    is_named: bool,
    /// Those that each group's next worker has.
    labels: Mutex<BTreeMap<String, (String, String)>>,
    _watch: Task,
}

impl Workers {
    pub const LEASE: Duration = Duration::from_secs(2);

    /// Creates the map `jobs`.
    pub async fn new(cluster: &Cluster, shards: u32, mode: Mode, settings: MapSettings) -> Self {
        Self::of(cluster, NewMap::new("jobs", shards, mode), shards, settings).await
    }

    /// The same, for a map that starts with `first` shards and may grow to `last`.
    pub async fn growing(
        cluster: &Cluster,
        [first, last]: [u32; 2],
        mode: Mode,
        settings: MapSettings,
    ) -> Self {
        Self::of(cluster, NewMap::new("jobs", first, mode), last, settings).await
    }

    /// The same, as a named map. Its first `numbers` numbers are watched.
    pub async fn named(cluster: &Cluster, numbers: u32, mode: Mode, settings: MapSettings) -> Self {
        Self::of(cluster, NewMap::named("jobs", mode), numbers, settings).await
    }

    /// Workers that start from now on follow, and take this long to catch up. Each has the first letter of its name as
    /// its zone.
    pub fn following(mut self, catch_up: Duration) -> Self {
        self.service.catch_up = Some(catch_up);
        self
    }

    async fn of(cluster: &Cluster, map: NewMap, shards: u32, settings: MapSettings) -> Self {
        let info = cluster.client.create_map(map.settings(settings.lease(Self::LEASE))).await.unwrap();
        let mut service = Service::default();
        service.checks_copies = info.mode == Mode::Leased;
        let started = Started::default();
        let probes = if info.named { (0..shards).map(Probe::Shard).collect() } else { keys_of_each(shards) };
        let watch = Task::new(tokio::spawn(watch(started.clone(), probes)));
        Self {
            map: cluster.client.map("jobs"),
            service,
            cluster: cluster.clone(),
            started,
            shards,
            is_named: info.named,
            labels: Mutex::default(),
            _watch: watch,
        }
    }

    pub fn label(&self, group: &str, label: &str, value: &str) {
        self.labels.lock().insert(group.to_owned(), (label.to_owned(), value.to_owned()));
    }

    /// Starts a process for `group`, under that name.
    pub async fn start(&self, group: &str) -> (Arc<Process>, Worker) {
        self.start_at(group, &format!("{group}:80")).await
    }

    pub async fn start_at(&self, group: &str, server: &str) -> (Arc<Process>, Worker) {
        let process = Process::new(&self.cluster.world, group);
        let map = self.cluster.client_in(&process).map("jobs");
        let zone = if self.service.catch_up.is_some() { &group[..1] } else { "" };
        let label = self.labels.lock().get(group).cloned();
        let builder = || {
            let builder = Worker::builder(map.clone(), group).servers([server]).identity(group).zone(zone);
            label.iter().fold(builder, |builder, (label, value)| builder.label(label, value))
        };
        let worker = eventually("a worker starts", async || {
            builder().start(self.service.started_as(group)).await.ok()
        })
        .await;
        self.started.lock().push((process.clone(), worker.clone()));
        (process, worker)
    }

    /// Each shard's admitting worker and epoch.
    pub fn admitting(&self) -> Vec<Option<(String, u64)>> {
        self.admitting_of(self.shards)
    }

    fn admitting_of(&self, shards: u32) -> Vec<Option<(String, u64)>> {
        let probes =
            if self.is_named { (0..shards).map(Probe::Shard).collect() } else { keys_of_each(shards) };
        probes.iter().map(|probe| admitting(&self.started, probe)).collect()
    }

    /// Waits until the config has just these groups, and every shard is admitted by its target.
    pub async fn settled(&self, groups: &[&str]) {
        eventually("the workers have settled", async || {
            let config = self.map.query().await.ok()?;
            let status = self.map.status().await.ok()?;
            let admitted = self
                .admitting_of(config.shards.len() as u32)
                .into_iter()
                .map(|it| it.map(|(group, _)| group));
            let agree = admitted.eq(config.shards.iter().map(|target| target.as_deref().map(str::to_owned)));
            (status.settled
                && agree
                && config.groups.keys().map(|name| name.as_str()).eq(groups.iter().copied()))
            .then_some(())
        })
        .await;
    }
}

/// The worker that would admit a request now, and its epoch. Fails the run if there are two. A paused worker is asked
/// too, and answers as it would on waking.
fn admitting(started: &Started, probe: &Probe) -> Option<(String, u64)> {
    let started = started.lock();
    let guard = |worker: &Worker| match probe {
        Probe::Shard(shard) => worker.guard(*shard),
        Probe::Key(key) => worker.guard_key(key),
    };
    let alive = started.iter().filter(|(process, _)| !process.is_dead());
    let all: Vec<_> = alive
        .filter_map(|(process, worker)| Some((process.name.clone(), guard(worker).ok()?.epoch())))
        .collect();
    guarantee!("one owner", all.len() <= 1, "{probe:?} is admitted by {all:?} at once");
    all.into_iter().next()
}

async fn watch(started: Started, probes: Vec<Probe>) {
    let mut last = BTreeMap::new();
    loop {
        for (probe, now) in probes.iter().filter_map(|it| Some((it, admitting(&started, it)?))) {
            let before = last.insert(probe, now.clone()).unwrap_or_default();
            guarantee!(
                "epochs rise",
                now == before || now.1 > before.1,
                "{probe:?} went from {before:?} to {now:?}"
            );
        }
        sleep(WATCH_INTERVAL).await;
    }
}
