//! The commands that talk to a controller.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{ArgGroup, Args, Subcommand};
use humantime::parse_duration;
use shardwright_client::{Balance, Mode, Step};
use shardwright_placement::Name;

use super::values::{Label, List, NamedServers, Placed, name};

#[derive(Subcommand)]
pub enum ClientCommand {
    /// Add groups, and rebalance once
    Join {
        /// A group that has registered itself needs only its name
        #[arg(required = true, value_name = "GROUP[=SERVER,…]")]
        groups: Vec<NamedServers>,
        /// Each group's share is in proportion to this
        #[arg(long, default_value_t = 1)]
        weight: u32,
        /// A shard's copies are spread over zones
        #[arg(long, value_parser = name)]
        zone: Option<Name>,
        /// A fact about each group that rules can require
        #[arg(long, value_name = "LABEL=VALUE,…")]
        label: Vec<List<Label>>,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Remove groups, and rebalance once
    Leave {
        #[arg(required = true, value_name = "GROUP")]
        groups: Vec<List<Name>>,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Reassign one shard and nothing else
    Move {
        /// Its number, or its name in a named map
        #[arg(value_parser = name)]
        shard: Name,
        #[arg(value_parser = name)]
        group: Name,
        /// Keep it there through later rebalancing
        #[arg(long)]
        pin: bool,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// End a shard's pin
    Unpin {
        /// Its number, or its name in a named map
        #[arg(value_parser = name)]
        shard: Name,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Change a group's servers, weight, zone or labels
    #[command(group(ArgGroup::new("what").required(true).multiple(true).args(["servers", "weight", "zone", "label"])))]
    Update {
        #[arg(value_parser = name)]
        group: Name,
        /// Its new addresses; nothing moves
        #[arg(long, value_name = "SERVER,…")]
        servers: Option<List<String>>,
        /// Its new weight; the map is rebalanced
        #[arg(long)]
        weight: Option<u32>,
        /// Its new zone, or "" for none
        #[arg(long)]
        zone: Option<String>,
        /// Set a label, or remove it with LABEL=
        #[arg(long, value_name = "LABEL=VALUE,…")]
        label: Vec<List<Label>>,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Move every shard off a group, and keep the group with weight 0
    Drain {
        #[arg(value_parser = name)]
        group: Name,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Even out the map with the fewest moves, or by load if it is balanced by that
    Rebalance {
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Add a version equal to an older one
    Revert {
        #[arg(id = "to", value_name = "VERSION")]
        version: u64,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Show what it would take to match a TOML file
    Plan {
        /// Has a table [groups.NAME] for each group, with servers, weight, zone, labels and pins, and [rules.NAME] for each rule
        file: PathBuf,
        /// Groups and rules that the file omits go
        #[arg(long)]
        prune: bool,
    },
    /// Make the map match a TOML file, in one version
    Apply {
        /// Has a table [groups.NAME] for each group, with servers, weight, zone, labels and pins, and [rules.NAME] for each rule
        file: PathBuf,
        /// Groups and rules that the file omits go
        #[arg(long)]
        prune: bool,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Show a config
    Query {
        /// The newest if absent, -1 or higher than any
        #[arg(id = "at", value_name = "VERSION", allow_negative_numbers = true)]
        version: Option<i64>,
    },
    /// Print each new version as it is made
    Watch {
        /// Start after this version instead of the newest
        #[arg(long, value_name = "VERSION")]
        after: Option<u64>,
    },
    /// List versions, newest first
    History {
        /// Only what happened to this shard
        #[arg(long, value_parser = name)]
        shard: Option<Name>,
        /// Only versions below this one
        #[arg(long, value_name = "VERSION")]
        before: Option<u64>,
        /// How many to list
        #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=1000))]
        limit: u32,
    },
    /// Compare two versions
    Diff { from: u64, to: u64 },
    /// Show a key's shard, its holder and their addresses
    Locate { key: OsString },
    /// Show holders against targets, and what each hand-off waits for
    Status {
        /// First wait until the map has settled
        #[arg(long)]
        wait: bool,
        /// Exit 1 unless it is healthy
        #[arg(long)]
        check: bool,
        /// Show every map and every cluster's nodes, in brief
        #[arg(long, conflicts_with = "wait")]
        all: bool,
    },
    /// Grant a parked shard again, and forget its failures
    Retry {
        /// Its number, or its name in a named map
        #[arg(value_parser = name)]
        shard: Name,
    },
    /// Ask whether a group may restart now, and exit 0 if so
    Permit {
        #[arg(value_parser = name)]
        group: Name,
        /// Ask until it may
        #[arg(long)]
        wait: bool,
        /// When the permit ends if the group is not ready again by then
        #[arg(long = "for", value_name = "DURATION", default_value = "10m", value_parser = parse_duration)]
        duration: Duration,
        /// Give its permit back instead
        #[arg(long, conflicts_with_all = ["wait", "duration"])]
        cancel: bool,
    },
    /// Add, remove or list the shards of a named map
    #[command(subcommand)]
    Shard(ShardCommand),
    /// Add, remove or list the rules for where shards may go
    #[command(subcommand)]
    Rule(RuleCommand),
    /// Start no new hand-offs; failover goes on
    Pause,
    /// Start hand-offs again
    Resume,
    /// Forget old versions
    Compact {
        /// The oldest version to keep
        #[arg(long, value_name = "VERSION")]
        before: u64,
    },
    /// Create, list, change, grow or delete maps
    #[command(subcommand)]
    Map(MapCommand),
    /// List the hand-off steps that are waiting to be done
    Orders {
        /// Only this group's
        #[arg(long, value_parser = name)]
        group: Option<Name>,
        /// If there are none, wait until there is one
        #[arg(long)]
        wait: bool,
    },
    /// Report a hand-off step as done, for a group that a script drives
    Ack {
        /// Its number, or its name in a named map
        #[arg(value_parser = name)]
        shard: Name,
        /// prepare, release, acquire or drop
        step: Step,
        /// The order's epoch
        #[arg(long)]
        epoch: u64,
        /// The group that did it
        #[arg(long, value_parser = name)]
        group: Option<Name>,
        /// It failed, for this reason
        #[arg(long, value_name = "REASON")]
        failed: Option<String>,
    },
    /// Give up on a group of a durable map that is gone for good
    Abandon {
        #[arg(value_parser = name)]
        group: Name,
        /// Without this, only list what would be lost
        #[arg(long)]
        accept_data_loss: bool,
        /// Why, for the history
        #[arg(long, default_value = "", hide_default_value = true)]
        reason: String,
    },
    /// List or change the nodes of the controller or of a store group
    Member {
        #[command(subcommand)]
        command: MemberCommand,
        /// A store group, instead of the controller
        #[arg(long, global = true, value_parser = name)]
        group: Option<Name>,
    },
    /// Show which release each node runs, or finish an upgrade
    #[command(subcommand)]
    Upgrade(UpgradeCommand),
    /// Set a cluster's time back, after wrong clocks have taken it into the future
    ResetClock {
        /// A store group, instead of the controller
        #[arg(long, value_parser = name)]
        group: Option<Name>,
    },
    /// Check quorum, disks, clocks, coverage, single ownership and that replicas agree
    Check,
    /// Save the controller and every store to a file, while they serve
    Backup {
        file: PathBuf,
        /// Save only these stores, beside the controller [default: every store]
        #[arg(long, value_name = "MAP,…")]
        store: Vec<List<Name>>,
        /// Save no store's data
        #[arg(long, conflicts_with = "store")]
        controller_only: bool,
        /// Add the time to the file's name, and keep this many such files; fewer if the disk has no room for the next
        #[arg(long, value_name = "N")]
        keep: Option<std::num::NonZeroUsize>,
    },
}

#[derive(Args, Default)]
pub struct ChangeFlags {
    /// Show the plan, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Refuse unless this is the newest version
    #[arg(long, value_name = "VERSION")]
    pub if_version: Option<u64>,
    /// Refuse if the map was restored or recreated since it had this generation
    #[arg(long, value_name = "GENERATION")]
    pub if_generation: Option<u64>,
    /// Why, for the history
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<String>,
    /// Return only once the shards that move have arrived
    #[arg(long)]
    pub wait: bool,
}

#[derive(Subcommand)]
pub enum ShardCommand {
    /// Add shards; no other shard moves
    Add {
        #[command(flatten)]
        names: ShardNames,
        /// Put them here, instead of on the groups that are furthest under their share
        #[arg(long, value_parser = name)]
        group: Option<Name>,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Remove shards; their holders release and drop them
    Remove {
        #[command(flatten)]
        names: ShardNames,
        /// Needed in a durable map, where the data is deleted
        #[arg(long)]
        accept_data_loss: bool,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// List the shards, each with its number and its groups
    List,
}

#[derive(Args)]
#[group(required = true, multiple = true)]
pub struct ShardNames {
    /// With "-", they are read from standard input
    #[arg(value_name = "NAME")]
    pub names: Vec<String>,
    /// Read names from this file, one on each line
    #[arg(long, value_name = "FILE")]
    pub file: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum RuleCommand {
    /// Add a rule, or replace the one of this name, and move what breaks it
    #[command(group(ArgGroup::new("what").required(true).multiple(true).args(["require", "apart"])))]
    Add {
        #[arg(value_parser = name)]
        name: Name,
        /// Numbers and ranges such as 3-7; in a named map, names and prefixes such as 'eu-*'
        #[arg(long, required = true, value_name = "SHARD,…")]
        shards: Vec<List<String>>,
        /// Only groups with these labels may have a copy of them
        #[arg(long, value_name = "LABEL=VALUE,…")]
        require: Vec<List<Label>>,
        /// No group may have copies of two of them
        #[arg(long)]
        apart: bool,
        /// Give way rather than leave a shard without a copy
        #[arg(long)]
        prefer: bool,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Remove a rule, and rebalance
    Remove {
        #[arg(value_parser = name)]
        name: Name,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// List the rules
    List,
}

#[derive(Subcommand)]
pub enum MapCommand {
    /// Create a map
    Create {
        #[arg(value_parser = name)]
        name: Name,
        /// How many; `map grow` can multiply them later
        #[arg(long, required_unless_present_any = ["from", "named"])]
        shards: Option<u32>,
        /// Its shards have names, and come and go; it starts with none
        #[arg(long, conflicts_with = "shards")]
        named: bool,
        /// table, leased or durable
        #[arg(long, default_value = "table")]
        mode: Mode,
        /// Adopt an assignment, in the JSON that `query --json` prints
        #[arg(long, value_name = "FILE")]
        from: Option<PathBuf>,
        #[command(flatten)]
        settings: MapFlags,
    },
    /// List the maps
    List,
    /// Change a map's settings
    #[command(mut_group("MapFlags", |group| group.required(true)))]
    Update {
        /// The map, if not given by --map
        #[arg(value_parser = name)]
        name: Option<Name>,
        #[command(flatten)]
        settings: MapFlags,
    },
    /// Divide each shard; no key changes group, and this cannot be undone
    Grow {
        /// The map, if not given by --map
        #[arg(value_parser = name)]
        name: Option<Name>,
        /// How many it is to have: a multiple of the number now
        #[arg(long)]
        shards: u32,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Delete a map and its history
    Delete {
        /// The map, if not given by --map
        #[arg(value_parser = name)]
        name: Option<Name>,
    },
}

#[derive(Args)]
pub struct MapFlags {
    /// How long a worker may be silent [initially: 10s]
    #[arg(long, value_parser = parse_duration)]
    pub lease: Option<Duration>,
    /// How long a restarting worker keeps its assignment [initially: 60s]
    #[arg(long, value_parser = parse_duration)]
    pub grace: Option<Duration>,
    /// How long a worker may take to release a shard [initially: 60s]
    #[arg(long, value_parser = parse_duration)]
    pub release_timeout: Option<Duration>,
    /// Grant shards that have no holder only while this many groups are there [initially: 0]
    #[arg(long, value_name = "N")]
    pub min_groups: Option<u32>,
    /// Hand-offs in flight for each group [initially: 16]
    #[arg(long, value_name = "N")]
    pub max_handoffs: Option<u32>,
    /// Leased holders serve on while no controller answers, so two may serve one shard [initially: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", value_parser = clap::builder::BoolishValueParser::new())]
    pub keep_serving: Option<bool>,
    /// Warm copies of each shard on other groups, 0 to 4 [initially: 0]
    #[arg(long, value_name = "K")]
    pub standbys: Option<u32>,
    /// Even out the groups by count or by load [initially: count]
    #[arg(long, value_name = "count|load")]
    pub balance: Option<Balance>,
    /// Move nothing by load unless the busiest group has more than this [initially: 500]
    #[arg(long, value_name = "LOAD")]
    pub min_load: Option<u64>,
    /// How long a group must be out of balance before anything moves by load [initially: 2m]
    #[arg(long, value_parser = parse_duration)]
    pub load_window: Option<Duration>,
}

#[derive(Subcommand)]
pub enum MemberCommand {
    /// List the nodes
    List,
    /// Add a node that was started with --learner; it votes once it has caught up
    Add {
        #[arg(value_name = "ID=HOST:PORT")]
        node: Placed,
    },
    /// Remove a node
    Remove { id: u64 },
    /// Swap a node for a new one that was started with --learner
    Replace {
        old: u64,
        #[arg(value_name = "NEW=HOST:PORT")]
        new: Placed,
    },
    /// Record that a node, with its data, now has another address
    SetAddress {
        #[arg(value_name = "ID=HOST:PORT")]
        node: Placed,
    },
    /// Make a node the leader
    TransferLeader { id: u64 },
}

#[derive(Subcommand)]
pub enum UpgradeCommand {
    /// Show the feature level of the controller and of every store group, and each node's release
    Status,
    /// Turn on the new release's features, once every node runs it; no node can go back after this
    Finish,
}
