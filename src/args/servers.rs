//! The commands that keep running.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use bytesize::ByteSize;
use clap::{ArgGroup, Args, Command, FromArgMatches, ValueEnum, builder::FalseyValueParser};
use humantime::parse_duration;
use shardwright_controller::WebOrigin;
use shardwright_host::net::Address;
use shardwright_placement::Name;

use super::{
    archive::ArchivingArgs,
    global::Global,
    proxy::UpstreamArgs,
    secrets::{self, SecretSource},
    values::{Label, List, Placed, name, node_id},
};

#[derive(Args)]
pub struct DevArgs {
    /// Keep the data here, instead of in a temporary directory that is removed on exit
    #[arg(long, env = "SHARDWRIGHT_DATA_DIR", value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// The first of 12 consecutive loopback ports, for the controller and the store's nodes. The standalone store takes the next 3 that are free
    #[arg(long, env = "SHARDWRIGHT_PORT", default_value_t = 7400, value_parser = clap::value_parser!(u16).range(1..65_500))]
    pub port: u16,
    /// The first of 9 consecutive loopback ports, for Redis clients. The standalone store takes the next 3 that are free
    #[arg(long, env = "SHARDWRIGHT_REDIS_PORT", default_value_t = 6379, value_parser = clap::value_parser!(u16).range(1..65_500))]
    pub redis_port: u16,
}

#[derive(Args)]
pub struct InitArgs {
    /// Where to write them
    #[arg(value_name = "DIR")]
    pub directory: PathBuf,
    /// Every name or IP address by which a node is reached, a load balancer's too
    #[arg(long, required = true, value_name = "HOST,…")]
    pub hosts: List<String>,
    /// Only replace the nodes' certificate in DIR, as when the hosts have changed
    #[arg(long)]
    pub renew: bool,
}

/// What a controller node and a store node have in common.
#[derive(Args, Clone)]
pub struct NodeArgs {
    /// This node's number in its cluster, or its pod's name, in which `-0` means 1 [default: the data directory's, or 1]
    #[arg(long, env = "SHARDWRIGHT_ID", value_parser = node_id)]
    pub id: Option<u64>,
    /// Where it keeps its data [default: a directory under ./shardwright-data]
    #[arg(long, env = "SHARDWRIGHT_DATA_DIR", value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Its port [default: its entry in --bootstrap, or 127.0.0.1:7400, and 7401 for a store that has a controller]
    #[arg(long, env = "SHARDWRIGHT_LISTEN", value_name = "HOST:PORT")]
    pub listen: Option<Address>,
    /// Where other nodes reach it [default: its entry in --bootstrap, or --listen]
    #[arg(long, env = "SHARDWRIGHT_ADVERTISE", value_name = "HOST:PORT")]
    pub advertise: Option<Address>,
    /// The founders of a new cluster, this node included; once it has one, where to look for members that have moved
    #[arg(long, env = "SHARDWRIGHT_BOOTSTRAP", value_name = "ID=HOST:PORT,…")]
    pub bootstrap: Option<List<Placed>>,
    /// Start empty, and wait for `member add`
    #[arg(long, env = "SHARDWRIGHT_LEARNER", value_parser = FalseyValueParser::new())]
    pub learner: bool,
    /// With --bootstrap: if this node is empty and the others have a cluster already, wait for `member add`
    #[arg(long, env = "SHARDWRIGHT_JOIN_IF_FORMED", value_parser = FalseyValueParser::new())]
    pub join_if_formed: bool,
    /// Keep this above a round trip plus an fsync; an election follows 9 to 12 missed ones
    #[arg(long, env = "SHARDWRIGHT_HEARTBEAT", default_value = "50ms", value_parser = parse_duration)]
    pub heartbeat: Duration,
    /// On SIGTERM, go on serving for up to this long while the cluster would have no quorum without this node
    #[arg(long, env = "SHARDWRIGHT_QUORUM_WAIT", value_parser = parse_duration, value_name = "DURATION")]
    pub quorum_wait: Option<Duration>,
    /// With less than this free on its disk, take only reads and deletes [default: 512MiB, or a quarter of a small disk]
    #[arg(long, env = "SHARDWRIGHT_DISK_RESERVE", value_name = "SIZE")]
    pub disk_reserve: Option<ByteSize>,
    /// How often the replicas read all their data in the background, compare it, and repair any damage; 0s for never
    #[arg(long, env = "SHARDWRIGHT_SCRUB_EVERY", default_value = "24h", value_parser = parse_duration, value_name = "DURATION")]
    pub scrub_every: Duration,
    #[command(flatten)]
    pub archiving: ArchivingArgs,
    /// The limit on client connections to each port; it is lowered to fit the limit on open files
    #[arg(long, env = "SHARDWRIGHT_MAX_CONNECTIONS", default_value_t = 10_000, value_name = "N")]
    pub max_connections: u32,
    /// More tokens: a TOML file of [tokens.NAME] tables with role, secret and maps, read again when it changes
    #[arg(long, env = "SHARDWRIGHT_TOKENS_FILE", value_name = "FILE")]
    pub tokens_file: Option<PathBuf>,
    /// This node's PEM certificate; needs --tls-key and --tls-ca
    #[arg(long, env = "SHARDWRIGHT_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, env = "SHARDWRIGHT_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// What nodes must know to call each other
    #[arg(long, env = "SHARDWRIGHT_CLUSTER_SECRET", hide_env_values = true, value_name = "SECRET")]
    pub cluster_secret: Option<String>,
    /// Read the cluster secret from a file; while it is being changed, the old and the new are each on a line
    #[arg(long, env = "SHARDWRIGHT_CLUSTER_SECRET_FILE", value_name = "FILE")]
    cluster_secret_file: Option<PathBuf>,
    /// Listen beyond loopback with no authentication
    #[arg(long, env = "SHARDWRIGHT_INSECURE", value_parser = FalseyValueParser::new())]
    pub insecure: bool,
}

impl NodeArgs {
    pub fn cluster_secret(&self, global: &Global) -> Option<SecretSource> {
        global.secret_source(secrets::CLUSTER_SECRET, &self.cluster_secret, &self.cluster_secret_file)
    }

    /// One founder of a cluster on loopback, with every other setting at its default.
    pub fn founder(id: u64, founders: Vec<Placed>, data_dir: PathBuf) -> Self {
        let command = Self::augment_args(Command::new("node")).mut_args(|arg| arg.env(None));
        let defaults =
            Self::from_arg_matches(&command.get_matches_from(["node"])).expect("no flag is required");
        Self { id: Some(id), data_dir: Some(data_dir), bootstrap: Some(List(founders)), ..defaults }
    }
}

#[derive(Args)]
pub struct ControllerArgs {
    /// The dashboard's address in the browser, if a proxy in front of it rewrites the Host header
    #[arg(long, env = "SHARDWRIGHT_PUBLIC_ORIGIN", value_name = "URL,…")]
    pub public_origin: Option<List<WebOrigin>>,
    #[command(flatten)]
    pub node: NodeArgs,
}

#[derive(Args)]
pub struct StoreArgs {
    /// The group that this node belongs to. Without one, a standalone store needs no controller
    #[arg(long, env = "SHARDWRIGHT_GROUP", value_parser = name)]
    pub group: Option<Name>,
    /// Hold a whole keyspace, and appear as one plain Redis server instead of as part of a Redis Cluster
    #[arg(long, env = "SHARDWRIGHT_STANDALONE", value_parser = FalseyValueParser::new())]
    pub standalone: bool,
    /// The port for Redis clients
    #[arg(long, env = "SHARDWRIGHT_REDIS", default_value = "127.0.0.1:6379", value_name = "HOST:PORT")]
    pub redis: Address,
    /// Where Redis clients reach it [default: --redis]
    #[arg(long, env = "SHARDWRIGHT_ADVERTISE_REDIS", value_name = "HOST:PORT")]
    pub advertise_redis: Option<Address>,
    /// The memory for cached and newly written data [default: an eighth of what the node may use, from 64MiB to 4GiB]
    #[arg(long, env = "SHARDWRIGHT_CACHE", value_name = "SIZE")]
    pub cache: Option<ByteSize>,
    /// The most that this group copies in a second when shards move to it [default: no limit]
    #[arg(long, env = "SHARDWRIGHT_MIGRATION_RATE", value_name = "SIZE")]
    pub migration_rate: Option<ByteSize>,
    /// If the group's data turns out to be from an older copy of its disks, serve it all the same
    #[arg(long, env = "SHARDWRIGHT_ACCEPT_ROLLBACK", value_parser = FalseyValueParser::new())]
    pub accept_rollback: bool,
    /// The password for Redis AUTH
    #[arg(long, env = "SHARDWRIGHT_PASSWORD", hide_env_values = true)]
    pub password: Option<String>,
    /// Read the password from a file; while it is being changed, the old and the new are each on a line
    #[arg(long, env = "SHARDWRIGHT_PASSWORD_FILE", value_name = "FILE")]
    pub password_file: Option<PathBuf>,
    /// Redis users, a line each, such as `user app on >secret ~app:* +@all -@dangerous`; read again when it changes
    #[arg(long, env = "SHARDWRIGHT_ACL_FILE", value_name = "FILE")]
    pub acl_file: Option<PathBuf>,
    #[command(flatten)]
    pub node: NodeArgs,
}

impl StoreArgs {
    pub fn password(&self, global: &Global) -> Option<SecretSource> {
        global.secret_source(secrets::PASSWORD, &self.password, &self.password_file)
    }
}

#[derive(Args)]
pub struct RestoreArgs {
    /// A backup, or the data directory of a stopped node
    #[arg(value_name = "FILE|DIR", required_unless_present = "archive", conflicts_with = "archive")]
    pub source: Option<PathBuf>,
    /// A continuous backup, instead
    #[arg(long, value_name = "URL")]
    pub archive: Option<String>,
    /// The moment to go back to: RFC 3339 with a zone, or such as "10m ago" [default: the newest]
    #[arg(long, requires = "archive", conflicts_with = "source", value_name = "TIME")]
    pub at: Option<String>,
    /// Which cluster, if several have used the archive; `archive list` shows their ids
    #[arg(long, requires = "archive", conflicts_with = "source", value_name = "ID")]
    pub cluster: Option<String>,
    /// Where to put the new node's data
    #[arg(long, value_name = "DIR")]
    pub data_dir: PathBuf,
    /// Restore this store group, instead of the controller. Add --map if several maps have a group of that name
    #[arg(long, value_parser = name)]
    pub group: Option<Name>,
    /// The new node's id, or its pod's name
    #[arg(long, default_value_t = 1, value_parser = node_id)]
    pub id: u64,
    /// All the nodes of the new cluster; restore each from the same source [default: this one alone]
    #[arg(long, value_name = "ID=HOST:PORT,…")]
    pub bootstrap: Option<List<Placed>>,
}

#[derive(Args)]
#[command(group(ArgGroup::new("work").args(["command", "upstream"]).required(true).multiple(true)))]
pub struct WorkerArgs {
    /// This worker's name in the map
    #[arg(long, env = "SHARDWRIGHT_GROUP", value_parser = name)]
    pub group: Name,
    /// Its share is in proportion to this
    #[arg(long, env = "SHARDWRIGHT_WEIGHT", default_value_t = 1)]
    pub weight: u32,
    /// Where routers should send its requests [default: --proxy]
    #[arg(long, env = "SHARDWRIGHT_SERVERS", value_name = "SERVER,…")]
    pub servers: Option<List<String>>,
    /// A shard's copies are spread over zones
    #[arg(long, env = "SHARDWRIGHT_ZONE", value_parser = name)]
    pub zone: Option<Name>,
    /// A fact about this worker that rules can require
    #[arg(long, env = "SHARDWRIGHT_LABEL", value_name = "LABEL=VALUE,…")]
    pub label: Vec<List<Label>>,
    /// Let a durable map grow: the command divides its data when SHARDWRIGHT_PARENT is set
    #[arg(long, env = "SHARDWRIGHT_CAN_GROW", value_parser = clap::builder::BoolishValueParser::new())]
    pub can_grow: bool,
    /// What SIGTERM does; a second signal always means restart
    #[arg(long, env = "SHARDWRIGHT_ON_TERM", default_value = "leave", ignore_case = true)]
    pub on_term: OnTerm,
    /// A shell command that warms a shard up while its holder still serves it
    #[arg(long, env = "SHARDWRIGHT_PREPARE", value_name = "COMMAND")]
    pub prepare: Option<String>,
    /// A shell command that brings a standby's copy up to date with its primary
    #[arg(long, env = "SHARDWRIGHT_FOLLOW", value_name = "COMMAND")]
    pub follow: Option<String>,
    /// The pause before --follow runs again, to keep the copy in sync
    #[arg(long, env = "SHARDWRIGHT_FOLLOW_EVERY", default_value = "5s", value_parser = parse_duration)]
    pub follow_every: Duration,
    /// A shell command that succeeds once a shard's child serves; the hand-off ends only then
    #[arg(long, env = "SHARDWRIGHT_READY", value_name = "COMMAND")]
    pub ready: Option<String>,
    /// A shell command that fails if a shard's child no longer serves; it runs every 2 s
    #[arg(long, env = "SHARDWRIGHT_ALIVE", value_name = "COMMAND")]
    pub alive: Option<String>,
    /// Remember enough here to take the same shards back at once after a crash
    #[arg(long, env = "SHARDWRIGHT_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// Serve /healthz, /readyz and /metrics here
    #[arg(long, env = "SHARDWRIGHT_WORKER_LISTEN", value_name = "HOST:PORT")]
    pub listen: Option<Address>,
    #[command(flatten)]
    pub front: UpstreamArgs,
    #[command(flatten)]
    pub child: ChildArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum OnTerm {
    /// Hand every shard off, then exit
    Leave,
    /// Stop every child and exit, keeping the assignment for a successor
    Restart,
}

#[derive(Args, Clone)]
pub struct ChildArgs {
    /// How long a child has between SIGTERM and SIGKILL, and a request once its shard must go, unless the lease ends sooner
    #[arg(long, env = "SHARDWRIGHT_STOP_TIMEOUT", default_value = "10s", value_parser = parse_duration)]
    pub stop_timeout: Duration,
    /// The limit on open files that the worker was started with
    #[arg(long, hide = true)]
    pub open_files: Option<u64>,
    /// Runs with SHARDWRIGHT_MAP, SHARDWRIGHT_GROUP, SHARDWRIGHT_SHARD and SHARDWRIGHT_EPOCH set, and in a named map SHARDWRIGHT_SHARD_NAME. With --upstream it runs once, with only the first two
    #[arg(last = true)]
    pub command: Vec<OsString>,
}
