//! Finds damage before a client does. Now and then the leader has every replica read all of its state, slowly.
//!
//! A replica that cannot read a table refills by itself. One that reads other rows than the majority is told to.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use crate::{
    audit::Pace,
    compare::{self, Verdict},
    core::Core,
    level::Level,
};

pub(crate) async fn run(core: Arc<Core>) {
    let Some(interval) = core.settings.scrub_every else { return };
    // At a random time, so that a node which is often restarted still comes to it, and clusters on one disk take turns.
    let mut pause = interval.mul_f64((4 + core.host.random() % 97) as f64 / 100.0);
    loop {
        sleep(std::mem::replace(&mut pause, interval)).await;
        // A new audit would end one that somebody is waiting for.
        while core.audits.is_running() {
            sleep(Duration::from_secs(1)).await;
        }
        if !core.status.borrow().is_leader() || core.levels.applied() < Level::THREE {
            continue;
        }
        let Ok((index, hashes)) = compare::hashes(&core, Pace::Background).await else { continue };
        match compare::repair(&core, &hashes).await {
            Verdict::Equal if hashes.values().all(Result::is_ok) => {
                core.metrics.scrubs.inc();
                tracing::info!(index, "every replica has read all of its data, and they agree");
            }
            Verdict::Equal => tracing::warn!(?hashes, "some replicas could not be compared with the others"),
            Verdict::Refilling(_) | Verdict::NoMajority => {}
        }
    }
}
