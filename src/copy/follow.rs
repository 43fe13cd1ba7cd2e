//! `copy --follow`: keeps the target equal to the source, until a signal comes.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use futures::future::try_join_all;
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};

use super::{
    apply::{Applier, InDoubt},
    changes::{BATCH_BYTES, Batch, Databases},
    primaries::Primaries,
    replica::Replica,
    report::Report,
    server::{Server, facts, retrying},
};
use crate::{process::Signals, render};

const QUEUED_BATCHES: usize = 4;
const LAG_INTERVAL: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_millis(2);
/// The copy gives up once it has had to start over this often without catching up.
const MAX_RESTARTS: u32 = 5;
/// For a primary whose snapshot has not been applied yet.
const NOT_LOADED: u64 = 0;

pub struct Follower<'a> {
    pub source: &'a Server,
    pub applier: Applier<'a>,
    pub databases: Databases,
    pub report: &'a Report,
    pub json: bool,
}

/// How far the target has got in each primary's stream.
struct Progress<'a> {
    source: &'a Server,
    primaries: Primaries,
    applied: Vec<Arc<AtomicU64>>,
    is_loaded: watch::Sender<Vec<bool>>,
}

impl Follower<'_> {
    /// `must_flush` if the target has keys.
    pub async fn run(mut self, must_flush: bool) -> Result<()> {
        let (mut signals, stop) = (Signals::listen()?, watch::Sender::new(false));
        let interrupted = async {
            signals.next().await;
            render::progress("applying what the source has now; signal again to give up");
            stop.send_replace(true);
            signals.next().await;
            anyhow!("interrupted")
        };
        let ended = tokio::select! {
            ended = self.keep_following(must_flush, &stop) => ended,
            error = interrupted => Err(error),
        };
        if ended.is_ok() {
            return self.applier.finish().await;
        }
        let stopping = tokio::time::timeout(Duration::from_secs(2), self.applier.stop_importing());
        if !stopping.await.is_ok_and(|stopped| stopped.is_ok()) {
            self.report.warn("the target keeps its expired keys until another copy ends, or you send `CONFIG SET import-mode no`");
        }
        ended.context("the copy is unfinished, and another will start it over")
    }

    async fn keep_following(&mut self, mut must_flush: bool, stop: &watch::Sender<bool>) -> Result<()> {
        let mut restarts = 0;
        loop {
            let mut has_caught_up = false;
            let ended = self.follow(must_flush, stop, &mut has_caught_up).await;
            restarts = if has_caught_up { 0 } else { restarts + 1 };
            match ended {
                Err(error) if error.is::<InDoubt>() && restarts < MAX_RESTARTS => {
                    self.report.warn(&format!("{error:#}"))
                }
                ended => return ended,
            }
            must_flush = true;
        }
    }

    /// From a new snapshot of each primary.
    async fn follow(
        &mut self,
        must_flush: bool,
        stop: &watch::Sender<bool>,
        has_caught_up: &mut bool,
    ) -> Result<()> {
        let (source, report, json) = (self.source, self.report, self.json);
        let primaries = retrying(async || Primaries::find(source).await).await?;
        let count = primaries.nodes.len();
        let applied = (0..count).map(|_| Arc::new(NOT_LOADED.into())).collect();
        let progress =
            Progress { source, applied, is_loaded: watch::Sender::new(vec![false; count]), primaries };
        let (sender, mut batches) = mpsc::channel(QUEUED_BATCHES);
        for (place, primary) in progress.primaries.nodes.iter().enumerate() {
            let (address, security, login) = source.raw_access(&primary.address)?;
            let (applied, batches) = (progress.applied[place].clone(), sender.clone());
            let replica = Replica {
                address,
                security,
                login,
                databases: self.databases,
                place,
                has_siblings: count > 1,
                applied,
                batches,
            };
            std::thread::spawn(|| replica.run());
        }
        let bar = report.bar("loading", progress.primaries.key_count().await?);
        let applying = async {
            // Nothing is deleted until the source has agreed to send its data.
            let mut next = Some(batches.recv().await.context("the source has no primary")??);
            if must_flush {
                self.applier.flush(self.databases.are_all()).await?;
            }
            loop {
                let mut batch = match next.take() {
                    Some(batch) => batch,
                    None => batches.recv().await.context("the source has no primary")??,
                };
                next = gather(&mut batch, &mut batches)?;
                self.applier.apply(&batch).await?;
                bar.inc(batch.keys as u64);
                if let Some((place, offset)) = batch.position {
                    progress.applied[place].store(offset, Relaxed);
                    progress.is_loaded.send_if_modified(|all| !std::mem::replace(&mut all[place], true));
                }
            }
        };
        let watching = async {
            progress.is_loaded.subscribe().wait_for(|all| !all.contains(&false)).await?;
            report.end_bar();
            let mut stop = stop.subscribe();
            tokio::select! {
                never = progress.show(report, json, has_caught_up) => match never {},
                stopped = stop.wait_for(|&stop| stop) => drop(stopped?),
            }
            progress
                .reach(&progress.offsets().await.context("cannot ask the source how far it has got")?)
                .await;
            progress.primaries.check_slots_unchanged().await
        };
        tokio::select! {
            failed = applying => failed,
            ended = watching => ended,
        }
    }
}

/// Adds the changes that are waiting from the same stream. Gives the first batch that it took and could not add.
fn gather(batch: &mut Batch, waiting: &mut mpsc::Receiver<Result<Batch>>) -> Result<Option<Batch>> {
    while let Some((place, _)) = batch.position.filter(|_| batch.bytes < BATCH_BYTES)
        && let Ok(next) = waiting.try_recv()
    {
        let next = next?;
        if next.position.is_none_or(|(other, _)| other != place) {
            return Ok(Some(next));
        }
        batch.units.extend(next.units);
        (batch.bytes, batch.position) = (batch.bytes + next.bytes, next.position);
    }
    Ok(None)
}

impl Progress<'_> {
    /// How far each primary's stream goes now.
    async fn offsets(&self) -> Result<Vec<u64>> {
        let asking = self.primaries.nodes.iter().map(async |primary| {
            let facts = facts(&mut self.source.open_node(&primary.address).await?).await?;
            Ok(facts.get("master_repl_offset").context("its user may not run INFO")?.parse()?)
        });
        try_join_all(asking).await
    }

    fn lag(&self, offsets: &[u64]) -> u64 {
        offsets
            .iter()
            .zip(&self.applied)
            .map(|(offset, applied)| offset.saturating_sub(applied.load(Relaxed)))
            .sum()
    }

    async fn reach(&self, offsets: &[u64]) {
        while self.lag(offsets) > 0 {
            sleep(POLL).await;
        }
    }

    /// The target has caught up once it gets, within one interval, all that the source had when that began.
    async fn show(&self, report: &Report, json: bool, has_caught_up: &mut bool) -> std::convert::Infallible {
        loop {
            let started = Instant::now();
            match self.offsets().await {
                Ok(offsets) => {
                    report.set_lag(Ok(self.lag(&offsets)));
                    let is_close = tokio::time::timeout(LAG_INTERVAL, self.reach(&offsets)).await.is_ok();
                    if is_close && !std::mem::replace(has_caught_up, true) {
                        render::print(if json { r#"{"event":"caught up"}"# } else { "caught up" });
                    }
                }
                Err(error) => report.set_lag(Err(format!("{error:#}"))),
            }
            sleep(LAG_INTERVAL.saturating_sub(started.elapsed())).await;
        }
    }
}
