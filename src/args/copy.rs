//! The arguments of `copy`.

use std::path::PathBuf;

use clap::Args;

#[derive(Args)]
#[command(
    after_help = "Status 0 means that the target has what the source has. Without --follow, stop the source's writers \
        first. With it, wait for `caught up`, stop the writers, and press Ctrl-C. After a failure, run the same command again."
)]
pub struct CopyArgs {
    /// redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE], or rediss://… for TLS. For a cluster, any of its nodes. Or a file, NAME.rdb
    #[arg(env = "SHARDWRIGHT_SOURCE", hide_env_values = true)]
    pub source: String,
    /// The same. With no database in either URL, all are copied
    #[arg(env = "SHARDWRIGHT_TARGET", hide_env_values = true)]
    pub target: String,
    /// Attach to Redis or Valkey as a replica, and go on applying its changes until SIGINT or SIGTERM
    #[arg(long, conflicts_with_all = ["overwrite", "verify", "pattern"])]
    pub follow: bool,
    /// Copy although the target has keys, and replace those that the source has too
    #[arg(long)]
    pub overwrite: bool,
    /// The same, and delete the target's other keys, so that the two end up equal
    #[arg(long)]
    pub mirror: bool,
    /// If the target already has keys, only compare the two
    #[arg(long)]
    pub verify: bool,
    /// Take only the keys that match this pattern, such as 'app:*'
    #[arg(long = "match", value_name = "PATTERN")]
    pub pattern: Option<String>,
    /// The certificates to trust for the source [default: --tls-ca, or else the system's]
    #[arg(long, value_name = "FILE")]
    pub source_ca: Option<PathBuf>,
    /// The same for the target
    #[arg(long, value_name = "FILE")]
    pub target_ca: Option<PathBuf>,
}
