//! The tasks that run during the faults: they change the map and the members, restart workers, upgrade nodes, and check
//! invariants.

use std::time::Duration;

use futures::{FutureExt, future::join_all};
use rand::seq::SliceRandom;
use shardwright_replica::{Level, MemberChange, Origin, Settings, disk::Disk};
use shardwright_testkit::{eventually, guarantee};
use tokio::time::{sleep, timeout};

use super::{
    mix::{GROUPS, SHARDS, WORKERS},
    report::Rare,
    scene::Scene,
};
use crate::cluster::{CONTROLLER, address};

const CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// Long enough that a cluster has to carry on without a node whose binary is too old.
const STRAGGLER_INTERVAL: Duration = Duration::from_secs(2);
/// More than all the steps of a run add up to, and less than any jump.
const MAX_TIME_ERROR_MS: u64 = 3_600_000;

/// After the faults, and once every worker runs.
const SERVED_WITHIN: Duration = Duration::from_secs(30);

impl Scene<'_> {
    pub async fn keep_changing(&self) {
        let mut rng = self.world.fork_rng();
        while !self.is_calm.get() {
            self.configs.change(&self.map, self.configs.any_change(&GROUPS, &mut rng)).await;
            self.sleep_up_to(self.mix.change_pause).await;
        }
    }

    /// Keeps querying the config on random controller nodes, with a short timeout so that a stopped node delays little.
    pub async fn keep_querying(&self) {
        let reader = async |_| {
            while !self.is_calm.get() {
                let node = self.world.choose(&self.cluster.names(CONTROLLER));
                self.configs.query(&self.cluster.short_timeout_client(&node).map("kv")).await;
                self.sleep_up_to(Duration::from_millis(600)).await;
            }
        };
        join_all((0..3).map(reader)).await;
    }

    pub async fn keep_auditing(&self) {
        while !self.is_calm.get() {
            self.cluster.audit(self.any_cluster()).await;
            self.sleep_up_to(Duration::from_secs(1)).await;
        }
    }

    /// Restarts workers that have crashed, and now and then stops one cleanly.
    pub async fn keep_workers(&self) {
        while !self.is_calm.get() {
            self.sleep_up_to(Duration::from_secs(1)).await;
            let name = self.world.choose(&WORKERS);
            let (process, worker) = self.worker_processes.borrow()[name].clone();
            if !process.is_dead() && self.world.chance(0.2) {
                let leaves = self.world.chance(0.5);
                self.note(format_args!("{name} {}", if leaves { "leaves" } else { "restarts" }));
                let stopping = async { if leaves { worker.leave().await } else { worker.restart().await } };
                timeout(Duration::from_secs(1), stopping).await.ok();
                process.kill();
            }
            self.revive_workers().await;
        }
    }

    /// Sends many requests to two of the workers' shards, and now and then changes which.
    pub async fn keep_loading(&self) {
        while self.mix.balances_load && !self.is_calm.get() {
            let busy = [0; 2].map(|_| self.world.pick(0..SHARDS));
            for _ in (0..60).take_while(|_| !self.is_calm.get()) {
                for (_, worker) in self.worker_processes.borrow().values() {
                    busy.repeat(100).into_iter().for_each(|shard| drop(worker.guard(shard)));
                }
                sleep(Duration::from_millis(50)).await;
            }
        }
    }

    pub async fn keep_failing(&self) {
        while self.mix.has_bad_shard && !self.is_calm.get() {
            self.worker_processes
                .borrow()
                .values()
                .for_each(|(_, worker)| worker.report_failure(0, "it is bad"));
            sleep(Duration::from_millis(300)).await;
        }
        self.worker_processes.borrow().values().for_each(|(_, worker)| worker.clear_failure(0));
    }

    /// Waits until the workers have settled, and retries any shard that is parked meanwhile.
    pub async fn settle_workers(&self) {
        let retrying = async {
            loop {
                sleep(Duration::from_secs(1)).await;
                for failing in
                    self.workers.map.status().await.iter().flat_map(|it| &it.failing).filter(|it| it.parked)
                {
                    self.note(format_args!("shard {} was parked", failing.shard));
                    self.workers.map.retry(failing.shard).await.ok();
                }
            }
        };
        let served_in_time = async {
            let is_served = async || self.workers.admitting().iter().all(Option::is_some).then_some(());
            let in_time =
                timeout(SERVED_WITHIN, eventually("every shard is served", is_served)).await.is_ok();
            if !in_time {
                self.note(format_args!("{:?}", self.workers.map.status().await));
            }
            guarantee!("liveness", in_time, "the workers serve only {:?}", self.workers.admitting());
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = self.workers.settled(&WORKERS) => {}
            () = served_in_time => {}
            never = retrying => never,
        }
    }

    pub async fn revive_workers(&self) {
        for name in WORKERS {
            if self.worker_processes.borrow()[name].0.is_dead() {
                let started = self.workers.start(name).await;
                self.worker_processes.borrow_mut().insert(name, started);
            }
        }
    }

    pub async fn replace_a_node(&self) {
        self.sleep_up_to(Duration::from_secs(2)).await;
        let group = self.world.choose(&[CONTROLLER, GROUPS[0]]);
        let old = self.world.pick(1..=3);
        let new = 4;
        self.note(format_args!("{group}{new} is to replace {group}{old}"));
        self.cluster.install_with(Level::LATEST);
        self.cluster.install(group, new, Origin::Learner).await;
        let change = MemberChange::Replace { old, new, address: address(&format!("{group}{new}")) };
        eventually("the node is replaced", async || {
            let leader = self.cluster.machine(&self.cluster.apparent_leader(group)?);
            timeout(Duration::from_secs(2), leader.node().change_members(change.clone())).await.ok()?.ok()
        })
        .await;
        self.note(format_args!("{group}{old} is scrapped"));
        self.cluster.scrap(&format!("{group}{old}"));
        self.reach(Rare::NodeReplaced, 1);
    }

    /// Upgrades one cluster after another: changes its nodes' binaries, now and then back again, and keeps trying to
    /// raise its level whether or not they are ready.
    pub async fn keep_upgrading(&self) {
        let mut groups: Vec<_> = GROUPS.into_iter().chain([CONTROLLER]).collect();
        groups.shuffle(&mut self.world.fork_rng());
        for group in groups.into_iter().filter(|_| self.mix.hardware.max_level < Level::LATEST) {
            while !self.try_to_raise(group).await {
                let names = self.cluster.names(group);
                let is_old = |name: &&String| self.cluster.machine(name).settings.max_level < Level::LATEST;
                match names.iter().find(is_old) {
                    Some(name) if self.world.chance(0.8) => {
                        self.note(format_args!("{name} gets the new binary"));
                        self.cluster.change_binary(name, Level::LATEST).await;
                    }
                    _ if self.world.chance(0.3) => self.go_back(&self.world.choose(&names)).await,
                    _ => {}
                }
                self.sleep_up_to(Duration::from_millis(500)).await;
            }
        }
    }

    async fn go_back(&self, name: &str) {
        let was_new = self.cluster.machine(name).settings.max_level == Level::LATEST;
        if was_new && self.cluster.change_binary(name, Level::TWO).await {
            self.note(format_args!("{name} goes back to the old binary"));
            self.reach(Rare::WentBack, 1);
        }
    }

    async fn try_to_raise(&self, group: &str) -> bool {
        let Some(leader) = self.cluster.apparent_leader(group).map(|name| self.cluster.machine(&name)) else {
            return false;
        };
        let finishing = timeout(Duration::from_secs(1), leader.node().finish_upgrade());
        let is_raised = leader.settings.max_level == Level::LATEST && matches!(finishing.await, Ok(Ok(())));
        if is_raised {
            self.note(format_args!("{group} is at level {}", Level::LATEST));
            self.reach(Rare::LevelRaised, 1);
        }
        is_raised
    }

    /// A node that is downgraded just as its cluster's level is raised is cut off from that cluster. For the whole run,
    /// this gives each such node the new binary, as an operator would.
    pub async fn keep_upgrading_stragglers(&self) -> ! {
        let is_behind = |name: &String| {
            let machine = self.cluster.machine(name);
            let peers = self.cluster.names(&machine.group);
            peers.iter().any(|peer| self.cluster.machine(peer).disk.format() > machine.settings.max_level)
        };
        loop {
            sleep(STRAGGLER_INTERVAL).await;
            if let Some(name) = self.cluster.names("").into_iter().find(is_behind) {
                self.note(format_args!("{name} is behind its cluster's level, and gets the new binary"));
                self.cluster.change_binary(&name, Level::LATEST).await;
            }
        }
    }

    /// Checks, for the whole run, that no node has stopped on a fault, that no jump of a clock has reached a log, and
    /// that each disk's format is at least its node's feature level and no higher than its binary knows.
    pub async fn check_invariants(&self) -> ! {
        let mut snapshots = 0;
        loop {
            let machines: Vec<_> =
                self.cluster.names("").iter().map(|name| self.cluster.machine(name)).collect();
            for machine in machines.iter().filter(|it| it.is_running()) {
                let is_rolled_back = self.rolled_back.borrow().as_ref() == Some(&machine.process.name);
                let may_stop = is_rolled_back && machine.needs_refill();
                let fault = machine.node().failed().now_or_never().filter(|_| !may_stop);
                guarantee!("no node stops", fault.is_none(), "{} met {fault:?}", machine.process.name);
                let time = machine.node().now() + machine.node().time_ahead_ms();
                let error_ms = time.abs_diff(self.world.unix_millis());
                guarantee!(
                    "right time",
                    error_ms < MAX_TIME_ERROR_MS,
                    "{} is {error_ms} ms out",
                    machine.process.name
                );
                let Settings { max_level, .. } = machine.settings;
                let format = machine.disk.format();
                let is_within = machine.node().level() <= format && format <= max_level;
                guarantee!("feature level", is_within, "{} has format {format}", machine.process.name);
            }
            let stores = machines.into_iter().filter(|it| it.group != CONTROLLER);
            let installed = stores.map(|it| it.disk.snapshots_installed()).sum();
            if std::mem::replace(&mut snapshots, installed) < installed && !self.pending_orders().is_empty() {
                self.reach(Rare::SnapshotDuringMigration, 1);
            }
            sleep(CHECK_INTERVAL).await;
        }
    }
}
