//! The command line. The doc comments here are its help text.

mod client;
mod global;
mod servers;
mod values;

use std::path::PathBuf;

use clap::{Parser, Subcommand};
pub use client::{ChangeFlags, ClientCommand, MapCommand, MapFlags, MemberCommand, UpgradeCommand};
pub use global::Global;
pub use servers::{ChildArgs, ControllerArgs, DevArgs, NodeArgs, OnTerm, RestoreArgs, StoreArgs, WorkerArgs};
pub use values::{List, Placed};

/// A shard controller, and a sharded key-value store that speaks Redis Cluster.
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

#[derive(Subcommand)]
pub enum Command {
    /// Run a whole local cluster in one process
    Dev(DevArgs),
    /// Run one node of the controller
    Controller(ControllerArgs),
    /// Run one node of a store group
    Store(StoreArgs),
    /// Run a command once for each shard that this group holds
    Worker(WorkerArgs),
    #[command(flatten)]
    Client(ClientCommand),
    /// Start a new cluster from a backup, or from a surviving node's data
    Restore(RestoreArgs),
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
}
