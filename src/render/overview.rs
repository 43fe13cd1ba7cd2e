//! Every map and every cluster's nodes, worst first.

use anstyle::AnsiColor;
use shardwright_client::{Health, MapSummary, Overview, Problem, StoreGroup};

use super::{
    tables,
    text::{count, duration, plain, table},
};

pub fn overview(overview: &Overview) -> String {
    let mut maps: Vec<_> = overview.maps.iter().collect();
    maps.sort_by_key(|map| (map.healthy, map.settled));
    let unhealthy = maps.iter().filter(|map| !map.healthy).count();
    let (colour, verdict) = match &overview.controller {
        _ if overview.healthy => (AnsiColor::Green, format!("Healthy: {}.", count(maps.len(), "map"))),
        Some(controller) if controller.leader.is_none() => {
            (AnsiColor::Red, "Not healthy: the controller has no leader.".to_owned())
        }
        _ if unhealthy > 0 => {
            (AnsiColor::Red, format!("Not healthy: {unhealthy} of {}.", count(maps.len(), "map")))
        }
        _ => (AnsiColor::Red, "Not healthy: every map is, but a node or an archive is not.".to_owned()),
    };
    let style = colour.on_default().bold();
    let mut parts = vec![format!("{style}{verdict}{style:#}")];
    let place = |it: &Problem| it.map.as_ref().map(|map| format!("Map {map}: ")).unwrap_or_default();
    parts.extend(overview.problems.iter().map(|it| place(it) + &problem(it)));
    let row = |it: &&MapSummary| {
        let health = if it.healthy { "ok" } else { "UNHEALTHY" };
        [it.map.name.to_string(), it.map.mode.to_string(), health.to_owned(), it.verdict.clone()]
    };
    parts.extend(
        (!maps.is_empty()).then(|| table(["MAP", "MODE", "HEALTH", "VERDICT"], maps.iter().map(row))),
    );
    parts.extend(overview.controller.as_ref().map(tables::cluster));
    let nodes: Vec<_> =
        maps.iter().flat_map(|map| map.store_groups.iter().flat_map(|group| node_rows(map, group))).collect();
    parts.extend(
        (!nodes.is_empty()).then(|| table(["MAP", "GROUP", "ID", "ADDRESS", "REDIS", "STATE"], nodes)),
    );
    let groups = maps.iter().flat_map(|map| map.store_groups.iter().map(|group| (&map.map.name, group)));
    let archives: Vec<_> = groups
        .filter_map(|(map, it)| {
            Some([map.to_string(), it.name.to_string(), tables::window(it.archive.as_ref()?)])
        })
        .collect();
    parts.extend((!archives.is_empty()).then(|| table(["MAP", "GROUP", "ARCHIVE"], archives)));
    parts.join("\n\n")
}

pub fn problem(it: &Problem) -> String {
    let age = duration(it.age_ms / 1000 * 1000);
    format!("{} (for {age})\n  {}: {}", plain(&it.text), plain(&it.advice), plain(&it.command))
}

fn node_rows(map: &MapSummary, group: &StoreGroup) -> Vec<[String; 6]> {
    let rows = group.nodes.iter().map(|node| {
        let state = match node {
            _ if group.health != Health::Up => "unknown",
            _ if !node.up => "down",
            _ if node.disk_nearly_full => "disk nearly full",
            _ if node.leader => "leader",
            _ => "up",
        };
        [
            map.map.name.to_string(),
            group.name.to_string(),
            node.id.to_string(),
            node.address.clone(),
            node.redis.clone(),
            state.to_owned(),
        ]
    });
    rows.collect()
}
