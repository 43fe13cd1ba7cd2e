//! The settings of one run, which its seed chooses at the start. Each run leaves out some kinds of fault, because a run
//! with all of them spends its time with no leader, and tests little else.

use std::time::Duration;

use shardwright_replica::Level;

use crate::{
    cluster::Hardware,
    world::{Faults, World},
};

pub(super) const GROUPS: [&str; 3] = ["a", "b", "d"];
pub(super) const WORKERS: [&str; 2] = ["w1", "w2"];
pub(super) const SHARDS: u32 = 4;

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum Fault {
    /// One node loses power.
    Crash,
    /// A whole cluster does.
    Outage,
    Pause,
    Isolation,
    OneWayCut,
    /// The controller's leader and a worker, on one side of a partition.
    Split,
    /// By up to a minute, for good.
    ClockStep,
    /// By a day to ten years, until the fault is repaired.
    ClockJump,
    /// A crash, or a change of mind, that waits for a hand-off to reach one of its steps.
    Ambush,
    WorkerCrash,
    WorkerPause,
}

#[derive(Debug)]
pub(super) struct Mix {
    pub faults: Vec<Fault>,
    pub rounds: u32,
    pub network: Faults,
    pub hardware: Hardware,
    pub group_sizes: [u64; 3],
    pub replaces_a_node: bool,
    /// Whether one of the workers' shards fails on whichever holds it.
    pub has_bad_shard: bool,
    /// Whether the workers' map has a standby for each shard, and whether it is balanced by load. Both need level 2.
    pub has_standbys: bool,
    pub balances_load: bool,
    /// Whether nodes restart from older copies of their disks, unless one is replaced or upgraded in this run.
    pub rolls_back: bool,
    /// The longest pauses between a client's calls, and between changes of the map.
    pub client_pause: Duration,
    pub change_pause: Duration,
}

impl Mix {
    pub fn draw(world: &World, only: Option<Fault>) -> Self {
        use Fault::*;
        let millis = |choices: &[u64]| Duration::from_millis(world.choose(choices));
        let all = [
            Crash,
            Outage,
            Pause,
            Isolation,
            OneWayCut,
            Split,
            ClockStep,
            ClockJump,
            WorkerCrash,
            WorkerPause,
        ];
        let rate = || world.choose(&[0.0, 0.0, 0.01, 0.05]);
        let drawn = all.into_iter().filter(|_| world.chance(0.5)).chain([Ambush]).collect();
        let mut mix = Self {
            has_standbys: false,
            balances_load: false,
            faults: only.map_or(drawn, |only| vec![only]),
            rounds: world.pick(2..6),
            network: Faults { loss: rate(), duplication: rate(), delay: millis(&[0, 2, 10]) },
            hardware: Hardware {
                log_bytes: world.choose(&[1 << 10, 4 << 10, 64 << 10]),
                sync_latency: millis(&[1, 4, 30]),
                // A cluster that starts on the old binary is upgraded during the storm.
                max_level: world.choose(&[Level::TWO, Level::LATEST, Level::LATEST]),
                quick_work: world.choose(&[0, 6, shardwright_store::QUICK_WORK]),
                ..Hardware::default()
            },
            group_sizes: [3, world.choose(&[1, 3]), 1],
            replaces_a_node: world.chance(0.3),
            has_bad_shard: world.chance(0.4),
            rolls_back: world.chance(0.6),
            client_pause: millis(&[60, 200]),
            change_pause: millis(&[300, 1000]),
        };
        if mix.hardware.max_level == Level::LATEST {
            (mix.has_standbys, mix.balances_load) = (world.chance(0.5), world.chance(0.5));
        }
        // A shard is evicted only after it has failed for five seconds, which is nearly all of a usual storm.
        if mix.has_bad_shard && only.is_none() {
            mix.rounds += 6;
        }
        // Alone, these two look for a lost write and a stale read, which need busy clients and slow disks to show.
        if matches!(only, Some(Outage | Pause)) {
            mix.rounds = 5;
            mix.group_sizes[1] = 3;
            mix.client_pause = Duration::from_millis(60);
            mix.hardware.sync_latency = Duration::from_millis(30);
            mix.replaces_a_node = false;
        }
        mix
    }
}
