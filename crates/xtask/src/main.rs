//! Development tasks that need more than `cargo test` does: other programs, or a release build and time.

mod archive;
mod bench;
mod chaos;
mod chart;
mod compat;
mod dashboard;
mod drill;
mod examples;
mod overload;
mod readme;
mod reclaim;
mod released;
mod systems;
mod upgrade;

use std::{env, os::unix::process::CommandExt, path::PathBuf, process::Command, time::Duration};

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
struct Cli {
    /// Use the programs already built in this directory, instead of building for release
    #[arg(long, global = true)]
    built: Option<PathBuf>,
    #[command(subcommand)]
    task: Task,
}

#[derive(Subcommand)]
enum Task {
    /// Measure, and print ratios. Needs Linux, etcd and valkey-server
    Bench { which: Vec<bench::Bench> },
    /// Run a node of the stand-in that benchmarks take as their floor
    #[command(hide = true)]
    Bare { address: String, log: PathBuf, followers: Vec<String> },
    /// Run the simulator; `sim --help` has its options
    #[command(disable_help_flag = true)]
    Sim {
        #[arg(allow_hyphen_values = true)]
        options: Vec<String>,
    },
    /// Run real processes under kill -9, SIGSTOP and partitions, and check what clients saw. Needs Linux
    Chaos {
        #[arg(long, default_value_t = 0)]
        seed: u64,
        #[arg(long = "for", default_value = "1m", value_parser = humantime::parse_duration)]
        length: Duration,
    },
    /// Compare the store's replies with Valkey's. Needs valkey-server
    Differential {
        #[arg(long, default_value_t = 0)]
        seed: u64,
        #[arg(long, default_value_t = 30_000)]
        commands: u32,
    },
    /// Run stock Redis clients and tools through a join, a leave and a rolling restart. Needs redis-py, ioredis,
    /// valkey-cli and valkey-benchmark
    Clients,
    /// Run libraries for locks, rate limits and job queues, and operators' tools. Needs what .ci/run installs
    Libraries {
        /// An interpreter that has the Python libraries
        #[arg(long, default_value = "target/tools/libraries/bin/python")]
        python: PathBuf,
    },
    /// Copy keys of every type from Valkey through the store and back. Needs valkey-server
    Copy {
        #[arg(long, default_value_t = 1_000_000)]
        keys: u32,
    },
    /// Follow a Valkey under writes and cut over to the store, and time a copy of small keys. Needs valkey-server
    CutOver {
        #[arg(long, default_value_t = 1_000_000)]
        keys: u32,
    },
    /// Upgrade a cluster of the last release, which is built from git history, under writes. Needs Python
    Upgrade,
    /// Archive to a real S3 server through errors and delays, and restore from it. Needs SeaweedFS
    Archive,
    /// Delete data in each way that there is, and wait for the disk to be freed
    Reclaim {
        /// How much to write each time. It must be more than the 128 MiB that may stay
        #[arg(long, default_value_t = 640)]
        megabytes: usize,
    },
    /// Have an API server accept the Helm chart, and run its pods as processes. Needs Linux, helm, kubectl, kube-apiserver,
    /// etcd and promtool
    Chart,
    /// Drill the examples, which must pass, and the Go one with planted mistakes, which must not. Needs Go, Node.js, and
    /// Python with aiohttp
    Drill {
        /// How many seeds each mistake must be caught on
        #[arg(long, default_value_t = 20)]
        seeds: u64,
    },
    /// Run the example that uses no library. Needs Python
    Examples,
    /// Drive the dashboard in a headless browser. Needs chromium and playwright-core
    Dashboard {
        /// Save screenshots in this directory
        #[arg(long)]
        screenshots: Option<PathBuf>,
    },
    /// Crowd a controller and a store group with 10,000 connections and ill-behaved clients. Needs Linux
    Overload,
    /// Run the README's tour against `shardwright dev`, on its default ports. Needs curl and valkey-cli
    Readme,
}

/// A path in the repository.
fn source(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(source(""));
    cargo
}

/// One package at a time, so that the product is built with its own features and no others.
fn build_for_release(package: &str) -> Result<PathBuf> {
    let status = cargo()
        .args(["build", "--quiet", "--release", "--package", package, "--bins", "--examples"])
        .status()?;
    ensure!(status.success(), "the build failed");
    Ok(env::current_exe()?.with_file_name("../release"))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let cli = Cli::parse();
    let package = if matches!(cli.task, Task::Sim { .. }) { "shardwright-sim" } else { "shardwright" };
    let built = cli.built.map_or_else(|| build_for_release(package), Ok)?.canonicalize()?;
    let binary = built.join("shardwright");
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    match cli.task {
        Task::Bench { which } => bench::run(&binary, which).await,
        Task::Bare { address, log, followers } => systems::bare::serve(&address, &log, &followers),
        Task::Differential { seed, commands } => compat::differential(&binary, seed, commands).await,
        Task::Sim { options } => Err(Command::new(built.join("shardwright-sim")).args(options).exec().into()),
        Task::Chaos { seed, length } => chaos::run(&binary, seed, length).await,
        Task::Clients => compat::clients(&binary).await,
        Task::Libraries { python } => compat::libraries(&binary, &std::path::absolute(python)?).await,
        Task::Copy { keys } => compat::copy(&binary, keys).await,
        Task::CutOver { keys } => compat::cut_over(&binary, keys).await,
        Task::Upgrade => upgrade::run(&built).await,
        Task::Reclaim { megabytes } => reclaim::run(&binary, megabytes).await,
        Task::Archive => archive::run(&binary).await,
        Task::Chart => chart::run(&built).await,
        Task::Drill { seeds } => drill::run(&built, seeds).await,
        Task::Examples => examples::run(&built).await,
        Task::Dashboard { screenshots } => dashboard::run(&binary, screenshots).await,
        Task::Overload => overload::run(&binary).await,
        Task::Readme => readme::run(&built).await,
    }
}
