//! What a store group's report says of its nodes.

use std::collections::BTreeMap;

use serde::Deserialize;
use shardwright_placement::{Name, some_of};
use shardwright_proto::{
    model::{Contact, Health},
    v1,
};

use super::{
    heard::Heard,
    problems::{Cause, Node, Problem, of_archive, unfinished_upgrade},
};
use crate::state::Map;

/// The parts of a report that the controller reads.
#[derive(Deserialize, Default)]
#[serde(default)]
struct Report {
    store_group: String,
    leader: u64,
    level: u32,
    nodes: Vec<ReportedNode>,
    full_nodes: Vec<u64>,
    rolled_back: String,
    repaired_at_ms: BTreeMap<u64, u64>,
    archive: Option<ReportedArchive>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct ReportedArchive {
    /// The start and the end of each span.
    window: Vec<u64>,
    problem: String,
}

impl From<&ReportedArchive> for v1::Archive {
    fn from(ReportedArchive { window, problem }: &ReportedArchive) -> Self {
        let spans = window.as_chunks().0.iter().map(|&[from_ms, to_ms]| v1::Span { from_ms, to_ms });
        Self { window: spans.collect(), problem: problem.clone() }
    }
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct ReportedNode {
    id: u64,
    address: String,
    redis: String,
    up: bool,
}

/// Lists the map's store groups, and adds their problems.
pub(super) fn inspect(map: &Map, heard: &Heard, problems: &mut Vec<Problem>) -> Vec<v1::StoreGroup> {
    let mut groups = Vec::new();
    for (name, group_state) in map.ledger.groups() {
        let report = serde_json::from_str::<Report>(heard.report(name)).ok();
        let Some(report) = report.filter(|it| it.store_group == **name) else { continue };
        let archive = report.archive.as_ref().map(v1::Archive::from);
        let has_no_quorum = heard.leaderless_report(name).is_some();
        // What a group that has gone quiet last said of its nodes is out of date.
        let is_current = has_no_quorum || heard.contact(map, name) == Contact::Live;
        // A group with no shards may have been stopped on purpose.
        if group_state.has_shards() && has_no_quorum {
            problems.push(no_quorum(map, name, &report).aged(heard.quiet(name).as_millis() as u64));
        } else if group_state.has_shards() && is_current {
            for it in &report.nodes {
                let node = Node { group: Some((map, name)), id: it.id, address: &it.address };
                problems.extend(node.problem(it.up, report.full_nodes.contains(&it.id)));
                problems.extend(node.repair(report.repaired_at_ms.get(&it.id).copied(), heard.unix_millis));
            }
            problems.extend(of_archive(Some((map, name)), archive.as_ref()));
        }
        if !report.rolled_back.is_empty() {
            let text = format!(
                "Broken: {name} was rolled back to an older copy of its data, and serves nothing: {}. Put its newest \
                 data back, or restart it with --accept-rollback.",
                report.rolled_back
            );
            problems.push(
                Problem::of_map(map, Cause::RolledBack, text)
                    .about(name)
                    .advise("Then make sure with", "check"),
            );
        }
        let node = |ReportedNode { id, address, redis, up }| {
            let (leader, disk_nearly_full) = (id == report.leader, report.full_nodes.contains(&id));
            let repaired_at_ms = report.repaired_at_ms.get(&id).copied();
            v1::StoreNode { id, address, redis, leader, up, disk_nearly_full, repaired_at_ms }
        };
        groups.push(v1::StoreGroup {
            name: report.store_group,
            health: if is_current { Health::Up } else { Health::Silent }.into(),
            shards: group_state.shard_count() as u32,
            level: report.level,
            archive,
            nodes: report.nodes.into_iter().map(node).collect(),
        });
    }
    let oldest = groups.iter().filter(|it| it.shards > 0).min_by_key(|it| it.level);
    problems.extend(
        oldest.and_then(|it| unfinished_upgrade(Some(map), &format!("store group {}", it.name), it.level)),
    );
    groups
}

fn no_quorum(map: &Map, group: &Name, report: &Report) -> Problem {
    let down: Vec<_> = report
        .nodes
        .iter()
        .filter(|it| !it.up)
        .map(|it| format!("node {} at {}", it.id, it.address))
        .collect();
    let shards = map.ledger.holdings(group).count();
    let text = format!(
        "No quorum: store group {group} serves none of its {shards} shards. It cannot reach {}.",
        some_of(down.iter())
    );
    let advice = "Start one of those nodes, or more until a majority runs. Then make sure with";
    Problem::of_map(map, Cause::NoQuorum, text)
        .about(group)
        .advise(advice, &format!("member list --group {group}"))
}

/// Whether a node that reports no majority is one that the group's leader has given up on, and so speaks only of itself.
pub(crate) fn is_left_out(leaderless: &str, leaders: &str) -> bool {
    let [own, leaders] =
        [leaderless, leaders].map(|it| serde_json::from_str::<Report>(it).unwrap_or_default().nodes);
    own.iter().filter(|it| it.up).all(|node| leaders.iter().any(|it| it.id == node.id && !it.up))
}
