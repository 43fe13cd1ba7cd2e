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
use parking_lot::Mutex;
use rustix::{
    fs::{Access, access},
    process::{Resource, getrlimit},
};
use shardwright_client::Worker;
use shardwright_host::System;
use tokio::sync::mpsc;

use super::{
    child::own_command,
    descendants::kill_all_with,
    hooks::{Environment, Hooks, RUN_VARIABLE},
    messages, probes,
    service::{Children, Service, follow_watchdog},
    standbys::Standbys,
    state_dir::StateDir,
};
use crate::{
    args::{Global, OnTerm, WorkerArgs},
    log,
    process::{self, Signals},
    serve::bind,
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

    let (stale, mut stale_copies) = mpsc::unbounded_channel();
    let starting = async {
        let mut state = None;
        if let Some(path) = &args.state_dir {
            state = Some(StateDir::open(path, environment.clone(), args.child.stop_timeout).await?);
        }
        let (state, inherited_lock) = state.unzip();
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = own_command("watchdog", &args.child)?;
        environment.apply(command.stdin(OwnedFd::from(theirs)));
        command.spawn()?;
        drop((command, inherited_lock));
        let (watchdog, inbox) = messages::open(ours)?;

        if let Some(address) = &args.listen {
            let (listener, _) = bind(address, "--listen", true).await?;
            host.spawn(probes::server(host.clone(), children.clone()).run(listener, Default::default()));
        }
        let builder = Worker::builder(map, args.group.as_str())
            .weight(args.weight)
            .zone(args.zone.as_deref().unwrap_or_default())
            .servers(args.servers.iter().flat_map(|list| &list.0))
            .step_timeout(args.child.stop_timeout + Duration::from_secs(30))
            .after(state.as_ref().and_then(|state| state.predecessor));
        let standbys = Standbys::new(Arc::new(Hooks::new(&args, environment)), stale);
        anyhow::Ok((
            builder.start(Service { watchdog, children: children.clone(), standbys, state }).await?,
            inbox,
        ))
    };
    let (worker, inbox) = tokio::select! {
        started = starting => started?,
        () = signals.next() => return Ok(()),
    };
    let report_stale_copies = async {
        while let Some((shard, error)) = stale_copies.recv().await {
            worker.report_failure(shard, error);
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        never = report_stale_copies => never,
        stopped = serve(&worker, args.on_term, &mut signals) => stopped,
        () = follow_watchdog(inbox, &children, &worker) => {
            kill_all_with(&format!("{RUN_VARIABLE}={run}"));
            Err(anyhow!("the watchdog died, so every child was killed"))
        }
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
