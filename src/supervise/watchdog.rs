//! The process that runs the children, and ends them when the lease runs out or the worker exits.

use std::{collections::BTreeMap, io, os::fd::AsFd, sync::Arc, time::Duration};

use anyhow::Result;

use shardwright_host::{Backoff, Host, System, Task};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    child::ProcessGroup,
    messages::{self, ToWatchdog, ToWorker},
};
use crate::{args::ChildArgs, process};

/// tokio's timers stop while the machine is suspended. The uptime clock does not, so it is read at least this often.
const CLOCK_CHECK: Duration = Duration::from_millis(200);
/// A child that has run for this long starts again without its earlier backoff.
const HEALTHY_RUN: Duration = Duration::from_secs(10);

/// The uptimes at which children get SIGTERM and SIGKILL, unless the lease is renewed.
#[derive(Clone, Copy, Default)]
struct Deadlines {
    term: Duration,
    kill: Duration,
}

struct Watchdog {
    host: Host,
    args: ChildArgs,
    deadlines: watch::Sender<Deadlines>,
    worker: mpsc::UnboundedSender<ToWorker>,
}

pub async fn watchdog(args: ChildArgs) -> Result<()> {
    // Catch the stop signals and ignore them. If one is sent to every process, the worker decides how to stop.
    let _ignored = process::begin(false, "info")?;
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let (worker, mut inbox) = messages::open(io::stdin().as_fd().try_clone_to_owned()?.into())?;
    let host = System::host(Default::default());
    let shared = Arc::new(Watchdog { host: host.clone(), args, deadlines: watch::Sender::default(), worker });
    let all = CancellationToken::new();
    let mut shards = BTreeMap::<u32, (CancellationToken, Task)>::new();

    while let Some(message) = inbox.next().await {
        let (shard, epoch) = match message {
            ToWatchdog::Start { shard, epoch } => (shard, Some(epoch)),
            ToWatchdog::Stop { shard } => (shard, None),
            ToWatchdog::LeasedUntil(kill) => {
                let notice = shared.args.stop_timeout.min(kill.saturating_sub(host.uptime()) / 6);
                shared.deadlines.send_replace(Deadlines { term: kill - notice, kill });
                continue;
            }
        };
        let before = shards.remove(&shard).inspect(|(stop, _)| stop.cancel());
        let shared = shared.clone();
        let stop = all.child_token();
        let cancel = stop.clone();
        let task = host.task(async move {
            if let Some((_, before)) = before {
                before.await.ok();
            }
            match epoch {
                Some(epoch) => shared.keep_running(shard, epoch, &stop).await,
                None => drop(shared.worker.send(ToWorker::Stopped { shard })),
            }
        });
        shards.insert(shard, (cancel, task));
    }
    all.cancel();
    futures::future::join_all(shards.into_values().map(|(_, task)| task)).await;
    Ok(())
}

impl Watchdog {
    /// Runs the shard's command while the lease lasts, and restarts it whenever it exits, until `stop` is cancelled.
    async fn keep_running(&self, shard: u32, epoch: u64, stop: &CancellationToken) {
        let new_backoff = || Backoff::new(Duration::from_millis(200), Duration::from_secs(30));
        let mut backoff = new_backoff();
        let mut deadlines = self.deadlines.subscribe();
        loop {
            let leased =
                async { deadlines.wait_for(|deadlines| self.host.uptime() < deadlines.term).await.is_ok() };
            if stop.is_cancelled() || stop.run_until_cancelled(leased).await.is_none() {
                return;
            }
            let started = Instant::now();
            match ProcessGroup::start(&self.args, shard, epoch) {
                Ok(group) => self.watch_over(shard, group, stop).await,
                Err(error) => tracing::warn!(shard, %error, "cannot start the command"),
            }
            if started.elapsed() > HEALTHY_RUN {
                backoff = new_backoff();
            }
            stop.run_until_cancelled(backoff.pause(&self.host)).await;
        }
    }

    /// Waits until the command exits, is told to stop or is about to outlive the lease, and then ends its process
    /// group.
    async fn watch_over(&self, shard: u32, mut group: ProcessGroup, stop: &CancellationToken) {
        self.worker.send(ToWorker::Running { shard, group: Some(group.id.as_raw_nonzero().get()) }).ok();
        tokio::select! {
            () = stop.cancelled() => {}
            () = self.reached(|deadlines| deadlines.term) => tracing::warn!(shard, "the lease is ending; stopping the command"),
            Ok(status) = group.leader_exit() => tracing::warn!(shard, %status, "the command exited, and will be started again"),
        }
        group
            .end(async {
                timeout(self.args.stop_timeout, self.reached(|deadlines| deadlines.kill)).await.unwrap_or(())
            })
            .await;
        self.worker.send(ToWorker::Running { shard, group: None }).ok();
    }

    /// Waits until one of the deadlines has passed. A renewal may put it off meanwhile.
    async fn reached(&self, which: fn(Deadlines) -> Duration) {
        loop {
            let left = which(*self.deadlines.borrow()).saturating_sub(self.host.uptime());
            if left.is_zero() {
                return;
            }
            sleep(left.min(CLOCK_CHECK)).await;
        }
    }
}
