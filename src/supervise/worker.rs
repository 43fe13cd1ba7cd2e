//! The process that talks to the controller, from its start to its end.

use std::{
    env,
    ffi::OsStr,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use futures::{
    FutureExt,
    future::{OptionFuture, join},
};
use parking_lot::Mutex;
use rustix::{
    fs::{Access, access},
    process::{Resource, getrlimit},
};
use shardwright_client::{Map, Mode, Worker};
use shardwright_host::System;
use shardwright_proxy::{Caller, Local, Proxy};
use tokio::sync::mpsc;

use super::{
    child::{Subject, own_command},
    descendants::kill_all_with,
    hooks::{Environment, Hooks, RUN_VARIABLE},
    messages::{self, ToWatchdog},
    repeats::Repeats,
    service::{Children, Service, follow_watchdog},
    state_dir::StateDir,
    upstream::Upstream,
    vitals::Vitals,
};
use crate::{
    args::{Global, OnTerm, UpstreamArgs, WorkerArgs, labels},
    log, probes,
    process::{self, Signals},
    proxy::Port,
};

pub async fn worker(global: &Global, mut args: WorkerArgs) -> Result<()> {
    args.child.open_files = getrlimit(Resource::Nofile).current;
    let mut signals = process::begin(global.json, log::FILTER)?;
    args.child.command.iter().take(1).try_for_each(|program| check_runnable(program))?;
    let map = global.client()?.map(global.map_or("default"));
    let host = System::host(Default::default());
    let run = format!("{:016x}", host.random());
    let environment =
        Environment { map: map.name().to_owned(), group: args.group.to_string(), run: run.clone() };
    let children = Arc::<Mutex<Children>>::default();

    let opening = async {
        let mut state = None;
        if let Some(path) = &args.state_dir {
            state = Some(StateDir::open(path, environment.clone(), args.child.stop_timeout).await?);
        }
        let (port, upstream) = open_front(global, &args.front, &map).await?.unzip();
        if let Some(address) = &args.listen {
            let front = upstream.clone().zip(port.as_ref().map(|it| it.metrics.clone()));
            probes::start(address, "--listen", Vitals { host, children: children.clone(), front }).await?;
        }
        anyhow::Ok((state, port, upstream))
    };
    let Some((state, port, upstream)) = until_signal(&mut signals, opening).await? else { return Ok(()) };
    let (state, inherited_lock) = state.unzip();
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = own_command("watchdog", &args.child)?;
    environment.apply(command.stdin(OwnedFd::from(theirs)));
    command.spawn()?;
    drop((command, inherited_lock));
    let (watchdog, inbox) = messages::open(ours)?;
    if upstream.is_some() && !args.child.command.is_empty() {
        // It needs no lease, because requests reach it only through the proxy.
        watchdog.send(ToWatchdog::LeasedUntil(Duration::MAX))?;
        watchdog.send(ToWatchdog::Start(Subject::default()))?;
    }

    let (results, mut reported) = mpsc::unbounded_channel();
    let service = Service {
        watchdog: watchdog.clone(),
        children: children.clone(),
        repeats: Repeats::new(Arc::new(Hooks::new(&args, environment.clone())), results.clone()),
        upstream: upstream.clone(),
        client_options: global.client_options(),
        grows: args.can_grow,
        state,
        environment,
    };
    let working = async {
        let Some((worker, proxy)) =
            until_signal(&mut signals, attach(global, &args, map, service, port)).await?
        else {
            return Ok(());
        };
        let report = async {
            while let Some((shard, result)) = reported.recv().await {
                result.map_or_else(
                    |error| worker.report_failure(shard, error),
                    |()| worker.clear_failure(shard),
                );
            }
        };
        let stopped = tokio::select! {
            stopped = serve(&worker, args.on_term, &mut signals) => stopped,
            ((), Some(never)) = join(report, OptionFuture::from(upstream.as_ref().map(|it| it.watch(&worker)))) => match never {},
        };
        if let Some(proxy) = proxy {
            until_signal(&mut signals, proxy.stop().map(Ok)).await?;
            let command_has_stopped = children.lock().stop(0, &watchdog);
            command_has_stopped.await.ok();
        }
        stopped
    };
    tokio::select! {
        biased;
        stopped = working => stopped,
        () = follow_watchdog(inbox, &children, upstream.as_deref(), &results) => {
            kill_all_with(&format!("{RUN_VARIABLE}={run}"));
            Err(anyhow!("the watchdog died, so every child was killed"))
        }
    }
}

async fn until_signal<T>(signals: &mut Signals, work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
    tokio::select! {
        done = work => done.map(Some),
        () = signals.next() => Ok(None),
    }
}

async fn open_front(
    global: &Global,
    args: &UpstreamArgs,
    map: &Map,
) -> Result<Option<(Port, Arc<Upstream>)>> {
    let Some((upstream, address)) = args.upstream.clone().zip(args.proxy.as_ref()) else { return Ok(None) };
    let port = Port::open(global, &args.routing, address, "--proxy").await?;
    ensure!(
        *upstream.address != port.address.to_string(),
        "--proxy and --upstream are both {upstream}; the proxy needs a port of its own"
    );
    let is_leased = map.info().await?.mode == Mode::Leased;
    Ok(Some((
        port,
        Arc::new(Upstream::new(Caller::new(upstream), args.hooks.clone(), args.health.clone(), is_leased)),
    )))
}

async fn attach(
    global: &Global,
    args: &WorkerArgs,
    map: Map,
    mut service: Service,
    port: Option<Port>,
) -> Result<(Worker, Option<Proxy>)> {
    // A leased map's shards start afresh wherever they go. A durable shard's data is kept by its number.
    service.grows |= map.info().await?.mode == Mode::Leased;
    let mut servers = args.servers.clone().map(|list| list.0).unwrap_or_default();
    let mut front = None;
    if let Some((port, upstream)) = port.zip(service.upstream.clone()) {
        if servers.is_empty() {
            servers.push(port.advertised(global).await?.to_string());
        }
        upstream.until_up().await;
        front = Some((port, upstream, map.router().await?));
    }
    let builder = Worker::builder(map, args.group.as_str())
        .weight(args.weight)
        .zone(args.zone.as_deref().unwrap_or_default())
        .servers(servers)
        .step_timeout(args.child.stop_timeout + Duration::from_secs(30))
        .after(service.state.as_ref().and_then(|state| state.predecessor));
    let builder =
        labels(&args.label)?.iter().fold(builder, |builder, (it, value)| builder.label(&**it, &**value));
    let worker = builder.start(service).await?;
    let proxy = front.map(|(port, upstream, router)| {
        let (group, worker, is_up) = (args.group.clone(), worker.clone(), upstream.is_up.clone());
        let local = Local {
            group,
            worker,
            is_up,
            unacquired: upstream.unacquired.clone(),
            upstream: upstream.caller.upstream.clone(),
            hooks: upstream.hooks.clone(),
        };
        port.serve(&args.front.routing, args.child.stop_timeout, router, Some(local))
    });
    Ok((worker, proxy.transpose()?))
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
