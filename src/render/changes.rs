//! What a change does: only what differs, and one line of totals.

use std::collections::BTreeMap;

use anstyle::{AnsiColor, Style};
use shardwright_client::{Config, Delta, Event, Name};

use super::text::{count, or_dash, plain, ranges, time};

#[derive(Default)]
struct Line {
    takes: Vec<u32>,
    gives: usize,
    notes: Vec<String>,
}

/// A line for each group that `delta` touches, with its number of shards before and after.
pub fn groups(before: &Config, delta: &Delta) -> Vec<String> {
    let mut lines = BTreeMap::<&Name, Line>::new();
    for step in &delta.moves {
        step.to.iter().for_each(|to| lines.entry(to).or_default().takes.push(step.shard));
        step.from.iter().for_each(|from| lines.entry(from).or_default().gives += 1);
    }
    for name in delta.joined.keys().chain(&delta.left) {
        lines.entry(name).or_default();
    }
    for (name, group) in &delta.updated {
        let notes = &mut lines.entry(name).or_default().notes;
        let old = before.groups.get(name).unwrap_or(group);
        notes.extend(
            (old.weight != group.weight).then(|| format!("weight {} -> {}", old.weight, group.weight)),
        );
        notes.extend(
            (old.servers != group.servers).then(|| format!("servers {}", plain(&group.servers.join(",")))),
        );
    }
    let mut held = BTreeMap::<&Name, usize>::new();
    before.shards.iter().flatten().for_each(|name| *held.entry(name).or_default() += 1);

    let name_width = lines.keys().map(|name| name.len()).max().unwrap_or(0);
    let counts = |name: &Name, line: &Line| {
        let old = held.get(name).copied().unwrap_or(0);
        (old, (old + line.takes.len()).saturating_sub(line.gives))
    };
    let most = lines.iter().map(|(name, line)| counts(name, line)).map(|(old, new)| old.max(new)).max();
    let width = most.unwrap_or(0).to_string().len();
    let render = |(&name, line): (&&Name, &Line)| {
        let (sign, style) = match () {
            () if delta.joined.contains_key(name) => ('+', AnsiColor::Green.on_default()),
            () if delta.left.binary_search(name).is_ok() => ('-', AnsiColor::Red.on_default()),
            () if delta.updated.contains_key(name) => ('~', AnsiColor::Yellow.on_default()),
            () => (' ', Style::new()),
        };
        let takes = (!line.takes.is_empty()).then(|| format!("takes {}", ranges(&line.takes)));
        let notes = line.notes.iter().cloned().chain(takes).collect::<Vec<_>>().join("; ");
        let (old, new) = counts(name, line);
        format!("  {style}{sign} {name:name_width$}{style:#}   {old:>width$} -> {new:<width$}   {notes}")
            .trim_end()
            .to_owned()
    };
    lines.iter().map(render).chain(pins(delta).map(|note| format!("    {note}"))).collect()
}

fn pins(delta: &Delta) -> impl Iterator<Item = String> {
    let lists = [("pins", &delta.pinned), ("unpins", &delta.unpinned)];
    lists
        .into_iter()
        .filter(|(_, shards)| !shards.is_empty())
        .map(|(verb, shards)| format!("{verb} {}", ranges(shards)))
}

pub fn totals(moves: usize, shards: usize, fewest: bool) -> String {
    match moves {
        0 => "No shard moves.".to_owned(),
        _ => {
            let verb = if moves == 1 { "moves" } else { "move" };
            let fewest = if fewest { ", the fewest possible" } else { "" };
            format!("{moves} of {} {verb}{fewest}.", count(shards, "shard"))
        }
    }
}

/// A delta in a few words.
pub fn summary(delta: &Delta) -> String {
    let lists: [(&str, Vec<_>); 3] = [
        ("join", delta.joined.keys().collect()),
        ("leave", delta.left.iter().collect()),
        ("update", delta.updated.keys().collect()),
    ];
    let groups =
        lists.into_iter().filter(|(_, names)| !names.is_empty()).map(|(verb, names)| match names.len() {
            ..=4 => {
                format!("{verb} {}", names.iter().map(|name| name.as_str()).collect::<Vec<_>>().join(" "))
            }
            many => format!("{verb} {many} groups"),
        });
    let moves = match &delta.moves[..] {
        [] => None,
        [one] => Some(format!(
            "shard {}: {} -> {}",
            one.shard,
            or_dash(one.from.as_ref()),
            or_dash(one.to.as_ref())
        )),
        many => Some(count(many.len(), "move")),
    };
    groups.chain(moves).chain(pins(delta)).collect::<Vec<_>>().join("; ")
}

pub fn event_row(event: &Event) -> [String; 5] {
    [
        event.version.to_string(),
        time(event.unix_millis),
        event.actor.clone(),
        summary(&event.delta),
        event.reason.clone(),
    ]
}
