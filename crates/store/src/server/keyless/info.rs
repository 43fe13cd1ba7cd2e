//! INFO. It has only the fields that have a true value here, and they are about this node.

use std::{env::consts, fmt::Display, sync::atomic::Ordering::Relaxed};

use bytes::Bytes;
use shardwright_host::vitals;
use shardwright_redis::{
    commands::{args::word, table::Topic},
    data::{DATABASES, keys_in_database},
    resp::{COMPATIBLE_VERSION, Reply},
};

use super::replication::{addresses, is_primary};
use crate::server::RedisServer;

/// The fields for [`Clients::totals`](crate::server::clients::Clients::totals).
pub(in crate::server) const CLIENT_TOTALS: [&str; 3] =
    ["connected_clients", "blocked_clients", "pubsub_clients"];

#[derive(Default)]
struct Fields(String);

impl Fields {
    fn add(&mut self, name: impl Display, value: impl Display) -> &mut Self {
        self.0 += &format!("{name}:{value}\r\n");
        self
    }

    fn add_size(&mut self, name: &str, bytes: u64) -> &mut Self {
        let (divisor, unit) = [(1u64 << 30, 'G'), (1 << 20, 'M')]
            .into_iter()
            .find(|(least, _)| bytes >= *least)
            .unwrap_or((1 << 10, 'K'));
        self.add(name, bytes)
            .add(format_args!("{name}_human"), format_args!("{:.2}{unit}", bytes as f64 / divisor as f64))
    }
}

type Section = fn(&RedisServer, &mut Fields);

const SECTIONS: [(&str, Section); 11] = [
    ("Server", identity),
    ("Clients", clients),
    ("Memory", memory),
    ("Persistence", |_, fields| {
        _ = fields
            .add("loading", 0)
            .add("aof_enabled", 1)
            .add("rdb_bgsave_in_progress", 0)
            .add("aof_rewrite_in_progress", 0)
    }),
    ("Stats", stats),
    ("Replication", replication),
    ("CPU", cpu),
    ("Commandstats", command_stats),
    ("Errorstats", |server, fields| {
        for (code, count) in &*server.statistics.errors.lock() {
            fields.add(format_args!("errorstat_{code}"), format_args!("count={count}"));
        }
    }),
    ("Cluster", |server, fields| {
        _ = fields.add("cluster_enabled", u8::from(!server.node.settings.standalone))
    }),
    ("Keyspace", keyspace),
];

pub(super) fn run(server: &RedisServer, wanted: &[Bytes]) -> Reply {
    let wanted: Vec<_> = wanted.iter().map(|section| word(section)).collect();
    let names = |name: &str| wanted.iter().any(|it| it.eq_ignore_ascii_case(name));
    let is_wanted = |title: &str| {
        names(title)
            || names("all")
            || names("everything")
            || (title != "Commandstats" && (wanted.is_empty() || names("default")))
    };
    let sections = SECTIONS.into_iter().filter(|(title, _)| is_wanted(title)).map(|(title, fill)| {
        let mut fields = Fields(format!("# {title}\r\n"));
        fill(server, &mut fields);
        fields.0
    });
    Reply::Text(sections.collect::<Vec<_>>().join("\r\n"))
}

fn identity(server: &RedisServer, fields: &mut Fields) {
    let (node, uptime) = (&server.node, server.clients.uptime().as_secs());
    fields
        .add("redis_version", COMPATIBLE_VERSION)
        .add("server_name", "shardwright")
        .add("shardwright_version", env!("CARGO_PKG_VERSION"))
        .add("redis_mode", if node.settings.standalone { "standalone" } else { "cluster" })
        .add("os", format_args!("{} {}", consts::OS, consts::ARCH))
        .add("arch_bits", usize::BITS)
        .add("process_id", std::process::id())
        .add("tcp_port", node.settings.redis.rsplit(':').next().unwrap_or_default())
        .add("server_time_usec", node.replica.now() * 1000)
        .add("uptime_in_seconds", uptime)
        .add("uptime_in_days", uptime / 86_400);
}

fn clients(server: &RedisServer, fields: &mut Fields) {
    CLIENT_TOTALS.iter().zip(server.clients.totals()).for_each(|(name, total)| _ = fields.add(name, total));
    fields
        .add("tracking_clients", server.node.published.tracked.totals().0)
        .add("maxclients", server.node.settings.max_connections);
}

fn memory(server: &RedisServer, fields: &mut Fields) {
    if let Some([now, peak]) = vitals::resident_bytes() {
        fields
            .add_size("used_memory", now)
            .add_size("used_memory_rss", now)
            .add_size("used_memory_peak", peak);
    }
    fields
        .add("number_of_cached_scripts", server.node.published.latest().state.scripts.len())
        .add("maxmemory", 0)
        .add("maxmemory_policy", "noeviction");
}

fn stats(server: &RedisServer, fields: &mut Fields) {
    let counters = &server.node.counters;
    fields
        .add("total_connections_received", server.clients.total_connections())
        .add("total_commands_processed", counters.commands.get())
        .add("slow_commands", counters.slow_commands.get())
        .add("rejected_connections", vitals::REFUSED_CONNECTIONS.load(Relaxed))
        .add("instantaneous_ops_per_sec", server.statistics.commands_per_second())
        .add("keyspace_hits", counters.keyspace_hits.get())
        .add("keyspace_misses", counters.keyspace_misses.get())
        .add("expired_keys", counters.expired_keys.get())
        .add("expired_fields", counters.expired_fields.get())
        .add("total_error_replies", counters.error_replies.get())
        .add("acl_access_denied", counters.denied_commands.get())
        .add("tracking_total_keys", server.node.published.tracked.totals().1)
        .add("evicted_keys", 0)
        .add("pubsub_channels", server.hub.names(Topic::Channel, None).len())
        .add("pubsub_patterns", server.hub.names(Topic::Pattern, None).len())
        .add("pubsubshard_channels", server.hub.names(Topic::ShardChannel, None).len())
        .add("client_output_buffer_limit_disconnections", counters.slow_subscribers.get());
}

fn replication(server: &RedisServer, fields: &mut Fields) {
    let (node, status) = (&server.node, server.node.replica.status().clone());
    if is_primary(node) {
        fields.add("role", "master").add("connected_slaves", addresses(node, |id| id != status.id).len());
    } else {
        let (host, port) =
            addresses(node, |id| Some(id) == status.leader).pop().unwrap_or((String::new(), "0".to_owned()));
        fields.add("role", "slave").add("master_host", host).add("master_port", port);
        fields
            .add("master_link_status", if status.leader.is_some() { "up" } else { "down" })
            .add("connected_slaves", 0);
    }
    fields
        .add("raft_node", status.id)
        .add("raft_leader", status.leader.unwrap_or(0))
        .add("raft_term", status.term);
}

fn cpu(_: &RedisServer, fields: &mut Fields) {
    if let Some([user, system]) = vitals::cpu_seconds() {
        fields
            .add("used_cpu_sys", format_args!("{system:.6}"))
            .add("used_cpu_user", format_args!("{user:.6}"));
    }
}

fn command_stats(server: &RedisServer, fields: &mut Fields) {
    for (name, calls, micros) in server.clients.calls() {
        fields.add(
            format_args!("cmdstat_{name}"),
            format_args!("calls={calls},usec={micros},usec_per_call={:.2}", micros as f64 / calls as f64),
        );
    }
}

fn keyspace(server: &RedisServer, fields: &mut Fields) {
    let (node, snapshot) = (&server.node, server.node.published.latest());
    let keys = |database| match snapshot.state.served_copy(0) {
        Some((areas, _)) if node.settings.standalone => {
            keys_in_database(&*snapshot.rows, areas.keys, database)
        }
        _ if database == 0 => snapshot.totals().map(|(keys, _)| keys),
        _ => Ok(0),
    };
    for (database, expiring) in (0..DATABASES).zip(server.group_commands.deadlines()) {
        let Some(keys @ 1..) = node.or_fail(keys(database)) else { continue };
        let mean_deadline = expiring.deadline_sum.checked_div(expiring.keys.into()).unwrap_or(0) as u64;
        let mean_ttl = mean_deadline.saturating_sub(node.replica.now());
        fields.add(
            format_args!("db{database}"),
            format_args!("keys={keys},expires={},avg_ttl={mean_ttl}", expiring.keys.min(keys)),
        );
    }
}
