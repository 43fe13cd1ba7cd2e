//! Configs, maps, orders and members.

use std::collections::BTreeMap;

use itertools::Itertools;
use shardwright_client::{Archive, Balance, Cluster, Config, Group, Location, MapInfo, Member, Mode, Name};
use shardwright_placement::some_of;
use shardwright_proto::{model::Order, v1};
use shardwright_replica::MAX_SKEW_MS;

use super::{
    namer::Namer,
    text::{count, duration, or_dash, plain, table, time},
};

pub fn config(map: &str, config: &Config) -> String {
    let labels = Namer::listed(&config.names);
    let exists =
        |&(shard, _): &(u32, _)| config.names.as_ref().is_none_or(|names| names[shard as usize].is_some());
    let mut shards = BTreeMap::<Option<&Name>, Vec<u32>>::new();
    (0..)
        .zip(&config.shards)
        .filter(exists)
        .for_each(|(shard, it)| shards.entry(it.as_ref()).or_default().push(shard));
    let mut followed = BTreeMap::<&Name, Vec<u32>>::new();
    for (shard, standbys) in (0..).zip(&config.standbys) {
        standbys.iter().for_each(|group| followed.entry(group).or_default().push(shard));
    }
    let total = shards.values().map(Vec::len).sum();
    let sizes = format!("{}, {}", count(total, "shard"), count(config.groups.len(), "group"));
    let mut lines = vec![format!("Map {map}, version {}: {sizes}", config.version)];
    let rows = config.groups.iter().map(|(name, group)| {
        let own = shards.get(&Some(name)).map_or(&[][..], Vec::as_slice);
        [
            if group.away { format!("{name} (away)") } else { name.to_string() },
            group.zone.as_deref().unwrap_or_default().to_owned(),
            labels_of(group),
            group.weight.to_string(),
            own.len().to_string(),
            labels.some(own),
            followed.get(name).map(|shards| labels.some(shards)).unwrap_or_default(),
            group.servers.join(","),
        ]
    });
    let header = ["GROUP", "ZONE", "LABELS", "WEIGHT", "COUNT", "SHARDS", "STANDBY OF", "SERVERS"];
    lines.extend((!config.groups.is_empty()).then(|| table(header, rows)));
    lines.extend(shards.get(&None).map(|unassigned| format!("Unassigned: {}", labels.some(unassigned))));
    lines.extend((!config.pins.is_empty()).then(|| format!("Pinned: {}", labels.all(&config.pins))));
    lines.extend(rules(config));
    lines.join("\n")
}

pub fn labels_of(group: &Group) -> String {
    group.labels.iter().map(|(label, value)| format!("{label}={value}")).join(",")
}

pub fn rules(config: &Config) -> Option<String> {
    let rows = config
        .rules
        .iter()
        .map(|(name, rule)| [name.to_string(), some_of(rule.shards.iter()), rule.to_string()]);
    (!config.rules.is_empty()).then(|| table(["RULE", "SHARDS", "WHAT IT ASKS"], rows))
}

pub fn maps(maps: &[MapInfo]) -> String {
    let row = |map: &MapInfo| {
        let unless_table = |text: String| if map.mode == Mode::Table { String::new() } else { text };
        [
            map.name.to_string(),
            map.mode.to_string(),
            format!("{}{}", map.shards, if map.named { " named" } else { "" }),
            if map.standbys > 0 { map.standbys.to_string() } else { String::new() },
            match (map.balance, map.min_load, map.load_window_ms) {
                (Balance::Load, Some(least), Some(window)) => {
                    format!("load above {least} for {}", duration(window))
                }
                _ => String::new(),
            },
            map.version.to_string(),
            unless_table(duration(map.lease_ms) + if map.keep_serving { " (keeps serving)" } else { "" }),
            unless_table(duration(map.grace_ms)),
            unless_table(map.min_groups.to_string()),
            unless_table(format!("{}{}", map.max_handoffs, if map.paused { " (paused)" } else { "" })),
        ]
    };
    let header = [
        "MAP",
        "MODE",
        "SHARDS",
        "STANDBYS",
        "BALANCE",
        "VERSION",
        "LEASE",
        "GRACE",
        "MIN-GROUPS",
        "MAX-HANDOFFS",
    ];
    if maps.is_empty() { "There are no maps.".to_owned() } else { table(header, maps.iter().map(row)) }
}

pub fn location(location: &Location) -> String {
    let shard = location
        .name
        .as_ref()
        .map_or(location.shard.to_string(), |it| format!("{it} (number {})", location.shard));
    let Some(holder) = &location.holder else {
        return format!("Shard {shard}, which no group holds.");
    };
    let epoch = if location.epoch == 0 { String::new() } else { format!(" at epoch {}", location.epoch) };
    let servers = if location.servers.is_empty() {
        String::new()
    } else {
        format!(": {}", location.servers.join(", "))
    };
    let standbys = match location.standbys.is_empty() {
        true => String::new(),
        false => format!("\nReady standbys: {}", some_of(location.standbys.iter())),
    };
    plain(&format!("Shard {shard}, held by {holder}{epoch}{servers}")) + &standbys
}

pub fn orders(orders: &[Order]) -> String {
    let row = |order: &Order| {
        let Order { shard, name, step, epoch, group, peer, servers, parent, .. } = order;
        [
            name.as_ref().map_or(shard.to_string(), Name::to_string),
            parent.map(|it| it.to_string()).unwrap_or_default(),
            step.to_string(),
            epoch.to_string(),
            group.to_string(),
            or_dash(peer.as_ref()),
            servers.join(","),
        ]
    };
    let header = ["SHARD", "PARENT", "STEP", "EPOCH", "GROUP", "PEER", "PEER-SERVERS"];
    if orders.is_empty() {
        "No orders are pending.".to_owned()
    } else {
        table(header, orders.iter().map(row))
    }
}

/// How a member's clock differs from the cluster's, if that is by too much.
pub fn clock_problem(member: &Member) -> Option<String> {
    let skew = member.clock_skew_ms.filter(|skew| skew.unsigned_abs() > MAX_SKEW_MS)?;
    Some(format!("clock is {} {}", duration(skew.unsigned_abs()), if skew > 0 { "ahead" } else { "behind" }))
}

pub fn time_problem(cluster: &Cluster) -> Option<String> {
    let advice = "If they are right, run `shardwright reset-clock`, with --group for a store group";
    (cluster.time_ahead_ms > MAX_SKEW_MS).then(|| {
        format!("its time stands {} ahead of its nodes' clocks. {advice}", duration(cluster.time_ahead_ms))
    })
}

pub fn cluster(cluster: &Cluster) -> String {
    let verdict = match cluster.leader {
        _ if cluster.members.is_empty() => return format!("Node {} has no cluster yet.", cluster.id),
        Some(leader) => {
            format!(
                "Cluster {}, led by node {leader} in term {}, at feature level {}",
                cluster.cluster_id, cluster.term, cluster.level
            )
        }
        None => format!("Cluster {} has no leader that node {} can reach", cluster.cluster_id, cluster.id),
    };
    let rows = cluster.members.iter().map(|member| {
        let role = match member.voter {
            true if cluster.leader == Some(member.id) => "leader",
            true => "voter",
            false => "learner",
        };
        let state = match member.reachable {
            Some(true) if member.disk_nearly_full => "disk nearly full",
            Some(true) => "up",
            Some(false) => "unreachable",
            None if member.id == cluster.id => "up",
            None => "unknown",
        };
        [
            member.id.to_string(),
            member.address.clone(),
            role.to_owned(),
            clock_problem(member).map_or(state.to_owned(), |problem| format!("{state}, {problem}")),
            member.repaired_at_ms.map(time).unwrap_or_default(),
            or_dash(member.lag.as_ref()),
        ]
    });
    let time = time_problem(cluster).map(|problem| format!("; {problem}")).unwrap_or_default();
    let archive = cluster.archive.as_ref().map(|it| format!("\nArchive: {}", window(it))).unwrap_or_default();
    format!(
        "{verdict}{time}\n{}{archive}",
        table(["ID", "ADDRESS", "ROLE", "STATE", "REPAIRED", "LAG"], rows)
    )
}

pub fn window(archive: &Archive) -> String {
    let spans = archive.window.iter().map(|it| v1::Span { from_ms: it.from_ms, to_ms: it.to_ms });
    shardwright_archive::format_window(&spans.collect::<Vec<_>>())
}
