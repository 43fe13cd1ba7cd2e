//! Injects the faults, and repairs them.

use std::time::Duration;

use futures::future::join;
use shardwright_client::{Batch, Step};
use shardwright_proto::FromWire;
use shardwright_replica::{Level, disk::MemoryDisk};
use shardwright_testkit::eventually;
use tokio::time::{sleep, timeout};

use super::{
    mix::{Fault, GROUPS, WORKERS},
    report::Rare,
    scene::Scene,
};
use crate::cluster::CONTROLLER;

/// Long enough for an election and then a whole lease.
const LONGEST_FAULT: Duration = Duration::from_millis(2200);
const DAY_MS: i64 = 86_400_000;
const AMBUSH_WAIT: Duration = Duration::from_secs(1);

impl Scene<'_> {
    /// Injects one or two faults, waits a while, and then repairs them.
    pub async fn disturb(&self) {
        let may_roll_back =
            self.mix.rolls_back && !self.mix.replaces_a_node && self.mix.hardware.max_level == Level::LATEST;
        let copied = self.any_node(self.world.choose(&[CONTROLLER, GROUPS[0]]));
        let copy = self.cluster.machine(&copied).disk.copy();
        let second = async {
            if self.world.chance(0.3) {
                self.sleep_up_to(LONGEST_FAULT / 4).await;
                self.inflict(self.world.choose(&self.mix.faults)).await;
            }
        };
        join(self.inflict(self.world.choose(&self.mix.faults)), second).await;
        self.sleep_up_to(self.world.choose(&[LONGEST_FAULT / 10, LONGEST_FAULT, LONGEST_FAULT])).await;
        self.heal().await;
        if may_roll_back && self.world.chance(0.4) {
            self.roll_back(&copied, &copy).await;
        }
        self.sleep_up_to(LONGEST_FAULT / 3).await;
    }

    /// A write that only this node and one other had could be lost, so the other two first commit an entry without it.
    async fn roll_back(&self, node: &str, copy: &MemoryDisk) {
        self.note(format_args!("{node} is to go back to an older disk"));
        self.cluster.crash(node);
        let group = self.cluster.machine(node).group;
        eventually("the others go on without it", async || self.cluster.audit(&group).await).await;
        self.cluster.roll_back(node, copy);
        self.rolled_back.replace(Some(node.to_owned()));
        self.cluster.restart(node).await;
        // The older disk may lack rows that were ingested. The binary then restarts by itself.
        eventually("the node has caught up", async || {
            if self.cluster.machine(node).needs_refill() {
                self.cluster.restart(node).await;
            }
            self.cluster.audit(&group).await.filter(|&all| all)
        })
        .await;
        self.rolled_back.take();
        self.reach(Rare::RolledBack, 1);
    }

    pub async fn heal(&self) {
        self.note("heal");
        self.world.heal();
        self.clock_jumps.take().into_iter().for_each(|(process, millis)| process.step_clock(-millis));
        for name in self.cluster.names("") {
            match self.cluster.machine(&name) {
                machine if machine.is_running() => machine.process.resume(),
                _ => self.cluster.restart(&name).await,
            }
        }
        self.worker_processes.borrow().values().for_each(|(process, _)| process.resume());
    }

    /// Picks a node of `group`, and more often than not its leader.
    fn any_node(&self, group: &str) -> String {
        let leader = self.cluster.apparent_leader(group).filter(|_| self.world.chance(0.6));
        leader.unwrap_or_else(|| self.world.choose(&self.cluster.names(group)))
    }

    async fn inflict(&self, fault: Fault) {
        let world = &self.world;
        let cluster = &self.cluster;
        let group = self.any_cluster();
        let node = self.any_node(group);
        let worker = world.choose(&WORKERS);
        let note = |whom: &str| self.note(format_args!("{fault:?}: {whom}"));
        match fault {
            Fault::Crash => self.crash(&node),
            Fault::Outage => {
                // Left to chance, one of the disks would nearly always keep a write that it had not synced.
                let loses_all = world.chance(0.7);
                for name in cluster.names(group) {
                    if loses_all {
                        cluster.machine(&name).disk.crash(0);
                    }
                    self.crash(&name);
                }
            }
            Fault::Pause => {
                note(&node);
                cluster.machine(&node).process.pause();
            }
            Fault::Isolation => {
                note(&node);
                world.separate(&node, "*");
            }
            Fault::OneWayCut => {
                let other =
                    world.choose(&["*".to_owned(), self.any_node(group), self.any_node(self.any_cluster())]);
                let (from, to) = if world.chance(0.5) { (node, other) } else { (other, node) };
                note(&format!("{from} to {to}"));
                world.cut(&from, &to);
            }
            Fault::Split => {
                // Let the workers recover from the last fault first, or this one would test nothing.
                timeout(LONGEST_FAULT, self.workers.settled(&WORKERS)).await.ok();
                let Some(leader) = cluster.apparent_leader(CONTROLLER) else { return };
                note(&format!("{leader} and {worker}"));
                let others = cluster.names("").into_iter().chain(WORKERS.map(str::to_owned));
                for other in others.filter(|name| *name != leader && name != worker) {
                    world.separate(&leader, &other);
                    world.separate(worker, &other);
                }
                sleep(LONGEST_FAULT / 2).await;
            }
            Fault::ClockStep => {
                let millis = world.pick(-60_000..60_000);
                note(&format!("{node} by {millis} ms"));
                cluster.step_clock(&node, millis);
            }
            Fault::ClockJump => {
                let millis = world.pick(1..3650) * DAY_MS * world.choose(&[-1, 1, 1]);
                note(&format!("{node} by {millis} ms"));
                let process = cluster.machine(&node).process;
                process.step_clock(millis);
                self.clock_jumps.borrow_mut().push((process, millis));
                self.reach(Rare::LeaderClockJumped, (cluster.apparent_leader(group) == Some(node)).into());
            }
            Fault::WorkerCrash => {
                note(worker);
                self.worker_processes.borrow()[worker].0.kill();
            }
            Fault::WorkerPause => {
                note(worker);
                self.worker_processes.borrow()[worker].0.pause();
            }
            Fault::Ambush => self.ambush().await,
        }
    }

    fn crash(&self, node: &str) {
        let machine = self.cluster.machine(node);
        let leads = self.cluster.apparent_leader(&machine.group).as_deref() == Some(node);
        let concerns = |group: &str| machine.group == CONTROLLER || machine.group == group;
        let orders = self
            .pending_orders()
            .into_iter()
            .filter(|it| leads && (concerns(&it.group) || concerns(&it.peer)));
        let steps: std::collections::BTreeSet<_> =
            orders.map(|it| Step::from_wire(it.step).unwrap()).collect();
        self.note(format_args!("Crash: {node}, during {steps:?}"));
        steps.into_iter().for_each(|step| self.reach(Rare::CrashDuring(step), 1));
        self.cluster.crash(node);
    }

    /// Waits for a hand-off to reach a random step. Then it crashes the leader of the controller or of one of the two
    /// groups, or, during a release, may move the shard back to its holder instead.
    async fn ambush(&self) {
        let step =
            self.world.choose(&[Step::Prepare, Step::Release, Step::Release, Step::Acquire, Step::Drop]);
        let lying_in_wait = async {
            loop {
                match self.pending_orders().into_iter().find(|order| order.step == i32::from(step)) {
                    Some(order) => return order,
                    None => sleep(Duration::from_millis(2)).await,
                }
            }
        };
        let Ok(order) = timeout(AMBUSH_WAIT, lying_in_wait).await else { return };
        self.sleep_up_to(self.mix.hardware.sync_latency * 2 + self.mix.network.delay).await;
        if step == Step::Release && self.world.chance(0.5) {
            self.note(format_args!("Ambush: shard {} back to {}", order.shard, order.group));
            let change = self.configs.change(&self.map, Batch::new().move_shard(order.shard, &order.group));
            let is_regrant = |it: &shardwright_proto::v1::Order| {
                (it.shard, &it.group, it.step, &*it.peer)
                    == (order.shard, &order.group, Step::Acquire.into(), "")
            };
            // Another fault may be keeping the controller down.
            let mut change = std::pin::pin!(change);
            if timeout(AMBUSH_WAIT, &mut change).await.is_err() {
                self.heal().await;
                change.await;
            }
            return self
                .reach(Rare::TurnedBackAtRelease, self.pending_orders().iter().any(is_regrant).into());
        }
        let victim = self.world.choose(&[CONTROLLER, &order.group, &order.peer]);
        self.cluster.apparent_leader(victim).inspect(|leader| self.crash(leader));
    }
}
