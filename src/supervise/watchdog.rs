//! The process that runs the children, and ends them when the lease runs out or the worker exits.

use std::{collections::BTreeMap, io, os::fd::AsFd, sync::Arc, time::Duration};

use anyhow::Result;
use clap::Parser;
use shardwright_proto::v1;

use shardwright_host::{Backoff, Host, System, Task};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    child::{Run, Subject, own_command},
    descendants::reap_orphans,
    messages::{self, ToWatchdog, ToWorker},
};
use crate::{
    args::{ChildArgs, Cli},
    log, process,
};

/// tokio's timers stop while the machine is suspended. The uptime clock does not, so it is read at least this often.
const CLOCK_CHECK: Duration = Duration::from_millis(200);
/// A child that has run for this long is no longer failing, and starts again without its earlier backoff.
const HEALTHY_RUN: Duration = Duration::from_secs(10);
/// A child that exits with status 0 sooner than this has failed too.
const SHORTEST_RUN: Duration = Duration::from_secs(1);

const LAST_CALL: Duration = Duration::from_secs(2);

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
    let _ignored = process::begin(false, log::FILTER)?;
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let (worker, mut inbox) = messages::open(io::stdin().as_fd().try_clone_to_owned()?.into())?;
    let host = System::host(Default::default());
    let _reaper = host.task(reap_orphans(signal(SignalKind::child())?));
    let shared = Arc::new(Watchdog { host: host.clone(), args, deadlines: watch::Sender::default(), worker });
    let all = CancellationToken::new();
    let mut shards = BTreeMap::<u32, (CancellationToken, Task)>::new();

    let mut lease = None;
    while let Some(message) = inbox.next().await {
        let (shard, grant) = match message {
            ToWatchdog::Start(subject) => (subject.shard, Some(subject)),
            ToWatchdog::Stop { shard } => (shard, None),
            ToWatchdog::Attached { options, map, group, incarnation } => {
                lease = Some((
                    options,
                    v1::RenewRequest { map, group, crashed_incarnation: incarnation, ..Default::default() },
                ));
                continue;
            }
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
            match grant {
                Some(subject) => shared.keep_running(subject, &stop).await,
                None => drop(shared.worker.send(ToWorker::Stopped { shard })),
            }
        });
        shards.insert(shard, (cancel, task));
    }
    all.cancel();
    futures::future::join_all(shards.into_values().map(|(_, task)| task)).await;
    // Nothing serves the worker's shards now, so nobody need wait for its lease. One that stopped in good order has none.
    if let Some((options, request)) = lease {
        let global =
            Cli::try_parse_from(["shardwright".to_owned(), "status".to_owned()].into_iter().chain(options))?
                .global;
        if global.client()?.transport().call_within(request, LAST_CALL / 2, LAST_CALL).await.is_ok() {
            tracing::warn!("the worker has died and its children have stopped, so its lease was ended");
        }
    }
    Ok(())
}

impl Watchdog {
    /// Runs the shard's command while the lease lasts, and restarts it whenever it exits, until `stop` is cancelled.
    async fn keep_running(&self, mut subject: Subject, stop: &CancellationToken) {
        let shard = subject.shard;
        let new_backoff = || Backoff::new(Duration::from_millis(200), Duration::from_secs(30));
        let mut backoff = new_backoff();
        let mut failures = 0_u32;
        let mut deadlines = self.deadlines.subscribe();
        loop {
            let leased =
                async { deadlines.wait_for(|deadlines| self.host.uptime() < deadlines.term).await.is_ok() };
            if stop.is_cancelled() || stop.run_until_cancelled(leased).await.is_none() {
                return;
            }
            let started = Instant::now();
            let run = own_command("child", &self.args).and_then(|mut command| {
                if subject.epoch > 0 {
                    subject.tell(&mut command);
                }
                Run::start(command, false)
            });
            let exit = match run {
                Ok(run) => self.watch_over(shard, run, stop).await,
                Err(error) => Some((false, format!("cannot start the command: {error}"))),
            };
            if started.elapsed() > HEALTHY_RUN {
                subject.parent = None;
                backoff = new_backoff();
                failures = 0;
            }
            if let Some((is_success, description)) = exit {
                tracing::warn!(shard, description, "the command will be started again");
                let has_failed = !is_success || started.elapsed() < SHORTEST_RUN;
                failures = if has_failed { failures + 1 } else { 0 };
                self.worker
                    .send(ToWorker::Exited {
                        shard,
                        error: (failures > 1 || subject.epoch == 0).then_some(description),
                    })
                    .ok();
                if !has_failed {
                    self.worker.send(ToWorker::Recovered { shard }).ok();
                }
            }
            stop.run_until_cancelled(backoff.pause(&self.host)).await;
        }
    }

    /// Waits until the command exits, is told to stop or is about to outlive the lease, and then ends all its processes.
    /// If it exited by itself, this tells whether with success, and describes how.
    async fn watch_over(&self, shard: u32, mut run: Run, stop: &CancellationToken) -> Option<(bool, String)> {
        self.worker.send(ToWorker::Running { shard, group: Some(run.id().as_raw_pid()) }).ok();
        let recovery = async {
            sleep(HEALTHY_RUN).await;
            self.worker.send(ToWorker::Recovered { shard }).ok();
            std::future::pending().await
        };
        let status = tokio::select! {
            () = stop.cancelled() => None,
            () = self.reached(|deadlines| deadlines.term) => {
                tracing::warn!(shard, "the lease is ending; stopping the command");
                None
            }
            Ok(status) = run.exit() => Some(status),
            never = recovery => never,
        };
        let time_is_up = timeout(self.args.stop_timeout, self.reached(|deadlines| deadlines.kill));
        run.end(async { time_is_up.await.unwrap_or(()) }).await;
        self.worker.send(ToWorker::Running { shard, group: None }).ok();
        let status = status?;
        Some((status.success(), format!("the command ended with {}", run.describe(status).await)))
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
