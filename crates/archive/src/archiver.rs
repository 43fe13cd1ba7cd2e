//! Keeps a node's archive, whenever that node leads. Nothing waits for it, so it cannot slow the node down.

use std::{convert::Infallible, sync::Arc, time::Duration};

use shardwright_host::{Host, Task};
use shardwright_replica::{Level, LevelTooLow, Node, backup::ArchiveProgress};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    bucket::Bucket,
    names::{Name, folder},
    shipper::{Shipper, Term},
    source::Source,
    upkeep::Upkeep,
};

const ROUND: Duration = Duration::from_secs(1);
/// For the last round of a term.
const LAST_ROUND_TIMEOUT: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(100);

pub struct Archiver {
    stop: CancellationToken,
    task: Task,
}

impl Archiver {
    /// It deletes what no restore to the last `keep` needs.
    pub fn start(host: &Host, source: Arc<dyn Source>, bucket: Bucket, keep: Duration) -> Self {
        source.node().tap().log_every_row();
        let stop = CancellationToken::new();
        Self { task: host.task(run(host.clone(), source, bucket, keep, stop.clone())), stop }
    }

    /// Uploads the last writes, unless that takes more than a few seconds.
    pub async fn finish(self) {
        self.stop.cancel();
        self.task.await.ok();
    }
}

async fn run(host: Host, source: Arc<dyn Source>, bucket: Bucket, keep: Duration, stop: CancellationToken) {
    let node = source.node();
    let mut status = node.watch_status();
    while let Some(number) = stop.run_until_cancelled(next_term(node)).await {
        let term = Term {
            source: &*source,
            folder: bucket.folder(folder(&node.tap().provenance())),
            wants_checkpoint: false.into(),
            checkpoint: None.into(),
            shipped: Default::default(),
        };
        let mut shipper = Shipper::new(&term, Name::Head { term: number, writer: host.random() });
        let mut upkeep = Upkeep::new(&term, keep);
        node.tap().keep_log_after(Some(0));
        // A leader that is only out of touch for a moment goes on with its base.
        let deposed = async { drop(status.wait_for(|status| status.term > number).await) };
        tokio::select! {
            biased;
            () = stop.cancelled() => {}
            () = deposed => {}
            never = keep_shipping(&term, &mut shipper) => match never {},
            never = upkeep.run(&host) => match never {},
        }
        *node.tap().progress.lock() = None;
        if term.shipped.lock().at.is_some() {
            timeout(LAST_ROUND_TIMEOUT, shipper.round()).await.ok();
        }
        node.tap().keep_log_after(None);
    }
}

/// Waits until this node leads, at a feature level that has archives.
async fn next_term(node: &Node) -> u64 {
    loop {
        let term = if node.status().is_leader() { node.barrier().await.ok() } else { None };
        let too_low = (node.level() < Level::THREE)
            .then(|| LevelTooLow { needed: Level::THREE, current: node.level() });
        let other_error = too_low.map(|error| error.to_string());
        *node.tap().progress.lock() = term.map(|_| ArchiveProgress {
            led_since: node.now(),
            caught_up_at: node.now(),
            other_error,
            ..Default::default()
        });
        match term.filter(|_| too_low.is_none()) {
            Some(term) => return term,
            None => sleep(POLL).await,
        }
    }
}

async fn keep_shipping(term: &Term<'_>, shipper: &mut Shipper<'_>) -> Infallible {
    let mut was_failing = false;
    loop {
        let next = Instant::now() + ROUND;
        let error = shipper.round().await.err().map(|error| error.to_string());
        match (&error, was_failing) {
            (Some(error), false) => tracing::warn!(error, "the log is not being archived"),
            (None, true) => tracing::info!("the log is being archived again"),
            _ => {}
        }
        was_failing = error.is_some();
        term.report(|progress| progress.log_error = error);
        sleep_until(next).await;
    }
}
