//! The `shardwright` binary.
//!
//! | Module | Job |
//! |---|---|
//! | `args` | the command line |
//! | `commands` | what each client command asks of the controller |
//! | `copy` | copying keys between Redis servers |
//! | `drill` | testing a user's service under faults |
//! | `init` | a new deployment's certificates and secrets |
//! | `log`, `probes`, `process` | what a long-running process needs once: its log, probes, signals and limits |
//! | `proxy` | a proxy's port, certificates and probes |
//! | `render` | results, for people |
//! | `restore` | a new cluster's directory from what is left of another, and looking into an archive |
//! | `serve` | the server roles: sockets, signals and data directories |
//! | `supervise` | `worker`: a child process for each shard, or an upstream for all |

mod args;
mod commands;
mod copy;
mod drill;
mod init;
mod log;
mod probes;
mod process;
mod proxy;
mod render;
mod restore;
mod serve;
mod supervise;

use std::{process::ExitCode, thread, time::Duration};

use anyhow::Result;
use args::{Cli, Command};
use clap::CommandFactory;
use tokio::runtime::Builder;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let cli = Cli::from_process();
    let json = cli.global.json;
    let result = run(cli);
    let status = if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    log::finish(move || result.map_or_else(|error| render::failure(&error, json), |()| status))
        .unwrap_or(status)
}

fn run(Cli { global, command }: Cli) -> Result<()> {
    let mut builder = match command {
        Command::Dev(_) | Command::Controller(_) | Command::Store(_) => Builder::new_multi_thread(),
        _ => Builder::new_current_thread(),
    };
    if matches!(command, Command::Store(_) | Command::Controller(_)) {
        // A huge page is cleared all at once when it is first used, which holds up every client for milliseconds.
        #[cfg(target_os = "linux")]
        rustix::thread::disable_transparent_huge_pages(true).ok();
        thread::Builder::new().name("allocator".into()).spawn(return_freed_memory)?;
        // One core is left to write the log and merge tables.
        builder.worker_threads(thread::available_parallelism()?.get().max(2) - 1);
    }
    // Spare threads take turns, so after a burst none would ever be idle for long, and each has a heap of its own.
    builder.thread_keep_alive(Duration::from_millis(50));
    // A script may nest a thousand tables, and encoding them recurses.
    builder.thread_stack_size(16 << 20);
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(async {
        match command {
            Command::Dev(args) => serve::dev(&global, args).await,
            Command::Controller(args) => serve::controller(&global, args).await,
            Command::Store(args) => serve::store(&global, args).await,
            Command::Copy(args) => copy::run(&global, args).await,
            Command::Drill(args) => drill::run(&global, args).await,
            Command::Init(args) => init::run(&global, &args),
            Command::Restore(args) => restore::run(&global, &args).await,
            Command::Archive(args) => restore::inspect_archive(&global, args).await,
            Command::Worker(args) => supervise::worker(&global, *args).await,
            Command::Proxy(args) => proxy::run(&global, args).await,
            Command::Watchdog(args) => supervise::watchdog(args).await,
            Command::Child(args) => supervise::become_child(&args),
            Command::Keeper(args) => supervise::keep(&args),
            Command::Client(command) => commands::run(&global, command).await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "shardwright", &mut script);
                render::print(String::from_utf8(script)?.trim_end());
                Ok(())
            }
            Command::Manual { directory } => Ok(clap_mangen::generate_to(Cli::command(), directory)?),
        }
    });
    runtime.shutdown_background();
    result
}

/// mimalloc gives memory back to the system only while it is busy, so an idle node would stay at its peak.
fn return_freed_memory() {
    loop {
        thread::sleep(Duration::from_secs(1));
        mimalloc::collect(false);
    }
}
