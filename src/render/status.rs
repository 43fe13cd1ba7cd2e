//! A map's status: the verdict first, and then the evidence.

use anstyle::AnsiColor;
use bytesize::ByteSize;
use itertools::Itertools;
use shardwright_client::{
    Balance, BusyShard, Contact, Failing, GroupStatus, Handoff, Health, Mode, Place, Status,
};
use shardwright_proto::v1::Span;
use shardwright_replica::Level;
use shardwright_store::Report;

use super::{
    namer::Namer,
    overview::problem,
    text::{count, duration, or_dash, plain, table},
};

const MAX_HANDOFF_LINES: usize = 20;
const BUSIEST_SHOWN: usize = 5;

pub fn status(status: &Status) -> String {
    let map = &status.map;
    let reports: Vec<_> = status.groups.iter().map(|group| Report::from_json(&group.report)).collect();
    let style = if !status.healthy {
        AnsiColor::Red
    } else if status.verdict.starts_with("Settled:") && status.problems.is_empty() {
        AnsiColor::Green
    } else {
        AnsiColor::Yellow
    }
    .on_default()
    .bold();
    let labels = Namer::listed(&status.names);
    let standbys = if map.standbys > 0 {
        format!(", with {} each", count(map.standbys as usize, "standby"))
    } else {
        String::new()
    };
    let balance = if map.balance == Balance::Load { ", balanced by load" } else { "" };
    let paused = if map.paused { ", paused" } else { "" };
    let mut parts = vec![format!(
        "{style}{}{style:#}\nMap {}, version {}: {} in {} mode{standbys}{balance}{paused}",
        plain(&status.verdict),
        map.name,
        map.version,
        count(map.shards as usize, "shard"),
        map.mode
    )];
    parts.extend(status.problems.iter().map(|it| match it.text == status.verdict {
        true => format!("{}: {}", plain(&it.advice), plain(&it.command)),
        false => problem(it),
    }));
    if !status.groups.is_empty() {
        let rows = status
            .groups
            .iter()
            .zip(&reports)
            .map(|(group, report)| group_row(map.mode, group, report.as_ref()));
        parts.push(table(
            [
                "GROUP",
                "ZONE",
                "WEIGHT",
                "TARGET",
                "HELD",
                "STANDBYS READY",
                "LOAD",
                "STATE",
                "HEARD",
                "KEYS",
                "BYTES",
                "SERVERS",
            ],
            rows,
        ));
    }
    let archives: Vec<_> = reports.iter().flatten().filter_map(archive_row).collect();
    parts.extend((!archives.is_empty()).then(|| table(["GROUP", "ARCHIVE"], archives)));
    if !status.failing.is_empty() {
        parts.push(failing(&status.failing, labels));
    }
    let exposed =
        [("Too few ready copies", &status.short), ("All ready copies in one zone", &status.one_zone)];
    let exposed = exposed.into_iter().filter(|(_, shards)| !shards.is_empty());
    let exposed: Vec<_> = exposed.map(|(what, shards)| format!("{what}: {}", labels.some(shards))).collect();
    parts.extend((!exposed.is_empty()).then(|| exposed.join("\n")));
    if !status.busiest.is_empty() {
        parts.push(busiest(status, labels));
    }
    if !status.handoffs.is_empty() {
        parts.push(handoffs(status, &reports));
    }
    if Level::new(status.feature_level) < Level::LATEST {
        parts.push(
            "An upgrade is not finished, so some features are off. See `shardwright upgrade status`."
                .to_owned(),
        );
    }
    parts.join("\n\n")
}

fn group_row(mode: Mode, group: &GroupStatus, report: Option<&Report>) -> [String; 12] {
    let state = match group.place {
        _ if mode == Mode::Table => String::new(),
        Place::Left if group.health == Health::Unattached && mode == Mode::Leased => {
            "stopped, drained".to_owned()
        }
        _ if group.on_probation => "on probation".to_owned(),
        _ if group.damped_for_ms.is_some() => {
            format!("keeps dying; waits {}", duration(group.damped_for_ms.unwrap_or(0)))
        }
        _ if group.away => "away".to_owned(),
        _ if group.contact == Contact::Unheard => "unknown".to_owned(),
        _ if group.contact == Contact::Lost && group.health == Health::Up => "not serving".to_owned(),
        Place::Joined => group.health.to_string(),
        Place::Leaving => format!("{}, leaving", group.health),
        Place::Left => format!("{}, not joined", group.health),
    };
    let state = state
        + if group.cold { ", does not follow" } else { "" }
        + &group
            .permit_for_ms
            .map(|left| format!(", may restart for {}", duration(left)))
            .unwrap_or_default();
    let standbys = match (group.ready_standbys, group.standbys) {
        (0, 0) => String::new(),
        (ready, wanted) => format!("{ready} of {wanted}"),
    };
    let load = match group.load.zip(group.load_share) {
        Some((load, share @ 1..)) => format!("{load} ({}% of share)", load * 100 / share),
        _ => String::new(),
    };
    let zone = group.zone.as_deref().unwrap_or_default().to_owned();
    let servers = report.map_or_else(
        || group.servers.join(","),
        |report| {
            let note = |id, up| {
                if id == report.leader {
                    " (leader)"
                } else if up {
                    ""
                } else {
                    " (down)"
                }
            };
            let mut nodes = report
                .nodes
                .iter()
                .map(|node| format!("{}={}{}", node.id, node.redis, note(node.id, node.up)));
            nodes.join(", ")
        },
    );
    let (keys, bytes) =
        report.map(|it| (it.keys.to_string(), ByteSize(it.bytes).to_string())).unwrap_or_default();
    let heard =
        group.last_heard_ms.map(|age| format!("{} ago", duration(age / 1000 * 1000))).unwrap_or_default();
    let [weight, target, held] = [group.weight, group.target, group.held].map(|number| number.to_string());
    [group.name.to_string(), zone, weight, target, held, standbys, load, state, heard, keys, bytes, servers]
}

fn archive_row(report: &Report) -> Option<[String; 2]> {
    let spans =
        report.archive.as_ref()?.window.as_chunks().0.iter().map(|&[from_ms, to_ms]| Span { from_ms, to_ms });
    Some([report.store_group.clone(), shardwright_archive::format_window(&spans.collect::<Vec<_>>())])
}

fn busiest(status: &Status, labels: Namer<'_>) -> String {
    let row = |it: &BusyShard| {
        let note = if it.hot { "hot: more than a group's share" } else { "" };
        [labels.one(it.shard), or_dash(it.group.as_ref()), it.load.to_string(), note.to_owned()]
    };
    let listed =
        table(["BUSIEST", "GROUP", "LOAD", "NOTE"], status.busiest.iter().take(BUSIEST_SHOWN).map(row));
    let peak = status.groups.iter().filter_map(|group| group.load).max();
    match status.map.min_load.filter(|&least| status.map.balance == Balance::Load && peak <= Some(least)) {
        Some(least) => format!(
            "{listed}\nNo group has more load than --min-load, which is {least}, so nothing moves by load."
        ),
        None => listed,
    }
}

/// Shards that fail alike share a line.
fn failing(failing: &[Failing], labels: Namer<'_>) -> String {
    let runs: Vec<_> =
        failing.chunk_by(|a, b| (&a.group, &a.error, a.parked) == (&b.group, &b.error, b.parked)).collect();
    let row = |run: &&[Failing]| {
        let shards: Vec<_> = run.iter().map(|it| it.shard).collect();
        let parked = run[0].retry_in_ms.map(|wait| format!("for {}", duration(wait))).unwrap_or_default();
        [labels.some(&shards), or_dash(run[0].group.as_ref()), parked, run[0].error.clone()]
    };
    let listed = table(["FAILING", "GROUP", "PARKED", "ERROR"], runs.iter().take(MAX_HANDOFF_LINES).map(row));
    match runs.iter().skip(MAX_HANDOFF_LINES).map(|run| run.len()).sum() {
        0 => listed,
        more => format!("{listed}\nand {more} more"),
    }
}

/// Hand-offs that are alike share a line.
fn handoffs(status: &Status, reports: &[Option<Report>]) -> String {
    let copies = || reports.iter().flatten().flat_map(|report| &report.copies);
    let alike = |a: &Handoff, b: &Handoff| {
        (&a.from, &a.to, a.step, &a.waits_for, &a.error) == (&b.from, &b.to, b.step, &b.waits_for, &b.error)
    };
    let runs: Vec<_> = status.handoffs.chunk_by(alike).take(MAX_HANDOFF_LINES).collect();
    let row = |run: &&[Handoff]| {
        let first = &run[0];
        let shards = run.iter().map(|handoff| handoff.shard).collect::<Vec<_>>();
        let own =
            copies().filter(|copy| run.iter().any(|it| (it.shard, it.epoch) == (copy.shard, copy.epoch)));
        let (done, total) = own.fold((0, 0), |(done, total), copy| (done + copy.copied, total + copy.total));
        [
            Namer::listed(&status.names).some(&shards),
            or_dash(first.from.as_ref()),
            or_dash(first.to.as_ref()),
            first.step.map_or("queued".to_owned(), |step| step.to_string()),
            run.iter()
                .map(|handoff| handoff.age_ms)
                .max()
                .filter(|_| first.epoch > 0)
                .map(duration)
                .unwrap_or_default(),
            if total > 0 {
                format!("{} of {}", ByteSize(done.min(total)), ByteSize(total))
            } else {
                String::new()
            },
            first.waits_for.clone(),
            first.error.clone().unwrap_or_default(),
        ]
    };
    let listed = table(
        ["SHARDS", "FROM", "TO", "STEP", "FOR", "COPIED", "WAITS FOR", "LAST ERROR"],
        runs.iter().map(row),
    );
    match status.unsettled.len() - runs.iter().map(|run| run.len()).sum::<usize>() {
        0 => listed,
        more => format!("{listed}\nand {more} more"),
    }
}
