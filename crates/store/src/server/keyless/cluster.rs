//! The CLUSTER commands. Each group appears as a primary, its leader, with its other nodes as replicas.
//!
//! They read the same state as redirects do, so a client that is told MOVED and asks for the slots sees the move.

use std::ops::Range;

use bytes::Bytes;
use shardwright_placement::keys::slot_of_key;
use shardwright_redis::{
    commands::args::{unknown_subcommand, word, wrong_arity},
    resp::Reply,
};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::Answered;
use crate::{
    node::StoreNode,
    pb::{Node, Report},
    server::RedisServer,
};

struct ClusterGroup {
    name: String,
    term: u64,
    /// The leader, or the last one known, comes first.
    nodes: Vec<ClusterNode>,
    slots: Vec<Range<u16>>,
}

struct ClusterNode {
    id: String,
    host: String,
    port: i64,
    up: bool,
}

pub(super) fn run(server: &RedisServer, args: &[Bytes]) -> Answered {
    let node = &*server.node;
    match (word(&args[0]).as_str(), &args[1..]) {
        ("keyslot", [key]) => Ok(Reply::Integer(slot_of_key(key).into())),
        (other, _) if other != "keyslot" && node.settings.standalone => {
            Err("ERR This instance has cluster support disabled".to_owned())
        }
        ("myid", []) => Ok(own_id(node).into()),
        ("slots", []) => Ok(slots(&groups(node))),
        ("shards", []) => Ok(Reply::Array(groups(node).iter().map(shard).collect())),
        ("nodes", []) => {
            Ok(Reply::Text(groups(node).iter().map(|group| nodes(group, &own_id(node))).collect()))
        }
        ("info", []) => Ok(info(node, &groups(node))),
        (
            known @ ("keyslot" | "myid" | "slots" | "shards" | "nodes" | "info" | "countkeysinslot"
            | "getkeysinslot"),
            _,
        ) => Err(wrong_arity(&format!("cluster|{known}"))),
        _ => Err(unknown_subcommand("CLUSTER", &args[0])),
    }
}

fn node_id(node: &StoreNode, group: &str, id: u64) -> String {
    let name = format!("{}/{group}/{id}", node.settings.map);
    format!("{:032x}{:08x}", xxh3_128(name.as_bytes()), xxh3_64(name.as_bytes()) as u32)
}

fn own_id(node: &StoreNode) -> String {
    let id = node.replica.status().id;
    node_id(node, &node.settings.group, id)
}

fn groups(node: &StoreNode) -> Vec<ClusterGroup> {
    let snapshot = node.published.latest();
    let own = &*node.settings.group;
    let state = &snapshot.state;
    let me = node.describe_self();
    let leader = node.replica.status().leader;
    // Of its own group, this node may know better than the log.
    let mut ours = state.group(own).cloned().unwrap_or(Report {
        store_group: own.to_owned(),
        leader: me.id,
        ..Report::default()
    });
    ours.nodes.retain(|node| node.id != me.id);
    ours.nodes.push(me);
    ours.leader = leader.filter(|&id| ours.node(id).is_some()).unwrap_or(ours.leader);

    let reports = state.topology.groups.iter().filter(|report| report.store_group != own).chain([&ours]);
    let mut groups: Vec<_> =
        reports.map(|report| list(node, report)).filter(|group| !group.nodes.is_empty()).collect();
    groups.sort_by(|a, b| a.name.cmp(&b.name));
    for (number, shard) in (0..).zip(state.shards.iter()) {
        let holder = if shard.serving != 0 {
            Some(own)
        } else {
            state.holder(number).map(|(it, _)| it.store_group.as_str())
        };
        let Some(place) =
            holder.and_then(|name| groups.binary_search_by(|it| it.name.as_str().cmp(name)).ok())
        else {
            continue;
        };
        let slots = &mut groups[place].slots;
        let more = state.slots_of(number);
        match slots.last_mut().filter(|last| last.end == more.start) {
            Some(last) => last.end = more.end,
            None => slots.push(more),
        }
    }
    groups
}

fn list(node: &StoreNode, report: &Report) -> ClusterGroup {
    let mut nodes: Vec<&Node> = report.nodes.iter().collect();
    nodes.sort_by_key(|node| (node.id != report.leader, node.id));
    let listed = |member: &Node| {
        let (host, port) = member.redis.rsplit_once(':')?;
        let id = node_id(node, &report.store_group, member.id);
        let host = host.trim_matches(['[', ']']).to_owned();
        Some(ClusterNode { id, host, port: port.parse().ok()?, up: member.up || member.id == report.leader })
    };
    ClusterGroup {
        name: report.store_group.clone(),
        term: report.term,
        nodes: nodes.into_iter().filter_map(listed).collect(),
        slots: Vec::new(),
    }
}

fn bounds(range: &Range<u16>) -> [Reply; 2] {
    [range.start, range.end - 1].map(|slot| Reply::Integer(slot.into()))
}

fn slots(groups: &[ClusterGroup]) -> Reply {
    let mut ranges: Vec<_> =
        groups.iter().flat_map(|group| group.slots.iter().map(move |range| (range, group))).collect();
    ranges.sort_by_key(|(range, _)| range.start);
    let node = |it: &ClusterNode| {
        Reply::Array(vec![
            it.host.clone().into(),
            it.port.into(),
            it.id.clone().into(),
            Reply::Map(Vec::new()),
        ])
    };
    let entry = |(range, group): (_, &ClusterGroup)| {
        Reply::Array(
            bounds(range).into_iter().chain(group.nodes.iter().filter(|node| node.up).map(node)).collect(),
        )
    };
    Reply::Array(ranges.into_iter().map(entry).collect())
}

fn shard(group: &ClusterGroup) -> Reply {
    let node = |(place, node): (usize, &ClusterNode)| {
        Reply::map([
            ("id", node.id.clone().into()),
            ("port", node.port.into()),
            ("ip", node.host.clone().into()),
            ("endpoint", node.host.clone().into()),
            ("role", if place == 0 { "master" } else { "replica" }.into()),
            ("replication-offset", Reply::Integer(0)),
            ("health", if node.up { "online" } else { "fail" }.into()),
        ])
    };
    let slots = group.slots.iter().flat_map(bounds);
    let nodes = group.nodes.iter().enumerate().map(node);
    Reply::map([("slots", Reply::Array(slots.collect())), ("nodes", Reply::Array(nodes.collect()))])
}

fn nodes(group: &ClusterGroup, myself: &str) -> String {
    let line = |(place, ClusterNode { id, host, port, up }): (usize, &ClusterNode)| {
        let (role, primary) =
            if place == 0 { ("master", "-") } else { ("slave", group.nodes[0].id.as_str()) };
        let me = if id == myself { "myself," } else { "" };
        let (fail, link) = if *up { ("", "") } else { (",fail", "dis") };
        let slots: String = group
            .slots
            .iter()
            .filter(|_| place == 0)
            .map(|it| format!(" {}-{}", it.start, it.end - 1))
            .collect();
        format!("{id} {host}:{port}@0 {me}{role}{fail} {primary} 0 0 {} {link}connected{slots}\n", group.term)
    };
    group.nodes.iter().enumerate().map(line).collect()
}

fn info(node: &StoreNode, groups: &[ClusterGroup]) -> Reply {
    let assigned: usize = groups.iter().flat_map(|group| &group.slots).map(|range| range.len()).sum();
    // With no leader, a node neither serves nor redirects.
    let is_working = node.replica.status().leader.is_some() && node.standing.read().evidence().is_none();
    let state = if assigned > 0 && is_working { "ok" } else { "fail" };
    let nodes: usize = groups.iter().map(|group| group.nodes.len()).sum();
    let size = groups.iter().filter(|group| !group.slots.is_empty()).count();
    Reply::Text(format!(
        "cluster_state:{state}\r\ncluster_slots_assigned:{assigned}\r\ncluster_slots_ok:{assigned}\r\n\
         cluster_slots_pfail:0\r\ncluster_slots_fail:0\r\ncluster_known_nodes:{nodes}\r\ncluster_size:{size}\r\n"
    ))
}
