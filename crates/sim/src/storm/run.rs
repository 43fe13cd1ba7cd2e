//! Runs the three phases of a storm: faults, healing a quorum, and healing everything.

use std::cell::{Cell, RefCell};

use futures::join;
use shardwright_client::Batch;
use shardwright_host::Bug;
use shardwright_testkit::{eventually, guarantee};

use super::{
    mix::{Fault, GROUPS, SHARDS},
    report::{Rare, Report},
    scene::Scene,
};
use crate::{
    cluster::CONTROLLER,
    panics,
    world::{Faults, simulate},
};

/// Runs one seed, with `bug` planted, and with `only` in place of the kinds of fault that it draws.
pub fn run(seed: u64, bug: Option<Bug>, only: Option<Fault>) -> Report {
    Bug::plant(bug);
    let report = RefCell::new(Report::default());
    let digest = panics::catch(|| {
        simulate(seed, async |world| {
            let scene = Scene::set(world, only, &report).await;
            tokio::select! {
                biased;
                never = scene.check_invariants() => never,
                never = scene.keep_upgrading_stragglers() => never,
                () = scene.play() => {}
            }
        })
    });
    Bug::plant(None);
    Report { digest: digest.clone().unwrap_or(0), failure: digest.err(), ..report.into_inner() }
}

impl Scene<'_> {
    async fn play(&self) {
        self.storm().await;
        self.heal_a_quorum().await;
        self.heal_all().await;
    }

    async fn storm(&self) {
        self.world.set_faults(self.mix.network);
        let is_replacing = Cell::new(self.mix.replaces_a_node);
        let members = async {
            if is_replacing.get() {
                self.replace_a_node().await;
                is_replacing.set(false);
            }
        };
        // No shard can move to a group of a lower feature level, so the map could not settle after half an upgrade.
        let is_upgrading = Cell::new(true);
        let upgrade = async {
            self.keep_upgrading().await;
            is_upgrading.set(false);
        };
        let faults = async {
            for _ in
                (0..).take_while(|&round| round < self.mix.rounds || is_replacing.get() || is_upgrading.get())
            {
                self.disturb().await;
            }
            self.world.set_faults(Faults::default());
            self.is_calm.set(true);
            self.keys.stop();
            self.queues.stop();
            self.leases.stop();
            // Before anything has had time to recover, one node of each cluster that can spare it is lost.
            for group in GROUPS.into_iter().chain([CONTROLLER]) {
                if let nodes @ [_, _, _] = &self.cluster.names(group)[..] {
                    self.lose(&self.world.choose(nodes));
                }
            }
        };
        let clients =
            self.keys.run(|| self.cluster.redis(), self.world.pick(0..u64::MAX), self.mix.client_pause);
        let (connect, pause) = (|| self.cluster.redis(), 2 * self.mix.client_pause);
        join!(
            self.queues.run(connect, self.world.pick(0..u64::MAX), pause),
            self.leases.run(connect, self.world.pick(0..u64::MAX), pause),
            faults,
            members,
            clients,
            self.keep_changing(),
            self.keep_querying(),
            self.keep_auditing(),
            self.keep_workers(),
            self.keep_failing(),
            self.keep_loading(),
            upgrade
        );
    }

    /// Crashes, isolates or pauses `node` until the last phase.
    fn lose(&self, node: &str) {
        self.note(format_args!("{node} stays out"));
        match self.world.pick(0..3) {
            0 => self.cluster.crash(node),
            1 => self.world.separate(node, "*"),
            _ => self.cluster.machine(node).process.pause(),
        }
    }

    async fn heal_a_quorum(&self) {
        self.note("the clients have stopped");
        self.revive_workers().await;
        let config = self.map.query().await.unwrap();
        let other = config.groups.keys().find(|&group| Some(group) != config.shards[0].as_ref());
        self.configs
            .change(&self.map, other.iter().fold(Batch::new(), |it, to| it.move_shard(0, to.as_str())))
            .await;
        eventually("a quorum settles the map", async || self.map.status().await.ok().filter(|it| it.settled))
            .await;
        self.note("the map has settled");
        self.keys.touch_all(&mut self.cluster.redis()).await;
        self.note("every key has taken a write");
        self.settle_workers().await;
    }

    async fn heal_all(&self) {
        self.heal().await;
        eventually("no order is pending", async || {
            self.map
                .status()
                .await
                .ok()
                .filter(|it| it.settled && it.groups.iter().all(|group| group.orders == 0))
        })
        .await;
        self.cluster.until_no_leftovers(&GROUPS).await;
        futures::future::join_all(
            GROUPS.into_iter().chain([CONTROLLER]).map(|it| self.cluster.assert_replicas_agree(it)),
        )
        .await;
        let served =
            |group| self.cluster.machine(&self.cluster.names(group)[0]).inventory().served.into_keys();
        let mut served: Vec<_> = GROUPS.into_iter().flat_map(served).collect();
        served.sort_unstable();
        guarantee!("one owner", served.iter().copied().eq(0..SHARDS), "the groups serve {served:?}");

        self.keys.check(&mut self.cluster.redis()).await;
        self.queues.check(&mut self.cluster.redis()).await;
        let versions = self.configs.check(&self.map).await;
        let (calls, unknown) = self.keys.counts();
        let calls = calls + self.queues.calls() + self.leases.check();
        let history = self.workers.map.history(None, None).await.unwrap();
        for (rare, reason) in [
            (Rare::LeaseExpired, "expired"),
            (Rare::Evicted, "kept failing"),
            (Rare::Damped, "stayed up"),
            (Rare::MovedByLoad, "had load"),
            (Rare::GraceEnded, "not come back"),
        ] {
            self.reach(rare, history.events.iter().filter(|it| it.reason.contains(reason)).count() as u64);
        }
        let went_away = history.events.iter().filter(|it| it.delta.updated.values().any(|group| group.away));
        self.reach(Rare::WentAway, went_away.count() as u64);
        self.reach(
            Rare::Ingested,
            self.cluster.machine(&self.cluster.names(GROUPS[0])[0]).disk.ingests() as u64,
        );
        self.reach(Rare::UnknownOutcome, unknown as u64);
        self.note(format_args!("checked {calls} calls and {versions} versions"));
        let report = &mut *self.report.borrow_mut();
        report.calls = calls as u64;
        report.versions = versions;
    }
}
