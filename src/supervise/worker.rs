//! The process that talks to the controller, and passes its orders on to the watchdog.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsStr,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use rustix::{
    fs::{Access, access},
    process::{Pid, Signal, kill_process_group},
};
use shardwright_client::{BoxError, Order, Shards, Worker};
use tokio::sync::{mpsc, oneshot};

use super::{
    child::own_command,
    messages::{self, Inbox, ToWatchdog, ToWorker},
};
use crate::{
    args::{Global, OnTerm, WorkerArgs},
    process::{self, Signals},
};

const SECRETS: [&str; 3] = ["SHARDWRIGHT_TOKEN", "SHARDWRIGHT_CLUSTER_SECRET", "SHARDWRIGHT_PASSWORD"];

struct Children {
    watchdog: mpsc::UnboundedSender<ToWatchdog>,
    /// Asks to be told when a shard's child has stopped.
    stopping: mpsc::UnboundedSender<(u32, oneshot::Sender<()>)>,
}

impl Shards for Children {
    async fn acquire(&self, order: &Order) -> Result<(), BoxError> {
        tracing::info!(shard = order.shard, epoch = order.epoch, "acquired");
        Ok(self.watchdog.send(ToWatchdog::Start { shard: order.shard, epoch: order.epoch })?)
    }

    async fn release(&self, order: &Order) -> Result<(), BoxError> {
        let (waiter, stopped) = oneshot::channel();
        self.stopping.send((order.shard, waiter))?;
        self.watchdog.send(ToWatchdog::Stop { shard: order.shard })?;
        stopped.await?;
        tracing::info!(shard = order.shard, "released");
        Ok(())
    }

    fn leased_until(&self, uptime: Duration) {
        self.watchdog.send(ToWatchdog::LeasedUntil(uptime)).ok();
    }
}

pub async fn worker(global: &Global, args: WorkerArgs) -> Result<()> {
    let mut signals = process::begin(global.json, "info")?;
    args.child.command.iter().take(1).try_for_each(|program| check_runnable(program))?;
    let map = global.client()?.map(global.map_or("default"));

    let (ours, theirs) = UnixStream::pair()?;
    let mut command = own_command("watchdog", &args.child)?;
    command.stdin(OwnedFd::from(theirs)).env("SHARDWRIGHT_MAP", map.name());
    for secret in SECRETS {
        command.env_remove(secret).env_remove(format!("{secret}_FILE"));
    }
    command.spawn()?;
    drop(command);
    let (watchdog, inbox) = messages::open(ours)?;
    let (stopping, waiters) = mpsc::unbounded_channel();

    let builder = Worker::builder(map, args.group.as_str())
        .weight(args.weight)
        .servers(args.servers.into_iter().flat_map(|list| list.0))
        .step_timeout(args.child.stop_timeout + Duration::from_secs(30));
    let worker = tokio::select! {
        started = builder.start(Children { watchdog, stopping }) => started?,
        () = signals.next() => return Ok(()),
    };
    tokio::select! {
        biased;
        stopped = serve(&worker, args.on_term, &mut signals) => stopped,
        () = follow_watchdog(inbox, waiters) => Err(anyhow!("the watchdog died, so every child was killed")),
    }
}

/// Waits until the worker stops or a signal arrives. On a signal it leaves or restarts, as `on_term` says.
async fn serve(worker: &Worker, on_term: OnTerm, signals: &mut Signals) -> Result<()> {
    tokio::select! {
        stopped = worker.stopped() => return Ok(stopped.inspect(|()| tracing::info!("an operator made this group leave"))?),
        () = signals.next() => {}
    }
    if on_term == OnTerm::Leave {
        tracing::info!("handing every shard off; signal again to stop at once");
        tokio::select! {
            left = worker.leave() => return Ok(left?),
            () = signals.next() => {}
        }
    }
    // The children are stopped either way. Unless the controller hears of it, a successor waits for the lease.
    worker
        .restart()
        .await
        .unwrap_or_else(|error| tracing::warn!(%error, "stopped without telling the controller"));
    Ok(())
}

/// Handles the watchdog's messages. If the watchdog dies, this kills the children that it left, and returns.
async fn follow_watchdog(mut inbox: Inbox, mut waiters: mpsc::UnboundedReceiver<(u32, oneshot::Sender<()>)>) {
    let mut waiting = BTreeMap::<u32, Vec<_>>::new();
    let mut groups = BTreeMap::new();
    while let Some(message) = inbox.next().await {
        while let Ok((shard, waiter)) = waiters.try_recv() {
            waiting.entry(shard).or_default().push(waiter);
        }
        match message {
            ToWorker::Running { shard, group } => drop(groups.insert(shard, group.and_then(Pid::from_raw))),
            // The watchdog answers every stop, in order.
            ToWorker::Stopped { shard } => {
                waiting.get_mut(&shard).filter(|all| !all.is_empty()).map(|all| all.remove(0).send(()));
            }
        }
    }
    groups.into_values().flatten().for_each(|group| _ = kill_process_group(group, Signal::KILL));
}

/// A mistyped command should fail now, and not once for each shard after the worker has taken them.
fn check_runnable(program: &OsStr) -> Result<()> {
    let is_runnable = |path: &Path| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    let found = match program.as_encoded_bytes().contains(&b'/') {
        true => is_runnable(Path::new(program)),
        false => env::var_os("PATH")
            .is_none_or(|all| env::split_paths(&all).any(|it| is_runnable(&it.join(program)))),
    };
    ensure!(
        found,
        "{} is not a program that can be run; check its path and its permissions",
        program.display()
    );
    Ok(())
}
