//! The command line. The doc comments here are its help text.

mod archive;
mod client;
mod copy;
mod drill;
mod global;
mod help;
mod proxy;
pub mod secrets;
mod servers;
mod values;

use std::{env, path::PathBuf};

pub use archive::{ArchiveArgs, ArchiveCommand};
use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};
pub use client::{
    ChangeFlags, ClientCommand, MapCommand, MapFlags, MemberCommand, RuleCommand, ShardCommand, ShardNames,
    UpgradeCommand,
};
pub use copy::CopyArgs;
pub use drill::DrillArgs;
pub use global::Global;
use help::grouped;
pub use proxy::{ProxyArgs, RoutingArgs, UpstreamArgs};
pub use servers::{
    ChildArgs, ControllerArgs, DevArgs, InitArgs, NodeArgs, OnTerm, RestoreArgs, StoreArgs, WorkerArgs,
};
pub use values::{List, Placed, label_changes, labels};

/// Shard any service with one owner for each shard, or run a durable Redis.
///
/// Start with `shardwright dev`. Exit status: 0 done, 1 refused or failed, 2 usage, 3 outcome unknown.
#[derive(Parser)]
#[command(name = "shardwright", version, max_term_width = 110)]
pub struct Cli {
    #[command(flatten, next_help_heading = "Global options")]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

impl Cli {
    /// Parses this process's arguments and environment, and exits if they are wrong.
    pub fn from_process() -> Self {
        let mut command = without_blank_variables(grouped(Self::command()));
        Self::from_arg_matches(&command.get_matches_mut())
            .unwrap_or_else(|error| error.format(&mut command).exit())
    }
}

/// Treats as unset the variables that a container's environment has by accident: those that a template filled with
/// nothing, and the `NAME_PORT=tcp://…` that Kubernetes adds for each Service. An empty secret is kept, to be refused.
fn without_blank_variables(command: clap::Command) -> clap::Command {
    let is_accidental = |arg: &Arg| {
        let value = arg.get_env().and_then(|name| env::var(name).ok());
        !arg.is_hide_env_values_set()
            && value.is_some_and(|it| {
                it.trim().is_empty() || it.starts_with("tcp://") && arg.get_id().as_str().ends_with("port")
            })
    };
    command
        .mut_args(|arg| if is_accidental(&arg) { arg.env(None) } else { arg })
        .mut_subcommands(without_blank_variables)
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a whole local cluster in one process
    Dev(DevArgs),
    /// Write the certificates and secrets of a new deployment, for --secrets-dir
    Init(InitArgs),
    /// Run one node of the controller
    Controller(ControllerArgs),
    /// Run one node of a store group
    Store(StoreArgs),
    /// Hold shards for an HTTP server, or run a command once for each
    Worker(Box<WorkerArgs>),
    /// Send each HTTP request to the group that holds its key's shard
    Proxy(ProxyArgs),
    /// Run three copies of your service under faults, and look for two owners of one shard
    Drill(DrillArgs),
    #[command(flatten)]
    Client(ClientCommand),
    /// Copy every key from one Redis server or cluster to another
    Copy(CopyArgs),
    /// Start a new cluster from an archive, a backup or a surviving node's data
    Restore(RestoreArgs),
    /// List or verify what a continuous backup holds
    Archive(ArchiveArgs),
    /// Print a completion script for a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a directory
    #[command(hide = true)]
    Manual { directory: PathBuf },
    #[command(hide = true)]
    Watchdog(ChildArgs),
    #[command(hide = true)]
    Child(ChildArgs),
    #[command(hide = true)]
    Keeper(ChildArgs),
}
