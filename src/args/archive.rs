//! The options for a continuous backup.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Subcommand};

const MIN_KEEP: Duration = Duration::from_secs(1);

/// A node's.
#[derive(Args, Clone)]
pub struct ArchivingArgs {
    /// Keep a continuous backup here: s3://, gs://, az:// or file://. Give every node the same one
    #[arg(long, env = "SHARDWRIGHT_ARCHIVE", value_name = "URL")]
    pub archive: Option<String>,
    /// How far back it must reach; what is older is deleted
    #[arg(long, env = "SHARDWRIGHT_ARCHIVE_KEEP", default_value = "7d", value_parser = keep, value_name = "DURATION")]
    pub archive_keep: Duration,
}

fn keep(text: &str) -> Result<Duration, String> {
    let keep = humantime::parse_duration(text.trim()).map_err(|error| error.to_string())?;
    if keep >= MIN_KEEP {
        Ok(keep)
    } else {
        Err("it must be at least 1s, and is best several days".to_owned())
    }
}

#[derive(Args)]
pub struct ArchiveArgs {
    #[command(subcommand)]
    pub command: ArchiveCommand,
    /// What the nodes were given
    #[arg(long, global = true, env = "SHARDWRIGHT_ARCHIVE", value_name = "URL")]
    pub archive: Option<String>,
}

#[derive(Subcommand)]
pub enum ArchiveCommand {
    /// Show the times that each cluster can be restored to
    List,
    /// Restore everything into a scratch directory, and compare hashes
    Verify {
        /// Where to make it; it needs room for the largest cluster's data [default: the temporary directory]
        #[arg(long, value_name = "DIR")]
        scratch: Option<PathBuf>,
    },
}
