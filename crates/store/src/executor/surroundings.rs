//! What a job needs of its node.

use parking_lot::Mutex;
use shardwright_redis::lua::{Interpreters, KillSwitch, Stop};
use shardwright_replica::DiskFull;

use crate::{counters::Counters, pb::publications::Publication};

pub(crate) struct Surroundings {
    pub interpreters: Interpreters,
    /// Slow scripts hold a copy of it.
    pub kill_switch: Mutex<KillSwitch>,
    pub counters: Counters,
    pub audience: Box<dyn Fn(&Publication) -> usize + Send + Sync>,
    pub require_room: Box<dyn Fn() -> Result<(), DiskFull> + Send + Sync>,
}

impl Surroundings {
    pub(super) fn stopped(&self, stop: Stop) -> &'static str {
        self.counters.stopped_scripts.inc();
        match stop {
            Stop::Time => "ERR the script ran for longer than the limit of 5 seconds, and wrote nothing",
            Stop::Memory => {
                "ERR the script passed the limit of 128 MiB of memory or 64 MiB of writes, and wrote nothing"
            }
            Stop::Killed => "ERR Script killed by user with SCRIPT KILL.",
            Stop::Interrupted => "ERR the script was interrupted, and wrote nothing",
        }
    }
}
